//! A host's network cards, and their addresses.

use rcp_core::{Addr, Host, LinkId, LinkProfile, Medium, Multicast, Port, Time};

use super::Cable;
use super::cable::Downlink;

const PORT: Port = Port(7000);

/// The address of the node with this index, whether or not there is one: that of its first card.
pub fn addr_of(index: usize) -> Addr {
    Addr { host: host_of(Medium::Ethernet, index, 0), port: PORT }
}

/// The index of the node that has this address, or had it. A multicast address has none.
pub fn index_of(host: Host) -> Option<usize> {
    let [2 | 10, _, a, b, c, d, ..] = host.bytes else { return None };
    Some(u32::from_be_bytes([a, b, c, d]) as usize)
}

/// The address at which a raw frame reaches all the listeners of a set.
pub fn multicast_host(set: Multicast) -> Host {
    set_on(Medium::Ethernet, set)
}

pub(super) fn set_on(medium: Medium, set: Multicast) -> Host {
    Host::new(
        LinkId(0),
        &[&[tag(medium) + 1, 0x52][..], &set.selector.unwrap_or([0xFF; 4])].concat(),
    )
}

pub(super) fn medium_of(host: Host) -> Medium {
    if host.bytes[0] & !1 == tag(Medium::Ip) { Medium::Ip } else { Medium::Ethernet }
}

fn tag(medium: Medium) -> u8 {
    if medium == Medium::Ip { 10 } else { 2 }
}

fn host_of(medium: Medium, index: usize, serial: u8) -> Host {
    Host::new(LinkId(0), &[&[tag(medium), serial][..], &(index as u32).to_be_bytes()].concat())
}

/// A host's cards, and what it may send on them.
#[derive(Clone, Debug)]
pub struct Wiring {
    /// The first also says how the host behaves.
    pub cables: Vec<Cable>,
    /// Each card has a link for each of these.
    pub media: Vec<Medium>,
}

impl From<Cable> for Wiring {
    fn from(cable: Cable) -> Self {
        Self { cables: vec![cable], media: vec![Medium::Ethernet] }
    }
}

/// One network card.
#[derive(Debug)]
pub struct Card {
    /// What joins it to the switch.
    pub cable: Cable,
    /// It hears only the cards on the same rail.
    pub rail: usize,
    /// Whether frames leave and arrive.
    pub is_plugged: bool,
    /// Whether a firewall drops the UDP that comes here.
    pub blocks_ip: bool,
    pub(super) uplink_busy_until: Time,
    /// One for each route.
    pub(super) downlinks: Vec<Downlink>,
    pub(super) burst_left: u32,
    node: usize,
    /// Tells its addresses from those of the node's other cards, and from its own earlier ones.
    serial: u8,
}

impl Card {
    pub(super) fn new(node: usize, rank: usize, cable: Cable) -> Self {
        Self {
            cable,
            rail: 0,
            is_plugged: true,
            blocks_ip: false,
            uplink_busy_until: Time(0),
            downlinks: (0..cable.routes.unwrap_or(1)).map(|_| Downlink::default()).collect(),
            burst_left: 0,
            node,
            serial: rank as u8,
        }
    }

    pub(super) fn host(&self, medium: Medium) -> Host {
        host_of(medium, self.node, self.serial)
    }

    pub(super) fn change_addresses(&mut self) {
        self.serial = self.serial.wrapping_add(8);
    }

    pub(super) fn profile(&self, link: LinkId, medium: Medium, rank: usize) -> LinkProfile {
        let Cable { mtu, ring_frames, gathers, routes, .. } = self.cable;
        LinkProfile {
            interface: rank,
            subnets: Vec::from_iter(routes.is_none().then_some([0; 16]..=[0xFF; 16])),
            address: Some(Host { link, ..self.host(medium) }),
            everyone: Some(Host { link, ..set_on(medium, Multicast::EVERYONE) }),
            usual_frame: mtu.min(1500),
            gathers: gathers && medium == Medium::Ethernet,
            ..LinkProfile::new(medium, mtu, ring_frames as u32, 8)
        }
    }
}
