//! The failures that the application has not seen yet.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::peer::{Instance, Peer};
use crate::send::Completion;
use crate::{Addr, Failure, Ticket};

/// At this many, a send to a new peer reports one, and those of clients no longer block sends.
const MAX_BLOCKING: usize = 1 << 16;
/// Past this many the newest are forgotten. A flush fails all the same, with the older ones.
const MAX_UNBLOCKED: usize = 256;

#[derive(Debug, Default)]
pub(super) struct Failures {
    /// The next send to the address reports these, so that the peer sees no gap unbeknown.
    blocking: HashMap<Addr, (Completion, Option<Instance>)>,
    /// Another instance has the address now, so only a flush or a close reports these.
    unblocked: VecDeque<Completion>,
}

impl Failures {
    pub fn add(&mut self, addr: Addr, peer: &Peer, completion: Completion) {
        if self.blocking.len() >= MAX_BLOCKING && peer.as_client().is_some() {
            return self.add_unblocked(completion);
        }
        // If there is one already, it stands for both, and blocks the later instance too.
        self.blocking.entry(addr).or_insert((completion, None)).1 = peer.instance();
    }

    pub fn blocks(&self, addr: Addr) -> bool {
        self.blocking.contains_key(&addr)
    }

    /// The application has read a message of this instance, which inherits no other's failure.
    pub fn on_heard(&mut self, addr: Addr, instance: Instance) {
        let is_anothers = |(_, failed): &(_, Option<_>)| failed.is_some_and(|it| it != instance);
        if self.blocking.get(&addr).is_some_and(is_anothers)
            && let Some((completion, _)) = self.blocking.remove(&addr)
        {
            self.add_unblocked(completion);
        }
    }

    pub fn take_for(&mut self, addr: Addr) -> Option<Failure> {
        let (completion, _) = self.blocking.remove(&addr)?;
        if self.blocking.is_empty() {
            self.blocking.shrink_to_fit();
        }
        completion.failure()
    }

    /// Any one, if there are so many that no further session may be opened.
    pub fn take_if_full(&mut self) -> Option<Failure> {
        (self.blocking.len() >= MAX_BLOCKING).then(|| self.take_blocking())?
    }

    pub fn is_empty(&self) -> bool {
        self.blocking.is_empty() && self.unblocked.is_empty()
    }

    pub fn take_unblocked(&mut self) -> Option<Failure> {
        self.unblocked.pop_front()?.failure()
    }

    /// The application has seen the failure of this ticket's message. Returns whether that blocked
    /// the sends to its peer.
    pub fn on_seen(&mut self, ticket: &Ticket) -> bool {
        self.unblocked.retain(|completion| !ticket.belongs_to(completion));
        self.blocking.get(&ticket.peer()).is_some_and(|(it, _)| ticket.belongs_to(it))
            && self.blocking.remove(&ticket.peer()).is_some()
    }

    pub fn take_blocking(&mut self) -> Option<Failure> {
        let addr = *self.blocking.keys().next()?;
        self.take_for(addr)
    }

    fn add_unblocked(&mut self, completion: Completion) {
        if self.unblocked.len() < MAX_UNBLOCKED {
            self.unblocked.push_back(completion);
        }
    }
}
