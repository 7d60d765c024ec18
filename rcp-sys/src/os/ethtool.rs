//! What a device's driver says about its queues.

use std::os::fd::{AsFd, AsRawFd};

const ETHTOOL_GCHANNELS: u32 = 0x3c;

/// `struct ethtool_channels`.
#[derive(Default)]
#[repr(C)]
struct Channels {
    command: u32,
    maxima: [u32; 4],
    receive_only: u32,
    transmit_only: u32,
    other: u32,
    combined: u32,
}

/// How many receive queues the device has in use. Any socket of its namespace will do.
pub(crate) fn receive_queues(socket: impl AsFd, device: &str) -> u32 {
    let mut channels = Channels { command: ETHTOOL_GCHANNELS, ..Channels::default() };
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: (&raw mut channels).cast() },
    };
    for (place, byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(device.bytes()) {
        *place = byte as _;
    }
    // SAFETY: the request points to the structure that its command names.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) };
    // A driver that does not answer has one queue.
    (channels.receive_only + channels.combined).max(1)
}
