//! Opening the links to other hosts that a [`LinkKind`] stands for.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::num::NonZeroU32;

use super::{Confinement, Link, LinkError, PacketLink, Purpose, UdpLink, XdpLink};
use crate::{Interface, LinkKind, open_files};

/// What to open.
pub(super) struct Wanted<'a> {
    pub kind: LinkKind,
    /// Only the UDP link can do without any.
    pub interfaces: &'a [Interface],
    pub ether_type: u16,
    pub is_keyed: bool,
    /// The only address to use, which rules out raw frames.
    pub address: Option<IpAddr>,
    /// Whether UDP must keep to the interfaces, whatever the routes say.
    pub is_confined: bool,
}

#[derive(Default)]
pub(super) struct Network {
    pub raw: Vec<Box<dyn Link>>,
    pub udp: Vec<Box<dyn Link>>,
    /// How the xdp link has attached.
    xdp_mode: Option<String>,
}

impl Network {
    pub fn open(wanted: &Wanted<'_>) -> io::Result<Self> {
        let mut network = Self::default();
        match wanted.kind {
            LinkKind::Auto if wanted.address.is_none() => network.open_all_that_work(wanted)?,
            LinkKind::Auto | LinkKind::Udp => {
                let first = wanted.interfaces.first();
                network.add_udp(first, wanted, Purpose::Primary)?;
                for interface in wanted.interfaces.iter().skip(1) {
                    network.add_udp(Some(interface), wanted, Purpose::Secondary)?;
                }
            }
            LinkKind::Packet => {
                for interface in wanted.interfaces {
                    network.raw.push(Box::new(PacketLink::open(interface, wanted.ether_type)?));
                }
            }
            LinkKind::Xdp => {
                for interface in wanted.interfaces {
                    let link = XdpLink::open(interface, wanted.ether_type)?;
                    network.xdp_mode = Some(link.mode().to_string());
                    network.raw.push(Box::new(link));
                }
            }
        }
        Ok(network)
    }

    /// In words, such as "the packet and udp links of eth0".
    pub fn describe(&self, interfaces: &[Interface]) -> String {
        let raw = self.raw_kind();
        let mut words = match (self.raw.is_empty(), self.udp.is_empty()) {
            (false, false) => format!("the {raw} and udp links"),
            (false, true) => format!("the {raw} link"),
            (true, _) => "the udp link".into(),
        };
        if !interfaces.is_empty() {
            let names = interfaces.iter().map(|it| it.name.escape_debug().to_string());
            words += &format!(" of {}", Vec::from_iter(names).join(" and "));
        }
        words.extend(self.xdp_mode.iter().map(|mode| format!(" ({mode})")));
        words
    }

    /// Each link's kind and interface, the raw ones first.
    pub fn names(&self, interfaces: &[Interface]) -> impl Iterator<Item = String> {
        let raw = self.raw.iter().map(|link| (self.raw_kind(), link));
        raw.chain(self.udp.iter().map(|link| (LinkKind::Udp, link))).map(|(kind, link)| {
            let index = link.profile().interface;
            let interface = interfaces.iter().find(|it| it.index as usize == index);
            interface.map_or(kind.to_string(), |it| format!("{kind} {}", it.name))
        })
    }

    fn raw_kind(&self) -> LinkKind {
        if self.xdp_mode.is_some() { LinkKind::Xdp } else { LinkKind::Packet }
    }

    /// Raw frames where they are permitted, and UDP beside or instead of them.
    fn open_all_that_work(&mut self, wanted: &Wanted<'_>) -> io::Result<()> {
        let mut obstacle = None;
        for interface in wanted.interfaces {
            match PacketLink::open(interface, wanted.ether_type) {
                Ok(link) => self.raw.push(Box::new(link)),
                Err(error) if spares_udp(&error) => obstacle = obstacle.or(Some(error)),
                Err(error) => return Err(error),
            }
        }
        // Without a key, anyone who can route to this host could call.
        let can_use_udp_alone =
            wanted.is_keyed && wanted.interfaces.iter().any(|it| !it.ips.is_empty());
        if let Some(error) = obstacle.filter(|_| self.raw.is_empty() && !can_use_udp_alone) {
            return Err(error);
        }
        for interface in wanted.interfaces {
            let purpose = match self.raw.len() + self.udp.len() {
                0 => Purpose::Primary,
                _ if wanted.is_keyed => Purpose::Secondary,
                _ => Purpose::PathsOnly,
            };
            match self.add_udp(Some(interface), wanted, purpose) {
                Err(error)
                    if purpose != Purpose::Primary && open_files::shortage_in(&error).is_none() =>
                {
                    tracing::debug!(%error, "no UDP beside the other links");
                }
                added => added?,
            }
        }
        Ok(())
    }

    fn add_udp(
        &mut self,
        interface: Option<&Interface>,
        wanted: &Wanted<'_>,
        purpose: Purpose,
    ) -> io::Result<()> {
        let device =
            interface.filter(|_| wanted.is_confined).and_then(|it| NonZeroU32::new(it.index));
        let confinement = Confinement { address: wanted.address, device };
        self.udp.push(Box::new(UdpLink::open(interface, confinement, purpose)?));
        Ok(())
    }
}

/// A sandbox may lack packet sockets altogether.
fn spares_udp(error: &io::Error) -> bool {
    let cause = error.get_ref().and_then(|cause| cause.downcast_ref::<LinkError>());
    cause.is_some_and(LinkError::spares_udp)
        || error.raw_os_error() == Some(libc::EAFNOSUPPORT)
        || error.kind() == ErrorKind::Unsupported
}
