//! What a chunk holds: many short messages, or one long one.

use std::ops::Range;

use bytes::Bytes;

use crate::crypto::Payload;
use crate::limits::MAX_BUNDLE_BYTES;
use crate::pool::Spare;
use crate::wire::bundle;
use crate::{Buffer, Message, Pool};

/// The longest bundle that leaves no frame half empty, when a fragment has `room` bytes.
pub(crate) fn bundle_limit(room: usize) -> usize {
    if room < MAX_BUNDLE_BYTES {
        MAX_BUNDLE_BYTES - MAX_BUNDLE_BYTES % room
    } else {
        MAX_BUNDLE_BYTES
    }
}

/// How a message goes into a chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Framing {
    /// Behind its length, in a chunk that other messages may share.
    Bundled,
    /// As a chunk of its own.
    Whole,
    /// The same, for [`Bytes`] from the machine's own pool, which it may drop at any time.
    Pooled,
}

impl Framing {
    /// The better one for a message of this length.
    #[inline]
    pub fn of(message: &Message<'_>) -> Self {
        if message.is_bundled() { Self::Bundled } else { Self::Whole }
    }
}

#[derive(Debug)]
pub(crate) enum Content {
    Bundle(Buffer),
    Long(Bytes),
}

impl Content {
    #[inline(always)]
    pub fn new(message: &Message<'_>, framing: Framing, spare: &mut Spare, pool: &Pool) -> Self {
        if framing != Framing::Bundled {
            return Self::Long(keep(message, framing, pool));
        }
        let mut buffer = spare.take(bundle::bundled_len(message.len()), pool);
        bundle::write(message, &mut buffer);
        Self::Bundle(buffer)
    }

    /// Adds a message to a bundle, unless the bundle would be longer than `limit`.
    #[inline(always)]
    pub fn append(&mut self, message: &Message<'_>, limit: usize, pool: &Pool) -> bool {
        let needed = bundle::bundled_len(message.len());
        match self {
            Self::Bundle(buffer) if buffer.len() + needed <= limit => {
                bundle::write(message, buffer.grow(needed, MAX_BUNDLE_BYTES, pool));
                true
            }
            _ => false,
        }
    }

    pub fn into_bytes(self) -> Bytes {
        match self {
            Self::Bundle(buffer) => Bytes::from_owner(buffer),
            Self::Long(bytes) => bytes,
        }
    }

    pub fn is_bundle(&self) -> bool {
        matches!(self, Self::Bundle(_))
    }

    #[inline]
    pub fn len(&self) -> u32 {
        match self {
            Self::Bundle(buffer) => buffer.len() as u32,
            Self::Long(bytes) => bytes.len() as u32,
        }
    }

    #[inline]
    pub fn payload(&self, range: Range<u32>) -> Payload<'_> {
        let range = range.start as usize..range.end as usize;
        match self {
            Self::Bundle(buffer) => Payload::Borrowed(&buffer[range]),
            Self::Long(bytes) => Payload::Shared(bytes, range),
        }
    }
}

/// The payload in memory that a machine may drop.
fn keep(message: &Message<'_>, framing: Framing, pool: &Pool) -> Bytes {
    match message {
        Message::Bytes(bytes) if framing != Framing::Pooled => pool.deferrer().guard(bytes),
        other => other.to_bytes(pool),
    }
}
