//! What every frame has: a header, a body and a trailer.

use std::ops::{BitOr, RangeInclusive};

use crc_fast::{CrcAlgorithm, Digest};
use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

use super::{BROADCAST_FLAG, MAGIC, SHARED_PORT_FLAG, VERSION, take};
use crate::{DropReason, LinkProfile, Nanos, Port};

pub(crate) const HEADER_LEN: usize = size_of::<Header>();
pub(crate) const CHECKSUM_LEN: usize = 4;
pub(crate) const TAG_LEN: usize = 16;
const SESSION_KIND: u8 = Kind::Session as u8;

/// One end's random name for a session. Zero is no session.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct SessionId(pub u32);

/// One of a session's paths. The initiator opens those with even ids, and the responder the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PathId(pub u8);

impl PathId {
    /// The path of the handshake.
    pub const FIRST: Self = Self(0);
    pub const LAST: Self = Self(63);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub(crate) enum Kind {
    Hello = 2,
    Welcome = 3,
    Refusal = 4,
    Query = 5,
    Answer = 6,
    Group = 7,
    Echo = 8,
    EchoReply = 9,
    /// On the wire, the path's id is added to this.
    Session = 0x40,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub(crate) struct Flags(u8);

impl Flags {
    pub const NONE: Self = Self(0);
    /// The sender has a cluster key.
    pub const KEYED: Self = Self(0x01);
    /// The body starts with an acknowledgement.
    pub const HAS_ACK: Self = Self(0x02);
    /// The sender is waiting: acknowledge without delay.
    pub const ACK_NOW: Self = Self(0x04);
    /// The sender is out of credit, or nearly so.
    pub const BLOCKED: Self = Self(0x08);
    /// A hello has gone to every host, and only the one that it names may answer.
    pub const BROADCAST: Self = Self(BROADCAST_FLAG);
    pub const SHARED_PORT: Self = Self(SHARED_PORT_FLAG);

    pub fn has(self, flag: Self) -> bool {
        self.0 & flag.0 != 0
    }

    pub fn when(self, condition: bool) -> Self {
        if condition { self } else { Self::NONE }
    }
}

impl BitOr for Flags {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(crate) struct Header {
    magic: u8,
    pub version: u8,
    kind: u8,
    pub flags: Flags,
    to: U16,
    from: U16,
    /// Of the whole frame, since a link may pad it.
    pub len: U16,
    session: U32,
    pub number: U32,
}

impl Header {
    pub fn new(kind: Kind, flags: Flags, from: Port, to: Port, session: SessionId) -> Self {
        Self {
            magic: MAGIC,
            version: VERSION,
            kind: kind as u8,
            flags,
            to: to.0.into(),
            from: from.0.into(),
            len: U16::ZERO,
            session: session.0.into(),
            number: U32::ZERO,
        }
    }

    #[inline]
    pub fn with_flags(self, flags: Flags) -> Self {
        Self { flags, ..self }
    }

    pub fn with_ports(self, from: Port, to: Port) -> Self {
        Self { from: from.0.into(), to: to.0.into(), ..self }
    }

    /// The header of a session's frames on another path.
    pub fn on_path(self, path: PathId) -> Self {
        Self { kind: Kind::Session as u8 + path.0, ..self }
    }

    #[inline(always)]
    fn kind(&self) -> Result<Kind, DropReason> {
        match self.kind & !PathId::LAST.0 {
            SESSION_KIND => Ok(Kind::Session),
            _ => Kind::try_read_from_bytes(&[self.kind]).map_err(|_| DropReason::Malformed),
        }
    }
}

/// A received frame. Its checksum has been verified; a tag has not.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    pub(crate) header: &'a Header,
    pub(crate) kind: Kind,
    pub(crate) body: &'a [u8],
    /// Present if the body is encrypted.
    pub(crate) tag: Option<&'a [u8; TAG_LEN]>,
    pub(crate) waited: Nanos,
    pub(crate) waited_at_most: Nanos,
}

impl<'a> Frame<'a> {
    /// Checks what a link has received, ignoring padding at the end.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, DropReason> {
        Self::parse_checking(bytes, true)
    }

    /// Like [`Frame::parse`], but ignores the checksum on a link that damages nothing.
    #[inline]
    pub fn parse_from(link: &LinkProfile, bytes: &'a [u8]) -> Result<Self, DropReason> {
        Self::parse_checking(bytes, link.may_damage())
    }

    #[inline(always)]
    fn parse_checking(bytes: &'a [u8], may_damage: bool) -> Result<Self, DropReason> {
        let header: &Header = take(&mut { bytes })?;
        let kind = header.kind()?;
        let sealed = header.flags.has(Flags::KEYED) && matches!(kind, Kind::Session | Kind::Group);
        let trailer_len = if sealed { TAG_LEN } else { CHECKSUM_LEN };
        let len = usize::from(header.len.get());
        if header.magic != MAGIC || len < HEADER_LEN + trailer_len || len > bytes.len() {
            return Err(DropReason::Malformed);
        }
        let (covered, trailer) = bytes[..len].split_at(len - trailer_len);
        if !sealed && may_damage && checksum(covered) != trailer {
            return Err(DropReason::Damaged);
        }
        Ok(Self {
            header,
            kind,
            body: &covered[HEADER_LEN..],
            tag: trailer.first_chunk(),
            waited: Nanos::ZERO,
            waited_at_most: Nanos::ZERO,
        })
    }

    /// Gives bounds on how long the frame has waited on this host. The lower is not taken for a queue
    /// in the network, and the upper keeps an old frame from passing for a sign of life.
    #[inline]
    #[must_use]
    pub fn after_waiting(self, bounds: RangeInclusive<Nanos>) -> Self {
        let (waited, waited_at_most) = bounds.into_inner();
        Self { waited, waited_at_most, ..self }
    }

    /// The length of the whole frame, without padding.
    #[inline]
    pub fn size(&self) -> usize {
        self.header.len.get().into()
    }

    /// The port that the frame is for.
    pub fn destination(&self) -> Port {
        Port(self.header.to.get())
    }

    /// The port that sent it.
    pub fn source(&self) -> Port {
        Port(self.header.from.get())
    }

    /// Whether the destination is a shared port, not an owned one.
    pub fn is_shared(&self) -> bool {
        self.header.flags.has(Flags::SHARED_PORT)
    }

    /// Whether it is an [echo](crate::echo) request, which is for the process and not for a port.
    #[inline]
    pub fn is_echo(&self) -> bool {
        self.kind == Kind::Echo
    }

    #[inline]
    pub(crate) fn is_echo_reply(&self) -> bool {
        self.kind == Kind::EchoReply
    }

    pub(crate) fn session(&self) -> SessionId {
        SessionId(self.header.session.get())
    }

    /// Whether it is a session frame, which can open no session without an earlier hello.
    #[inline]
    pub fn is_in_session(&self) -> bool {
        self.kind == Kind::Session
    }

    /// The path of a session frame.
    #[inline]
    pub(crate) fn path(&self) -> PathId {
        PathId(self.header.kind & PathId::LAST.0)
    }

    /// Whether it has gone to every host, though it is for one.
    pub(crate) fn is_broadcast(&self) -> bool {
        self.header.flags.has(Flags::BROADCAST)
    }

    pub(crate) fn is_keyed(&self) -> bool {
        self.header.flags.has(Flags::KEYED)
    }

    pub(crate) fn check_version(&self) -> Result<(), DropReason> {
        if self.header.version == VERSION { Ok(()) } else { Err(DropReason::OtherVersion) }
    }
}

#[inline]
pub(crate) fn checksum(covered: &[u8]) -> [u8; CHECKSUM_LEN] {
    crc_fast::crc32_iscsi(covered).to_be_bytes()
}

#[inline]
pub(crate) fn checksum_of_parts(head: &[u8], payload: &[u8]) -> [u8; CHECKSUM_LEN] {
    let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
    digest.update(head);
    digest.update(payload);
    (digest.finalize() as u32).to_be_bytes()
}

/// A whole frame under a checksum, for the rare ones that belong to no session.
pub(crate) fn plain_frame(mut header: Header, body: &[u8]) -> Vec<u8> {
    header.len.set((HEADER_LEN + body.len() + CHECKSUM_LEN) as u16);
    let mut frame = [header.as_bytes(), body, &[0; CHECKSUM_LEN]].concat();
    let (covered, trailer) = frame.split_at_mut(HEADER_LEN + body.len());
    trailer.copy_from_slice(&checksum(covered));
    frame
}

/// One of this end's own plain frames, with more flags.
pub(crate) fn with_flags(frame: &[u8], flags: Flags) -> Vec<u8> {
    let Frame { header, body, .. } = Frame::parse(frame).expect("this end has written it");
    plain_frame(header.with_flags(header.flags | flags), body)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{FLAGS_OFFSET, FROM_PORT_OFFSET, TO_PORT_OFFSET};

    fn sample() -> Vec<u8> {
        plain_frame(
            Header::new(Kind::Query, Flags::SHARED_PORT, Port(0x0102), Port(0x0304), SessionId(9)),
            b"body",
        )
    }

    #[test]
    fn the_published_offsets_match_the_header() {
        let frame = sample();
        assert_eq!(frame[FLAGS_OFFSET], SHARED_PORT_FLAG);
        assert_eq!(frame[FROM_PORT_OFFSET..][..2], [1, 2]);
        assert_eq!(frame[TO_PORT_OFFSET..][..2], [3, 4]);
    }

    #[test]
    fn padding_is_ignored() {
        let mut frame = sample();
        frame.resize(60, 0xAA);
        assert_eq!(Frame::parse(&frame).unwrap().body, b"body");
    }

    #[test]
    fn every_flipped_bit_and_every_truncation_is_refused() {
        let frame = sample();
        for bit in 0..frame.len() * 8 {
            let mut damaged = frame.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(Frame::parse(&damaged).is_err(), "bit {bit}");
            assert!(Frame::parse(&frame[..bit / 8]).is_err(), "{} bytes", bit / 8);
        }
    }
}
