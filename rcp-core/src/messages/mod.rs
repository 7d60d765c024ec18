//! Messages to and from any address. The sessions under them are invisible, unless the application
//! asks for events.

mod connection;
mod departures;
mod events;
mod failures;
mod holdup;
mod mailbox;
mod peer;
mod set_aside;

use self::connection::Connection;
pub use self::events::PeerChange;
use self::holdup::Verdict;
use self::mailbox::Mailbox;
use self::peer::{Peer, Source};
use crate::endpoint::Endpoint;
use crate::machine::delegate_machine;
use crate::send::Framing;
use crate::table::{Entry, SessionTable};
use crate::{
    Addr, Body, Cause, Channel, Counters, DropReason, Failure, FlowStats, Machine, MachineConfig,
};
use crate::{Message, Outcome, PeerId, Pool, Role, SendError, SendMode, Ticket, Work};

/// The result of checking one message, good until the endpoint is next used.
#[derive(Debug)]
pub struct SendPermit {
    to: Addr,
    channel: Channel,
    peer: Option<PeerId>,
}

/// The protocol behind a message socket.
#[derive(Debug)]
pub struct MessageEndpoint {
    endpoint: Endpoint<Mailbox>,
}

delegate_machine!(MessageEndpoint);

impl MessageEndpoint {
    /// An endpoint with no peers yet.
    pub fn new(config: MachineConfig<'_>) -> Self {
        Self { endpoint: Endpoint::new(Mailbox::default(), Role::Listener, config) }
    }

    /// Whether [`Self::send`] would do something other than fail with [`SendError::Full`].
    pub fn has_room(&self, to: Addr, channel: Channel) -> bool {
        let table = self.endpoint.table();
        let is_full = |entry| {
            !table.has_room(entry, channel) && self.judge(entry, channel) == Some(Verdict::Wait)
        };
        self.is_closed() || !table.entries().find(&to).is_some_and(is_full)
    }

    /// Checks a message of `len` bytes as [`Self::send`] would.
    #[inline(always)]
    pub fn check_send(
        &mut self,
        to: Addr,
        channel: Channel,
        len: usize,
    ) -> Result<SendPermit, SendError> {
        if self.is_closed() {
            return Err(SendError::Closed);
        }
        let table = self.endpoint.table();
        let entry = table.entries().find(&to);
        let peer_limit =
            entry.and_then(Entry::session).map_or(usize::MAX, |it| it.peer_max_message());
        let limit = peer_limit.min(self.endpoint.settings().max_message);
        if len > limit {
            return Err(SendError::TooLong { limit });
        }
        match entry {
            Some(entry)
                if entry.data().is_cleared()
                    && !entry.is_draining()
                    && table.has_room(entry, channel) =>
            {
                entry.data().on_send();
                Ok(SendPermit { to, channel, peer: Some(entry.id()) })
            }
            _ => self.check_unusual_send(to, channel),
        }
    }

    #[cold]
    fn check_unusual_send(&mut self, to: Addr, channel: Channel) -> Result<SendPermit, SendError> {
        let table = self.endpoint.table_mut();
        // It has been disconnected or has broken the protocol, and is being told of the close.
        if let Some(id) = table.entries().find(&to).filter(|it| it.is_draining()).map(Entry::id) {
            table.end(id, Cause::Abandoned);
        }
        let (now, (mailbox, entries)) = (table.now(), table.client_and_entries());
        mailbox.clear(now, to, entries.find(&to)).map_err(SendError::Failed)?;

        let table = self.endpoint.table();
        let Some(entry) = table.entries().find(&to) else {
            return Ok(SendPermit { to, channel, peer: None });
        };
        match (!table.has_room(entry, channel)).then(|| self.judge(entry, channel)).flatten() {
            None => {
                entry.data().on_send();
                Ok(SendPermit { to, channel, peer: Some(entry.id()) })
            }
            Some(Verdict::Wait) => Err(SendError::Full),
            Some(Verdict::StartWaiting) => {
                self.mailbox_mut().holdup.start(now);
                Err(SendError::Full)
            }
            Some(Verdict::Refuse) => {
                entry.data().on_refused(now);
                Err(SendError::Backlog(to))
            }
        }
    }

    /// What becomes of a message whose queue is full, unless it may use the reserve.
    #[cold]
    fn judge(&self, entry: &Entry<Peer>, channel: Channel) -> Option<Verdict> {
        let table = self.endpoint.table();
        if !self.mailbox().holds_up_others(entry) {
            return Some(Verdict::Wait);
        }
        (!table.has_reserve(entry, channel))
            .then(|| self.mailbox().holdup.judge(table.now(), entry))
    }

    /// Adds a short message to a corked bundle, if it fits one. It then needs no checks and no
    /// transmission: a failure or a close would have uncorked the bundle, and a full queue is
    /// overfilled by one bundle at most.
    #[inline(always)]
    pub fn append_corked(&mut self, to: &Addr, channel: Channel, message: &Message<'_>) -> bool {
        message.is_bundled() && self.endpoint.table_mut().append_corked(to, channel, message)
    }

    /// Queues a message, opening a session if there is none.
    #[inline]
    pub fn send(
        &mut self,
        to: Addr,
        channel: Channel,
        message: &Message<'_>,
        mode: SendMode,
    ) -> Result<Work, SendError> {
        if mode == SendMode::Cork && self.append_corked(&to, channel, message) {
            return Ok(Work::None);
        }
        let permit = self.check_send(to, channel, message.len())?;
        self.send_checked(permit, message, mode)
    }

    /// Queues the message that [`Self::check_send`] has just permitted.
    #[inline(always)]
    fn send_checked(
        &mut self,
        SendPermit { to, channel, peer }: SendPermit,
        message: &Message<'_>,
        mode: SendMode,
    ) -> Result<Work, SendError> {
        let id = match peer {
            Some(id) => id,
            None => self.open_session(to).inspect(|id| self.on_first_send(*id))?,
        };
        Ok(self.endpoint.table_mut().queue(id, channel, message, Framing::of(message), mode))
    }

    /// A ticket for the newest message to this peer and channel, unless that is settled already.
    pub fn ticket(&self, to: Addr, channel: Channel) -> Option<Ticket> {
        self.endpoint.table().entries().find(&to)?.outbox()?.ticket(to, channel)
    }

    /// What has become of a message that this endpoint accepted.
    pub fn outcome(&self, ticket: &Ticket) -> Outcome {
        ticket.final_outcome().unwrap_or_else(|| {
            let outbox =
                self.endpoint.table().entries().find(&ticket.peer()).and_then(Entry::outbox);
            let is_acked = outbox.is_some_and(|outbox| outbox.has_delivered(ticket));
            if is_acked { Outcome::Acknowledged } else { Outcome::Pending }
        })
    }

    /// Why the ticket's message failed, if it did. The application has then seen the failure.
    pub fn take_failure_of(&mut self, ticket: &Ticket) -> Option<Failure> {
        let failure = ticket.failure()?;
        let now = self.endpoint.table().now();
        if self.mailbox_mut().failures.on_seen(ticket) {
            self.mailbox_mut().on_told(now, failure.peer);
        }
        Some(failure)
    }

    /// One of the failures of messages that the application has not seen yet.
    pub fn take_failure(&mut self) -> Option<Failure> {
        let now = self.endpoint.table().now();
        self.mailbox_mut().take_failure(now)
    }

    /// Whether [`Self::take_error`] has something.
    pub fn has_error(&self) -> bool {
        let Mailbox { failures, connection, .. } = self.mailbox();
        !failures.is_empty() || connection.as_ref().is_some_and(Connection::has_unreported)
    }

    /// The same as [`Self::take_failure`], or else the unreported loss of the connected peer.
    pub fn take_error(&mut self) -> Option<Failure> {
        self.take_failure().or_else(|| self.mailbox_mut().connection.as_mut()?.take_unreported())
    }

    /// Uncorks everything queued, and returns tickets that between them stand for all of it.
    pub fn start_flush(&mut self) -> Vec<Ticket> {
        self.endpoint.table_mut().uncork(SendMode::AckNow);
        self.endpoint.table_mut().tickets()
    }

    /// Whether [`Self::select`] may have something for a buffer of `room` bytes.
    #[inline(always)]
    pub fn is_readable(&self, room: usize) -> bool {
        let Mailbox { inbox, set_aside, connection, .. } = self.mailbox();
        inbox.chunk_count() > 0
            || self.is_closed()
            || (!set_aside.is_empty() && set_aside.has_any_for(room))
            || connection.as_ref().is_some_and(Connection::has_failed)
    }

    /// Chooses the next message for a buffer of `room` bytes, and returns its length. It passes
    /// over those that have been [set aside](Self::set_aside) for a buffer as long.
    ///
    /// It fails where a connected peer has gone. Unless it has found a message that fits, there may
    /// then be frames to transmit.
    #[inline(always)]
    pub fn select(&mut self, room: usize) -> Result<Option<usize>, Failure> {
        let mailbox = self.mailbox();
        if !mailbox.set_aside.is_empty()
            || mailbox.connection.as_ref().is_some_and(Connection::has_failed)
        {
            self.arrange(room)?;
        }
        Ok(self.next_len())
    }

    #[cold]
    fn arrange(&mut self, room: usize) -> Result<(), Failure> {
        let Mailbox { inbox, set_aside, connection, .. } = self.mailbox_mut();
        set_aside.arrange(inbox, room);
        let next = inbox.front().map(|(&(id, _), _)| id);
        let Some(ended) = connection.as_mut().and_then(|it| it.check_receive(next)) else {
            return Ok(());
        };
        // The failure of messages to it says more, and must not be told a second time.
        Err(self.mailbox_mut().failures.take_for(ended.peer).unwrap_or(ended))
    }

    /// The next message does not fit `room`. It waits for a longer buffer, out of the way of other
    /// peers and channels. If too many wait so, the sender of the oldest is disconnected.
    #[cold]
    pub fn set_aside(&mut self, room: usize) {
        let Mailbox { inbox, set_aside, .. } = self.mailbox_mut();
        set_aside.add(inbox, room);
        while let Some(id) = self.mailbox().set_aside.peer_to_evict(self.endpoint.settings()) {
            self.endpoint.table_mut().counters_mut().drops.count(DropReason::NoRoom);
            self.discard(|(from, _)| from == id);
            self.dismiss(id);
        }
    }

    /// The length of the next message.
    #[inline]
    pub fn next_len(&self) -> Option<usize> {
        self.mailbox().inbox.next_len()
    }

    /// The next message, and its sender.
    pub fn peek(&self) -> Option<(&[u8], Addr)> {
        let inbox = &self.mailbox().inbox;
        inbox.peek().zip(inbox.front().map(|(&(_, from), _)| from))
    }

    /// Hands the next message to `take`. Also returns whether there may now be frames to transmit.
    #[inline(always)]
    pub fn receive<T>(
        &mut self,
        take: impl FnOnce(Body<'_>, Addr, Channel) -> T,
    ) -> Option<(T, Work)> {
        let (table, mut len) = (self.endpoint.table_mut(), 0);
        let (now, (mailbox, entries)) = (table.now(), table.client_and_entries());
        let (&(sender, _), _) = mailbox.inbox.front()?;
        mailbox.on_read(now, sender, entries);
        let (taken, finished) = mailbox.inbox.pop(
            #[inline(always)]
            |(_, from), channel, body| {
                len = body.len();
                take(body, *from, channel)
            },
        )?;
        table.counters_mut().count_received(len);
        Some((
            taken,
            finished.map_or(Work::None, |((id, _), charge)| table.on_consumed(id, charge)),
        ))
    }

    /// From now on it tells of the peers' comings and goings, beginning with those that it has, and
    /// pings them to notice a death.
    pub fn watch_peers(&mut self) -> Work {
        if self.mailbox().events.is_on() {
            return Work::None;
        }
        self.mailbox_mut().events.switch_on();
        self.endpoint.table_mut().for_each(|table, id| table.visit(id, Mailbox::apply_to));
        Work::Transmit
    }

    /// Whether [`Self::poll_event`] has something.
    #[inline]
    pub fn has_event(&self) -> bool {
        self.mailbox().events.peek().is_some()
    }

    /// Whether the oldest event comes before the next message. A peer goes after its last message.
    pub fn is_event_next(&self) -> bool {
        self.mailbox().events.peek().is_some_and(|(id, change)| {
            let entry = self.endpoint.table().entries().get(id);
            change == PeerChange::Connected
                || entry.is_none_or(|it| self.mailbox().readable_chunks(it) == 0)
        })
    }

    /// The oldest change that the application has not seen.
    pub fn poll_event(&mut self) -> Option<(Addr, PeerChange)> {
        self.mailbox_mut().events.pop()
    }

    /// From now on it receives from `peer` alone, and watches that. What others have sent is lost.
    pub fn connect(&mut self, peer: Addr) -> Result<(), SendError> {
        if self.is_closed() {
            return Err(SendError::Closed);
        }
        // Should it call, it is to have this of its addresses.
        self.endpoint.identify(peer);
        if self.endpoint.table().entries().find(&peer).is_none_or(Entry::is_draining) {
            self.open_session(peer)?;
        }
        self.mailbox_mut().connection = Some(Connection::new(peer));
        self.discard(|(_, from)| from != peer);
        self.endpoint.table_mut().for_each(|table, id| table.visit(id, Mailbox::apply_to));
        // Those that still have messages to get keep their sessions.
        let is_done = |it: &&Entry<Peer>| it.addr() != peer && it.unacked_bytes() == 0;
        let done = self.endpoint.table().entries().iter().filter(is_done).map(Entry::id);
        Vec::from_iter(done).into_iter().for_each(|id| self.dismiss(id));
        Ok(())
    }

    /// The peer that it is connected to.
    pub fn peer(&self) -> Option<Addr> {
        self.mailbox().connection.as_ref().map(Connection::peer)
    }

    /// Closes the session with a peer now. What is unread from it or unacknowledged to it is lost,
    /// which only tickets tell. It may open another session.
    pub fn disconnect(&mut self, peer: Addr) {
        self.discard(|(_, from)| from == peer);
        if let Some(id) = self.endpoint.table().entries().find(&peer).map(Entry::id) {
            self.dismiss(id);
        }
        self.mailbox_mut().forget(peer);
    }

    /// Accepts no more sessions, and throws away what has not been read. Each session ends once
    /// its messages are acknowledged.
    pub fn close(&mut self) {
        self.endpoint.table_mut().close();
        self.mailbox_mut().close();
        self.discard(|_| true);
        self.endpoint.table_mut().for_each(SessionTable::drain);
    }

    /// Whether [`Self::close`] has been called.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.endpoint.table().is_closed()
    }

    /// Gives up whatever is still unacknowledged, and closes every session now.
    pub fn abandon(&mut self) {
        self.endpoint.table_mut().abandon();
    }

    /// The endpoint's running totals.
    pub fn counters(&self) -> Counters {
        self.endpoint.table().counters()
    }

    /// The pool from which to copy a long message before sending it.
    pub fn pool(&self) -> &Pool {
        self.endpoint.table().pool()
    }

    /// The flow to each peer that has a session.
    pub fn flows(&self) -> impl Iterator<Item = FlowStats> {
        self.endpoint.table().flows()
    }

    #[inline(always)]
    fn mailbox(&self) -> &Mailbox {
        self.endpoint.table().client()
    }

    #[inline(always)]
    fn mailbox_mut(&mut self) -> &mut Mailbox {
        self.endpoint.table_mut().client_mut()
    }

    #[cold]
    fn open_session(&mut self, to: Addr) -> Result<PeerId, SendError> {
        let (id, now) = (self.endpoint.connect(to)?, self.endpoint.table().now());
        self.endpoint.table_mut().visit(id, |mailbox, entry| mailbox.on_connecting(now, entry));
        Ok(id)
    }

    #[cold]
    fn on_first_send(&self, id: PeerId) {
        self.endpoint.table().entries().get(id).inspect(|entry| entry.data().on_send());
    }

    /// Throws away the unread chunks of the chosen peers.
    fn discard(&mut self, is_chosen: impl Fn(Source) -> bool) {
        let Mailbox { inbox, set_aside, .. } = self.mailbox_mut();
        let mut chunks = set_aside.extract(&is_chosen);
        chunks.extend(inbox.extract(|source| is_chosen(*source)));
        for ((id, _), chunk) in &chunks {
            self.endpoint.table_mut().on_consumed(*id, chunk.charge());
        }
        self.pool().deferrer().discard(chunks);
    }

    /// Closes a session now, at this end's wish.
    fn dismiss(&mut self, id: PeerId) {
        self.endpoint.table_mut().visit(id, Mailbox::on_dismissed);
        self.endpoint.table_mut().abort(id, Cause::Abandoned);
    }
}
