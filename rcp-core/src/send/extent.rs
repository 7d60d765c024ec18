//! How a sender remembers what a frame has carried.

use std::ops::Range;

use crate::sequence::ChunkNumber;

/// The bytes of a chunk that one frame carries, or a run of frames.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    /// The place of the chunk's channel in its outbox.
    pub(super) queue: u16,
    pub(super) attempt: u16,
    pub(super) chunk: ChunkNumber,
    pub(super) offset: u32,
    pub(super) len: u32,
}

impl Extent {
    /// How many of the chunk's bytes lie before it.
    pub fn offset(&self) -> usize {
        self.offset as usize
    }

    pub(super) fn range(&self) -> Range<u32> {
        self.offset..self.offset + self.len
    }

    /// The extents of `room` bytes that a run is made of.
    #[inline]
    pub fn pieces(self, room: u32) -> impl ExactSizeIterator<Item = Self> {
        let piece = move |index| Self { offset: self.offset + index * room, len: room, ..self };
        (0..self.len / room).map(piece)
    }

    /// Grows by an extent that begins where this one ends. Returns false for any other.
    #[inline]
    pub fn merge(&mut self, next: &Self) -> bool {
        let follows = (self.chunk, self.queue, self.attempt, self.range().end)
            == (next.chunk, next.queue, next.attempt, next.offset);
        self.len += if follows { next.len } else { 0 };
        follows
    }

    /// Cuts the extent down to `room`, and returns the rest if there is any.
    pub(super) fn split_off(&mut self, room: u32) -> Option<Self> {
        let rest = self.len.checked_sub(room).filter(|rest| *rest > 0)?;
        self.len = room;
        Some(Self { offset: self.offset + room, len: rest, ..*self })
    }
}
