//! The link's interface and addresses, followed as they change.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd};

use pnet::ipnetwork::IpNetwork;

use super::address::{host_of, is_link_local, preferred_ip};
use super::tables::Tables;
use crate::interface::{AddressWatch, DeviceWatch, Interface, all_ips, all_networks};

const STANDARD_MTU: usize = 1500;

#[derive(Debug)]
pub(super) struct Own {
    interface: Option<Interface>,
    watches: Option<(DeviceWatch, AddressWatch)>,
    /// The one address that the link is bound to, if it is.
    bound: Option<IpAddr>,
    /// Those of every interface.
    host_ips: Vec<IpAddr>,
    subnets: Vec<IpNetwork>,
    is_removed: bool,
}

impl Own {
    pub fn open(interface: Option<&Interface>, bound: Option<IpAddr>) -> io::Result<Self> {
        let watch =
            |it: &Interface| io::Result::Ok((DeviceWatch::open(it.index)?, AddressWatch::open()?));
        let watches = interface.map(watch).transpose()?;
        Ok(Self {
            interface: interface.cloned(),
            watches,
            bound,
            host_ips: all_ips(),
            subnets: all_networks(),
            is_removed: false,
        })
    }

    /// Readable when [`Self::refresh`] has something to do.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.watches.iter().flat_map(|(device, addresses)| [device.as_fd(), addresses.as_fd()])
    }

    /// Returns whether anything has changed.
    pub fn refresh(&mut self, tables: &mut Tables) -> io::Result<bool> {
        let (Some(interface), Some((device, addresses))) = (&mut self.interface, &mut self.watches)
        else {
            return Ok(false);
        };
        let before = interface.clone();
        let now = device.current()?;
        self.is_removed = now.is_none();
        if let Some(now) = now {
            (interface.index, interface.mtu, interface.mac) = (now.index, now.mtu, now.mac);
        }
        if (addresses.take_changed() || interface.index != before.index)
            && let Some(all) = tables.addresses()
        {
            interface.ips =
                all.iter().filter(|it| it.0 == interface.index).map(|it| it.1.ip()).collect();
            self.subnets = all.into_iter().map(|it| it.1).collect();
            self.host_ips =
                self.subnets.iter().map(IpNetwork::ip).filter(|ip| !ip.is_loopback()).collect();
        }
        Ok(*interface != before)
    }

    pub fn interface(&self) -> Option<&Interface> {
        self.interface.as_ref()
    }

    /// See [`DeviceWatch::generation`].
    pub fn generation(&self) -> u32 {
        self.watches.as_ref().map_or(0, |(device, _)| device.generation())
    }

    /// The addresses that the host reaches with no router, as the protocol sees them.
    pub fn subnets(&self) -> impl Iterator<Item = RangeInclusive<[u8; 16]>> {
        self.subnets.iter().map(|it| host_of(it.network()).bytes..=host_of(it.broadcast()).bytes)
    }

    pub fn is_removed(&self) -> bool {
        self.is_removed
    }

    pub fn mtu(&self) -> usize {
        self.interface.as_ref().map_or(STANDARD_MTU, |it| it.mtu)
    }

    pub fn host_ips(&self) -> &[IpAddr] {
        &self.host_ips
    }

    /// Those that the link can use.
    pub fn ips(&self) -> &[IpAddr] {
        match (&self.bound, &self.interface) {
            (Some(ip), _) => std::slice::from_ref(ip),
            (None, Some(interface)) => &interface.ips,
            (None, None) => &self.host_ips,
        }
    }

    pub fn ipv4(&self) -> Option<Ipv4Addr> {
        if let Some(IpAddr::V4(ip)) = preferred_ip(self.ips()) { Some(ip) } else { None }
    }

    /// Whether frames may have to leave room for an IPv6 header.
    pub fn has_ipv6(&self) -> bool {
        self.ipv4().is_none() || self.ips().iter().any(|ip| ip.is_ipv6() && !is_link_local(ip))
    }
}
