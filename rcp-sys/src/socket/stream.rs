//! Byte streams.

use std::io::{self, IoSlice, Read, Write};
use std::net::Shutdown;
use std::sync::Arc;
use std::time::Duration;

use bytes::BufMut;
use rcp_core::{Addr, Cause, Endpoint, Failure, PeerId, Role, SendError, SendMode};

use super::binding::Binding;
use super::handle::Handle;
use crate::driver::{Call, Patience, Slot, Subject};
use crate::{Config, RcpAddr, ToRcpAddr};

/// A write this long fills frames by itself, so it is never held for company.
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
        let stream = Self::dial(addr, config)?;
        stream.0.await_answer(Patience::Block(None)).map(|()| stream)
    }

    /// Like [`connect`](Self::connect), but gives up after `timeout`, not counting a name's lookup.
    pub fn connect_timeout(addr: impl ToRcpAddr, timeout: Duration) -> io::Result<Self> {
        let stream = Self::dial(addr, &Config::new())?;
        stream.0.await_answer(Patience::Block(Some(timeout.into()))).map(|()| stream)
    }

    /// The other end.
    pub fn peer_addr(&self) -> io::Result<RcpAddr> {
        Ok(self.0.handle.binding.site().show(self.0.peer))
    }

    /// Reads without taking the bytes out of the stream.
    pub fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.handle.receive(self.0.handle.read_patience(), |call| {
            self.0.check_readable(call)?;
            call.slot()
                .engine
                .endpoint()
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
        self.0.close(self.0.handle.linger_patience())
    }

    /// Ends the stream at once. Unless it was finished before, the peer reads an error.
    pub fn abort(&self) -> io::Result<()> {
        self.0.change(Endpoint::reset)
    }

    pub(crate) fn dial(addr: impl ToRcpAddr, config: &Config) -> io::Result<Self> {
        let binding = Binding::towards(addr.written(), Role::Connector, config)?;
        let peer = binding.route(addr.written());
        let mut call = binding.call()?;
        let endpoint = call.slot().engine.endpoint_mut();
        let dialled = peer.map(|peer| (peer, endpoint.connect(peer)));
        // The port closes with its one stream.
        endpoint.close();
        call.drive();
        let (peer, id) = dialled?;
        let id = id.map_err(|error| binding.refusal(&mut call, error, 0))?;
        drop(call);
        Ok(Self::on(binding, id, peer))
    }

    pub(crate) fn on(binding: Arc<Binding>, id: PeerId, peer: Addr) -> Self {
        Self(Arc::new(Stream { handle: Handle::new(binding, Some(id), has_bytes), id, peer }))
    }
}

impl Read for &RcpStream {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(self.0.handle.read_patience(), buffer)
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
        self.0.write(self.0.handle.write_patience(), &[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.write(self.0.handle.write_patience(), parts)
    }

    /// Lets held bytes go. As with TCP, it does not wait for the peer.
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

fn has_bytes(slot: &Slot, stream: Subject) -> bool {
    stream.is_some_and(|id| slot.engine.endpoint().peek(id) != Ok(None))
}

/// The stream itself, whose operations are told how patient to be.
pub(crate) struct Stream {
    pub handle: Handle,
    id: PeerId,
    peer: Addr,
}

impl Stream {
    pub fn await_answer(&self, patience: Patience<'_>) -> io::Result<()> {
        let (mut call, id) = (self.handle.call()?, self.id);
        call.wait_for(patience, Some(id), move |slot| {
            slot.engine.endpoint().is_open(id) != Ok(false)
        })?;
        let endpoint = call.slot().engine.endpoint_mut();
        let cause = match (endpoint.is_open(id), patience) {
            (Ok(true), _) => return Ok(()),
            (Ok(false), Patience::Block(_)) => Cause::Unreachable(None),
            (Ok(false), _) => return Err(io::ErrorKind::WouldBlock.into()),
            (Err(cause), _) => cause,
        };
        endpoint.reset(id);
        Err(self.lost(&mut call, cause))
    }

    #[inline]
    pub fn read(&self, patience: Patience<'_>, buffer: impl BufMut) -> io::Result<usize> {
        if !buffer.has_remaining_mut() {
            return Ok(0);
        }
        self.handle.receive(patience, |call| {
            self.check_readable(call)?;
            let (len, work) = call.slot().engine.endpoint_mut().read(self.id, buffer);
            call.after_receive(work, len >= LONG_WRITE);
            Ok(len)
        })
    }

    #[inline]
    pub fn write(&self, patience: Patience<'_>, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let (mut call, id) = (self.handle.call()?, self.id);
        call.check_links()?;
        let is_short = parts.iter().map(|part| part.len()).sum::<usize>() < LONG_WRITE;
        loop {
            let haste = if is_short { self.handle.haste(&mut call, true) } else { SendMode::Now };
            match call.slot().engine.endpoint_mut().write(id, parts, haste) {
                Ok((len, work)) => {
                    call.after_send(work, haste, !is_short);
                    return Ok(len);
                }
                Err(SendError::Full) => {
                    call.wait(patience, Some(id), move |slot| slot.engine.endpoint().can_write(id))?
                }
                Err(error) => return Err(self.handle.binding.refusal(&mut call, error, 0)),
            }
        }
    }

    /// Finishes this direction, and waits until everything written is acknowledged.
    #[cfg(feature = "tokio")]
    pub fn finish(&self, patience: Patience<'_>) -> io::Result<()> {
        let (mut call, id) = (self.handle.call()?, self.id);
        // It is news only once, or a task that reads too would keep waking itself.
        if !call.slot().engine.endpoint().has_finished(id) {
            call.slot().engine.endpoint_mut().finish(id);
            call.drive();
        }
        call.wait(patience, Some(id), move |slot| slot.engine.endpoint().queued_to(id) == 0)?;
        let loss = call.slot().engine.endpoint().loss_of(id);
        loss.map_or(Ok(()), |failure| Err(self.handle.binding.report(&mut call, failure)))
    }

    pub fn close(&self, patience: Patience<'_>) -> io::Result<()> {
        self.change(|endpoint, id| {
            endpoint.finish(id);
            endpoint.disconnect(id);
        })?;
        let (mut call, id) = (self.handle.call()?, self.id);

        let waited =
            call.wait_for(patience, Some(id), move |slot| slot.engine.endpoint().has_ended(id));
        if waited.is_err() || !patience.postpone(call.slot().engine.endpoint().has_ended(id))? {
            call.slot().engine.endpoint_mut().reset(id);
            call.drive();
        }
        let Some(failure) = call.slot().engine.endpoint().loss_of(id) else { return Ok(()) };
        Err(waited.err().unwrap_or_else(|| self.handle.binding.report(&mut call, failure)))
    }

    fn change(&self, change: impl FnOnce(&mut Endpoint, PeerId)) -> io::Result<()> {
        let mut call = self.handle.call()?;
        change(call.slot().engine.endpoint_mut(), self.id);
        call.drive();
        Ok(())
    }

    #[inline]
    fn check_readable(&self, call: &mut Call<'_>) -> io::Result<()> {
        call.slot()
            .engine
            .endpoint()
            .peek(self.id)
            .map(drop)
            .map_err(|cause| self.lost(call, cause))
    }

    fn lost(&self, call: &mut Call<'_>, cause: Cause) -> io::Error {
        self.handle.binding.report(call, Failure { peer: self.peer, cause, in_doubt: false })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let Ok(mut call) = self.handle.call() else { return };
        let endpoint = call.slot().engine.endpoint_mut();
        // What a panic has cut short must not look whole, and a call that is given up must not land.
        let is_cut_short = std::thread::panicking() && !endpoint.has_finished(self.id);
        if is_cut_short || endpoint.is_open(self.id) == Ok(false) {
            endpoint.reset(self.id);
        }
        let has_failed_before = endpoint.loss_of(self.id).is_some() || endpoint.has_ended(self.id);
        drop(call);
        let closed = self.close(self.handle.drop_patience());
        if !has_failed_before {
            super::warn_of_unseen(closed);
        }
        if let Ok(mut call) = self.handle.call() {
            call.forget_waiters(Some(self.id));
            call.slot().engine.endpoint_mut().release(self.id);
            call.drive();
        }
    }
}
