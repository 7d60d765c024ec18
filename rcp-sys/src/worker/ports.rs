//! A worker's ports: which one a frame is for, and which have work to do or news to tell.

use std::ops::Index;

use foldhash::HashMap;
use rcp_core::names::Identity;
use rcp_core::schedule::{RunQueue, Timers};
use rcp_core::{Addr, DropReason, Drops, Frame, Host, LinkProfile, Machine, Port, Time};
use slab::Slab;

use super::interest::Source;
use super::port::{BoundPort, Phase, PortId};
use super::protocol::Protocol;

#[derive(Default)]
pub(super) struct Ports {
    table: Slab<BoundPort>,
    owners: HashMap<Port, PortId>,
    /// Those that listen to each shared port.
    listeners: HashMap<Port, Vec<PortId>>,
    /// Those that may have frames to send or a new deadline.
    scheduled: RunQueue<PortId>,
    /// Those whose readiness may have changed.
    changed: RunQueue<PortId>,
    timers: Timers<PortId>,
    /// The frames that no port can be charged with.
    drops: Drops,
}

impl Ports {
    pub fn insert(&mut self, port: BoundPort) -> PortId {
        let id = PortId(self.table.vacant_key());
        self.owners.insert(port.number(), id);
        if let Some(set) = port.set() {
            self.listeners.entry(set.port).or_default().push(id);
        }
        self.table.insert(port);
        id
    }

    /// Delivers no more frames to a bound port.
    pub fn unbind(&mut self, id: PortId) {
        self.owners.remove(&self.table[id.0].number());
        self.listeners.retain(|_, listeners| {
            listeners.retain(|listener| *listener != id);
            !listeners.is_empty()
        });
        self.timers.set(id, Time::NEVER);
        self.table[id.0].set_phase(Phase::Closing);
    }

    pub fn renumber(&mut self, id: PortId, number: Port, identity: Identity) {
        self.owners.remove(&self.table[id.0].number());
        self.owners.insert(number, id);
        self.table[id.0].renumber(number, identity);
    }

    /// A link has found nobody at an address to which this port has sent.
    pub fn on_refusal(&mut self, from: Port, to: Addr) {
        if let Some(&id) = self.owners.get(&from)
            && let Protocol::Streams(endpoint) = self.protocol(id)
        {
            endpoint.handle_refusal(to);
            self.schedule(id);
        }
    }

    pub fn on_closed(&mut self, id: PortId) {
        self.table[id.0].set_phase(Phase::Closed);
        self.changed.push(id);
    }

    /// Keeps `id` from passing to another port until it is released.
    pub fn hold(&mut self, id: PortId) {
        self.table[id.0].hold();
    }

    /// Returns the port if that was the last thing that it stayed for.
    pub fn release(&mut self, id: PortId) -> Option<BoundPort> {
        self.table[id.0].release().then(|| self.table.remove(id.0))
    }

    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    pub fn get(&self, id: PortId) -> Option<&BoundPort> {
        self.table.get(id.0)
    }

    /// The bound ports, in the order of their numbers.
    pub fn bound(&self) -> Vec<PortId> {
        let mut ids: Vec<_> = self.owners.values().copied().collect();
        ids.sort_unstable_by_key(|id| self[*id].number());
        ids
    }

    /// The bound ports, beginning with `first` if that is one.
    pub fn starting_with(&self, first: Port) -> impl Iterator<Item = &BoundPort> {
        self.owners.get(&first).into_iter().chain(self.owners.values()).map(|id| &self[*id])
    }

    #[inline]
    pub fn protocol(&mut self, id: PortId) -> &mut Protocol {
        self.table[id.0].protocol_mut()
    }

    /// The port's machine, unless it has been unbound since its id was queued.
    #[inline]
    pub fn machine(&mut self, id: PortId) -> Option<&mut dyn Machine> {
        let port = self.table.get_mut(id.0).filter(|port| port.phase() == Phase::Bound)?;
        Some(port.protocol_mut().machine())
    }

    #[inline]
    pub fn deliver(&mut self, now: Time, arrived: Time, host: Host, frame: &Frame<'_>) {
        let recipients = if frame.is_shared() {
            self.listeners.get(&frame.destination()).map(Vec::as_slice)
        } else {
            self.owners.get(&frame.destination()).map(std::slice::from_ref)
        };
        let Some(recipients) = recipients else { return self.count_drop(DropReason::Misdirected) };
        for &id in recipients {
            self.table[id.0].handle_frame(now, arrived, host, frame);
            self.scheduled.push(id);
        }
    }

    pub fn count_drop(&mut self, reason: DropReason) {
        self.drops.count(reason);
    }

    pub fn drops(&self) -> &Drops {
        &self.drops
    }

    /// Runs the timers that expired by `due`.
    #[inline]
    pub fn run_timers(&mut self, due: Time, now: Time) {
        while let Some(id) = self.timers.pop_expired(due) {
            self.protocol(id).machine().handle_timeout(now);
            self.scheduled.push(id);
        }
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.timers.earliest()
    }

    #[inline]
    pub fn schedule(&mut self, id: PortId) {
        self.scheduled.push(id);
    }

    /// How many are scheduled.
    #[inline]
    pub fn scheduled(&self) -> usize {
        self.scheduled.len()
    }

    #[inline]
    pub fn is_scheduled(&self, id: PortId) -> bool {
        self.scheduled.contains(id)
    }

    #[inline]
    pub fn is_only_scheduled(&self, id: PortId) -> bool {
        self.scheduled.len() == 1 && self.scheduled.contains(id)
    }

    #[inline]
    pub fn first_scheduled(&self) -> Option<PortId> {
        self.scheduled.front()
    }

    #[inline]
    pub fn next_scheduled(&mut self) -> Option<PortId> {
        self.scheduled.pop()
    }

    /// A port has had its turn at the links, perhaps ahead of its place in the queue.
    #[inline]
    pub fn on_transmitted(&mut self, id: PortId, deadline: Time, has_more: bool) {
        if has_more {
            self.scheduled.push(id);
        } else if self.is_only_scheduled(id) {
            self.scheduled.pop();
        }
        self.timers.set(id, deadline);
        self.changed.push(id);
    }

    pub fn mark_changed(&mut self, id: PortId) {
        self.changed.push(id);
    }

    #[inline]
    pub fn has_changes(&self) -> bool {
        !self.changed.is_empty()
    }

    /// The streams of a port that have changed, and then the port itself.
    #[inline]
    pub fn next_changed(&mut self) -> Option<Source> {
        loop {
            let id = self.changed.front()?;
            let port = self.table.get_mut(id.0).map(BoundPort::protocol_mut);
            let stream = port.map(Protocol::poll_changed);
            if stream.flatten().is_none() {
                self.changed.pop();
            }
            if let Some(stream) = stream {
                return Some(Source { port: id, stream });
            }
        }
    }

    pub fn on_links_changed(&mut self, profiles_for: impl Fn(Port) -> Vec<LinkProfile>) {
        for (id, port) in &mut self.table {
            let profiles = profiles_for(port.number());
            port.protocol_mut().machine().handle_links(&profiles);
            self.scheduled.push(PortId(id));
        }
    }
}

impl Index<PortId> for Ports {
    type Output = BoundPort;

    #[inline]
    fn index(&self, id: PortId) -> &BoundPort {
        &self.table[id.0]
    }
}
