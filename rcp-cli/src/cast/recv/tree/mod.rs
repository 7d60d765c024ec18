//! A folder as a destination.
//!
//! Everything new is built under temporary names beside its final place. Only when all of it is
//! verified and synced is it renamed into place, so the old files survive any failure.

mod attributes;
mod relink;
mod resume;
mod salvage;
mod site;
mod spot;
mod survey;
#[cfg(test)]
mod tests;
mod volumes;

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Error, Result};
use nix::fcntl::OFlag;
use nix::sys::stat::{SFlag, fstat};
use nix::unistd::close;
use tracing::warn;

use self::attributes::may_change;
use self::site::{Place, Site};
use self::volumes::Volume;
use super::compare::Comparison;
use super::store::{Store, write_behind};
use crate::cast::args::Privileges;
use crate::cast::manifest::{Content, EntryId, Kind, Manifest};
use crate::cast::pieces::{Piece, PieceSet};

/// Up to this many entries are synced one by one, which does not wait for other programs' writes.
/// More are synced with their whole file system, which costs one call. Those that are there
/// already count too: whoever wrote them may not have synced them.
const FEW_ENTRIES: usize = 32;

pub struct Tree<'a> {
    site: Site<'a>,
    volumes: Vec<Volume>,
    /// One for each entry. It means nothing for those that are not new.
    work: Vec<Work>,
    /// Files that have the right content, but not the right attributes.
    retouch: Vec<EntryId>,
    writing: Option<(EntryId, File)>,
    /// The files and folders to sync one by one, if they are few.
    to_sync: Option<Vec<Rc<File>>>,
    /// Whether something is staged that the next run could use.
    worth_resuming: bool,
}

#[derive(Clone, Copy)]
struct Work {
    /// Whether it is on disk already, finished or not.
    exists: bool,
    pieces_left: u32,
    is_complete: bool,
}

impl<'a> Tree<'a> {
    /// Works out what DIR lacks, and checks that there is room for it.
    pub fn plan(
        dir: &'a Path,
        node: &str,
        manifest: &'a Manifest,
        privileges: Privileges,
        comparison: Comparison,
    ) -> Result<(Self, PieceSet)> {
        let layout = comparison.layout;
        let mut site = Site::claim(dir, node, manifest, privileges)?;
        let retouch = survey::survey(&mut site, comparison)?;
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
            let pieces_left = pieces.count_ones() as u32;
            Work { exists: salvage.entries.contains(&id), pieces_left, is_complete: false }
        });
        let work = work.collect();
        let to_sync = (manifest.iter().len() <= FEW_ENTRIES).then(Vec::new);
        Ok((Self { site, volumes, work, retouch, writing: None, to_sync, worth_resuming }, lacking))
    }

    fn open_for_writing(&mut self, id: EntryId) -> io::Result<File> {
        if let Some((_, file)) = self.writing.take().filter(|&(open, _)| open == id) {
            return Ok(file);
        }
        let spot = self.site.spot(id)?;
        let existed = std::mem::replace(&mut self.work[id.index()].exists, true);
        if existed { spot.open(OFlag::O_WRONLY) } else { spot.create_file() }
    }

    fn write_piece(&mut self, piece: Piece, data: &[u8]) -> io::Result<()> {
        let file = self.open_for_writing(piece.file)?;
        file.write_all_at(data, piece.offset)?;
        write_behind(&file, piece.offset..piece.end());
        let work = &mut self.work[piece.file.index()];
        work.pieces_left -= 1;
        if work.pieces_left == 0 {
            return self.complete_file(piece.file, file);
        }
        self.writing = Some((piece.file, file));
        Ok(())
    }

    fn complete_file(&mut self, id: EntryId, file: File) -> io::Result<()> {
        if let Kind::File(Content { size, holes }) = &self.site.manifest[id].kind
            && !holes.is_empty()
        {
            file.set_len(*size)?;
        }
        self.site.granted(id).put_on(&file)?;
        self.work[id.index()].is_complete = true;
        match &mut self.to_sync {
            Some(to_sync) => to_sync.push(Rc::new(file)),
            // NFS reports a failed write here.
            None => close(file)?,
        }
        Ok(())
    }

    /// Builds an entry for which no data came.
    fn complete(&mut self, id: EntryId) -> io::Result<()> {
        let (spot, granted) = (self.site.spot(id)?, self.site.granted(id));
        let node = |kind, number| {
            spot.create_node(kind, number).and_then(|()| granted.put_at(&spot, false))
        };
        match &self.site.manifest[id].kind {
            Kind::Folder => Ok(()),
            Kind::File(_) => {
                self.open_for_writing(id).and_then(|file| self.complete_file(id, file))
            }
            Kind::Symlink(target) => {
                spot.create_symlink(target).and_then(|()| granted.put_at(&spot, true))
            }
            &Kind::HardLink(file) => {
                if self.site.is_new(file) && !self.work[file.index()].is_complete {
                    self.complete(file)?;
                }
                spot.create_hard_link(&self.site.spot(file)?)
            }
            Kind::Fifo => node(SFlag::S_IFIFO, 0),
            &Kind::Device { is_block, number } => node(survey::device_type(is_block), number),
        }
    }

    fn sync(&mut self) -> Result<()> {
        let synced = match &self.to_sync {
            Some(to_sync) => to_sync.iter().try_for_each(|file| file.sync_all()),
            None => self.volumes.iter().try_for_each(Volume::sync),
        };
        // What the disk refused stays in the page cache, where the next run would find it right.
        self.worth_resuming &= synced.is_ok();
        synced.with_context(|| self.site.cannot_store(None))
    }

    fn rename_into_place(&mut self) -> Result<()> {
        for id in self.site.staged() {
            self.site.with(id, |site| {
                let (staged, target) = (site.spot(id)?, site.final_spot(id)?);
                match site.manifest[id].kind {
                    Kind::HardLink(_) => staged.move_link_to(&target),
                    _ => staged.move_to(&target),
                }
            })?;
            self.site.set_place(id, Place::Final);
        }
        self.site.state.forget();
        Ok(())
    }

    /// Gives folders their attributes: last, since filling one changes its time, and from the
    /// inside out, since its mode may forbid entry. Returns how many belong to someone else.
    fn finish_folders(&mut self) -> Result<usize> {
        let mut foreign = 0;
        for (id, _) in
            self.site.manifest.iter().rev().filter(|(_, entry)| entry.kind == Kind::Folder)
        {
            self.site.with(id, |site| {
                let (folder, granted) = (site.folder(Some(id))?, site.granted(id));
                let stat = fstat(&*folder)?;
                if granted.are_on(&stat) {
                    return Ok(());
                }
                granted.put_on(&folder).or_else(|error| {
                    foreign += 1;
                    if may_change(&stat) { Err(error) } else { Ok(()) }
                })
            })?;
        }
        Ok(foreign)
    }

    fn count(&self, test: impl Fn(&Site, EntryId) -> bool) -> usize {
        self.site.manifest.iter().filter(|&(id, _)| test(&self.site, id)).count()
    }
}

impl Store for Tree<'_> {
    fn begin(&mut self) -> Result<()> {
        let manifest = self.site.manifest;
        let staged = self.site.staged().into_iter().map(|id| manifest.path(id)).collect();
        self.site.state.record(staged).with_context(|| self.site.cannot_store(None))?;
        if let Some(to_sync) = &mut self.to_sync {
            to_sync.push(self.site.folder(None)?);
        }
        for (id, entry) in manifest.iter() {
            let is_new = self.site.is_new(id);
            if is_new && entry.kind == Kind::Folder && !self.work[id.index()].exists {
                self.site.with(id, |site| site.spot(id)?.create_folder())?;
            }
            let Some(to_sync) = &mut self.to_sync else { continue };
            to_sync.push(match &entry.kind {
                Kind::Folder => self.site.with(id, |site| site.folder(Some(id)))?,
                Kind::File(content) if !is_new && content.size > 0 => {
                    Rc::new(self.site.with(id, |site| site.spot(id)?.open(OFlag::O_RDONLY))?)
                }
                _ => continue,
            });
        }
        Ok(())
    }

    fn write(&mut self, piece: Piece, data: &[u8]) -> Result<()> {
        self.worth_resuming = true;
        self.write_piece(piece, data).with_context(|| self.site.cannot_store(Some(piece.file)))
    }

    fn finish(&mut self) -> Result<Vec<String>> {
        for (id, _) in self.site.manifest.iter() {
            if self.site.is_new(id) && !self.work[id.index()].is_complete {
                self.complete(id).with_context(|| self.site.cannot_store(Some(id)))?;
            }
        }
        let omitted = self.count(|site, id| site.place(id) == Place::Omitted);
        let stripped = self.count(|site, id| site.is_new(id) && site.granted(id).loses_set_id());
        self.sync()?;
        self.rename_into_place()?;
        relink::relink(&mut self.site)?;
        for &id in &self.retouch {
            self.site
                .with(id, |site| site.granted(id).put_on(&site.spot(id)?.open(OFlag::O_RDONLY)?))?;
        }
        let foreign = self.finish_folders()?;
        self.sync()?;

        let remarks = [
            (omitted, "device nodes left out, for want of --special-files"),
            (stripped, "set-id bits left out, for want of --special-files"),
            (foreign, "folders that keep their mode and time, being someone else's"),
        ];
        let remarks = remarks.into_iter().filter(|&(count, _)| count > 0);
        Ok(remarks.map(|(count, what)| format!("{what}: {count}")).collect())
    }

    fn abandon(&mut self, cause: &Error) {
        let is_full = cause.downcast_ref::<io::Error>().is_some_and(|error| {
            matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
        });
        // A full disk hurts the whole node, so it gets its space back.
        if (is_full || !self.worth_resuming)
            && let Err(error) = self.site.state.discard(|_| false)
        {
            warn!("cannot remove the unfinished files: {error}");
        }
    }
}
