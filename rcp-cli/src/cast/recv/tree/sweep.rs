//! Deletes a file or a tree, or lists it, apart from what must stay.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use nix::sys::stat::{FileStat, SFlag, fstat};

use super::dirent::{Dirent, file_type, mode_of, private_mode};
use crate::cast::exclude::Excludes;
use crate::cast::manifest::{Deletion, MAX_DEPTH, is_reserved};

/// Hears what becomes of each path. A folder comes after what is in it.
pub type Observer<'a> = &'a mut dyn FnMut(&Path, Fate);

pub enum Fate {
    Goes {
        is_folder: bool,
    },
    /// It stays, because something is mounted there.
    Mounted,
    /// It stays, because it is or holds the source.
    Source,
    /// It stays, because another receiver may be at work on it.
    Unfinished,
    Failed(io::Error),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    List,
    Delete,
}

/// Tells mounts apart, even two of one file system, and the subvolumes of Btrfs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Mount {
    id: u64,
    device: u64,
}

impl Mount {
    pub fn of(file: &File) -> io::Result<Self> {
        // `statx` tells this only since Linux 5.8.
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", file.as_raw_fd())).map_err(
            |error| io::Error::other(format!("cannot tell its mount in /proc: {error}")),
        )?;
        let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok());
        let id = id.ok_or_else(|| io::Error::other("this kernel does not tell its mount"))?;
        Ok(Self { id, device: fstat(file)?.st_dev })
    }
}

pub struct Sweep<'a> {
    pub action: Action,
    pub excludes: &'a Excludes,
    pub deletion: &'a Deletion,
    pub observer: Observer<'a>,
}

impl Sweep<'_> {
    /// Sweeps what `stat` found at `dirent`, whose `path` is relative to DIR. Returns whether all
    /// of it goes.
    pub fn run(&mut self, dirent: &Dirent, stat: &FileStat, path: PathBuf) -> bool {
        match Mount::of(&dirent.folder) {
            Ok(mount) => self.visit(dirent, stat, &path, mount),
            Err(error) => self.fail(&path, error),
        }
    }

    fn visit(&mut self, dirent: &Dirent, stat: &FileStat, path: &Path, mount: Mount) -> bool {
        let is_folder = file_type(stat) == SFlag::S_IFDIR;
        if is_reserved(&dirent.name) || self.excludes.matches(|| path.to_owned(), is_folder) {
            return false;
        }
        if self.deletion.sources.contains(&(stat.st_ino, dirent.name.clone())) {
            (self.observer)(path, Fate::Source);
            return false;
        }
        let mut sweep = || {
            let own = Mount::of(&dirent.open(OFlag::O_PATH)?)?;
            // In an overlay, a file has the device of its layer.
            if own.id != mount.id || is_folder && own != mount {
                (self.observer)(path, Fate::Mounted);
                return Ok(false);
            }
            if is_folder && !self.empty(dirent, stat, path, mount)? {
                return Ok(false);
            }
            if self.action == Action::Delete {
                dirent.unlink(stat)?;
            }
            (self.observer)(path, Fate::Goes { is_folder });
            Ok(true)
        };
        sweep().unwrap_or_else(|error| self.fail(path, error))
    }

    fn empty(
        &mut self,
        folder: &Dirent,
        stat: &FileStat,
        path: &Path,
        mount: Mount,
    ) -> io::Result<bool> {
        if path.components().count() > MAX_DEPTH {
            return Err(io::Error::other(format!("it is over {MAX_DEPTH} levels deep")));
        }
        let is_unlocked = self.action == Action::Delete
            && !mode_of(stat).contains(private_mode(stat))
            && folder.unlock(stat).is_ok();
        let emptied = folder.children().and_then(|mut children| {
            children.sort_unstable_by(|one, other| one.name.cmp(&other.name));
            children.iter().try_fold(true, |all_go, child| {
                let Some(stat) = child.stat()? else { return Ok(all_go) };
                let path = path.join(&child.name);
                if is_reserved(&child.name) {
                    (self.observer)(&path, Fate::Unfinished);
                }
                Ok(self.visit(child, &stat, &path, mount) && all_go)
            })
        });
        if is_unlocked && !matches!(emptied, Ok(true)) {
            folder.set_mode(mode_of(stat))?;
        }
        emptied
    }

    fn fail(&mut self, path: &Path, error: io::Error) -> bool {
        use ErrorKind::*;
        // Another receiver that shares DIR has removed or replaced it first.
        let is_gone = matches!(
            error.kind(),
            NotFound | NotADirectory | IsADirectory | StaleNetworkFileHandle
        );
        if !is_gone {
            (self.observer)(path, Fate::Failed(error));
        }
        is_gone
    }
}
