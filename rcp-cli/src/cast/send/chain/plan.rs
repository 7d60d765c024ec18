//! Who feeds whom. This is a pure state machine, which learns from the nodes' positions.
//!
//! The nodes form a chain, so that each link carries one copy each way; a short pass goes down a
//! tree. A node that is suspected of holding the others up is moved to the end.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use indexmap::IndexMap;

use crate::cast::protocol::{Position, RackId, RackRole, Ticket};
use crate::cast::relay::HOP_BYTES;

/// The sender runs this far ahead of the slowest node, and further by what the hops hold.
const BASE_WINDOW_BYTES: u64 = 24 << 20;
/// A chain with more in its hops is too long for the nodes' memory.
const MAX_IN_HOPS_BYTES: u64 = 40 << 20;
const REVIEW_INTERVAL: Duration = Duration::from_millis(500);
/// A node reports several times in this long.
const SILENCE: Duration = Duration::from_millis(600);
/// With this much waiting for its first node, the sender is not what limits the pass.
const SENDER_BACKLOG_BYTES: u64 = 1 << 20;
/// Two rates differ if one is this many times the other.
const RATE_FACTOR: f64 = 1.4;
/// The rack of the nodes that the sender's own multicast reaches.
pub const SENDERS_RACK: RackId = RackId(u128::MAX);

/// In the order of the chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Sound,
    /// It is slow, or suspected of that.
    Demoted,
    /// It feeds nobody until it reports again.
    Silent,
    /// The sender feeds it, and it feeds nobody.
    Direct,
}

#[derive(Debug)]
struct Node {
    standing: Standing,
    rack: Option<RackId>,
    /// `None` is the sender.
    parent: Option<Ticket>,
    /// Whether it was last told to take the sender's stream.
    is_fed_by_sender: bool,
    /// It has nothing of the pass before this offset.
    start: u64,
    position: Position,
    reported_at: Instant,
    /// What it had consumed at the last review, and when it had said so.
    reviewed: (u64, Instant),
    /// In bytes a second.
    rate: f64,
}

/// The search for the node that makes one hop slow, by demoting one suspect after another.
#[derive(Debug)]
struct Search {
    slow_rate: f64,
    /// Each with the place that it had.
    suspects: Vec<(Ticket, usize)>,
    /// The node that should now be faster.
    witness: Option<Ticket>,
}

/// What a node is to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// `None` is the sender.
    pub parent: Option<Ticket>,
    pub start: u64,
    pub rack: Option<(RackId, RackRole)>,
}

#[derive(Debug)]
pub struct Plan {
    nodes: IndexMap<Ticket, Node>,
    /// The first sound node of each rack, and how many it has.
    racks: HashMap<RackId, (Ticket, usize)>,
    fan_out: usize,
    window: u64,
    /// Whether a node can fetch afterwards what it has missed. If not, the pass waits for all.
    may_skip: bool,
    /// Where the latest batch begins and ends.
    latest: (u64, u64),
    /// The least that any node had consumed at the last look.
    slowest: u64,
    /// What the nodes have had straight from the sender, as far as they have reported.
    from_sender: u64,
    next_review: Instant,
    search: Option<Search>,
    /// A rate that no change has improved on.
    usual_rate: Option<f64>,
}

impl Plan {
    /// For so many nodes and bytes. A pipe has no length, and cannot be read again.
    pub fn new(now: Instant, nodes: usize, length: Option<u64>) -> Self {
        let in_hops = |fan_out| depth(nodes, fan_out) * HOP_BYTES as u64;
        let time = |fan_out| {
            fan_out as f64 * (length.unwrap_or(u64::MAX) as f64 + in_hops(fan_out) as f64)
        };
        let is_tree = time(2) < time(1) || in_hops(1) > MAX_IN_HOPS_BYTES;
        let fan_out = if is_tree { 2 } else { 1 };
        Self {
            nodes: IndexMap::new(),
            racks: HashMap::new(),
            fan_out,
            window: BASE_WINDOW_BYTES + 2 * in_hops(fan_out),
            may_skip: length.is_some(),
            latest: (0, 0),
            slowest: 0,
            from_sender: 0,
            next_review: now + REVIEW_INTERVAL,
            search: None,
            usual_rate: None,
        }
    }

    /// How much each node must keep, so that any other can go on from it.
    pub fn history(&self) -> u64 {
        2 * self.window
    }

    /// No node will ask another for anything before this offset.
    pub fn slowest(&self) -> u64 {
        self.slowest
    }

    pub fn bytes_from_sender(&self) -> u64 {
        self.from_sender
    }

    /// Adds a node, which gets the pass from the latest batch on.
    pub fn add(&mut self, now: Instant, ticket: Ticket, standing: Standing, rack: Option<RackId>) {
        let start = self.latest.0;
        let position = Position { received: start, consumed: start, ..Position::default() };
        let (reported_at, reviewed) = (now, (start, now));
        let node = Node {
            standing,
            rack,
            parent: None,
            is_fed_by_sender: false,
            start,
            position,
            reported_at,
            reviewed,
            rate: 0.0,
        };
        self.nodes.insert(ticket, node);
        self.arrange();
    }

    /// Puts a node in a rack, unless it has one.
    pub fn assign_rack(&mut self, ticket: Ticket, rack: RackId) {
        self.nodes.entry(ticket).and_modify(|node| node.rack = node.rack.or(Some(rack)));
        self.arrange();
    }

    pub fn remove(&mut self, ticket: Ticket) {
        self.nodes.shift_remove(&ticket);
        self.arrange();
    }

    /// Whether the pass must wait for a node before it goes on.
    pub fn is_window_full(&self) -> bool {
        let awaited =
            self.nodes.values().filter(|it| it.standing == Standing::Sound || !self.may_skip);
        awaited
            .map(|it| it.position.consumed)
            .min()
            .is_some_and(|it| self.backlog(it) >= self.window)
    }

    pub fn on_batch(&mut self, len: u64) {
        self.latest = (self.latest.1, self.latest.1 + len);
    }

    /// Whether another node has yet to get something that this one has for it.
    pub fn is_needed(&self, ticket: Ticket) -> bool {
        let Some(node) = self.nodes.get(&ticket) else { return false };
        let is_head = |rack| self.racks.get(&rack).is_some_and(|(head, _)| *head == ticket);
        let is_fed = |it: &&Node| it.parent == Some(ticket) || it.rack.is_some_and(is_head);
        self.backlog(node.position.received) == 0
            && self.nodes.values().filter(is_fed).any(|it| self.backlog(it.position.received) > 0)
    }

    /// Whether the sender should multicast to its own rack.
    pub fn feeds_rack(&self) -> bool {
        self.racks.get(&SENDERS_RACK).is_some_and(|&(_, nodes)| nodes > 1)
    }

    /// Takes a node's report, and answers it unless the node has been removed.
    pub fn on_report(&mut self, now: Instant, ticket: Ticket, position: Position) -> Option<Place> {
        let node = self.nodes.get_mut(&ticket)?;
        // No node can have more than there is.
        let received = position.received.min(self.latest.1);
        let position = Position { received, consumed: position.consumed.min(received), ..position };
        if node.is_fed_by_sender {
            self.from_sender += received.saturating_sub(node.position.received);
        }
        (node.position, node.reported_at) = (position, now);
        match node.standing {
            Standing::Direct => {}
            _ if position.needs_sender => self.move_to_end(ticket, Standing::Direct),
            Standing::Silent => self.move_to_end(ticket, Standing::Sound),
            Standing::Sound | Standing::Demoted => {}
        }
        let parent = self.nodes[&ticket].parent;
        let oldest = self.latest.1.saturating_sub(self.history());
        let oldest = parent.map_or(oldest, |parent| oldest.max(self.nodes[&parent].start));
        let node = &mut self.nodes[&ticket];
        if position.received.max(node.start) < oldest {
            node.start = self.latest.0;
        }
        node.position.received = position.received.max(node.start);
        node.position.consumed = position.consumed.max(node.start);
        node.is_fed_by_sender = parent.is_none() && !position.hears_rack;
        let start = node.start;
        Some(Place { parent, start, rack: self.rack_role(ticket) })
    }

    /// Takes out the nodes that have fallen silent, and now and then looks for a slow one.
    pub fn review(&mut self, now: Instant) {
        // A latecomer begins with the latest batch.
        self.slowest =
            self.nodes.values().map(|it| it.position.consumed).fold(self.latest.0, u64::min);
        let is_silent =
            |it: &Node| it.standing < Standing::Silent && now - it.reported_at > SILENCE;
        let silent =
            self.nodes.iter().filter(|(_, node)| is_silent(node)).map(|(ticket, _)| *ticket);
        for ticket in Vec::from_iter(silent) {
            self.move_to_end(ticket, Standing::Silent);
        }
        if now < self.next_review {
            return;
        }
        self.next_review = now + REVIEW_INTERVAL;
        for node in self.nodes.values_mut() {
            let (before, then) =
                std::mem::replace(&mut node.reviewed, (node.position.consumed, node.reported_at));
            let seconds = (node.reported_at - then).max(REVIEW_INTERVAL / 2).as_secs_f64();
            node.rate = node.position.consumed.saturating_sub(before) as f64 / seconds;
        }
        self.search_on();
    }

    /// Judges the last demotion, and makes the next.
    fn search_on(&mut self) {
        let bottleneck = self.bottleneck();
        let rate = bottleneck.map_or(f64::INFINITY, |place| self.nodes[place].rate);
        let has_gained = |search: &mut Search| {
            let witness = search.witness.and_then(|ticket| self.nodes.get(&ticket));
            witness.map_or(rate, |it| it.rate.max(rate)) > search.slow_rate * RATE_FACTOR
        };
        if let Some(Search { mut suspects, .. }) = self.search.take_if(has_gained) {
            suspects.pop();
            return self.acquit(suspects);
        }
        let Some(place) = bottleneck else { return };
        if self.search.is_none() && self.usual_rate.is_some_and(|usual| rate * RATE_FACTOR >= usual)
        {
            self.usual_rate = self.usual_rate.map(|usual| usual.max(rate));
            return;
        }
        let mut search = self.search.take().unwrap_or(Search {
            slow_rate: rate,
            suspects: Vec::new(),
            witness: None,
        });
        let (&child, &Node { parent, .. }) =
            self.nodes.get_index(place).expect("it has been found");
        let is_sound = |place| {
            self.nodes.get_index(place).is_some_and(|(_, it)| it.standing == Standing::Sound)
        };
        // Either end of the hop may be slow, and so may the node that takes the child's place. The
        // last child would keep its parent, so there the parent is tried first.
        let suspect = match (search.suspects.len(), parent, is_sound(place + 1)) {
            _ if !is_sound(1) => None,
            (0, Some(parent), false) | (1, Some(parent), true) => Some(parent),
            (0 | 1, ..) | (2, Some(_), _) => Some(child),
            _ => None,
        };
        let Some(suspect) = suspect else {
            self.usual_rate = Some(rate);
            return self.acquit(search.suspects);
        };
        search.suspects.extend(self.nodes.get_index_of(&suspect).map(|place| (suspect, place)));
        self.move_to_end(suspect, Standing::Demoted);
        let successor =
            self.nodes.get_index(place).filter(|(_, it)| it.standing == Standing::Sound);
        search.witness = if suspect == child { successor.map(|(it, _)| *it) } else { Some(child) };
        self.search = Some(search);
    }

    /// The place of the last sound node with a backlog, since those before it only wait for it.
    fn bottleneck(&self) -> Option<usize> {
        self.nodes.values().rposition(|node| {
            let consumed = node.position.consumed;
            node.standing == Standing::Sound
                && match node.parent {
                    Some(parent) => {
                        self.nodes[&parent].position.received > consumed + self.window / 4
                    }
                    None => self.backlog(consumed) > SENDER_BACKLOG_BYTES,
                }
        })
    }

    /// They go back to their places, since the end of the chain may have a slow uplink.
    fn acquit(&mut self, suspects: Vec<(Ticket, usize)>) {
        for (ticket, place) in suspects.into_iter().rev() {
            if let Some((now, _, node)) = self.nodes.get_full_mut(&ticket)
                && node.standing == Standing::Demoted
            {
                node.standing = Standing::Sound;
                self.nodes.move_index(now, place.min(now));
                self.arrange();
            }
        }
    }

    fn backlog(&self, offset: u64) -> u64 {
        self.latest.1.saturating_sub(offset)
    }

    /// Two nodes gain nothing by multicast.
    fn rack_role(&self, ticket: Ticket) -> Option<(RackId, RackRole)> {
        let node = &self.nodes[&ticket];
        let rack = node.rack.filter(|_| node.standing == Standing::Sound)?;
        match self.racks[&rack] {
            _ if rack == SENDERS_RACK => self.feeds_rack().then_some((rack, RackRole::Member)),
            (_, ..=2) => None,
            (head, _) => {
                Some((rack, if head == ticket { RackRole::Head } else { RackRole::Member }))
            }
        }
    }

    /// Gives a node that standing, behind all that have a better one.
    fn move_to_end(&mut self, ticket: Ticket, standing: Standing) {
        if let Some(node) = self.nodes.shift_remove(&ticket) {
            // A suspect may be sound, and must not wait behind those that are known to be slow.
            let place = if standing == Standing::Demoted { 0 } else { self.nodes.len() };
            self.nodes.shift_insert(place, ticket, Node { standing, ..node });
            self.arrange();
        }
    }

    fn arrange(&mut self) {
        self.nodes.sort_by_key(|_, node| node.standing);
        self.racks.clear();
        let order = Vec::from_iter(self.nodes.keys().copied());
        for (place, (&ticket, node)) in self.nodes.iter_mut().enumerate() {
            let parent = (place / self.fan_out).checked_sub(1);
            node.parent = parent.filter(|_| node.standing < Standing::Silent).map(|it| order[it]);
            if let Some(rack) = node.rack.filter(|_| node.standing == Standing::Sound) {
                self.racks.entry(rack).or_insert((ticket, 0)).1 += 1;
            }
        }
    }
}

/// How many hops lie before the last of so many nodes.
fn depth(nodes: usize, fan_out: usize) -> u64 {
    if fan_out == 1 { nodes as u64 } else { (nodes + 1).ilog(fan_out).into() }
}
