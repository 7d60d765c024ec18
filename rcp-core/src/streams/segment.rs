//! The messages in which streams share a session. Each is a header, and data has bytes after it.

use zerocopy::network_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{DropReason, Port};

pub(super) const HEADER_LEN: usize = size_of::<Layout>();
/// Data that is known to be next has no value, which keeps a short frame in two cache lines.
pub(super) const SHORT_HEADER_LEN: usize = HEADER_LEN - size_of::<U32>();

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Layout {
    kind: u8,
    stream: U32,
    value: U32,
}

/// Why a stream was never opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rejection {
    /// The connecting end has given up.
    Cancelled,
    NotListening,
    /// The listener has as many streams as it may have.
    Busy,
}

/// What a message says about its stream. Offsets count the bytes of one direction, modulo 2^32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Header {
    /// Proposes the port under which the connecting end is to be known.
    Open(Port),
    /// Settles that port. With a lease, the next streams need not wait for this answer.
    Accept {
        port: Port,
        has_lease: bool,
    },
    Reject(Rejection),
    /// Without an offset it is next. `is_low` is set if the sender has little credit left.
    Data {
        offset: Option<u32>,
        is_low: bool,
    },
    /// This direction ends at this offset.
    Finish(u32),
    /// The new limit.
    Credit(u32),
    /// The sender has stopped for want of credit.
    Blocked,
    /// The running total of credit that the sender has given back unspent.
    Release(u32),
    /// The sender has forgotten the stream, of which it had received this much.
    Close(u32),
}

impl Header {
    /// The stream's number, and the header. Only data may have bytes after it, and it must.
    #[inline(always)]
    pub fn parse(message: &[u8]) -> Result<(u32, Self), DropReason> {
        if let &[kind @ (12 | 13), a, b, c, d, _, ..] = message {
            let header = Self::Data { offset: None, is_low: kind == 13 };
            return Ok((u32::from_be_bytes([a, b, c, d]), header));
        }
        let (layout, rest) = Layout::ref_from_prefix(message).map_err(|_| DropReason::Violation)?;
        let value = layout.value.get();
        let port = || u16::try_from(value).map(Port).map_err(|_| DropReason::Violation);
        let header = match (layout.kind, value, rest.is_empty()) {
            (kind @ (1 | 2), offset, false) => {
                Self::Data { offset: Some(offset), is_low: kind == 2 }
            }
            (3, _, true) => Self::Open(port()?),
            (kind @ (4 | 5), _, true) => Self::Accept { port: port()?, has_lease: kind == 5 },
            (6, 0, true) => Self::Reject(Rejection::Cancelled),
            (6, 1, true) => Self::Reject(Rejection::NotListening),
            (6, 2, true) => Self::Reject(Rejection::Busy),
            (7, _, true) => Self::Finish(value),
            (8, _, true) => Self::Credit(value),
            (9, 0, true) => Self::Blocked,
            (10, _, true) => Self::Release(value),
            (11, _, true) => Self::Close(value),
            _ => return Err(DropReason::Violation),
        };
        Ok((layout.stream.get(), header))
    }

    #[inline(always)]
    pub fn wire_len(self) -> usize {
        if let Self::Data { offset: None, .. } = self { SHORT_HEADER_LEN } else { HEADER_LEN }
    }

    /// The first [`Self::wire_len`] of them count.
    #[inline(always)]
    pub fn to_bytes(self, stream: u32) -> [u8; HEADER_LEN] {
        let (kind, value) = match self {
            Self::Data { offset: Some(offset), is_low } => (1 + u8::from(is_low), offset),
            Self::Data { offset: None, is_low } => (12 + u8::from(is_low), 0),
            Self::Open(port) => (3, port.0.into()),
            Self::Accept { port, has_lease } => (4 + u8::from(has_lease), port.0.into()),
            Self::Reject(rejection) => (6, rejection as u32),
            Self::Finish(offset) => (7, offset),
            Self::Credit(limit) => (8, limit),
            Self::Blocked => (9, 0),
            Self::Release(total) => (10, total),
            Self::Close(received) => (11, received),
        };
        zerocopy::transmute!(Layout { kind, stream: stream.into(), value: value.into() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_have_these_bytes() {
        let data = Header::Data { offset: Some(0x0102_0304), is_low: true };
        assert_eq!(&data.to_bytes(0x0A0B_0C0D), b"\x02\x0a\x0b\x0c\x0d\x01\x02\x03\x04");
        assert_eq!(&Header::Open(Port(7000)).to_bytes(1), b"\x03\0\0\0\x01\0\0\x1b\x58");
    }

    #[test]
    fn whatever_parses_is_written_as_it_came() {
        let (mut rng, mut kinds) = (fastrand::Rng::with_seed(1), std::collections::BTreeSet::new());
        for _ in 0..100_000 {
            let byte = |at| rng.u8(..16) * u8::from(at == 0 || rng.u8(..4) == 0);
            let message: Vec<u8> = (0..12).map(byte).collect();
            let message = &message[..rng.usize(..=12)];
            if let Ok((stream, header)) = Header::parse(message) {
                let len = header.wire_len();
                assert_eq!(header.to_bytes(stream)[..len], message[..len]);
                assert_eq!(message.len() > len, matches!(header, Header::Data { .. }));
                kinds.insert(message[0]);
            }
        }
        assert!(kinds.into_iter().eq(1..=13));
    }
}
