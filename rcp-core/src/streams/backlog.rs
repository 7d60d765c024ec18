//! A listener's streams that wait to be accepted, and the addresses that all its streams go by.

use std::collections::VecDeque;

use foldhash::HashSet;

use super::id::StreamId;
use crate::{Addr, Nanos, Port, Time};

/// For how long after one stream was opened its acceptance also stands for further ones.
pub(super) const LEASE: Nanos = Nanos::from_micros(200);

/// With this many streams waiting, no further session is accepted.
const LONG_BACKLOG: usize = 1024;
/// An odd step visits every port.
const PROBE_STEP: u16 = 40_503;
const MAX_PROBES: usize = 256;

#[derive(Debug, Default)]
pub(super) struct Backlog {
    waiting: VecDeque<StreamId>,
    /// Without their links, which an application need not be able to tell apart.
    addresses: HashSet<([u8; 16], Port)>,
    last_probe: u16,
    last_lease: Option<Time>,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn is_long(&self) -> bool {
        self.waiting.len() >= LONG_BACKLOG
    }

    pub fn push(&mut self, id: StreamId) {
        self.waiting.push_back(id);
    }

    pub fn pop(&mut self) -> Option<StreamId> {
        self.waiting.pop_front()
    }

    /// Returns whether the stream was still waiting.
    pub fn remove(&mut self, id: StreamId) -> bool {
        let place = self.waiting.iter().rposition(|waiting| *waiting == id);
        place.and_then(|place| self.waiting.remove(place)).is_some()
    }

    /// Reserves this address, or if another stream has it, another port of the host, as NAT would.
    pub fn reserve(&mut self, proposed: Addr) -> Option<Addr> {
        let probes = std::iter::repeat_with(|| {
            self.last_probe = self.last_probe.wrapping_add(PROBE_STEP);
            Port(self.last_probe)
        });
        let mut ports = std::iter::once(proposed.port).chain(probes.take(MAX_PROBES));
        let is_free =
            |port: &Port| port.0 > 0 && self.addresses.insert((proposed.host.bytes, *port));
        ports.find(is_free).map(|port| Addr { port, ..proposed })
    }

    pub fn on_lease(&mut self, now: Time) {
        self.last_lease = Some(now);
    }

    /// When every lease is over. The time of a frame's arrival is read a little early.
    pub fn leases_end(&self) -> Time {
        self.last_lease.map_or(Time(0), |given| given + LEASE + LEASE / 4)
    }

    pub fn free(&mut self, addr: Addr) {
        self.addresses.remove(&(addr.host.bytes, addr.port));
    }
}
