//! The kernel's tables of addresses and of neighbours.

use std::net::IpAddr;

use nix::sys::socket::SockProtocol;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::interface::netlink::{Netlink, value};

/// `struct ifaddrmsg`.
#[derive(Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct AddressHeader {
    family_to_scope: [u8; 4],
    index: u32,
}

/// `struct ndmsg`.
#[derive(Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct NeighbourHeader {
    family: [u8; 4],
    index: u32,
    state: u16,
    flags_and_type: [u8; 2],
}

/// Reads the tables of the namespace that it was opened in. A sandbox may forbid that, and then
/// every answer is `None`.
#[derive(Debug)]
pub(super) struct Tables(Option<Netlink>);

impl Tables {
    pub(super) fn open() -> Self {
        Self(Netlink::open(SockProtocol::NetlinkRoute, 0).ok())
    }

    pub(super) fn addresses_of(&mut self, device: u32) -> Option<Vec<IpAddr>> {
        self.list(libc::RTM_GETADDR, |header: AddressHeader, attributes| {
            // On a point-to-point link the second is the peer's.
            let own = ip(attributes, libc::IFA_LOCAL).or_else(|| ip(attributes, libc::IFA_ADDRESS));
            own.filter(|_| header.index == device)
        })
    }

    /// The neighbours that ARP or NDP is asking for, and whose packets wait meanwhile.
    pub(super) fn unresolved_neighbours(&mut self) -> Option<Vec<IpAddr>> {
        self.list(libc::RTM_GETNEIGH, |header: NeighbourHeader, attributes| {
            ip(attributes, libc::NDA_DST).filter(|_| header.state == libc::NUD_INCOMPLETE)
        })
    }

    fn list<Header: Default + FromBytes + Immutable + IntoBytes>(
        &mut self,
        kind: u16,
        pick: impl Fn(Header, &[u8]) -> Option<IpAddr>,
    ) -> Option<Vec<IpAddr>> {
        let parse = |message: &[u8]| {
            let (header, attributes) = Header::read_from_prefix(message).ok()?;
            pick(header, attributes)
        };
        self.0.as_mut()?.exchange(kind, libc::NLM_F_DUMP, Header::default().as_bytes(), parse).ok()
    }
}

fn ip(attributes: &[u8], kind: u16) -> Option<IpAddr> {
    let ipv6 = value::<[u8; 16]>(attributes, kind).map(IpAddr::from);
    ipv6.or_else(|| value::<[u8; 4]>(attributes, kind).map(IpAddr::from))
}
