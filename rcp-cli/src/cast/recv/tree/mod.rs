//! A folder as a destination.
//!
//! Everything new is built under temporary names beside its final place. Only when all of it is
//! verified, synced and found to be still there is it renamed into place, so the old files survive
//! any failure. What `--delete` removes goes after that.

mod attributes;
mod audit;
mod builder;
mod diff;
mod dirent;
mod inode;
mod omissions;
mod recovery;
mod relink;
mod resume;
mod staging;
mod surplus;
mod sweep;
mod syncer;
#[cfg(test)]
mod tests;
mod verified;
mod volumes;

use std::io::{self, ErrorKind};
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result};
use nix::fcntl::OFlag;
use tracing::warn;

use self::attributes::{PriorXattrs, may_change};
pub use self::audit::Disturbed;
use self::audit::audit;
use self::builder::{BuildState, Builder};
use self::diff::Kept;
use self::dirent::Dirent;
use self::inode::Inode;
use self::omissions::Omission;
use self::staging::{Place, Staging};
pub use self::surplus::Surplus;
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
    surplus: Surplus<'a>,
    diffed: TimedCheck,
    /// Whether something is staged that the next run could use.
    worth_resuming: bool,
}

/// When a check of all of DIR ended, and how long it took. Its first results are that old by its
/// end, so it is repeated only once more time than that has passed.
struct TimedCheck {
    took: Duration,
    ended: Instant,
}

impl TimedCheck {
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
        let mut staging = Staging::claim(dir, node, manifest, privileges)?;
        let surplus = Surplus::find(dir, manifest)?;
        let (diffed, kept) = TimedCheck::run(|| diff::diff(&mut staging, comparison, &surplus))?;
        staging.check_writable()?;
        let recovered = recovery::recover(&mut staging, comparison)?;
        let volumes = Volume::all(&mut staging, layout, &recovered)?;
        volumes.iter().try_for_each(Volume::check_space)?;

        let worth_resuming = recovered.pieces.any();
        let mut lacking = !recovered.pieces;
        let work = manifest.iter().map(|(id, _)| {
            let pieces = &mut lacking[layout.pieces_of(id)];
            if !staging.is_new(id) {
                pieces.fill(false);
            }
            BuildState::new(recovered.entries.contains(&id), pieces.count_ones())
        });
        let work = work.collect();
        let volumes = volumes.into_iter().map(|volume| volume.folder).collect();
        let builder = Builder::new(staging, Syncer::new(manifest.iter().len(), volumes), work);
        Ok((Self { builder, comparison, kept, surplus, diffed, worth_resuming }, lacking))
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
        let staging = &self.builder.staging;
        match error.kind() {
            ErrorKind::NotFound => Error::new(error).context(Disturbed(staging.shown(Some(id)))),
            _ => Error::new(error).context(staging.cannot_store(Some(id))),
        }
    }

    fn ids(&self) -> impl DoubleEndedIterator<Item = EntryId> + use<'a> {
        self.builder.staging.manifest.iter().map(|(id, _)| id)
    }

    fn folders(&self) -> impl DoubleEndedIterator<Item = EntryId> + use<'a> {
        let manifest = self.builder.staging.manifest;
        self.ids().filter(|&id| manifest[id].kind == Kind::Folder)
    }

    fn sync(&mut self) -> Result<()> {
        let Builder { staging, syncer, .. } = &mut self.builder;
        (syncer.add(|| staging.folder(staging.home())).and_then(|()| syncer.sync()))
            .with_context(|| staging.cannot_store(None))
    }

    /// Returns whether there was any.
    fn delete_surplus(&mut self) -> Result<bool> {
        if self.surplus.is_empty() {
            return Ok(false);
        }
        // After a crash, a file that has moved must not be missing under both of its names.
        self.each(self.folders(), |Builder { staging, syncer, .. }, id| {
            syncer.add(|| staging.folder(Some(id)))
        })?;
        self.sync()?;
        self.surplus.delete(&mut self.builder.staging).map(|()| true)
    }

    fn audit(&mut self) -> Result<TimedCheck> {
        TimedCheck::run(|| audit(&mut self.builder.staging, self.comparison))
            .map(|(check, ())| check)
    }
}

impl Store for Tree<'_> {
    fn begin(&mut self) -> Result<()> {
        let staging = &mut self.builder.staging;
        let staged = staging.staged().into_iter().map(|id| staging.manifest.path(id)).collect();
        staging.state.record(staged).with_context(|| staging.cannot_store(None))?;
        self.each(self.folders(), |builder, id| match builder.staging.is_new(id) {
            true => builder.prepare_folder(id),
            false => restrict_folder(&mut builder.staging, id),
        })
    }

    fn old_version(&mut self, file: EntryId) -> Option<std::fs::File> {
        self.builder.staging.old_version(file)
    }

    fn write(&mut self, piece: Piece, data: &[u8]) -> Result<()> {
        self.worth_resuming = true;
        self.builder.write(piece, data).map_err(|error| self.explain(piece.file, error))
    }

    fn finish(&mut self) -> Result<Vec<String>> {
        if self.diffed.is_stale() {
            self.kept
                .weakly_stamped
                .iter()
                .for_each(|&id| self.builder.staging.verified.invalidate(id));
        }
        self.each(self.ids(), Builder::complete)?;
        self.each(self.ids(), include_unwritten)?;
        self.sync()?;
        let audited = self.audit()?;

        // What has to make way goes as late as it can.
        let (replacing, others): (Vec<_>, Vec<_>) = (self.builder.staging.staged().into_iter())
            .partition(|&id| self.surplus.makes_way_for(id));
        self.each(others, |builder, id| rename(&mut builder.staging, id))?;
        for id in replacing {
            self.surplus.make_way(&mut self.builder.staging, id)?;
            self.each([id], |builder, id| rename(&mut builder.staging, id))?;
        }
        self.builder.staging.state.forget();
        relink::relink(&mut self.builder.staging)?;
        let outdated = std::mem::take(&mut self.kept.outdated_attributes);
        self.each(outdated, update_attributes)?;
        let deleted = self.delete_surplus()?;
        let staging = &mut self.builder.staging;
        staging.state.leave_tree().with_context(|| staging.cannot_store(staging.home()))?;
        self.each(self.folders().rev(), finish_folder)?;
        self.sync()?;

        let Staging { manifest, verified, .. } = &self.builder.staging;
        // Where case does not matter, a name that was deleted may have been a kept file's.
        if deleted
            || audited.is_stale()
            || manifest.files().any(|(id, _)| verified.needs_recheck(id))
        {
            self.audit()?;
        }
        let omitted = self.builder.omissions.remarks(self.builder.staging.manifest);
        Ok([omitted, self.surplus.remarks()?].concat())
    }

    fn abandon(&mut self, cause: &Error) {
        let is_full = cause.downcast_ref::<io::Error>().is_some_and(|error| {
            matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
        });
        // A full disk hurts the whole node, so it gets its space back. What a disk has refused
        // stays in the page cache, where the next run would find it right.
        if (is_full || self.builder.syncer.has_failed() || !self.worth_resuming)
            && let Err(error) = self.builder.staging.state.discard(|_| false)
        {
            warn!("cannot remove the unfinished files: {error}");
        }
    }
}

/// At the sender, a folder's mode may be all that protects its files. So an existing folder that
/// is more open is restricted before any of them arrives.
fn restrict_folder(staging: &mut Staging, id: EntryId) -> io::Result<()> {
    let folder = staging.folder(Some(id))?;
    let folder = Inode::Open(&folder);
    let stat = folder.stat()?;
    match staging.effective(id).restricted(folder, &stat)? {
        Some(restricted) if may_change(&stat) => {
            restricted.apply_to(folder, PriorXattrs::Unknown).map(drop)
        }
        _ => Ok(()),
    }
}

/// Adds folders and kept files to the sync, since whoever wrote them may not have synced them, and
/// records the entries that were left out.
fn include_unwritten(builder: &mut Builder, id: EntryId) -> io::Result<()> {
    let Builder { staging, syncer, omissions, .. } = builder;
    match (&staging.manifest[id].kind, staging.place(id)) {
        (Kind::Folder, _) => syncer.add(|| staging.folder(Some(id)))?,
        (Kind::File(_), Place::Final) => {
            syncer.add(|| staging.dirent(id)?.open(OFlag::O_RDONLY).map(Rc::new))?;
        }
        (_, Place::Omitted) => omissions.add(id, vec![Omission::DeviceNode]),
        _ => {}
    }
    Ok(())
}

fn rename(staging: &mut Staging, id: EntryId) -> io::Result<()> {
    let (staged, target) = (staging.dirent(id)?, staging.final_dirent(id)?);
    let moving = |staging: &mut Staging, how: fn(&_, &_) -> io::Result<()>| {
        how(&staged, &target).map(|()| staging.set_place(id, Place::Final))
    };
    match staging.manifest[id].kind {
        Kind::File(_) => staging.restamping(id, |staging| moving(staging, Dirent::move_to)),
        Kind::HardLink(file) => {
            staging.restamping(file, |staging| moving(staging, Dirent::move_link_to))
        }
        _ => moving(staging, Dirent::move_to),
    }
}

/// Gives a file that has the right content the right attributes.
fn update_attributes(builder: &mut Builder, id: EntryId) -> io::Result<()> {
    let file = builder.staging.dirent(id)?.open(OFlag::O_RDONLY)?;
    let apply_to = |staging: &mut Staging| {
        staging.effective(id).apply_to(Inode::Open(&file), PriorXattrs::Unknown)
    };
    let applied = builder.staging.restamping(id, apply_to)?;
    builder.omissions.add(id, applied.omissions);
    builder.syncer.add_written(file)
}

/// Gives a folder its attributes: last, since filling it changes its time, and after those inside
/// it, since its mode may forbid entry.
fn finish_folder(builder: &mut Builder, id: EntryId) -> io::Result<()> {
    let (open, effective) = (builder.staging.folder(Some(id))?, builder.staging.effective(id));
    let folder = Inode::Open(&open);
    let stat = folder.stat()?;
    if !effective.match_those_of(folder, &stat)? {
        let omissions = match effective.apply_to(folder, PriorXattrs::Unknown) {
            Ok(applied) => applied.omissions,
            Err(_) if !may_change(&stat) => vec![Omission::ForeignFolder],
            Err(error) => return Err(error),
        };
        builder.omissions.add(id, omissions);
    }
    builder.syncer.add(|| Ok(open))
}
