//! Makes the new entries, under their temporary names.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use nix::fcntl::OFlag;
use nix::sys::stat::{SFlag, fstat};

use super::attributes::{PriorXattrs, remove_inherited_acls};
use super::diff::device_type;
use super::dirent::PRIVATE_FILE;
use super::inode::Inode;
use super::omissions::Omissions;
use super::staging::{Place, Staging};
use super::syncer::Syncer;
use crate::cast::manifest::{Content, EntryId, Kind};
use crate::cast::pieces::Piece;
use crate::cast::recv::store::write_behind;
use crate::cast::recv::watch::Watch;

pub struct Builder<'a> {
    pub staging: Staging<'a>,
    pub syncer: Syncer,
    pub omissions: Omissions,
    /// One for each entry. It means nothing for those that are not new.
    work: Vec<BuildState>,
    writing: Option<Writing>,
}

#[derive(Clone, Copy)]
pub struct BuildState {
    /// Whether it is on disk already, finished or not.
    exists: bool,
    pieces_left: u32,
    is_complete: bool,
}

impl BuildState {
    pub fn new(exists: bool, pieces_left: usize) -> Self {
        Self { exists, pieces_left: pieces_left as u32, is_complete: false }
    }
}

/// The file that pieces go to at the moment.
struct Writing {
    id: EntryId,
    file: File,
    prior: PriorXattrs,
    /// Whether it was as we had left it, when we opened it.
    was_intact: bool,
    watch: Watch,
}

impl Writing {
    fn is_intact(&mut self) -> io::Result<bool> {
        Ok(self.was_intact && self.watch.is_undisturbed(&self.file)?)
    }
}

impl<'a> Builder<'a> {
    pub fn new(staging: Staging<'a>, syncer: Syncer, work: Vec<BuildState>) -> Self {
        Self { staging, syncer, omissions: Omissions::default(), work, writing: None }
    }

    /// Makes a new folder ready for its contents.
    pub fn prepare_folder(&mut self, id: EntryId) -> io::Result<()> {
        let exists = self.work[id.index()].exists;
        if !exists {
            self.staging.dirent(id)?.create_folder()?;
        }
        if exists || self.staging.place(id) == Place::Staged {
            remove_inherited_acls(Inode::Open(&*self.staging.folder(Some(id))?))?;
        }
        Ok(())
    }

    pub fn write(&mut self, piece: Piece, data: &[u8]) -> io::Result<()> {
        let mut writing = self.open(piece.file)?;
        let Writing { file, watch, .. } = &mut writing;
        watch.write(file, piece.end(), || file.write_all_at(data, piece.offset))?;
        write_behind(file, piece.offset..piece.end());
        let work = &mut self.work[piece.file.index()];
        work.pieces_left -= 1;
        if work.pieces_left == 0 {
            return self.complete_file(writing);
        }
        self.writing = Some(writing);
        Ok(())
    }

    /// Builds a new entry for which no data came.
    pub fn complete(&mut self, id: EntryId) -> io::Result<()> {
        if !self.staging.is_new(id) || self.work[id.index()].is_complete {
            return Ok(());
        }
        let dirent = self.staging.dirent(id)?;
        match &self.staging.manifest[id].kind {
            Kind::Folder => return Ok(()),
            Kind::File(_) => return self.open(id).and_then(|file| self.complete_file(file)),
            &Kind::HardLink(file) => {
                self.complete(file)?;
                return self
                    .staging
                    .restamping(file, |staging| dirent.create_hard_link(&staging.dirent(file)?));
            }
            Kind::Symlink(target) => dirent.create_symlink(target)?,
            Kind::Fifo => dirent.create_node(SFlag::S_IFIFO, 0)?,
            &Kind::Device { is_block, number } => {
                dirent.create_node(device_type(is_block), number)?
            }
        }
        let applied =
            self.staging.effective(id).apply_to(Inode::At(&dirent), self.prior_xattrs(id))?;
        self.omissions.add(id, applied.omissions);
        Ok(())
    }

    fn prior_xattrs(&self, id: EntryId) -> PriorXattrs {
        if self.staging.place(id) == Place::Inside {
            PriorXattrs::None
        } else {
            PriorXattrs::Unknown
        }
    }

    fn open(&mut self, id: EntryId) -> io::Result<Writing> {
        match self.writing.take() {
            Some(writing) if writing.id == id => return Ok(writing),
            Some(mut other) => {
                let is_intact = other.is_intact()?;
                self.staging.verified.renew(other.id, &fstat(&other.file)?, is_intact);
            }
            None => {}
        }
        let dirent = self.staging.dirent(id)?;
        let existed = std::mem::replace(&mut self.work[id.index()].exists, true);
        let (file, prior, was_intact) = if existed {
            let file = dirent.open(OFlag::O_WRONLY)?;
            let was_intact = self.staging.verified.is_intact(id, &fstat(&file)?);
            (file, PriorXattrs::Unknown, was_intact)
        } else {
            // A staged folder is private, so its files need not be.
            let mode = match self.staging.place(id) {
                Place::Inside => self.staging.effective(id).initial_mode(),
                _ => PRIVATE_FILE,
            };
            (dirent.create_file(mode)?, self.prior_xattrs(id), true)
        };
        let stays_open = self.work[id.index()].pieces_left > 1;
        let watch = if stays_open { Watch::on(&file)? } else { Watch::default() };
        Ok(Writing { id, file, prior, was_intact, watch })
    }

    fn complete_file(&mut self, mut writing: Writing) -> io::Result<()> {
        let is_intact = writing.is_intact()?;
        let Writing { id, file, prior, .. } = writing;
        if let Kind::File(Content { size, holes }) = &self.staging.manifest[id].kind
            && !holes.is_empty()
        {
            file.set_len(*size)?;
        }
        let applied = self.staging.effective(id).apply_to(Inode::Open(&file), prior)?;
        self.staging.verified.renew(id, &applied.stat, is_intact);
        self.omissions.add(id, applied.omissions);
        self.work[id.index()].is_complete = true;
        self.syncer.add_written(file)
    }
}
