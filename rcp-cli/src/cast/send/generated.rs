//! Files that are made up as they are read, as in /proc and /sys. Their size means nothing.

use std::fs::{File, Metadata};
use std::io;
use std::io::Read;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Result, ensure};
use nix::fcntl::OFlag;

use crate::units::Size;

/// They are held in memory, since a second reading would give something else.
pub const MAX_TOTAL_BYTES: u64 = 64 << 20;
const BLOCK_BYTES: u64 = 8192;

/// The content of such a file, which may take `room` bytes. `None` if the file is an ordinary one.
pub fn read(path: &Path, metadata: &Metadata, room: u64) -> Result<Option<Vec<u8>>> {
    if metadata.blocks() > 0 {
        return Ok(None);
    }
    let file = open(path)?;
    // A size that moves belongs to a file that is being written, which its stamp will show.
    if ends_at(&file, metadata.len())? || file.metadata()?.len() != metadata.len() {
        return Ok(None);
    }
    // Opened anew and read in whole blocks, because some answer only one read, or no odd one.
    let mut data = Vec::with_capacity(BLOCK_BYTES as usize);
    open(path)?.take((room + 1).next_multiple_of(BLOCK_BYTES)).read_to_end(&mut data)?;
    ensure!(
        data.len() as u64 <= room,
        "its size is not its length, and a transfer holds at most {} of such files; copy it first",
        Size(MAX_TOTAL_BYTES)
    );
    data.shrink_to_fit();
    Ok(Some(data))
}

/// Opens a source. Without the flag, a FIFO put in the file's place would block for ever.
pub fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path)
}

fn ends_at(file: &File, size: u64) -> io::Result<bool> {
    let last = size.saturating_sub(1);
    Ok(last + file.read_at(&mut [0; 64], last)? as u64 == size)
}
