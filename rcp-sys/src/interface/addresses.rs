//! The kernel's table of IP addresses.

use std::io;

use neli::consts::nl::NlmF;
use neli::consts::rtnl::{Ifa, RtAddrFamily, RtScope, Rtm};
use neli::rtnl::{Ifaddrmsg, IfaddrmsgBuilder};
use pnet::ipnetwork::IpNetwork;

use super::netlink::{Netlink, complete, find_ip};

/// Every address of the socket's namespace, with the index of its device.
pub(crate) fn all(netlink: &mut Netlink) -> io::Result<Vec<(u32, IpNetwork)>> {
    let request = IfaddrmsgBuilder::default()
        .ifa_family(RtAddrFamily::Unspecified)
        .ifa_prefixlen(0)
        .ifa_scope(RtScope::Universe)
        .ifa_index(0);
    netlink.request(Rtm::Getaddr, NlmF::DUMP, complete(request.build()), |entry: &Ifaddrmsg| {
        // On a point-to-point link the second is the peer's.
        let ip =
            [Ifa::Local, Ifa::Address].into_iter().find_map(|it| find_ip(entry.rtattrs(), it))?;
        Some((*entry.ifa_index(), IpNetwork::new(ip, *entry.ifa_prefixlen()).ok()?))
    })
}
