//! Network devices with their addresses and routes: what `ip` would do.

use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use pnet::ipnetwork::IpNetwork;
use pnet::util::MacAddr;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::error::{Doing, Result};
use super::netlink::{Body, CREATE, attribute};
use super::network::Network;

const VETH_INFO_PEER: u16 = 1;
const IFLA_BR_MCAST_SNOOPING: u16 = 23;

/// The kernel's `ifinfomsg`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct LinkHeader {
    family_and_type: u32,
    index: u32,
    flags: u32,
    changed_flags: u32,
}

/// The kernel's counts for a host's interface. They include the Ethernet header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes)]
#[repr(C)] // The start of the kernel's `rtnl_link_stats64`.
#[non_exhaustive]
pub struct Traffic {
    /// Frames that came in.
    pub frames_received: u64,
    /// Frames that went out.
    pub frames_sent: u64,
    /// Bytes that came in.
    pub bytes_received: u64,
    /// Bytes that went out.
    pub bytes_sent: u64,
}

/// The name of a device in a network. The `create_*` methods bring the device into being, down.
#[derive(Clone, Debug)]
pub(super) struct Device {
    pub(super) network: Arc<Network>,
    pub(super) name: String,
}

impl Device {
    pub(super) fn new(network: &Arc<Network>, name: impl Into<String>) -> Self {
        Self { network: network.clone(), name: name.into() }
    }

    pub(super) fn create_veth(&self, peer: &Self, mtu: u32) -> Result<()> {
        let end = |device: &Self| device.placed().with(libc::IFLA_MTU, &mtu);
        self.create("veth", end(self), Body::default().with_nested(VETH_INFO_PEER, end(peer)))
    }

    /// A bridge that floods multicast, as switches do with what is not IP.
    pub(super) fn create_bridge(&self) -> Result<()> {
        self.create("bridge", self.named(), Body::default().with(IFLA_BR_MCAST_SNOOPING, &0u8))
    }

    pub(super) fn create_macvlan(&self, parent: &Self) -> Result<()> {
        let link = self.placed().with(libc::IFLA_LINK, &parent.index()?);
        parent.create("macvlan", link, Body::default())
    }

    /// A device that gives frames back where they came from, after a queue of its own.
    pub(super) fn create_ifb(&self) -> Result<()> {
        self.create("ifb", self.named(), Body::default())
    }

    pub(super) fn remove(&self) -> Result<()> {
        self.request("remove", libc::RTM_DELLINK, 0, self.named()).map(drop)
    }

    pub(super) fn set_up(&self, up: bool) -> Result<()> {
        let changed_flags = libc::IFF_UP as u32;
        let flags = if up { changed_flags } else { 0 };
        let header = LinkHeader { flags, changed_flags, ..LinkHeader::default() };
        self.change("switch", Body::new(header).with_text(libc::IFLA_IFNAME, &self.name))
    }

    pub(super) fn set_mtu(&self, mtu: u32) -> Result<()> {
        self.change("set the MTU of", self.named().with(libc::IFLA_MTU, &mtu))
    }

    pub(super) fn set_mac(&self, mac: MacAddr) -> Result<()> {
        self.change("set the MAC of", self.named().with(libc::IFLA_ADDRESS, &mac.octets()))
    }

    pub(super) fn attach_to(&self, bridge: &Self) -> Result<()> {
        self.change("attach", self.named().with(libc::IFLA_MASTER, &bridge.index()?))
    }

    pub(super) fn add_address(&self, address: IpNetwork) -> Result<()> {
        let (family, octets) = family_and_octets(address.ip());
        let flags = libc::IFA_F_NODAD as u8;
        let fixed = [[family, address.prefix(), flags, 0], self.index()?.to_ne_bytes()];
        let mut body = Body::new(fixed).with(libc::IFA_LOCAL, octets.as_slice());
        if let IpNetwork::V4(subnet) = address {
            body = body.with(libc::IFA_BROADCAST, &subnet.broadcast().octets());
        }
        self.request("add an address to", libc::RTM_NEWADDR, CREATE, body).map(drop)
    }

    pub(super) fn add_route(&self, to: IpNetwork, gateway: Option<IpAddr>) -> Result<()> {
        let (family, octets) = family_and_octets(to.network());
        let scope = if gateway.is_some() { libc::RT_SCOPE_UNIVERSE } else { libc::RT_SCOPE_LINK };
        let kind = [libc::RT_TABLE_MAIN, libc::RTPROT_STATIC, scope, libc::RTN_UNICAST];
        let mut body = Body::new([[family, to.prefix(), 0, 0], kind, [0; 4]])
            .with(libc::RTA_DST, octets.as_slice())
            .with(libc::RTA_OIF, &self.index()?);
        if let Some(gateway) = gateway {
            body = body.with(libc::RTA_GATEWAY, family_and_octets(gateway).1.as_slice());
        }
        self.request("add a route to", libc::RTM_NEWROUTE, CREATE, body).map(drop)
    }

    pub(super) fn forget_neighbour(&self, address: IpAddr) -> Result<()> {
        let (family, octets) = family_and_octets(address);
        let body = Body::new([[family, 0, 0, 0], self.index()?.to_ne_bytes(), [0; 4]])
            .with(libc::NDA_DST, octets.as_slice());
        self.request("remove a neighbour of", libc::RTM_DELNEIGH, 0, body).map(drop)
    }

    pub(super) fn index(&self) -> Result<u32> {
        Ok(self.describe()?.0.index)
    }

    pub(super) fn is_up(&self) -> Result<bool> {
        Ok(self.describe()?.0.flags & libc::IFF_UP as u32 != 0)
    }

    pub(super) fn traffic(&self) -> Result<Traffic> {
        let traffic = attribute(&self.describe()?.1, libc::IFLA_STATS64);
        traffic.ok_or(io::ErrorKind::InvalidData).doing("read the counters")
    }

    /// Waits until frames pass. The kernel acts on a new carrier up to a second late.
    pub(super) fn await_carrier(&self) -> Result<()> {
        self.await_start(|| Ok(self.describe()?.0.flags & libc::IFF_RUNNING as u32 != 0))
    }

    /// Waits until packets for one of its addresses are delivered. For IPv6 the kernel adds that
    /// route later, when it already answers its neighbours.
    pub(super) fn await_address(&self, address: IpAddr) -> Result<()> {
        const ROUTE_TYPE_OFFSET: usize = 7;
        let (family, octets) = family_and_octets(address);
        self.await_start(|| {
            let query = Body::new([[family, 8 * octets.len() as u8, 0, 0], [0; 4], [0; 4]])
                .with(libc::RTA_DST, octets.as_slice());
            let route = self.network.netlink.request(libc::RTM_GETROUTE, 0, query);
            Ok(route
                .is_ok_and(|route| route.concat().get(ROUTE_TYPE_OFFSET) == Some(&libc::RTN_LOCAL)))
        })
    }

    fn await_start(&self, has_started: impl Fn() -> Result<bool>) -> Result<()> {
        let deadline = Instant::now() + Duration::from_secs(10);
        while !has_started()? {
            if Instant::now() > deadline {
                return Err(io::ErrorKind::TimedOut).doing(format_args!("start {}", self.name));
            }
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    pub(super) fn request(
        &self,
        action: &str,
        kind: u16,
        flags: i32,
        body: Body,
    ) -> Result<Vec<Vec<u8>>> {
        let answers = self.network.netlink.request(kind, flags, body);
        answers.doing(format_args!("{action} {}", self.name))
    }

    fn create(&self, kind: &str, link: Body, data: Body) -> Result<()> {
        let info = Body::default().with_text(libc::IFLA_INFO_KIND, kind);
        let link =
            link.with_nested(libc::IFLA_LINKINFO, info.with_nested(libc::IFLA_INFO_DATA, data));
        let action = format!("use the kernel module {kind} for");
        self.request(&action, libc::RTM_NEWLINK, libc::NLM_F_CREATE, link).map(drop)
    }

    fn change(&self, action: &str, body: Body) -> Result<()> {
        self.request(action, libc::RTM_SETLINK, 0, body).map(drop)
    }

    /// The device's header and attributes.
    fn describe(&self) -> Result<(LinkHeader, Vec<u8>)> {
        let answer = self.request("find", libc::RTM_GETLINK, 0, self.named())?.concat();
        let parts = LinkHeader::read_from_prefix(&answer).map_err(|_| io::ErrorKind::InvalidData);
        parts.map(|(header, attributes)| (header, attributes.to_vec())).doing("read a device")
    }

    fn named(&self) -> Body {
        Body::new(LinkHeader::default()).with_text(libc::IFLA_IFNAME, &self.name)
    }

    fn placed(&self) -> Body {
        self.named().with(libc::IFLA_NET_NS_FD, &self.network.namespaces.network.as_raw_fd())
    }
}

fn family_and_octets(address: IpAddr) -> (u8, Vec<u8>) {
    match address {
        IpAddr::V4(address) => (libc::AF_INET as u8, address.octets().into()),
        IpAddr::V6(address) => (libc::AF_INET6 as u8, address.octets().into()),
    }
}
