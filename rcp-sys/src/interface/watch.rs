//! Following the changes of one device, and of the IP addresses.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::{io, iter, mem};

use neli::consts::nl::NlmF;
use neli::consts::rtnl::{Ifla, Rtm};
use neli::nl::{NlPayload, Nlmsghdr};
use neli::rtnl::Ifinfomsg;
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, SockProtocol, recv};

use super::device::{Device, link_message};
use super::netlink::{Netlink, attribute, complete};

/// Follows one device through the kernel's notices, so that looking costs one cheap call. Once it
/// has been removed, the next device that is up under its name takes its place.
#[derive(Debug)]
pub(crate) struct DeviceWatch {
    netlink: Netlink,
    index: u32,
    /// The name that it had when it was removed.
    vacant_name: Option<String>,
    state: Option<Device>,
    has_changed: bool,
    /// Whether only a fresh report can tell its state.
    is_stale: bool,
    generation: u32,
}

impl DeviceWatch {
    pub(crate) fn open(index: u32) -> io::Result<Self> {
        let netlink = Netlink::open(SockProtocol::NetlinkRoute, libc::RTMGRP_LINK as u32)?;
        let (vacant_name, state, has_changed, is_stale, generation) = Default::default();
        let watch = Self { netlink, index, vacant_name, state, has_changed, is_stale, generation };
        watch.ask()?;
        Ok(watch)
    }

    /// Asks for a fresh report. The kernel first completes any change that is under way.
    pub(crate) fn ask(&self) -> io::Result<()> {
        let request = match &self.vacant_name {
            Some(name) => {
                link_message().rtattrs([attribute(Ifla::Ifname, &**name)].into_iter().collect())
            }
            None => link_message().ifi_index(self.index as i32),
        };
        self.netlink.send(Rtm::Getlink, NlmF::empty(), complete(request.build()))
    }

    /// How often another device has taken its place. The index may be the same even so.
    pub(crate) fn generation(&self) -> u32 {
        self.generation
    }

    /// Whether [`Self::current`] has come across a change of the device, or of any VLAN, since the
    /// last call. A change of offloads counts, though [`Device`] does not show it.
    pub(crate) fn take_changed(&mut self) -> bool {
        mem::take(&mut self.has_changed)
    }

    /// The device as it is now, or `None` while it is removed.
    pub(crate) fn current(&mut self) -> io::Result<Option<&Device>> {
        loop {
            match self.netlink.receive() {
                Ok(messages) => messages.iter().for_each(|message| self.apply(message)),
                Err(error) => match error.raw_os_error() {
                    Some(libc::ENOBUFS) => self.is_stale = true,
                    // Only now is there room for the answer.
                    Some(libc::EAGAIN) if mem::take(&mut self.is_stale) => self.ask()?,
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
                let exists = Rtm::from(*message.nl_type()) != Rtm::Dellink;
                // By the time that it is up, it has been given its name and its settings.
                if self
                    .vacant_name
                    .take_if(|it| exists && device.is_up && *it == device.name)
                    .is_some()
                {
                    (self.index, self.generation) = (device.index, self.generation + 1);
                }
                let is_watched = device.index == self.index && self.vacant_name.is_none();
                self.has_changed |= device.is_vlan() || is_watched;
                if is_watched && exists {
                    self.state = Some(device);
                } else if is_watched {
                    (self.state, self.vacant_name) = (None, Some(device.name));
                }
            }
            NlPayload::Err(failure) if -failure.error() == libc::ENODEV => {
                // The question may be older than the device that has since taken the name.
                if let Some(device) = self.state.take() {
                    (self.vacant_name, self.is_stale) = (Some(device.name), true);
                }
            }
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
