//! Modes, times and owners, as far as the receiver's user allows them.

use std::fs::File;
use std::io;

use nix::fcntl::AtFlags;
use nix::sys::stat::{FileStat, Mode, SFlag, UtimensatFlags, fchmod, futimens, utimensat};
use nix::sys::time::TimeSpec;
use nix::unistd::{Gid, Uid, fchown, fchownat};

use super::spot::{Spot, file_type};
use crate::cast::args::Privileges;
use crate::cast::manifest::{Attributes, Time};

const SET_ID: Mode = Mode::S_ISUID.union(Mode::S_ISGID);

/// The attributes that an entry gets on this node.
pub struct Granted {
    sent_mode: Mode,
    mode: Mode,
    modified: TimeSpec,
    owner: Option<(Uid, Gid)>,
}

impl Granted {
    pub fn new(sent: &Attributes, privileges: Privileges) -> Self {
        let sent_mode = Mode::from_bits_truncate(sent.mode);
        let Time(seconds, nanoseconds) = sent.modified;
        Self {
            sent_mode,
            mode: if privileges.special_files { sent_mode } else { sent_mode - SET_ID },
            modified: TimeSpec::new(seconds, nanoseconds),
            owner: privileges.owners.then(|| (sent.user.into(), sent.group.into())),
        }
    }

    pub fn loses_set_id(&self) -> bool {
        self.mode != self.sent_mode
    }

    /// Set-id bits that are there already may stay, because the file may be the source itself.
    pub fn are_on(&self, stat: &FileStat) -> bool {
        let mode = Mode::from_bits_truncate(stat.st_mode);
        (mode == self.mode || mode == self.sent_mode || file_type(stat) == SFlag::S_IFLNK)
            && self.modified == TimeSpec::new(stat.st_mtime, stat.st_mtime_nsec)
            && self.owner.is_none_or(|owner| owner == (stat.st_uid.into(), stat.st_gid.into()))
    }

    pub fn put_on(&self, file: &File) -> io::Result<()> {
        // The owner goes first, because changing it clears the set-id bits.
        if let Some((user, group)) = self.owner {
            fchown(file, Some(user), Some(group))?;
        }
        fchmod(file, self.mode)?;
        Ok(futimens(file, &TimeSpec::UTIME_OMIT, &self.modified)?)
    }

    /// The same for what cannot be opened. A link has no mode of its own.
    pub fn put_at(&self, spot: &Spot, is_link: bool) -> io::Result<()> {
        let (folder, name) = (&*spot.folder, &*spot.name);
        if let Some((user, group)) = self.owner {
            fchownat(folder, name, Some(user), Some(group), AtFlags::AT_SYMLINK_NOFOLLOW)?;
        }
        if !is_link {
            spot.set_mode(self.mode)?;
        }
        let no_follow = UtimensatFlags::NoFollowSymlink;
        Ok(utimensat(folder, name, &TimeSpec::UTIME_OMIT, &self.modified, no_follow)?)
    }
}

/// Whether this process may change the attributes of what `stat` describes.
pub fn may_change(stat: &FileStat) -> bool {
    let user = Uid::effective();
    user.is_root() || user.as_raw() == stat.st_uid
}
