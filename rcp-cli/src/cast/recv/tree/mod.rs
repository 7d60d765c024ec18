//! A folder as a destination.
//!
//! Everything new is built under temporary names beside its final place. Only when all of it is
//! verified, synced and found to be still there is it renamed into place, so the old files survive
//! any failure.

mod attributes;
mod audit;
mod builder;
mod inode;
mod omissions;
mod relink;
mod resume;
mod salvage;
mod seals;
mod site;
mod spot;
mod survey;
mod syncer;
#[cfg(test)]
mod tests;
mod volumes;

use std::io::{self, ErrorKind};
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result};
use nix::fcntl::OFlag;
use tracing::warn;

use self::attributes::{Origin, may_change};
pub use self::audit::Disturbed;
use self::audit::audit;
use self::builder::{Builder, Work};
use self::inode::Inode;
use self::omissions::Omission;
use self::site::{Place, Site};
use self::spot::Spot;
use self::survey::Kept;
use self::syncer::Syncer;
use self::volumes::Volume;
use super::compare::Comparison;
use super::store::Store;
use crate::cast::args::Privileges;
use crate::cast::manifest::{EntryId, Kind, Manifest};
use crate::cast::pieces::{Piece, PieceSet};

pub struct Tree<'a> {
    builder: Builder<'a>,
    comparison: Comparison<'a>,
    kept: Kept,
    surveyed: Check,
    /// Whether something is staged that the next run could use.
    worth_resuming: bool,
}

/// A look through DIR. What it saw first is as old at its end as the look took, so doing it
/// again sooner than that would tell nothing newer.
struct Check {
    took: Duration,
    ended: Instant,
}

impl Check {
    fn run<T>(look: impl FnOnce() -> Result<T>) -> Result<(Self, T)> {
        let began = Instant::now();
        let seen = look()?;
        Ok((Self { took: began.elapsed(), ended: Instant::now() }, seen))
    }

    fn is_stale(&self) -> bool {
        self.ended.elapsed() > self.took
    }
}

impl<'a> Tree<'a> {
    /// Works out what DIR lacks, and checks that there is room for it.
    pub fn plan(
        dir: &'a Path,
        node: &str,
        manifest: &'a Manifest,
        privileges: Privileges,
        comparison: Comparison<'a>,
    ) -> Result<(Self, PieceSet)> {
        let layout = comparison.layout;
        let mut site = Site::claim(dir, node, manifest, privileges)?;
        let (surveyed, kept) = Check::run(|| survey::survey(&mut site, comparison))?;
        let salvage = salvage::salvage(&mut site, comparison)?;
        let volumes = Volume::all(&mut site, layout, &salvage)?;
        volumes.iter().try_for_each(Volume::check_space)?;

        let worth_resuming = salvage.pieces.any();
        let mut lacking = !salvage.pieces;
        let work = manifest.iter().map(|(id, _)| {
            let pieces = &mut lacking[layout.pieces_of(id)];
            if !site.is_new(id) {
                pieces.fill(false);
            }
            Work::new(salvage.entries.contains(&id), pieces.count_ones())
        });
        let work = work.collect();
        let volumes = volumes.into_iter().map(|volume| volume.folder).collect();
        let builder = Builder::new(site, Syncer::new(manifest.iter().len(), volumes), work);
        Ok((Self { builder, comparison, kept, surveyed, worth_resuming }, lacking))
    }

    /// Does something to each of these entries, and names the one at which it fails.
    fn each(
        &mut self,
        ids: impl IntoIterator<Item = EntryId>,
        step: impl Fn(&mut Builder<'a>, EntryId) -> io::Result<()>,
    ) -> Result<()> {
        ids.into_iter()
            .try_for_each(|id| step(&mut self.builder, id).map_err(|error| self.explain(id, error)))
    }

    fn explain(&self, id: EntryId, error: io::Error) -> Error {
        let site = &self.builder.site;
        match error.kind() {
            ErrorKind::NotFound => Error::new(error).context(Disturbed(site.shown(Some(id)))),
            _ => Error::new(error).context(site.cannot_store(Some(id))),
        }
    }

    fn ids(&self) -> impl DoubleEndedIterator<Item = EntryId> + use<'a> {
        self.builder.site.manifest.iter().map(|(id, _)| id)
    }

    fn folders(&self) -> impl DoubleEndedIterator<Item = EntryId> + use<'a> {
        let manifest = self.builder.site.manifest;
        self.ids().filter(|&id| manifest[id].kind == Kind::Folder)
    }

    fn sync(&mut self) -> Result<()> {
        let Builder { site, syncer, .. } = &mut self.builder;
        (syncer.add(|| site.folder(None)).and_then(|()| syncer.sync()))
            .with_context(|| site.cannot_store(None))
    }

    fn audit(&mut self) -> Result<Check> {
        Check::run(|| audit(&mut self.builder.site, self.comparison)).map(|(check, ())| check)
    }
}

impl Store for Tree<'_> {
    fn begin(&mut self) -> Result<()> {
        let site = &mut self.builder.site;
        let staged = site.staged().into_iter().map(|id| site.manifest.path(id)).collect();
        site.state.record(staged).with_context(|| site.cannot_store(None))?;
        self.each(self.folders(), |builder, id| match builder.site.is_new(id) {
            true => builder.prepare_folder(id),
            false => close_folder(&mut builder.site, id),
        })
    }

    fn write(&mut self, piece: Piece, data: &[u8]) -> Result<()> {
        self.worth_resuming = true;
        self.builder.write(piece, data).map_err(|error| self.explain(piece.file, error))
    }

    fn finish(&mut self) -> Result<Vec<String>> {
        if self.surveyed.is_stale() {
            self.kept.weakly_sealed.iter().for_each(|&id| self.builder.site.seals.doubt(id));
        }
        self.each(self.ids(), Builder::complete)?;
        self.each(self.ids(), account_for)?;
        self.sync()?;
        let audited = self.audit()?;

        self.each(self.builder.site.staged(), |builder, id| rename(&mut builder.site, id))?;
        self.builder.site.state.forget();
        relink::relink(&mut self.builder.site)?;
        let to_retouch = std::mem::take(&mut self.kept.retouch);
        self.each(to_retouch, retouch)?;
        self.each(self.folders().rev(), finish_folder)?;
        self.sync()?;

        let Site { manifest, seals, .. } = &self.builder.site;
        if audited.is_stale() || manifest.files().any(|(id, _)| seals.is_doubted(id)) {
            self.audit()?;
        }
        Ok(self.builder.omissions.remarks(self.builder.site.manifest))
    }

    fn abandon(&mut self, cause: &Error) {
        let is_full = cause.downcast_ref::<io::Error>().is_some_and(|error| {
            matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
        });
        // A full disk hurts the whole node, so it gets its space back. What a disk has refused
        // stays in the page cache, where the next run would find it right.
        if (is_full || self.builder.syncer.has_failed() || !self.worth_resuming)
            && let Err(error) = self.builder.site.state.discard(|_| false)
        {
            warn!("cannot remove the unfinished files: {error}");
        }
    }
}

/// A folder that is there already may be all that guards its files at the sender. So it must
/// stop being more open before any of them arrives.
fn close_folder(site: &mut Site, id: EntryId) -> io::Result<()> {
    let folder = site.folder(Some(id))?;
    let folder = Inode::Open(&folder);
    let stat = folder.stat()?;
    match site.granted(id).closing(folder, &stat)? {
        Some(closing) if may_change(&stat) => closing.put_on(folder, Origin::Unknown).map(drop),
        _ => Ok(()),
    }
}

/// Deals with what the builder has not written. Whoever wrote the files that were there already
/// may not have synced them.
fn account_for(builder: &mut Builder, id: EntryId) -> io::Result<()> {
    let Builder { site, syncer, omissions, .. } = builder;
    match (&site.manifest[id].kind, site.place(id)) {
        (Kind::Folder, _) => syncer.add(|| site.folder(Some(id)))?,
        (Kind::File(_), Place::Final) => {
            syncer.add(|| site.spot(id)?.open(OFlag::O_RDONLY).map(Rc::new))?;
        }
        (_, Place::Omitted) => omissions.add(id, vec![Omission::DeviceNode]),
        _ => {}
    }
    Ok(())
}

fn rename(site: &mut Site, id: EntryId) -> io::Result<()> {
    let (staged, target) = (site.spot(id)?, site.final_spot(id)?);
    let moving = |site: &mut Site, how: fn(&_, &_) -> io::Result<()>| {
        how(&staged, &target).map(|()| site.set_place(id, Place::Final))
    };
    match site.manifest[id].kind {
        Kind::File(_) => site.resealing(id, |site| moving(site, Spot::move_to)),
        Kind::HardLink(file) => site.resealing(file, |site| moving(site, Spot::move_link_to)),
        _ => moving(site, Spot::move_to),
    }
}

/// Gives a file that has the right content the right attributes.
fn retouch(builder: &mut Builder, id: EntryId) -> io::Result<()> {
    let file = builder.site.spot(id)?.open(OFlag::O_RDONLY)?;
    let put_on = |site: &mut Site| site.granted(id).put_on(Inode::Open(&file), Origin::Unknown);
    let applied = builder.site.resealing(id, put_on)?;
    builder.omissions.add(id, applied.omissions);
    builder.syncer.add_written(file)
}

/// Gives a folder its attributes: last, since filling it changes its time, and after those inside
/// it, since its mode may forbid entry.
fn finish_folder(builder: &mut Builder, id: EntryId) -> io::Result<()> {
    let (open, granted) = (builder.site.folder(Some(id))?, builder.site.granted(id));
    let folder = Inode::Open(&open);
    let stat = folder.stat()?;
    if !granted.are_on(folder, &stat)? {
        let omissions = match granted.put_on(folder, Origin::Unknown) {
            Ok(applied) => applied.omissions,
            Err(_) if !may_change(&stat) => vec![Omission::ForeignFolder],
            Err(error) => return Err(error),
        };
        builder.omissions.add(id, omissions);
    }
    builder.syncer.add(|| Ok(open))
}
