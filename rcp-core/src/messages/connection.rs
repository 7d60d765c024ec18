//! The one peer of a connected socket, and whether it has gone.

use crate::{Addr, Cause, Failure, PeerId};

#[derive(Debug)]
pub(super) struct Connection {
    peer: Addr,
    /// The session whose end the application has not been told of.
    unreported: Option<(PeerId, Cause)>,
    /// Why the last session ended, until there is a new one.
    absence: Option<Cause>,
}

impl Connection {
    pub fn new(peer: Addr) -> Self {
        Self { peer, unreported: None, absence: None }
    }

    pub fn peer(&self) -> Addr {
        self.peer
    }

    pub fn on_new_session(&mut self) {
        self.absence = None;
    }

    pub fn on_ended(&mut self, id: PeerId, cause: Cause) {
        self.unreported.get_or_insert((id, cause));
        self.absence = Some(cause);
    }

    pub fn has_unreported(&self) -> bool {
        self.unreported.is_some()
    }

    /// Whether a receive would fail if no message were left.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.unreported.is_some() || self.absence.is_some()
    }

    /// The failure that a receive meets before the next message, which is from the session `next`.
    pub fn check_receive(&mut self, next: Option<PeerId>) -> Option<Failure> {
        let unreported = self.unreported.take_if(|(ended, _)| next != Some(*ended));
        let cause = unreported.map(|(_, cause)| cause).or(self.absence.filter(|_| next.is_none()));
        cause.map(|cause| self.failure(cause))
    }

    pub fn take_unreported(&mut self) -> Option<Failure> {
        self.unreported.take().map(|(_, cause)| self.failure(cause))
    }

    fn failure(&self, cause: Cause) -> Failure {
        Failure { peer: self.peer, cause, in_doubt: false }
    }
}
