//! The kernel's tables of addresses and of neighbours.

use std::net::IpAddr;

use neli::consts::nl::NlmF;
use neli::consts::rtnl::{Nda, Nud, RtAddrFamily, Rtm, Rtn};
use neli::rtnl::{Ndmsg, NdmsgBuilder};
use pnet::ipnetwork::IpNetwork;

use crate::interface::addresses;
use crate::interface::netlink::{Netlink, complete, find_ip};

/// Reads the tables of the namespace that it was opened in. A sandbox may forbid that, and then
/// every answer is `None`.
#[derive(Debug)]
pub(super) struct Tables(Option<Netlink>);

impl Tables {
    pub(super) fn open() -> Self {
        Self(Netlink::routing().ok())
    }

    /// Every address of the host, with the index of its device.
    pub(super) fn addresses(&mut self) -> Option<Vec<(u32, IpNetwork)>> {
        addresses::all(self.0.as_mut()?).ok()
    }

    pub(super) fn addresses_of(&mut self, device: u32) -> Option<Vec<IpAddr>> {
        let own = self.addresses()?.into_iter().filter(|&(index, _)| index == device);
        Some(own.map(|it| it.1.ip()).collect())
    }

    /// The neighbours that ARP or NDP is asking for, and whose packets wait meanwhile.
    pub(super) fn unresolved_neighbours(&mut self) -> Option<Vec<IpAddr>> {
        let all = NdmsgBuilder::default()
            .ndm_family(RtAddrFamily::Unspecified)
            .ndm_index(0)
            .ndm_state(Nud::empty())
            .ndm_type(Rtn::Unspec);
        let unresolved = |entry: &Ndmsg| {
            find_ip(entry.rtattrs(), Nda::Dst).filter(|_| *entry.ndm_state() == Nud::INCOMPLETE)
        };
        self.0.as_mut()?.request(Rtm::Getneigh, NlmF::DUMP, complete(all.build()), unresolved).ok()
    }
}
