//! One way to the attributes of what is open and of what cannot be opened.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind};

use nix::fcntl::AtFlags;
use nix::sys::stat::{FileStat, Mode, UtimensatFlags, fchmod, fstat, futimens, utimensat};
use nix::sys::time::TimeSpec;
use nix::unistd::{Gid, Uid, fchown, fchownat};
use xattr::FileExt;

use super::spot::Spot;
use crate::cast::xattrs::{self, Xattr};

#[derive(Clone, Copy)]
pub enum Inode<'a> {
    Open(&'a File),
    /// A link, FIFO or device node.
    At(&'a Spot),
}

impl Inode<'_> {
    pub fn stat(self) -> io::Result<FileStat> {
        match self {
            Self::Open(file) => Ok(fstat(file)?),
            Self::At(spot) => spot.stat()?.ok_or(ErrorKind::NotFound.into()),
        }
    }

    pub fn set_owner(self, user: Uid, group: Gid) -> io::Result<()> {
        let (user, group, no_follow) = (Some(user), Some(group), AtFlags::AT_SYMLINK_NOFOLLOW);
        Ok(match self {
            Self::Open(file) => fchown(file, user, group),
            Self::At(spot) => fchownat(&*spot.folder, &*spot.name, user, group, no_follow),
        }?)
    }

    pub fn set_mode(self, mode: Mode) -> io::Result<()> {
        match self {
            Self::Open(file) => Ok(fchmod(file, mode)?),
            Self::At(spot) => spot.set_mode(mode),
        }
    }

    pub fn set_modified(self, time: &TimeSpec) -> io::Result<()> {
        let (accessed, no_follow) = (&TimeSpec::UTIME_OMIT, UtimensatFlags::NoFollowSymlink);
        Ok(match self {
            Self::Open(file) => futimens(file, accessed, time),
            Self::At(spot) => utimensat(&*spot.folder, &*spot.name, accessed, time, no_follow),
        }?)
    }

    pub fn xattrs(self) -> io::Result<Vec<Xattr>> {
        match self {
            Self::Open(file) => xattrs::read(file.list_xattr(), |name| file.get_xattr(name)),
            Self::At(spot) => {
                let path = spot.path();
                xattrs::read(xattr::list(&path), |name| xattr::get(&path, name))
            }
        }
    }

    pub fn set_xattr(self, Xattr { name, value, .. }: &Xattr) -> io::Result<()> {
        match self {
            Self::Open(file) => file.set_xattr(name, value),
            Self::At(spot) => xattr::set(spot.path(), name, value),
        }
    }

    /// It is no error if another receiver has just done so.
    pub fn remove_xattr(self, name: &OsStr) -> io::Result<()> {
        let removed = match self {
            Self::Open(file) => file.remove_xattr(name),
            Self::At(spot) => xattr::remove(spot.path(), name),
        };
        match removed {
            Err(error) if error.raw_os_error() == Some(nix::libc::ENODATA) => Ok(()),
            removed => removed,
        }
    }
}
