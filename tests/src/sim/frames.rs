//! Frames built and read as `docs/protocol.md` describes them, without the core's code.

use bytes::{Buf, BufMut};
use rcp_core::Addr;

/// The kinds of frame.
#[allow(missing_docs, reason = "the specification names them")]
pub mod kind {
    /// That of the first path.
    pub const SESSION: u8 = 0x40;
    pub const HELLO: u8 = 2;
    pub const WELCOME: u8 = 3;
    pub const REFUSAL: u8 = 4;
    pub const QUERY: u8 = 5;
    pub const GROUP: u8 = 7;
}

/// The flags of a frame.
#[allow(missing_docs, reason = "the specification names them")]
pub mod flag {
    pub const KEYED: u8 = 0x01;
    pub const HAS_ACK: u8 = 0x02;
}

/// The service of a message session.
pub const MESSAGES: u8 = 1;
/// That of a session for streams.
pub const STREAMS: u8 = 2;

/// The length of every frame's header.
pub const HEADER_LEN: usize = 18;
/// The number of a session's first frame.
pub const FIRST_FRAME: u32 = 0u32.wrapping_sub(256);
/// The number of a channel's first chunk.
pub const FIRST_CHUNK: u32 = 0u32.wrapping_sub(16);

/// A frame's header, without the magic byte and the length.
#[allow(missing_docs, reason = "the specification names them")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub version: u8,
    pub kind: u8,
    pub flags: u8,
    pub to: u16,
    pub from: u16,
    pub session: u32,
    pub number: u32,
}

impl Header {
    /// The header of a frame between two simulated hosts.
    pub fn new(kind: u8, session: u32) -> Self {
        let port = super::addr_of(0).port.0;
        Self { version: 2, kind, flags: 0, to: port, from: port, session, number: 0 }
    }

    /// The header of a frame, which must be long enough to have one.
    pub fn of(frame: &[u8]) -> Self {
        let mut rest = &frame[1..];
        let (version, kind, flags) = (rest.get_u8(), rest.get_u8(), rest.get_u8());
        let (to, from, _len) = (rest.get_u16(), rest.get_u16(), rest.get_u16());
        Self { version, kind, flags, to, from, session: rest.get_u32(), number: rest.get_u32() }
    }

    /// The bytes that start a frame of `len` in all.
    pub fn bytes(self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0xC9, self.version, self.kind, self.flags];
        [self.to, self.from, len as u16].into_iter().for_each(|field| bytes.put_u16(field));
        [self.session, self.number].into_iter().for_each(|field| bytes.put_u32(field));
        bytes
    }

    /// A whole frame, with its checksum.
    pub fn frame(self, body: &[u8]) -> Vec<u8> {
        let mut frame = [&self.bytes(HEADER_LEN + body.len() + 4), body].concat();
        frame.put_u32(crc_fast::crc32_iscsi(&frame));
        frame
    }
}

/// What lies between a frame's header and its checksum.
pub fn body(frame: &[u8]) -> &[u8] {
    &frame[HEADER_LEN..frame.len() - 4]
}

/// The message of a hello: 64 MiB messages, 1500-byte frames, a window of 2048, 50 us of delay.
pub fn hello(session: u32, service: u8, from: Addr, to: Addr) -> Vec<u8> {
    let mut body = Vec::new();
    [session, 64 << 20].into_iter().for_each(|field| body.put_u32(field));
    [1500, 2048, 50].into_iter().for_each(|field| body.put_u16(field));
    let raw = |addr: Addr| [&[1][..], &addr.host.bytes, &[0; 2]].concat();
    let (instance, addresses) = ([0; 8], [raw(from), vec![0; 15 * 19]].concat());
    [&body[..], &instance, &addresses, &[service], &[0; 4], &raw(to), &[0]].concat()
}

/// The record that asks for an acknowledgement.
pub const PING: &[u8] = &[1];
/// The record that closes a session, with no watermarks.
pub const CLOSE: &[u8] = &[6];

/// A record with the start of a message of `len` bytes that spends credit.
pub fn fragment(channel: u8, chunk: u32, len: u32, bytes: &[u8]) -> Vec<u8> {
    [&[0x10, channel][..], &chunk.to_be_bytes(), &len.to_be_bytes(), &[0; 4], bytes].concat()
}

/// A record that asks for room for a message of `len` bytes.
pub fn request_to_send(channel: u8, chunk: u32, len: u32) -> Vec<u8> {
    [&[2, 0, channel][..], &chunk.to_be_bytes(), &[0; 2], &len.to_be_bytes()].concat()
}

/// A frame in one line, for traces.
pub(super) fn describe(frame: &[u8]) -> String {
    let Some(rest) = frame.get(HEADER_LEN..) else { return "a fragment".into() };
    let Header { kind, flags, session, number, .. } = Header::of(frame);
    let names = ["?", "?", "hello", "welcome", "refusal", "query", "answer", "group"];
    let name = match kind.checked_sub(kind::SESSION) {
        Some(path) => format!("path {path}"),
        None => names.get(usize::from(kind)).unwrap_or(&"?").to_string(),
    };
    let len = frame.len();
    let start = hex::encode(&rest[..rest.len().min(36)]);
    format!("{name} {session:08x} #{number:08x} flags {flags:02x}, {len} bytes: {start}")
}
