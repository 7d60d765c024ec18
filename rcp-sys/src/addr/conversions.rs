//! The types that can stand for an address.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6};
use std::rc::Rc;
use std::sync::Arc;

use super::resolved::RcpAddr;
use super::spec::Written;

/// Something that names a socket: what `ToSocketAddrs` is to `std::net`. It has all of that
/// trait's types, and [`RcpAddr`] and slices of those.
///
/// Text is `HOST:PORT`. HOST is a node's name, a MAC address in brackets, `localhost`, an IP
/// address or a DNS name. To bind, leave HOST out: `:7000`, or `:0` for any port.
///
/// Given a slice, `bind` and `connect` try each address in turn, and a send takes the first.
pub trait ToRcpAddr {
    /// The first address.
    #[doc(hidden)]
    fn written(&self) -> Written<'_>;

    /// The addresses that follow the first.
    #[doc(hidden)]
    fn fallbacks(&self) -> Vec<RcpAddr> {
        Vec::new()
    }
}

impl From<SocketAddr> for RcpAddr {
    fn from(addr: SocketAddr) -> Self {
        Self::new(addr.ip(), addr.port())
    }
}

impl From<SocketAddrV4> for RcpAddr {
    fn from(addr: SocketAddrV4) -> Self {
        SocketAddr::from(addr).into()
    }
}

impl From<SocketAddrV6> for RcpAddr {
    fn from(addr: SocketAddrV6) -> Self {
        SocketAddr::from(addr).into()
    }
}

impl<I: Into<IpAddr>> From<(I, u16)> for RcpAddr {
    fn from(addr: (I, u16)) -> Self {
        SocketAddr::from(addr).into()
    }
}

macro_rules! from_literal {
    ($($addr:ty),*) => {$(
        impl ToRcpAddr for $addr {
            #[inline]
            fn written(&self) -> Written<'_> {
                Written::Resolved(RcpAddr::from(*self))
            }
        }
    )*};
}

from_literal!(RcpAddr, SocketAddr, SocketAddrV4, SocketAddrV6);

macro_rules! from_slice {
    ($($addr:ty),*) => {$(
        impl ToRcpAddr for [$addr] {
            fn written(&self) -> Written<'_> {
                // No address parses from this, and the error shows it.
                self.first().map_or(Written::Text("[]"), ToRcpAddr::written)
            }

            fn fallbacks(&self) -> Vec<RcpAddr> {
                self.iter().skip(1).map(|&addr| addr.into()).collect()
            }
        }
    )*};
}

from_slice!(RcpAddr, SocketAddr);

impl ToRcpAddr for str {
    fn written(&self) -> Written<'_> {
        Written::Text(self)
    }
}

impl ToRcpAddr for String {
    fn written(&self) -> Written<'_> {
        Written::Text(self)
    }
}

impl<H: ToHost> ToRcpAddr for (H, u16) {
    fn written(&self) -> Written<'_> {
        self.0.with_port(self.1)
    }
}

impl<T: ToRcpAddr + ?Sized> ToRcpAddr for &T {
    #[inline]
    fn written(&self) -> Written<'_> {
        (**self).written()
    }

    fn fallbacks(&self) -> Vec<RcpAddr> {
        (**self).fallbacks()
    }
}

/// The host in a pair of a host and a port: a string or an IP address.
pub trait ToHost {
    fn with_port(&self, port: u16) -> Written<'_>;
}

macro_rules! host_from_ip {
    ($($ip:ty),*) => {$(
        impl ToHost for $ip {
            fn with_port(&self, port: u16) -> Written<'_> {
                Written::Resolved((*self, port).into())
            }
        }
    )*};
}

host_from_ip!(IpAddr, Ipv4Addr, Ipv6Addr);

// Rust allows no blanket for `AsRef<str>` beside the IP addresses.
macro_rules! host_from_text {
    ($($text:ty),*) => {$(
        impl ToHost for $text {
            fn with_port(&self, port: u16) -> Written<'_> {
                Written::HostAndPort(self, port)
            }
        }
    )*};
}

host_from_text!(str, String, Box<str>, Cow<'_, str>, Rc<str>, Arc<str>);

impl<H: ToHost + ?Sized> ToHost for &H {
    fn with_port(&self, port: u16) -> Written<'_> {
        (**self).with_port(port)
    }
}

#[cfg(test)]
mod tests {
    use super::super::Named;
    use super::*;

    #[track_caller]
    fn assert_means(addr: impl ToRcpAddr, text: &str) {
        assert_eq!(addr.written().parse().unwrap(), text.written().parse().unwrap());
    }

    #[test]
    fn every_type_of_to_socket_addrs_means_what_its_text_does() {
        let (v4, v6) = (Ipv4Addr::new(10, 0, 0, 2), Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 2));
        assert_means((v4, 1), "10.0.0.2:1");
        assert_means((v6, 2), "[fd00::2]:2");
        assert_means((IpAddr::from(v4), 3), "10.0.0.2:3");
        assert_means(SocketAddrV4::new(v4, 4), "10.0.0.2:4");
        assert_means(SocketAddrV6::new(v6, 5, 0, 0), "[fd00::2]:5");
        assert_means(SocketAddr::from((v4, 6)), "10.0.0.2:6");
        assert_means(RcpAddr::from(([127, 0, 0, 1], 7)), "localhost:7");
        assert_means(("fd00::2", 8), "[fd00::2]:8");
        assert_means((String::from("node2"), 9), "node2:9");
        assert_means((&Arc::<str>::from("node2"), 10), "node2:10");
        assert_eq!((Ipv4Addr::UNSPECIFIED, 0).written().parse().unwrap(), (Named::Any, 0));
    }

    #[test]
    fn only_a_mac_address_has_no_ip_address() {
        let ip = |text: &str| text.parse::<RcpAddr>().unwrap().ip().map(|ip| ip.to_string());
        assert_eq!(ip("[fd00::2]:1").unwrap(), "fd00::2");
        assert_eq!(ip("localhost:1").unwrap(), "127.0.0.1");
        assert_eq!(ip("[02:00:00:00:00:02]:1"), None);
    }

    #[test]
    fn a_slice_keeps_its_order_and_an_empty_one_is_an_error() {
        let addrs = [1, 2, 3].map(|port| SocketAddr::from(([10, 0, 0, 2], port)));
        assert_means(&addrs[..], "10.0.0.2:1");
        assert_eq!(addrs[..].fallbacks(), [addrs[1].into(), addrs[2].into()]);
        assert!(addrs[..0].written().parse().unwrap_err().to_string().contains("HOST:PORT"));
    }
}
