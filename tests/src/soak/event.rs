//! What the workers tell the ledger.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// One process of a host, from its start to its death.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Incarnation {
    pub host: usize,
    /// Unique in the run.
    pub number: u32,
}

/// Names a message or a stream. Numbers rise within an incarnation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Id {
    pub incarnation: u32,
    pub number: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Service {
    Messages,
    Streams,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// About to be handed to the library.
    Sending {
        id: Id,
        to: usize,
        service: Service,
        bytes: usize,
        at: Duration,
    },
    Acknowledged {
        id: Id,
        at: Duration,
    },
    NotDelivered(Id),
    InDoubt(Id),
    /// Arrived intact, on this ordered channel if on one.
    Received {
        id: Id,
        channel: Option<u8>,
    },
    Altered {
        bytes: usize,
    },
    /// Everything that the library held at this time has been reported as received.
    Drained {
        service: Service,
        at: Duration,
    },
    /// It has this many lasting streams to a host, and those that it has tried work.
    StreamsUsed {
        to: usize,
        open: usize,
    },
    /// One of them has failed, in a round that began then.
    StreamsFailed {
        to: usize,
        since: Duration,
        error: String,
    },
    /// A reply has come, to a request of this incarnation or of an earlier one.
    Replied {
        is_own: bool,
    },
}

/// A clock that all the processes share.
pub fn now() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has this clock").into()
}
