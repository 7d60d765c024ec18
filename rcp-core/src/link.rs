//! What the protocol knows about the links that it runs on.

use std::ops::RangeInclusive;

use crate::{Host, LinkId};

/// What a link's frames travel in. Its addresses serve on every link of the same medium.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Medium {
    /// Raw frames, which have the shortest round trip.
    Ethernet = 1,
    /// UDP, on which a run of frames costs the kernel little more than one. Addresses may be
    /// translated on the way.
    Ip = 2,
    /// Memory that the processes of a host share. A session there has one path.
    Memory = 3,
}

impl Medium {
    /// Those of a driver's links that have this medium.
    pub(crate) fn links(self, links: &[LinkProfile]) -> impl Iterator<Item = LinkId> {
        LinkId::with(links).filter(move |(_, link)| link.medium == self).map(|(id, _)| id)
    }

    pub(crate) fn first_link(self, links: &[LinkProfile]) -> Option<LinkId> {
        self.links(links).next()
    }
}

/// One link, as one port sees it. Sizes count the RCP frame alone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkProfile {
    /// What its frames travel in.
    pub medium: Medium,
    /// Which of the driver's interfaces it uses, counted from zero.
    pub interface: usize,
    /// From how many source ports to send, since a bond may hash each to another member.
    /// An IP link must serve further lanes too, for the routers on the way to hash.
    pub lanes: u16,
    /// The IP addresses that it reaches with no router.
    pub subnets: Vec<RangeInclusive<[u8; 16]>>,
    /// If not, it only serves as a further path of sessions that exist, and answers no stranger.
    pub opens_sessions: bool,
    /// The address that peers are told, if it has one.
    pub address: Option<Host>,
    /// The address of [every process](crate::Multicast::EVERYONE) on other hosts, if it has one.
    pub everyone: Option<Host>,
    /// The other addresses, of any medium, by which a hello may name this host.
    pub aliases: Vec<[u8; 16]>,
    /// The longest frame that this host can send and receive.
    pub max_frame: usize,
    /// The longest frame that the path is assumed to carry without a probe.
    pub usual_frame: usize,
    /// How many frames can wait for this process before the link drops some.
    pub receive_frames: u32,
    /// How many frames to hand over at once.
    pub batch_frames: usize,
    /// Whether the link gathers a frame from parts. If not, frames lie whole and back to back.
    pub gathers: bool,
}

impl LinkProfile {
    /// A link with no address and one lane, which opens sessions and gathers frames of one size.
    pub fn new(medium: Medium, max_frame: usize, receive_frames: u32, batch_frames: usize) -> Self {
        Self {
            medium,
            interface: 0,
            lanes: 1,
            subnets: Vec::new(),
            opens_sessions: true,
            address: None,
            everyone: None,
            aliases: Vec::new(),
            max_frame,
            usual_frame: max_frame,
            receive_frames,
            batch_frames,
            gathers: true,
        }
    }

    /// Whether frames for this host cross a router.
    pub(crate) fn routes_to(&self, host: Host) -> bool {
        self.medium == Medium::Ip && !self.subnets.iter().any(|it| it.contains(&host.bytes))
    }

    /// Whether a frame can be damaged on its way. If not, sessions and groups leave out the checksum.
    #[inline]
    pub(crate) fn may_damage(&self) -> bool {
        self.medium != Medium::Memory
    }

    /// The address that peers are sure to see this host's frames come from, or zeros.
    pub fn source_address(&self) -> [u8; 16] {
        self.address.filter(|_| self.medium == Medium::Ethernet).map_or([0; 16], |own| own.bytes)
    }

    pub(crate) fn has_address(&self, address: [u8; 16]) -> bool {
        self.address.is_some_and(|own| own.bytes == address) || self.aliases.contains(&address)
    }
}

/// Whether a driver with these links has more than one way in.
pub(crate) fn is_multihomed(links: &[LinkProfile]) -> bool {
    links.iter().any(|link| link.interface > 0 || link.lanes > 1)
}
