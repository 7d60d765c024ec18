//! The comings and goings of peers, for an application that asks for them.

use std::collections::VecDeque;

use super::peer::Peer;
use crate::table::Entry;
use crate::{Addr, Cause, PeerId};

/// Past this many, the oldest are forgotten.
const MAX_UNSEEN: usize = 1 << 16;

/// What has happened to a peer. Each `Connected` is followed by one of the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerChange {
    /// A session with it has begun.
    Connected,
    /// One of the two ends has closed the session.
    Closed,
    /// It no longer knows the session.
    Restarted,
    /// It has stopped answering.
    Died,
}

#[derive(Debug, Default)]
pub(super) struct Events {
    is_on: bool,
    unseen: VecDeque<(PeerId, Addr, PeerChange)>,
}

impl Events {
    pub fn is_on(&self) -> bool {
        self.is_on
    }

    pub fn switch_on(&mut self) {
        self.is_on = true;
    }

    pub fn on_connected(&mut self, entry: &mut Entry<Peer>) {
        if self.is_on && !entry.data().is_ignored() && entry.data_mut().set_announced(true) {
            self.push(entry, PeerChange::Connected);
        }
    }

    pub fn on_ended(&mut self, entry: &mut Entry<Peer>, cause: Cause) {
        let change = match cause {
            Cause::Silent | Cause::Unreachable(_) => PeerChange::Died,
            Cause::Restarted | Cause::OtherService => PeerChange::Restarted,
            Cause::Closed | Cause::Abandoned | Cause::Violation | Cause::TooLong { .. } => {
                PeerChange::Closed
            }
        };
        if entry.data_mut().set_announced(false) {
            self.push(entry, change);
        }
    }

    /// The session that the oldest is about, and what it says.
    pub fn peek(&self) -> Option<(PeerId, PeerChange)> {
        self.unseen.front().map(|&(id, _, change)| (id, change))
    }

    pub fn pop(&mut self) -> Option<(Addr, PeerChange)> {
        self.unseen.pop_front().map(|(_, addr, change)| (addr, change))
    }

    pub fn shrink(&mut self) {
        self.unseen.shrink_to_fit();
    }

    fn push(&mut self, entry: &Entry<Peer>, change: PeerChange) {
        if self.unseen.len() == MAX_UNSEEN {
            self.unseen.pop_front();
        }
        self.unseen.push_back((entry.id(), entry.addr(), change));
    }
}
