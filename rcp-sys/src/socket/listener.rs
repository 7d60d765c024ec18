//! Accepting streams.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rcp_core::Role;

use super::binding::{Binding, Service};
use super::handle::Handle;
use crate::addr::{Candidates, OwnedAddr};
use crate::driver::WaitMode;
use crate::{Config, Error, RcpAddr, RcpStream, ToRcpAddr};

/// A port that accepts [`RcpStream`]s, as `TcpListener` does. Its streams may outlive it,
/// and any process can bind its port meanwhile.
///
/// ```no_run
/// for stream in rcp_sys::RcpListener::bind(":7001")?.incoming() {
///     let stream = stream?;
///     std::thread::spawn(move || std::io::copy(&mut &stream, &mut &stream));
/// }
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct RcpListener(pub(crate) Arc<Listener>);

common_methods!(RcpListener);

impl RcpListener {
    /// Binds an address as [`RcpSocket::bind`](crate::RcpSocket::bind) does.
    pub fn bind(addr: impl ToRcpAddr) -> io::Result<Self> {
        Self::bind_with(addr, &Config::new())
    }

    /// Like [`bind`](Self::bind), with these settings.
    pub fn bind_with(addr: impl ToRcpAddr, config: &Config) -> io::Result<Self> {
        Self::bind_any(OwnedAddr::each(&addr), config)
    }

    pub(crate) fn bind_any(addrs: Candidates, config: &Config) -> io::Result<Self> {
        let service = Service::Streams(Role::Listener);
        let binding = addrs.try_each(|addr| Binding::at(addr.written(), service, config))?;
        Ok(Self(Arc::new(Listener { handle: Handle::new(binding, None) })))
    }

    /// Waits for the next stream.
    pub fn accept(&self) -> io::Result<(RcpStream, RcpAddr)> {
        self.0.accept(&self.0.handle.read_mode())
    }

    /// The streams that [`accept`](Self::accept) gives, without end.
    pub fn incoming(&self) -> Incoming<'_> {
        Incoming(self)
    }

    /// Limits how long [`accept`](Self::accept) waits before it fails with `WouldBlock`.
    pub fn set_accept_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.0.handle.options.read_timeout.set_nonzero(timeout)
    }

    /// Why the listener can accept no more streams, if its link has failed.
    pub fn take_error(&self) -> io::Result<Option<io::Error>> {
        Ok(self.0.handle.call()?.check_links().err())
    }

    /// Accepts no more streams, and makes an `accept` in another thread fail.
    pub fn close(&self) -> io::Result<()> {
        self.0.close()
    }
}

/// The iterator of [`RcpListener::incoming`].
#[derive(Debug)]
pub struct Incoming<'a>(&'a RcpListener);

impl std::iter::FusedIterator for Incoming<'_> {}

impl Iterator for Incoming<'_> {
    type Item = io::Result<RcpStream>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.0.accept().map(|(stream, _)| stream))
    }
}

pub(crate) struct Listener {
    pub handle: Handle,
}

impl Listener {
    pub fn accept(&self, wait: &WaitMode<'_>) -> io::Result<(RcpStream, RcpAddr)> {
        let (id, peer) = self.handle.receive(wait, |call| {
            let endpoint = call.protocol().streams_mut();
            let id = endpoint.accept().ok_or(Error::Closed)?;
            Ok((id, endpoint.addr_of(id)))
        })?;
        let binding = &self.handle.binding;
        Ok((RcpStream::on(Arc::clone(binding), id, peer), binding.settings().show(peer)))
    }

    fn close(&self) -> io::Result<()> {
        let mut call = self.handle.call()?;
        let was_open = !call.protocol().streams().is_closed();
        call.protocol().streams_mut().close();
        let is_in_use = call.protocol().streams().has_streams();
        self.handle.binding.unbind_if_unused(&mut call);
        // A `connect` that begins after this must not succeed. The wait is 250 us at most.
        let lease_left = call.protocol().streams().leases_end() - call.read_clock();
        drop(call);
        if was_open && is_in_use {
            self.handle.binding.offer_port();
        }
        std::thread::sleep(lease_left.into());
        Ok(())
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // This fails only in a forked child, which must leave the port alone.
        _ = self.close();
    }
}
