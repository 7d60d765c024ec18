//! Bare Ethernet frames, with no protocol at all: the floor that RCP is measured against.
//!
//! They take the packet link's way through the kernel, `sendmmsg` out and a mapped ring in, and
//! nothing else is done to them. Frames are whole, with their Ethernet header. No call blocks.
#![doc(hidden)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use nix::errno::Errno;

use super::ethernet::Ethernet;
use super::{buffers, packet};
use crate::Interface;
use crate::os::packet::{PacketSocket, ReceiveRing};
use crate::os::socket::{GATHERED_FRAMES, send_frame, send_gathered};

/// The most frames that [`Sender::send_batch`] takes.
pub const BATCH_FRAMES: usize = GATHERED_FRAMES;

/// Opens a socket for the frames of one EtherType. It needs `CAP_NET_RAW`.
pub fn open(interface: &Interface, ether_type: u16) -> io::Result<(Sender, Receiver)> {
    let socket = Arc::new(packet::open_socket()?);
    // This refuses the interfaces on which the frames would never arrive.
    Ethernet::open(interface, ether_type)?;
    buffers::grow_for_sending(&socket);
    let ring = ReceiveRing::attach(&socket, interface.mtu)?;
    socket.bind(interface.index, ether_type)?;
    Ok((Sender(socket.clone()), Receiver { socket, ring, interface: interface.index }))
}

/// The sending half of a socket. A full queue is [`io::ErrorKind::WouldBlock`].
#[derive(Debug)]
pub struct Sender(Arc<PacketSocket>);

impl Sender {
    /// Sends one frame.
    #[inline]
    pub fn send(&self, frame: &[u8]) -> io::Result<()> {
        send_frame(&self.0, frame).map_err(to_io)
    }

    /// Sends frames, each gathered from two parts, in one system call. Returns how many went.
    pub fn send_batch<'a>(&self, frames: impl Iterator<Item = [&'a [u8]; 2]>) -> io::Result<usize> {
        send_gathered(&self.0, frames.map(|[head, rest]| [head, rest, &[], &[]])).map_err(to_io)
    }
}

fn to_io(error: Errno) -> io::Error {
    if error == Errno::ENOBUFS { Errno::EAGAIN } else { error }.into()
}

/// The receiving half of a socket. Its descriptor is readable while a frame waits.
#[derive(Debug)]
pub struct Receiver {
    socket: Arc<PacketSocket>,
    ring: ReceiveRing,
    interface: u32,
}

impl Receiver {
    /// Lends the oldest frame to `view`, if there is one. This makes no system call.
    #[inline]
    pub fn try_recv_with<T>(&mut self, view: impl FnOnce(&[u8]) -> T) -> Option<T> {
        let mut seen = None;
        self.ring.pop(|frame, _| seen = Some(view(frame)));
        seen
    }

    /// Lets a multicast address through the interface's filter.
    pub fn join(&self, mac: [u8; 6]) -> io::Result<()> {
        Ok(self.socket.set_member(self.interface, mac, true)?)
    }
}

impl AsFd for Receiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
