//! The sender's side of a pass that receivers relay.

pub(in crate::cast) mod plan;
#[cfg(test)]
mod simulation;

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::Bytes;
use parking_lot::{Condvar, Mutex};
use rcp_sys::{Config, RcpAddr};

use self::plan::{Place, Plan, SENDERS_RACK, Standing};
use crate::cast::control::ControlStream;
use crate::cast::protocol::{Parent, Position, RackId, RelayTerms, Route, Ticket, TransferId};
use crate::cast::relay::{Feeds, RackFeed, Signer, Site, rack_group};

/// The pass runs this far ahead of what has left, so that it feels the network's pace.
const LEAD_BYTES: u64 = 1 << 20;
/// This keeps the reports of all nodes together to 20,000 a second.
const REPORT_GAP_PER_NODE: Duration = Duration::from_micros(50);
/// How long a node that has finished stays for those that it feeds. They can also turn to another.
const LONGEST_STAY: Duration = Duration::from_millis(1500);

/// How the sender's multicast reaches a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    Multicast,
    Unicast,
    /// It is on this host, so that a copy of its own costs the network nothing.
    Local,
}

pub struct Chain {
    pub feeds: Arc<Feeds>,
    signer: Signer,
    state: Mutex<State>,
    /// A node has reported or gone.
    changed: Condvar,
    report_gap: Duration,
    held_port: Option<u16>,
    next_ticket: AtomicU32,
    /// The sender's subnet, where multicast is known not to reach the rest.
    own_rack: Option<RackId>,
    rack_feed: Mutex<Option<RackFeed>>,
}

struct State {
    plan: Plan,
    /// The tickets of the members that were there at the start, until they ask for them.
    reserved: HashMap<RcpAddr, Ticket>,
    /// Where each node listens, as the sender sees it and by its own IP address.
    listeners: HashMap<Ticket, (RcpAddr, Option<RcpAddr>)>,
    /// The nodes that have had some of the pass by multicast.
    hearing: HashSet<Ticket>,
}

impl Chain {
    /// Plans a pass of this length, unless it is a pipe, to these members of the group.
    pub fn new(
        transfer: TransferId,
        mut members: Vec<(Reach, RcpAddr)>,
        length: Option<u64>,
        held_port: Option<u16>,
        config: &Config,
    ) -> Result<Self> {
        // Neighbours by address tend to be neighbours in the network.
        members.sort_unstable();
        let (now, mut reserved) = (Instant::now(), HashMap::new());
        let mut plan = Plan::new(now, members.len(), length);
        for (ticket, &(reach, member)) in (0..).map(Ticket).zip(&members) {
            add(&mut plan, ticket, reach);
            reserved.insert(member, ticket);
        }
        let feeds = Feeds::new(plan.history());
        let rack_feed =
            plan.feeds_rack().then(|| feeds.to_rack(rack_group(transfer, SENDERS_RACK), config));
        Ok(Self {
            rack_feed: Mutex::new(rack_feed.transpose()?),
            feeds,
            signer: Signer::new()?,
            state: Mutex::new(State {
                plan,
                reserved,
                listeners: HashMap::new(),
                hearing: HashSet::new(),
            }),
            changed: Condvar::new(),
            report_gap: REPORT_GAP_PER_NODE * members.len() as u32,
            held_port,
            next_ticket: AtomicU32::new(members.len() as u32),
            own_rack: Site::of_this_node(config).map(|site| site.rack()),
        })
    }

    /// Gives a member the place that was kept for it, or else the last, if `latecomer` has a reach.
    pub fn admit(
        &self,
        member: RcpAddr,
        latecomer: impl FnOnce() -> Option<Reach>,
    ) -> Option<RelayTerms> {
        let reserved = self.state.lock().reserved.remove(&member);
        let ticket = reserved.or_else(|| {
            let (reach, ticket) = (latecomer()?, Ticket(self.next_ticket.fetch_add(1, Relaxed)));
            add(&mut self.state.lock().plan, ticket, reach);
            Some(ticket)
        })?;
        let (key, history) = (self.signer.public_key(), self.feeds.log.history());
        let (report_gap, port) = (self.report_gap, self.held_port.unwrap_or(0));
        Some(RelayTerms { ticket, key, history, report_gap, port })
    }

    /// Takes a node out. One that `has_finished` first passes on the rest.
    pub fn release(&self, ticket: Ticket, has_finished: bool) {
        let mut state = self.state.lock();
        self.changed.wait_while_for(
            &mut state,
            |it| has_finished && it.plan.is_needed(ticket),
            LONGEST_STAY,
        );
        state.plan.remove(ticket);
        self.changed.notify_all();
    }

    /// Frees the place that was kept for a member which has gone without asking for it.
    pub fn forget(&self, member: RcpAddr) {
        let ticket = self.state.lock().reserved.remove(&member);
        ticket.inspect(|&ticket| self.release(ticket, false));
    }

    /// Adds a batch to the pass, once there is room.
    pub fn send(&self, batch: Vec<u8>) {
        let offset = self.feeds.log.marks().end;
        let parts = [self.signer.head(offset, &batch), Bytes::from(batch)];
        self.feeds.log.wait(None, |it| it.end - it.read < LEAD_BYTES);
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |it| it.plan.is_window_full());
        state.plan.on_batch(parts.iter().map(|part| part.len() as u64).sum());
        parts.iter().for_each(|part| _ = self.feeds.log.append(self.feeds.log.marks().end, part));
    }

    /// Is to be called several times a second.
    pub fn review(&self) {
        self.state.lock().plan.review(Instant::now());
        self.changed.notify_all();
    }

    /// Answers a node's reports, for as long as they come.
    pub fn guide(
        &self,
        control: &ControlStream,
        ticket: Ticket,
        listener: RcpAddr,
        site: Option<Site>,
    ) -> io::Result<()> {
        let mut state = self.state.lock();
        state
            .listeners
            .insert(ticket, (listener, site.map(|it| RcpAddr::new(it.ip, listener.port()))));
        if let Some(rack) = site.map(|it| it.rack()).filter(|rack| Some(*rack) != self.own_rack) {
            state.plan.assign_rack(ticket, rack);
        }
        drop(state);
        loop {
            let (position, _): (Position, _) = control.recv()?;
            let mut state = self.state.lock();
            let place = state.plan.on_report(Instant::now(), ticket, position);
            state.hearing.extend(position.hears_rack.then_some(ticket));
            let route = place.map(|place| state.route(place, listener));
            drop(state);
            self.changed.notify_all();
            let Some(route) = route else { return Ok(()) };
            control.send(&route)?;
        }
    }

    pub fn close(&self) {
        self.feeds.log.close();
        self.rack_feed.lock().take();
    }

    /// What has left this host. What was written to a stream may not have, if its node has turned to another.
    pub fn sent_bytes(&self) -> u64 {
        let reported = self.state.lock().plan.bytes_from_sender() + self.feeds.multicast_bytes();
        // The last reports lag behind.
        reported.max(self.feeds.log.marks().read)
    }

    /// How many nodes have had some of it by multicast.
    pub fn multicast_nodes(&self) -> usize {
        self.state.lock().hearing.len()
    }
}

impl State {
    fn route(&self, Place { parent, start, rack }: Place, child: RcpAddr) -> Route {
        let parent = match parent.map(|parent| self.listeners.get(&parent)) {
            None => Parent::Sender,
            Some(None) => Parent::Unknown,
            // A node that is known by its IP address may be beyond the reach of raw frames.
            Some(Some((seen, Some(by_ip)))) if seen.ip().is_none() && child.ip().is_some() => {
                Parent::Relay(by_ip.to_string())
            }
            Some(Some((seen, _))) => Parent::Relay(seen.to_string()),
        };
        Route { parent, start, rack, keep_from: self.plan.slowest() }
    }
}

fn add(plan: &mut Plan, ticket: Ticket, reach: Reach) {
    let standing = if reach == Reach::Local { Standing::Direct } else { Standing::Sound };
    plan.add(Instant::now(), ticket, standing, (reach == Reach::Multicast).then_some(SENDERS_RACK));
}
