//! Messages as the application hands them over.

use std::fmt;
use std::io::IoSlice;

use bytes::Bytes;

use crate::Pool;

/// A longer message gets a chunk of its own. Up to here, a copy into a bundle costs less than the
/// half-empty frame and the system call that a message of its own does.
const MAX_BUNDLED: usize = 12 << 10;

/// Copying this much takes about 10 us, which is as long as a driver's lock should be held.
const MAX_QUICK_COPY: usize = 128 << 10;

/// The messages of one channel arrive in order. Channels do not hold each other up.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Channel(
    /// One more than its number, or zero, which compares faster than an `Option`.
    u16,
);

impl Channel {
    /// Ordered channel 0, which plain sends use.
    pub const DEFAULT: Self = Self::ordered(0);
    /// Each message is delivered as soon as it is whole.
    pub const UNORDERED: Self = Self(0);

    /// One of the 256 ordered channels.
    pub const fn ordered(number: u8) -> Self {
        Self(number as u16 + 1)
    }

    /// The channel's number, or `None` for [`Channel::UNORDERED`].
    pub const fn number(self) -> Option<u8> {
        if self.0 == 0 { None } else { Some((self.0 - 1) as u8) }
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.number() {
            Some(number) => write!(f, "channel {number}"),
            None => f.write_str("unordered"),
        }
    }
}

/// How soon a message should leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendMode {
    /// A short message waits for others to share its frame, until the machine is uncorked.
    Cork,
    /// As soon as the window allows.
    Now,
    /// The same, and the peer is asked to acknowledge it without delay.
    AckNow,
}

/// The payload of a message to send.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Message<'a> {
    /// Copied once.
    Slice(&'a [u8]),
    /// Joined into one message, and copied once.
    Parts(&'a [IoSlice<'a>]),
    /// Sent and resent from its own memory, if it is over 12 KiB long.
    Bytes(Bytes),
}

impl Message<'_> {
    /// The payload's length.
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Slice(slice) => slice.len(),
            Self::Parts(parts) => parts.iter().map(|part| part.len()).sum(),
            Self::Bytes(bytes) => bytes.len(),
        }
    }

    /// Whether the payload has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether the message shares a chunk with other short ones.
    #[inline]
    pub fn is_bundled(&self) -> bool {
        self.len() <= MAX_BUNDLED
    }

    /// Whether the payload is borrowed, and so long that copying it would hold other work up.
    #[inline]
    pub fn is_worth_copying_ahead(&self) -> bool {
        !matches!(self, Self::Bytes(_)) && self.len() > MAX_QUICK_COPY
    }

    /// The payload in memory that can be kept, copied if it was borrowed.
    pub fn to_bytes(&self, pool: &Pool) -> Bytes {
        match self {
            Self::Slice(slice) => pool.copy(&[IoSlice::new(slice)]),
            Self::Parts(parts) => pool.copy(parts),
            Self::Bytes(bytes) => bytes.clone(),
        }
    }

    /// Fills `target`, which has the payload's length.
    #[inline(always)]
    pub(crate) fn copy_to(&self, mut target: &mut [u8]) {
        match self {
            Self::Slice(slice) => target.copy_from_slice(slice),
            Self::Bytes(bytes) => target.copy_from_slice(bytes),
            Self::Parts(parts) => {
                for part in *parts {
                    let (filled, rest) = target.split_at_mut(part.len());
                    filled.copy_from_slice(part);
                    target = rest;
                }
            }
        }
    }
}

impl<'a> From<&'a [u8]> for Message<'a> {
    fn from(slice: &'a [u8]) -> Self {
        Self::Slice(slice)
    }
}

impl<'a, const N: usize> From<&'a [u8; N]> for Message<'a> {
    fn from(array: &'a [u8; N]) -> Self {
        Self::Slice(array)
    }
}

impl<'a> From<&'a Vec<u8>> for Message<'a> {
    fn from(vector: &'a Vec<u8>) -> Self {
        Self::Slice(vector)
    }
}

impl<'a> From<&'a [IoSlice<'a>]> for Message<'a> {
    fn from(parts: &'a [IoSlice<'a>]) -> Self {
        Self::Parts(parts)
    }
}

impl<'a, const N: usize> From<&'a [IoSlice<'a>; N]> for Message<'a> {
    fn from(parts: &'a [IoSlice<'a>; N]) -> Self {
        Self::Parts(parts)
    }
}

impl From<Bytes> for Message<'_> {
    fn from(bytes: Bytes) -> Self {
        Self::Bytes(bytes)
    }
}

impl From<Vec<u8>> for Message<'_> {
    fn from(vector: Vec<u8>) -> Self {
        Self::Bytes(vector.into())
    }
}
