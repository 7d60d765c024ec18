//! Reads and sets attributes, through a descriptor or, for what cannot be opened, by name.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind};

use nix::fcntl::AtFlags;
use nix::sys::stat::{FileStat, Mode, UtimensatFlags, fchmod, fstat, futimens, utimensat};
use nix::sys::time::TimeSpec;
use nix::unistd::{Gid, Uid, fchown, fchownat};
use xattr::FileExt;

use super::dirent::Dirent;
use crate::cast::xattrs::{self, Xattr};

#[derive(Clone, Copy)]
pub enum Inode<'a> {
    Open(&'a File),
    /// A link, FIFO or device node.
    At(&'a Dirent),
}

impl Inode<'_> {
    pub fn stat(self) -> io::Result<FileStat> {
        match self {
            Self::Open(file) => Ok(fstat(file)?),
            Self::At(dirent) => dirent.stat()?.ok_or(ErrorKind::NotFound.into()),
        }
    }

    pub fn set_owner(self, user: Uid, group: Gid) -> io::Result<()> {
        let (user, group, no_follow) = (Some(user), Some(group), AtFlags::AT_SYMLINK_NOFOLLOW);
        Ok(match self {
            Self::Open(file) => fchown(file, user, group),
            Self::At(dirent) => fchownat(&*dirent.folder, &*dirent.name, user, group, no_follow),
        }?)
    }

    pub fn set_mode(self, mode: Mode) -> io::Result<()> {
        match self {
            Self::Open(file) => Ok(fchmod(file, mode)?),
            Self::At(dirent) => dirent.set_mode(mode),
        }
    }

    pub fn set_modified(self, time: &TimeSpec) -> io::Result<()> {
        let (accessed, no_follow) = (&TimeSpec::UTIME_OMIT, UtimensatFlags::NoFollowSymlink);
        Ok(match self {
            Self::Open(file) => futimens(file, accessed, time),
            Self::At(dirent) => {
                utimensat(&*dirent.folder, &*dirent.name, accessed, time, no_follow)
            }
        }?)
    }

    pub fn xattrs(self) -> io::Result<Vec<Xattr>> {
        match self {
            Self::Open(file) => xattrs::read(file.list_xattr(), |name| file.get_xattr(name)),
            Self::At(dirent) => {
                let path = dirent.path();
                xattrs::read(xattr::list(&path), |name| xattr::get(&path, name))
            }
        }
    }

    pub fn set_xattr(self, Xattr { name, value, .. }: &Xattr) -> io::Result<()> {
        match self {
            Self::Open(file) => file.set_xattr(name, value),
            Self::At(dirent) => xattr::set(dirent.path(), name, value),
        }
    }

    /// It is no error if another receiver has just done so.
    pub fn remove_xattr(self, name: &OsStr) -> io::Result<()> {
        let removed = match self {
            Self::Open(file) => file.remove_xattr(name),
            Self::At(dirent) => xattr::remove(dirent.path(), name),
        };
        match removed {
            Err(error) if error.raw_os_error() == Some(nix::libc::ENODATA) => Ok(()),
            removed => removed,
        }
    }
}
