//! One place in the session table, and the life cycle of the session there.

use std::mem;

use crate::addr::LinkSet;
use crate::handshake::Initiator;
use crate::receive::{CreditBudget, ReceiveCredit};
use crate::send::Outbox;
use crate::session::{Keepalive, Resources, Session, TimeoutOutcome};
use crate::wire::SessionId;
use crate::{Addr, Batch, Cause, Failure, LinkId, Port, SendMode, Time};

/// Names one incarnation of a peer within its endpoint. It never comes to name another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PeerId {
    place: usize,
    generation: u64,
}

impl PeerId {
    pub(super) fn new(place: usize, generation: u64) -> Self {
        Self { place, generation }
    }

    /// Its place in the table, which a later peer may get too.
    #[inline]
    pub(super) fn place(self) -> usize {
        self.place
    }
}

/// ```text
/// Connecting ──> Open <──> Verifying
///      └──────────┴───────────┴──> Ended
/// ```
///
/// A session that the peer has opened starts at `Open`.
#[derive(Debug)]
// The explicit tag puts the session at one offset in both of its states, for the short path.
#[repr(u8)]
enum State {
    Open(Session),
    /// A refusal has claimed that the peer no longer knows the session. A handshake is to prove
    /// that, and any frame of the session disproves it.
    Verifying(Session, Box<Initiator>),
    /// Messages queue until the handshake is done.
    Connecting(Outbox, Box<Initiator>),
    /// The credit stays borrowed while chunks are unread, so that reconnecting cannot evade it.
    Ended(Cause, ReceiveCredit),
}

#[derive(Debug)]
pub(crate) struct Entry<T> {
    id: PeerId,
    addr: Addr,
    state: State,
    /// Nothing more is queued or read, and the session closes once its outbox is empty.
    is_draining: bool,
    /// Whether the client has the id, and has yet to release it.
    is_held: bool,
    /// Whether the client wants to learn of the peer's death all the same.
    is_watched: bool,
    unread_chunks: usize,
    /// Set if data was left unacknowledged.
    loss: Option<Box<Failure>>,
    /// How much of the outbox the port's total includes.
    counted_bytes: usize,
    data: T,
}

impl<T> Entry<T> {
    pub(super) fn connecting(id: PeerId, addr: Addr, initiator: Initiator, data: T) -> Self {
        Self::new(id, addr, State::Connecting(Outbox::default(), Box::new(initiator)), data)
    }

    pub(super) fn open(id: PeerId, addr: Addr, session: Session, data: T) -> Self {
        Self::new(id, addr, State::Open(session), data)
    }

    fn new(id: PeerId, addr: Addr, state: State, data: T) -> Self {
        Self {
            id,
            addr,
            state,
            is_draining: false,
            is_held: false,
            is_watched: false,
            unread_chunks: 0,
            loss: None,
            counted_bytes: 0,
            data,
        }
    }

    #[inline]
    pub fn id(&self) -> PeerId {
        self.id
    }

    #[inline]
    pub fn addr(&self) -> Addr {
        self.addr
    }

    /// Whether it has this address, and has not ended.
    #[inline(always)]
    pub fn is_at(&self, addr: &Addr) -> bool {
        self.addr == *addr && self.ending().is_none()
    }

    /// The links that it may have frames for.
    #[inline(always)]
    pub(super) fn links(&self) -> LinkSet {
        match &self.state {
            State::Open(session) => session.links(),
            State::Verifying(session, initiator) => session.links().with(initiator.links()),
            State::Connecting(_, initiator) => initiator.links(),
            State::Ended(..) => LinkSet::default(),
        }
    }

    #[inline]
    pub fn data(&self) -> &T {
        &self.data
    }

    #[inline]
    pub fn data_mut(&mut self) -> &mut T {
        &mut self.data
    }

    #[inline]
    pub fn session(&self) -> Option<&Session> {
        match &self.state {
            State::Open(session) | State::Verifying(session, _) => Some(session),
            State::Connecting(..) | State::Ended(..) => None,
        }
    }

    #[inline]
    pub(super) fn session_mut(&mut self) -> Option<&mut Session> {
        self.parts_mut().map(|(session, ..)| session)
    }

    /// The session, the count of its unread chunks, and the client's data.
    #[inline]
    pub(super) fn parts_mut(&mut self) -> Option<(&mut Session, &mut usize, &mut T)> {
        match &mut self.state {
            State::Open(session) | State::Verifying(session, _) => {
                Some((session, &mut self.unread_chunks, &mut self.data))
            }
            State::Connecting(..) | State::Ended(..) => None,
        }
    }

    #[inline]
    pub fn outbox(&self) -> Option<&Outbox> {
        match &self.state {
            State::Open(session) | State::Verifying(session, _) => Some(session.outbox()),
            State::Connecting(outbox, _) => Some(outbox),
            State::Ended(..) => None,
        }
    }

    #[inline]
    pub(super) fn outbox_mut(&mut self) -> Option<&mut Outbox> {
        match &mut self.state {
            State::Open(session) | State::Verifying(session, _) => Some(session.outbox_mut()),
            State::Connecting(outbox, _) => Some(outbox),
            State::Ended(..) => None,
        }
    }

    #[inline]
    pub fn initiator(&self) -> Option<&Initiator> {
        match &self.state {
            State::Connecting(_, initiator) | State::Verifying(_, initiator) => Some(initiator),
            State::Open(_) | State::Ended(..) => None,
        }
    }

    #[inline]
    pub(super) fn initiator_mut(&mut self) -> Option<&mut Initiator> {
        match &mut self.state {
            State::Connecting(_, initiator) | State::Verifying(_, initiator) => Some(initiator),
            State::Open(_) | State::Ended(..) => None,
        }
    }

    /// The ids under which frames reach it.
    pub(super) fn local_ids(&self) -> impl Iterator<Item = SessionId> + use<T> {
        [self.session().map(Session::local_id), self.initiator().map(Initiator::id)]
            .into_iter()
            .flatten()
    }

    /// Whether the peer has shown that it has the session too.
    pub fn is_confirmed(&self) -> bool {
        self.session().is_some_and(Session::is_confirmed)
    }

    /// Why the session has ended, if it has.
    #[inline]
    pub fn ending(&self) -> Option<Cause> {
        if let State::Ended(cause, _) = self.state { Some(cause) } else { None }
    }

    #[inline]
    pub fn loss(&self) -> Option<Failure> {
        self.loss.as_deref().copied()
    }

    #[inline]
    pub fn is_draining(&self) -> bool {
        self.is_draining
    }

    #[inline]
    pub fn is_held(&self) -> bool {
        self.is_held
    }

    pub fn is_watched(&self) -> bool {
        self.is_watched
    }

    pub fn set_watched(&mut self, is_watched: bool) {
        self.is_watched = is_watched;
    }

    pub fn unread_chunks(&self) -> usize {
        self.unread_chunks
    }

    #[inline]
    pub fn unacked_bytes(&self) -> usize {
        self.outbox().map_or(0, Outbox::unacked_bytes)
    }

    /// Whether it must stay in the table even after its session has ended.
    #[inline]
    pub fn is_referenced(&self) -> bool {
        self.unread_chunks > 0 || self.is_held
    }

    pub(super) fn hold(&mut self) {
        self.is_held = true;
    }

    pub(super) fn release(&mut self) {
        self.is_held = false;
    }

    #[inline]
    pub(super) fn on_chunk_consumed(&mut self) {
        self.unread_chunks -= 1;
    }

    pub(super) fn on_loss(&mut self, failure: Failure) {
        self.loss.get_or_insert_with(|| failure.into());
    }

    pub(super) fn drain(&mut self) {
        self.is_draining = true;
        self.uncork(SendMode::AckNow);
    }

    pub(super) fn uncork(&mut self, mode: SendMode) {
        if let Some(outbox) = self.outbox_mut() {
            outbox.uncork(mode);
        }
    }

    /// Counts its unacknowledged bytes in the port's total, and returns how many it had counted before.
    #[inline]
    pub(super) fn recount(&mut self) -> usize {
        let unacked = self.unacked_bytes();
        mem::replace(&mut self.counted_bytes, unacked)
    }

    /// Takes a new session in place of a handshake or an unconfirmed session, and keeps the outbox.
    pub(super) fn establish(&mut self, mut session: Session) {
        *session.outbox_mut() = self.outbox_mut().map(mem::take).unwrap_or_default();
        self.state = State::Open(session);
    }

    pub(super) fn follow(&mut self, port: Port) {
        if self.session_mut().is_some_and(|session| session.follow(port)) {
            self.addr.port = port;
        }
    }

    pub(super) fn verify(&mut self, initiator: Initiator) {
        self.replace_state(|state| match state {
            State::Open(session) => State::Verifying(session, Box::new(initiator)),
            other => other,
        });
    }

    pub(super) fn stop_verifying(&mut self) {
        self.replace_state(|state| match state {
            State::Verifying(session, _) => State::Open(session),
            other => other,
        });
    }

    fn replace_state(&mut self, next: impl FnOnce(State) -> State) {
        let placeholder = State::Ended(Cause::Abandoned, ReceiveCredit::default());
        self.state = next(mem::replace(&mut self.state, placeholder));
    }

    /// Ends it. The cause of an earlier loss of data takes precedence.
    pub(super) fn end(&mut self, cause: Cause, resources: &mut Resources) {
        let credit = self.session_mut().map(|session| {
            resources.rendezvous.release(session.reassembly_mut().undelivered_bytes());
            mem::take(session.reassembly_mut().credit_mut())
        });
        let cause = self.loss().map_or(cause, |loss| loss.cause);
        let former = mem::replace(&mut self.state, State::Ended(cause, credit.unwrap_or_default()));
        resources.pool.deferrer().discard(former);
    }

    /// Gives back the credit of an entry that has ended.
    pub(super) fn repay(&mut self, budget: &mut CreditBudget) {
        if let State::Ended(_, credit) = &mut self.state {
            credit.repay(budget);
        }
    }

    /// The session, if it is open and nothing else is going on.
    #[inline]
    pub(super) fn plain_session_mut(&mut self) -> Option<&mut Session> {
        match &mut self.state {
            State::Open(session) if !self.is_draining => Some(session),
            _ => None,
        }
    }

    /// Whether there is nothing to send to the peer.
    #[inline]
    pub(super) fn is_quiet(&self, now: Time) -> bool {
        !self.is_draining && matches!(&self.state, State::Open(session) if session.is_quiet(now))
    }

    #[inline]
    pub(super) fn transmit(
        &mut self,
        now: Time,
        link: LinkId,
        resources: &mut Resources,
        batch: &mut Batch,
    ) {
        let (frames_before, is_draining) = (batch.len(), self.is_draining);
        if let Some(initiator) = self.initiator_mut() {
            initiator.transmit(now, link, batch);
        }
        if let Some(session) = self.session_mut() {
            if is_draining && session.outbox().is_empty() {
                session.close(now);
            }
            session.transmit(now, link, resources, batch);
        }
        resources.counters.frames_sent += (batch.len() - frames_before) as u64;
    }

    /// It waits for its turn at the `blocked` links.
    #[inline]
    pub(super) fn deadline(&self, blocked: LinkSet) -> Time {
        let session =
            self.session().map_or(Time::NEVER, |it| it.deadline(self.keepalive(), blocked));
        session.min(self.initiator().map_or(Time::NEVER, Initiator::deadline))
    }

    pub(super) fn on_timeout(&mut self, now: Time, resources: &mut Resources) -> TimeoutOutcome {
        let Resources { links, next_broadcast, .. } = resources;
        if let Some(Err(cause)) =
            self.initiator_mut().map(|it| it.on_timeout(now, links, next_broadcast))
        {
            return TimeoutOutcome::Ended(cause);
        }
        let (keepalive, session) = (self.keepalive(), self.session_mut());
        session
            .map_or(TimeoutOutcome::Continues, |session| session.on_timeout(now, keepalive, links))
    }

    /// A quiet peer's death must be noticed if the client cares, or waits for delivery.
    #[inline]
    fn keepalive(&self) -> Keepalive {
        let is_wanted = self.is_held || self.is_watched || self.unacked_bytes() > 0;
        if is_wanted { Keepalive::On } else { Keepalive::Off }
    }
}
