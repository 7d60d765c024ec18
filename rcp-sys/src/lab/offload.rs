//! Turns a device's offloads off: what `ethtool -K` would do.

use std::io;

use neli::consts::genl::{CtrlAttr, CtrlCmd};
use neli::consts::nl::{GenlId, NlmF};
use neli::genl::{AttrTypeBuilder, Genlmsghdr, GenlmsghdrBuilder, Nlattr, NlattrBuilder};
use neli::types::Buffer;
use nix::sys::socket::SockProtocol;

use super::devices::Device;
use super::error::{Doing, Result};
use crate::interface::netlink::{Netlink, complete};

/// With these a veth carries 64 KiB of TCP or UDP as one frame.
pub(super) const SEGMENTATION: &[&str] = &[
    "tx-tcp-segmentation",
    "tx-tcp6-segmentation",
    "tx-tcp-ecn-segmentation",
    "tx-tcp-mangleid-segmentation",
    "tx-udp-segmentation",
];
/// With this a veth leaves IP checksums unwritten.
pub(super) const CHECKSUMS: &[&str] = &["tx-checksum-ip-generic"];

const ETHTOOL_MSG_FEATURES_SET: u8 = 12;
const ETHTOOL_A_FEATURES_HEADER: u16 = 1;
const ETHTOOL_A_FEATURES_WANTED: u16 = 3;
const ETHTOOL_A_HEADER_DEV_NAME: u16 = 2;
const ETHTOOL_A_BITSET_BITS: u16 = 3;
const ETHTOOL_A_BITSET_BITS_BIT: u16 = 1;
const ETHTOOL_A_BITSET_BIT_NAME: u16 = 2;

pub(super) fn turn_off(device: &Device, features: &[&str]) -> Result<()> {
    // A bit that is listed without a value is cleared.
    let bit = |&name| nested(ETHTOOL_A_BITSET_BITS_BIT, [plain(ETHTOOL_A_BITSET_BIT_NAME, name)]);
    let bits = nested(ETHTOOL_A_BITSET_BITS, features.iter().map(bit));
    let name = plain(ETHTOOL_A_HEADER_DEV_NAME, &device.name);
    let attributes =
        [nested(ETHTOOL_A_FEATURES_HEADER, [name]), nested(ETHTOOL_A_FEATURES_WANTED, [bits])];
    let request = command(ETHTOOL_MSG_FEATURES_SET, attributes);
    let sent = device.network.run(|| {
        let mut netlink = Netlink::open(SockProtocol::NetlinkGeneric, 0)?;
        let family = ethtool_family(&mut netlink)?;
        netlink.request(family, NlmF::empty(), request, |_| Some(()))
    });
    sent.map(drop).doing(format_args!("turn off the offloads of {}", device.name))
}

fn ethtool_family(netlink: &mut Netlink) -> io::Result<u16> {
    let query = command(CtrlCmd::Getfamily.into(), [plain(CtrlAttr::FamilyName.into(), "ethtool")]);
    let mut found = netlink.request(GenlId::Ctrl, NlmF::empty(), query, |family| {
        family.attrs().get_attr_handle().get_attr_payload_as(CtrlAttr::FamilyId.into()).ok()
    })?;
    found.pop().ok_or(io::ErrorKind::NotFound.into())
}

type Attribute = Nlattr<u16, Buffer>;

fn command(number: u8, attributes: impl IntoIterator<Item = Attribute>) -> Genlmsghdr<u8, u16> {
    let attributes = attributes.into_iter().collect();
    complete(GenlmsghdrBuilder::default().cmd(number).version(1).attrs(attributes).build())
}

fn plain(kind: u16, text: &str) -> Attribute {
    complete(NlattrBuilder::default().nla_type(kind.into()).nla_payload(text).build())
}

fn nested(kind: u16, inner: impl IntoIterator<Item = Attribute>) -> Attribute {
    let kind = complete(AttrTypeBuilder::default().nla_type(kind).nla_nested(true).build());
    complete(NlattrBuilder::default().nla_type(kind).nla_payload(Vec::from_iter(inner)).build())
}
