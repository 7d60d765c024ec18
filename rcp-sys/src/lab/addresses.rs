//! Which addresses and routes a host gets. They come from ranges that are reserved for tests.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use pnet::ipnetwork::IpNetwork;
use pnet::util::MacAddr;

use super::devices::Device;
use super::error::Result;

const ROUTER_NUMBER: u8 = 254;

/// Which IP addresses the hosts of a lab have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ip {
    /// None but loopback: the link carries only what a program puts on it.
    None,
    /// IPv4, with a route for multicast.
    V4,
    /// IPv6.
    V6,
    /// IPv4 and IPv6.
    Both,
}

impl Ip {
    fn includes(self, address: IpAddr) -> bool {
        self == Self::Both || self == if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// The kernel settings for a network with these addresses.
    pub(super) fn settings(self) -> [(&'static str, &'static str); 2] {
        let no_ipv6 = if matches!(self, Self::V6 | Self::Both) { "0" } else { "1" };
        // Duplicate address detection would keep the link silent for a second.
        [("ipv6/conf/default/disable_ipv6", no_ipv6), ("ipv6/conf/default/accept_dad", "0")]
    }
}

/// The addresses of one interface.
#[derive(Clone, Copy, Debug)]
pub(super) struct Addresses {
    ip: Ip,
    number: u8,
    /// Behind a router, each host has a subnet to itself.
    own_subnet: Option<u8>,
}

impl Addresses {
    pub(super) fn of_host(index: u8, ip: Ip, routed: bool) -> Self {
        Self { ip, number: index + 1, own_subnet: routed.then_some(index) }
    }

    pub(super) fn mac(self) -> MacAddr {
        MacAddr::new(2, 0, 0, 0, 0, self.number)
    }

    pub(super) fn ipv4(self) -> Ipv4Addr {
        Ipv4Addr::new(198, 18, self.own_subnet.unwrap_or(0), self.number)
    }

    pub(super) fn ipv6(self) -> Ipv6Addr {
        Ipv6Addr::new(
            0xfd00,
            0,
            0,
            self.own_subnet.unwrap_or(0).into(),
            0,
            0,
            0,
            self.number.into(),
        )
    }

    /// Gives a host's interface its addresses and routes.
    pub(super) fn assign(self, interface: &Device) -> Result<()> {
        for (own, router) in self.subnets().zip(self.router().subnets()) {
            interface.add_address(own)?;
            if own.is_ipv4() {
                interface.add_route(subnet(Ipv4Addr::new(224, 0, 0, 0), 4), None)?;
            }
            if self.own_subnet.is_some() {
                interface.add_route(subnet(own.ip(), 0), Some(router.ip()))?;
            }
        }
        Ok(())
    }

    /// Waits until a host's interface, which has a carrier, takes packets for its addresses.
    pub(super) fn await_on(self, interface: &Device) -> Result<()> {
        self.subnets().try_for_each(|own| interface.await_address(own.ip()))
    }

    /// Gives the router its addresses in this host's subnet.
    pub(super) fn assign_router(self, interface: &Device) -> Result<()> {
        self.router().subnets().try_for_each(|address| interface.add_address(address))
    }

    fn router(self) -> Self {
        Self { number: ROUTER_NUMBER, ..self }
    }

    fn subnets(self) -> impl Iterator<Item = IpNetwork> {
        let both = [subnet(self.ipv4(), 24), subnet(self.ipv6(), 64)];
        both.into_iter().filter(move |subnet| self.ip.includes(subnet.ip()))
    }
}

fn subnet(address: impl Into<IpAddr>, prefix: u8) -> IpNetwork {
    IpNetwork::new(address.into(), prefix).expect("the prefix is shorter than the address")
}
