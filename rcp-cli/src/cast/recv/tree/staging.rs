//! The staging area in DIR: where each entry of the manifest is at the moment.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, bail};
use nix::fcntl::OFlag;
use nix::sys::stat::{Mode, SFlag, fstat};

use super::attributes::{Effective, Policy};
use super::dirent::{Dirent, file_type, mode_of};
use super::inode::Inode;
use super::resume::ResumeState;
use super::verified::Verified;
use crate::cast::args::Privileges;
use crate::cast::manifest::{EntryId, Kind, Manifest};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// It is under its final name, and right.
    Final,
    /// It is built under a temporary name beside its final one.
    Staged,
    /// It is built under its own name, inside a staged folder. One rename moves them all.
    Inside,
    /// It is a device node that the receiver may not create.
    Omitted,
}

pub struct Staging<'a> {
    pub manifest: &'a Manifest,
    pub policy: Policy,
    pub state: ResumeState,
    pub verified: Verified,
    dir: &'a Path,
    root: Rc<File>,
    /// If DIR is not writable: the folder in it that has the resume state, and the refusal.
    home: Option<(EntryId, io::Error)>,
    places: Vec<Place>,
    /// The folders from the top down to the last one used. Neighbours in the manifest are
    /// neighbours on disk, so few lookups open anything.
    open: Vec<(EntryId, Rc<File>)>,
}

impl<'a> Staging<'a> {
    pub fn claim(
        dir: &'a Path,
        node: &str,
        manifest: &'a Manifest,
        privileges: Privileges,
    ) -> Result<Self> {
        let claim = || {
            fs::create_dir_all(dir)?;
            let root = Rc::new(File::open(dir)?);
            let refusal = match ResumeState::claim(&root, None, node) {
                Err(error) if is_read_only(&error) => error,
                claimed => return Ok((claimed?, None, root)),
            };
            let mut trees =
                manifest.iter().filter(|(_, it)| it.parent.is_none() && it.kind == Kind::Folder);
            let claimed = trees.find_map(|(id, tree)| {
                Some((id, ResumeState::claim(&root, Some(&tree.name), node).ok()?))
            });
            let Some((id, state)) = claimed else { return Err(refusal) };
            Ok((state, Some((id, refusal)), root))
        };
        let (state, home, root) =
            claim().with_context(|| format!("cannot write in {}", dir.display()))?;
        let places = vec![Place::Inside; manifest.iter().len()];
        let dir_is_set_gid = mode_of(&fstat(&*root)?).contains(Mode::S_ISGID);
        let (policy, verified) =
            (Policy { privileges, dir_is_set_gid }, Verified::new(places.len()));
        Ok(Self { manifest, policy, state, verified, dir, root, home, places, open: Vec::new() })
    }

    /// The folder that has the resume state. `None` is DIR.
    pub fn home(&self) -> Option<EntryId> {
        self.home.as_ref().map(|&(id, _)| id)
    }

    /// Fails if DIR is not writable, and one of its own entries is to be built.
    pub fn check_writable(&self) -> Result<()> {
        let Some((_, refusal)) = &self.home else { return Ok(()) };
        match self.manifest.iter().find(|&(id, it)| it.parent.is_none() && self.is_new(id)) {
            Some((_, entry)) => bail!(
                "cannot write in {}, where {} is to go: {refusal}",
                self.dir.display(),
                entry.name.display()
            ),
            None => Ok(()),
        }
    }

    pub fn place(&self, id: EntryId) -> Place {
        self.places[id.index()]
    }

    pub fn set_place(&mut self, id: EntryId, place: Place) {
        self.places[id.index()] = place;
    }

    /// Whether the entry is built anew.
    pub fn is_new(&self, id: EntryId) -> bool {
        matches!(self.place(id), Place::Staged | Place::Inside)
    }

    pub fn staged(&self) -> Vec<EntryId> {
        let ids = self.manifest.iter().map(|(id, _)| id);
        ids.filter(|&id| self.place(id) == Place::Staged).collect()
    }

    pub fn effective(&self, id: EntryId) -> Effective {
        Effective::new(self.manifest[id].attributes, self.manifest.xattrs(id), self.policy)
    }

    pub fn dirent(&mut self, id: EntryId) -> io::Result<Dirent> {
        let mut dirent = self.final_dirent(id)?;
        if self.place(id) == Place::Staged {
            dirent.name = self.state.staged_name(&dirent.name);
        }
        Ok(dirent)
    }

    /// The entry's own name in its parent, wherever that parent is.
    pub fn final_dirent(&mut self, id: EntryId) -> io::Result<Dirent> {
        let entry = &self.manifest[id];
        Ok(Dirent { folder: self.folder(entry.parent)?, name: entry.name.clone() })
    }

    /// The regular file that a staged one is to replace, if it can be read.
    pub fn old_version(&mut self, id: EntryId) -> Option<File> {
        let dirent = (self.place(id) == Place::Staged).then(|| self.final_dirent(id).ok())??;
        dirent.stat().ok()?.filter(|stat| file_type(stat) == SFlag::S_IFREG)?;
        dirent.open(OFlag::O_RDONLY).ok()
    }

    /// The open folder. `None` is DIR.
    pub fn folder(&mut self, id: Option<EntryId>) -> io::Result<Rc<File>> {
        let depth = self.open.iter().rposition(|&(open, _)| Some(open) == id);
        match (id, depth) {
            (None, _) => {
                self.open.clear();
                return Ok(Rc::clone(&self.root));
            }
            (Some(_), Some(depth)) => self.open.truncate(depth + 1),
            (Some(id), None) => {
                let folder = self.dirent(id)?.open_folder()?;
                self.open.push((id, folder));
            }
        }
        Ok(Rc::clone(&self.open[self.open.len() - 1].1))
    }

    /// Forgets the open folders, which may have been moved. Returns whether DIR itself has not.
    pub fn reenter(&mut self) -> bool {
        self.open.clear();
        let inode = |found: fs::Metadata| (found.dev(), found.ino());
        fs::metadata(self.dir)
            .map(inode)
            .is_ok_and(|named| self.root.metadata().map(inode).ok() == Some(named))
    }

    /// Does something that changes the stamp of `file` and not its content, such as a rename.
    pub fn restamping<T>(
        &mut self,
        file: EntryId,
        work: impl FnOnce(&mut Self) -> io::Result<T>,
    ) -> io::Result<T> {
        let before = Inode::At(&self.dirent(file)?).stat()?;
        let done = work(self)?;
        let after = Inode::At(&self.dirent(file)?).stat()?;
        let was_intact = self.verified.is_intact(file, &before) && before.st_ino == after.st_ino;
        self.verified.renew(file, &after, was_intact);
        Ok(done)
    }

    /// The final path, for messages.
    pub fn shown(&self, id: Option<EntryId>) -> PathBuf {
        id.map_or_else(|| self.dir.to_owned(), |id| self.dir.join(self.manifest.path(id)))
    }

    /// Does something to an entry, and names the entry if that fails.
    pub fn with<T>(
        &mut self,
        id: EntryId,
        work: impl FnOnce(&mut Self) -> io::Result<T>,
    ) -> Result<T> {
        work(self).with_context(|| self.cannot_store(Some(id)))
    }

    pub fn cannot_store(&self, id: Option<EntryId>) -> String {
        format!("cannot store {}", self.shown(id).display())
    }
}

fn is_read_only(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem)
}
