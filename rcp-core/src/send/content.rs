//! What a parcel holds: many short messages, or one long one.

use std::ops::Range;

use bytes::Bytes;

use crate::crypto::Payload;
use crate::limits::MAX_PACK_BYTES;
use crate::wire::pack;
use crate::{Buffer, Message, Pool};

/// The longest pack that leaves no frame half empty, when a slice has `room` bytes.
pub(crate) fn pack_limit(room: usize) -> usize {
    if room < MAX_PACK_BYTES { MAX_PACK_BYTES - MAX_PACK_BYTES % room } else { MAX_PACK_BYTES }
}

#[derive(Debug)]
pub(crate) enum Content {
    Pack(Buffer),
    Long(Bytes),
}

impl Content {
    #[inline]
    pub fn new(message: Message<'_>, packed: bool, pool: &Pool) -> Self {
        if !packed {
            return Self::Long(message.into_bytes(pool));
        }
        let mut buffer = pool.take(pack::packed_len(message.len()));
        pack::write(&message, &mut buffer);
        Self::Pack(buffer)
    }

    /// Adds a message to a pack, unless the pack would be longer than `limit`.
    #[inline(always)]
    pub fn append(&mut self, message: &Message<'_>, limit: usize, pool: &Pool) -> bool {
        let needed = pack::packed_len(message.len());
        match self {
            Self::Pack(buffer) if buffer.len() + needed <= limit => {
                pack::write(message, buffer.grow(needed, MAX_PACK_BYTES, pool));
                true
            }
            _ => false,
        }
    }

    pub fn into_bytes(self) -> Bytes {
        match self {
            Self::Pack(buffer) => Bytes::from_owner(buffer),
            Self::Long(bytes) => bytes,
        }
    }

    pub fn is_pack(&self) -> bool {
        matches!(self, Self::Pack(_))
    }

    #[inline]
    pub fn len(&self) -> u32 {
        match self {
            Self::Pack(buffer) => buffer.len() as u32,
            Self::Long(bytes) => bytes.len() as u32,
        }
    }

    #[inline]
    pub fn payload(&self, range: Range<u32>) -> Payload<'_> {
        let range = range.start as usize..range.end as usize;
        match self {
            Self::Pack(buffer) => Payload::Borrowed(&buffer[range]),
            Self::Long(bytes) => Payload::Shared(bytes, range),
        }
    }
}
