//! What a receiver asks of the place where pieces go.

use std::fs::File;
use std::ops::Range;

use anyhow::{Error, Result};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use crate::cast::manifest::EntryId;
use crate::cast::pieces::Piece;

/// A folder, a device, or standard output.
pub trait Store {
    /// Called when the sender goes ahead. Nothing is written before.
    fn begin(&mut self) -> Result<()> {
        Ok(())
    }

    /// Whether pieces must come in the order of their numbers.
    fn needs_order(&self) -> bool {
        false
    }

    /// The file that this one is to replace, from which pieces may be taken.
    fn old_version(&mut self, _file: EntryId) -> Option<File> {
        None
    }

    /// Stores a verified piece. Each wanted piece comes once.
    fn write(&mut self, piece: Piece, data: &[u8]) -> Result<()>;

    /// Makes the result final and durable, and returns remarks for the user.
    fn finish(&mut self) -> Result<Vec<String>>;

    /// Tidies up after a failure.
    fn abandon(&mut self, _cause: &Error) {}
}

/// A destination that takes one run of bytes: a pipe, or a single file.
pub trait Sink {
    /// Whether it cannot go back to an earlier offset.
    const IS_SEQUENTIAL: bool;

    fn write_at(&mut self, offset: u64, data: &[u8]) -> Result<()>;

    /// Fills the remaining holes with zeros, and syncs. Returns remarks for the user.
    fn close(&mut self) -> Result<Vec<String>>;
}

impl<S: Sink> Store for S {
    fn needs_order(&self) -> bool {
        S::IS_SEQUENTIAL
    }

    fn write(&mut self, piece: Piece, data: &[u8]) -> Result<()> {
        self.write_at(piece.offset, data)
    }

    fn finish(&mut self) -> Result<Vec<String>> {
        self.close()
    }
}

const WRITE_BEHIND_BYTES: u64 = 32 << 20;

/// Has the disk start on a long file while the rest arrives, so that the final sync is short.
pub fn write_behind(file: &File, written: Range<u64>) {
    let stretch = written.start / WRITE_BEHIND_BYTES;
    if written.end / WRITE_BEHIND_BYTES > stretch {
        let len = WRITE_BEHIND_BYTES as i64;
        // On dirty pages this advice starts the writing without waiting for it. It is only advice.
        let _ =
            posix_fadvise(file, stretch as i64 * len, len, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
    }
}
