//! Byte streams.

use std::io::{self, IoSlice, Read, Write};
use std::net::Shutdown;
use std::sync::Arc;
use std::time::Duration;

use bytes::BufMut;
use rcp_core::{Addr, Cause, Failure, PeerId, Role, StreamEndpoint};

use super::binding::{Binding, Service};
use super::close::Close;
use super::handle::{Handle, Outgoing};
use crate::driver::{Call, Length, WaitError, WaitMode};
use crate::worker::Interest;
use crate::{Config, RcpAddr, ToRcpAddr};

/// A write this long fills frames by itself, so it is never corked.
const LONG_WRITE: usize = 12 << 10;

/// A reliable stream of bytes each way, like `TcpStream`.
///
/// Only a peer's [`shutdown`](Self::shutdown), [`close`](Self::close) or drop reads as end of file.
/// A peer that dies, restarts, aborts or drops the stream in a panic is an error, also while the
/// stream is idle. Dropping closes it, which waits until what was written is acknowledged.
///
/// ```no_run
/// use std::io::Write;
///
/// let mut stream = rcp_sys::RcpStream::connect("node2:7001")?;
/// stream.write_all(b"hello")?;
/// stream.close()?;
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct RcpStream(pub(crate) Arc<Stream>);

common_methods!(RcpStream);
receiving_methods!(RcpStream);
sending_methods!(RcpStream);

impl RcpStream {
    /// Connects to a listener, trying for as long as the peer timeout.
    pub fn connect(addr: impl ToRcpAddr) -> io::Result<Self> {
        Self::connect_with(addr, &Config::new())
    }

    /// Like [`connect`](Self::connect), with these settings.
    pub fn connect_with(addr: impl ToRcpAddr, config: &Config) -> io::Result<Self> {
        let stream = Self::initiate(addr, config)?;
        stream.0.await_answer(&WaitMode::block(None)).map(|()| stream)
    }

    /// Like [`connect`](Self::connect), but gives up after `timeout`, not counting a name's lookup.
    pub fn connect_timeout(addr: impl ToRcpAddr, timeout: Duration) -> io::Result<Self> {
        let stream = Self::initiate(addr, &Config::new())?;
        stream.0.await_answer(&WaitMode::block(Some(timeout.into()))).map(|()| stream)
    }

    /// The other end.
    pub fn peer_addr(&self) -> io::Result<RcpAddr> {
        Ok(self.0.handle.binding.settings().show(self.0.peer))
    }

    /// Reads without taking the bytes out of the stream.
    pub fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.handle.receive(&self.0.handle.read_mode(), |call| {
            self.0.check_readable(call)?;
            call.protocol()
                .streams()
                .peek(self.0.id)
                .ok()
                .flatten()
                .unwrap_or_default()
                .read(buffer)
        })
    }

    /// Finishes writing, stops reading, or both. It does not wait.
    pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        self.0.change(|endpoint, id| {
            if how != Shutdown::Read {
                endpoint.finish(id);
            }
            if how != Shutdown::Write {
                endpoint.stop_reading(id);
            }
        })
    }

    /// Finishes the stream, and waits until everything written is acknowledged.
    pub fn close(&self) -> io::Result<()> {
        self.0.close(&self.0.handle.close_mode())
    }

    /// Ends the stream at once. Unless it was finished before, the peer reads an error.
    pub fn abort(&self) -> io::Result<()> {
        self.0.change(StreamEndpoint::reset)
    }

    pub(crate) fn initiate(addr: impl ToRcpAddr, config: &Config) -> io::Result<Self> {
        let binding = Binding::towards(addr.written(), Service::Streams(Role::Connector), config)?;
        let peer = binding.route(addr.written());
        let mut call = binding.call()?;
        let endpoint = call.protocol().streams_mut();
        let initiated = peer.map(|peer| (peer, endpoint.connect(peer)));
        // The port closes with its one stream.
        endpoint.close();
        call.transmit();
        let (peer, id) = initiated?;
        let id = id.map_err(|error| binding.refusal(&mut call, error, 0))?;
        drop(call);
        Ok(Self::on(binding, id, peer))
    }

    pub(crate) fn on(binding: Arc<Binding>, id: PeerId, peer: Addr) -> Self {
        Self(Arc::new(Stream { handle: Handle::new(binding, Some(id)), id, peer }))
    }
}

impl Read for &RcpStream {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(&self.0.handle.read_mode(), buffer)
    }
}

impl Read for RcpStream {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&*self).read(buffer)
    }
}

impl Write for &RcpStream {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(&self.0.handle.write_mode(), &[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.write(&self.0.handle.write_mode(), parts)
    }

    /// Lets corked bytes go. As with TCP, it does not wait for the peer.
    fn flush(&mut self) -> io::Result<()> {
        self.0.handle.call()?.uncork();
        Ok(())
    }
}

impl Write for RcpStream {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self).write(bytes)
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        (&*self).write_vectored(parts)
    }

    fn flush(&mut self) -> io::Result<()> {
        (&*self).flush()
    }
}

fn length_of(len: usize) -> Length {
    if len < LONG_WRITE { Length::Short } else { Length::Long }
}

/// The stream itself, whose operations are told how to wait.
pub(crate) struct Stream {
    pub handle: Handle,
    id: PeerId,
    peer: Addr,
}

impl Stream {
    pub fn await_answer(&self, wait: &WaitMode<'_>) -> io::Result<()> {
        let (mut call, id) = (self.handle.call()?, self.id);
        match call.wait(wait, &Interest::Connected) {
            Ok(()) | Err(WaitError::TimedOut) => {}
            Err(error) => return Err(error.into()),
        }
        let endpoint = call.protocol().streams_mut();
        let cause = match endpoint.is_open(id) {
            Ok(true) => return Ok(()),
            Ok(false) => Cause::Unreachable(None),
            Err(cause) => cause,
        };
        endpoint.reset(id);
        Err(self.lost(&mut call, cause))
    }

    #[inline]
    pub fn read(&self, wait: &WaitMode<'_>, buffer: impl BufMut) -> io::Result<usize> {
        if !buffer.has_remaining_mut() {
            return Ok(0);
        }
        self.handle.receive(wait, |call| {
            self.check_readable(call)?;
            let (len, work) = call.protocol().streams_mut().read(self.id, buffer);
            call.after_receive(work, length_of(len));
            Ok(len)
        })
    }

    #[inline]
    pub fn write(&self, wait: &WaitMode<'_>, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let len = parts.iter().map(|part| part.len()).sum();
        let outgoing =
            Outgoing { len, length: length_of(len), mode: None, room: &Interest::Writable };
        self.handle.send(&mut self.handle.call_to_send(wait)?, wait, outgoing, |call, mode| {
            call.protocol().streams_mut().write(self.id, parts, mode)
        })
    }

    /// Finishes this direction, and waits until everything written is acknowledged.
    #[cfg(feature = "tokio")]
    pub fn finish(&self, wait: &WaitMode<'_>) -> io::Result<()> {
        let (mut call, id) = (self.handle.call()?, self.id);
        // It is news only once, or a task that reads too would keep waking itself.
        if !call.protocol().streams().has_finished(id) {
            call.protocol().streams_mut().finish(id);
            call.transmit();
        }
        call.wait(wait, &Interest::Drained)?;
        self.outcome(&mut call)
    }

    fn change(&self, change: impl FnOnce(&mut StreamEndpoint, PeerId)) -> io::Result<()> {
        let mut call = self.handle.call()?;
        change(call.protocol().streams_mut(), self.id);
        call.transmit();
        Ok(())
    }

    #[inline]
    fn check_readable(&self, call: &mut Call<'_>) -> io::Result<()> {
        call.protocol().streams().peek(self.id).map(drop).map_err(|cause| self.lost(call, cause))
    }

    fn lost(&self, call: &mut Call<'_>, cause: Cause) -> io::Error {
        self.handle.binding.report(call, Failure { peer: self.peer, cause, in_doubt: false })
    }
}

impl Close for Stream {
    fn handle(&self) -> &Handle {
        &self.handle
    }

    fn begin(&self, call: &mut Call<'_>) {
        call.protocol().streams_mut().finish(self.id);
        call.protocol().streams_mut().disconnect(self.id);
    }

    fn outcome(&self, call: &mut Call<'_>) -> io::Result<()> {
        let loss = call.protocol().streams().loss_of(self.id);
        self.handle.binding.check(call, loss)
    }

    fn abort(&self, call: &mut Call<'_>) -> io::Result<()> {
        call.protocol().streams_mut().reset(self.id);
        call.transmit();
        self.outcome(call)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let Ok(mut call) = self.handle.call() else { return };
        let endpoint = call.protocol().streams_mut();
        // What a panic has cut short must not look whole, and an abandoned connect must not be accepted.
        let is_cut_short = std::thread::panicking() && !endpoint.has_finished(self.id);
        if is_cut_short || endpoint.is_open(self.id) == Ok(false) {
            endpoint.reset(self.id);
        }
        let has_failed_before = endpoint.loss_of(self.id).is_some() || endpoint.has_ended(self.id);
        drop(call);
        if has_failed_before {
            _ = self.close(&self.handle.drop_mode());
        } else {
            self.close_and_log();
        }
    }
}
