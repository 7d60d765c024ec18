//! What can go wrong.

use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::endpoint::PeerId;

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation has failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A peer has died, has closed, or cannot be reached.
    #[error("{} {cause}", .rank.map_or("the peer".into(), |rank| format!("rank {rank}")))]
    Lost {
        /// The peer, as its endpoint knows it.
        peer: PeerId,
        /// Its rank, if the call was a communicator's and it is a member.
        rank: Option<usize>,
        /// Its address, and what has happened.
        cause: Arc<str>,
    },
    /// The buffer has been filled, and the rest of the message is lost.
    #[error("a message of {len} bytes has come for a buffer of {room}; give a longer one")]
    Truncated {
        /// The message's length.
        len: usize,
        /// The buffer's.
        room: usize,
    },
    /// It was cancelled before it had any effect.
    #[error("the operation was cancelled")]
    Cancelled,
    /// The target has refused it.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// Too much is under way. Make progress, and call again.
    #[error("too many operations are under way; wait for some")]
    Busy,
    /// An argument or a setting is wrong.
    #[error("{0}")]
    Invalid(String),
    /// The socket has failed.
    #[error(transparent)]
    Io(Arc<io::Error>),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Io(Arc::new(error))
    }
}

/// Why a peer does not do what it was asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// No memory is registered under the key.
    #[error("the target has no memory registered under that key")]
    UnknownKey,
    /// The range does not lie within that memory.
    #[error("the range lies outside the target's registered memory")]
    OutOfBounds,
    /// The memory is not registered for that kind of access.
    #[error("the target's memory is not registered for that access")]
    Forbidden,
    /// The atomic operation is not defined for the type, or its operands have the wrong length.
    #[error("the operation does not suit its type or its operands")]
    BadOperation,
    /// The sender has cancelled the message.
    #[error("the sender has withdrawn the message")]
    Withdrawn,
}
