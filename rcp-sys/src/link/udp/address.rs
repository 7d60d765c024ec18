//! How hosts, ports and sets appear in IP.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use rcp_core::wire::{BROADCAST_FLAG, FLAGS_OFFSET};
use rcp_core::{Addr, Host, Multicast, Outgoing, Port};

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
    let (head, Addr { host, port }) = (frame.parts[0], frame.to);
    if host.link_port != 0 {
        host.link_port
    } else if ports::destination(head) == Some((PortSpace::Shared, port)) {
        shared_udp_port(port)
    } else if head.get(FLAGS_OFFSET).is_some_and(|flags| flags & BROADCAST_FLAG != 0) {
        // The port may be another program's on the other hosts.
        shared_udp_port(Multicast::EVERYONE.port)
    } else {
        port.0
    }
}

/// The [`Host::link_port`] of a frame that has come from this UDP port. What leaves by a shared
/// socket says nothing about the sender's own.
#[inline]
pub(super) fn link_port(frame: &[u8], udp_port: u16) -> u16 {
    let is_usual =
        ports::source(frame) == Some(Port(udp_port)) || udp_port == *SHARED_UDP_PORTS.start();
    if is_usual { 0 } else { udp_port }
}

/// The one of an interface's addresses that peers are told: the likeliest to reach from elsewhere.
pub(crate) fn preferred_ip(ips: &[IpAddr]) -> Option<IpAddr> {
    ips.iter().copied().min_by_key(|ip| (ip.is_ipv6(), is_link_local(ip)))
}

pub(super) fn is_link_local(ip: &IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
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
