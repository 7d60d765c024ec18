//! What the links that carry raw Ethernet frames have in common.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rcp_core::wire::MIN_FRAME;
use rcp_core::{Host, LinkProfile, Medium, Multicast};

use super::{LinkError, NETWORK, host_of};
use crate::interface::{Device, DeviceWatch, Interface, all_ips};
use crate::os::ethtool::Ethtool;

pub(super) const HEADER_BYTES: usize = 14;
pub(super) const SOURCE_OFFSET: usize = 6;
pub(super) const ETHER_TYPE_OFFSET: usize = 12;

const STANDARD_MTU: usize = 1500;
/// Longer frames gain little, and would leave a receive ring with few slots.
const MAX_MTU: usize = 16 << 10;
const BROADCAST: [u8; 6] = [0xff; 6];
/// How a set's address starts: multicast, and locally administered.
const MULTICAST_PREFIX: [u8; 2] = [0x03, 0x52];

pub(super) fn multicast_mac(set: Multicast) -> [u8; 6] {
    let [a, b] = MULTICAST_PREFIX;
    set.selector.map_or(BROADCAST, |[c, d, e, f]| [a, b, c, d, e, f])
}

/// The sender of an Ethernet frame, and the RCP frame in it.
#[inline]
pub(super) fn split(frame: &[u8]) -> Option<(Host, &[u8])> {
    let (header, payload) = frame.split_first_chunk::<HEADER_BYTES>()?;
    let source = &header[SOURCE_OFFSET..ETHER_TYPE_OFFSET];
    // Whoever answered a forged multicast source would answer everyone.
    (source[0] & 1 == 0).then(|| (Host::new(NETWORK, source), payload))
}

/// An Ethernet interface, followed as its address and MTU change.
#[derive(Debug)]
pub(super) struct Ethernet {
    watch: DeviceWatch,
    device: Device,
    /// The index that it had at first, by which the worker tells its interfaces apart.
    first_index: u32,
    ether_type: u16,
    /// The MTU for which the link's buffers were made.
    capacity: usize,
    /// A caller has one of these from DNS if it looked the name up before this process began.
    host_ips: Vec<[u8; 16]>,
}

impl Ethernet {
    pub(super) fn open(interface: &Interface, ether_type: u16) -> io::Result<Self> {
        let mut watch = DeviceWatch::open(interface.index)?;
        let name = interface.name.clone();
        let error = match watch.current()?.cloned() {
            None => LinkError::InterfaceRemoved { name },
            Some(device) if !device.is_ethernet && !device.is_loopback => {
                LinkError::NotEthernet { name }
            }
            Some(device) if device.is_ipvlan() => LinkError::InterfaceIsIpvlan { name },
            Some(Device { master: Some(_), .. }) => LinkError::InterfaceIsMember { name },
            Some(Device { mtu: mtu @ ..MIN_FRAME, .. }) => LinkError::MtuTooSmall { name, mtu },
            Some(device) => {
                let capacity = device.mtu.clamp(STANDARD_MTU, MAX_MTU);
                let host_ips = all_ips().into_iter().map(|ip| host_of(ip).bytes).collect();
                return Ok(Self {
                    watch,
                    first_index: device.index,
                    device,
                    ether_type,
                    capacity,
                    host_ips,
                });
            }
        };
        Err(error.into())
    }

    pub(super) fn device(&self) -> &Device {
        &self.device
    }

    pub(super) fn ethtool(&self) -> Ethtool<'_> {
        Ethtool::new(&self.watch, &self.device.name)
    }

    /// See [`DeviceWatch::take_changed`].
    pub(super) fn take_changed(&mut self) -> bool {
        self.watch.take_changed()
    }

    /// See [`DeviceWatch::generation`].
    pub(super) fn generation(&self) -> u32 {
        self.watch.generation()
    }

    pub(super) fn ether_type(&self) -> u16 {
        self.ether_type
    }

    /// The longest RCP frame that the link will ever carry.
    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(super) fn profile(&self, receive_frames: usize, batch_frames: usize) -> LinkProfile {
        let max_frame = self.device.mtu.clamp(MIN_FRAME, self.capacity);
        LinkProfile {
            interface: self.first_index as usize,
            address: Some(Host::new(NETWORK, &self.device.mac)),
            everyone: Some(Host::new(NETWORK, &BROADCAST)),
            aliases: self.host_ips.clone(),
            usual_frame: max_frame.min(STANDARD_MTU),
            ..LinkProfile::new(Medium::Ethernet, max_frame, receive_frames as u32, batch_frames)
        }
    }

    /// The Ethernet header of a frame for `to`.
    #[inline]
    pub(super) fn header(&self, to: Host) -> [u8; HEADER_BYTES] {
        let mut header = [0; HEADER_BYTES];
        header[..SOURCE_OFFSET].copy_from_slice(&to.bytes[..SOURCE_OFFSET]);
        header[SOURCE_OFFSET..ETHER_TYPE_OFFSET].copy_from_slice(&self.device.mac);
        header[ETHER_TYPE_OFFSET..].copy_from_slice(&self.ether_type.to_be_bytes());
        header
    }

    /// Makes the next [`Self::refresh`] see the end of a change that has begun. Going down is
    /// the first step of a removal, and the only one that wakes a socket.
    pub(super) fn request_update(&self) -> io::Result<()> {
        self.watch.ask()
    }

    /// Catches up with the interface. Returns whether the profile has changed.
    pub(super) fn refresh(&mut self) -> io::Result<bool> {
        let Some(now) = self.watch.current()? else {
            return Err(LinkError::InterfaceRemoved { name: self.device.name.clone() }.into());
        };
        let changed = (now.mtu, now.mac) != (self.device.mtu, self.device.mac);
        if *now != self.device {
            self.device = now.clone();
        }
        Ok(changed)
    }
}

/// Readable when [`Ethernet::refresh`] has a change to apply.
impl AsFd for Ethernet {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.watch.as_fd()
    }
}
