//! Raw Ethernet frames through `AF_XDP`, past the kernel's network stack.
//!
//! A packet link works alongside. It hears whatever the program passes on: the frames for shared
//! ports, which other processes may want too, and those on a queue that was added later.

mod program;
mod setup;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use rcp_core::{Batch, Host, LinkProfile, Multicast, Port};

use super::{Link, LinkCounters, LinkError, PacketLink, ethernet};
use crate::interface::Interface;
use crate::link::Stamp;
use crate::os::bpf::Hook;
use setup::Attachment;

fn missing_privilege() -> LinkError {
    LinkError::missing_privilege("xdp", "cap_net_raw,cap_net_admin,cap_bpf")
}

/// The link that takes this process's frames from the driver, and hands its own straight to it.
#[derive(Debug)]
pub(crate) struct XdpLink {
    xdp: Attachment,
    packet: PacketLink,
    epoll: Epoll,
    is_zero_copy: bool,
    /// Whether frames wait in the send ring for another system call.
    is_stalled: bool,
    /// Which socket is read first. It moves on, so that no queue starves the others.
    first_queue: usize,
    send_failures: u64,
}

impl XdpLink {
    pub(crate) fn open(interface: &Interface, ether_type: u16) -> io::Result<Self> {
        let packet = open_packet_link(interface, ether_type)?;
        // A veth's own hook is the slower of the two, and turns off its other end's offloads.
        let is_veth = packet.ethernet().device().kind == "veth";
        Self::beside(packet, if is_veth { Hook::Generic } else { Hook::Driver })
    }

    /// Takes the steps of [`Self::open`] that leave the interface as it is.
    pub(crate) fn rehearse(interface: &Interface, ether_type: u16) -> io::Result<()> {
        Attachment::rehearse(open_packet_link(interface, ether_type)?.ethernet())
    }

    pub(super) fn beside(packet: PacketLink, hook: Hook) -> io::Result<Self> {
        let xdp = Attachment::new(packet.ethernet(), hook)?;
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let others = [packet.descriptor(), packet.ethernet().as_fd()];
        for descriptor in xdp.sockets.iter().map(AsFd::as_fd).chain(others) {
            epoll.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        }
        Ok(Self {
            is_zero_copy: xdp.sockets[0].is_zero_copy(),
            xdp,
            packet,
            epoll,
            is_stalled: false,
            first_queue: 0,
            send_failures: 0,
        })
    }

    /// How frames reach this process, in words for the user.
    pub(crate) fn mode(&self) -> &'static str {
        match (self.is_zero_copy, self.xdp.hook) {
            (true, _) => "zero-copy",
            (false, Hook::Driver) => "copy mode",
            (false, Hook::Generic) => "copy mode, generic hook",
        }
    }

    /// Gets the kernel to take what is in the send ring. A zero-copy driver needs one call and
    /// goes on by itself. Otherwise each call sends a few frames, and stops at one that is dropped.
    fn flush(&mut self) {
        let socket = &mut self.xdp.sockets[0];
        let mut before = u32::MAX;
        let is_stalled = loop {
            self.send_failures += u64::from(socket.flush() == Err(Errno::EBUSY));
            let unsent = if self.is_zero_copy { 0 } else { socket.unsent_chunks() };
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
        let receive_frames = profile.receive_frames.min(self.xdp.layout.receive_frames() as u32);
        LinkProfile { receive_frames, ..profile }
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
        if !(device.is_up && device.has_carrier) {
            // The ring would fill and stay full, where the packet link drops and counts.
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
        self.packet.maintain()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }

    fn open_port(&mut self, port: Port) -> io::Result<()> {
        self.packet.open_port(port)?;
        Ok(self.xdp.ports.set(program::port_key(port.0), true)?)
    }

    fn close_port(&mut self, port: Port) {
        // Every port has its entry, so writing one cannot fail.
        let _ = self.xdp.ports.set(program::port_key(port.0), false);
        self.packet.close_port(port);
    }

    fn multicast_host(&self, set: Multicast) -> Host {
        self.packet.multicast_host(set)
    }

    fn join(&mut self, set: Multicast) -> io::Result<()> {
        self.packet.join(set)
    }

    fn leave(&mut self, set: Multicast) {
        self.packet.leave(set);
    }

    fn counters(&mut self) -> LinkCounters {
        let mut counters = self.packet.counters();
        counters.receive_overflows += self.xdp.sockets.iter().map(|it| it.overflows()).sum::<u64>();
        counters.send_failures += self.send_failures;
        counters
    }
}
