//! Racks: the nodes of one subnet, among which multicast may pass though it does not reach them.

use std::net::IpAddr;

use nix::ifaddrs::getifaddrs;
use nix::sys::socket::SockaddrStorage;
use rcp_sys::Config;
use serde::{Deserialize, Serialize};

use crate::addresses::own_interface;
use crate::cast::protocol::{RackId, TransferId, group_name};

/// Where a node is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Site {
    pub ip: IpAddr,
    netmask: IpAddr,
}

impl Site {
    /// That of the interface which RCP uses, if it has an address. IPv4 is preferred.
    pub fn of_this_node(config: &Config) -> Option<Self> {
        let interface = own_interface(config)?;
        let own = getifaddrs().ok()?.filter(|it| it.interface_name == interface.name);
        let sites =
            own.filter_map(|it| Some(Self { ip: ip(it.address?)?, netmask: ip(it.netmask?)? }));
        let is_routable =
            |it: &Self| !matches!(it.ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        sites.filter(is_routable).min_by_key(|it| it.ip.is_ipv6())
    }

    /// The same for every site of its subnet.
    pub fn rack(&self) -> RackId {
        let bits = |ip| match ip {
            IpAddr::V4(ip) => ip.to_bits().into(),
            IpAddr::V6(ip) => ip.to_bits(),
        };
        RackId(bits(self.ip) & bits(self.netmask))
    }
}

fn ip(address: SockaddrStorage) -> Option<IpAddr> {
    let v4 = address.as_sockaddr_in().map(|it| it.ip().into());
    v4.or(address.as_sockaddr_in6().map(|it| it.ip().into()))
}

/// The group in which a rack is fed.
pub fn rack_group(transfer: TransferId, RackId(rack): RackId) -> String {
    group_name(&format!("{}/{rack:x}", hex::encode(&transfer.0[..8])))
}
