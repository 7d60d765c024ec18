//! Modes, times, owners, ACLs and extended attributes, as far as the receiver allows them.
//!
//! Where something cannot be kept, the copy gets less than its source grants, and never more.

use std::io::{self, ErrorKind};

use nix::errno::Errno;
use nix::sys::stat::{FileStat, Mode, SFlag};
use nix::sys::time::TimeSpec;
use nix::unistd::Uid;

use super::dirent::{PRIVATE_FILE, file_type, mode_of, private_mode};
use super::inode::Inode;
use super::omissions::Omission;
use crate::cast::acl;
use crate::cast::args::Privileges;
use crate::cast::manifest::{Attributes, Time};
use crate::cast::xattrs::{Class, Xattr};

const SET_ID: Mode = Mode::S_ISUID.union(Mode::S_ISGID);
const GROUP_AND_OTHERS: Mode = Mode::S_IRWXG.union(Mode::S_IRWXO);

/// What holds for every entry of a transfer.
#[derive(Clone, Copy)]
pub struct Policy {
    pub privileges: Privileges,
    pub dir_is_set_gid: bool,
}

/// The attributes that an entry gets on this node.
pub struct Effective {
    sent: Attributes,
    xattrs: Vec<Xattr>,
    policy: Policy,
}

/// Whether an inode may have extended attributes before it gets the sender's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PriorXattrs {
    /// It was just created, in a folder without a default ACL.
    None,
    Unknown,
}

/// The outcome of [`Effective::apply_to`].
pub struct Applied {
    pub stat: FileStat,
    pub omissions: Vec<Omission>,
}

impl Effective {
    pub fn new(sent: Attributes, xattrs: Vec<Xattr>, policy: Policy) -> Self {
        Self { sent, xattrs, policy }
    }

    /// The mode to create a file with, where nobody else can reach it. Mostly it is the final one.
    pub fn initial_mode(&self) -> Mode {
        if self.xattrs.is_empty() {
            (self.sent_mode() - SET_ID) | PRIVATE_FILE
        } else {
            PRIVATE_FILE
        }
    }

    /// Set-id bits that are there already may stay, because the file may be the source itself.
    pub fn match_those_of(&self, inode: Inode, stat: &FileStat) -> io::Result<bool> {
        let modes = [self.mode_for(stat, &mut Vec::new()), self.sent_mode()];
        Ok((modes.contains(&mode_of(stat)) || file_type(stat) == SFlag::S_IFLNK)
            && self.modified() == TimeSpec::new(stat.st_mtime, stat.st_mtime_nsec)
            && self.has_owner(stat)
            && self.differences(&inode.xattrs()?).next().is_none())
    }

    /// If an existing folder is more open than its source, returns attributes that take the excess
    /// rights away and grant no new ones.
    pub fn restricted(mut self, folder: Inode, stat: &FileStat) -> io::Result<Option<Self>> {
        let (now, present) = (mode_of(stat), folder.xattrs()?);
        let excess = (now & GROUP_AND_OTHERS) - self.sent_mode();
        let is_more_open = !excess.is_empty()
            || !self.has_owner(stat)
            || self.differences(&present).any(|it| it.class == Class::AccessAcl);
        self.sent.mode = (now - excess).bits();
        Ok(is_more_open.then_some(self))
    }

    pub fn apply_to(&self, inode: Inode, prior: PriorXattrs) -> io::Result<Applied> {
        // The owner goes first, because changing it clears set-id bits and capabilities.
        if self.policy.privileges.owners {
            inode.set_owner(self.sent.user.into(), self.sent.group.into())?;
        }
        let mut omissions = Vec::new();
        let present = if prior == PriorXattrs::None { Vec::new() } else { inode.xattrs()? };
        let mut withheld = Mode::empty();
        for lost in self.apply_xattrs(inode, &present)? {
            omissions.push(self.omission_of(lost.class));
            withheld |= self.withheld_without(lost);
        }
        inode.set_modified(&self.modified())?;
        let mut stat = inode.stat()?;
        let mode = self.mode_for(&stat, &mut omissions) - withheld;
        if mode != mode_of(&stat) && file_type(&stat) != SFlag::S_IFLNK {
            inode.set_mode(mode)?;
            stat = inode.stat()?;
        }
        Ok(Applied { stat, omissions })
    }

    /// Returns those that the inode does not have afterwards.
    fn apply_xattrs(&self, inode: Inode, present: &[Xattr]) -> io::Result<Vec<&Xattr>> {
        let mut lost: Vec<_> = self.xattrs.iter().filter(|it| !present.contains(it)).collect();
        if self.differences(present).next().is_none() {
            return Ok(lost);
        }
        let stat = inode.stat()?;
        if file_type(&stat) != SFlag::S_IFLNK {
            // Setting attributes needs the right to write. Removing an ACL would give its mask to
            // the group.
            let changes_acl = self.differences(present).any(|it| it.class == Class::AccessAcl);
            let kept = if changes_acl { Mode::empty() } else { mode_of(&stat) };
            inode.set_mode(kept | private_mode(&stat))?;
        }
        self.stale(present).try_for_each(|it| inode.remove_xattr(&it.name))?;
        // The ACL goes last, because it sets the mode.
        lost.sort_by_key(|it| it.class == Class::AccessAcl);
        let mut refused = Vec::new();
        for xattr in lost {
            match self.may_set(xattr.class).then(|| inode.set_xattr(xattr)) {
                Some(Ok(())) => {}
                Some(Err(error)) if !is_refusal(&error) => return Err(error),
                _ => refused.push(xattr),
            }
        }
        Ok(refused)
    }

    /// The attributes to remove, and those to set.
    fn differences<'a>(&'a self, present: &'a [Xattr]) -> impl Iterator<Item = &'a Xattr> {
        // An NFSv4 ACL is never set, and always calls for a narrower mode.
        let matters = |class| self.may_set(class) || class == Class::Nfs4Acl;
        let missing =
            self.xattrs.iter().filter(move |it| matters(it.class) && !present.contains(it));
        self.stale(present).chain(missing)
    }

    /// The attributes to remove. Security labels are set by the node's policy, and always stay.
    fn stale<'a>(&'a self, present: &'a [Xattr]) -> impl Iterator<Item = &'a Xattr> {
        let is_ours = |class| !matches!(class, Class::Privileged | Class::Nfs4Acl);
        present.iter().filter(move |it| is_ours(it.class) && !self.xattrs.contains(it))
    }

    fn may_set(&self, class: Class) -> bool {
        match class {
            Class::User | Class::AccessAcl | Class::DefaultAcl => true,
            Class::Capability | Class::Privileged => self.policy.privileges.special_files,
            Class::Nfs4Acl => false,
        }
    }

    fn omission_of(&self, class: Class) -> Omission {
        match class {
            Class::AccessAcl | Class::Nfs4Acl => Omission::Acl,
            Class::DefaultAcl => Omission::DefaultAcl,
            _ if self.may_set(class) => Omission::Xattr,
            _ => Omission::PrivilegedXattr,
        }
    }

    fn withheld_without(&self, lost: &Xattr) -> Mode {
        let limit = match lost.class {
            Class::AccessAcl => Some(acl::posix_limit(&lost.value)),
            Class::Nfs4Acl => acl::nfs4_limit(&lost.value, self.sent.mode),
            _ => None,
        };
        limit.map_or(Mode::empty(), |limit| GROUP_AND_OTHERS - Mode::from_bits_truncate(limit))
    }

    fn mode_for(&self, stat: &FileStat, omissions: &mut Vec<Omission>) -> Mode {
        let Policy { privileges: Privileges { special_files, .. }, dir_is_set_gid } = self.policy;
        let (sent, is_folder) = (self.sent_mode(), file_type(stat) == SFlag::S_IFDIR);
        let mut mode = if special_files { sent } else { sent - SET_ID };
        if !is_folder {
            // With another owner, these bits would grant that owner's rights, which may be root's.
            mode.set(Mode::S_ISUID, mode.contains(Mode::S_ISUID) && stat.st_uid == self.sent.user);
            mode.set(Mode::S_ISGID, mode.contains(Mode::S_ISGID) && stat.st_gid == self.sent.group);
        } else if dir_is_set_gid || !special_files {
            // It has inherited the bit, or its owner wants it.
            mode |= mode_of(stat) & Mode::S_ISGID;
        }
        if !mode.contains(sent) {
            omissions.push(if special_files { Omission::SetIdOfAnother } else { Omission::SetId });
        }
        mode
    }

    fn has_owner(&self, stat: &FileStat) -> bool {
        !self.policy.privileges.owners
            || (stat.st_uid, stat.st_gid) == (self.sent.user, self.sent.group)
    }

    fn sent_mode(&self) -> Mode {
        Mode::from_bits_truncate(self.sent.mode)
    }

    fn modified(&self) -> TimeSpec {
        let Time(seconds, nanoseconds) = self.sent.modified;
        TimeSpec::new(seconds, nanoseconds)
    }
}

/// Removes the ACLs that a new folder has inherited, so that its contents inherit none.
pub fn remove_inherited_acls(folder: Inode) -> io::Result<()> {
    let is_acl = |it: &Xattr| matches!(it.class, Class::AccessAcl | Class::DefaultAcl);
    folder.xattrs()?.into_iter().filter(is_acl).try_for_each(|it| folder.remove_xattr(&it.name))
}

/// Whether this process may change the attributes of what `stat` describes.
pub fn may_change(stat: &FileStat) -> bool {
    let user = Uid::effective();
    user.is_root() || user.as_raw() == stat.st_uid
}

/// Whether the file system or our rights rule the attribute out, as opposed to a failing disk.
/// ext4 answers "no space" to one that does not fit in a block.
fn is_refusal(error: &io::Error) -> bool {
    use ErrorKind::*;
    matches!(
        error.kind(),
        Unsupported | PermissionDenied | InvalidInput | StorageFull | ArgumentListTooLong
    ) || error.raw_os_error() == Some(Errno::ERANGE as i32)
}
