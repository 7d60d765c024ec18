//! Links move batches of frames, and nothing else.

mod buffers;
mod error;
mod ethernet;
mod local;
mod network;
mod opening;
mod packet;
mod ports;
mod privilege;
pub mod raw;
mod settings;
mod shell;
#[cfg(all(test, feature = "lab"))]
mod tests;
mod udp;
mod xdp;

use std::any::Any;
use std::io;
use std::os::fd::BorrowedFd;

use rcp_core::{Addr, Batch, Host, LinkId, LinkProfile, Multicast, Port};

pub use error::LinkError;
pub(crate) use local::{LocalLink, Scope, abstract_names, local_ports};
pub(crate) use opening::{EPHEMERAL_PORTS, Opened, Openers};
pub(crate) use packet::PacketLink;
pub(crate) use settings::{LinkSettings, NOT_OWN, Reach};
pub(crate) use udp::{Confinement, Purpose, UdpLink, host_of, ip_of, preferred_ip};
pub(crate) use xdp::XdpLink;

/// The link to the processes of this host. Every worker has it.
pub(crate) const LOCAL: LinkId = LinkId(0);
/// The first link to other hosts. Each of those puts this id on its addresses, whichever it has.
pub(crate) const NETWORK: LinkId = LinkId(1);

/// When a frame reached this host, as time since the Unix epoch, if the link can tell.
pub(crate) type Stamp = Option<rcp_core::Nanos>;

/// What a link can receive for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Listener {
    Port(Port),
    Set(Multicast),
}

/// What the kernel needs to deliver a listener's frames to one link, in a type of that link's own.
/// Dropping it closes it.
pub(crate) type Sockets = Box<dyn Any + Send>;

/// Fails with `AddrInUse` for a port that is taken.
pub(crate) type Opener = Box<dyn Fn(Listener) -> io::Result<Sockets> + Send + Sync>;

fn own_sockets<T: Any>(sockets: Sockets) -> T {
    *sockets.downcast().expect("a link is given what its own opener has made")
}

#[derive(Debug)]
pub(crate) enum Log {
    Debug(&'static str, io::Error),
    Warning(String),
}

impl Log {
    pub fn emit(self) {
        match self {
            Self::Debug(message, error) => tracing::debug!(%error, "{message}"),
            Self::Warning(message) => tracing::warn!("{message}"),
        }
    }
}

/// What a link has dropped on its own account.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct LinkCounters {
    /// Frames that arrived while the receive queue was full.
    pub receive_overflows: u64,
    /// Frames that could not be sent.
    pub send_failures: u64,
}

/// A way to exchange frames, shared by all the sockets of a process on one interface.
///
/// No method blocks. A link may lose, repeat or reorder frames.
pub(crate) trait Link: Send {
    /// The link as it is now. The worker asks again after [`Link::maintain`] reports a change.
    fn profile(&self) -> LinkProfile;

    /// Hands at most about `budget` frames to `sink`, each with its source, and returns how many.
    /// Callers spin on this, so it is as cheap as can be when nothing has come.
    fn receive(&mut self, budget: usize, sink: &mut dyn FnMut(Host, &[u8], Stamp)) -> usize;

    /// Sends and consumes frames. Only back-pressure that will pass leaves any in the batch:
    /// a frame that cannot go is counted and dropped, so that it never holds up the others.
    fn send(&mut self, batch: &mut Batch);

    /// Does the work that needs system calls, such as taking new connections. The worker calls
    /// it when the descriptor woke it for no frame, and every 200 us or so while it is busy.
    /// Returns whether the profile has changed, or why the link does not work. It may yet return.
    fn maintain(&mut self) -> io::Result<bool>;

    /// Readable when there are frames or maintenance to do, provided that [`Link::set_watched`] is on.
    /// It stays the same for the life of the link.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Says whether anyone may sleep on the descriptor. Frames that came before it was turned
    /// on need not wake a sleeper, so the worker receives once more before it sleeps.
    fn set_watched(&mut self, _watched: bool) {}

    /// What opens a port or joins a set for this link. That takes slow system calls, so the link
    /// itself has no part in it.
    fn opener(&self) -> Opener;

    /// Starts to receive with what the link's opener has made. It is done once for each listener.
    fn attach(&mut self, listener: Listener, sockets: Sockets) -> io::Result<()>;

    /// Undoes [`Link::attach`], and gives the sockets back to be closed.
    fn detach(&mut self, listener: Listener) -> Option<Sockets>;

    /// The address from which `peer` sees this host's frames come, if they can reach it.
    fn source_towards(&self, _peer: Host) -> Option<Host> {
        self.profile().address
    }

    /// The [`Host::link_port`] at which peers reach one of this process's ports.
    fn link_port(&self, _port: Port) -> u16 {
        0
    }

    /// The address that reaches the listeners of `set`.
    fn multicast_host(&self, set: Multicast) -> Host;

    /// A second such address, for listeners that may lack the first one's version of IP.
    fn other_multicast_host(&self, _set: Multicast) -> Option<Host> {
        None
    }

    /// Has [`Link::poll_refusal`] cover this port, where that costs something.
    fn report_refusals(&mut self, _port: Port) {}

    /// A port of ours, and an address to which it has sent though nobody has it. The descriptor is
    /// readable while there is one.
    fn poll_refusal(&mut self) -> Option<(Port, Addr)> {
        None
    }

    /// Whether the link is sure that no process of this host has the port, on any link.
    fn is_vacant(&self, _port: Port) -> bool {
        false
    }

    /// Something to log, which the link must not do itself: it runs under the worker's lock.
    fn poll_log(&mut self) -> Option<Log> {
        None
    }

    /// Why the link works less well than it could: a cause, a semicolon and a remedy.
    fn caveat(&self) -> Option<String> {
        None
    }

    /// What the link has dropped so far.
    fn counters(&mut self) -> LinkCounters;
}

/// Both steps of opening and closing at once, for tests of a single link.
#[cfg(test)]
trait Listen: Link {
    fn listen(&mut self, listener: Listener) -> io::Result<()> {
        self.attach(listener, self.opener()(listener)?)
    }

    fn open_port(&mut self, port: Port) -> io::Result<()> {
        self.listen(Listener::Port(port))
    }

    fn close_port(&mut self, port: Port) {
        self.detach(Listener::Port(port));
    }

    fn join(&mut self, set: Multicast) -> io::Result<()> {
        self.listen(Listener::Set(set))
    }

    fn leave(&mut self, set: Multicast) {
        self.detach(Listener::Set(set));
    }
}

#[cfg(test)]
impl<L: Link> Listen for L {}
