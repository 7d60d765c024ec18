//! A link in memory, for tests of workers and of the driver.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use rcp_core::names::{Addressing, Identity};
use rcp_core::{
    Addr, Batch, ClusterKey, Host, LinkProfile, Medium, MessageEndpoint, Multicast, Port, Settings,
};

use super::{Links, NewPort, Protocol, Source, Worker};

use crate::LinkCounters;
use crate::link::{LOCAL, Link, Listener, Opener, Openers, Sockets, Stamp};

pub const BATCH_FRAMES: usize = 8;

/// The frames that wait for one end.
#[derive(Clone, Default)]
pub struct Queue(Arc<Mutex<QueueState>>);

#[derive(Default)]
struct QueueState {
    frames: VecDeque<Vec<u8>>,
    taken: usize,
    is_watched: bool,
    is_signalled: bool,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.0.lock().unwrap().frames.len()
    }

    /// The oldest frame's place among all that have come, if one waits.
    pub fn oldest(&self) -> Option<usize> {
        let queue = self.0.lock().unwrap();
        queue.frames.front().map(|_| queue.taken)
    }

    /// Whether its descriptor would be. As on the same-host link, a frame that came while nobody
    /// watched does not make it so.
    pub fn is_readable(&self) -> bool {
        self.0.lock().unwrap().is_signalled
    }

    pub fn clear(&self) {
        self.0.lock().unwrap().frames.clear();
    }
}

pub struct Cable {
    pub near: Queue,
    pub far: Queue,
    on_sent: fn(),
}

impl Cable {
    pub fn new(on_sent: fn()) -> Self {
        Self { near: Queue::default(), far: Queue::default(), on_sent }
    }

    pub fn near_worker(&self) -> Worker {
        Worker::new(Links::new(vec![self.end(&self.near, &self.far)], "near".into()))
    }

    pub fn far_worker(&self) -> Worker {
        Worker::new(Links::new(vec![self.end(&self.far, &self.near)], "far".into()))
    }

    fn end(&self, inbound: &Queue, outbound: &Queue) -> Box<dyn Link> {
        let (inbound, outbound) = (inbound.clone(), outbound.clone());
        Box::new(End { inbound, outbound, on_sent: self.on_sent, descriptor: io::stdin() })
    }
}

/// Binds a port for messages.
pub fn bind(worker: &mut Worker, port: u16, key: Option<ClusterKey>) -> Source {
    let link = Cable::new(|| ()).end(&Queue::default(), &Queue::default());
    let (number, sockets) = Openers::of(&[link]).open_port(port).unwrap();
    let identity = Identity::new(["node"; 2], number, None, Addressing::Node);
    let (settings, seed) = (Settings::new(key), u64::from(port));
    let port = NewPort { number, sockets, set: None, identity, settings, seed };
    let port = worker.bind(port, |config| Protocol::Messages(MessageEndpoint::new(config)));
    Source { port: port.unwrap(), stream: None }
}

/// The address of a port at the other end.
pub fn peer(port: u16) -> Addr {
    Addr { host: other_host(), port: Port(port) }
}

fn other_host() -> Host {
    Host::new(LOCAL, &[1])
}

struct End {
    inbound: Queue,
    outbound: Queue,
    on_sent: fn(),
    /// Nobody sleeps on it.
    descriptor: io::Stdin,
}

impl Link for End {
    fn profile(&self) -> LinkProfile {
        LinkProfile::new(Medium::Memory, 1500, 1024, BATCH_FRAMES)
    }

    fn receive(&mut self, budget: usize, sink: &mut dyn FnMut(Host, &[u8], Stamp)) -> usize {
        let mut queue = self.inbound.0.lock().unwrap();
        let count = queue.frames.len().min(budget);
        queue.frames.drain(..count).for_each(|frame| sink(other_host(), &frame, None));
        queue.taken += count;
        queue.is_signalled &= !queue.frames.is_empty();
        count
    }

    fn send(&mut self, batch: &mut Batch) {
        let mut queue = self.outbound.0.lock().unwrap();
        queue.frames.extend(batch.frames().map(|frame| frame.parts.concat()));
        queue.is_signalled |= queue.is_watched;
        drop(queue);
        batch.consume(batch.len());
        (self.on_sent)();
    }

    fn maintain(&mut self) -> io::Result<bool> {
        Ok(false)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }

    fn set_watched(&mut self, is_watched: bool) {
        self.inbound.0.lock().unwrap().is_watched = is_watched;
    }

    fn opener(&self) -> Opener {
        Box::new(|_| Ok(Box::new(())))
    }

    fn attach(&mut self, _: Listener, _: Sockets) -> io::Result<()> {
        Ok(())
    }

    fn detach(&mut self, _: Listener) -> Option<Sockets> {
        None
    }

    fn multicast_host(&self, _: Multicast) -> Host {
        other_host()
    }

    fn counters(&mut self) -> LinkCounters {
        LinkCounters::default()
    }
}
