//! The addresses under which an endpoint can be reached, as it tells them to its peers.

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

    /// The host as the first link of its medium reaches it, which is how a peer is known.
    pub fn known_as(&self, links: &[LinkProfile]) -> Option<Host> {
        let (link, _) = LinkId::with(links).find(|(_, link)| self.is_on(link.medium))?;
        Some(Host::new(link, &self.bytes))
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

/// Those of a list that are used.
#[derive(Clone, Debug)]
pub(crate) struct Addresses(Box<[Address]>);

impl From<&AddressList> for Addresses {
    fn from(list: &AddressList) -> Self {
        Self(list.0.iter().filter(|address| address.medium != 0).copied().collect())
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
