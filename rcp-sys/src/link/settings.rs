//! Which links a worker opens, and how addresses map onto them.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, ToSocketAddrs};

use rcp_core::names::Addressing;
use rcp_core::{Addr, Host, LinkId, Port};

use super::network::{Network, Wanted};
use super::{LOCAL, Link, LocalLink, NETWORK, Scope, ip_of, preferred_ip};
use crate::addr::{Named, Node, Written, bad_address};
use crate::config::Choices;
use crate::interface::{all_ips, routes};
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

const NEEDS_KEY: Wording = Wording {
    library: "without a key, give a node's name or MAC address, or use `Config::link(LinkKind::Udp)` or RCP_LINK=udp",
    command: "without a key, give a node's name or MAC address, or use --link udp",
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
    /// Those who talk to this address of the host, by UDP.
    At(IpAddr),
}

/// All that decides whether a socket can share a worker.
#[derive(Debug, PartialEq, Eq)]
struct Identity {
    namespace: Namespace,
    link: Option<LinkKind>,
    /// Each one's index, and the addresses that sockets on it may show.
    interfaces: Vec<(u32, Node, Option<IpAddr>)>,
    address: Option<IpAddr>,
    is_confined: bool,
    ether_type: u16,
    /// Whether UDP may open sessions, where the link is left to the library.
    is_keyed: bool,
}

#[derive(Debug)]
pub(crate) struct LinkSettings {
    identity: Identity,
    pub interfaces: Vec<Interface>,
    scope: Scope,
    /// The address of the peers on this host.
    local_host: Host,
    /// How this host is known, and how peers on it are shown.
    pub own: Node,
    /// The MACs of its interfaces, unless `own` is that.
    other_own: Vec<Node>,
    /// Whether the host has several interfaces, whichever of them the worker uses.
    is_multihomed: bool,
    /// If so, they are on the first link.
    has_raw: bool,
    /// The first link that opens sessions by UDP.
    udp_link: Option<LinkId>,
    /// The links from here on are UDP.
    first_udp: LinkId,
    link_names: Vec<String>,
}

impl LinkSettings {
    /// The addresses of other hosts have a meaning only after [`Self::open_links`].
    pub fn locate(choices: &Choices, reach: Reach) -> io::Result<Self> {
        let link = (reach != Reach::Localhost).then_some(choices.link);
        let address = if let Reach::At(address) = reach { Some(address) } else { None };
        let wanted = choices.interface.as_deref();
        let is_keyed = link == Some(LinkKind::Auto) && choices.protocol.key.is_some();
        let interfaces = match link {
            Some(link) => choose_interfaces(link, wanted, address, is_keyed)?,
            None => Vec::new(),
        };
        let ip_of_all = || preferred_ip(&all_ips()).map_or(Node::localhost(), Node::of_ip);
        let shown = |it: &Interface| match (address, link) {
            (Some(ip), _) => Node::of_ip(ip),
            (None, Some(LinkKind::Udp)) => own_ip(it),
            (None, _) => Node::of_mac(it.mac),
        };
        let (scope, own) = match (link, interfaces.first()) {
            (None, _) => (Scope::LOCALHOST, Node::localhost()),
            (Some(LinkKind::Udp), Some(first)) => (Scope::UDP, shown(first)),
            (Some(_), Some(first)) => (Scope(first.index), shown(first)),
            (Some(_), None) => (Scope::UDP, address.map_or_else(ip_of_all, Node::of_ip)),
        };
        let identity = Identity {
            namespace: Namespace::current(),
            link,
            interfaces: interfaces
                .iter()
                .map(|it| (it.index, shown(it), preferred_ip(&it.ips).filter(|_| is_keyed)))
                .collect(),
            address,
            is_confined: wanted.is_some() || (link == Some(LinkKind::Auto) && address.is_none()),
            ether_type: choices.ether_type,
            is_keyed,
        };
        Ok(Self {
            identity,
            interfaces,
            scope,
            local_host: scope.host(),
            own,
            other_own: Vec::new(),
            is_multihomed: false,
            has_raw: false,
            udp_link: None,
            first_udp: NETWORK,
            link_names: vec!["shared memory".into()],
        })
    }

    pub fn namespace(&self) -> Namespace {
        self.identity.namespace
    }

    pub fn is(&self, other: &Self) -> bool {
        self.identity == other.identity
    }

    /// `None` if there is only the same-host link.
    pub fn link(&self) -> Option<LinkKind> {
        self.identity.link
    }

    /// Whether it can send raw frames.
    pub fn has_raw(&self) -> bool {
        self.has_raw
    }

    /// Whether it can open sessions by UDP.
    pub fn has_udp(&self) -> bool {
        self.udp_link.is_some()
    }

    /// Such as "udp eth0".
    pub fn name_of(&self, link: LinkId) -> &str {
        &self.link_names[link.index()]
    }

    #[inline(always)]
    pub fn is_own(&self, node: Node) -> bool {
        let of = |node| RcpAddr::on(node, 0);
        of(node) == of(self.own) || self.other_own.iter().any(|own| of(node) == of(*own))
    }

    /// The address at which it takes calls over IP.
    pub fn own_ip(&self) -> Option<IpAddr> {
        let of_interface = || preferred_ip(&self.interfaces.first()?.ips);
        self.own.ip().or_else(of_interface).filter(|_| self.has_udp())
    }

    /// What a socket's address says about the other ports of its node.
    pub fn addressing(&self) -> Addressing {
        match self.identity.address {
            Some(_) => Addressing::Bound,
            None if self.is_multihomed => Addressing::Multihomed,
            None => Addressing::Node,
        }
    }

    /// The links in the order of their ids, and a description for the user.
    pub fn open_links(&mut self) -> io::Result<(Vec<Box<dyn Link>>, String)> {
        let mut links: Vec<Box<dyn Link>> = vec![Box::new(LocalLink::open(self.scope)?)];
        let Identity { link: Some(kind), address, is_confined, ether_type, is_keyed, .. } =
            self.identity
        else {
            return Ok((links, "shared memory".into()));
        };
        let interfaces = &self.interfaces;
        let network = Network::open(&Wanted {
            kind,
            interfaces,
            ether_type,
            is_keyed,
            address,
            is_confined,
        })?;
        let description = network.describe(interfaces);
        self.link_names.extend(network.names(interfaces));
        self.has_raw = !network.raw.is_empty();
        self.is_multihomed = self.has_raw && Interface::candidates()?.len() > 1;
        self.first_udp = LinkId(NETWORK.0 + network.raw.len() as u32);
        self.udp_link =
            network.udp.first().filter(|it| it.profile().opens_sessions).map(|_| self.first_udp);
        if kind != LinkKind::Udp && address.is_none() {
            let macs = interfaces.iter().map(|it| Node::of_mac(it.mac));
            self.own = if self.has_raw { self.own } else { own_ip(&interfaces[0]) };
            self.other_own = macs.filter(|mac| *mac != self.own).collect();
        }
        links.extend(network.raw.into_iter().chain(network.udp));
        Ok((links, description))
    }

    /// Finds a host without asking the link: by its form, as this node or in the table, and in DNS
    /// if there are no raw frames.
    pub fn look_up(
        &self,
        host: Named<'_>,
        written: Written<'_>,
        choices: &Choices,
    ) -> io::Result<Option<Node>> {
        Ok(match host {
            Named::Any => {
                return Err(bad_address(written, "name the peer's host, as in node2:7000").into());
            }
            Named::Node(node) => Some(self.canonical(node)),
            Named::Name(name) if crate::answers_to(&choices.name, name) => Some(self.own),
            Named::Name(name) if self.has_raw() => {
                choices.hosts.look_up(name)?.map(|mac| self.canonical(Node::of_mac(mac)))
            }
            Named::Name(name) if self.has_udp() => self.ask_dns(name),
            Named::Name(_) => return Err(bad_address(written, ONLY_LOCALHOST).into()),
        })
    }

    /// An address of that name. Unless the UDP link was asked for, it must lie beyond the interfaces.
    pub fn ask_dns(&self, name: &str) -> Option<Node> {
        let found = (name, 0).to_socket_addrs().into_iter().flatten().map(|it| it.ip());
        let usable =
            found.filter(|ip| self.link() == Some(LinkKind::Udp) || self.is_routed_here(*ip));
        // The sending host prefers IPv4 too, so that its answers come from the address used.
        let best = usable.min_by_key(|ip| (!self.has_version_of(*ip), ip.is_ipv6()))?;
        Some(self.canonical(Node::of_ip(best)))
    }

    #[inline(always)]
    pub fn route(&self, to: RcpAddr) -> io::Result<Addr> {
        self.try_route(&to).ok_or_else(|| self.unroutable(to).into())
    }

    #[inline(always)]
    fn try_route(&self, to: &RcpAddr) -> Option<Addr> {
        let host = match (to.node(), self.has_raw, self.udp_link) {
            _ if to.port() == 0 => return None,
            (Node::Local(host), ..) => host,
            _ if self.is_own(to.node()) => self.local_host,
            (Node::Mac(host), true, _) if host.bytes[0] & 1 == 0 => host,
            (Node::Ip(host), _, Some(link)) if self.can_send_to(ip_of(host)) => {
                Host { link, ..host }
            }
            _ => return None,
        };
        Some(Addr { host, port: Port(to.port()) })
    }

    /// The same host has the same address on every link of a medium, and in every worker.
    #[inline(always)]
    pub fn show(&self, Addr { host, port }: Addr) -> RcpAddr {
        match host.link {
            LOCAL if host.bytes == self.local_host.bytes => RcpAddr::on(self.own, port.0),
            LOCAL => RcpAddr::on(Node::Local(host), port.0),
            link if link < self.first_udp => RcpAddr::on(Node::Mac(host), port.0),
            _ => RcpAddr::on(Node::Ip(host), port.0),
        }
    }

    #[cold]
    pub fn unroutable(&self, to: RcpAddr) -> Error {
        let remedy = match (to.node(), self.link()) {
            _ if to.port() == 0 => "name the peer's port, from 1 to 65535",
            (_, None) => ONLY_LOCALHOST,
            (Node::Mac(_), Some(LinkKind::Udp)) => "the udp link takes IP addresses and names",
            (Node::Mac(_), _) if !self.has_raw() => {
                "this socket cannot send raw frames, which need CAP_NET_RAW, so give an IP address or a name"
            }
            (Node::Ip(_), Some(LinkKind::Auto)) if !self.identity.is_keyed => NEEDS_KEY.text(),
            (Node::Ip(_), _) if !self.has_udp() => NEEDS_UDP.text(),
            (Node::Ip(host), _) if !self.has_version_of(ip_of(host)) => {
                "the socket is bound to an address in the other version of IP, so bind `:PORT`"
            }
            _ => "give the address of one host",
        };
        bad_address(to, remedy)
    }

    /// The one form of an address that may be written in several.
    fn canonical(&self, node: Node) -> Node {
        let is_own_ip = |ip: IpAddr| self.has_udp() && all_ips().contains(&ip);
        if self.is_own(node) || node.ip().is_some_and(is_own_ip) { self.own } else { node }
    }

    fn is_routed_here(&self, ip: IpAddr) -> bool {
        let source = routes::source_towards((ip, 9).into(), |_| Ok(()));
        source.is_some_and(|source| self.interfaces.iter().any(|it| it.ips.contains(&source)))
    }

    #[inline]
    fn has_version_of(&self, ip: IpAddr) -> bool {
        self.identity.address.is_none_or(|own| own.is_ipv4() == ip.is_ipv4())
    }

    #[inline]
    fn can_send_to(&self, ip: IpAddr) -> bool {
        !ip.is_multicast() && !ip.is_unspecified() && self.has_version_of(ip)
    }
}

fn own_ip(interface: &Interface) -> Node {
    preferred_ip(&interface.ips).map_or(Node::localhost(), Node::of_ip)
}

/// The interfaces that are `wanted`, or of those the one that has the `address` to be bound.
fn choose_interfaces(
    link: LinkKind,
    wanted: Option<&str>,
    address: Option<IpAddr>,
    may_use_any_type: bool,
) -> io::Result<Vec<Interface>> {
    if let Some(ip) = address.filter(|ip| !all_ips().contains(ip)) {
        return Err(open_files::shortage().unwrap_or_else(|| bad_address(ip, NOT_OWN)).into());
    }
    let subnet = address.map(|ip| ip.to_string());
    match Interface::choose_all(wanted.or(subnet.as_deref())) {
        Ok(mut interfaces) => {
            interfaces.retain(|it| address.is_none_or(|ip| it.ips.contains(&ip)));
            match address {
                Some(ip) if interfaces.is_empty() => {
                    Err(bad_address(ip, ON_OTHER_INTERFACE.text()).into())
                }
                _ => Ok(interfaces),
            }
        }
        Err(error) if wanted.is_some() || open_files::shortage_in(&error).is_some() => Err(error),
        // The routing table will do for unicast, whatever interfaces there are.
        Err(_) if link == LinkKind::Udp => Ok(Vec::new()),
        // There is no Ethernet, but perhaps a tunnel or IP over InfiniBand.
        Err(error) if may_use_any_type && error.kind() == ErrorKind::NotFound => {
            Ok(vec![Interface::with_default_route()?.ok_or(error)?])
        }
        Err(error) => Err(error),
    }
}
