//! Addresses as users write them, which may hold names.

use std::fmt;
use std::io;
use std::net::IpAddr;
use std::str::FromStr;

use super::conversions::ToRcpAddr;
use super::resolved::{Node, RcpAddr};
use crate::Error;
use crate::host_table::parse_mac;

impl FromStr for RcpAddr {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match Written::Text(text).parse()? {
            (Named::Node(node), port) => Ok(Self::on(node, port)),
            _ => Err(bad_address(
                text,
                "give a MAC or IP address, or look the name up with a socket's `resolve`",
            )),
        }
    }
}

/// An address as it was given.
#[derive(Clone, Copy, Debug)]
pub enum Written<'a> {
    Resolved(RcpAddr),
    Text(&'a str),
    HostAndPort(&'a str, u16),
}

/// The host part of an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Named<'a> {
    /// Left out, as for binding.
    Any,
    Node(Node),
    Name(&'a str),
}

impl<'a> Written<'a> {
    pub(crate) fn parse(self) -> Result<(Named<'a>, u16), Error> {
        let (host, port) = match self {
            Self::Resolved(addr) if addr.ip().is_some_and(|ip| ip.is_unspecified()) => {
                return Ok((Named::Any, addr.port()));
            }
            Self::Resolved(addr) => return Ok((Named::Node(addr.node()), addr.port())),
            Self::HostAndPort(host, port) => (host, port),
            Self::Text(text) => {
                let (host, port) = text
                    .trim()
                    .rsplit_once(':')
                    .filter(|(_, port)| !port.ends_with(']'))
                    .unwrap_or((text, ""));
                if host.contains(':') && !host.starts_with('[') {
                    return Err(bad_address(
                        text,
                        "put a MAC or IPv6 address in brackets, as in [02:00:00:00:00:02]:7000",
                    ));
                }
                (
                    host,
                    port.parse().map_err(|_| {
                        bad_address(text, "write HOST:PORT, with a port up to 65535")
                    })?,
                )
            }
        };
        Ok((
            Named::parse(host).ok_or_else(|| {
                bad_address(self, "the host must be a name, a MAC address or an IP address")
            })?,
            port,
        ))
    }
}

/// An address as it was given, in a form that can be kept.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum OwnedAddr {
    Resolved(RcpAddr),
    Text(String),
}

impl OwnedAddr {
    /// All the addresses that `addr` stands for.
    pub fn each(addr: &impl ToRcpAddr) -> Candidates {
        let first = match addr.written() {
            Written::Resolved(addr) => Self::Resolved(addr),
            text => Self::Text(text.to_text()),
        };
        Candidates { first, fallbacks: addr.fallbacks() }
    }

    pub fn written(&self) -> Written<'_> {
        match self {
            Self::Resolved(addr) => Written::Resolved(*addr),
            Self::Text(text) => Written::Text(text),
        }
    }
}

/// Addresses to try in turn.
pub(crate) struct Candidates {
    pub first: OwnedAddr,
    pub fallbacks: Vec<RcpAddr>,
}

impl Candidates {
    /// The first success with any of them, or the last failure.
    pub fn try_each<T>(
        self,
        mut attempt: impl FnMut(&OwnedAddr) -> io::Result<T>,
    ) -> io::Result<T> {
        let (first, fallbacks) = (attempt(&self.first), self.fallbacks.into_iter());
        fallbacks.fold(first, |so_far, it| so_far.or_else(|_| attempt(&OwnedAddr::Resolved(it))))
    }
}

impl Written<'_> {
    /// The same address as text that another thread can keep.
    pub(crate) fn to_text(self) -> String {
        match self {
            Self::HostAndPort(host, port) if host.contains(':') && !host.starts_with('[') => {
                format!("[{host}]:{port}")
            }
            _ => self.to_string(),
        }
    }
}

impl fmt::Display for Written<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Resolved(addr) => addr.fmt(f),
            Self::Text(text) => f.write_str(text),
            Self::HostAndPort(host, port) => write!(f, "{host}:{port}"),
        }
    }
}

impl<'a> Named<'a> {
    fn parse(host: &'a str) -> Option<Self> {
        let bare = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host);
        Some(match (bare.parse::<IpAddr>(), parse_mac(bare)) {
            _ if host.is_empty() => Self::Any,
            _ if host.eq_ignore_ascii_case("localhost") => Self::Node(Node::localhost()),
            (Ok(ip), _) if ip.is_unspecified() => Self::Any,
            (Ok(ip), _) => Self::Node(Node::of_ip(ip)),
            (_, Some(mac)) => Self::Node(Node::of_mac(mac)),
            _ if host
                .contains(|c: char| c.is_whitespace() || c.is_control() || "[]:".contains(c)) =>
            {
                return None;
            }
            _ => Self::Name(host),
        })
    }
}

pub(crate) fn bad_address(address: impl ToString, remedy: &'static str) -> Error {
    Error::BadAddress { address: address.to_string(), remedy }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn literal_addresses_print_as_they_parse() {
        for text in ["[02:00:00:00:00:0a]:7000", "10.0.0.2:1", "[fd00::2]:65535", "localhost:9"] {
            assert_eq!(text.parse::<RcpAddr>().unwrap().to_string(), text);
        }
        assert_eq!("127.0.0.1:9".parse::<RcpAddr>().unwrap().to_string(), "localhost:9");
    }

    #[test]
    fn a_missing_or_unspecified_host_means_any() {
        for text in [":7000", "0.0.0.0:7000", "[::]:7000"] {
            assert_eq!(Written::Text(text).parse().unwrap(), (Named::Any, 7000));
        }
    }

    #[test]
    fn each_mistake_is_named() {
        let remedy = |text| Written::Text(text).parse().unwrap_err().to_string();
        assert!(remedy("node2").contains("HOST:PORT") && remedy("node2:70000").contains("65535"));
        assert!(remedy("[02:00:00:00:00:02]").contains("HOST:PORT"));
        assert!(remedy("02:00:00:00:00:02:7000").contains("brackets"));
        assert!(remedy("[02:00]:7000").contains("MAC address"));
        assert!(remedy("a\x1bb:1").contains("a\\u{1b}b"));
    }
}
