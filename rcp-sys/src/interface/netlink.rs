//! What the kernel says about devices and routes.
//!
//! Netlink answers for the namespace in which the socket was opened. `/sys` may show another.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::{io, iter, mem};

use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, recv, send,
    socket,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The longest datagram that the kernel makes of a listing.
const DATAGRAM_BYTES: usize = 32 << 10;
const ROUTING: SockProtocol = SockProtocol::NetlinkRoute;
const NETNSA_NSID: u16 = 1;

/// `struct nlmsghdr`.
#[derive(Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct MessageHeader {
    len: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    sender: u32,
}

/// `struct ifinfomsg`.
#[derive(Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct DeviceHeader {
    family: u8,
    padding: u8,
    hardware: u16,
    index: u32,
    flags: u32,
    changed: u32,
}

/// `struct rtmsg`.
#[derive(Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct RouteHeader {
    family: u8,
    prefix_len: u8,
    source_prefix_len: u8,
    tos: u8,
    table: u8,
    rest: [u8; 7],
}

/// The state of a network device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Device {
    pub index: u32,
    pub name: String,
    pub mac: [u8; 6],
    pub mtu: usize,
    pub is_up: bool,
    pub has_carrier: bool,
    pub is_ethernet: bool,
    pub is_loopback: bool,
    /// The type of a virtual device, such as `bridge`.
    pub kind: String,
    /// The bond or bridge that takes this device's frames.
    pub master: Option<u32>,
    /// The device that a VLAN or the like is built on, or the other end of a veth.
    pub parent: Option<Parent>,
}

/// A device's index, and whether it is in the same namespace as the one that refers to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Parent {
    Beside(u32),
    Elsewhere(u32),
}

impl Device {
    /// Whether it gets its frames from other devices, as a bond, a bridge or a VLAN does.
    pub(crate) fn is_stacked(&self) -> bool {
        !matches!(self.kind.as_str(), "" | "veth" | "tun")
    }

    pub(crate) fn is_veth(&self) -> bool {
        self.kind == "veth"
    }

    pub(crate) fn is_vlan(&self) -> bool {
        self.kind == "vlan"
    }

    pub(crate) fn is_ipvlan(&self) -> bool {
        matches!(self.kind.as_str(), "ipvlan" | "ipvtap")
    }

    fn parse(message: &[u8]) -> Option<Self> {
        let (header, rest) = DeviceHeader::read_from_prefix(message).ok()?;
        // Bridges report on their ports in messages of the same kinds, under their own family.
        if i32::from(header.family) != libc::AF_UNSPEC {
            return None;
        }
        let info = attribute(rest, libc::IFLA_LINKINFO).unwrap_or_default();
        let takes_frames = text(info, libc::IFLA_INFO_SLAVE_KIND) != "vrf";
        let parent = match attribute(rest, libc::IFLA_LINK_NETNSID) {
            Some(_) => Parent::Elsewhere,
            None => Parent::Beside,
        };
        Some(Self {
            index: header.index,
            name: text(rest, libc::IFLA_IFNAME),
            mac: value(rest, libc::IFLA_ADDRESS).unwrap_or_default(),
            mtu: value::<u32>(rest, libc::IFLA_MTU)? as usize,
            is_up: header.flags & libc::IFF_UP as u32 != 0,
            has_carrier: header.flags & libc::IFF_LOWER_UP as u32 != 0,
            is_ethernet: header.hardware == libc::ARPHRD_ETHER,
            is_loopback: header.hardware == libc::ARPHRD_LOOPBACK,
            kind: text(info, libc::IFLA_INFO_KIND),
            master: value(rest, libc::IFLA_MASTER).filter(|_| takes_frames),
            parent: value(rest, libc::IFLA_LINK).map(parent),
        })
    }
}

/// The devices that have a default route, the most preferred first.
pub(super) fn default_routes() -> io::Result<Vec<u32>> {
    let parse = |message: &[u8]| {
        let (header, rest) = RouteHeader::read_from_prefix(message).ok()?;
        let metric = value::<u32>(rest, libc::RTA_PRIORITY).unwrap_or(0);
        let device = value::<u32>(rest, libc::RTA_OIF)?;
        let is_default = header.prefix_len == 0 && header.table == libc::RT_TABLE_MAIN;
        is_default.then_some((header.family, metric, device))
    };
    let request = RouteHeader::default();
    let mut routes = Netlink::routing()?.list(libc::RTM_GETROUTE, request.as_bytes(), parse)?;
    routes.sort_unstable();
    Ok(routes.into_iter().map(|(_, _, device)| device).collect())
}

/// Follows one device through the kernel's notices, so that looking costs one cheap call.
#[derive(Debug)]
pub(crate) struct DeviceWatch {
    netlink: Netlink,
    index: u32,
    state: Option<Device>,
    has_news: bool,
}

impl DeviceWatch {
    pub(crate) fn open(index: u32) -> io::Result<Self> {
        let netlink = Netlink::open(ROUTING, libc::RTMGRP_LINK as u32)?;
        let watch = Self { netlink, index, state: None, has_news: false };
        watch.ask()?;
        Ok(watch)
    }

    /// Asks for a fresh report. The kernel first completes any change that is under way.
    pub(crate) fn ask(&self) -> io::Result<()> {
        let header = DeviceHeader { index: self.index, ..DeviceHeader::default() };
        self.netlink.request(libc::RTM_GETLINK, 0, header.as_bytes())
    }

    /// Whether [`Self::current`] has come across a change of the device, or of any VLAN, since the
    /// last call. A change of offloads counts, though [`Device`] does not show it.
    pub(crate) fn take_news(&mut self) -> bool {
        mem::take(&mut self.has_news)
    }

    /// The device as it is now, or `None` once it has been removed.
    pub(crate) fn current(&mut self) -> io::Result<Option<&Device>> {
        let mut missed_notices = false;
        loop {
            match self.netlink.receive() {
                Ok(datagram) => {
                    for (kind, message) in messages(datagram) {
                        let device = Device::parse(message);
                        self.has_news |= device.as_ref().is_some_and(Device::is_vlan);
                        let ours = device.filter(|it| it.index == self.index);
                        self.has_news |= ours.is_some();
                        match kind {
                            libc::RTM_NEWLINK => self.state = ours.or(self.state.take()),
                            libc::RTM_DELLINK if ours.is_some() => self.state = None,
                            _ if error_in(kind, message) == Some(Errno::ENODEV) => {
                                self.state = None;
                            }
                            _ => {}
                        }
                    }
                }
                Err(Errno::ENOBUFS) => missed_notices = true,
                // Only now is there room for the answer.
                Err(Errno::EAGAIN) if missed_notices => {
                    missed_notices = false;
                    self.ask()?;
                }
                Err(Errno::EAGAIN) => return Ok(self.state.as_ref()),
                Err(error) => return Err(error.into()),
            }
        }
    }
}

impl AsFd for DeviceWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.netlink.as_fd()
    }
}

/// A netlink socket. It never waits: the kernel answers within the call that asks.
#[derive(Debug)]
pub(crate) struct Netlink {
    socket: OwnedFd,
    buffer: Vec<u8>,
}

impl Netlink {
    pub(crate) fn open(protocol: SockProtocol, groups: u32) -> io::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let socket = socket(AddressFamily::Netlink, SockType::Raw, flags, protocol)?;
        bind(socket.as_raw_fd(), &NetlinkAddr::new(0, groups))?;
        Ok(Self { socket, buffer: vec![0; DATAGRAM_BYTES] })
    }

    pub(super) fn routing() -> io::Result<Self> {
        Self::open(ROUTING, 0)
    }

    /// Every device of the socket's namespace.
    pub(super) fn devices(&mut self) -> io::Result<Vec<Device>> {
        self.list(libc::RTM_GETLINK, DeviceHeader::default().as_bytes(), Device::parse)
    }

    /// The ids by which the socket's namespace knows others.
    pub(super) fn namespaces(&mut self) -> io::Result<Vec<i32>> {
        // A `struct rtgenmsg`, padded.
        const HEADER: [u8; 4] = [0; 4];
        self.list(libc::RTM_GETNSID, &HEADER, |it| value(it.get(HEADER.len()..)?, NETNSA_NSID))
    }

    /// Every device of another namespace. This needs `CAP_NET_ADMIN` there.
    pub(super) fn devices_in(&mut self, namespace: i32) -> io::Result<Vec<Device>> {
        let (header, target) = (DeviceHeader::default(), [8, libc::IFLA_TARGET_NETNSID]);
        let request = [header.as_bytes(), target.as_bytes(), namespace.as_bytes()].concat();
        self.list(libc::RTM_GETLINK, &request, Device::parse)
    }

    fn request(&self, kind: u16, flags: i32, body: &[u8]) -> io::Result<()> {
        let header = MessageHeader {
            len: (size_of::<MessageHeader>() + body.len()) as u32,
            kind,
            flags: (libc::NLM_F_REQUEST | flags) as u16,
            ..MessageHeader::default()
        };
        send(self.socket.as_raw_fd(), &[header.as_bytes(), body].concat(), MsgFlags::empty())?;
        Ok(())
    }

    fn receive(&mut self) -> nix::Result<&[u8]> {
        let len = recv(self.socket.as_raw_fd(), &mut self.buffer, MsgFlags::empty())?;
        Ok(&self.buffer[..len])
    }

    fn list<T>(
        &mut self,
        kind: u16,
        body: &[u8],
        parse: impl Fn(&[u8]) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        self.exchange(kind, libc::NLM_F_DUMP, body, parse)
    }

    /// Makes a request, and parses the answers up to the end of a listing or the acknowledgement.
    pub(crate) fn exchange<T>(
        &mut self,
        kind: u16,
        flags: i32,
        body: &[u8],
        parse: impl Fn(&[u8]) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        self.request(kind, flags | libc::NLM_F_ACK, body)?;
        let mut items = Vec::new();
        loop {
            for (kind, message) in messages(self.receive()?) {
                if let Some(error) = error_in(kind, message) {
                    return Err(error.into());
                } else if matches!(kind.into(), libc::NLMSG_DONE | libc::NLMSG_ERROR) {
                    return Ok(items);
                }
                items.extend(parse(message));
            }
        }
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The kind and body of each message in a datagram.
fn messages(mut datagram: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    iter::from_fn(move || {
        let (header, _) = MessageHeader::read_from_prefix(datagram).ok()?;
        let body = take_record(&mut datagram, size_of::<MessageHeader>(), header.len as usize)?;
        Some((header.kind, body))
    })
}

fn error_in(kind: u16, message: &[u8]) -> Option<Errno> {
    let (code, _) = i32::read_from_prefix(message).ok()?;
    (i32::from(kind) == libc::NLMSG_ERROR && code != 0).then(|| Errno::from_raw(-code))
}

fn attribute(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let ([len, kind], _) = <[u16; 2]>::read_from_prefix(attributes).ok()?;
        let body = take_record(&mut attributes, size_of::<[u16; 2]>(), len.into())?;
        if kind & libc::NLA_TYPE_MASK as u16 == wanted {
            return Some(body);
        }
    }
}

/// The start of an attribute, since newer kernels add fields at the end.
pub(crate) fn value<T: FromBytes>(attributes: &[u8], wanted: u16) -> Option<T> {
    Some(T::read_from_prefix(attribute(attributes, wanted)?).ok()?.0)
}

fn text(attributes: &[u8], wanted: u16) -> String {
    let bytes = attribute(attributes, wanted).unwrap_or_default();
    String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned()
}

/// Takes a record of `len` bytes and its padding off `records`, and returns its body.
fn take_record<'a>(records: &mut &'a [u8], header_len: usize, len: usize) -> Option<&'a [u8]> {
    let body = records.get(header_len..len)?;
    *records = records.get(len.next_multiple_of(4)..).unwrap_or_default();
    Some(body)
}
