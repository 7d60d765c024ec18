//! Telling that a file has changed without reading it.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;

use nix::sys::stat::FileStat;
use nix::sys::statfs::{
    BTRFS_SUPER_MAGIC, EXT4_SUPER_MAGIC, FsType, NFS_SUPER_MAGIC, TMPFS_MAGIC, XFS_SUPER_MAGIC,
    fstatfs,
};

use super::manifest::Time;

/// A shorter file is read a second time from the page cache, which is cheaper than a sync.
const MIN_SYNCED_BYTES: u64 = 16 << 20;

/// Changes whenever a file is replaced or written, except [through a mapping](covers_mappings).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileStamp {
    pub inode: (u64, u64),
    pub size: u64,
    changed: Time,
}

impl FileStamp {
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            inode: (metadata.dev(), metadata.ino()),
            size: metadata.len(),
            changed: Time(metadata.ctime(), metadata.ctime_nsec()),
        }
    }

    pub fn of_stat(stat: &FileStat) -> Self {
        Self {
            inode: (stat.st_dev, stat.st_ino),
            size: stat.st_size as u64,
            changed: Time(stat.st_ctime, stat.st_ctime_nsec),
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
    size >= MIN_SYNCED_BYTES
        && is_on(file, [EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC, NFS_SUPER_MAGIC])
        && file.sync_data().is_ok()
}

/// Whether each write changes the stamp at once, and `stat` is cheap. On NFS, asking flushes.
pub fn has_exact_stamps(file: &File) -> bool {
    is_on(file, [EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC, TMPFS_MAGIC])
}

fn is_on(file: &File, types: [FsType; 4]) -> bool {
    fstatfs(file).is_ok_and(|volume| types.contains(&volume.filesystem_type()))
}
