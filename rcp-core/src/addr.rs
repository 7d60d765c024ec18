//! Where frames come from and go to.

use std::fmt;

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
pub struct LinkId(pub usize);

impl LinkId {
    /// The link's place in a list of links or batches.
    pub fn index(self) -> usize {
        self.0
    }
}

/// A link's address for one host or for a multicast set. Only that link interprets it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]

pub struct Host {
    /// The address, padded with zeros at the end.
    pub bytes: [u8; 16],
    /// The link that reaches the host.
    pub link: LinkId,
}

impl Host {
    /// The host with this address, of at most 16 bytes.
    pub fn new(link: LinkId, address: &[u8]) -> Self {
        let mut bytes = [0; 16];
        bytes[..address.len()].copy_from_slice(address);
        Self { link, bytes }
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
