//! Requests that change the kernel's network configuration.

use std::io;
use std::sync::{Mutex, PoisonError};

use nix::sys::socket::SockProtocol;
use zerocopy::{Immutable, IntoBytes};

use crate::interface::netlink;
pub(super) use crate::interface::netlink::value as attribute;

/// Makes the thing, or replaces the one that is there.
pub(super) const CREATE: i32 = libc::NLM_F_CREATE | libc::NLM_F_REPLACE;

const ALIGNMENT: usize = 4;

/// The body of a request: a fixed part, and then attributes, which may hold further ones.
#[derive(Clone, Default)]
pub(super) struct Body(Vec<u8>);

impl Body {
    pub(super) fn new(fixed: impl IntoBytes + Immutable) -> Self {
        Self(fixed.as_bytes().to_vec())
    }

    pub(super) fn with(mut self, kind: u16, value: &(impl IntoBytes + Immutable + ?Sized)) -> Self {
        let length = (ALIGNMENT + size_of_val(value)) as u16;
        self.0.extend([length, kind].as_bytes().iter().chain(value.as_bytes()));
        self.0.resize(self.0.len().next_multiple_of(ALIGNMENT), 0);
        self
    }

    pub(super) fn with_text(self, kind: u16, text: &str) -> Self {
        self.with(kind, format!("{text}\0").as_bytes())
    }

    pub(super) fn with_nested(self, kind: u16, inner: Self) -> Self {
        self.with(kind | libc::NLA_F_NESTED as u16, inner.0.as_slice())
    }
}

/// A netlink socket. It speaks to the namespace that it was opened in, from any thread.
#[derive(Debug)]
pub(super) struct Netlink(Mutex<netlink::Netlink>);

impl Netlink {
    pub(super) fn open(protocol: SockProtocol) -> io::Result<Self> {
        Ok(Self(Mutex::new(netlink::Netlink::open(protocol, 0)?)))
    }

    /// Sends a request, and returns the bodies of the answers.
    pub(super) fn request(&self, kind: u16, flags: i32, body: Body) -> io::Result<Vec<Vec<u8>>> {
        let mut socket = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        socket.exchange(kind, flags, &body.0, |answer| Some(answer.to_vec()))
    }
}
