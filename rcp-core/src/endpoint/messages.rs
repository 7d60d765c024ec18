//! Messages to and from any address. The sessions under them are invisible.

use super::{Endpoint, PeerId};
use crate::receive::Receipt;
use crate::session::Session;
use crate::{Addr, Body, Channel, Failure, Message, Outcome, SendError, SendMode, Ticket, Work};

/// A channel takes another message, of any length, while it has less unacknowledged than its path
/// may hold, taken between these bounds.
const CHANNEL_QUEUE_BYTES: (usize, usize) = (4 << 20, 64 << 20);
/// Once an endpoint has this much unacknowledged, each channel is held to the short queue.
const ENDPOINT_QUEUE_BYTES: usize = 256 << 20;
const SHORT_QUEUE_BYTES: usize = 32 << 10;
/// Past this many unseen failures, any send reports one.
const MAX_UNSEEN_FAILURES: usize = 1 << 16;

/// Leave to send one message, good until the endpoint is next used.
#[derive(Debug)]
pub struct SendPermit {
    to: Addr,
    channel: Channel,
    peer: Option<PeerId>,
}

impl Endpoint {
    /// Whether [`Endpoint::send`] would do something other than fail with [`SendError::Full`].
    pub fn has_room(&self, to: Addr, channel: Channel) -> bool {
        self.is_closed || self.by_addr.get(&to).is_none_or(|id| self.has_room_for(*id, channel))
    }

    /// Checks a message of `len` bytes as [`Endpoint::send`] would.
    #[inline]
    pub fn check_send(
        &mut self,
        to: Addr,
        channel: Channel,
        len: usize,
    ) -> Result<SendPermit, SendError> {
        let id = self.find(to);
        let session = id.and_then(|id| self.peers[id.0].session.as_ref());
        let limit = session
            .map_or(usize::MAX, |session| session.peer_max_message())
            .min(self.commons.settings.max_message);
        if self.is_closed {
            return Err(SendError::Closed);
        }
        if len > limit {
            return Err(SendError::TooLong { limit });
        }
        if !self.failures.is_empty()
            && let Some(failure) = self.failure_due_before_sending(to)
        {
            return Err(SendError::Failed(failure));
        }
        match id {
            // It broke the protocol, and is being told goodbye.
            Some(id) if self.peers[id.0].is_leaving => {
                self.end(id, crate::Cause::Violation);
                Ok(SendPermit { to, channel, peer: None })
            }
            Some(id) if !self.has_room_for(id, channel) => Err(SendError::Full),
            peer => Ok(SendPermit { to, channel, peer }),
        }
    }

    /// Adds a short message to a bundle that is held for company, if it fits one. It then needs no
    /// checks and no transmission: a failure or a close would have ended the holding, and a full
    /// queue is overfilled by one bundle at most.
    #[inline(always)]
    pub fn append_corked(&mut self, to: Addr, channel: Channel, message: &Message<'_>) -> bool {
        let Some(id) = self.find(to).filter(|_| message.is_bundled()) else { return false };
        let has_joined =
            self.peers[id.0].outbox.append_corked(channel, message, &self.commons.pool);
        if has_joined {
            self.commons.counters.count_sent(message.len());
        }
        has_joined
    }

    /// Queues a message, opening a session if there is none.
    #[inline]
    pub fn send(
        &mut self,
        to: Addr,
        channel: Channel,
        message: Message<'_>,
        mode: SendMode,
    ) -> Result<Work, SendError> {
        if mode == SendMode::Cork && self.append_corked(to, channel, &message) {
            return Ok(Work::None);
        }
        let permit = self.check_send(to, channel, message.len())?;
        self.send_checked(permit, message, mode)
    }

    /// Queues the message that [`Endpoint::check_send`] has just cleared.
    #[inline]
    pub fn send_checked(
        &mut self,
        permit: SendPermit,
        message: Message<'_>,
        mode: SendMode,
    ) -> Result<Work, SendError> {
        let SendPermit { to, channel, peer } = permit;
        let id = match peer {
            Some(id) => id,
            None => self.call(to)?,
        };
        self.unflushed.push(id);
        let bundled = message.is_bundled();
        Ok(self.queue(id, channel, message, bundled, mode))
    }

    /// A ticket for the newest message to this peer and channel, unless that is settled already.
    pub fn ticket(&self, to: Addr, channel: Channel) -> Option<Ticket> {
        self.peers[self.by_addr.get(&to)?.0].outbox.ticket(to, channel)
    }

    /// What has become of a message that this endpoint accepted.
    pub fn outcome(&self, ticket: &Ticket) -> Outcome {
        ticket.final_outcome().unwrap_or_else(|| {
            let outbox = self.by_addr.get(&ticket.peer).map(|id| &self.peers[id.0].outbox);
            match outbox.filter(|outbox| outbox.fate().is(&ticket.fate)) {
                Some(outbox) if !outbox.is_pending(ticket) => Outcome::Acknowledged,
                _ => Outcome::Pending,
            }
        })
    }

    /// Why the ticket's message failed, if it did. The application has then seen the failure.
    pub fn take_failure_of(&mut self, ticket: &Ticket) -> Option<Failure> {
        let in_doubt = match ticket.final_outcome()? {
            Outcome::Pending | Outcome::Acknowledged => return None,
            outcome => outcome == Outcome::InDoubt,
        };
        if self.failures.get(&ticket.peer).is_some_and(|fate| fate.is(&ticket.fate)) {
            self.failures.remove(&ticket.peer);
        }
        Some(Failure { in_doubt, ..ticket.fate.failure()? })
    }

    /// One of the failures that the application has not seen yet.
    pub fn take_failure(&mut self) -> Option<Failure> {
        let peer = *self.failures.keys().next()?;
        self.failures.remove(&peer)?.failure()
    }

    /// Hurries everything queued, and returns tickets that between them stand for all of it.
    pub fn start_flush(&mut self) -> Vec<Ticket> {
        self.hasten_held(SendMode::AckNow);
        let mut tickets = Vec::new();
        for _ in 0..self.unflushed.len() {
            let Some(id) = self.unflushed.pop() else { break };
            if let Some(peer) = self.peers.get(id.0).filter(|peer| !peer.outbox.is_empty()) {
                tickets.extend(peer.outbox.tickets(peer.addr));
                self.unflushed.push(id);
            }
        }
        tickets
    }

    /// Whether [`Endpoint::close`] has been called.
    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// The length of the next message.
    #[inline]
    pub fn next_len(&self) -> Option<usize> {
        self.inbox.peek().map(<[u8]>::len)
    }

    /// Hands the next message to `take`. Also returns whether there may now be frames to transmit.
    #[inline(always)]
    pub fn receive<T>(
        &mut self,
        take: impl FnOnce(Body<'_>, Addr, Channel) -> T,
    ) -> Option<(T, Work)> {
        let counters = &mut self.commons.counters;
        let (taken, finished) = self.inbox.pop(
            #[inline(always)]
            |(_, from), channel, body| {
                counters.messages_received += 1;
                counters.bytes_received += body.len() as u64;
                take(body, *from, channel)
            },
        )?;
        Some((taken, finished.map_or(Work::None, |((id, _), receipt)| self.settle(id, receipt))))
    }

    /// Gives back what a chunk held, and says whether that leaves anything to transmit.
    #[inline]
    pub(super) fn settle(&mut self, id: PeerId, receipt: Receipt) -> Work {
        let has_work = self.on_consumed(id, receipt) || self.commons.admissions.has_changed();
        if has_work { Work::Transmit } else { Work::None }
    }

    #[inline]
    pub(super) fn queue(
        &mut self,
        id: PeerId,
        channel: Channel,
        message: Message<'_>,
        bundled: bool,
        mode: SendMode,
    ) -> Work {
        self.commons.counters.count_sent(message.len());
        let work =
            self.peers[id.0].outbox.push(channel, message, bundled, mode, &self.commons.pool);
        if work == Work::None {
            return work;
        }
        self.trimming.on_moved();
        self.wake(id);
        if mode == SendMode::Cork {
            self.held.push(id);
        }
        if self.held.len() > 1 { Work::Transmit } else { work }
    }

    #[inline]
    pub(super) fn has_room_for(&self, id: PeerId, channel: Channel) -> bool {
        let peer = &self.peers[id.0];
        let limit = if self.queued_bytes < ENDPOINT_QUEUE_BYTES {
            let path_bytes = peer.session.as_ref().map_or(0, Session::path_bytes);
            path_bytes.clamp(CHANNEL_QUEUE_BYTES.0, CHANNEL_QUEUE_BYTES.1)
        } else {
            SHORT_QUEUE_BYTES
        };
        peer.outbox.has_room(channel, limit)
    }

    #[inline]
    pub(super) fn hasten_held(&mut self, mode: SendMode) {
        while let Some(id) = self.held.pop() {
            if let Some(peer) = self.peers.get_mut(id.0) {
                peer.outbox.hasten(mode);
                self.wake(id);
            }
        }
    }

    /// Most messages go where the last one did, which is quicker to check than to look up.
    #[inline(always)]
    fn find(&mut self, addr: Addr) -> Option<PeerId> {
        let is_same = self
            .peers
            .get(self.last_addressed.0)
            .is_some_and(|peer| peer.addr == addr && peer.ending.is_none());
        if !is_same {
            self.last_addressed = *self.by_addr.get(&addr)?;
        }
        Some(self.last_addressed)
    }

    #[cold]
    fn failure_due_before_sending(&mut self, to: Addr) -> Option<Failure> {
        match self.failures.remove(&to) {
            Some(fate) => fate.failure(),
            None if self.failures.len() >= MAX_UNSEEN_FAILURES => self.take_failure(),
            None => None,
        }
    }
}
