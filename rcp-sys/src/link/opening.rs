//! Opening a port, and joining a multicast set, for all of a worker's links or for none.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use rcp_core::{Multicast, Port};

use super::{Link, Listener, Opener, Sockets};
use crate::{Error, open_files};

/// The ports that `:0` draws from.
pub(crate) const EPHEMERAL_PORTS: Range<u16> = 32768..61000;

/// The slow half of binding, which needs no lock.
pub(crate) struct Openers {
    openers: Vec<Opener>,
    /// Ports are drawn in a row, so that the kernel's filter has few ranges.
    next_ephemeral: AtomicU16,
}

impl Openers {
    pub fn of(links: &[Box<dyn Link>]) -> Self {
        let openers = links.iter().map(|link| link.opener()).collect();
        Self { openers, next_ephemeral: AtomicU16::new(fastrand::u16(EPHEMERAL_PORTS)) }
    }

    /// Opens `wanted`, or any free port for zero.
    pub fn open_port(&self, wanted: u16) -> io::Result<(Port, Opened)> {
        let start = self.next_ephemeral.load(Relaxed);
        let ephemeral = (start..EPHEMERAL_PORTS.end).chain(EPHEMERAL_PORTS.start..start);
        let ephemeral = ephemeral.inspect(|port| self.next_ephemeral.store(port + 1, Relaxed));
        let candidates: &mut dyn Iterator<Item = u16> =
            if wanted == 0 { &mut { ephemeral } } else { &mut [wanted].into_iter() };
        for port in candidates.map(Port) {
            // The same-host link comes first, since it is the one that arbitrates.
            match self.open(Listener::Port(port)) {
                Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                opened => return Ok((port, opened?)),
            }
        }
        Err(if wanted == 0 { Error::NoFreePort } else { Error::PortInUse(wanted) }.into())
    }

    pub fn join(&self, set: Multicast) -> io::Result<Opened> {
        self.open(Listener::Set(set))
    }

    fn open(&self, listener: Listener) -> io::Result<Opened> {
        let sockets = self.openers.iter().map(|open| open(listener)).collect::<io::Result<_>>();
        Ok(Opened { listener, sockets: sockets.map_err(open_files::explain)? })
    }
}

/// One listener's sockets for every link, while they are not attached. Dropping it closes them.
pub(crate) struct Opened {
    listener: Listener,
    sockets: Vec<Sockets>,
}

impl Opened {
    pub fn listener(&self) -> Listener {
        self.listener
    }

    pub fn attach(self, links: &mut [impl AsMut<dyn Link>]) -> io::Result<()> {
        let Self { listener, sockets } = self;
        let mut pairs = links.iter_mut().zip(sockets);
        let attached =
            pairs.try_for_each(|(link, sockets)| link.as_mut().attach(listener, sockets));
        attached.inspect_err(|_| _ = Self::detach(listener, links))
    }

    pub fn detach(listener: Listener, links: &mut [impl AsMut<dyn Link>]) -> Self {
        // The link that arbitrates lets go last.
        let sockets =
            links.iter_mut().rev().filter_map(|link| link.as_mut().detach(listener)).collect();
        Self { listener, sockets }
    }
}
