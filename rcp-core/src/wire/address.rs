//! The addresses under which an endpoint can be reached, as it tells them to its peers.

use std::net::{Ipv4Addr, Ipv6Addr};

use zerocopy::network_endian::U16;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::{Host, LinkId, LinkProfile, Medium};

/// Two for each of eight interfaces.
const MAX_ADDRESSES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(crate) struct Address {
    /// Zero for a place in a list that is not used.
    medium: u8,
    pub bytes: [u8; 16],
    link_port: U16,
}

impl Address {
    pub fn new(medium: Medium, host: Host) -> Self {
        Self { medium: medium as u8, bytes: host.bytes, link_port: host.link_port.into() }
    }

    pub fn is_on(&self, medium: Medium) -> bool {
        self.medium == medium as u8
    }

    /// The host as one of this end's links reaches it.
    pub fn via(&self, link: LinkId) -> Host {
        Host { link_port: self.link_port.get(), ..Host::new(link, &self.bytes) }
    }

    /// The host as an application knows it, if one could call it there.
    pub fn known_as(&self, links: &[LinkProfile]) -> Option<Host> {
        let suits = |link: &LinkProfile| self.is_on(link.medium) && link.opens_sessions;
        Some(Host::new(LinkId::with(links).find(|(_, link)| suits(link))?.0, &self.bytes))
    }

    /// Whether it can be that of one other host.
    fn is_unicast(&self) -> bool {
        let ip = Ipv6Addr::from(self.bytes).to_canonical();
        let is_special = ip.is_multicast()
            || ip.is_loopback()
            || ip.is_unspecified()
            || ip == Ipv4Addr::BROADCAST;
        (self.is_on(Medium::Ethernet) && self.bytes[0] & 1 == 0)
            || (self.is_on(Medium::Ip) && !is_special)
    }
}

/// It has one length, so that a welcome is never longer than its hello.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(transparent)]
pub(crate) struct AddressList([Address; MAX_ADDRESSES]);

impl AddressList {
    /// This end's address on each link that has one.
    pub fn of(links: &[LinkProfile]) -> Self {
        let own = links.iter().filter_map(|link| Some(Address::new(link.medium, link.address?)));
        let mut list = Self::new_zeroed();
        list.0.iter_mut().zip(own).for_each(|(place, address)| *place = address);
        list
    }
}

/// Those of a list that are used, and make sense.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Addresses(Box<[Address]>);

impl From<&AddressList> for Addresses {
    fn from(list: &AddressList) -> Self {
        Self(list.0.iter().copied().filter(Address::is_unicast).collect())
    }
}

impl Addresses {
    pub fn iter(&self) -> impl Iterator<Item = &Address> {
        self.0.iter()
    }

    pub fn on(&self, medium: Medium) -> impl Iterator<Item = &Address> + Clone {
        self.0.iter().filter(move |address| address.is_on(medium))
    }

    /// Whether the host is on the list. If its frames' source is not, that has been translated.
    pub fn has(&self, host: Host, links: &[LinkProfile]) -> bool {
        self.on(links[host.link.index()].medium).any(|address| address.bytes == host.bytes)
    }
}
