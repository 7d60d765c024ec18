//! How hosts are made and wired together.

use std::ops::Index;
use std::sync::{Arc, OnceLock};

use super::addresses::Addresses;
use super::devices::Device;
use super::error::{Error, Result};
use super::host::Parts;
use super::network::Network;
use super::{Host, INTERFACE, Ip, MAX_HOSTS, Relay, offload, sandbox};

/// A relay's own devices pass whatever the interface and the port allow.
const RELAY_MTU: u32 = 65_000;

/// A switch does not filter, so its frames skip the firewall's hooks.
const SWITCH_SETTINGS: [(&str, &str); 3] = [
    ("bridge/bridge-nf-call-iptables", "0"),
    ("bridge/bridge-nf-call-ip6tables", "0"),
    ("bridge/bridge-nf-call-arptables", "0"),
];
const ROUTER_SETTINGS: [(&str, &str); 2] =
    [("ipv4/ip_forward", "1"), ("ipv6/conf/all/forwarding", "1")];

/// A private network. `lab[0]` is its first [`Host`].
#[derive(Debug)]
pub struct Lab {
    hosts: Vec<Host>,
}

impl Lab {
    /// Two hosts on one cable: the fastest link, with no port at which to cause faults.
    pub fn pair() -> Builder {
        Builder::new(Shape::Pair, 2)
    }

    /// Hosts on one switch, which floods multicast to all of them.
    pub fn switch(hosts: usize) -> Builder {
        Builder::new(Shape::Switch, hosts)
    }

    /// Hosts in a subnet each, around an IP router. Only IP unicast passes between them.
    pub fn router(hosts: usize) -> Builder {
        Builder::new(Shape::Router, hosts).ip(Ip::Both)
    }

    /// All the hosts.
    pub fn hosts(&self) -> &[Host] {
        &self.hosts
    }
}

impl Index<usize> for Lab {
    type Output = Host;

    fn index(&self, index: usize) -> &Host {
        &self.hosts[index]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Shape {
    Pair,
    Switch,
    Router,
}

/// The plan of a [`Lab`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    shape: Shape,
    hosts: usize,
    ip: Ip,
    mtu: u32,
    wire: bool,
    macvlan: bool,
    names: Vec<String>,
    relays: Vec<usize>,
}

impl Builder {
    fn new(shape: Shape, hosts: usize) -> Self {
        let (names, relays) = Default::default();
        Self { shape, hosts, ip: Ip::None, mtu: 1500, wire: false, macvlan: false, names, relays }
    }

    /// Gives the hosts IP addresses. Only a router's have any by default.
    pub fn ip(self, ip: Ip) -> Self {
        Self { ip, ..self }
    }

    /// The MTU of every interface and port, in place of 1500.
    pub fn mtu(self, mtu: u32) -> Self {
        Self { mtu, ..self }
    }

    /// Cuts TCP and UDP into frames of the MTU before they leave, as a cable would. Without
    /// this a veth carries 64 KiB at a time, and one lost frame is 44 of them.
    pub fn wire(self) -> Self {
        Self { wire: true, ..self }
    }

    /// Makes the interfaces macvlan devices, which filter multicast as real NICs do.
    pub fn macvlan(self) -> Self {
        Self { macvlan: true, ..self }
    }

    /// Host names for the first hosts, in place of `h0`, `h1` and so on. They may repeat.
    pub fn names(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { names: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// Puts a [`Relay`] in the cable of each of these hosts.
    pub fn relays(self, hosts: impl IntoIterator<Item = usize>) -> Self {
        Self { relays: hosts.into_iter().collect(), ..self }
    }

    /// Builds the lab, and returns when frames pass.
    pub fn build(self) -> Result<Lab> {
        if !sandbox::is_inside() {
            return Err(Error::NotEntered);
        }
        if self.hosts > MAX_HOSTS {
            return Err(Error::TooManyHosts(self.hosts));
        }
        let parts = match self.shape {
            Shape::Pair => self.build_pair()?,
            Shape::Switch | Shape::Router => self.build_star()?,
        };
        let hosts: Vec<_> = parts.into_iter().map(|parts| Host(Arc::new(parts))).collect();
        for host in &hosts {
            host.0.interface.set_mac(host.mac())?;
            if self.wire {
                offload::turn_off(&host.0.interface, offload::SEGMENTATION)?;
            }
            host.set_link_up(true)?;
        }
        Ok(Lab { hosts })
    }

    fn build_pair(&self) -> Result<Vec<Parts>> {
        if self.macvlan || !self.relays.is_empty() {
            return Err(Error::NoPort);
        }
        let (first, second) = (self.new_interface(0)?, self.new_interface(1)?);
        first.create_veth(&second, self.mtu)?;
        Ok(vec![self.parts(0, first.clone(), second.clone()), self.parts(1, second, first)])
    }

    fn build_star(&self) -> Result<Vec<Parts>> {
        let routed = self.shape == Shape::Router;
        let own_settings = if routed {
            [self.ip.settings(), ROUTER_SETTINGS].concat()
        } else {
            Ip::None.settings().into()
        };
        let hub = Network::new("hub", &[&SWITCH_SETTINGS, own_settings.as_slice()].concat())?;
        let mut hosts = Vec::new();
        for index in 0..self.hosts {
            let bridge = Device::new(&hub, format!("br{}", if routed { index } else { 0 }));
            if routed || index == 0 {
                bridge.create_bridge()?;
                bridge.set_up(true)?;
            }
            if routed {
                self.addresses(index).assign_router(&bridge)?;
            }
            hosts.push(self.plug_in(index, &bridge)?);
        }
        Ok(hosts)
    }

    /// Makes a host and its way to the bridge: interface, [parent], [relay], port.
    fn plug_in(&self, index: usize, bridge: &Device) -> Result<Parts> {
        let in_hub = |role: &str| Device::new(&bridge.network, format!("{role}{index}"));
        let interface = self.new_interface(index)?;
        let parent = self.macvlan.then(|| in_hub("parent"));
        let near_end = parent.as_ref().unwrap_or(&interface);
        let port = in_hub("port");

        let (far_end, relay) = if self.relays.contains(&index) {
            let (host_side, switch_side) = (in_hub("hostside"), in_hub("switchside"));
            (
                host_side.clone(),
                Some(self.create_relay([near_end, &host_side, &switch_side, &port])?),
            )
        } else {
            port.create_veth(near_end, self.mtu)?;
            (port.clone(), None)
        };
        port.attach_to(bridge)?;
        port.set_up(true)?;
        if let Some(parent) = &parent {
            parent.set_up(true)?;
            interface.create_macvlan(parent)?;
        }
        Ok(Parts { parent, port: Some(port), relay, ..self.parts(index, interface, far_end) })
    }

    fn create_relay(
        &self,
        [near_end, host_side, switch_side, port]: [&Device; 4],
    ) -> Result<Relay> {
        for (outer, inner) in [(near_end, host_side), (port, switch_side)] {
            inner.create_veth(outer, self.mtu)?;
            inner.set_mtu(RELAY_MTU)?;
            inner.set_up(true)?;
            // The relay must see frames as they would be on a wire.
            offload::turn_off(outer, &[offload::SEGMENTATION, offload::CHECKSUMS].concat())?;
        }
        Relay::between(host_side, switch_side)
    }

    /// Makes a host's network, and names the interface that it is to have.
    fn new_interface(&self, index: usize) -> Result<Device> {
        let network = Network::new(&self.name(index), &self.ip.settings())?;
        Device::new(&network, "lo").set_up(true)?;
        Ok(Device::new(&network, INTERFACE))
    }

    fn parts(&self, index: usize, interface: Device, far_end: Device) -> Parts {
        Parts {
            name: self.name(index),
            addresses: self.addresses(index),
            interface,
            parent: None,
            far_end,
            port: None,
            uplink_queue: OnceLock::new(),
            relay: None,
        }
    }

    fn name(&self, index: usize) -> String {
        self.names.get(index).cloned().unwrap_or_else(|| format!("h{index}"))
    }

    fn addresses(&self, index: usize) -> Addresses {
        Addresses::of_host(index as u8, self.ip, self.shape == Shape::Router)
    }
}
