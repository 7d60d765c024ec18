//! Raw Ethernet frames through `AF_XDP`, past the kernel's network stack.
//!
//! A packet link works alongside. It receives whatever the program passes on: the frames for shared
//! ports, which other processes may want too, those on a queue that was added later, and during a
//! [`Fallback`] all of them.

mod fallback;
mod program;
mod setup;
mod sockets;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use rcp_core::{Batch, Host, LinkProfile, Multicast};

use super::{Link, LinkCounters, Listener, Log, Opener, PacketLink, Sockets, ethernet};
use crate::interface::{Interface, Topology};
use crate::link::Stamp;
use crate::os::bpf::Hook;
use fallback::Fallback;
use setup::{Attachment, missing_privilege};

/// The link that takes this process's frames from the driver, and hands its own straight to it.
#[derive(Debug)]
pub(crate) struct XdpLink {
    xdp: Attachment,
    packet: PacketLink,
    epoll: Epoll,
    topology: Topology,
    fallback: Option<Fallback>,
    /// Whether frames wait in the send ring for another system call.
    is_stalled: bool,
    /// Which socket is read first. It moves on, so that no queue starves the others.
    first_queue: usize,
    send_failures: u64,
    log: Option<Log>,
}

impl XdpLink {
    pub(crate) fn open(interface: &Interface, ether_type: u16) -> io::Result<Self> {
        let packet = open_packet_link(interface, ether_type)?;
        let hook = match packet.ethernet().device() {
            device if device.is_stacked() => None,
            // A veth's own hook is the slower of the two, and turns off its other end's offloads.
            device if device.is_veth() => Some(Hook::Generic),
            _ => Some(Hook::Driver),
        };
        Self::beside(packet, hook)
    }

    /// Takes the steps of [`Self::open`] that leave the interface as it is.
    pub(crate) fn dry_run(interface: &Interface, ether_type: u16) -> io::Result<()> {
        Attachment::dry_run(open_packet_link(interface, ether_type)?.ethernet())
    }

    pub(super) fn beside(packet: PacketLink, hook: Option<Hook>) -> io::Result<Self> {
        let xdp = Attachment::new(packet.ethernet(), hook)?;
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let others = [packet.descriptor(), packet.ethernet().as_fd()];
        for descriptor in xdp.sockets.iter().map(AsFd::as_fd).chain(others) {
            epoll.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        }
        let mut link = Self {
            xdp,
            packet,
            epoll,
            topology: Topology::open()?,
            fallback: None,
            is_stalled: false,
            first_queue: 0,
            send_failures: 0,
            log: None,
        };
        link.choose_path()?;
        Ok(link)
    }

    /// How frames reach this process, in words for the user.
    pub(crate) fn mode(&self) -> &'static str {
        match self.xdp.hook {
            _ if self.fallback.is_some() => "sending only",
            _ if self.xdp.sockets[0].layout().is_zero_copy() => "zero-copy",
            Some(Hook::Generic) => "copy mode, generic hook",
            _ => "copy mode",
        }
    }

    /// Steers frames to the sockets, unless the interface as it is now needs the fallback.
    fn choose_path(&mut self) -> io::Result<()> {
        let fallback = Fallback::find(self.packet.ethernet(), &mut self.topology)?;
        self.xdp.set_steering(fallback.is_none())?;
        if let Some(new) = fallback.as_ref().filter(|_| fallback != self.fallback) {
            self.log = Some(Log::Warning(new.to_string()));
        }
        self.fallback = fallback;
        Ok(())
    }

    /// Gets the kernel to take what is in the send ring. A zero-copy driver needs one call and
    /// goes on by itself. Otherwise each call sends a few frames, and stops at one that is dropped.
    fn flush(&mut self) {
        let socket = &mut self.xdp.sockets[0];
        let mut before = u32::MAX;
        let is_stalled = loop {
            self.send_failures += u64::from(socket.flush() == Err(Errno::EBUSY));
            let unsent = if socket.layout().is_zero_copy() { 0 } else { socket.unsent_chunks() };
            if unsent == 0 || unsent >= before {
                break unsent > 0;
            }
            before = unsent;
        };
        if self.is_stalled != is_stalled {
            self.is_stalled = is_stalled;
            // The socket is writable, so this brings the driver back to `maintain` until it clears.
            let wake = if is_stalled { EpollFlags::EPOLLOUT } else { EpollFlags::empty() };
            let _ = self.epoll.modify(socket, &mut EpollEvent::new(EpollFlags::EPOLLIN | wake, 0));
        }
    }
}

fn open_packet_link(interface: &Interface, ether_type: u16) -> io::Result<PacketLink> {
    PacketLink::open(interface, ether_type).map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => missing_privilege().into(),
        _ => error,
    })
}

impl Link for XdpLink {
    fn profile(&self) -> LinkProfile {
        let profile = self.packet.profile();
        let ours = self.xdp.sockets[0].layout().receive_frames() as u32;
        LinkProfile { receive_frames: profile.receive_frames.min(ours), ..profile }
    }

    fn receive(&mut self, budget: usize, sink: &mut dyn FnMut(Host, &[u8], Stamp)) -> usize {
        let mut delivered = 0;
        let queues = self.xdp.sockets.len();
        for queue in (self.first_queue..queues).chain(0..self.first_queue) {
            self.xdp.sockets[queue].receive(budget - delivered, |frame| {
                if let Some((source, frame)) = ethernet::split(frame) {
                    sink(source, frame, None);
                    delivered += 1;
                }
            });
            if delivered == budget {
                self.first_queue = (queue + 1) % queues;
                break;
            }
        }
        delivered + self.packet.receive(budget, sink)
    }

    fn send(&mut self, batch: &mut Batch) {
        let device = self.packet.ethernet().device();
        if !(device.is_up && device.has_carrier) || self.packet.ethernet().generation() > 0 {
            // The ring would fill and stay full, where the packet link drops and counts, or has a
            // new interface.
            return self.packet.send(batch);
        }
        while !batch.is_empty() {
            let (socket, ethernet) = (&mut self.xdp.sockets[0], self.packet.ethernet());
            let pushed = batch.frames().take_while(|frame| {
                let [head, payload, trailer] = frame.parts;
                socket.push([&ethernet.header(frame.to.host), head, payload, trailer])
            });
            let pushed = pushed.count();
            batch.consume(pushed);
            self.flush();
            if pushed == 0 {
                break;
            }
        }
    }

    fn maintain(&mut self) -> io::Result<bool> {
        if self.xdp.sockets[0].unsent_chunks() > 0 || self.is_stalled {
            self.flush();
        }
        let has_changed = self.packet.maintain()?;
        if self.packet.ethernet_mut().take_changed() {
            self.choose_path()?;
        }
        Ok(has_changed)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }

    fn opener(&self) -> Opener {
        self.packet.opener()
    }

    fn attach(&mut self, listener: Listener, sockets: Sockets) -> io::Result<()> {
        if let Listener::Port(port) = listener {
            self.xdp.ports.set(program::port_key(port.0), true)?;
        }
        self.packet.attach(listener, sockets)
    }

    fn detach(&mut self, listener: Listener) -> Option<Sockets> {
        if let Listener::Port(port) = listener {
            // Every port has its entry, so writing one cannot fail.
            let _ = self.xdp.ports.set(program::port_key(port.0), false);
        }
        self.packet.detach(listener)
    }

    fn multicast_host(&self, set: Multicast) -> Host {
        self.packet.multicast_host(set)
    }

    fn poll_log(&mut self) -> Option<Log> {
        self.log.take().or_else(|| self.packet.poll_log())
    }

    fn caveat(&self) -> Option<String> {
        self.fallback.as_ref().map(Fallback::to_string)
    }

    fn counters(&mut self) -> LinkCounters {
        let mut counters = self.packet.counters();
        counters.receive_overflows += self.xdp.sockets.iter().map(|it| it.overflows()).sum::<u64>();
        counters.send_failures += self.send_failures;
        counters
    }
}
