//! The network links on real devices, below the protocol, whose repairs would hide their faults.

mod packet;
mod udp;
mod xdp;

use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rcp_core::wire::{FLAGS_OFFSET, FROM_PORT_OFFSET, MAGIC, SHARED_PORT_FLAG, TO_PORT_OFFSET};
use rcp_core::{Addr, Batch, Host, Multicast, Port};

use super::{Link, LinkError, Listen, NETWORK};
use crate::Interface;
use crate::lab;

const ETHER_TYPE: u16 = 0x88b5;
const PORT: Port = Port(7000);
const SET: Multicast = Multicast { selector: Some([1, 2, 3, 4]), port: Port(9) };
const TIMEOUT: Duration = Duration::from_secs(10);

fn interface() -> Interface {
    Interface::choose(None).unwrap()
}

fn mac_of(host: &lab::Host) -> Host {
    Host::new(NETWORK, &host.mac().octets())
}

fn cause(error: &std::io::Error) -> &LinkError {
    error.get_ref().and_then(|inner| inner.downcast_ref()).expect("the cause is a link's")
}

/// A frame of random bytes, for an owned port.
fn frame(to: Port, len: usize) -> Vec<u8> {
    let mut frame: Vec<u8> = (0..len).map(|_| fastrand::u8(..)).collect();
    (frame[0], frame[FLAGS_OFFSET]) = (MAGIC, 0);
    frame[TO_PORT_OFFSET..][..2].copy_from_slice(&to.0.to_be_bytes());
    frame
}

fn frame_for_set(set: Multicast) -> Vec<u8> {
    let mut frame = frame(set.port, 100);
    frame[FLAGS_OFFSET] = SHARED_PORT_FLAG;
    frame
}

/// A link that owns one port.
struct End<L> {
    link: L,
    port: Port,
}

impl<L: Link> End<L> {
    fn new(mut link: L, port: Port) -> Self {
        link.open_port(port).unwrap();
        Self { link, port }
    }

    fn send_all(&mut self, to: Addr, frames: &[Vec<u8>]) {
        let mut batch = Batch::new(self.link.profile());
        let deadline = Instant::now() + TIMEOUT;
        for frames in frames.chunks(batch.profile().batch_frames) {
            assert!(frames.iter().all(|frame| batch.push(self.port, to, frame)));
            while !batch.is_empty() {
                self.link.send(&mut batch);
                assert!(Instant::now() < deadline, "the link is stuck");
            }
        }
    }

    /// Sends a new frame to an owned port, and returns it.
    fn send(&mut self, host: Host, port: Port, len: usize) -> Vec<u8> {
        let mut frames = [frame(port, len)];
        frames[0][FROM_PORT_OFFSET..][..2].copy_from_slice(&self.port.0.to_be_bytes());
        self.send_all(Addr { host, port }, &frames);
        frames.concat()
    }

    fn multicast(&mut self, set: Multicast) -> Vec<u8> {
        let frames = [frame_for_set(set)];
        self.send_all(Addr { host: self.link.multicast_host(set), port: set.port }, &frames);
        frames.concat()
    }

    fn is_readable_within(&self, time: Duration) -> bool {
        let descriptor = PollFd::new(self.link.descriptor(), PollFlags::POLLIN);
        poll(&mut [descriptor], PollTimeout::try_from(time).unwrap()).unwrap() == 1
    }

    fn poll(&mut self) -> Vec<(Host, Vec<u8>)> {
        let mut frames = Vec::new();
        self.link.maintain().unwrap();
        while self.link.receive(64, &mut |from, frame, _| frames.push((from, frame.to_vec()))) > 0 {
        }
        frames
    }

    /// Sleeps on the descriptor until at least `count` frames have come.
    fn receive_from(&mut self, count: usize) -> Vec<(Host, Vec<u8>)> {
        let deadline = Instant::now() + TIMEOUT;
        let mut frames = Vec::new();
        while frames.len() < count {
            let is_woken = Instant::now() < deadline && self.is_readable_within(TIMEOUT);
            assert!(is_woken, "{} of {count} frames came", frames.len());
            frames.extend(self.poll());
        }
        frames
    }

    /// Asserts that these frames come, and no others. A sender that changes cores can reorder them.
    #[track_caller]
    fn expect(&mut self, frames: &[Vec<u8>]) {
        let mut received: Vec<_> =
            self.receive_from(frames.len()).into_iter().map(|it| it.1).collect();
        let mut sent = frames.to_vec();
        received.sort();
        sent.sort();
        assert!(
            received == sent,
            "{} frames were sent, and {} others came",
            sent.len(),
            received.len()
        );
    }
}

/// Sends frames of many sizes, alone and in batches, for more than a lap of any ring.
fn exchange(from: &mut End<impl Link>, to: &mut End<impl Link>, host: Host) {
    let longest = from.link.profile().max_frame;
    for round in 0..250 {
        let size = |_| if round % 2 == 0 { longest } else { fastrand::usize(8..=longest) };
        let frames: Vec<_> = (0..=round % 40).map(size).map(|len| frame(to.port, len)).collect();
        for frames in frames.chunks(to.link.profile().receive_frames as usize) {
            from.send_all(Addr { host, port: to.port }, frames);
            to.expect(frames);
        }
    }
}

/// Sends more than the receiver has room for, and checks its word on both room and loss.
fn overflow(from: &mut End<impl Link>, to: &mut End<impl Link>, host: Host) {
    let room = to.link.profile().receive_frames as usize;
    let frames = [frame(to.port, from.link.profile().max_frame)];
    let mut sent = 0;
    while to.link.counters().receive_overflows == 0 {
        from.send_all(Addr { host, port: to.port }, &frames);
        sent += 1;
        assert!(sent < 10 * room, "nothing was counted");
    }
    assert!(to.receive_from(room).len() < sent);
}
