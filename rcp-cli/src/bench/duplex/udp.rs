//! UDP at its fastest: segmentation offload both ways, and no reliability.

use std::io::{self, ErrorKind, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;

use anyhow::Result;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, getsockopt, recvmsg, setsockopt, sockopt};

use super::{
    Arrival, Datagrams, Duplex, Frames, LOSS_TIMEOUT, RecvHalf, SendHalf, View, Waiting, retry,
};
use crate::bench::payload::WORD;
use crate::bench::protocol::is_timeout;

/// The kernel's limits on one call with segmentation offload.
const CALL_BYTES: usize = 65_507;
const CALL_SEGMENTS: usize = 64;
const RECEIVE_BUFFER_BYTES: usize = 4 << 20;
const IPV4_MTU_OVERHEAD: usize = 28;
/// What fits the smallest MTU that IPv6 allows.
const IPV6_PAYLOAD: usize = 1232;

pub(in crate::bench) fn connect(server: SocketAddr) -> io::Result<UdpSocket> {
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = bind(any)?;
    socket.connect(server)?;
    Ok(socket)
}

pub(in crate::bench) fn bind(ip: IpAddr) -> io::Result<UdpSocket> {
    let socket = UdpSocket::bind((ip, 0))?;
    setsockopt(&socket, sockopt::UdpGroSegment, &true)?;
    setsockopt(&socket, sockopt::RcvBufForce, &RECEIVE_BUFFER_BYTES)
        .or_else(|_unprivileged| setsockopt(&socket, sockopt::RcvBuf, &RECEIVE_BUFFER_BYTES))?;
    Ok(socket)
}

/// `socket` is connected.
pub(in crate::bench) fn duplex(socket: UdpSocket, waiting: Waiting) -> io::Result<Duplex> {
    let room = match socket.peer_addr()? {
        SocketAddr::V4(_) => getsockopt(&socket, sockopt::IpMtu)? as usize - IPV4_MTU_OVERHEAD,
        SocketAddr::V6(_) => IPV6_PAYLOAD,
    };
    let size = room.min(CALL_BYTES) / WORD * WORD;
    let datagrams = Datagrams { size, per_call: (CALL_BYTES / size).min(CALL_SEGMENTS) };
    setsockopt(&socket, sockopt::UdpGsoSegment, &(size as i32))?;
    socket.set_nonblocking(waiting == Waiting::Spin)?;
    socket.set_read_timeout(Some(LOSS_TIMEOUT))?;
    let tx = UdpSender { socket: socket.try_clone()?, waiting, datagrams, sent: 0 };
    let control = nix::cmsg_space!(i32);
    Ok(Duplex::new(tx, UdpReceiver { socket, waiting, buffer: vec![0; 1 << 16], control }))
}

struct UdpSender {
    socket: UdpSocket,
    waiting: Waiting,
    datagrams: Datagrams,
    sent: u64,
}

impl SendHalf for UdpSender {
    fn send(&mut self, message: &[u8]) -> Result<()> {
        match retry(self.waiting, LOSS_TIMEOUT, || self.socket.send(message)) {
            Ok(_) => self.sent += message.len().div_ceil(self.datagrams.size) as u64,
            // Neither is worse than a loss: a full queue, or a server that has seen the end.
            Err(error) if is_timeout(&error) || error.kind() == ErrorKind::ConnectionRefused => {}
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.send(&[])
    }

    fn datagrams(&self) -> Option<Datagrams> {
        Some(self.datagrams)
    }

    fn frames(&self) -> Option<Frames> {
        Some(Frames { sent: self.sent, resent: 0 })
    }
}

struct UdpReceiver {
    socket: UdpSocket,
    waiting: Waiting,
    buffer: Vec<u8>,
    control: Vec<u8>,
}

impl UdpReceiver {
    /// Returns how many bytes came, and how long each datagram among them is.
    fn read(&mut self) -> io::Result<(usize, usize)> {
        let mut parts = [IoSliceMut::new(&mut self.buffer)];
        let (socket, control) = (self.socket.as_raw_fd(), Some(self.control.as_mut_slice()));
        let received = recvmsg::<()>(socket, &mut parts, control, MsgFlags::empty())?;
        let segment = received.cmsgs()?.find_map(|note| match note {
            ControlMessageOwned::UdpGroSegments(size) => Some(size as usize),
            _ => None,
        });
        Ok((received.bytes, segment.unwrap_or(received.bytes)))
    }
}

impl RecvHalf for UdpReceiver {
    fn receive(&mut self, view: View<'_>) -> Result<Arrival> {
        match retry(self.waiting, LOSS_TIMEOUT, || self.read()) {
            Ok((0, _)) => Ok(Arrival::End),
            Ok((length, segment)) => {
                self.buffer[..length].chunks(segment).try_for_each(view)?;
                Ok(Arrival::Data)
            }
            Err(error) if is_timeout(&error) => Ok(Arrival::Nothing),
            Err(error) => Err(error.into()),
        }
    }
}
