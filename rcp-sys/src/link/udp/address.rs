//! How hosts, ports and sets appear in IP.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use rcp_core::{Host, Multicast, Outgoing, Port};

use crate::link::NETWORK;
use crate::link::ports::{self, PortSpace};

/// The UDP ports that stand for shared ports. They lie above those that Linux gives to clients.
pub(super) const SHARED_UDP_PORTS: RangeInclusive<u16> = 61000..=61999;

/// The UDP link's address for a host.
pub(crate) fn host_of(ip: IpAddr) -> Host {
    let ip = match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    Host::new(NETWORK, &ip.octets())
}

/// Undoes [`host_of`].
pub(crate) fn ip_of(host: Host) -> IpAddr {
    Ipv6Addr::from(host.bytes).to_canonical()
}

/// The set `EVERYONE` has the first UDP port to itself, because every process listens there.
pub(super) fn shared_udp_port(port: Port) -> u16 {
    let (first, last) = SHARED_UDP_PORTS.into_inner();
    if port == Multicast::EVERYONE.port { first } else { first + 1 + port.0 % (last - first) }
}

/// The UDP port to which a frame goes. A set's frame can also be sent to one member's own port.
#[inline]
pub(super) fn udp_port(frame: &Outgoing<'_>) -> u16 {
    if ports::destination(frame.parts[0]) == Some((PortSpace::Shared, frame.to.port)) {
        shared_udp_port(frame.to.port)
    } else {
        frame.to.port.0
    }
}

/// A group of organisation-local scope, or else the broadcast address.
pub(super) fn ipv4_group(set: Multicast) -> Ipv4Addr {
    set.selector.map_or(Ipv4Addr::BROADCAST, |[a, b, c, d]| Ipv4Addr::new(239, 193, a ^ c, b ^ d))
}

/// A group of site-local scope. IPv6 has no broadcast, so that is one more group.
pub(super) fn ipv6_group(set: Multicast) -> Ipv6Addr {
    const PREFIX: u128 = Ipv6Addr::new(0xff15, 0, 0, 0, 0, 0x5243, 0, 0).to_bits();
    Ipv6Addr::from_bits(PREFIX | u128::from(set.selector.map_or(0, u32::from_be_bytes)))
}
