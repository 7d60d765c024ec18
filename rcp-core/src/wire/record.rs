//! What a session frame carries after its acknowledgement: at most one record.

use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{AddressList, LinkTerms, Writer, take};
use crate::{Channel, DropReason};

const PING: u8 = 1;
const REQUEST_TO_SEND: u8 = 2;
const CLEAR_TO_SEND: u8 = 3;
const REVOKE: u8 = 4;
const RELEASE: u8 = 5;
const CLOSE: u8 = 6;
const DATAGRAM: u8 = 7;
const CHALLENGE: u8 = 12;
const RESPONSE: u8 = 13;
const ADDRESSES: u8 = 14;
/// A fragment's type is this, with the three flags below.
const FRAGMENT: u8 = 0x10;
const FRAGMENT_BUNDLED: u8 = 1;
const FRAGMENT_RENDEZVOUS: u8 = 2;
const FRAGMENT_UNORDERED: u8 = 4;
const LAST_FRAGMENT: u8 = FRAGMENT | FRAGMENT_BUNDLED | FRAGMENT_RENDEZVOUS | FRAGMENT_UNORDERED;

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct FragmentLayout {
    channel: u8,
    chunk: U32,
    len: U32,
    offset: U32,
}

/// Names a chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(crate) struct ChunkName {
    unordered: u8,
    channel: u8,
    number: U32,
}

impl ChunkName {
    pub fn new(channel: Channel, number: u32) -> Self {
        let unordered = (channel == Channel::UNORDERED).into();
        Self { unordered, channel: channel.number().unwrap_or(0), number: number.into() }
    }

    pub fn channel(self) -> Channel {
        channel(self.unordered, self.channel)
    }

    pub fn number(self) -> u32 {
        self.number.get()
    }
}

/// Where a fragment belongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FragmentHead {
    pub channel: Channel,
    pub chunk: u32,
    /// Of the whole chunk.
    pub len: u32,
    pub offset: u32,
    /// The chunk is a bundle of short messages, not one long message.
    pub bundled: bool,
    /// The receiver has cleared the chunk to be sent, so it spends no credit.
    pub rendezvous: bool,
}

impl FragmentHead {
    pub const WIRE_LEN: usize = 1 + size_of::<FragmentLayout>();

    #[inline]
    pub fn write(&self, out: &mut Writer<'_>) {
        out.put(&self.to_bytes());
    }

    #[inline]
    pub fn to_bytes(self) -> [u8; Self::WIRE_LEN] {
        let flag = |bit: u8, set: bool| if set { bit } else { 0 };
        let mut bytes = [0; Self::WIRE_LEN];
        bytes[0] = FRAGMENT
            | flag(FRAGMENT_BUNDLED, self.bundled)
            | flag(FRAGMENT_RENDEZVOUS, self.rendezvous)
            | flag(FRAGMENT_UNORDERED, self.channel == Channel::UNORDERED);
        let layout = FragmentLayout {
            channel: self.channel.number().unwrap_or(0),
            chunk: self.chunk.into(),
            len: self.len.into(),
            offset: self.offset.into(),
        };
        bytes[1..].copy_from_slice(layout.as_bytes());
        bytes
    }
}

/// One try at a rendezvous for a chunk. A revocation begins the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Attempt {
    pub chunk: ChunkName,
    pub number: u16,
}

impl Attempt {
    fn parse(body: &mut &[u8]) -> Result<Self, DropReason> {
        Ok(Self { chunk: *take(body)?, number: take::<U16>(body)?.get() })
    }

    fn write(self, kind: u8, out: &mut Writer<'_>) {
        out.put(&kind);
        out.put(&self.chunk);
        out.put(&U16::new(self.number));
    }
}

/// A record for flow control, which is sent until it arrives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Control {
    /// Asks for room for a chunk of this length.
    RequestToSend(Attempt, u32),
    ClearToSend(Attempt),
    /// Takes the room back, and names the attempt to request next.
    Revoke(Attempt),
    /// The running total of credit that the sender has given back unspent.
    Release(u32),
}

/// Random bytes, which only somebody who has received them can repeat.
pub(crate) type Token = [u8; 8];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Record<'a> {
    Fragment(FragmentHead, &'a [u8]),
    /// Asks for an acknowledgement. Padding may follow, to prove a frame size.
    Ping,
    Control(Control),
    /// The sender has gone, and these are the first chunks of their channels that it lacks.
    Close(&'a [ChunkName]),
    /// Bytes for the layer above, neither acknowledged nor resent.
    Datagram(&'a [u8]),
    /// Asks whether the peer is at the address that this frame has gone to.
    Challenge(Token),
    Response(Token, LinkTerms),
    /// A ping which says that the sender's addresses have changed.
    Addresses(&'a AddressList),
}

impl<'a> Record<'a> {
    #[inline(always)]
    pub fn parse(mut body: &'a [u8]) -> Result<Option<Self>, DropReason> {
        let Some(&kind) = body.split_off_first() else { return Ok(None) };
        Ok(Some(match kind {
            FRAGMENT..=LAST_FRAGMENT => {
                let fixed: &FragmentLayout = take(&mut body)?;
                let head = FragmentHead {
                    channel: channel(kind & FRAGMENT_UNORDERED, fixed.channel),
                    chunk: fixed.chunk.get(),
                    len: fixed.len.get(),
                    offset: fixed.offset.get(),
                    bundled: kind & FRAGMENT_BUNDLED != 0,
                    rendezvous: kind & FRAGMENT_RENDEZVOUS != 0,
                };
                if body.is_empty() || u64::from(head.offset) + body.len() as u64 > head.len.into() {
                    return Err(DropReason::Malformed);
                }
                Self::Fragment(head, body)
            }
            PING => Self::Ping,
            REQUEST_TO_SEND => {
                let attempt = Attempt::parse(&mut body)?;
                Self::Control(Control::RequestToSend(attempt, take::<U32>(&mut body)?.get()))
            }
            CLEAR_TO_SEND => Self::Control(Control::ClearToSend(Attempt::parse(&mut body)?)),
            REVOKE => Self::Control(Control::Revoke(Attempt::parse(&mut body)?)),
            RELEASE => Self::Control(Control::Release(take::<U32>(&mut body)?.get())),
            CLOSE => {
                Self::Close(FromBytes::ref_from_bytes(body).map_err(|_| DropReason::Malformed)?)
            }
            DATAGRAM => Self::Datagram(body),
            CHALLENGE => Self::Challenge(*take(&mut body)?),
            RESPONSE => Self::Response(*take(&mut body)?, *take(&mut body)?),
            ADDRESSES => Self::Addresses(take(&mut body)?),
            _ => return Err(DropReason::Malformed),
        }))
    }

    pub fn write(&self, out: &mut Writer<'_>) {
        match *self {
            Self::Fragment(head, bytes) => {
                head.write(out);
                out.put(bytes);
            }
            Self::Ping => out.put(&PING),
            Self::Control(Control::RequestToSend(attempt, len)) => {
                attempt.write(REQUEST_TO_SEND, out);
                out.put(&U32::new(len));
            }
            Self::Control(Control::ClearToSend(attempt)) => attempt.write(CLEAR_TO_SEND, out),
            Self::Control(Control::Revoke(attempt)) => attempt.write(REVOKE, out),
            Self::Control(Control::Release(total)) => {
                out.put(&RELEASE);
                out.put(&U32::new(total));
            }
            Self::Close(watermarks) => {
                out.put(&CLOSE);
                out.put(watermarks);
            }
            Self::Datagram(bytes) => {
                out.put(&DATAGRAM);
                out.put(bytes);
            }
            Self::Challenge(token) => {
                out.put(&CHALLENGE);
                out.put(&token);
            }
            Self::Response(token, terms) => {
                out.put(&RESPONSE);
                out.put(&token);
                out.put(&terms);
            }
            Self::Addresses(list) => {
                out.put(&ADDRESSES);
                out.put(list);
            }
        }
    }
}

fn channel(unordered: u8, number: u8) -> Channel {
    if unordered == 0 { Channel::ordered(number) } else { Channel::UNORDERED }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::HEADER_LEN;

    #[test]
    fn records_have_these_bytes() {
        let (channel, chunk) = (Channel::ordered(3), 0x0A0B_0C0D);
        let head = FragmentHead {
            channel,
            chunk,
            len: 0x100,
            offset: 5,
            bundled: true,
            rendezvous: false,
        };
        let unordered =
            FragmentHead { channel: Channel::UNORDERED, bundled: false, rendezvous: true, ..head };
        let chunk = ChunkName::new(channel, chunk);
        let attempt = Attempt { chunk, number: 2 };
        let watermarks = [chunk];
        let vectors: [(Record<'_>, &[u8]); 9] = [
            (Record::Fragment(head, b"hi"), b"\x11\x03\x0a\x0b\x0c\x0d\0\0\x01\0\0\0\0\x05hi"),
            (Record::Fragment(unordered, b"hi"), b"\x16\0\x0a\x0b\x0c\x0d\0\0\x01\0\0\0\0\x05hi"),
            (Record::Ping, b"\x01"),
            (
                Record::Control(Control::RequestToSend(attempt, 1 << 20)),
                b"\x02\0\x03\x0a\x0b\x0c\x0d\0\x02\0\x10\0\0",
            ),
            (Record::Control(Control::ClearToSend(attempt)), b"\x03\0\x03\x0a\x0b\x0c\x0d\0\x02"),
            (Record::Control(Control::Revoke(attempt)), b"\x04\0\x03\x0a\x0b\x0c\x0d\0\x02"),
            (Record::Control(Control::Release(0x0102_0304)), b"\x05\x01\x02\x03\x04"),
            (Record::Close(&watermarks), b"\x06\0\x03\x0a\x0b\x0c\x0d"),
            (Record::Datagram(b"n"), b"\x07n"),
        ];
        for (record, bytes) in vectors {
            let mut buffer = [0; 64];
            let mut out = Writer::body(&mut buffer);
            record.write(&mut out);
            let end = out.position();
            assert_eq!(&buffer[HEADER_LEN..end], bytes, "{record:?}");
            assert_eq!(Record::parse(bytes), Ok(Some(record)));
        }
    }

    #[test]
    fn a_fragment_cannot_reach_past_its_chunk() {
        let past_the_end = b"\x10\0\0\0\0\0\0\0\0\x02\0\0\0\x01hi";
        assert_eq!(Record::parse(past_the_end), Err(DropReason::Malformed));
    }
}
