//! Network devices with their addresses and routes: what `ip` would do.

use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use neli::consts::nl::NlmF;
use neli::consts::rtnl::{
    Ifa, IfaF, Iff, Ifla, IflaInfo, Nda, Nud, RtAddrFamily, RtScope, RtTable, Rta, Rtm, Rtn, Rtprot,
};
use neli::rtnl::{
    Ifaddrmsg, IfaddrmsgBuilder, Ifinfomsg, IfinfomsgBuilder, NdmsgBuilder, Rtattr, Rtmsg,
};
use neli::types::Buffer;
use pnet::ipnetwork::IpNetwork;
use pnet::util::MacAddr;
use zerocopy::FromBytes;

use super::error::{Doing, Result};
use super::network::Network;
use crate::interface::device::link_message;
use crate::interface::netlink::{Payload, attribute, complete, find};
use crate::interface::routes::route_message;

const VETH_INFO_PEER: u16 = 1;
const IFLA_BR_MCAST_SNOOPING: u16 = 23;

type LinkAttribute = Rtattr<Ifla, Buffer>;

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
        let end = |device: &Self| vec![device.namespace(), attribute(Ifla::Mtu, mtu)];
        let peer = complete(peer.message(end(peer)).build());
        self.create("veth", self, end(self), vec![attribute(VETH_INFO_PEER, peer)])
    }

    /// A bridge that floods multicast, as switches do with what is not IP.
    pub(super) fn create_bridge(&self) -> Result<()> {
        self.create("bridge", self, vec![], vec![attribute(IFLA_BR_MCAST_SNOOPING, 0u8)])
    }

    pub(super) fn create_macvlan(&self, parent: &Self) -> Result<()> {
        let link = vec![self.namespace(), attribute(Ifla::Link, parent.index()?)];
        self.create("macvlan", parent, link, vec![])
    }

    /// A device that gives frames back where they came from, after a queue of its own.
    pub(super) fn create_ifb(&self) -> Result<()> {
        self.create("ifb", self, vec![], vec![])
    }

    pub(super) fn remove(&self) -> Result<()> {
        self.change("remove", Rtm::Dellink, complete(self.message(vec![]).build()))
    }

    pub(super) fn set_up(&self, up: bool) -> Result<()> {
        let link = self.message(vec![]);
        self.change(
            "switch",
            Rtm::Setlink,
            complete(if up { link.up() } else { link.down() }.build()),
        )
    }

    pub(super) fn set_mtu(&self, mtu: u32) -> Result<()> {
        self.set("set the MTU of", attribute(Ifla::Mtu, mtu))
    }

    pub(super) fn set_mac(&self, mac: MacAddr) -> Result<()> {
        self.set("set the MAC of", attribute(Ifla::Address, mac.octets()))
    }

    pub(super) fn attach_to(&self, bridge: &Self) -> Result<()> {
        self.set("attach", attribute(Ifla::Master, bridge.index()?))
    }

    pub(super) fn add_address(&self, address: IpNetwork) -> Result<()> {
        self.add("add an address to", Rtm::Newaddr, self.address_message(address)?)
    }

    pub(super) fn remove_address(&self, address: IpNetwork) -> Result<()> {
        self.change("remove an address from", Rtm::Deladdr, self.address_message(address)?)
    }

    fn address_message(&self, address: IpNetwork) -> Result<Ifaddrmsg> {
        let local = attribute(Ifa::Local, octets(address.ip()));
        let broadcast =
            address.is_ipv4().then(|| attribute(Ifa::Broadcast, octets(address.broadcast())));
        let message = IfaddrmsgBuilder::default()
            .ifa_family(family(address.ip()))
            .ifa_prefixlen(address.prefix())
            .ifa_flags(IfaF::NODAD)
            .ifa_scope(RtScope::Universe)
            .ifa_index(self.index()? as u32)
            .rtattrs([local].into_iter().chain(broadcast).collect());
        Ok(complete(message.build()))
    }

    pub(super) fn add_route(&self, to: IpNetwork, gateway: Option<IpAddr>) -> Result<()> {
        let way = [attribute(Rta::Dst, octets(to.network())), attribute(Rta::Oif, self.index()?)];
        let via = gateway.map(|gateway| attribute(Rta::Gateway, octets(gateway)));
        let message = route_message()
            .rtm_family(family(to.network()))
            .rtm_dst_len(to.prefix())
            .rtm_table(RtTable::Main)
            .rtm_protocol(Rtprot::Static)
            .rtm_scope(if gateway.is_some() { RtScope::Universe } else { RtScope::Link })
            .rtm_type(Rtn::Unicast)
            .rtattrs(way.into_iter().chain(via).collect());
        self.add("add a route to", Rtm::Newroute, complete(message.build()))
    }

    pub(super) fn forget_neighbour(&self, address: IpAddr) -> Result<()> {
        let message = NdmsgBuilder::default()
            .ndm_family(family(address))
            .ndm_index(self.index()?)
            .ndm_state(Nud::empty())
            .ndm_type(Rtn::Unspec)
            .rtattrs([attribute(Nda::Dst, octets(address))].into_iter().collect());
        self.change("remove a neighbour of", Rtm::Delneigh, complete(message.build()))
    }

    pub(super) fn index(&self) -> Result<i32> {
        self.read(|link| Some(*link.ifi_index()))
    }

    pub(super) fn is_up(&self) -> Result<bool> {
        self.has_flag(Iff::UP)
    }

    pub(super) fn traffic(&self) -> Result<Traffic> {
        self.read(|link| {
            Some(Traffic::read_from_prefix(find(link.rtattrs(), Ifla::Stats64)?).ok()?.0)
        })
    }

    /// Waits until frames pass. The kernel acts on a new carrier up to a second late.
    pub(super) fn await_carrier(&self) -> Result<()> {
        self.await_start(|| self.has_flag(Iff::RUNNING))
    }

    /// Waits until packets for one of its addresses are delivered. For IPv6 the kernel adds that
    /// route later, when it already answers its neighbours.
    pub(super) fn await_address(&self, address: IpAddr) -> Result<()> {
        let query = route_message()
            .rtm_family(family(address))
            .rtm_dst_len(IpNetwork::from(address).prefix())
            .rtattrs([attribute(Rta::Dst, octets(address))].into_iter().collect());
        let (query, kind) = (complete(query.build()), |route: &Rtmsg| Some(*route.rtm_type()));
        self.await_start(|| {
            let found = self.request("route to", Rtm::Getroute, NlmF::empty(), query.clone(), kind);
            Ok(found.is_ok_and(|kinds| kinds == [Rtn::Local]))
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

    /// Asks the device's namespace. `action` is for an error, and precedes the device's name.
    pub(super) fn request<P: Payload, T>(
        &self,
        action: &str,
        kind: Rtm,
        flags: NlmF,
        payload: P,
        parse: impl Fn(&P) -> Option<T>,
    ) -> Result<Vec<T>> {
        let answers = self.network.netlink.lock().request(kind, flags, payload, parse);
        answers.doing(format_args!("{action} {}", self.name))
    }

    /// Adds an object, or replaces the one that is there.
    pub(super) fn add(&self, action: &str, kind: Rtm, payload: impl Payload) -> Result<()> {
        self.request(action, kind, NlmF::CREATE | NlmF::REPLACE, payload, |_| Some(())).map(drop)
    }

    fn change(&self, action: &str, kind: Rtm, payload: impl Payload) -> Result<()> {
        self.request(action, kind, NlmF::empty(), payload, |_| Some(())).map(drop)
    }

    fn set(&self, action: &str, setting: LinkAttribute) -> Result<()> {
        self.change(action, Rtm::Setlink, complete(self.message(vec![setting]).build()))
    }

    /// The request goes to the namespace of `beside`, in which any index in `link` counts.
    fn create(
        &self,
        kind: &str,
        beside: &Self,
        mut link: Vec<LinkAttribute>,
        data: Vec<Rtattr<u16, Buffer>>,
    ) -> Result<()> {
        let info = vec![attribute(IflaInfo::Kind, kind), attribute(IflaInfo::Data, data)];
        link.push(attribute(Ifla::Linkinfo, info));
        let action = format!("use the kernel module {kind} for");
        let link = complete(self.message(link).build());
        beside.request(&action, Rtm::Newlink, NlmF::CREATE, link, |_| Some(())).map(drop)
    }

    fn has_flag(&self, flag: Iff) -> Result<bool> {
        self.read(|link| Some(link.ifi_flags().contains(flag)))
    }

    fn read<T>(&self, field: impl Fn(&Ifinfomsg) -> Option<T>) -> Result<T> {
        let query = complete(self.message(vec![]).build());
        let found = self.request("find", Rtm::Getlink, NlmF::empty(), query, field)?.pop();
        found.ok_or(io::ErrorKind::InvalidData).doing(format_args!("read {}", self.name))
    }

    /// A message that names the device.
    fn message(&self, attributes: Vec<LinkAttribute>) -> IfinfomsgBuilder {
        let name = attribute(Ifla::Ifname, self.name.as_str());
        link_message().rtattrs([name].into_iter().chain(attributes).collect())
    }

    fn namespace(&self) -> LinkAttribute {
        attribute(Ifla::NetNsFd, self.network.namespaces.network.as_raw_fd())
    }
}

fn family(address: IpAddr) -> RtAddrFamily {
    if address.is_ipv4() { RtAddrFamily::Inet } else { RtAddrFamily::Inet6 }
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}
