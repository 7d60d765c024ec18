//! From what the application wrote to a peer's address.

use std::io;

use rcp_core::{Addr, Nanos, Port};

use super::binding::Binding;
use crate::RcpAddr;
use crate::addr::{Named, Written};

/// How long the link is asked for a name, unless the peer timeout is shorter.
const NAME_TIMEOUT: Nanos = Nanos::from_secs(3);

impl Binding {
    /// Finds a peer. Only the first use of a name may wait.
    #[inline]
    pub fn resolve(&self, peer: Written<'_>) -> io::Result<RcpAddr> {
        self.resolve_at_once(peer).map_or_else(|| self.look_up(peer), Ok)
    }

    #[inline(always)]
    pub fn route(&self, peer: Written<'_>) -> io::Result<Addr> {
        match peer {
            Written::Resolved(addr) => Ok(self.site().route(addr)?),
            _ => Ok(self.site().route(self.resolve(peer)?)?),
        }
    }

    /// Finds a peer if that takes no waiting.
    #[inline]
    pub fn resolve_at_once(&self, peer: Written<'_>) -> Option<RcpAddr> {
        match peer {
            Written::Resolved(addr) => Some(addr),
            _ => self.address_book.lock().get(peer),
        }
    }

    #[cold]
    fn look_up(&self, written: Written<'_>) -> io::Result<RcpAddr> {
        let (host, port) = written.parse()?;
        let node = match (self.site().look_up(host, written, &self.choices)?, host) {
            (Some(node), _) => node,
            (None, Named::Name(name)) => {
                let host = self.call()?.ask_for(
                    name,
                    Port(port),
                    NAME_TIMEOUT.min(self.choices.protocol.peer_timeout),
                )?;
                self.site().show(Addr { host, port: Port(port) }).node
            }
            (None, _) => unreachable!("only a name can be unknown"),
        };
        self.address_book.lock().insert(written, RcpAddr { node, port });
        Ok(RcpAddr { node, port })
    }
}
