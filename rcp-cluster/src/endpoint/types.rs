//! The values that an endpoint takes and gives.

use serde::{Deserialize, Serialize};

use crate::Result;

/// One of an endpoint's peers. They count from 0, in the order in which it has learnt of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PeerId(pub(super) usize);

/// What a peer needs to reach an endpoint. Any bytes will do to carry it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Name(pub [u8; Name::LEN]);

impl Name {
    /// Its length in bytes.
    pub const LEN: usize = 56;

    /// The address is text, of 47 bytes at most.
    pub(super) fn new(id: EndpointId, address: &str) -> Self {
        let mut bytes = [id.0.as_slice(), address.as_bytes()].concat();
        bytes.resize(Self::LEN, 0);
        Self(bytes.try_into().expect("it has that length"))
    }

    pub(super) fn id(&self) -> EndpointId {
        EndpointId(*self.0.first_chunk().expect("a name is longer"))
    }

    /// The address of the endpoint's socket.
    pub fn address(&self) -> String {
        String::from_utf8_lossy(&self.0[size_of::<EndpointId>()..]).trim_end_matches('\0').into()
    }
}

/// It is random, so that a process which reuses a port is another peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct EndpointId(pub [u8; 8]);

/// Messages of one space never match the receives of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say what each is meant for")]
pub enum Space {
    Tagged,
    Untagged,
    Collective,
}

/// What a message is matched by, and what comes with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    /// Its space.
    pub space: Space,
    /// Its tag.
    pub tag: u64,
    /// A value that is handed to the receiver apart from the payload.
    pub data: Option<u64>,
}

/// Which messages a receive takes.
#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    /// Their space.
    pub space: Space,
    /// Their sender, or any.
    pub from: Option<PeerId>,
    /// Their tag.
    pub tag: u64,
    /// The bits of the tag that do not count.
    pub ignore: u64,
}

impl Pattern {
    pub(super) fn matches(&self, Envelope { from, label, .. }: &Envelope) -> bool {
        (self.tag ^ label.tag) & !self.ignore == 0 && self.from.is_none_or(|own| own == *from)
    }
}

/// A message without its payload.
#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    /// Its sender.
    pub from: PeerId,
    /// Its label.
    pub label: Label,
    /// Its whole length, even if it was truncated.
    pub len: usize,
}

/// When a send completes. In every case its memory is free by then.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    /// As soon as it can.
    Queued,
    /// The peer has the message.
    Arrived,
    /// A receive has taken it.
    Matched,
}

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Location {
    /// The key under which the memory is registered.
    pub key: u64,
    /// The address of the first byte, as [`Region::base`](super::Region::base) counts them.
    pub address: u64,
}

/// The end of an operation.
#[derive(Debug)]
pub struct Completion<C> {
    /// What it was started with.
    pub context: C,
    /// For a receive, the message that it has matched.
    pub envelope: Option<Envelope>,
    /// Whether it has succeeded.
    pub result: Result<()>,
}

/// A peer has put data into this endpoint's memory, and has asked for that to be told.
#[derive(Clone, Copy, Debug)]
pub struct Notice {
    /// The peer.
    pub from: PeerId,
    /// The value that it has sent along.
    pub data: u64,
    /// How much it has written.
    pub len: usize,
}
