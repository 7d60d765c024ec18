//! Following the changes of one device, and of the IP addresses.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::{io, iter, mem};

use neli::consts::nl::NlmF;
use neli::consts::rtnl::Rtm;
use neli::nl::{NlPayload, Nlmsghdr};
use neli::rtnl::Ifinfomsg;
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, SockProtocol, recv};

use super::device::{Device, link_message};
use super::netlink::{Netlink, complete};

/// Follows one device through the kernel's notices, so that looking costs one cheap call.
#[derive(Debug)]
pub(crate) struct DeviceWatch {
    netlink: Netlink,
    index: u32,
    state: Option<Device>,
    has_changed: bool,
}

impl DeviceWatch {
    pub(crate) fn open(index: u32) -> io::Result<Self> {
        let netlink = Netlink::open(SockProtocol::NetlinkRoute, libc::RTMGRP_LINK as u32)?;
        let watch = Self { netlink, index, state: None, has_changed: false };
        watch.ask()?;
        Ok(watch)
    }

    /// Asks for a fresh report. The kernel first completes any change that is under way.
    pub(crate) fn ask(&self) -> io::Result<()> {
        let request = complete(link_message().ifi_index(self.index as i32).build());
        self.netlink.send(Rtm::Getlink, NlmF::empty(), request)
    }

    /// Whether [`Self::current`] has come across a change of the device, or of any VLAN, since the
    /// last call. A change of offloads counts, though [`Device`] does not show it.
    pub(crate) fn take_changed(&mut self) -> bool {
        mem::take(&mut self.has_changed)
    }

    /// The device as it is now, or `None` once it has been removed.
    pub(crate) fn current(&mut self) -> io::Result<Option<&Device>> {
        let mut missed_notices = false;
        loop {
            match self.netlink.receive() {
                Ok(messages) => messages.iter().for_each(|message| self.apply(message)),
                Err(error) => match error.raw_os_error() {
                    Some(libc::ENOBUFS) => missed_notices = true,
                    // Only now is there room for the answer.
                    Some(libc::EAGAIN) if mem::take(&mut missed_notices) => self.ask()?,
                    Some(libc::EAGAIN) => return Ok(self.state.as_ref()),
                    _ => return Err(error),
                },
            }
        }
    }

    fn apply(&mut self, message: &Nlmsghdr<u16, Ifinfomsg>) {
        match message.nl_payload() {
            NlPayload::Payload(link) => {
                let Some(device) = Device::parse(link) else { return };
                self.has_changed |= device.is_vlan() || device.index == self.index;
                if device.index == self.index {
                    self.state = (Rtm::from(*message.nl_type()) != Rtm::Dellink).then_some(device);
                }
            }
            NlPayload::Err(failure) if -failure.error() == libc::ENODEV => self.state = None,
            _ => {}
        }
    }
}

impl AsFd for DeviceWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.netlink.as_fd()
    }
}

/// Tells when an IP address has come or gone, on any device.
#[derive(Debug)]
pub(crate) struct AddressWatch(Netlink);

impl AddressWatch {
    pub(crate) fn open() -> io::Result<Self> {
        let groups = libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        Netlink::open(SockProtocol::NetlinkRoute, groups as u32).map(Self)
    }

    /// Whether there have been notices since the last call. What they say is not read.
    pub(crate) fn take_changed(&mut self) -> bool {
        let next = || recv(self.as_fd().as_raw_fd(), &mut [0], MsgFlags::MSG_DONTWAIT);
        iter::repeat_with(next).take_while(|it| matches!(it, Ok(_) | Err(Errno::ENOBUFS))).count()
            > 0
    }
}

impl AsFd for AddressWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
