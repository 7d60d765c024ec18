//! Which ports' frames a process wants.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use rcp_core::wire::{FLAGS_OFFSET, SHARED_PORT_FLAG, TO_PORT_OFFSET};
use rcp_core::{Multicast, Port};

/// The two spaces of port numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PortSpace {
    Owned,
    Shared,
}

/// The port that an RCP frame's header names as its destination.
#[inline]
pub(super) fn destination(frame: &[u8]) -> Option<(PortSpace, Port)> {
    let port = u16::from_be_bytes(*frame.get(TO_PORT_OFFSET..)?.first_chunk()?);
    let is_shared = frame[FLAGS_OFFSET] & SHARED_PORT_FLAG != 0;
    Some((if is_shared { PortSpace::Shared } else { PortSpace::Owned }, Port(port)))
}

/// The owned ports of a link, and the shared ports of the sets that it has joined.
#[derive(Debug)]
pub(super) struct Ports {
    owned: BTreeSet<Port>,
    /// How many sets use each port.
    shared: BTreeMap<Port, usize>,
}

impl Ports {
    /// Only the port that everyone hears.
    pub(super) fn new() -> Self {
        Self { owned: BTreeSet::new(), shared: [(Multicast::EVERYONE.port, 1)].into() }
    }

    /// Returns whether the port is new.
    pub(super) fn insert(&mut self, space: PortSpace, port: Port) -> bool {
        match space {
            PortSpace::Owned => self.owned.insert(port),
            PortSpace::Shared => *self.shared.entry(port).and_modify(|n| *n += 1).or_insert(1) == 1,
        }
    }

    pub(super) fn remove(&mut self, space: PortSpace, port: Port) {
        match (space, self.shared.get_mut(&port)) {
            (PortSpace::Owned, _) => _ = self.owned.remove(&port),
            (PortSpace::Shared, Some(sets @ 2..)) => *sets -= 1,
            (PortSpace::Shared, _) => _ = self.shared.remove(&port),
        }
    }

    pub(super) fn contains(&self, space: PortSpace, port: Port) -> bool {
        match space {
            PortSpace::Owned => self.owned.contains(&port),
            PortSpace::Shared => self.shared.contains_key(&port),
        }
    }

    /// At most `limit` ascending ranges that cover the ports, and as few others as possible.
    pub(super) fn ranges(&self, space: PortSpace, limit: usize) -> Vec<RangeInclusive<u16>> {
        let ports: Vec<u16> = match space {
            PortSpace::Owned => self.owned.iter().map(|port| port.0).collect(),
            PortSpace::Shared => self.shared.keys().map(|port| port.0).collect(),
        };
        if ports.is_empty() {
            return Vec::new();
        }
        let gap_before = |at: usize| ports[at] - ports[at - 1] - 1;
        let mut cuts: Vec<usize> = (1..ports.len()).filter(|&at| gap_before(at) > 0).collect();
        cuts.sort_unstable_by_key(|&at| std::cmp::Reverse(gap_before(at)));
        cuts.truncate(limit - 1);
        cuts.extend([0, ports.len()]);
        cuts.sort_unstable();
        cuts.windows(2).map(|cut| ports[cut[0]]..=ports[cut[1] - 1]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::PortSpace::{Owned, Shared};
    use super::*;

    #[test]
    fn ranges_are_exact_until_the_limit_and_then_close_the_narrowest_gaps() {
        let mut ports = Ports::new();
        assert_eq!(ports.ranges(Owned, 4), []);
        for port in [7, 8, 9, 12, 500, 65535] {
            ports.insert(Owned, Port(port));
        }
        assert_eq!(ports.ranges(Owned, 4), [7..=9, 12..=12, 500..=500, 65535..=65535]);
        assert_eq!(ports.ranges(Owned, 3), [7..=12, 500..=500, 65535..=65535]);
        assert_eq!(ports.ranges(Owned, 1), [7..=65535]);
    }

    #[test]
    fn a_shared_port_stays_until_its_last_set_leaves() {
        let mut ports = Ports::new();
        assert!(ports.insert(Shared, Port(5)));
        assert!(!ports.insert(Shared, Port(5)));
        ports.remove(Shared, Port(5));
        assert!(ports.contains(Shared, Port(5)) && !ports.contains(Owned, Port(5)));
        ports.remove(Shared, Port(5));
        assert!(!ports.contains(Shared, Port(5)));
    }
}
