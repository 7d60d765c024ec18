//! The bytes on the wire, as `docs/protocol.md` specifies them.
//!
//! Parsers borrow from the frame and never panic. Writers are given enough room by their callers.

mod ack;
mod address;
pub(crate) mod bundle;
mod frame;
mod handshake;
mod record;

use std::mem;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub(crate) use self::ack::Ack;
pub(crate) use self::address::{Address, AddressList, Addresses};
pub use self::frame::Frame;
pub(crate) use self::frame::{
    CHECKSUM_LEN, Flags, HEADER_LEN, Header, Kind, PathId, SessionId, TAG_LEN, checksum,
    checksum_of_parts, plain_frame, with_flags,
};
pub(crate) use self::handshake::{
    Hello, LinkTerms, Parameters, Refusal, Service, Verdict, Welcome,
};
pub(crate) use self::record::{Attempt, ChunkName, Control, FragmentHead, Record, Token};
use crate::DropReason;

/// The first byte of every frame.
pub const MAGIC: u8 = 0xC9;
/// The wire version, the second byte of every frame.
pub const VERSION: u8 = 2;
/// Where a frame has its flags.
pub const FLAGS_OFFSET: usize = 3;
/// The flag which says that the destination is a shared port, not an owned one.
pub const SHARED_PORT_FLAG: u8 = 0x80;
/// The flag which says that a frame for an owned port goes to every process.
pub const BROADCAST_FLAG: u8 = 0x10;
/// Where a frame has its destination port, in network byte order.
pub const TO_PORT_OFFSET: usize = 4;
/// Where a frame has its source port, in network byte order.
pub const FROM_PORT_OFFSET: usize = 6;
/// The shortest frame limit that a link may have.
pub const MIN_FRAME: usize = 512;

/// The longest datagram that fits any frame, which then has no acknowledgement.
pub(crate) const MAX_DATAGRAM_LEN: usize = MIN_FRAME - HEADER_LEN - 1 - TAG_LEN;

/// Takes a fixed layout off the front of `bytes`.
#[inline]
pub(crate) fn take<'a, T: FromBytes + KnownLayout + Immutable>(
    bytes: &mut &'a [u8],
) -> Result<&'a T, DropReason> {
    let (value, rest) = T::ref_from_prefix(bytes).map_err(|_| DropReason::Malformed)?;
    *bytes = rest;
    Ok(value)
}

/// Fills a buffer from the front.
#[derive(Debug)]
pub(crate) struct Writer<'a> {
    buffer: &'a mut [u8],
    len: usize,
}

impl<'a> Writer<'a> {
    /// Writes the body of a frame, leaving room for the header.
    pub fn body(buffer: &'a mut [u8]) -> Self {
        Self { buffer, len: HEADER_LEN }
    }

    /// Where the next byte goes.
    pub fn position(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn put<T: IntoBytes + Immutable + ?Sized>(&mut self, value: &T) {
        self.reserve(size_of_val(value)).copy_from_slice(value.as_bytes());
    }

    /// The next `len` bytes, for the caller to fill.
    #[inline]
    pub fn reserve(&mut self, len: usize) -> &mut [u8] {
        let end = self.len + len;
        &mut self.buffer[mem::replace(&mut self.len, end)..end]
    }
}
