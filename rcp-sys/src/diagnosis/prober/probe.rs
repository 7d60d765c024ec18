//! One echo request, and how its reply is recognised.

use rcp_core::echo::{self, Addressee, Request};
use rcp_core::query::Target;
use rcp_core::{Host, Port};

/// A request, and where it goes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Probe {
    pub(super) request: Request,
    pub(super) host: Host,
    pub(super) target: Target,
    pub(super) is_unicast: bool,
}

impl Probe {
    pub(super) fn unicast(host: Host, target: Target, port: Port) -> Self {
        Self { request: request(Addressee::Host(host.bytes), port), host, target, is_unicast: true }
    }

    /// The host that has replied to this. One with several addresses may do so from another.
    pub(super) fn source_of(&self, reply: &echo::Reply, seen_from: Host) -> Option<Host> {
        let source = if self.is_unicast { self.host } else { seen_from };
        (reply.nonce == self.request.nonce).then_some(source)
    }
}

pub(super) fn request(addressee: Addressee, port: Port) -> Request {
    Request { nonce: nonce(), addressee, port, len: echo::MIN_LEN }
}

pub(super) fn nonce() -> [u8; 8] {
    rcp_core::unguessable().to_be_bytes()
}
