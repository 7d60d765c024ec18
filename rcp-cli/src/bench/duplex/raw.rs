//! The floor: Ethernet frames with no protocol. Each has four bytes before its payload, which
//! tell its run and its length.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, ppoll};
use rcp_sys::{Interface, RcpSocket, raw};

use super::{
    Arrival, Datagrams, Duplex, Frames, LOSS_TIMEOUT, RecvHalf, SendHalf, View, Waiting, retry,
};
use crate::bench::payload::WORD;
use crate::bench::protocol::{Work, is_timeout};

/// Experimental like RCP's, but another, so that neither kind of socket slows the other's frames.
const ETHER_TYPE: u16 = 0x88b6;
const TAG_OFFSET: usize = 14;
const LENGTH_OFFSET: usize = 16;
const HEADER_BYTES: usize = 18;
/// Where a flood for several receivers goes.
pub(in crate::bench) const MULTICAST: [u8; 6] = [0x03, 0x53, 0, 0, 0, 0];

/// How long the receiver of a flood lets frames gather. Were it asleep on the socket instead, the
/// sender would pay for waking it at every frame, and the floor would be slower than RCP.
const BATCHING_DELAY: Duration = Duration::from_micros(500);

type Header = [u8; HEADER_BYTES];

pub(in crate::bench) struct Socket {
    interface: Interface,
    sender: raw::Sender,
    receiver: raw::Receiver,
}

impl Socket {
    /// Opens a socket on the interface that `beside` uses.
    pub(in crate::bench) fn open(beside: &RcpSocket) -> Result<Self> {
        let name =
            beside.link().interface.context("bare frames need the packet or the xdp link")?;
        let interface = Interface::choose(Some(&name))?;
        let (sender, receiver) = raw::open(&interface, ETHER_TYPE)?;
        receiver.join(MULTICAST)?;
        Ok(Self { interface, sender, receiver })
    }

    pub(in crate::bench) fn mac(&self) -> [u8; 6] {
        self.interface.mac
    }

    /// Sends to `peer`, and receives the frames that bear `tag`.
    pub(in crate::bench) fn duplex(
        self,
        peer: [u8; 6],
        tag: u16,
        work: Work,
        waiting: Waiting,
    ) -> Duplex {
        let tag = tag.to_be_bytes();
        let frame = [&peer[..], &self.mac(), &ETHER_TYPE.to_be_bytes(), &tag, &[0; 2]].concat();
        let room = self.interface.mtu.min(u16::MAX.into()) - (HEADER_BYTES - TAG_OFFSET);
        let tx = RawSender { sender: self.sender, frame, size: room / WORD * WORD, sent: 0 };
        Duplex::new(tx, RawReceiver { receiver: self.receiver, tag, work, waiting })
    }
}

struct RawSender {
    sender: raw::Sender,
    /// The latest lone frame, whose header is the model for all.
    frame: Vec<u8>,
    size: usize,
    sent: u64,
}

impl RawSender {
    fn header(&mut self, length: usize) -> Header {
        self.frame.truncate(LENGTH_OFFSET);
        self.frame.extend((length as u16).to_be_bytes());
        *self.frame.first_chunk().expect("the header is complete")
    }

    /// Sends frames from the start of `data`, and returns how many.
    fn send_some(&mut self, data: &[u8]) -> io::Result<usize> {
        let header = self.header(data.len().min(self.size));
        if data.len() > self.size {
            return self
                .sender
                .send_batch(data.chunks_exact(self.size).map(|data| [&header, data]));
        }
        // One buffer is faster than two for the kernel.
        self.frame.extend_from_slice(data);
        self.sender.send(&self.frame).map(|()| 1)
    }
}

impl SendHalf for RawSender {
    fn send(&mut self, mut message: &[u8]) -> Result<()> {
        loop {
            let sent = match retry(Waiting::Spin, LOSS_TIMEOUT, || self.send_some(message)) {
                // A queue that stays full is no worse than a loss.
                Err(error) if is_timeout(&error) => return Ok(()),
                sent => sent?,
            };
            self.sent += sent as u64;
            message = message.get(sent * self.size..).unwrap_or_default();
            if message.is_empty() {
                return Ok(());
            }
        }
    }

    fn finish(&mut self) -> Result<()> {
        self.send(&[])
    }

    fn datagrams(&self) -> Option<Datagrams> {
        Some(Datagrams { size: self.size, per_call: raw::BATCH_FRAMES })
    }

    fn frames(&self) -> Option<Frames> {
        Some(Frames { sent: self.sent, resent: 0 })
    }
}

struct RawReceiver {
    receiver: raw::Receiver,
    tag: [u8; 2],
    work: Work,
    waiting: Waiting,
}

impl RawReceiver {
    #[inline]
    fn next(&mut self, view: View<'_>) -> io::Result<Result<Arrival>> {
        let tag = self.tag;
        loop {
            let seen = self.receiver.try_recv_with(|frame| match payload(frame, tag)? {
                [] => Some(Ok(Arrival::End)),
                payload => Some(view(payload).map(|()| Arrival::Data)),
            });
            match seen {
                Some(Some(arrival)) => return Ok(arrival),
                Some(None) => {}
                None if self.waiting == Waiting::Spin || !self.sleep()? => {
                    return Err(ErrorKind::WouldBlock.into());
                }
                None => {}
            }
        }
    }

    /// Returns whether a frame has come.
    fn sleep(&self) -> io::Result<bool> {
        if self.work == Work::Sink {
            thread::sleep(BATCHING_DELAY);
        }
        let mut socket = [PollFd::new(self.receiver.as_fd(), PollFlags::POLLIN)];
        ppoll(&mut socket, Some(LOSS_TIMEOUT.into()), None)?;
        match socket[0].revents() {
            Some(events) if events.contains(PollFlags::POLLERR) => {
                Err(ErrorKind::NetworkDown.into())
            }
            events => Ok(events.is_some_and(|events| !events.is_empty())),
        }
    }
}

fn payload(frame: &[u8], tag: [u8; 2]) -> Option<&[u8]> {
    let (&[.., tag_high, tag_low, high, low], padded): (&Header, _) = frame.split_first_chunk()?;
    padded.get(..u16::from_be_bytes([high, low]).into()).filter(|_| [tag_high, tag_low] == tag)
}

impl RecvHalf for RawReceiver {
    fn receive(&mut self, view: View<'_>) -> Result<Arrival> {
        match retry(self.waiting, LOSS_TIMEOUT, || self.next(view)) {
            Err(error) if is_timeout(&error) => Ok(Arrival::Nothing),
            arrival => arrival?,
        }
    }
}
