//! How sessions end, and how what they held is given back.

use std::mem;

use super::{Endpoint, PeerId};
use crate::receive::Receipt;
use crate::wire::Service;
use crate::{Cause, SendMode, Time};

impl Endpoint {
    /// Takes no more calls, and throws away what has not been read or accepted. Each message
    /// session ends once its messages are acknowledged; accepted connections go on.
    pub fn close(&mut self) {
        (self.is_closed, self.takes_calls) = (true, false);
        while let Some(id) = self.backlog.pop_front() {
            self.abort(id, Cause::Abandoned);
            self.release(id);
        }
        if self.service == Service::Messages {
            self.for_each_peer(Self::leave);
        }
    }

    /// Gives up whatever is still unacknowledged, and says goodbye to every peer.
    pub fn abandon(&mut self) {
        self.for_each_peer(|endpoint, id| endpoint.abort(id, Cause::Abandoned));
    }

    pub(crate) fn for_each_peer(&mut self, mut act: impl FnMut(&mut Self, PeerId)) {
        for index in 0..self.peers.capacity() {
            if self.peers.contains(index) {
                act(self, PeerId(index));
            }
        }
    }

    /// Closes the session once its outbox is empty, and reads nothing from it meanwhile.
    pub(super) fn leave(&mut self, id: PeerId) {
        let peer = &mut self.peers[id.0];
        peer.is_leaving = true;
        peer.outbox.hasten(SendMode::AckNow);
        if peer.ending.is_none() && peer.session.is_none() && peer.outbox.is_empty() {
            return self.end(id, Cause::Abandoned);
        }
        self.wake(id);
        self.discard_unread(id);
    }

    /// Gives up the outbox and closes the session now.
    pub(super) fn abort(&mut self, id: PeerId, cause: Cause) {
        let peer = &mut self.peers[id.0];
        if let Some(session) = peer.session.as_mut().filter(|session| !session.is_closing()) {
            session.close(self.now, peer.reassembly.watermarks());
        }
        self.give_up_outbox(id, cause);
        self.leave(id);
    }

    /// The session is over. The peer's entry stays while its messages wait or somebody holds it.
    pub(super) fn end(&mut self, id: PeerId, cause: Cause) {
        self.hang_up(id);
        self.give_up_outbox(id, cause);
        let peer = &mut self.peers[id.0];
        tracing::debug!(port = %self.port, peer = ?peer.addr, ?cause, "session ends");
        peer.ending = Some(peer.loss.map_or(cause, |loss| loss.cause));
        self.by_addr.remove(&peer.addr);
        self.commons.admissions.forget(id);
        self.commons.admissions.release(peer.reassembly.clear());
        self.timers.set(id, Time::NEVER);
        self.trimming.on_moved();
        self.publish(id);
        self.remove_if_done(id);
    }

    /// Drops the peer's dial and session, and nothing else.
    pub(super) fn hang_up(&mut self, id: PeerId) {
        let peer = &mut self.peers[id.0];
        let ids = [
            peer.dial.take().map(|dial| dial.id()),
            peer.session.take().map(|session| session.ids().0),
        ];
        for session_id in ids.into_iter().flatten() {
            self.by_session.remove(&session_id);
        }
    }

    /// Fails the queued messages, and keeps the failure for the application to see.
    pub(super) fn give_up_outbox(&mut self, id: PeerId, cause: Cause) {
        let peer = &mut self.peers[id.0];
        // A stream's finish is one byte, and a peer that has closed has no use for it.
        let is_only_finish = peer.connection.has_finished_writing && cause == Cause::Closed;
        let has_lost_data = peer.outbox.unacked_bytes() > usize::from(is_only_finish);
        let (failure, fate) = peer.outbox.end(peer.addr, cause);
        self.queued_bytes -= mem::take(&mut peer.counted_bytes);
        if has_lost_data {
            peer.loss.get_or_insert(failure);
            if self.service == Service::Messages {
                self.failures.entry(peer.addr).or_insert(fate);
            }
        }
    }

    pub(super) fn discard_unread(&mut self, id: PeerId) {
        while let Some(((), receipt)) =
            self.peers.get_mut(id.0).and_then(|peer| peer.connection.inbox.discard())
        {
            self.on_consumed(id, receipt);
        }
        while self.is_closed
            && let Some(((id, _), receipt)) = self.inbox.discard()
        {
            self.on_consumed(id, receipt);
        }
    }

    /// Returns whether the peer is now owed a frame.
    #[inline]
    pub(super) fn on_consumed(&mut self, id: PeerId, receipt: Receipt) -> bool {
        self.trimming.on_moved();
        let is_owed = self.peers[id.0].on_consumed(self.now, receipt, &mut self.commons);
        if is_owed {
            self.wake(id);
        }
        self.remove_if_done(id);
        is_owed
    }

    #[inline]
    pub(super) fn remove_if_done(&mut self, id: PeerId) {
        if self.peers.get(id.0).is_some_and(|peer| peer.is_removable()) {
            self.peers.remove(id.0).grant.repay(&mut self.commons.credit);
        }
    }
}
