//! How each file looked when its content was last known to be right.

use nix::sys::stat::FileStat;

use crate::cast::manifest::EntryId;
use crate::cast::stamp::Stamp;

/// One for each entry. Only those of files mean anything.
pub struct Seals(Vec<Seal>);

#[derive(Clone, Copy, Default)]
struct Seal {
    /// `None` if someone else may have written to the file.
    stamp: Option<Stamp>,
    mode: u32,
}

impl Seals {
    pub fn new(entries: usize) -> Self {
        Self(vec![Seal::default(); entries])
    }

    pub fn set(&mut self, id: EntryId, stat: &FileStat) {
        self.0[id.index()] = Seal { stamp: Some(Stamp::of_stat(stat)), mode: stat.st_mode };
    }

    /// Has the file's content checked again.
    pub fn doubt(&mut self, id: EntryId) {
        self.0[id.index()].stamp = None;
    }

    /// Follows a change of our own, which proves nothing if the seal was not intact before it.
    pub fn renew(&mut self, id: EntryId, stat: &FileStat, was_intact: bool) {
        self.set(id, stat);
        if !was_intact {
            self.doubt(id);
        }
    }

    pub fn is_intact(&self, id: EntryId, stat: &FileStat) -> bool {
        self.0[id.index()].stamp == Some(Stamp::of_stat(stat))
    }

    pub fn is_doubted(&self, id: EntryId) -> bool {
        self.0[id.index()].stamp.is_none()
    }

    pub fn has_same_mode(&self, id: EntryId, stat: &FileStat) -> bool {
        self.0[id.index()].mode == stat.st_mode
    }
}
