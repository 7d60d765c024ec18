//! Which ports' frames a process wants.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use bitvec::boxed::BitBox;
use rcp_core::wire::{FLAGS_OFFSET, FROM_PORT_OFFSET, SHARED_PORT_FLAG, TO_PORT_OFFSET};
use rcp_core::{Multicast, Port};

use super::Listener;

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

/// The port that it names as its source.
#[inline]
pub(super) fn source(frame: &[u8]) -> Option<Port> {
    Some(Port(u16::from_be_bytes(*frame.get(FROM_PORT_OFFSET..)?.first_chunk()?)))
}

/// The owned ports of a link, and the shared ports of the sets that it has joined.
#[derive(Debug)]
pub(super) struct Ports {
    owned: BitBox,
    /// How many sets use each port.
    shared: BTreeMap<Port, usize>,
}

impl Ports {
    /// Only the port that everyone hears.
    pub(super) fn new() -> Self {
        Self {
            owned: bitvec::bitbox![0; 1 << u16::BITS],
            shared: [(Multicast::EVERYONE.port, 1)].into(),
        }
    }

    /// Returns false for an owned port that is there already.
    pub(super) fn insert(&mut self, listener: Listener) -> bool {
        match listener {
            Listener::Port(port) => !self.owned.replace(port.0.into(), true),
            Listener::Set(set) => {
                *self.shared.entry(set.port).or_default() += 1;
                true
            }
        }
    }

    pub(super) fn remove(&mut self, listener: Listener) {
        match listener {
            Listener::Port(port) => self.owned.set(port.0.into(), false),
            Listener::Set(set) => match self.shared.get_mut(&set.port) {
                Some(sets @ 2..) => *sets -= 1,
                _ => _ = self.shared.remove(&set.port),
            },
        }
    }

    #[inline]
    pub(super) fn contains(&self, space: PortSpace, port: Port) -> bool {
        match space {
            PortSpace::Owned => self.owned[usize::from(port.0)],
            PortSpace::Shared => self.shared.contains_key(&port),
        }
    }

    /// At most `limit` ascending ranges that cover the ports, and as few others as possible.
    pub(super) fn ranges(&self, space: PortSpace, limit: usize) -> Vec<RangeInclusive<u16>> {
        let ports: Vec<u16> = match space {
            PortSpace::Owned => self.owned.iter_ones().map(|port| port as u16).collect(),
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
            ports.insert(Listener::Port(Port(port)));
        }
        assert_eq!(ports.ranges(Owned, 4), [7..=9, 12..=12, 500..=500, 65535..=65535]);
        assert_eq!(ports.ranges(Owned, 3), [7..=12, 500..=500, 65535..=65535]);
        assert_eq!(ports.ranges(Owned, 1), [7..=65535]);
    }

    #[test]
    fn a_shared_port_stays_until_its_last_set_leaves() {
        let mut ports = Ports::new();
        let set = Listener::Set(Multicast { selector: None, port: Port(5) });
        assert!(ports.insert(set) && ports.insert(set));
        ports.remove(set);
        assert!(ports.contains(Shared, Port(5)) && !ports.contains(Owned, Port(5)));
        ports.remove(set);
        assert!(!ports.contains(Shared, Port(5)));
    }
}
