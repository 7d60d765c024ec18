//! Why messages did not get through.

use crate::Addr;

/// What a peer that could not be reached has let slip. Only `Busy` is authenticated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hint {
    /// It speaks another wire version.
    OtherVersion,
    /// It has another key.
    OtherKey,
    /// It is keyed, and this end is open.
    NeedsKey,
    /// It is open, and this end is keyed.
    HasNoKey,
    /// It has as many peers as it may have.
    Busy,
    /// Its host has no socket on that port.
    NotListening,
}

/// Why a session ended, or never began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// No handshake succeeded within the peer timeout.
    Unreachable(Option<Hint>),
    /// The peer stopped answering.
    Silent,
    /// The peer no longer knows the session: it has restarted, or had given up on this end.
    Restarted,
    /// The peer closed its socket.
    Closed,
    /// The peer's port is used for something else.
    OtherService,
    /// A message was longer than the peer accepts.
    TooLong {
        /// The peer's limit, in bytes.
        limit: usize,
    },
    /// The peer broke the protocol.
    Violation,
    /// This end gave up, by closing without waiting.
    Abandoned,
}

/// Messages to one peer were not acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    /// The peer.
    pub peer: Addr,
    /// Why.
    pub cause: Cause,
    /// Whether some may have been delivered all the same. If not, none was.
    pub in_doubt: bool,
}

/// Why a message was not accepted for sending.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendError {
    /// It is longer than this end or the peer allows.
    TooLong {
        /// The lower of the two limits, in bytes.
        limit: usize,
    },
    /// Earlier messages failed. This report clears the way for new ones.
    Failed(Failure),
    /// The send queue is full. Wait for room and try again.
    Full,
    /// This client has stopped taking replies, and waiting for it would hold up other peers.
    Backlog(Addr),
    /// The endpoint has as many peers as it may have.
    TooManyPeers {
        /// How many that is.
        limit: usize,
    },
    /// This end has closed, or has finished the stream.
    Closed,
}
