//! What the kernel says about a network device.

use std::io;

use neli::consts::nl::NlmF;
use neli::consts::rtnl::{Arphrd, Iff, Ifla, IflaInfo, RtAddrFamily, Rtm};
use neli::rtnl::{Ifinfomsg, IfinfomsgBuilder};

use super::netlink::{Netlink, attribute, complete, find};

/// The state of a network device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Device {
    pub index: u32,
    pub name: String,
    pub mac: [u8; 6],
    pub mtu: usize,
    pub is_up: bool,
    pub has_carrier: bool,
    pub is_ethernet: bool,
    pub is_loopback: bool,
    /// The type of a virtual device, such as `bridge`.
    pub kind: String,
    /// The bond or bridge that takes this device's frames.
    pub master: Option<u32>,
    /// The device that a VLAN or the like is built on, or the other end of a veth.
    pub parent: Option<Parent>,
}

/// A device's index, and whether it is in the same namespace as the one that refers to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Parent {
    Beside(u32),
    Elsewhere(u32),
}

impl Device {
    /// Every device of the socket's namespace.
    pub(super) fn all(netlink: &mut Netlink) -> io::Result<Vec<Self>> {
        netlink.request(Rtm::Getlink, NlmF::DUMP, complete(link_message().build()), Self::parse)
    }

    /// Every device of the namespace with this id. That needs `CAP_NET_ADMIN` there.
    pub(super) fn all_in(netlink: &mut Netlink, namespace: i32) -> io::Result<Vec<Self>> {
        let target = [attribute(Ifla::IfNetnsid, namespace)].into_iter().collect();
        let request = complete(link_message().rtattrs(target).build());
        netlink.request(Rtm::Getlink, NlmF::DUMP, request, Self::parse)
    }

    /// Whether it gets its frames from other devices, as a bond, a bridge or a VLAN does.
    pub(crate) fn is_stacked(&self) -> bool {
        !matches!(self.kind.as_str(), "" | "veth" | "tun")
    }

    pub(crate) fn is_veth(&self) -> bool {
        self.kind == "veth"
    }

    pub(crate) fn is_vlan(&self) -> bool {
        self.kind == "vlan"
    }

    pub(crate) fn is_ipvlan(&self) -> bool {
        matches!(self.kind.as_str(), "ipvlan" | "ipvtap")
    }

    pub(super) fn parse(message: &Ifinfomsg) -> Option<Self> {
        // Bridges report on their ports in messages of the same kinds, under their own family.
        if *message.ifi_family() != RtAddrFamily::Unspecified {
            return None;
        }
        let attributes = message.rtattrs().get_attr_handle();
        let number = |kind| attributes.get_attr_payload_as::<u32>(kind).ok();
        let info = attributes.get_nested_attributes(Ifla::Linkinfo).ok();
        let info =
            |kind: IflaInfo| Some(text(info.as_ref()?.get_attribute(kind)?.rta_payload().as_ref()));
        let is_in_vrf = info(IflaInfo::SlaveKind).is_some_and(|kind| kind == "vrf");
        let parent = match number(Ifla::LinkNetnsid) {
            Some(_) => Parent::Elsewhere,
            None => Parent::Beside,
        };
        Some(Self {
            index: *message.ifi_index() as u32,
            name: text(find(message.rtattrs(), Ifla::Ifname)?),
            mac: attributes.get_attr_payload_as(Ifla::Address).unwrap_or_default(),
            mtu: number(Ifla::Mtu)? as usize,
            is_up: message.ifi_flags().contains(Iff::UP),
            has_carrier: message.ifi_flags().contains(Iff::LOWERUP),
            is_ethernet: *message.ifi_type() == Arphrd::Ether,
            is_loopback: *message.ifi_type() == Arphrd::Loopback,
            kind: info(IflaInfo::Kind).unwrap_or_default(),
            // A VRF is a master too, but leaves the device its frames.
            master: number(Ifla::Master).filter(|_| !is_in_vrf),
            parent: number(Ifla::Link).map(parent),
        })
    }
}

/// The start of any request about devices.
pub(crate) fn link_message() -> IfinfomsgBuilder {
    IfinfomsgBuilder::default().ifi_family(RtAddrFamily::Unspecified)
}

/// A device's name need not be UTF-8.
fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned()
}
