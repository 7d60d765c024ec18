//! Which links a worker opens, and how addresses map onto them.

use std::io;
use std::net::{IpAddr, ToSocketAddrs};
use std::num::NonZeroU32;

use rcp_core::names::Addressing;
use rcp_core::{Addr, Host, Port};

use super::{Confinement, LOCAL, Link, LocalLink, PacketLink, Scope, UdpLink, XdpLink, ip_of};
use crate::addr::{Named, Node, Written, bad_address};
use crate::config::Choices;
use crate::interface::all_ips;
use crate::namespace::Namespace;
use crate::wording::Wording;
use crate::{Error, Interface, LinkKind, RcpAddr, open_files};

const ONLY_LOCALHOST: &str =
    "a socket bound to localhost reaches only localhost, so bind `:PORT` instead";

pub(crate) const NOT_OWN: &str = "it is not this node's, so bind `:PORT`";

const NEEDS_UDP: Wording = Wording {
    library: "give a node's name or MAC address, or use `Config::link(LinkKind::Udp)` or RCP_LINK=udp",
    command: "give a node's name or MAC address, or use --link udp",
};

const ON_OTHER_INTERFACE: Wording = Wording {
    library: "it is not on the interface that `Config::interface` or RCP_INTERFACE names, so change either",
    command: "it is not on the interface that --interface or RCP_INTERFACE names, so change either",
};

/// Whom a socket must be able to talk to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    /// This host alone, which takes no interface and no privilege.
    Localhost,
    Network,
    /// Those who talk to this address of the host, on the UDP link.
    At(IpAddr),
}

#[derive(Debug)]
pub(crate) struct LinkSettings {
    namespace: Namespace,
    /// `None` if there is only the same-host link.
    pub link: Option<LinkKind>,
    pub interface: Option<Interface>,
    /// Only the UDP link has any: the others never go beyond their interface.
    pub confinement: Confinement,
    ether_type: u16,
    scope: Scope,
    /// The address of the peers on this host.
    local_host: Host,
    /// How this host is known, and how peers on it are shown.
    pub own: Node,
}

impl LinkSettings {
    pub fn locate(choices: &Choices, reach: Reach) -> io::Result<Self> {
        let link = (reach != Reach::Localhost).then_some(choices.link);
        let address = if let Reach::At(address) = reach { Some(address) } else { None };
        let wanted = choices.interface.as_deref();
        let interface = match (link, wanted) {
            (None, _) => None,
            // The routing table will do for unicast, whatever interfaces there are.
            (Some(LinkKind::Udp), None) => {
                match Interface::choose(address.map(|ip| ip.to_string()).as_deref()) {
                    Err(error) if open_files::shortage_in(&error).is_some() => return Err(error),
                    chosen => chosen.ok(),
                }
            }
            _ => Some(Interface::choose(wanted)?),
        };
        let named = interface.as_ref().filter(|_| link == Some(LinkKind::Udp) && wanted.is_some());
        let confinement = confine(address, named)?;
        let (scope, own) = match (link, &interface) {
            (Some(LinkKind::Udp), _) => {
                let ips = || interface.as_ref().map_or_else(all_ips, |it| it.ips.clone());
                let own = address.or_else(|| ips().into_iter().min());
                (Scope::UDP, own.map_or(Node::localhost(), Node::of_ip))
            }
            (_, Some(interface)) => (Scope(interface.index), Node::of_mac(interface.mac)),
            (_, None) => (Scope::LOCALHOST, Node::localhost()),
        };
        Ok(Self {
            namespace: Namespace::current(),
            link,
            interface,
            confinement,
            ether_type: choices.ether_type,
            scope,
            local_host: scope.host(),
            own,
        })
    }

    pub fn is(&self, other: &Self) -> bool {
        let identity = |settings: &Self| {
            let index = settings.interface.as_ref().map(|interface| interface.index);
            (
                settings.namespace,
                settings.link,
                index,
                settings.confinement,
                settings.ether_type,
                settings.own,
            )
        };
        identity(self) == identity(other)
    }

    /// What a socket's address says about the other ports of its node.
    pub fn addressing(&self) -> Addressing {
        match (self.link, self.confinement.address) {
            (Some(LinkKind::Udp), Some(_)) => Addressing::Bound,
            (Some(LinkKind::Udp), None) => Addressing::PerPort,
            _ => Addressing::PerNode,
        }
    }

    /// The links in the order of their ids, and a description for the user.
    pub fn open_links(&self) -> io::Result<(Vec<Box<dyn Link>>, String)> {
        let mut links: Vec<Box<dyn Link>> = vec![Box::new(LocalLink::open(self.scope)?)];
        let mut description =
            self.link.map_or("shared memory".into(), |link| format!("the {link} link"));
        if let Some(interface) = &self.interface {
            description += &format!(" of {}", interface.name.escape_debug());
        }
        match (self.link, &self.interface) {
            (Some(LinkKind::Packet), Some(interface)) => {
                links.push(Box::new(PacketLink::open(interface, self.ether_type)?))
            }
            (Some(LinkKind::Xdp), Some(interface)) => {
                let link = XdpLink::open(interface, self.ether_type)?;
                description += &format!(" ({})", link.mode());
                links.push(Box::new(link));
            }
            (Some(LinkKind::Udp), interface) => {
                links.push(Box::new(UdpLink::open(interface.as_ref(), self.confinement)?))
            }
            _ => {}
        }
        Ok((links, description))
    }

    /// Finds a host without asking the link: by its form, as this node, in the table or in DNS.
    pub fn look_up(
        &self,
        host: Named<'_>,
        written: Written<'_>,
        choices: &Choices,
    ) -> io::Result<Option<Node>> {
        let is_own = |name| crate::answers_to(&choices.name, name);
        let node = match (host, self.link) {
            (Named::Any, _) => {
                return Err(bad_address(written, "name the peer's host, as in node2:7000").into());
            }
            (Named::Node(node), _) => Some(node),
            (Named::Name(name), _) if is_own(name) => Some(self.own),
            (Named::Name(name), Some(LinkKind::Udp)) => {
                // The sending host prefers IPv4 too, so that its answers come from the address used.
                let found = (name, 0)
                    .to_socket_addrs()
                    .into_iter()
                    .flatten()
                    .min_by_key(|it| (!self.confinement.can_reach(it.ip()), it.is_ipv6()));
                found.map(|found| Node::of_ip(found.ip()))
            }
            (Named::Name(name), Some(_)) => choices.hosts.look_up(name)?.map(Node::of_mac),
            (Named::Name(_), None) => {
                return Err(bad_address(written, ONLY_LOCALHOST).into());
            }
        };
        Ok(node.map(|node| self.canonical(node)))
    }

    /// The one form of an address that may be written in several.
    fn canonical(&self, node: Node) -> Node {
        let is_own = |ip: IpAddr| self.link == Some(LinkKind::Udp) && all_ips().contains(&ip);
        if node.ip().is_some_and(is_own) { self.own } else { node }
    }

    #[inline(always)]
    pub fn route(&self, to: RcpAddr) -> Result<Addr, Error> {
        let host = match (to.node, self.link) {
            _ if to.port == 0 => {
                return Err(bad_address(to, "name the peer's port, from 1 to 65535"));
            }
            (Node::Local(host), _) => host,
            _ if to.node == self.own => self.local_host,
            (Node::Mac(host), Some(LinkKind::Packet | LinkKind::Xdp)) if host.bytes[0] & 1 == 0 => {
                host
            }
            (Node::Ip(host), Some(LinkKind::Udp)) if self.can_send_to(ip_of(host)) => host,
            _ => return Err(self.unroutable(to)),
        };
        Ok(Addr { host, port: Port(to.port) })
    }

    #[inline]
    pub fn show(&self, addr: Addr) -> RcpAddr {
        let node = match addr.host {
            host if host == self.local_host => self.own,
            host if host.link == LOCAL => Node::Local(host),
            host if self.link == Some(LinkKind::Udp) => Node::Ip(host),
            host => Node::Mac(host),
        };
        RcpAddr { node, port: addr.port.0 }
    }

    #[cold]
    pub fn unroutable(&self, to: RcpAddr) -> Error {
        let remedy = match (to.node, self.link) {
            (_, None) => ONLY_LOCALHOST,
            (Node::Mac(_), Some(LinkKind::Udp)) => "the udp link takes IP addresses and names",
            (Node::Ip(_), Some(LinkKind::Packet | LinkKind::Xdp)) => NEEDS_UDP.text(),
            (Node::Ip(host), _) if !self.confinement.can_reach(ip_of(host)) => {
                "the socket is bound to an address in the other version of IP, so bind `:PORT`"
            }
            _ => "give the address of one host",
        };
        bad_address(to, remedy)
    }

    #[inline]
    fn can_send_to(&self, ip: IpAddr) -> bool {
        !ip.is_multicast() && !ip.is_unspecified() && self.confinement.can_reach(ip)
    }
}

/// What keeps the UDP link to the address that is bound and the interface that is named.
fn confine(address: Option<IpAddr>, named: Option<&Interface>) -> Result<Confinement, Error> {
    match address {
        Some(ip) if !all_ips().contains(&ip) => {
            Err(open_files::shortage().unwrap_or_else(|| bad_address(ip, NOT_OWN)))
        }
        Some(ip) if named.is_some_and(|interface| !interface.ips.contains(&ip)) => {
            Err(bad_address(ip, ON_OTHER_INTERFACE.text()))
        }
        _ => Ok(Confinement { address, device: named.and_then(|it| NonZeroU32::new(it.index)) }),
    }
}
