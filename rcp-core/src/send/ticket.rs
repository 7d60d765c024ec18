//! How a sender learns what became of one message.

use std::sync::{Arc, OnceLock};

use crate::{Addr, Channel, Failure};

/// What became of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It is queued or on its way.
    Pending,
    /// The peer's library holds it.
    Acknowledged,
    /// It was not delivered, and never will be.
    NotDelivered,
    /// It was sent, and the peer was lost before it answered.
    InDoubt,
}

/// The chunks of one channel that were left when an outbox ended, by serial number.
#[derive(Clone, Copy, Debug)]
pub(super) struct Remainder {
    pub channel: Channel,
    pub first: u64,
    /// Those from this one on never left whole.
    pub first_undelivered: u64,
}

/// How an outbox ended, once it has. Its tickets share this, so the endpoint need not keep it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Completion(Arc<OnceLock<(Failure, Vec<Remainder>)>>);

impl Completion {
    pub(super) fn set(&self, failure: Failure, remainders: Vec<Remainder>) {
        self.0.get_or_init(|| (failure, remainders));
    }

    pub fn failure(&self) -> Option<Failure> {
        self.0.get().map(|(failure, _)| *failure)
    }

    /// What has become of the chunk with this serial number, if the outbox has ended.
    pub fn outcome(&self, channel: Channel, serial: u64) -> Option<Outcome> {
        let (_, remainders) = self.0.get()?;
        let includes = |left: &&Remainder| left.channel == channel && left.first <= serial;
        Some(match remainders.iter().find(includes) {
            None => Outcome::Acknowledged,
            Some(left) if serial < left.first_undelivered => Outcome::InDoubt,
            Some(_) => Outcome::NotDelivered,
        })
    }
}

/// Stands for a message that was accepted for sending.
#[derive(Clone, Debug)]
pub struct Ticket {
    peer: Addr,
    channel: Channel,
    serial: u64,
    completion: Completion,
}

/// Tickets for one message, or for messages that share a chunk, are equal.
impl PartialEq for Ticket {
    fn eq(&self, other: &Self) -> bool {
        (self.channel, self.serial) == (other.channel, other.serial)
            && self.belongs_to(&other.completion)
    }
}

impl Eq for Ticket {}

impl std::hash::Hash for Ticket {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        (self.peer, self.channel, self.serial).hash(state);
    }
}

impl Ticket {
    pub(super) fn new(peer: Addr, channel: Channel, serial: u64, completion: Completion) -> Self {
        Self { peer, channel, serial, completion }
    }

    pub(crate) fn peer(&self) -> Addr {
        self.peer
    }

    /// The channel and the serial number of the message's chunk.
    pub(super) fn chunk(&self) -> (Channel, u64) {
        (self.channel, self.serial)
    }

    /// Whether it is from the outbox that has this completion.
    pub(crate) fn belongs_to(&self, completion: &Completion) -> bool {
        Arc::ptr_eq(&self.completion.0, &completion.0)
    }

    /// The outcome, if the message's outbox has ended.
    pub(crate) fn final_outcome(&self) -> Option<Outcome> {
        self.completion.outcome(self.channel, self.serial)
    }

    /// Why the message has failed, if it has.
    pub(crate) fn failure(&self) -> Option<Failure> {
        let outcome = self.final_outcome().filter(|outcome| *outcome != Outcome::Acknowledged)?;
        Some(Failure { in_doubt: outcome == Outcome::InDoubt, ..self.completion.failure()? })
    }
}
