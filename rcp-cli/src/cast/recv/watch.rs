//! Notices another program's writes to a file, between our own.

use std::fs::File;
use std::io;

use crate::cast::stamp::{FileStamp, has_exact_stamps};

/// The default one watches nothing.
#[derive(Default)]
pub struct Watch {
    /// The stamp after our last write.
    last: Option<FileStamp>,
    has_seen_change: bool,
}

impl Watch {
    pub fn on(file: &File) -> io::Result<Self> {
        let last = has_exact_stamps(file).then(|| FileStamp::of_file(file)).transpose()?;
        Ok(Self { last, has_seen_change: false })
    }

    /// Whether every change so far has been ours.
    pub fn is_undisturbed(&mut self, file: &File) -> io::Result<bool> {
        if let Some(last) = self.last {
            self.has_seen_change |= FileStamp::of_file(file)? != last;
        }
        Ok(!self.has_seen_change)
    }

    /// Makes a change of our own, which leaves the file at least `end` bytes long.
    pub fn write(
        &mut self,
        file: &File,
        end: u64,
        write: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        self.is_undisturbed(file)?;
        write()?;
        if let Some(last) = &mut self.last {
            let now = FileStamp::of_file(file)?;
            // A truncation that had to wait for our write shows only in the size.
            self.has_seen_change |= now.size != last.size.max(end);
            *last = now;
        }
        Ok(())
    }
}
