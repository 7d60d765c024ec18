//! Each file's stamp and mode at the time when its content was last verified.

use nix::sys::stat::FileStat;

use crate::cast::manifest::EntryId;
use crate::cast::stamp::FileStamp;

/// One for each entry. Only those of files mean anything.
pub struct Verified(Vec<Record>);

#[derive(Clone, Copy, Default)]
struct Record {
    /// `None` if someone else may have written to the file.
    stamp: Option<FileStamp>,
    mode: u32,
}

impl Verified {
    pub fn new(entries: usize) -> Self {
        Self(vec![Record::default(); entries])
    }

    pub fn set(&mut self, id: EntryId, stat: &FileStat) {
        self.0[id.index()] = Record { stamp: Some(FileStamp::of_stat(stat)), mode: stat.st_mode };
    }

    /// Has the file's content checked again.
    pub fn invalidate(&mut self, id: EntryId) {
        self.0[id.index()].stamp = None;
    }

    /// Records the stamp after our own change. A file that had changed before still needs a check.
    pub fn renew(&mut self, id: EntryId, stat: &FileStat, was_intact: bool) {
        self.set(id, stat);
        if !was_intact {
            self.invalidate(id);
        }
    }

    pub fn is_intact(&self, id: EntryId, stat: &FileStat) -> bool {
        self.0[id.index()].stamp == Some(FileStamp::of_stat(stat))
    }

    pub fn needs_recheck(&self, id: EntryId) -> bool {
        self.0[id.index()].stamp.is_none()
    }

    pub fn has_same_mode(&self, id: EntryId, stat: &FileStat) -> bool {
        self.0[id.index()].mode == stat.st_mode
    }
}
