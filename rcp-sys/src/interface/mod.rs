//! Which network interface to use.

pub(crate) mod addresses;
pub(crate) mod device;
pub(crate) mod netlink;
pub(crate) mod routes;
mod topology;
mod watch;

use std::io;
use std::net::IpAddr;

use pnet::ipnetwork::IpNetwork;

use crate::link::LinkError;
pub(crate) use device::Device;
pub(crate) use topology::Topology;
pub(crate) use watch::{AddressWatch, DeviceWatch};

/// The most interfaces that one socket can use.
pub(crate) const MAX_INTERFACES: usize = 8;

/// How container and virtual machine managers name the bridges that stay inside a host.
const CONTAINER_BRIDGES: [&str; 9] =
    ["docker", "podman", "cni", "cbr", "virbr", "lxcbr", "lxdbr", "incusbr", "kube-"];

/// A network interface of this host.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(hidden)]
pub struct Interface {
    /// Its name, such as `eth0`.
    pub name: String,
    /// The kernel's number for it.
    pub index: u32,
    /// Its Ethernet address, or zeros if it has none.
    pub mac: [u8; 6],
    /// The most that a frame can carry after the Ethernet header.
    pub mtu: usize,
    /// Whether its cable is plugged in at both ends.
    pub has_carrier: bool,
    /// Its IP addresses, which only UDP needs.
    pub ips: Vec<IpAddr>,
}

impl Interface {
    /// The interface that has the `wanted` name, or an address in the `wanted` subnet.
    ///
    /// With `None` it is the only Ethernet interface that is up, or else the one with the
    /// default route. Members of bonds and bridges, and bridges for containers, do not count.
    /// Of a list, it is the first.
    pub fn choose(wanted: Option<&str>) -> io::Result<Self> {
        Ok(Self::choose_all(wanted)?.swap_remove(0))
    }

    /// The same for each of a list that commas divide. There is one at least.
    pub fn choose_all(wanted: Option<&str>) -> io::Result<Vec<Self>> {
        let all = Candidate::all()?;
        let chosen = match wanted {
            Some(wanted) => find_each(&all, wanted)?,
            None => vec![guess(&all, &routes::default_routes()?)?],
        };
        Ok(chosen.into_iter().map(Candidate::interface).collect())
    }

    /// The interface that has the default route, of whatever type.
    pub(crate) fn with_default_route() -> io::Result<Option<Self>> {
        let (all, routes) = (Candidate::all()?, routes::default_routes()?);
        Ok(all.iter().find(|it| Some(&it.device.index) == routes.first()).map(Candidate::interface))
    }

    /// The interfaces among which [`Interface::choose`] chooses when none is named.
    pub fn candidates() -> io::Result<Vec<Self>> {
        let all = Candidate::all()?;
        Ok(all.iter().filter(|it| it.leads_to_other_hosts()).map(Candidate::interface).collect())
    }
}

/// The IP addresses under which other hosts may know this one.
pub(crate) fn all_ips() -> Vec<IpAddr> {
    all_networks().iter().map(IpNetwork::ip).filter(|ip| !ip.is_loopback()).collect()
}

/// Every IP address of this host, with its prefix.
pub(crate) fn all_networks() -> Vec<IpNetwork> {
    pnet::datalink::interfaces().into_iter().flat_map(|interface| interface.ips).collect()
}

#[derive(Debug)]
struct Candidate {
    device: Device,
    networks: Vec<IpNetwork>,
}

impl Candidate {
    fn all() -> io::Result<Vec<Self>> {
        let mut netlink = netlink::Netlink::routing()?;
        let addresses = addresses::all(&mut netlink)?;
        let with_networks = |device: Device| {
            let own = addresses.iter().filter(|&&(index, _)| index == device.index);
            Self { networks: own.map(|&(_, network)| network).collect(), device }
        };
        Ok(Device::all(&mut netlink)?.into_iter().map(with_networks).collect())
    }

    fn interface(&self) -> Interface {
        let Device { name, index, mac, mtu, has_carrier, .. } = self.device.clone();
        let ips = self.networks.iter().map(IpNetwork::ip).collect();
        Interface { name, index, mac, mtu, has_carrier, ips }
    }

    fn leads_to_other_hosts(&self) -> bool {
        let Device { name, is_up, is_ethernet, kind, master, .. } = &self.device;
        let is_docker_network =
            name.strip_prefix("br-").is_some_and(|id| id.len() == 12 && hex::decode(id).is_ok());
        let is_for_containers =
            is_docker_network || CONTAINER_BRIDGES.iter().any(|prefix| name.starts_with(prefix));
        *is_up && *is_ethernet && master.is_none() && !(kind == "bridge" && is_for_containers)
    }

    /// Its name, with what helps a user to tell it from the others.
    fn describe(&self) -> String {
        let name = self.device.name.escape_debug();
        match self.networks.first() {
            _ if !self.device.is_up => format!("{name} (down)"),
            Some(network) => format!("{name} ({network})"),
            None => name.to_string(),
        }
    }
}

fn describe<'a>(candidates: impl IntoIterator<Item = &'a Candidate>) -> Vec<String> {
    candidates.into_iter().map(Candidate::describe).collect()
}

/// One that is down may be among several, since it can come up later.
fn find_each<'a>(all: &'a [Candidate], list: &str) -> Result<Vec<&'a Candidate>, LinkError> {
    let mut found: Vec<&Candidate> = Vec::new();
    for wanted in list.split(',').map(str::trim).filter(|it| !it.is_empty()) {
        let candidate = find(all, wanted)?;
        if found.iter().all(|it| it.device.index != candidate.device.index) {
            found.push(candidate);
        }
    }
    match found[..] {
        [] => Err(LinkError::UnknownInterface { wanted: list.into(), present: describe(all) }),
        _ if found.len() > MAX_INTERFACES => {
            Err(LinkError::TooManyInterfaces { count: found.len() })
        }
        [first, ..] if found.iter().all(|it| !it.device.is_up) => {
            Err(LinkError::InterfaceDown { name: first.device.name.clone() })
        }
        _ => Ok(found),
    }
}

fn find<'a>(all: &'a [Candidate], wanted: &str) -> Result<&'a Candidate, LinkError> {
    let subnet = wanted.parse::<IpNetwork>().ok();
    let matches = |candidate: &&Candidate| {
        let is_inside = |own: &IpNetwork| subnet.is_some_and(|subnet| subnet.contains(own.ip()));
        candidate.device.name == wanted || candidate.networks.iter().any(is_inside)
    };
    let (up, down): (Vec<_>, Vec<_>) = all.iter().filter(matches).partition(|it| it.device.is_up);
    match (&up[..], &down[..]) {
        ([found], _) | ([], [found, ..]) => Ok(found),
        ([], []) => {
            Err(LinkError::UnknownInterface { wanted: wanted.into(), present: describe(all) })
        }
        _ => Err(LinkError::AmbiguousInterface { candidates: describe(up) }),
    }
}

fn guess<'a>(all: &'a [Candidate], default_routes: &[u32]) -> Result<&'a Candidate, LinkError> {
    let mut usable: Vec<_> = all.iter().filter(|it| it.leads_to_other_hosts()).collect();
    if usable.iter().any(|it| it.device.has_carrier) {
        usable.retain(|it| it.device.has_carrier);
    }
    match usable[..] {
        [] => Err(LinkError::NoInterface { present: describe(all) }),
        [only] => Ok(only),
        _ => default_routes
            .iter()
            .find_map(|&index| usable.iter().copied().find(|it| it.device.index == index))
            .ok_or_else(|| LinkError::AmbiguousInterface { candidates: describe(usable) }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nic(index: u32, name: &str, network: Option<&str>) -> Candidate {
        let device = Device {
            index,
            name: name.into(),
            is_up: true,
            has_carrier: true,
            is_ethernet: true,
            ..Device::default()
        };
        Candidate { device, networks: network.iter().map(|text| text.parse().unwrap()).collect() }
    }

    fn with(mut candidate: Candidate, change: impl FnOnce(&mut Device)) -> Candidate {
        change(&mut candidate.device);
        candidate
    }

    fn two_nics() -> [Candidate; 2] {
        [nic(2, "eth0", Some("10.1.2.3/24")), nic(3, "eth1", Some("10.2.0.9/16"))]
    }

    #[test]
    fn members_container_bridges_and_dead_ports_are_set_aside() {
        let all = [
            with(nic(1, "lo", None), |it| it.is_ethernet = false),
            with(nic(2, "eth0", None), |it| it.master = Some(7)),
            with(nic(3, "eth1", None), |it| it.has_carrier = false),
            with(nic(4, "eth2", None), |it| it.is_up = false),
            with(nic(5, "docker0", None), |it| it.kind = "bridge".into()),
            with(nic(6, "br-0123456789ab", None), |it| it.kind = "bridge".into()),
            with(nic(7, "br-lan", None), |it| it.kind = "bridge".into()),
        ];
        assert_eq!(guess(&all, &[]).unwrap().device.name, "br-lan");
    }

    #[test]
    fn the_default_route_decides_between_several() {
        assert_eq!(guess(&two_nics(), &[9, 3, 2]).unwrap().device.name, "eth1");
    }

    #[test]
    fn an_open_choice_lists_the_candidates() {
        let all = two_nics();
        for error in [guess(&all, &[]).unwrap_err(), find(&all, "10.0.0.0/8").unwrap_err()] {
            let message = error.to_string();
            assert!(message.contains("eth0 (10.1.2.3/24), eth1 (10.2.0.9/16)"), "{message}");
        }
    }

    #[test]
    fn a_name_or_a_subnet_picks_one() {
        let all = two_nics();
        assert_eq!(find(&all, "eth1").unwrap().device.index, 3);
        assert_eq!(find(&all, "10.1.0.0/16").unwrap().device.index, 2);
        assert!(matches!(find(&all, "eth9"), Err(LinkError::UnknownInterface { .. })));
    }

    #[test]
    fn a_list_keeps_its_order_and_may_have_spaces_repeats_and_one_that_is_down() {
        let all = [
            with(nic(2, "eth0", None), |it| it.is_up = false),
            nic(3, "eth1", Some("10.2.0.9/16")),
        ];
        let found = find_each(&all, "eth1, eth0,10.2.0.0/16,").unwrap();
        assert_eq!(found.iter().map(|it| it.device.index).collect::<Vec<_>>(), [3, 2]);
        assert!(matches!(find_each(&all, "eth1,eth9"), Err(LinkError::UnknownInterface { .. })));
        assert!(matches!(find_each(&all, ","), Err(LinkError::UnknownInterface { .. })));
    }

    #[test]
    fn an_interface_that_is_down_is_refused() {
        let all = [with(nic(2, "eth0", None), |it| it.is_up = false)];
        assert!(matches!(find_each(&all, "eth0"), Err(LinkError::InterfaceDown { .. })));
        assert!(guess(&all, &[]).unwrap_err().to_string().contains("eth0 (down)"));
    }

    #[test]
    fn the_kernel_describes_the_loopback_interface() {
        let all = Candidate::all().unwrap();
        let loopback = &all.iter().find(|it| it.device.is_loopback).unwrap().device;
        assert!(loopback.mtu >= 1500);
        let mut watch = DeviceWatch::open(loopback.index).unwrap();
        assert_eq!(watch.current().unwrap(), Some(loopback));
        assert_eq!(DeviceWatch::open(i32::MAX as u32).unwrap().current().unwrap(), None);
    }
}
