//! From what the application wrote to a peer's address.

use std::io;
use std::net::ToSocketAddrs;

use rcp_core::{Addr, Nanos, Port};

use super::binding::Binding;
use crate::addr::{Named, Node, Written, bad_address};
use crate::{LinkKind, RcpAddr};

/// How long the link is asked for a name, unless the peer timeout is shorter.
const NAME_TIMEOUT: Nanos = Nanos::from_secs(3);
const MAX_REMEMBERED: usize = 1 << 16;

impl Binding {
    /// Finds a peer. Only the first use of a name may wait.
    #[inline]
    pub fn resolve(&self, peer: Written<'_>) -> io::Result<RcpAddr> {
        match peer {
            Written::Resolved(addr) => Ok(addr),
            Written::Text(text) => self.resolve_text(text, peer),
            Written::HostAndPort(..) => self.resolve_text(&peer.to_string(), peer),
        }
    }

    #[inline(always)]
    pub fn route(&self, peer: Written<'_>) -> io::Result<Addr> {
        match peer {
            Written::Resolved(addr) => Ok(self.site().route(addr)?),
            _ => Ok(self.site().route(self.resolve(peer)?)?),
        }
    }

    /// Finds a peer if that takes no waiting.
    #[cfg(feature = "tokio")]
    #[inline]
    pub fn resolve_at_once(&self, peer: Written<'_>) -> Option<RcpAddr> {
        match peer {
            Written::Resolved(addr) => Some(addr),
            Written::Text(text) => self.resolved.lock().get(text).copied(),
            Written::HostAndPort(..) => self.resolved.lock().get(&*peer.to_string()).copied(),
        }
    }

    /// Finds a host without asking the link: by its form, as this node, in the table or in DNS.
    pub fn look_up(&self, host: Named<'_>, written: Written<'_>) -> io::Result<Option<Node>> {
        let site = self.site();
        let node = match (host, site.link) {
            (Named::Any, _) => {
                return Err(bad_address(written, "name the peer's host, as in node2:7000").into());
            }
            (Named::Node(node), _) => Some(node),
            (Named::Name(name), _) if self.call()?.is_own_name(name) => Some(site.own),
            (Named::Name(name), Some(LinkKind::Udp)) => {
                // The sending host prefers IPv4 too, so that its answers come from the address dialled.
                let found = (name, 0)
                    .to_socket_addrs()
                    .into_iter()
                    .flatten()
                    .min_by_key(|found| found.is_ipv6());
                found.map(|found| Node::of_ip(found.ip()))
            }
            (Named::Name(name), Some(_)) => self.choices.hosts.mac_of(name).map(Node::of_mac),
            (Named::Name(_), None) => {
                return Err(bad_address(
                    written,
                    "a socket bound to localhost reaches only localhost, so bind `:PORT` instead",
                )
                .into());
            }
        };
        Ok(node.map(|node| site.canonical(node)))
    }

    fn resolve_text(&self, text: &str, written: Written<'_>) -> io::Result<RcpAddr> {
        if let Some(addr) = self.resolved.lock().get(text) {
            return Ok(*addr);
        }
        let (host, port) = written.parse()?;
        let node = match (self.look_up(host, written)?, host) {
            (Some(node), _) => node,
            (None, Named::Name(name)) => {
                let host = self
                    .call()?
                    .ask_for(name, NAME_TIMEOUT.min(self.choices.protocol.peer_timeout))?;
                self.site().show(Addr { host, port: Port(port) }).node
            }
            (None, _) => unreachable!("only a name can be unknown"),
        };
        let mut resolved = self.resolved.lock();
        if resolved.len() >= MAX_REMEMBERED {
            resolved.clear();
        }
        resolved.insert(text.into(), RcpAddr { node, port });
        Ok(RcpAddr { node, port })
    }
}
