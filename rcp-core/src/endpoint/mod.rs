//! One port's end of all its sessions.
//!
//! This file has the event loop. `opening` and `closing` begin and end sessions, `admitting`
//! shares out memory, and `messages` and `connections` are the two faces that applications see.

mod admitting;
mod closing;
mod connections;
mod messages;
mod opening;
mod peer;
mod ties;

use std::collections::VecDeque;
use std::mem;

use foldhash::HashMap;
use slab::Slab;

pub use self::messages::Clearance;
use self::peer::Peer;
use crate::handshake::HalfOpen;
use crate::receive::{Admissions, CreditBudget, Inbox};
use crate::schedule::{Timers, Turns};
use crate::send::Fate;
use crate::session::Upkeep;
use crate::wire::{Kind, Record, Refusal, Service, SessionId};
use crate::{Addr, Batch, Cause, Counters, DropReason, FlowStats, Frame, Haste, Host, LinkProfile};
use crate::{Foundation, Machine, Nanos, Pool, Port, Settings, Time};

/// Spare buffers are freed when no message has moved for this long.
const TRIM_AFTER: Nanos = Nanos::from_secs(1);
/// The most frames that wait to go out on behalf of no session.
const MAX_LOOSE_FRAMES: usize = 2048;

/// Names a peer within its endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PeerId(pub(crate) usize);

impl From<PeerId> for usize {
    fn from(id: PeerId) -> Self {
        id.0
    }
}

/// What an endpoint is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Messages to and from anyone, over sessions that the application never sees.
    Messages,
    /// Accepts streams.
    Listener,
    /// Opens streams.
    Connector,
}

/// What the peers of an endpoint share.
#[derive(Debug)]
struct Commons {
    settings: Settings,
    pool: Pool,
    credit: CreditBudget,
    admissions: Admissions,
    counters: Counters,
}

/// The unicast protocol behind one port.
#[derive(Debug)]
pub struct Endpoint {
    port: Port,
    service: Service,
    takes_calls: bool,
    is_closed: bool,
    links: Vec<LinkProfile>,
    commons: Commons,
    rng: fastrand::Rng,
    /// The time of the last event, for the calls that should not cost a look at the clock.
    now: Time,

    peers: Slab<Box<Peer>>,
    by_addr: HashMap<Addr, PeerId>,
    by_session: HashMap<SessionId, PeerId>,
    half_open: HalfOpen,
    timers: Timers<PeerId>,
    /// For each link, the peers that may have frames for it.
    ready: Vec<Turns<PeerId>>,
    held: Turns<PeerId>,
    loose_frames: VecDeque<(Addr, Vec<u8>)>,
    plaintext: Vec<u8>,
    queued_bytes: usize,
    /// When to free spare buffers, unless the count of messages is no longer this.
    trim: (Time, u64),

    inbox: Inbox<(PeerId, Addr)>,
    unflushed: Turns<PeerId>,
    last_addressed: PeerId,
    /// The failures that the application has yet to see.
    failures: HashMap<Addr, Fate>,

    backlog: VecDeque<PeerId>,
    news: Turns<PeerId>,
}

impl Endpoint {
    /// An endpoint with no peers yet.
    pub fn new(role: Role, foundation: Foundation<'_>) -> Self {
        let service = if role == Role::Messages { Service::Messages } else { Service::Stream };
        Self::for_service(service, role != Role::Connector, foundation)
    }

    pub(crate) fn for_service(
        service: Service,
        takes_calls: bool,
        Foundation { port, settings, links, seed, .. }: Foundation<'_>,
    ) -> Self {
        let admissions = Admissions::new(settings.max_message);
        let (pool, credit, counters) = Default::default();
        Self {
            port,
            service,
            takes_calls,
            is_closed: false,
            links: links.to_vec(),
            commons: Commons { settings, pool, credit, admissions, counters },
            rng: fastrand::Rng::with_seed(seed),
            now: Time(0),
            peers: Slab::new(),
            by_addr: HashMap::default(),
            by_session: HashMap::default(),
            half_open: HalfOpen::default(),
            timers: Timers::default(),
            ready: links.iter().map(|_| Turns::default()).collect(),
            held: Turns::default(),
            loose_frames: VecDeque::new(),
            plaintext: Vec::new(),
            queued_bytes: 0,
            trim: (Time::NEVER, 0),
            inbox: Inbox::default(),
            unflushed: Turns::default(),
            last_addressed: PeerId(0),
            failures: HashMap::default(),
            backlog: VecDeque::new(),
            news: Turns::default(),
        }
    }

    /// Whether it is for messages, not for streams.
    pub fn carries_messages(&self) -> bool {
        self.service == Service::Messages
    }

    /// The endpoint's running totals.
    pub fn counters(&self) -> Counters {
        self.commons.counters
    }

    /// The pool from which to copy a long message before sending it.
    pub fn pool(&self) -> &Pool {
        &self.commons.pool
    }

    /// The flow to each peer that has a session.
    pub fn flows(&self) -> impl Iterator<Item = FlowStats> {
        self.peers.iter().filter_map(|(index, _)| self.flow(PeerId(index)))
    }

    /// The flow to one peer, if it has a session.
    pub fn flow(&self, id: PeerId) -> Option<FlowStats> {
        let peer = self.peers.get(id.0)?;
        let waits_for_link = self.ready[peer.addr.host.link.index()].contains(id);
        Some(peer.session.as_ref()?.stats(&peer.outbox, waits_for_link))
    }

    /// Like [`Machine::handle_frame`], for a layer above that exchanges notes.
    #[inline]
    pub(crate) fn handle_frame_with(
        &mut self,
        now: Time,
        host: Host,
        frame: &Frame<'_>,
        on_note: impl FnOnce(PeerId, &[u8]),
    ) {
        self.now = now;
        self.commons.counters.frames_received += 1;
        let from = Addr { host, port: frame.source() };
        let handled = match frame.kind {
            _ if frame.is_shared() || frame.destination() != self.port => {
                Err(DropReason::Misdirected)
            }
            Kind::Session => self.on_session_frame(from, frame, on_note),
            Kind::Hello => self.on_hello(from, frame),
            Kind::Welcome => self.on_welcome(frame),
            Kind::Refusal => self.on_refusal(from, frame),
            Kind::Query | Kind::Answer | Kind::Group | Kind::Echo | Kind::EchoReply => {
                Err(DropReason::Misdirected)
            }
        };
        if let Err(reason) = handled {
            self.commons.counters.drops.count(reason);
        }
    }

    #[inline]
    fn on_session_frame(
        &mut self,
        from: Addr,
        frame: &Frame<'_>,
        on_note: impl FnOnce(PeerId, &[u8]),
    ) -> Result<(), DropReason> {
        frame.check_version()?;
        let id = match self.by_session.get(&frame.session()) {
            Some(id) => *id,
            None => self.take_up_offer(from, frame)?,
        };
        let peer = &mut self.peers[id.0];
        let session = peer.session.as_mut().filter(|session| session.ids().0 == frame.session());
        let session = session.ok_or(DropReason::UnknownSession)?;
        let opened = session.open(frame, &mut self.plaintext)?;
        if !session.is_confirmed() {
            self.half_open.withdraw(peer.addr);
        }
        let inbox = (self.service == Service::Messages).then_some(&mut self.inbox);
        let handled = peer.on_frame(self.now, id, &opened, inbox, &mut self.commons);
        match (handled, opened.record) {
            (Err(DropReason::Violation), _) => self.abort(id, Cause::Violation),
            (_, Some(Record::Close(_))) => {
                self.refuse(from, frame, Refusal::UnknownSession);
                self.end(id, Cause::Closed);
            }
            (_, record) => {
                if let (Ok(()), Some(Record::Note(note))) = (handled, record) {
                    on_note(id, note);
                }
                // The peer has the session, so a claim that it did not was false.
                if handled.is_ok()
                    && let Some(dial) = peer.dial.take()
                {
                    self.by_session.remove(&dial.id());
                }
                if peer.is_leaving || peer.connection.has_stopped_reading {
                    self.discard_unread(id);
                }
                self.wake(id);
                self.publish(id);
            }
        }
        handled
    }

    /// The peer may have frames to send, or a new deadline.
    #[inline(always)]
    fn wake(&mut self, id: PeerId) {
        self.ready[self.peers[id.0].addr.host.link.index()].push(id);
    }

    /// Queues a frame that belongs to no session. It is as likely as any to get lost.
    pub(crate) fn send_loose(&mut self, to: Addr, frame: Vec<u8>) {
        if self.loose_frames.len() < MAX_LOOSE_FRAMES {
            self.loose_frames.push_back((to, frame));
        }
    }

    /// Returns whether the peer has more to send than the batch had room for.
    #[inline]
    fn transmit(&mut self, id: PeerId, batch: &mut Batch) -> bool {
        let Some(peer) = self.peers.get_mut(id.0).map(Box::as_mut) else { return false };
        let Commons { credit, counters, .. } = &mut self.commons;
        let (now, frames_before) = (self.now, batch.len());
        let mut deadline = Time::NEVER;
        if let Some(dial) = &mut peer.dial {
            dial.transmit(now, batch);
            deadline = dial.deadline();
        }
        if let Some(session) = &mut peer.session {
            if peer.is_leaving && peer.outbox.is_empty() && !session.is_closing() {
                session.close(now, peer.reassembly.watermarks());
            }
            session.transmit(
                now,
                &mut peer.outbox,
                || peer.grant.advertise(credit),
                batch,
                counters,
            );
            deadline = deadline.min(
                session.deadline(self.service != Service::Messages || !peer.outbox.is_empty()),
            );
        }
        counters.frames_sent += (batch.len() - frames_before) as u64;
        let unacked = peer.outbox.unacked_bytes();
        self.queued_bytes =
            self.queued_bytes + unacked - mem::replace(&mut peer.counted_bytes, unacked);
        // A peer that waits for the link is looked at when its turn comes, and needs no timer.
        self.timers.set(id, if batch.is_full() { Time::NEVER } else { deadline });
        batch.is_full()
    }

    fn on_peer_timeout(&mut self, id: PeerId) {
        let Some(peer) = self.peers.get_mut(id.0).map(Box::as_mut) else { return };
        let needs_peer = self.service != Service::Messages || !peer.outbox.is_empty();
        let upkeep =
            match (peer.dial.as_mut().map(|dial| dial.on_timeout(self.now)), &mut peer.session) {
                (Some(Err(cause)), _) => Upkeep::End(cause),
                (_, Some(session)) => session.on_timeout(self.now, needs_peer, &mut peer.outbox),
                (_, None) => Upkeep::Nothing,
            };
        match upkeep {
            Upkeep::End(cause) => return self.end(id, cause),
            Upkeep::Tidy => {
                peer.shrink();
                self.trim_later();
            }
            Upkeep::Nothing => {}
        }
        self.wake(id);
    }

    /// Buffers may have gone back to the pool.
    fn trim_later(&mut self) {
        if self.trim.0 == Time::NEVER {
            self.trim = (self.now + TRIM_AFTER, self.messages_moved());
        }
    }

    fn messages_moved(&self) -> u64 {
        self.commons.counters.messages_sent + self.commons.counters.messages_received
    }
}

impl Machine for Endpoint {
    #[inline]
    fn handle_frame(&mut self, now: Time, host: Host, frame: &Frame<'_>) {
        self.handle_frame_with(now, host, frame, |_, _| {});
    }

    fn handle_timeout(&mut self, now: Time) {
        self.now = now;
        while let Some(id) = self.timers.pop_expired(now) {
            self.on_peer_timeout(id);
        }
        if self.commons.admissions.deadline() <= now {
            self.revoke_stalled();
        }
        if self.trim.0 <= now {
            self.trim.0 = Time::NEVER;
            if self.trim.1 == self.messages_moved() {
                self.commons.pool.trim();
                self.inbox.shrink();
            }
        }
    }

    fn handle_links(&mut self, links: &[LinkProfile]) {
        self.links = links.to_vec();
    }

    #[inline]
    fn release_held(&mut self) {
        self.hasten_held(Haste::Now);
    }

    fn poll_transmit(&mut self, now: Time, batches: &mut [Batch]) -> bool {
        self.now = now;
        if self.commons.admissions.has_changed() {
            self.admit_waiting();
        }
        while let Some((to, frame)) = self.loose_frames.front()
            && batches[to.host.link.index()].push(self.port, *to, frame)
        {
            self.commons.counters.frames_sent += 1;
            self.loose_frames.pop_front();
        }
        let mut more = !self.loose_frames.is_empty();
        for (link, batch) in batches.iter_mut().enumerate() {
            while !batch.is_full()
                && let Some(id) = self.ready[link].pop()
            {
                // The id may have passed to a peer on another link, which is queued there.
                let is_here =
                    self.peers.get(id.0).is_some_and(|peer| peer.addr.host.link.index() == link);
                if is_here && self.transmit(id, batch) {
                    self.ready[link].push(id);
                }
            }
            more |= !self.ready[link].is_empty();
        }
        if self.trim.1 != self.messages_moved() {
            self.trim_later();
        }
        more
    }

    #[inline]
    fn is_quiet(&self, now: Time) -> bool {
        let is_quiet = |id: PeerId| self.peers.get(id.0).is_none_or(|peer| peer.is_quiet(now));
        self.loose_frames.is_empty()
            && !self.commons.admissions.has_changed()
            && self.ready.iter().all(|ready| ready.iter().all(is_quiet))
    }

    #[inline]
    fn deadline(&self) -> Time {
        self.timers.earliest().min(self.commons.admissions.deadline()).min(self.trim.0)
    }

    fn is_finished(&self) -> bool {
        self.is_closed && self.peers.is_empty() && self.loose_frames.is_empty()
    }
}
