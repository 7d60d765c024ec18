//! What endpoints say to each other. `docs/cluster.md` has the rules.

use rcp_sys::Channel;
use serde::{Deserialize, Serialize};

use super::types::{EndpointId, Label, Location};
use crate::{AtomicOp, Datatype, Refusal};

/// Each message here is its sender's id, a [`Header`] and perhaps a payload.
pub const CONTROL: Channel = Channel::DEFAULT;
/// Here a [`Header::Bulk`] is followed by bare messages, so that those can be sent without a copy.
/// An empty one says that the rest will not come.
pub const BULK: Channel = Channel::ordered(1);

/// The longest payload that goes with its header.
pub const MAX_INLINE_BYTES: usize = 64 << 10;
/// A chunk is still in the cache when it is copied to its place.
pub const CHUNK_BYTES: usize = 256 << 10;
/// How much each peer may send ahead of the receives that match it.
pub const CREDIT_BYTES: usize = 512 << 10;
const MAX_HEADER_BYTES: usize = 80;

/// Names an operation to the endpoint that has started it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct OpId(pub u64);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Header {
    /// Opens the session, through which a death is noticed.
    Hello,
    /// The sender closes. Its session's end is no death.
    Goodbye,
    /// The sender knows that this endpoint has died.
    Died(EndpointId),
    Credit(usize),
    /// A message with its payload. It gets a `Reply` on arrival if it names an operation.
    Eager {
        label: Label,
        op: Option<OpId>,
    },
    RequestToSend {
        label: Label,
        len: usize,
        op: OpId,
    },
    ClearToSend {
        send: OpId,
        receive: OpId,
        len: usize,
    },
    Put(Put),
    Get {
        at: Location,
        len: usize,
        op: OpId,
    },
    /// The payload is the operands. The reply has the old values if they are to be fetched.
    Atomic {
        at: Location,
        len: usize,
        datatype: Datatype,
        atomic: AtomicOp,
        fetches: bool,
        op: OpId,
    },
    Reply {
        op: OpId,
        result: Result<(), Refusal>,
    },
    Bulk {
        len: usize,
        purpose: Purpose,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Put {
    pub at: Location,
    pub notice: Option<u64>,
    pub op: OpId,
}

/// Where bulk goes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Purpose {
    /// Into the buffer of a receive or a get. A send is told when it is there.
    Answer {
        op: OpId,
        send: Option<OpId>,
    },
    Put(Put),
}

/// What an eager message takes of its sender's credit. Even an empty one takes memory.
pub fn credit_for(len: usize) -> usize {
    len + 96
}

/// Lends the encoded header to `send`.
#[inline]
pub fn encode<T>(from: EndpointId, header: &Header, send: impl FnOnce(&[u8]) -> T) -> T {
    let mut room = [0; MAX_HEADER_BYTES];
    send(postcard::to_slice(&(from, header), &mut room).expect("every header fits"))
}

#[inline]
pub fn decode(message: &[u8]) -> Option<((EndpointId, Header), &[u8])> {
    postcard::take_from_bytes(message).ok()
}
