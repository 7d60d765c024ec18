//! An address that needs no look-up.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

use pnet::util::MacAddr;
use rcp_core::Host;

use crate::link::{LOCAL, NETWORK, Scope, host_of, ip_of};

/// A host in the form that its link uses, and how to read that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Node {
    Mac(Host),
    Ip(Host),
    Local(Host),
}

impl Node {
    pub fn localhost() -> Self {
        Self::Local(Scope::LOCALHOST.host())
    }

    pub fn of_mac(mac: [u8; 6]) -> Self {
        Self::Mac(Host::new(NETWORK, &mac))
    }

    pub fn of_ip(ip: IpAddr) -> Self {
        if ip.to_canonical().is_loopback() { Self::localhost() } else { Self::Ip(host_of(ip)) }
    }

    pub fn ip(self) -> Option<IpAddr> {
        if let Self::Ip(host) = self { Some(ip_of(host)) } else { None }
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (*self, self.ip()) {
            (_, Some(IpAddr::V4(ip))) => ip.fmt(f),
            (_, Some(IpAddr::V6(ip))) => write!(f, "[{ip}]"),
            (Self::Mac(Host { bytes: [a, b, c, d, e, g, ..], .. }), _) => {
                write!(f, "[{}]", MacAddr(a, b, c, d, e, g))
            }
            _ => f.write_str("localhost"),
        }
    }
}

/// The address of a socket: what `SocketAddr` is to `std::net`.
///
/// It parses from the forms that need no lookup: `[02:00:00:00:00:02]:7000`, `10.0.0.2:7000` and
/// `localhost:7000`. A socket's `resolve` also takes names.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(C)]
pub struct RcpAddr {
    bytes: [u8; 16],
    /// The kind of node, its link's port and the port, from the high bits down. As separate fields,
    /// they would stall each copy of a new address, which every send and receive notices.
    rest: u64,
}

const MAC: u64 = 0;
const IP: u64 = 1;
const LOCAL_HOST: u64 = 2;

impl RcpAddr {
    /// The address with this IP address and port. Every loopback address means `localhost`.
    pub fn new(ip: IpAddr, port: u16) -> Self {
        Self::on(Node::of_ip(ip), port)
    }

    #[inline(always)]
    pub(crate) fn on(node: Node, port: u16) -> Self {
        let (kind, Host { bytes, link_port, .. }) = match node {
            Node::Mac(host) => (MAC, host),
            Node::Ip(host) => (IP, host),
            Node::Local(host) => (LOCAL_HOST, host),
        };
        Self { bytes, rest: kind << 32 | u64::from(link_port) << 16 | u64::from(port) }
    }

    #[inline(always)]
    pub(crate) fn node(&self) -> Node {
        let host =
            |link| Host { bytes: self.bytes, link, lane: 0, link_port: (self.rest >> 16) as u16 };
        match self.rest >> 32 {
            MAC => Node::Mac(host(NETWORK)),
            IP => Node::Ip(host(NETWORK)),
            _ => Node::Local(host(LOCAL)),
        }
    }

    /// The host's IP address, unless it is known by its MAC address. `localhost` has 127.0.0.1.
    pub fn ip(&self) -> Option<IpAddr> {
        if self.is_local() { Some(Ipv4Addr::LOCALHOST.into()) } else { self.node().ip() }
    }

    /// The port.
    #[inline]
    pub fn port(&self) -> u16 {
        self.rest as u16
    }

    /// Changes the port.
    pub fn set_port(&mut self, port: u16) {
        *self = self.with_port(port);
    }

    /// Another port of the same host.
    #[inline]
    #[must_use]
    pub fn with_port(self, port: u16) -> Self {
        Self { rest: self.rest & !u64::from(u16::MAX) | u64::from(port), ..self }
    }

    /// Whether the host is `localhost`.
    pub fn is_local(&self) -> bool {
        matches!(self.node(), Node::Local(_))
    }
}

impl fmt::Display for RcpAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}:{}", self.node(), self.port()))
    }
}

impl fmt::Debug for RcpAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
