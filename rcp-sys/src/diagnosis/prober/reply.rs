//! Which host is looked for, and what its processes reply.

use rcp_core::query::Topic;
use rcp_core::{Hint, Host};

use super::probe::Probe;
use crate::RcpAddr;
use crate::addr::Node;

/// A host, and perhaps a port, as far as it is known without asking the link.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sought {
    /// Where a socket would send: by the form of the address, the host table or DNS. Its port is 0.
    pub addr: Option<RcpAddr>,
    /// The port, if one was given.
    pub port: Option<u16>,
    /// Whether it is this host, which is reached through shared memory.
    pub is_this_host: bool,
    pub(super) name: Option<Topic>,
}

impl Sought {
    /// The same name, looked for on this host, whose processes do not receive its own broadcasts.
    pub fn namesakes_here(&self) -> Option<Self> {
        let addr = Some(RcpAddr::on(Node::localhost(), 0));
        self.name.map(|_| Self { addr, is_this_host: true, ..*self })
    }

    /// Whether the reply is from where a socket would send, if that is known.
    pub fn is_source_of(&self, reply: &Reply) -> bool {
        self.addr.is_none_or(|addr| addr.node() == reply.addr.node())
    }

    /// Whether the process that replied has the port, if one was given.
    pub fn is_bound_by(&self, reply: &Reply) -> bool {
        self.port.is_none_or(|port| port == reply.addr.port())
    }
}

/// What one process has said about itself.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Reply {
    /// Its host, with the port that was sought if it has that, and else another of its ports.
    pub addr: RcpAddr,
    /// Its wire version.
    pub version: u8,
    /// The longest frame that its link takes.
    pub max_frame: usize,
    /// Why no session could be opened with it. Without that, and with a key, the reply is genuine.
    pub mismatch: Option<Hint>,
    pub(super) host: Host,
    pub(super) name: Topic,
    pub(super) answered_probe: Probe,
}

impl Reply {
    /// The same process, to be looked for by its name on another link.
    pub fn by_name(&self) -> Sought {
        Sought {
            addr: None,
            port: Some(self.addr.port()),
            is_this_host: false,
            name: Some(self.name),
        }
    }
}
