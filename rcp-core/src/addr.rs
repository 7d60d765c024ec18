//! Where frames come from and go to.

use std::fmt;

use crate::LinkProfile;

/// A port: one endpoint among those of a host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Port(pub u16);

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One of the links that a driver polls. It indexes the driver's [`Batch`](crate::Batch)es.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LinkId(pub u32);

impl LinkId {
    /// The link's place in a list of links or batches.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }

    /// Pairs the items of such a list with their ids.
    pub fn with<I: IntoIterator>(list: I) -> impl Iterator<Item = (Self, I::Item)> {
        (0..).map(Self).zip(list)
    }
}

/// Some of a driver's links, of which there are 32 at most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct LinkSet(u32);

impl LinkSet {
    #[inline]
    pub fn of(link: LinkId) -> Self {
        Self(1 << link.0)
    }

    #[inline]
    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    #[inline]
    pub fn without(self, link: LinkId) -> Self {
        Self(self.0 & !Self::of(link).0)
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    #[inline]
    pub fn contains(self, link: LinkId) -> bool {
        self != self.without(link)
    }
}

impl Iterator for LinkSet {
    type Item = LinkId;

    #[inline]
    fn next(&mut self) -> Option<LinkId> {
        let link = (self.0 != 0).then(|| LinkId(self.0.trailing_zeros()))?;
        *self = self.without(link);
        Some(link)
    }
}

impl FromIterator<LinkId> for LinkSet {
    fn from_iter<I: IntoIterator<Item = LinkId>>(links: I) -> Self {
        links.into_iter().map(Self::of).fold(Self::default(), Self::with)
    }
}

/// A link's address for one host or for a multicast set. Only that link interprets it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(C, align(8))] // It then moves in whole words, which every send and receive notices.
pub struct Host {
    /// The address, padded with zeros at the end.
    pub bytes: [u8; 16],
    /// The link that reaches the host.
    pub link: LinkId,
    /// Which of the link's [lanes](crate::LinkProfile::lanes) does.
    pub lane: u16,
    /// The host's UDP port if that differs from the frame's port, and else zero.
    pub link_port: u16,
}

impl Host {
    /// The host with this address, of at most 16 bytes.
    #[inline]
    pub fn new(link: LinkId, address: &[u8]) -> Self {
        let mut bytes = [0; 16];
        bytes[..address.len()].copy_from_slice(address);
        Self { bytes, link, lane: 0, link_port: 0 }
    }

    /// The same host as the first link of its medium reaches it, which is how a peer is known.
    pub(crate) fn canonical(self, links: &[LinkProfile]) -> Self {
        let first = links[self.link.index()].medium.first_link(links);
        Self { link: first.unwrap_or(self.link), lane: 0, ..self }
    }

    /// Whether a sender that gave this as its address may be this host. Zeros claim nothing.
    pub(crate) fn matches(self, claimed: [u8; 16]) -> bool {
        claimed == [0; 16] || claimed == self.bytes
    }
}

/// An endpoint's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Addr {
    /// Its host.
    pub host: Host,
    /// Its port there.
    pub port: Port,
}

/// A set of listeners that one frame can reach. Each link maps it to an address of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Multicast {
    /// Picks the link's multicast address; `None` is its broadcast address.
    pub selector: Option<[u8; 4]>,
    /// The shared port: any number of listeners may have it, apart from the owned ports.
    pub port: Port,
}

impl Multicast {
    /// Every RCP process on the link. Name queries go here.
    pub const EVERYONE: Self = Self { selector: None, port: Port(0) };
    /// The same processes through a multicast address, to find out whether multicast gets there.
    pub const ECHOES: Self = Self { selector: Some([0; 4]), port: Port(0) };
}
