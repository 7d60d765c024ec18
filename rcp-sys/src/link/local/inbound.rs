//! The rings that other processes have handed to this one.
//!
//! Rings in use are polled. When there are many, the quiet ones are parked: their writers send
//! a wake-up with the next frame, so that polling costs the same however many peers there are.

use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, getsockopt, recv, sockopt};
use nix::unistd::geteuid;
use rcp_core::{Host, Port};
use slab::Slab;

use super::address::LocalHost;
use super::events::{Events, MAX_CONNECTIONS, Source};
use crate::link::Stamp;
use crate::os::shared_ring::{MAX_FRAME, RingReader};
use crate::os::socket::receive_with_descriptor;

/// So many rings are polled even when they are quiet.
const ALWAYS_POLLED: usize = 16;
/// A ring is quiet after so many calls of [`Inbound::tick`] without a frame.
const QUIET_TICKS: u64 = 16;
/// How many wake-ups are read from one connection at a time.
const WAKEUPS_PER_CALL: usize = 8;

#[derive(Debug)]
struct Connection {
    /// `None` once the writer has hung up. Its last frames are still delivered.
    socket: Option<OwnedFd>,
    /// `None` until the writer has sent it.
    ring: Option<(Host, RingReader)>,
    port: Port,
    is_same_user: bool,
    is_polled: bool,
    last_active: u64,
}

impl Connection {
    fn reader(&self) -> Option<&RingReader> {
        self.ring.as_ref().map(|(_, reader)| reader)
    }

    fn has_frame(&self) -> bool {
        self.reader().is_some_and(RingReader::has_frame)
    }

    /// Takes the ring, or else wake-ups, from the socket. Returns false if it has ended.
    fn read_socket(&mut self) -> bool {
        let Some(socket) = &self.socket else { return false };
        if self.ring.is_none() {
            let mut source = [0; 16];
            match receive_with_descriptor(socket, &mut source) {
                Err(Errno::EAGAIN) => return true,
                Ok((16, Some(memory))) => self.ring = adopt(&source, memory),
                _ => {}
            }
            return self.ring.is_some();
        }
        (0..WAKEUPS_PER_CALL)
            .map(|_| recv(socket.as_raw_fd(), &mut [0], MsgFlags::empty()))
            .find(|wakeup| *wakeup != Ok(1))
            .is_none_or(|end| end == Err(Errno::EAGAIN))
    }
}

/// The source is only a claim, as on any network: answers go to the port's real owner.
fn adopt(source: &[u8; 16], memory: OwnedFd) -> Option<(Host, RingReader)> {
    let source = LocalHost::parse(source).filter(|place| !matches!(place, LocalHost::Set(_)))?;
    Some((source.host(), RingReader::adopt(memory).ok()?))
}

#[derive(Debug)]
pub(super) struct Inbound {
    connections: Slab<Connection>,
    polled: Vec<usize>,
    copy: Box<[u8; MAX_FRAME]>,
    is_watched: bool,
    ticks: u64,
}

impl Inbound {
    pub(super) fn new() -> Self {
        Self {
            connections: Slab::new(),
            polled: Vec::new(),
            copy: Box::new([0; MAX_FRAME]),
            is_watched: false,
            ticks: 0,
        }
    }

    #[inline]
    pub(super) fn receive(
        &mut self,
        budget: usize,
        sink: &mut dyn FnMut(Host, &[u8], Stamp),
    ) -> usize {
        let mut delivered = 0;
        for turn in 0..self.polled.len() {
            let connection = &mut self.connections[self.polled[turn]];
            let Some((source, reader)) = &mut connection.ring else { continue };
            while let Some(frame) = reader.pop(&mut self.copy) {
                sink(*source, frame, None);
                connection.last_active = self.ticks;
                delivered += 1;
                if delivered >= budget {
                    // The others go first next time, so that no writer can starve them.
                    self.polled.rotate_left(turn + 1);
                    return delivered;
                }
            }
        }
        delivered
    }

    pub(super) fn has_frame(&self) -> bool {
        self.polled.iter().any(|&key| self.connections[key].has_frame())
    }

    pub(super) fn is_watched(&self) -> bool {
        self.is_watched
    }

    pub(super) fn set_watched(&mut self, watched: bool) {
        if self.is_watched != watched {
            self.is_watched = watched;
            let readers = self.polled.iter().filter_map(|&key| self.connections[key].reader());
            readers.for_each(if watched {
                RingReader::request_wakeup
            } else {
                RingReader::cancel_wakeup
            });
        }
    }

    /// Takes a connection that was made to `port`.
    pub(super) fn admit(&mut self, socket: OwnedFd, port: Port, events: &Events) {
        if self.connections.len() >= MAX_CONNECTIONS {
            self.evict(events);
        }
        let key = self.connections.vacant_key();
        if events.add(&socket, Source::Inbound(key)).is_ok() {
            let peer = getsockopt(&socket, sockopt::PeerCredentials);
            self.connections.insert(Connection {
                socket: Some(socket),
                ring: None,
                port,
                is_same_user: peer.is_ok_and(|peer| peer.uid() == geteuid().as_raw()),
                is_polled: false,
                last_active: self.ticks,
            });
            self.on_readable(key, events);
        }
    }

    /// Deals with a connection whose socket is readable.
    pub(super) fn on_readable(&mut self, key: usize, events: &Events) {
        let Some(connection) = self.connections.get_mut(key) else { return };
        if !connection.read_socket()
            && let Some(socket) = connection.socket.take()
        {
            events.remove(socket);
        }
        match connection.reader() {
            Some(reader) if self.is_watched => reader.request_wakeup(),
            Some(_) => {}
            None if connection.socket.is_some() => return,
            None => return self.close(key, events),
        }
        connection.last_active = self.ticks;
        if !connection.is_polled {
            connection.is_polled = true;
            self.polled.push(key);
        }
    }

    /// Forgets the rings that have ended, and parks those that are quiet.
    pub(super) fn tick(&mut self) {
        self.ticks += 1;
        let mut surplus = self.polled.len().saturating_sub(ALWAYS_POLLED);
        self.polled.retain(|&key| {
            let connection = &mut self.connections[key];
            if connection.socket.is_none() {
                return connection.has_frame() || self.connections.try_remove(key).is_none();
            }
            if surplus > 0 && self.ticks - connection.last_active > QUIET_TICKS {
                surplus -= 1;
                connection.reader().inspect(|reader| reader.request_wakeup());
                connection.is_polled = connection.has_frame();
            }
            connection.is_polled
        });
    }

    /// Takes out the connections to `port`. Dropping them has their senders connect to its next owner.
    pub(super) fn remove_port(&mut self, port: Port, events: &Events) -> impl Send + use<> {
        let to_port = self.connections.iter().filter(|(_, it)| it.port == port);
        let keys: Vec<_> = to_port.map(|(key, _)| key).collect();
        keys.into_iter().map(|key| self.remove(key, events)).collect::<Vec<_>>()
    }

    /// Makes room, at the cost of other users first and of the longest idle among them. A writer
    /// that still lives connects again. Returns false if there is nobody to evict.
    pub(super) fn evict(&mut self, events: &Events) -> bool {
        let worth = |it: &Connection| (it.is_same_user, it.ring.is_some(), it.last_active);
        let victim = self.connections.iter().min_by_key(|(_, it)| worth(it)).map(|(key, _)| key);
        victim.inspect(|&key| self.close(key, events)).is_some()
    }

    fn close(&mut self, key: usize, events: &Events) {
        self.remove(key, events);
    }

    fn remove(&mut self, key: usize, events: &Events) -> Connection {
        self.polled.retain(|&polled| polled != key);
        let connection = self.connections.remove(key);
        connection.socket.iter().for_each(|socket| events.remove(socket));
        connection
    }
}
