//! Raw Ethernet frames through an `AF_PACKET` socket.

mod filter;
mod subscription;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use std::sync::Arc;

use foldhash::HashMap;
use nix::errno::Errno;
use nix::sys::socket::{getsockopt, sockopt};
use rcp_core::{Batch, Host, LinkProfile, Multicast, Outgoing};

use self::subscription::{Subscription, Subscriptions};
use super::ethernet::{self, Ethernet, HEADER_BYTES, multicast_mac};
use super::ports::{self, Ports};
use super::{
    Link, LinkCounters, LinkError, Listener, Log, NETWORK, Opener, Sockets, buffers, own_sockets,
};
use crate::interface::Interface;
use crate::link::Stamp;
use crate::os::packet::{PacketSocket, ReceiveRing};
use crate::os::socket::{GATHERED_FRAMES, has_queued_output, send_frame, send_gathered};

/// Up to this size, copying a lone frame together is cheaper than having the kernel gather it.
const SMALL_FRAME: usize = 2048;
const FRONT_BYTES: usize = 64;

/// A mapped ring for receiving, and one system call for each batch sent.
#[derive(Debug)]
pub(crate) struct PacketLink {
    socket: Arc<PacketSocket>,
    ring: ReceiveRing,
    ethernet: Ethernet,
    /// That of the interface which the socket is bound to.
    generation: u32,
    subscriptions: Arc<Subscriptions>,
    attached: HashMap<Listener, Subscription>,
    /// The ports of those that are attached.
    ports: Ports,
    /// Each frame's Ethernet header, with its own head if that is short: one part less to gather.
    fronts: Box<[[u8; FRONT_BYTES]; GATHERED_FRAMES]>,
    small_frame: Box<[u8; HEADER_BYTES + SMALL_FRAME]>,
    counters: LinkCounters,
    log: Option<Log>,
}

pub(super) fn open_socket() -> io::Result<PacketSocket> {
    PacketSocket::open().map_err(|error| match error {
        Errno::EPERM | Errno::EACCES => {
            LinkError::missing_privilege("packet", "cap_net_raw").into()
        }
        other => io::Error::from(other),
    })
}

impl PacketLink {
    pub(crate) fn open(interface: &Interface, ether_type: u16) -> io::Result<Self> {
        let socket = Arc::new(open_socket()?);
        let ethernet = Ethernet::open(interface, ether_type)?;
        buffers::grow_for_sending(&socket);
        let subscriptions = Subscriptions::new(Arc::clone(&socket), interface.index)?;
        let ring = ReceiveRing::attach(&socket, ethernet.capacity())?;
        // Last, so that no frame arrives unfiltered or outside the ring.
        socket.bind(interface.index, ether_type)?;
        Ok(Self {
            socket,
            ring,
            ethernet,
            generation: 0,
            subscriptions,
            attached: HashMap::default(),
            ports: Ports::new(),
            fronts: Box::new([[0; FRONT_BYTES]; GATHERED_FRAMES]),
            small_frame: Box::new([0; _]),
            counters: LinkCounters::default(),
            log: None,
        })
    }

    pub(super) fn ethernet(&self) -> &Ethernet {
        &self.ethernet
    }

    pub(super) fn ethernet_mut(&mut self) -> &mut Ethernet {
        &mut self.ethernet
    }

    /// Sends frames from the front of a batch. Returns how many, or the error of the first.
    fn transmit(&mut self, batch: &Batch) -> nix::Result<usize> {
        let mut frames = batch.frames();
        if let (Some(frame), 0) = (frames.next(), frames.len())
            && frame.size() <= SMALL_FRAME
        {
            return self.transmit_small(frame);
        }
        let frames = self.fronts.iter_mut().zip(batch.frames()).map(|(front, frame)| {
            let [head, payload, trailer] = frame.parts;
            let (header, room) = front.split_at_mut(HEADER_BYTES);
            header.copy_from_slice(&self.ethernet.header(frame.to.host));
            match room.get_mut(..head.len()) {
                Some(room) => {
                    room.copy_from_slice(head);
                    [&front[..HEADER_BYTES + head.len()], payload, trailer, &[]]
                }
                None => [&front[..HEADER_BYTES], head, payload, trailer],
            }
        });
        send_gathered(&self.socket, frames)
    }

    fn transmit_small(&mut self, frame: Outgoing<'_>) -> nix::Result<usize> {
        self.small_frame[..HEADER_BYTES].copy_from_slice(&self.ethernet.header(frame.to.host));
        let mut len = HEADER_BYTES;
        for part in frame.parts.into_iter().filter(|part| !part.is_empty()) {
            self.small_frame[len..len + part.len()].copy_from_slice(part);
            len += part.len();
        }
        send_frame(&self.socket, &self.small_frame[..len]).map(|()| 1)
    }
}

impl Link for PacketLink {
    fn profile(&self) -> LinkProfile {
        self.ethernet.profile(self.ring.slots(), GATHERED_FRAMES)
    }

    fn receive(&mut self, budget: usize, sink: &mut dyn FnMut(Host, &[u8], Stamp)) -> usize {
        let mut delivered = 0;
        let mut deliver = |frame: &[u8], arrived| {
            let stamp = Some(arrived);
            // With very many ports, the filter also lets through those in between.
            if let Some((source, frame)) = ethernet::split(frame)
                && let Some((space, port)) = ports::destination(frame)
                && self.ports.contains(space, port)
            {
                sink(source, frame, stamp);
                delivered += 1;
            }
        };
        for _ in 0..budget {
            if !self.ring.pop(&mut deliver) {
                break;
            }
        }
        delivered
    }

    fn send(&mut self, batch: &mut Batch) {
        let mut retried = false;
        while !batch.is_empty() {
            match self.transmit(batch) {
                Ok(sent) => batch.consume(sent),
                Err(Errno::ENOBUFS | Errno::EAGAIN) if has_queued_output(&self.socket) => return,
                // The queue may have drained this moment, or the error be left from an outage.
                Err(_) if !retried => {
                    retried = true;
                    continue;
                }
                // A veth also says ENOBUFS for a frame that its other end will never take.
                Err(error) => {
                    self.log = Some(Log::Debug("frame not sent", error.into()));
                    self.counters.send_failures += 1;
                    batch.consume(1);
                }
            }
            retried = false;
        }
    }

    fn maintain(&mut self) -> io::Result<bool> {
        // Reading the error clears it. Left alone, it would keep the descriptor ready.
        if getsockopt(&self.socket, sockopt::SocketError)? != 0 {
            self.ethernet.request_update()?;
        }
        let has_changed = self.ethernet.refresh()?;
        if self.generation != self.ethernet.generation() {
            let index = self.ethernet.device().index;
            self.subscriptions.move_to(index)?;
            self.socket.bind(index, self.ethernet.ether_type())?;
            self.generation = self.ethernet.generation();
        }
        Ok(has_changed)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    fn opener(&self) -> Opener {
        let subscriptions = Arc::clone(&self.subscriptions);
        Box::new(move |listener| Ok(Box::new(subscriptions.add(listener)?)))
    }

    fn attach(&mut self, listener: Listener, sockets: Sockets) -> io::Result<()> {
        self.ports.insert(listener);
        self.attached.insert(listener, own_sockets(sockets));
        Ok(())
    }

    fn detach(&mut self, listener: Listener) -> Option<Sockets> {
        let subscription = self.attached.remove(&listener)?;
        self.ports.remove(listener);
        Some(Box::new(subscription))
    }

    fn multicast_host(&self, set: Multicast) -> Host {
        Host::new(NETWORK, &multicast_mac(set))
    }

    fn poll_log(&mut self) -> Option<Log> {
        self.log.take()
    }

    fn counters(&mut self) -> LinkCounters {
        self.counters.receive_overflows += u64::from(self.socket.take_overflows());
        self.counters
    }
}
