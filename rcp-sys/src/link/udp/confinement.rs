//! Keeping the link to the address and the interface that were asked for.
//!
//! The kernel does most of that, when a socket is bound to the address or the device. But it lets
//! a device's socket have packets for the host's other addresses, a socket that hears multicast
//! cannot be bound to an address, and before Linux 5.7 binding to a device takes `CAP_NET_RAW`.
//! So what such sockets receive also passes a [`Filter`].

use std::io;
use std::net::IpAddr;
use std::num::NonZeroU32;

use quinn_udp::RecvMeta;
use rcp_core::{Nanos, Time};
use socket2::Socket;

use super::tables::Tables;
use crate::clock;
use crate::os::socket::set_unicast_interface;

/// Packets for other addresses have the interface's own read again no more often than this.
const REFRESH_INTERVAL: Nanos = Nanos::from_millis(100);

/// What a link is limited to. The default is nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Confinement {
    /// The only address to receive at and to send from.
    pub address: Option<IpAddr>,
    /// The index of the only interface to use.
    pub device: Option<NonZeroU32>,
}

impl Confinement {
    /// Whether `peer` has a version of IP that the link has.
    #[inline]
    pub(crate) fn can_reach(&self, peer: IpAddr) -> bool {
        self.address.is_none_or(|own| own.is_ipv4() == peer.is_ipv4())
    }

    /// Keeps a socket to the device, if there is one. Returns false if only its sending is kept.
    pub(super) fn apply(&self, socket: &Socket, is_ipv6: bool) -> io::Result<bool> {
        let Some(device) = self.device else { return Ok(true) };
        if socket.bind_device_by_index_v4(Some(device)).is_ok() {
            return Ok(true);
        }
        set_unicast_interface(socket, device.get(), is_ipv6)?;
        Ok(false)
    }
}

/// Tells which datagrams a confined socket may have.
#[derive(Debug)]
pub(super) struct Filter {
    confinement: Confinement,
    /// The bound address, or else those of the device.
    addresses: Vec<IpAddr>,
    refresh_at: Time,
}

impl Filter {
    pub(super) fn new(confinement: Confinement) -> Self {
        Self { confinement, addresses: Vec::from_iter(confinement.address), refresh_at: Time(0) }
    }

    #[inline]
    pub(super) fn admits(&mut self, datagram: &RecvMeta, tables: &mut Tables) -> bool {
        let Some(to) = datagram.dst_ip.map(|ip| ip.to_canonical()) else { return false };
        let is_for_all = to.is_multicast() || matches!(to, IpAddr::V4(ip) if ip.is_broadcast());
        self.confinement.device.is_none_or(|own| datagram.interface_index == Some(own.get()))
            && (is_for_all || self.addresses.contains(&to) || self.has_gained(to, tables))
    }

    /// An interface gets addresses at any time, from DHCP or a failover.
    #[cold]
    fn has_gained(&mut self, address: IpAddr, tables: &mut Tables) -> bool {
        if let Confinement { address: None, device: Some(device) } = self.confinement
            && clock::now() >= self.refresh_at
            && let Some(addresses) = tables.addresses_of(device.get())
        {
            self.addresses = addresses;
            // Only a read that does not find the address delays the next, so that the first frame
            // to a new address is seldom dropped.
            if self.addresses.contains(&address) {
                return true;
            }
            self.refresh_at = clock::now() + REFRESH_INTERVAL;
        }
        false
    }
}
