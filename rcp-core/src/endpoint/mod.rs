//! One port's end of all its sessions.
//!
//! `event_loop` takes frames in and out. `opening` and `closing` begin and end sessions, `admitting`
//! shares out memory, and `messages` and `connections` are the two faces that applications see.

mod admitting;
mod closing;
mod connections;
mod event_loop;
mod messages;
mod opening;
mod peer;
mod ties;
mod trimming;

use std::collections::VecDeque;

use foldhash::HashMap;
use slab::Slab;

pub use self::messages::SendPermit;
use self::peer::Peer;
use self::trimming::Trimming;
use crate::handshake::HalfOpen;
use crate::receive::{Admissions, CreditBudget, Inbox};
use crate::schedule::{RunQueue, Timers};
use crate::send::Fate;
use crate::wire::{Service, SessionId};
use crate::{Addr, Counters, FlowStats, LinkProfile};
use crate::{MachineConfig, Pool, Port, Settings, Time};

/// The most frames that wait to go out on behalf of no session.
const MAX_STATELESS_FRAMES: usize = 2048;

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
    ready: Vec<RunQueue<PeerId>>,
    held: RunQueue<PeerId>,
    stateless_frames: VecDeque<(Addr, Vec<u8>)>,
    plaintext: Vec<u8>,
    queued_bytes: usize,
    trimming: Trimming,

    inbox: Inbox<(PeerId, Addr)>,
    unflushed: RunQueue<PeerId>,
    last_addressed: PeerId,
    /// The failures that the application has yet to see.
    failures: HashMap<Addr, Fate>,

    backlog: VecDeque<PeerId>,
    news: RunQueue<PeerId>,
}

impl Endpoint {
    /// An endpoint with no peers yet.
    pub fn new(role: Role, config: MachineConfig<'_>) -> Self {
        let service = if role == Role::Messages { Service::Messages } else { Service::Stream };
        Self::for_service(service, role != Role::Connector, config)
    }

    pub(crate) fn for_service(
        service: Service,
        takes_calls: bool,
        MachineConfig { port, settings, links, seed, .. }: MachineConfig<'_>,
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
            ready: links.iter().map(|_| RunQueue::default()).collect(),
            held: RunQueue::default(),
            stateless_frames: VecDeque::new(),
            plaintext: Vec::new(),
            queued_bytes: 0,
            trimming: Trimming::IDLE,
            inbox: Inbox::default(),
            unflushed: RunQueue::default(),
            last_addressed: PeerId(0),
            failures: HashMap::default(),
            backlog: VecDeque::new(),
            news: RunQueue::default(),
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

    /// The peer may have frames to send, or a new deadline.
    #[inline(always)]
    fn wake(&mut self, id: PeerId) {
        self.ready[self.peers[id.0].addr.host.link.index()].push(id);
    }

    /// Queues a frame that belongs to no session. It is as likely as any to get lost.
    pub(crate) fn send_stateless(&mut self, to: Addr, frame: Vec<u8>) {
        if self.stateless_frames.len() < MAX_STATELESS_FRAMES {
            self.stateless_frames.push_back((to, frame));
        }
    }
}
