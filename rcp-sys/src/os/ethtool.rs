//! What a device's driver says about its NIC. None of these questions needs a privilege.

use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use zerocopy::{FromBytes, IntoBytes};

const ETH_FLAG_RXVLAN: u32 = 1 << 8;

/// A structure that the kernel fills in, without the command that precedes it.
///
/// # Safety
///
/// It must be as long as what the kernel writes for `COMMAND`.
unsafe trait Answer: FromBytes + IntoBytes {
    const COMMAND: u32;
}

/// `struct ethtool_drvinfo`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct DriverInfo {
    driver: [u8; 32],
    rest: [u8; 160],
}

/// `struct ethtool_coalesce`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct Coalescing {
    pub rx_usecs: u32,
    other_limits: [u32; 8],
    pub adaptive_rx: u32,
    rest: [u32; 12],
}

/// `struct ethtool_ringparam`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Rings {
    max_receive: u32,
    rest: [u32; 7],
}

/// `struct ethtool_value`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Flags(u32);

/// `struct ethtool_channels`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Channels {
    maxima: [u32; 4],
    receive_only: u32,
    transmit_only: u32,
    other: u32,
    combined: u32,
}

// SAFETY: `ETHTOOL_GDRVINFO` writes 196 bytes.
unsafe impl Answer for DriverInfo {
    const COMMAND: u32 = 0x03;
}
// SAFETY: `ETHTOOL_GCOALESCE` writes 23 words.
unsafe impl Answer for Coalescing {
    const COMMAND: u32 = 0x0e;
}
// SAFETY: `ETHTOOL_GRINGPARAM` writes 9 words.
unsafe impl Answer for Rings {
    const COMMAND: u32 = 0x10;
}
// SAFETY: `ETHTOOL_GFLAGS` writes 2 words.
unsafe impl Answer for Flags {
    const COMMAND: u32 = 0x25;
}
// SAFETY: `ETHTOOL_GCHANNELS` writes 9 words.
unsafe impl Answer for Channels {
    const COMMAND: u32 = 0x3c;
}

/// A device to put questions to. `None` means that its driver has no answer.
pub(crate) struct Ethtool<'a> {
    socket: BorrowedFd<'a>,
    device: &'a str,
}

impl<'a> Ethtool<'a> {
    /// Any socket of the device's namespace will do.
    pub(crate) fn new(socket: &'a impl AsFd, device: &'a str) -> Self {
        Self { socket: socket.as_fd(), device }
    }

    pub(crate) fn driver(&self) -> Option<String> {
        let DriverInfo { driver, .. } = self.ask()?;
        Some(CStr::from_bytes_until_nul(&driver).ok()?.to_string_lossy().into_owned())
    }

    /// How many receive queues are in use.
    pub(crate) fn receive_queues(&self) -> u32 {
        self.ask().map_or(0, |it: Channels| it.receive_only + it.combined).max(1)
    }

    /// The most buffers that a receive queue can be set to hold.
    pub(crate) fn max_receive_ring(&self) -> Option<u32> {
        self.ask().map(|it: Rings| it.max_receive)
    }

    /// Whether `rx-vlan-offload` is on.
    pub(crate) fn strips_vlan_tags(&self) -> Option<bool> {
        self.ask().map(|Flags(flags)| flags & ETH_FLAG_RXVLAN != 0)
    }

    pub(crate) fn coalescing(&self) -> Option<Coalescing> {
        self.ask()
    }

    fn ask<T: Answer>(&self) -> Option<T> {
        #[repr(C)]
        struct Exchange<T>(u32, T);

        let mut exchange = Exchange(T::COMMAND, T::new_zeroed());
        let mut request = libc::ifreq {
            ifr_name: [0; libc::IFNAMSIZ],
            ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: (&raw mut exchange).cast() },
        };
        let name = &mut request.ifr_name[..libc::IFNAMSIZ - 1];
        name.iter_mut().zip(self.device.bytes()).for_each(|(place, byte)| *place = byte as _);
        let socket = self.socket.as_raw_fd();
        // SAFETY: the request points to the structure that its command names.
        let result = unsafe { libc::ioctl(socket, libc::SIOCETHTOOL as _, &raw mut request) };
        (result == 0).then_some(exchange.1)
    }
}
