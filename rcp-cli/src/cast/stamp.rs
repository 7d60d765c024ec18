//! Telling that a file has changed without reading it.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;

use nix::sys::statfs::{
    BTRFS_SUPER_MAGIC, EXT4_SUPER_MAGIC, NFS_SUPER_MAGIC, XFS_SUPER_MAGIC, fstatfs,
};

use super::manifest::Time;

/// A shorter file is read a second time from the page cache, which is cheaper than a sync.
const MIN_SYNCED_BYTES: u64 = 16 << 20;

/// Changes whenever a file is replaced or written, except [through a mapping](covers_mappings).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub inode: (u64, u64),
    pub size: u64,
    changed: Time,
}

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            inode: (metadata.dev(), metadata.ino()),
            size: metadata.len(),
            changed: Time(metadata.ctime(), metadata.ctime_nsec()),
        }
    }

    pub fn of_file(file: &File) -> io::Result<Self> {
        file.metadata().map(|metadata| Self::of(&metadata))
    }
}

/// Tries to make the stamp of a file of `size` bytes change at writes through mappings too.
///
/// Only the write that makes a mapped page dirty enters the kernel and stamps the file. A sync
/// makes all pages clean, on file systems that track them; tmpfs, for one, does not.
pub fn covers_mappings(file: &File, size: u64) -> bool {
    let tracks_pages = [EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC, NFS_SUPER_MAGIC];
    size >= MIN_SYNCED_BYTES
        && fstatfs(file).is_ok_and(|volume| tracks_pages.contains(&volume.filesystem_type()))
        && file.sync_data().is_ok()
}
