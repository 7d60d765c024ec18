//! The rings that this process writes, one for each port that it sends to.

use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, OwnedFd};

use foldhash::HashMap;
use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, MsgFlags, SockType, connect, send, sendmsg};
use rcp_core::Port;
use slab::Slab;

use super::address::{LocalHost, Scope, unix_socket};
use super::events::{Events, MAX_CONNECTIONS, Source};
use crate::os::shared_ring::RingWriter;

/// Whom a connection reaches, and where its frames say that they come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Route {
    pub scope: Scope,
    pub port: Port,
    pub source: LocalHost,
}

#[derive(Debug)]
struct Connection {
    route: Route,
    socket: OwnedFd,
    ring: RingWriter,
    last_used: u64,
}

impl Connection {
    /// Hands a new ring to the port's owner. Frames can go in before the owner has looked.
    fn connect(route: Route) -> io::Result<Self> {
        let socket = unix_socket(SockType::SeqPacket)?;
        connect(socket.as_raw_fd(), &route.scope.port_name(route.port)?)?;
        let (ring, memory) = RingWriter::create()?;
        sendmsg::<()>(
            socket.as_raw_fd(),
            &[IoSlice::new(&route.source.host().bytes)],
            &[ControlMessage::ScmRights(&[memory.as_raw_fd()])],
            MsgFlags::MSG_NOSIGNAL,
            None,
        )?;
        Ok(Self { route, socket, ring, last_used: 0 })
    }

    /// Wakes the reader if it has asked for that. Returns false if it is gone.
    fn wake_reader(&self) -> bool {
        let wake = || send(self.socket.as_raw_fd(), &[0], MsgFlags::MSG_NOSIGNAL);
        !self.ring.take_wakeup_request() || matches!(wake(), Ok(_) | Err(Errno::EAGAIN))
    }
}

#[derive(Debug, Default)]
pub(super) struct Outbound {
    connections: Slab<Connection>,
    by_route: HashMap<Route, usize>,
    /// Most frames go where the last one did, which is quicker to check than to look up.
    latest: usize,
    frames: u64,
}

impl Outbound {
    /// Returns false if the port's owner is a whole ring behind, and fails if it cannot be reached.
    pub(super) fn send(
        &mut self,
        route: Route,
        frame: [&[u8]; 3],
        events: &Events,
    ) -> io::Result<bool> {
        // A wake-up that cannot be delivered means that the port may have a new owner.
        for _ in 0..2 {
            let is_same = self.connections.get(self.latest).is_some_and(|it| it.route == route);
            let known =
                if is_same { Some(self.latest) } else { self.by_route.get(&route).copied() };
            let key = known.map_or_else(|| self.connect(route, events), Ok)?;
            let connection = &mut self.connections[key];
            (self.latest, self.frames) = (key, self.frames + 1);
            connection.last_used = self.frames;
            let pushed = connection.ring.push(frame);
            if connection.wake_reader() {
                return Ok(pushed);
            }
            self.close(key, events);
        }
        Ok(false)
    }

    /// Ends a connection. Its reader can still take what is in the ring.
    pub(super) fn close(&mut self, key: usize, events: &Events) {
        if let Some(connection) = self.connections.try_remove(key) {
            self.by_route.remove(&connection.route);
            events.remove(&connection.socket);
        }
    }

    #[cold]
    fn connect(&mut self, route: Route, events: &Events) -> io::Result<usize> {
        let connection = Connection::connect(route).inspect_err(|error| {
            if error.raw_os_error() == Some(libc::EMFILE) {
                self.close_least_used(events);
            }
        })?;
        if self.connections.len() >= MAX_CONNECTIONS {
            self.close_least_used(events);
        }
        events.add(&connection.socket, Source::Outbound(self.connections.vacant_key()))?;
        let key = self.connections.insert(connection);
        self.by_route.insert(route, key);
        Ok(key)
    }

    fn close_least_used(&mut self, events: &Events) {
        if let Some((key, _)) = self.connections.iter().min_by_key(|(_, it)| it.last_used) {
            self.close(key, events);
        }
    }
}
