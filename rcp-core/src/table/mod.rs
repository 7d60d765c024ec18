//! All the sessions of one port: their life cycle, their turns at the links, their timers and the
//! memory that they share.
//!
//! The table serves one [`Client`], and knows nothing of messages, streams or groups. Handshakes
//! are the [endpoint](crate::endpoint)'s, which gives the table their results.

mod client;
mod entries;
mod entry;
mod idle_timer;
mod scheduler;

use std::mem;

pub(crate) use self::client::{Client, Lifetime};
use self::entries::Entries;
pub(crate) use self::entry::Entry;
pub use self::entry::PeerId;
use self::idle_timer::IdleTimer;
use self::scheduler::Scheduler;
use crate::handshake::Initiator;
use crate::receive::{Charge, CreditBudget, Decision, Progress, RendezvousQueue};
use crate::schedule::RunQueue;
use crate::send::{Framing, Outbox};
use crate::session::{Keepalive, Resources, Session, TimeoutOutcome};
use crate::wire::Record;
use crate::{Addr, Batch, Cause, Channel, Counters, DropReason, FlowStats, Frame, Limit};
use crate::{MachineConfig, Message, Pool, SendMode, Ticket, Time, Work};

/// A channel takes another message, of any length, while it has less unacknowledged than its path
/// may hold, taken between these bounds.
const CHANNEL_QUEUE_BYTES: (usize, usize) = (4 << 20, 64 << 20);
/// Once a port has this much unacknowledged, each channel is held to the short queue.
const PORT_QUEUE_BYTES: usize = 256 << 20;
const SHORT_QUEUE_BYTES: usize = 32 << 10;
/// One call visits this many entries at most, so that it is short however many there are.
const VISITS_PER_CALL: usize = 256;

/// What a frame means for the layers around the table.
pub(crate) enum FrameEvent<'a> {
    /// It is the first of its session from this address.
    Confirmed(Addr),
    Datagram(PeerId, &'a [u8]),
    /// The peer has closed the session, and waits to hear that this end has forgotten it.
    Closed,
}

/// The short path: a request or reply comes, the application answers, and that frame leaves before
/// any bookkeeping is done. One entry at a time is on it, and this has its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Deferred {
    /// It has got or queued a short message, and is ready though the scheduler has not been told.
    Ready(usize),
    /// It has sent a lone message, and has nothing more to send.
    Sent(usize),
}

#[derive(Debug)]
pub(crate) struct SessionTable<C: Client> {
    client: C,
    entries: Entries<C::Data>,
    scheduler: Scheduler,
    resources: Resources,
    deferred: Option<Deferred>,
    /// The places of the entries that hold corked messages.
    corked: RunQueue<usize>,
    /// The places of those that may have unacknowledged ones.
    unflushed: RunQueue<usize>,
    /// The places of those that something has happened to.
    changed: RunQueue<usize>,
    queued_bytes: usize,
    idle_timer: IdleTimer,
    is_closed: bool,
    /// The time of the last event, for the calls that should not cost a look at the clock.
    now: Time,
}

impl<C: Client> SessionTable<C> {
    pub fn new(client: C, config: &MachineConfig<'_>) -> Self {
        let max_rendezvous = if C::ALLOWS_RENDEZVOUS { config.settings.max_message } else { 0 };
        Self {
            client,
            entries: Entries::default(),
            scheduler: Scheduler::new(config.links.len()),
            resources: Resources {
                pool: Pool::new(config.defer_queue.deferrer()),
                credit: CreditBudget::default(),
                rendezvous: RendezvousQueue::new(max_rendezvous),
                counters: Counters::default(),
            },
            deferred: None,
            corked: RunQueue::default(),
            unflushed: RunQueue::default(),
            changed: RunQueue::default(),
            queued_bytes: 0,
            idle_timer: IdleTimer::STOPPED,
            is_closed: false,
            now: Time(0),
        }
    }

    #[inline]
    pub fn client(&self) -> &C {
        &self.client
    }

    #[inline]
    pub fn client_mut(&mut self) -> &mut C {
        &mut self.client
    }

    #[inline]
    pub fn entries(&self) -> &Entries<C::Data> {
        &self.entries
    }

    /// What the client keeps with a session.
    #[inline]
    pub fn data_mut(&mut self, id: PeerId) -> Option<&mut C::Data> {
        self.entries.get_mut(id).map(Entry::data_mut)
    }

    pub fn pool(&self) -> &Pool {
        &self.resources.pool
    }

    pub fn counters(&self) -> Counters {
        self.resources.counters
    }

    #[inline]
    pub fn counters_mut(&mut self) -> &mut Counters {
        &mut self.resources.counters
    }

    pub fn now(&self) -> Time {
        self.now
    }

    #[inline]
    pub fn set_time(&mut self, now: Time) {
        self.now = now;
    }

    /// The flow to each peer that has a session.
    pub fn flows(&self) -> impl Iterator<Item = FlowStats> {
        self.entries.iter().filter_map(|entry| self.flow(entry.id()))
    }

    pub fn flow(&self, id: PeerId) -> Option<FlowStats> {
        let entry = self.entries.get(id)?;
        let limit = if self.scheduler.is_ready(entry) { Limit::Link } else { Limit::Credit };
        Some(entry.session()?.stats(limit))
    }

    /// Whether the peer has the session too, or why it never will.
    pub fn is_open(&self, id: PeerId) -> Result<bool, Cause> {
        let entry = self.entries.get(id).ok_or(Cause::Abandoned)?;
        entry.ending().map_or(Ok(entry.is_confirmed()), Err)
    }

    /// A session that the client holds, and that something has happened to since it was last
    /// returned here.
    #[inline]
    pub fn poll_changed(&mut self) -> Option<PeerId> {
        let held = |place| self.entries.at(place).filter(|entry| entry.is_held()).map(Entry::id);
        std::iter::from_fn(|| self.changed.pop()).find_map(held)
    }

    #[inline]
    pub fn mark_changed(&mut self, id: PeerId) {
        if C::LIFETIME == Lifetime::Explicit {
            self.changed.push(id.place());
        }
    }

    // Opening and ending.

    /// Adds an entry whose handshake has begun. Any other for this address ends.
    pub fn connect(&mut self, addr: Addr, initiator: Initiator) -> PeerId {
        self.end_any(addr, Cause::Abandoned);
        let id = self.entries.insert(|id| Entry::connecting(id, addr, initiator));
        self.hand_to_client(id);
        id
    }

    /// Starts a handshake to find out whether the peer still has an open session.
    pub fn verify(&mut self, id: PeerId, initiator: Initiator) {
        self.entries.change_state(id, |entry| entry.verify(initiator));
    }

    /// The entry's side of its handshake, which will have a turn at the link.
    pub fn wake_initiator(&mut self, id: PeerId) -> Option<&mut Initiator> {
        self.wake(id)?.initiator_mut()
    }

    /// The entry's session, which will have a turn at the link.
    pub fn wake_session(&mut self, id: PeerId) -> Option<&mut Session> {
        self.wake(id)?.session_mut()
    }

    /// A handshake with `addr` has succeeded. A confirmed session with that address ends, since the
    /// peer has restarted. An unconfirmed one has carried no data, and its entry is used again.
    pub fn establish(&mut self, addr: Addr, mut session: Session) -> PeerId {
        self.catch_up();
        let limit = session.peer_max_message();
        let id = match self.entries.find(&addr).map(|old| (old.id(), old.is_confirmed())) {
            Some((id, false)) => {
                self.entries.change_state(id, |entry| entry.establish(session));
                id
            }
            old => {
                let old = old.and_then(|(id, _)| self.entries.get_mut(id));
                let movable = old.filter(|_| C::LIFETIME == Lifetime::Implicit);
                if let Some(outbox) =
                    movable.and_then(Entry::outbox_mut).and_then(Outbox::carry_over)
                {
                    *session.outbox_mut() = outbox;
                }
                self.end_any(addr, Cause::Restarted);
                let id = self.entries.insert(|id| Entry::open(id, addr, session));
                self.unflushed.push(id.place());
                self.hand_to_client(id);
                if self.is_closed && C::LIFETIME == Lifetime::Implicit {
                    self.drain(id);
                }
                id
            }
        };
        self.pool().deferrer().call(move || tracing::debug!(peer = ?addr, "session begins"));
        if self
            .wake(id)
            .and_then(|entry| entry.outbox())
            .is_some_and(|it| it.longest_chunk() > limit)
        {
            self.fail_outbox(id, Cause::TooLong { limit });
        }
        id
    }

    /// Closes the session once its outbox is empty.
    pub fn drain(&mut self, id: PeerId) {
        let Some(entry) = self.wake(id) else { return };
        entry.drain();
        if entry.session().is_none() && entry.unacked_bytes() == 0 {
            self.end(id, Cause::Abandoned);
        }
        self.discard_unwanted(id);
        self.mark_changed(id);
    }

    /// Gives up the outbox, and closes the session now.
    pub fn abort(&mut self, id: PeerId, cause: Cause) {
        self.fail_outbox(id, cause);
        let now = self.now;
        self.wake_session(id).into_iter().for_each(|session| session.close(now));
        self.drain(id);
    }

    /// Peers may open no more sessions.
    pub fn close(&mut self) {
        self.is_closed = true;
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Aborts every session.
    pub fn abandon(&mut self) {
        self.for_each(|table, id| table.abort(id, Cause::Abandoned));
    }

    /// The session is over, without a word to the peer. Its entry stays while it is referenced.
    pub fn end(&mut self, id: PeerId, cause: Cause) {
        let Some(addr) = self.entries.get(id).filter(|it| it.ending().is_none()).map(Entry::addr)
        else {
            return;
        };
        self.fail_outbox(id, cause);
        self.resources.rendezvous.forget(id.place());
        self.entries.change_state(id, |entry| entry.end(cause, &mut self.resources));
        self.pool().deferrer().call(move || tracing::debug!(peer = ?addr, ?cause, "session ends"));
        self.scheduler.set_timer(id.place(), Time::NEVER);
        self.idle_timer.on_activity();
        self.mark_changed(id);
        self.remove_if_done(id);
    }

    /// The client has done with a session, which is drained.
    pub fn release(&mut self, id: PeerId) {
        self.drain(id);
        self.entries.get_mut(id).into_iter().for_each(Entry::release);
        self.remove_if_done(id);
    }

    pub fn for_each(&mut self, mut act: impl FnMut(&mut Self, PeerId)) {
        Vec::from_iter(self.entries.iter().map(Entry::id)).into_iter().for_each(|id| act(self, id));
    }

    // Sending.

    /// Whether the entry's channel takes another message.
    #[inline]
    pub fn has_room(&self, entry: &Entry<C::Data>, channel: Channel) -> bool {
        let (least, most) = CHANNEL_QUEUE_BYTES;
        let limit = || match entry.session() {
            _ if self.queued_bytes >= PORT_QUEUE_BYTES => SHORT_QUEUE_BYTES,
            Some(session) => session.path().capacity_bytes().clamp(least, most),
            None => least,
        };
        let is_within = |bytes| bytes < SHORT_QUEUE_BYTES || bytes < limit();
        entry.outbox().is_none_or(|outbox| outbox.has_room(channel, is_within))
    }

    /// Adds a short message to a corked bundle, if there is one with room.
    #[inline(always)]
    pub fn append_corked(&mut self, to: &Addr, channel: Channel, message: &Message<'_>) -> bool {
        let entry = self.entries.find(to).map(|entry| entry.id().place());
        let outbox = entry.and_then(|place| self.entries.at_mut(place)?.outbox_mut());
        let has_joined =
            outbox.is_some_and(|it| it.append_corked(channel, message, &self.resources.pool));
        if has_joined {
            self.resources.counters.count_sent(message.len());
        }
        has_joined
    }

    /// Queues a message for a session that has not ended.
    #[inline(always)]
    pub fn queue(
        &mut self,
        id: PeerId,
        channel: Channel,
        message: &Message<'_>,
        framing: Framing,
        mode: SendMode,
    ) -> Work {
        let entry = self.entries.get_mut(id).expect("the caller has checked the session");
        let outbox = entry.outbox_mut().expect("the caller has checked the session");
        self.resources.counters.count_sent(message.len());
        let work = outbox.push(channel, message, framing, mode, &self.resources.pool);
        if work == Work::None {
            return work;
        }
        self.idle_timer.on_activity();
        if C::LIFETIME == Lifetime::Implicit {
            self.unflushed.push(id.place());
        }
        if mode == SendMode::Cork {
            self.corked.push(id.place());
        }
        if self.deferred != Some(Deferred::Ready(id.place())) {
            self.catch_up();
            self.deferred = Some(Deferred::Ready(id.place()));
        }
        if self.corked.len() > 1 { Work::Transmit } else { work }
    }

    /// Lets the corked messages go.
    #[inline]
    pub fn uncork(&mut self, mode: SendMode) {
        while let Some(place) = self.corked.pop() {
            if let Some(entry) = self.entries.at_mut(place) {
                entry.outbox_mut().into_iter().for_each(|outbox| outbox.uncork(mode));
                self.scheduler.wake(entry);
            }
        }
    }

    /// Tickets that between them stand for everything unacknowledged.
    pub fn tickets(&mut self) -> Vec<Ticket> {
        self.catch_up();
        let mut tickets = Vec::new();
        for _ in 0..self.unflushed.len() {
            let Some(place) = self.unflushed.pop() else { break };
            if let Some(entry) = self.entries.at(place).filter(|entry| entry.unacked_bytes() > 0) {
                tickets.extend(entry.outbox().into_iter().flat_map(|it| it.tickets(entry.addr())));
                self.unflushed.push(place);
            }
        }
        tickets
    }

    /// Buffers of the pool have been used, so it is not idle.
    #[inline]
    pub fn on_pool_used(&mut self) {
        self.idle_timer.on_activity();
    }

    // Receiving.

    /// Acts on a frame whose session id has led to this entry.
    #[inline(always)]
    pub fn on_frame(
        &mut self,
        id: PeerId,
        frame: &Frame<'_>,
        scratch: &mut Vec<u8>,
        mut on_event: impl FnMut(FrameEvent<'_>),
    ) -> Result<(), DropReason> {
        self.catch_up();
        let entry = self.entries.at_mut(id.place()).ok_or(DropReason::UnknownSession)?;
        let addr = entry.addr();
        let parts = entry.parts_mut().filter(|(session, ..)| session.local_id() == frame.session());
        let (session, unread_chunks, data) = parts.ok_or(DropReason::UnknownSession)?;
        let opened = session.open(frame, scratch)?;
        if !session.is_confirmed() {
            on_event(FrameEvent::Confirmed(addr));
        }
        let inbox = self.client.inbox(data);
        let (chunks_before, source) = (inbox.chunk_count(), C::source(id, addr));
        let handled =
            session.on_frame(self.now, id.place(), &opened, &mut self.resources, (inbox, source));
        if inbox.chunk_count() > chunks_before {
            *unread_chunks += inbox.chunk_count() - chunks_before;
            // The next chunk of that channel may be waiting to be cleared.
            self.resources.rendezvous.on_progress();
        }
        if opened.has_whole_chunk() {
            self.deferred = Some(Deferred::Ready(id.place()));
        } else {
            self.scheduler.wake(entry);
        }
        let is_usual = entry.plain_session_mut().is_some() && self.client.is_reading(entry);
        self.mark_changed(id);
        match (handled, &opened.record) {
            (Err(DropReason::Violation), _) => self.abort(id, Cause::Violation),
            (_, Some(Record::Close(_))) => {
                on_event(FrameEvent::Closed);
                self.end(id, Cause::Closed);
            }
            (Ok(()), Some(Record::Datagram(bytes))) => on_event(FrameEvent::Datagram(id, bytes)),
            _ => {}
        }
        if !is_usual {
            if handled.is_ok() && self.entries.get(id).and_then(Entry::initiator).is_some() {
                self.entries.change_state(id, Entry::stop_verifying);
            }
            self.discard_unwanted(id);
        }
        handled
    }

    /// The client has read or dropped a chunk, and gives back what that held.
    #[inline(always)]
    pub fn on_consumed(&mut self, id: PeerId, charge: Charge) -> Work {
        self.idle_timer.on_activity();
        if charge.rendezvous {
            self.resources.rendezvous.release(charge.len.into());
        }
        let entry = self.entries.at_mut(id.place()).expect("an entry stays for its unread chunks");
        entry.on_chunk_consumed();
        match entry.session_mut().map(|session| session.on_consumed(self.now, charge)) {
            Some(true) => {
                self.scheduler.wake(entry);
                return Work::Transmit;
            }
            Some(false) => {}
            None => self.remove_if_done(id),
        }
        if self.resources.rendezvous.has_changed() { Work::Transmit } else { Work::None }
    }

    /// Drops the chunks that the client no longer wants.
    pub fn discard_unwanted(&mut self, id: PeerId) {
        let mut unwanted = Vec::new();
        while let Some(entry) = self.entries.get_mut(id).filter(|it| !self.client.is_reading(it))
            && let Some((source, chunk)) = self.client.inbox(entry.data_mut()).pop_chunk()
        {
            self.on_consumed(C::sender(source, id), chunk.charge());
            unwanted.push(chunk);
        }
        if !unwanted.is_empty() {
            self.pool().deferrer().discard(unwanted);
        }
    }

    // The event loop.

    /// Gives the ready entries their turns. Returns whether some are still ready.
    #[inline(always)]
    pub fn transmit(&mut self, batches: &mut [Batch]) -> bool {
        !self.send_lone(batches) && self.transmit_all(batches)
    }

    /// Does the bookkeeping that has been put off.
    #[inline]
    pub fn catch_up(&mut self) {
        if let Some(deferred) = self.deferred.take() {
            self.finish(deferred);
        }
    }

    #[inline]
    pub fn is_quiet(&self, now: Time) -> bool {
        let is_quiet = |place| self.entries.at(place).is_none_or(|entry| entry.is_quiet(now));
        let is_deferred_quiet =
            !matches!(self.deferred, Some(Deferred::Ready(place)) if !is_quiet(place));
        is_deferred_quiet
            && !self.resources.rendezvous.has_changed()
            && self.scheduler.are_few_ready(is_quiet)
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        if self.deferred.is_some() {
            return self.now;
        }
        let shared = self.resources.rendezvous.deadline().min(self.idle_timer.deadline());
        self.scheduler.deadline().min(shared)
    }

    pub fn on_timeout(&mut self) {
        self.catch_up();
        for _ in 0..VISITS_PER_CALL {
            let Some(place) = self.scheduler.pop_expired(self.now) else { break };
            let Some(entry) = self.entries.at_mut(place) else { continue };
            let (id, outcome) = (entry.id(), entry.on_timeout(self.now, Self::keepalive(entry)));
            if let TimeoutOutcome::Ended(cause) = outcome {
                self.end(id, cause);
                continue;
            }
            self.scheduler.wake(entry);
            if outcome == TimeoutOutcome::Shrunk {
                C::shrink_session(entry.data_mut());
                self.idle_timer.on_activity();
            }
        }
        if self.resources.rendezvous.deadline() <= self.now {
            self.revoke_stalled();
        }
        if self.idle_timer.fire(self.now) {
            self.resources.pool.trim();
            self.client.shrink();
        }
    }

    /// Returns whether a lone message was all there was to send, and has been sent.
    #[inline(always)]
    fn send_lone(&mut self, batches: &mut [Batch]) -> bool {
        let Some(Deferred::Ready(place)) = self.deferred else { return false };
        let is_alone = self.scheduler.is_idle() && !self.resources.rendezvous.has_changed();
        let Some(entry) = self.entries.at_mut(place).filter(|_| is_alone) else { return false };
        let batch = &mut batches[entry.addr().host.link.index()];
        let Some(session) = entry.plain_session_mut().filter(|_| !batch.is_full()) else {
            return false;
        };
        let is_sent = session.send_lone(self.now, &mut self.resources.credit, batch);
        if is_sent {
            self.resources.counters.frames_sent += 1;
            self.deferred = Some(Deferred::Sent(place));
        }
        is_sent
    }

    #[inline(never)]
    fn transmit_all(&mut self, batches: &mut [Batch]) -> bool {
        self.catch_up();
        if self.resources.rendezvous.has_changed() {
            self.clear_waiting_requests();
        }
        for (link, batch) in batches.iter_mut().enumerate() {
            let mut visits = 0..VISITS_PER_CALL;
            while !batch.is_full()
                && visits.next().is_some()
                && let Some(place) = self.scheduler.pop_ready(link)
            {
                // The place may have passed to a peer on another link, which is queued there.
                let entry = self.entries.at_mut(place);
                let Some(entry) = entry.filter(|it| it.addr().host.link.index() == link) else {
                    continue;
                };
                entry.transmit(self.now, &mut self.resources, batch);
                entry.recount(&mut self.queued_bytes);
                // An entry that waits for the link needs no timer until it has had its next turn.
                let deadline = if batch.is_full() {
                    self.scheduler.wake(entry);
                    Time::NEVER
                } else {
                    entry.deadline(Self::keepalive(entry))
                };
                self.scheduler.set_timer(place, deadline);
            }
        }
        self.idle_timer.start(self.now);
        !self.scheduler.is_idle()
    }

    #[inline(never)]
    fn finish(&mut self, deferred: Deferred) {
        let (Deferred::Ready(place) | Deferred::Sent(place)) = deferred;
        let Some(entry) = self.entries.at_mut(place) else { return };
        entry.session_mut().into_iter().for_each(Session::catch_up);
        if let Deferred::Ready(_) = deferred {
            return self.scheduler.wake(entry);
        }
        entry.recount(&mut self.queued_bytes);
        self.scheduler.set_timer(place, entry.deadline(Self::keepalive(entry)));
        self.idle_timer.start(self.now);
    }

    /// A quiet peer's death must be noticed if the client holds its session or waits for delivery.
    #[inline]
    fn keepalive(entry: &Entry<C::Data>) -> Keepalive {
        let is_needed = C::LIFETIME == Lifetime::Explicit || entry.unacked_bytes() > 0;
        if is_needed { Keepalive::On } else { Keepalive::Off }
    }

    fn wake(&mut self, id: PeerId) -> Option<&mut Entry<C::Data>> {
        let entry = self.entries.get_mut(id)?;
        self.scheduler.wake(entry);
        Some(entry)
    }

    fn hand_to_client(&mut self, id: PeerId) {
        if C::LIFETIME == Lifetime::Explicit {
            self.entries.get_mut(id).into_iter().for_each(Entry::hold);
        }
    }

    fn end_any(&mut self, addr: Addr, cause: Cause) {
        if let Some(id) = self.entries.find(&addr).map(Entry::id) {
            self.end(id, cause);
        }
    }

    /// Fails the queued messages, and tells the client.
    fn fail_outbox(&mut self, id: PeerId, cause: Cause) {
        self.catch_up();
        let Some(entry) = self.entries.get_mut(id) else { return };
        let Some(outbox) = entry.outbox_mut().map(mem::take) else { return };
        entry.recount(&mut self.queued_bytes);
        let (failure, completion) = outbox.fail(entry.addr(), cause);
        if outbox.unacked_bytes() > C::expendable_bytes(entry.data(), cause) {
            entry.on_loss(failure);
            self.client.on_failure(entry.addr(), completion);
            self.pool().deferrer().discard(outbox);
        }
    }

    fn remove_if_done(&mut self, id: PeerId) {
        if self.entries.get(id).is_some_and(|it| it.ending().is_some() && !it.is_referenced()) {
            self.entries.remove(id).repay(&mut self.resources.credit);
        }
    }

    fn clear_waiting_requests(&mut self) {
        let Resources { rendezvous, pool, .. } = &mut self.resources;
        rendezvous.review(self.now, |rendezvous, request| {
            let entry = self.entries.at_mut(request.peer).expect("requests end with their session");
            let session = entry.session_mut().expect("requests end with their session");
            let decision = rendezvous.decide(request.len, session.reassembly_mut().usage(request));
            if decision == Decision::Clear {
                session.clear_to_send(self.now, request, pool);
                self.scheduler.wake(entry);
            }
            decision
        });
    }

    fn revoke_stalled(&mut self) {
        let Resources { rendezvous, pool, .. } = &mut self.resources;
        rendezvous.check_for_stalls(|place| {
            let Some(entry) = self.entries.at_mut(place) else { return Progress::Finished };
            let progress = entry.session_mut().map(|it| it.revoke_if_stalled(self.now, pool));
            if let Some(Progress::Revoked(bytes)) = progress {
                let peer = entry.addr();
                pool.deferrer().call(move || tracing::debug!(?peer, bytes, "a sender has stalled"));
                self.scheduler.wake(entry);
            }
            progress.unwrap_or(Progress::Finished)
        });
    }
}
