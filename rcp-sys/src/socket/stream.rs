//! Byte streams.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::Shutdown;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::BufMut;
use rcp_core::{Addr, Cause, Failure, StreamEndpoint, StreamId, Work};
#[cfg(feature = "tokio")]
use tokio::io::Ready;

use super::binding::Binding;
use super::close::Close;
use super::connector::Connector;
use super::handle::{Handle, Outgoing};
use super::options::check_timeout;
use crate::addr::OwnedAddr;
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
/// A process's streams to one address, with the same settings, share a port and a session. So only
/// the first costs a key agreement, and none has a descriptor unless it is asked for one.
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
    /// Connects to a listener. It is refused at once if the listener's host says that nobody has the
    /// port, unless [`Config::wait_for_listener`] is set, and else tries for the peer timeout.
    pub fn connect(addr: impl ToRcpAddr) -> io::Result<Self> {
        Self::connect_with(addr, &Config::new())
    }

    /// Like [`connect`](Self::connect), with these settings.
    pub fn connect_with(addr: impl ToRcpAddr, config: &Config) -> io::Result<Self> {
        Self::connect_to_any(&addr, config, None)
    }

    /// Like [`connect`](Self::connect), but gives up after `timeout`, not counting a name's lookup.
    pub fn connect_timeout(addr: impl ToRcpAddr, timeout: Duration) -> io::Result<Self> {
        check_timeout(Some(timeout))?;
        Self::connect_to_any(&addr, &Config::new(), Some(timeout))
    }

    /// The other end.
    pub fn peer_addr(&self) -> io::Result<RcpAddr> {
        Ok(self.0.handle.binding.settings().show(self.0.peer))
    }

    /// Reads without taking the bytes out of the stream.
    pub fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.peek(&self.0.handle.read_mode(), buffer)
    }

    /// The error that has broken the stream, the first time that this is called after that.
    /// Reads and writes go on reporting it.
    pub fn take_error(&self) -> io::Result<Option<io::Error>> {
        let mut call = self.0.handle.call()?;
        let failure = self.0.failure(call.protocol().streams());
        let news = failure.filter(|_| !self.0.has_reported.swap(true, Relaxed));
        Ok(news.map(|failure| self.0.handle.binding.report(&mut call, failure)))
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

    pub(super) fn on(binding: Arc<Binding>, id: StreamId, peer: Addr) -> Self {
        let (handle, has_reported) = (Handle::new(binding, Some(id)), AtomicBool::new(false));
        Self(Arc::new(Stream { handle, id, peer, has_reported }))
    }

    fn connect_to_any(
        addr: &impl ToRcpAddr,
        config: &Config,
        timeout: Option<Duration>,
    ) -> io::Result<Self> {
        OwnedAddr::each(addr).try_each(|addr| {
            let (wait, mut repeats) = (WaitMode::block(timeout.map(Into::into)), 0);
            loop {
                let stream = Connector::open_shared(addr, config).or_else(|new| new.bind())?;
                match stream.0.await_answer(&wait) {
                    Err(error) if Connector::should_repeat(&error, repeats) => repeats += 1,
                    answer => return answer.map(|()| stream),
                }
            }
        })
    }
}

impl Read for &RcpStream {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(&self.0.handle.read_mode(), buffer)
    }

    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.0.read_vectored(&self.0.handle.read_mode(), buffers)
    }
}

impl Read for RcpStream {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&*self).read(buffer)
    }

    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        (&*self).read_vectored(buffers)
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
    id: StreamId,
    peer: Addr,
    /// Whether `take_error` has.
    has_reported: AtomicBool,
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
        call.transmit();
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

    pub fn read_vectored(
        &self,
        wait: &WaitMode<'_>,
        buffers: &mut [IoSliceMut<'_>],
    ) -> io::Result<usize> {
        if buffers.iter().all(|buffer| buffer.is_empty()) {
            return Ok(0);
        }
        self.handle.receive(wait, |call| {
            self.check_readable(call)?;
            let (mut filled, mut work) = (0, Work::None);
            for buffer in buffers {
                let (len, more) = call.protocol().streams_mut().read(self.id, &mut buffer[..]);
                (filled, work) = (filled + len, work.max(more));
                if len < buffer.len() {
                    break;
                }
            }
            call.after_receive(work, length_of(filled));
            Ok(filled)
        })
    }

    pub fn peek(&self, wait: &WaitMode<'_>, buffer: impl BufMut) -> io::Result<usize> {
        self.handle.receive(wait, |call| {
            self.check_readable(call)?;
            Ok(call.protocol().streams().peek_into(self.id, buffer))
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

    #[cfg(feature = "tokio")]
    pub fn has_finished(&self) -> bool {
        self.handle.call().is_ok_and(|mut call| call.protocol().streams().has_finished(self.id))
    }

    /// Which of the states that are `wanted` it is in, once it is in any.
    #[cfg(feature = "tokio")]
    pub fn ready(&self, wait: &WaitMode<'_>, wanted: tokio::io::Interest) -> io::Result<Ready> {
        let mut call = self.handle.call()?;
        let interests = [
            (wanted.is_readable(), Interest::Readable),
            (wanted.is_writable(), Interest::Writable),
            (wanted.is_error(), Interest::Closed),
        ];
        let mut ready = self.readiness(call.protocol().streams(), wanted);
        for (_, interest) in interests.iter().filter(|(is_wanted, _)| *is_wanted) {
            if ready.is_empty() {
                match call.wait(wait, interest) {
                    Ok(()) | Err(WaitError::WouldBlock) => {}
                    Err(error) => return Err(error.into()),
                }
                ready = self.readiness(call.protocol().streams(), wanted);
            }
        }
        if ready.is_empty() { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(ready) }
    }

    #[cfg(feature = "tokio")]
    fn readiness(&self, endpoint: &StreamEndpoint, wanted: tokio::io::Interest) -> Ready {
        let (next, has_ended) = (endpoint.peek(self.id), endpoint.has_ended(self.id));
        let states = [
            (wanted.is_readable() && next != Ok(None), Ready::READABLE),
            (wanted.is_readable() && matches!(next, Ok(Some([])) | Err(_)), Ready::READ_CLOSED),
            (wanted.is_writable() && endpoint.can_write(self.id), Ready::WRITABLE),
            (wanted.is_writable() && has_ended, Ready::WRITE_CLOSED),
            (wanted.is_error() && self.failure(endpoint).is_some(), Ready::ERROR),
        ];
        states.into_iter().filter(|(holds, _)| *holds).fold(Ready::EMPTY, |all, (_, it)| all | it)
    }

    /// What has broken it. A peer that has finished and closed has not.
    fn failure(&self, endpoint: &StreamEndpoint) -> Option<Failure> {
        let cause = endpoint.breakage(self.id);
        let unfinished = cause.map(|cause| Failure { peer: self.peer, cause, in_doubt: false });
        endpoint.loss_of(self.id).or(unfinished)
    }

    fn change(&self, change: impl FnOnce(&mut StreamEndpoint, StreamId)) -> io::Result<()> {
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
        let is_abrupt = std::thread::panicking() || self.handle.aborts_on_drop();
        let is_cut_short = is_abrupt && !endpoint.has_finished(self.id);
        if is_cut_short || endpoint.is_open(self.id) == Ok(false) {
            endpoint.reset(self.id);
        }
        let has_ended = endpoint.has_ended(self.id);
        if !has_ended {
            drop(call);
            self.close_and_log();
            let Ok(again) = self.handle.call() else { return };
            call = again;
        }
        call.protocol().streams_mut().release(self.id);
        self.handle.binding.unbind_if_unused(&mut call);
    }
}
