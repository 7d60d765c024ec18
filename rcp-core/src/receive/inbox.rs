//! Whole parcels that wait for the application, which reads them a message at a time.

use std::collections::VecDeque;
use std::ops::{Deref, Range};

use bytes::Bytes;

use crate::wire::pack;
use crate::{Buffer, Channel, DropReason};

/// What a parcel holds of its receiver's memory, to be given back once it is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Receipt {
    pub len: u32,
    pub admitted: bool,
}

#[derive(Debug)]
pub(crate) struct Parcel {
    pub channel: Channel,
    pub receipt: Receipt,
    buffer: Buffer,
    packed: bool,
    /// What is left of the next message.
    unread: Range<usize>,
}

impl Parcel {
    #[inline]
    pub fn new(
        channel: Channel,
        buffer: Buffer,
        packed: bool,
        admitted: bool,
    ) -> Result<Self, DropReason> {
        let unread = match packed {
            true => pack::payload_at(&buffer, 0)
                .filter(|_| pack::is_valid(&buffer))
                .ok_or(DropReason::Violation)?,
            false => 0..buffer.len(),
        };
        Ok(Self {
            channel,
            receipt: Receipt { len: buffer.len() as u32, admitted },
            buffer,
            packed,
            unread,
        })
    }
}

/// A received message's payload.
#[derive(Debug)]
pub enum Body<'a> {
    /// A short message, in the pack that it came in.
    Packed(&'a [u8]),
    /// A long message, in the buffer that its slices were written to.
    Whole(Buffer),
}

impl Deref for Body<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Packed(bytes) => bytes,
            Self::Whole(buffer) => buffer,
        }
    }
}

impl From<Body<'_>> for Bytes {
    fn from(body: Body<'_>) -> Self {
        match body {
            Body::Packed(bytes) => Self::copy_from_slice(bytes),
            Body::Whole(buffer) => Self::from_owner(buffer),
        }
    }
}

/// A queue of parcels, each with a note `S` of where it came from.
#[derive(Debug)]
pub(crate) struct Inbox<S> {
    parcels: VecDeque<(S, Parcel)>,
}

impl<S> Default for Inbox<S> {
    fn default() -> Self {
        Self { parcels: VecDeque::new() }
    }
}

impl<S> Inbox<S> {
    #[inline]
    pub fn push(&mut self, source: S, parcel: Parcel) {
        self.parcels.push_back((source, parcel));
    }

    /// What is left of the next message.
    #[inline]
    pub fn peek(&self) -> Option<&[u8]> {
        self.parcels.front().map(|(_, parcel)| &parcel.buffer[parcel.unread.clone()])
    }

    /// Passes over the start of the next message, which must be longer than `len`.
    pub fn skip(&mut self, len: usize) {
        if let Some((_, parcel)) = self.parcels.front_mut() {
            parcel.unread.start += len;
        }
    }

    /// Hands the next message to `take`. The last message of a parcel also yields its receipt.
    #[inline(always)]
    pub fn pop<T>(
        &mut self,
        take: impl FnOnce(&mut S, Channel, Body<'_>) -> T,
    ) -> Option<(T, Option<(S, Receipt)>)> {
        let (source, parcel) = self.parcels.front_mut()?;
        if parcel.packed
            && let Some(following) = pack::payload_at(&parcel.buffer, parcel.unread.end)
        {
            let message = std::mem::replace(&mut parcel.unread, following);
            return Some((
                take(source, parcel.channel, Body::Packed(&parcel.buffer[message])),
                None,
            ));
        }
        let (mut source, Parcel { channel, receipt, buffer, packed, unread }) =
            self.parcels.pop_front()?;
        let taken = match packed {
            true => take(&mut source, channel, Body::Packed(&buffer[unread])),
            false => take(&mut source, channel, Body::Whole(buffer)),
        };
        Some((taken, Some((source, receipt))))
    }

    /// Throws the oldest parcel away unread.
    pub fn discard(&mut self) -> Option<(S, Receipt)> {
        self.parcels.pop_front().map(|(source, parcel)| (source, parcel.receipt))
    }

    pub fn shrink(&mut self) {
        self.parcels.shrink_to_fit();
    }
}
