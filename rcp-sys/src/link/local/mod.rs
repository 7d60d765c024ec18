//! Frames between the processes of one host, through shared memory.
//!
//! The owner of a port listens on an abstract Unix socket, which also keeps the port from others.
//! A sender connects, hands over a ring, and from then on uses the socket only for wake-ups.
//! Rings run one way, and answers take a ring of their own. So frames reach only the real owner
//! of a port, whoever else may connect and whatever they claim.

mod address;
mod events;
mod inbound;
mod multicast;
mod outbound;
#[cfg(test)]
mod tests;

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use foldhash::HashMap;
use nix::errno::Errno;
use nix::sys::socket::{Backlog, SockType, accept4, bind, connect, listen};
use rcp_core::{Addr, Batch, Host, LinkProfile, Medium, Multicast, Outgoing, Port};
use slab::Slab;

use super::{Link, LinkCounters, Listener, Opener, Sockets, own_sockets};
use crate::link::Stamp;
use crate::namespace::Namespace;
use crate::os::shared_ring::{MAX_FRAME, SLOTS};
use address::{LocalHost, SOCKET_FLAGS, unix_socket};
pub(crate) use address::{Scope, abstract_names, local_ports};
use events::{Events, Source};
use inbound::Inbound;
use multicast::MulticastSockets;
use outbound::{Outbound, Route};

const ACCEPTS_PER_CALL: usize = 16;
/// The frames that find no room here will be sent again.
const MAX_REFUSALS: usize = 64;
/// Few, so that the reader works on one batch while the next is written.
const BATCH_FRAMES: usize = 8;

/// The link to the other processes of this host, and to this one.
#[derive(Debug)]
pub(crate) struct LocalLink {
    scope: Scope,
    events: Events,
    listeners: Slab<(Port, OwnedFd)>,
    /// The key of the listener for each port that we own.
    owned: HashMap<(Scope, Port), usize>,
    inbound: Inbound,
    outbound: Outbound,
    multicast: MulticastSockets,
    /// A thread of another one cannot see this one's ports.
    namespace: Namespace,
    refusals: Vec<(Port, Addr)>,
    counters: LinkCounters,
}

impl LocalLink {
    pub(crate) fn open(scope: Scope) -> io::Result<Self> {
        Ok(Self {
            scope,
            events: Events::new()?,
            listeners: Slab::new(),
            owned: HashMap::default(),
            inbound: Inbound::new(),
            outbound: Outbound::default(),
            multicast: MulticastSockets::new(scope),
            namespace: Namespace::current(),
            refusals: Vec::new(),
            counters: LinkCounters::default(),
        })
    }

    fn accept(&mut self, key: usize) {
        let Some((port, listener)) = self.listeners.get(key) else { return };
        for _ in 0..ACCEPTS_PER_CALL {
            match accept4(listener, SOCKET_FLAGS) {
                Ok(socket) => self.inbound.admit(socket, *port, &self.events),
                Err(Errno::EMFILE) if self.inbound.evict(&self.events) => break,
                Err(_) => return,
            }
        }
        self.events.repeat(listener, Source::Listener(key));
    }

    /// Returns whether the frame went.
    fn send_frame(&mut self, Outgoing { from, to, parts }: Outgoing<'_>) -> bool {
        let (scope, source) = match LocalHost::parse(&to.host.bytes) {
            Some(LocalHost::Scope(scope))
                if scope == self.scope || self.owned.contains_key(&(scope, from)) =>
            {
                (scope, LocalHost::Scope(scope))
            }
            Some(LocalHost::Scope(target)) => {
                (target, LocalHost::CrossScope { home: self.scope, target })
            }
            Some(LocalHost::CrossScope { home, target }) => (home, LocalHost::Scope(target)),
            Some(LocalHost::Set(selector)) => {
                return self.multicast.send(Multicast { selector, port: to.port }, parts).is_ok();
            }
            None => return false,
        };
        let sent = self.outbound.send(Route { scope, port: to.port, source }, parts, &self.events);
        sent.unwrap_or_else(|error| self.on_failure(&error, from, to))
    }

    #[cold]
    fn on_failure(&mut self, error: &io::Error, from: Port, to: Addr) -> bool {
        if error.kind() == io::ErrorKind::ConnectionRefused
            && self.refusals.len() < MAX_REFUSALS
            && self.namespace == Namespace::current()
        {
            self.refusals.push((from, to));
            self.events.wake();
        }
        false
    }
}

/// The sockets on which the owner of a port listens.
fn open_port(scope: Scope, port: Port) -> nix::Result<Vec<(Scope, OwnedFd)>> {
    let listen_in = |scope: Scope| {
        let socket = unix_socket(SockType::SeqPacket)?;
        bind(socket.as_raw_fd(), &scope.port_name(port)?)?;
        listen(&socket, Backlog::MAXCONN).map(|()| (scope, socket))
    };
    let mut sockets = vec![listen_in(scope)?];
    if scope != Scope::LOCALHOST {
        // If a socket on another interface came first, `localhost` goes on meaning that one.
        sockets.extend(listen_in(Scope::LOCALHOST));
    }
    Ok(sockets)
}

impl Link for LocalLink {
    fn profile(&self) -> LinkProfile {
        // The other slots are for acknowledgements, which need no credit.
        LinkProfile::new(Medium::Memory, MAX_FRAME, SLOTS * 3 / 4, BATCH_FRAMES)
    }

    fn receive(&mut self, budget: usize, sink: &mut dyn FnMut(Host, &[u8], Stamp)) -> usize {
        let mut delivered = self.inbound.receive(budget, sink);
        while let Some(frame) = self.multicast.pop() {
            sink(self.scope.host(), &frame, None);
            delivered += 1;
        }
        delivered
    }

    fn send(&mut self, batch: &mut Batch) {
        for frame in batch.frames() {
            self.counters.send_failures += u64::from(!self.send_frame(frame));
        }
        batch.consume(batch.len());
    }

    fn maintain(&mut self) -> io::Result<bool> {
        for source in self.events.ready()? {
            match source {
                Source::Listener(key) => self.accept(key),
                Source::Inbound(key) => self.inbound.on_readable(key, &self.events),
                // A reader never writes to its socket, so it has hung up.
                Source::Outbound(key) => self.outbound.close(key, &self.events),
                Source::Multicast(key) => self.multicast.on_readable(key),
                Source::Waker => self.events.clear_waker(),
            }
        }
        self.inbound.tick();
        // The wake-ups for these frames have just been read, so the descriptor must stay readable.
        if self.inbound.is_watched() && (self.inbound.has_frame() || self.multicast.has_frame()) {
            self.events.wake();
        }
        Ok(false)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    fn set_watched(&mut self, watched: bool) {
        self.inbound.set_watched(watched);
    }

    fn opener(&self) -> Opener {
        let scope = self.scope;
        Box::new(move |listener| match listener {
            Listener::Port(port) => Ok(Box::new(open_port(scope, port)?)),
            Listener::Set(set) => Ok(Box::new(multicast::open_member(scope, set)?)),
        })
    }

    fn attach(&mut self, listener: Listener, sockets: Sockets) -> io::Result<()> {
        let port = match listener {
            Listener::Port(port) => port,
            Listener::Set(set) => {
                return self.multicast.join(set, own_sockets(sockets), &self.events);
            }
        };
        for (scope, socket) in own_sockets::<Vec<(Scope, OwnedFd)>>(sockets) {
            self.events.add(&socket, Source::Listener(self.listeners.vacant_key()))?;
            self.owned.insert((scope, port), self.listeners.insert((port, socket)));
        }
        Ok(())
    }

    fn detach(&mut self, listener: Listener) -> Option<Sockets> {
        let port = match listener {
            Listener::Port(port) => port,
            Listener::Set(set) => return Some(Box::new(self.multicast.leave(set, &self.events)?)),
        };
        let keys = [self.scope, Scope::LOCALHOST].map(|scope| self.owned.remove(&(scope, port)));
        let sockets = keys.map(|key| Some(self.listeners.remove(key?).1));
        sockets.iter().flatten().for_each(|socket| self.events.remove(socket));
        Some(Box::new((self.inbound.remove_port(port, &self.events), sockets)))
    }

    fn multicast_host(&self, set: Multicast) -> Host {
        LocalHost::Set(set.selector).host()
    }

    fn poll_refusal(&mut self) -> Option<(Port, Addr)> {
        self.refusals.pop()
    }

    fn is_vacant(&self, port: Port) -> bool {
        let is_refused = |scope: Scope| {
            let call =
                || connect(unix_socket(SockType::SeqPacket)?.as_raw_fd(), &scope.port_name(port)?);
            call() == Err(Errno::ECONNREFUSED)
        };
        is_refused(Scope::LOCALHOST)
            && is_refused(self.scope)
            && self.namespace == Namespace::current()
    }

    fn counters(&mut self) -> LinkCounters {
        self.counters
    }
}
