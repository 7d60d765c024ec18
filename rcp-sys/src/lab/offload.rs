//! Turns a device's offloads off: what `ethtool -K` would do.

use std::io;

use nix::sys::socket::SockProtocol;

use super::devices::Device;
use super::error::{Doing, Result};
use super::netlink::{Body, Netlink, attribute};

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

impl Device {
    pub(super) fn turn_off(&self, features: &[&str]) -> Result<()> {
        // A bit that is listed without a value is cleared.
        let bits = features.iter().fold(Body::default(), |bits, feature| {
            let bit = Body::default().with_text(ETHTOOL_A_BITSET_BIT_NAME, feature);
            bits.with_nested(ETHTOOL_A_BITSET_BITS_BIT, bit)
        });
        let device = Body::default().with_text(ETHTOOL_A_HEADER_DEV_NAME, &self.name);
        let wanted = Body::default().with_nested(ETHTOOL_A_BITSET_BITS, bits);
        let request = command(ETHTOOL_MSG_FEATURES_SET)
            .with_nested(ETHTOOL_A_FEATURES_HEADER, device)
            .with_nested(ETHTOOL_A_FEATURES_WANTED, wanted);
        let sent = self.network.run(|| {
            let netlink = Netlink::open(SockProtocol::NetlinkGeneric)?;
            netlink.request(ethtool_family(&netlink)?, 0, request)
        });
        sent.map(drop).doing(format_args!("turn off the offloads of {}", self.name))
    }
}

fn ethtool_family(netlink: &Netlink) -> io::Result<u16> {
    let query = command(libc::CTRL_CMD_GETFAMILY as u8)
        .with_text(libc::CTRL_ATTR_FAMILY_NAME as u16, "ethtool");
    let answer = netlink.request(libc::GENL_ID_CTRL as u16, 0, query)?.concat();
    let attributes = answer.get(size_of::<libc::genlmsghdr>()..).unwrap_or_default();
    attribute(attributes, libc::CTRL_ATTR_FAMILY_ID as u16).ok_or(io::ErrorKind::NotFound.into())
}

fn command(number: u8) -> Body {
    const VERSION: u8 = 1;
    Body::new([number, VERSION, 0, 0])
}
