//! All the sessions of one port: their life cycle, and the way of frames and messages to each.
//!
//! The table serves one [`Client`], and knows nothing of messages, streams or groups. Handshakes
//! are the [endpoint](crate::endpoint)'s, which gives the table their results.

mod client;
mod entries;
mod entry;
mod rendezvous;
mod scheduler;

use std::mem;

pub(crate) use self::client::{Client, Lifetime};
pub(crate) use self::entries::Entries;
pub(crate) use self::entry::Entry;
pub use self::entry::PeerId;
use self::scheduler::{Scheduler, VISITS_PER_CALL};
use crate::flight::keepalive_interval;
use crate::handshake::Initiator;
use crate::receive::{Charge, CreditBudget, RendezvousQueue};
use crate::schedule::RunQueue;
use crate::send::Framing;
use crate::session::{IdleTimer, Resources, Session, TimeoutOutcome};
use crate::wire::{AddressList, Record, Service};
use crate::{Addr, Batch, Cause, Channel, Counters, DropReason, FlowStats, Frame, Host, Limit};
use crate::{
    LinkProfile, MachineConfig, Message, Nanos, PathStats, Pool, Role, SendMode, Ticket, Time, Work,
};

/// What a frame means for the layers around the table.
pub(crate) enum FrameEvent<'a> {
    /// It is the first of this session.
    Confirmed(&'a Session),
    Datagram(PeerId, &'a [u8]),
    /// The peer has closed the session, and waits to hear that this end has forgotten it.
    Closed,
}

#[derive(Debug)]
pub(crate) struct SessionTable<C: Client> {
    client: C,
    entries: Entries<C::Data>,
    scheduler: Scheduler,
    resources: Resources,
    /// The places of the entries that something has happened to.
    changed: RunQueue<usize>,
    is_closed: bool,
    next_reclaim: Time,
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
                links: config.links.to_vec(),
                pool: Pool::new(config.defer_queue.deferrer()),
                idle_timer: IdleTimer::STOPPED,
                credit: CreditBudget::default(),
                rendezvous: RendezvousQueue::new(max_rendezvous),
                next_broadcast: Time(0),
                counters: Counters::default(),
            },
            changed: RunQueue::default(),
            is_closed: false,
            next_reclaim: Time(0),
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

    #[inline]
    pub fn client_and_entries(&mut self) -> (&mut C, &Entries<C::Data>) {
        (&mut self.client, &self.entries)
    }

    /// Lets the client change an entry, which then has a turn at the link.
    pub fn visit(&mut self, id: PeerId, change: impl FnOnce(&mut C, &mut Entry<C::Data>)) {
        if let Some(entry) = self.entries.get_mut(id) {
            change(&mut self.client, entry);
            self.scheduler.wake(entry);
        }
    }

    /// What the client keeps with a session.
    #[inline]
    pub fn data_mut(&mut self, id: PeerId) -> Option<&mut C::Data> {
        self.entries.get_mut(id).map(Entry::data_mut)
    }

    /// Listed by [`LinkId`](crate::LinkId).
    pub fn links(&self) -> &[LinkProfile] {
        &self.resources.links
    }

    /// Returns whether this end's addresses have changed, which its peers are then told.
    pub fn set_links(&mut self, links: &[LinkProfile]) -> bool {
        let has_moved = AddressList::of(links) != AddressList::of(self.links());
        links.clone_into(&mut self.resources.links);
        if has_moved {
            self.for_each(|table, id| {
                let now = table.now;
                table
                    .wake_session(id)
                    .into_iter()
                    .for_each(|it| it.on_addresses_changed(now, links));
            });
        }
        has_moved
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
        let limit = if self.scheduler.waits_for_link(entry) { Limit::Link } else { Limit::Credit };
        Some(entry.session()?.stats(entry.addr(), limit))
    }

    /// Each path of each session, with the address of its peer.
    pub fn paths(&self) -> impl Iterator<Item = (Addr, PathStats)> {
        self.entries.iter().flat_map(|entry| {
            let paths = entry.session().into_iter().flat_map(Session::path_stats);
            paths.map(|path| (entry.addr(), path))
        })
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
        self.replace(addr, Cause::Abandoned, |id, data| {
            Entry::connecting(id, addr, initiator, data)
        })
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
    pub fn establish(&mut self, addr: Addr, session: Session, role: Role) -> PeerId {
        self.catch_up();
        if let Some(old) = self.entries.find(&addr).filter(|it| !C::may_inherit(it, &session, role))
        {
            self.end(old.id(), Cause::Restarted);
        }
        let limit = session.peer_max_message();
        let id = match self.entries.find(&addr).filter(|old| !old.is_confirmed()).map(Entry::id) {
            Some(id) => {
                self.entries.change_state(id, |entry| entry.establish(session));
                id
            }
            None => self.insert_open(addr, session),
        };
        self.pool().deferrer().call(move || tracing::debug!(peer = ?addr, "session begins"));
        self.visit(id, |client, entry| client.on_established(entry, role));
        let outbox = self.entries.get(id).and_then(Entry::outbox);
        if outbox.is_some_and(|outbox| outbox.longest_chunk() > limit) {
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
        if let Some(session) = self.entries.get_mut(id).and_then(Entry::session_mut) {
            session.close(self.now);
        }
        self.drain(id);
    }

    /// The table is full. Nobody would notice if its idle peers had died, so they are pinged, and
    /// those that have not answered for a quarter of the peer timeout give up their places.
    pub fn reclaim_places(&mut self, peer_timeout: Nanos) {
        if C::LIFETIME == Lifetime::Explicit || self.now < self.next_reclaim {
            return;
        }
        self.next_reclaim = self.now + keepalive_interval(peer_timeout);
        self.catch_up();
        self.for_each(|table, id| {
            match table.wake_session(id).filter(|it| it.outbox().is_empty()) {
                Some(session) if session.silence() >= peer_timeout / 4 => {
                    table.end(id, Cause::Silent)
                }
                Some(session) => session.ping_if_idle(),
                None => {}
            }
        });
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
        if let Some(entry) = self.entries.get_mut(id) {
            self.client.on_ended(self.now, entry, cause);
        }
        self.resources.rendezvous.forget(id.place());
        self.entries.change_state(id, |entry| entry.end(cause, &mut self.resources));
        self.pool().deferrer().call(move || tracing::debug!(peer = ?addr, ?cause, "session ends"));
        self.scheduler.cancel_timer(id.place());
        self.resources.idle_timer.on_activity();
        self.mark_changed(id);
        self.remove_if_done(id);
    }

    /// The client has done with a session, which is drained.
    pub fn release(&mut self, id: PeerId) {
        self.drain(id);
        if let Some(entry) = self.entries.get_mut(id) {
            entry.release();
        }
        self.remove_if_done(id);
    }

    pub fn for_each(&mut self, mut act: impl FnMut(&mut Self, PeerId)) {
        Vec::from_iter(self.entries.iter().map(Entry::id)).into_iter().for_each(|id| act(self, id));
    }

    // Sending.

    /// Whether the entry's channel takes another message.
    #[inline]
    pub fn has_room(&self, entry: &Entry<C::Data>, channel: Channel) -> bool {
        self.scheduler.has_room(entry, channel)
    }

    /// Whether it takes one more from a sender that must not wait.
    pub fn has_reserve(&self, entry: &Entry<C::Data>, channel: Channel) -> bool {
        self.scheduler.has_reserve(entry, channel)
    }

    /// Adds a short message to a corked bundle, if there is one with room.
    #[inline(always)]
    pub fn append_corked(&mut self, to: &Addr, channel: Channel, message: &Message<'_>) -> bool {
        let outbox = self.entries.find_mut(to).and_then(Entry::outbox_mut);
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
        if work < Work::Transmit {
            return work;
        }
        self.on_pool_used();
        self.scheduler.on_queued(id.place(), mode, work, &mut self.entries)
    }

    /// Lets the corked messages go.
    #[inline]
    pub fn uncork(&mut self, mode: SendMode) {
        self.scheduler.uncork(mode, &mut self.entries);
    }

    /// Tickets that between them stand for everything unacknowledged.
    pub fn tickets(&mut self) -> Vec<Ticket> {
        self.scheduler.tickets(&mut self.entries)
    }

    /// Buffers of the pool have been used, so it is not idle.
    #[inline]
    pub fn on_pool_used(&mut self) {
        self.resources.idle_timer.on_activity();
    }

    // Receiving.

    /// Acts on a frame whose session id has led to this entry.
    #[inline(always)]
    pub fn on_frame(
        &mut self,
        id: PeerId,
        from: Host,
        frame: &Frame<'_>,
        scratch: &mut Vec<u8>,
        mut on_event: impl FnMut(FrameEvent<'_>),
    ) -> Result<(), DropReason> {
        self.catch_up();
        let entry = self.entries.at_mut(id.place()).ok_or(DropReason::UnknownSession)?;
        let addr = entry.addr();
        let parts = entry.parts_mut().filter(|(session, ..)| session.local_id() == frame.session());
        let (session, unread_chunks, data) = parts.ok_or(DropReason::UnknownSession)?;
        let opened = session.open(from, frame, &self.resources.links, scratch)?;
        if !session.is_confirmed() {
            on_event(FrameEvent::Confirmed(session));
        }
        let inbox = self.client.inbox(data);
        let (chunks_before, source) = (inbox.chunk_count(), C::source(id, addr));
        let handled = session.on_frame(
            self.now,
            id.place(),
            (from, &opened),
            &mut self.resources,
            (inbox, source),
        );
        let invites_short_answer = session.invites_short_answer(&opened);
        if inbox.chunk_count() > chunks_before {
            *unread_chunks += inbox.chunk_count() - chunks_before;
            // The next chunk of that channel may be waiting to be cleared.
            self.resources.rendezvous.on_progress();
        }
        if invites_short_answer {
            self.scheduler.wake_on_short_path(id.place());
        } else {
            self.scheduler.wake(entry);
        }
        let is_plain = entry.plain_session_mut().is_some() && self.client.is_reading(entry);
        self.mark_changed(id);
        if C::SERVICE == Service::Stream && frame.source() != addr.port && handled.is_ok() {
            self.entries.follow(id, frame.source());
        }
        match (handled, &opened.record) {
            (Err(DropReason::Violation), _) => self.abort(id, Cause::Violation),
            (Err(DropReason::Misdirected), _) => {}
            (_, Some(Record::Close(_))) => {
                on_event(FrameEvent::Closed);
                self.end(id, Cause::Closed);
            }
            (Ok(()), Some(Record::Datagram(bytes))) => on_event(FrameEvent::Datagram(id, bytes)),
            _ => {}
        }
        if !is_plain {
            // The peer has the session, so a refusal that said otherwise was false.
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
        self.resources.idle_timer.on_activity();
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
        if self.resources.rendezvous.has_changed() {
            rendezvous::clear_waiting(
                self.now,
                &mut self.entries,
                &mut self.scheduler,
                &mut self.resources,
            );
        }
        let Self { scheduler, entries, resources, now, .. } = self;
        resources.idle_timer.start(*now);
        !scheduler.send_lone(*now, entries, resources, batches)
            && scheduler.transmit(*now, entries, resources, batches)
    }

    /// Does the bookkeeping that the short path has put off.
    #[inline(always)]
    pub fn catch_up(&mut self) {
        self.scheduler.catch_up(&mut self.entries);
    }

    #[inline]
    pub fn is_quiet(&self, now: Time) -> bool {
        !self.resources.rendezvous.has_changed() && self.scheduler.is_quiet(now, &self.entries)
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        let shared = self.resources.rendezvous.deadline().min(self.resources.idle_timer.deadline());
        self.scheduler.deadline().unwrap_or(self.now).min(shared)
    }

    pub fn on_timeout(&mut self) {
        self.catch_up();
        for _ in 0..VISITS_PER_CALL {
            let Some(place) = self.scheduler.pop_expired(self.now) else { break };
            let Some(entry) = self.entries.at_mut(place) else { continue };
            let (id, outcome) = (entry.id(), entry.on_timeout(self.now, &mut self.resources));
            if let TimeoutOutcome::Ended(cause) = outcome {
                self.end(id, cause);
                continue;
            }
            self.scheduler.wake(entry);
            if outcome == TimeoutOutcome::Shrunk {
                C::shrink_session(entry.data_mut());
                self.resources.idle_timer.on_activity();
            }
        }
        if self.resources.rendezvous.deadline() <= self.now {
            rendezvous::revoke_stalled(
                self.now,
                &mut self.entries,
                &mut self.scheduler,
                &mut self.resources,
            );
        }
        if self.resources.idle_timer.fire(self.now) {
            self.resources.pool.trim();
            self.client.shrink(self.now);
        }
    }

    fn wake(&mut self, id: PeerId) -> Option<&mut Entry<C::Data>> {
        let entry = self.entries.get_mut(id)?;
        self.scheduler.wake(entry);
        Some(entry)
    }

    fn insert_open(&mut self, addr: Addr, mut session: Session) -> PeerId {
        let is_implicit = C::LIFETIME == Lifetime::Implicit;
        if is_implicit
            && let Some(old) = self.entries.find_mut(&addr).and_then(Entry::outbox_mut)
            && let Some(outbox) = old.carry_over()
        {
            *session.outbox_mut() = outbox;
        }
        let id =
            self.replace(addr, Cause::Restarted, |id, data| Entry::open(id, addr, session, data));
        self.scheduler.mark_unflushed(id.place());
        if is_implicit && self.is_closed {
            self.drain(id);
        }
        id
    }

    /// Adds an entry, and ends any other for its address with `cause`.
    fn replace(
        &mut self,
        addr: Addr,
        cause: Cause,
        make: impl FnOnce(PeerId, C::Data) -> Entry<C::Data>,
    ) -> PeerId {
        if let Some(old) = self.entries.find(&addr).map(Entry::id) {
            self.end(old, cause);
        }
        self.entries.insert(|id| {
            let mut entry = make(id, C::Data::default());
            if C::LIFETIME == Lifetime::Explicit {
                entry.hold();
            }
            entry
        })
    }

    /// Fails the queued messages, and tells the client.
    fn fail_outbox(&mut self, id: PeerId, cause: Cause) {
        self.catch_up();
        let Some(entry) = self.entries.get_mut(id) else { return };
        let Some(outbox) = entry.outbox_mut().map(mem::take) else { return };
        self.scheduler.recount(entry);
        let (failure, completion) = outbox.fail(entry.addr(), cause);
        if !outbox.is_empty() {
            entry.on_loss(failure);
            self.client.on_failure(entry, completion);
            self.pool().deferrer().discard(outbox);
        }
    }

    fn remove_if_done(&mut self, id: PeerId) {
        if self.entries.get(id).is_some_and(|it| it.ending().is_some() && !it.is_referenced()) {
            self.entries.remove(id).repay(&mut self.resources.credit);
        }
    }
}
