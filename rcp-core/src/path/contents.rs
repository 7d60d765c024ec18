//! What a path's frames hold, as its session sees them.

use super::Load;
use crate::Nanos;
use crate::crypto::Payload;
use crate::sequence::FrameNumber;
use crate::wire::{Ack, Flags, PathId, Record};

/// An authentic frame that has not been seen before.
#[derive(Debug)]
pub(crate) struct Opened<'a> {
    pub path: PathId,
    pub number: FrameNumber,
    /// Bounds on how long it has waited on this host.
    pub waited: Nanos,
    pub waited_at_most: Nanos,
    pub flags: Flags,
    pub ack: Option<Ack<'a>>,
    pub record: Option<Record<'a>>,
}

impl Opened<'_> {
    /// Whether it carries a chunk all by itself, as a short request or reply does.
    #[inline(always)]
    pub fn has_whole_chunk(&self) -> bool {
        let Some(Record::Fragment(head, bytes)) = &self.record else { return false };
        bytes.len() == head.len as usize
    }
}

/// What goes into a frame besides the bytes that have been written to the batch.
pub(crate) struct Contents<'a> {
    pub flags: Flags,
    pub payload: Payload<'a>,
    /// Set if the frame is to be acknowledged.
    pub load: Option<Load>,
}

impl Contents<'_> {
    pub const NONE: Self = Self { flags: Flags::NONE, payload: Payload::NONE, load: None };

    pub fn of(load: Load) -> Self {
        Self { load: Some(load), ..Self::NONE }
    }
}
