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

/// The chunks of one channel that were left when an outbox failed, by serial number.
#[derive(Clone, Copy, Debug)]
pub(super) struct Remainder {
    pub channel: Channel,
    pub first: u64,
    /// Those from this one on never left whole.
    pub first_undelivered: u64,
}

#[derive(Debug)]
pub(super) struct Ending {
    pub failure: Failure,
    pub remainders: Vec<Remainder>,
}

/// How an outbox ended, once it has. Tickets keep this alive, so the endpoint need not.
#[derive(Clone, Debug, Default)]
pub(crate) struct Fate(pub(super) Arc<OnceLock<Ending>>);

impl Fate {
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub fn failure(&self) -> Option<Failure> {
        self.0.get().map(|ending| ending.failure)
    }
}

/// Stands for a message that was accepted for sending.
#[derive(Clone, Debug)]
pub struct Ticket {
    pub(crate) peer: Addr,
    pub(crate) channel: Channel,
    pub(crate) serial: u64,
    pub(crate) fate: Fate,
}

/// Tickets for one message, or for messages that share a chunk, are equal.
impl PartialEq for Ticket {
    fn eq(&self, other: &Self) -> bool {
        (self.channel, self.serial) == (other.channel, other.serial) && self.fate.is(&other.fate)
    }
}

impl Eq for Ticket {}

impl std::hash::Hash for Ticket {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        (self.peer, self.channel, self.serial).hash(state);
    }
}

impl Ticket {
    /// The outcome, if the message's outbox has ended.
    pub(crate) fn final_outcome(&self) -> Option<Outcome> {
        let remainders = &self.fate.0.get()?.remainders;
        Some(
            match remainders
                .iter()
                .find(|left| left.channel == self.channel && left.first <= self.serial)
            {
                None => Outcome::Acknowledged,
                Some(left) if self.serial < left.first_undelivered => Outcome::InDoubt,
                Some(_) => Outcome::NotDelivered,
            },
        )
    }
}
