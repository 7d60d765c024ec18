//! Asynchronous byte streams.

use std::io::{self, IoSlice, IoSliceMut, Write};
use std::net::Shutdown;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::BufMut;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf, Ready};

use super::poll;
use super::split::{self, OwnedReadHalf, OwnedWriteHalf, ReadHalf, WriteHalf};
use crate::addr::OwnedAddr;
use crate::driver::WaitMode;
use crate::socket::{Close, Connector};
use crate::{Config, Counters, LinkInfo, PeerStats, RcpAddr, ToRcpAddr};

/// Zeroing more than this would cost a short read more than it saves a long one.
const MAX_READ_BUF: usize = 64 << 10;

/// The asynchronous [`crate::RcpStream`].
#[derive(Debug)]
pub struct RcpStream(crate::RcpStream);

asynchronous!(RcpStream {
    fn local_addr() -> io::Result<RcpAddr>;
    fn peer_addr() -> io::Result<RcpAddr>;
    fn take_error() -> io::Result<Option<io::Error>>;
    fn set_nodelay(nodelay: bool) -> io::Result<()>;
    fn nodelay() -> io::Result<bool>;
    fn linger() -> io::Result<Option<Duration>>;
    fn counters() -> Counters;
    fn peers() -> Vec<PeerStats>;
    fn link() -> LinkInfo;
    fn abort() -> io::Result<()>;
});
convertible!(RcpStream);

impl RcpStream {
    /// Connects with the settings of the environment.
    pub async fn connect(addr: impl ToRcpAddr) -> io::Result<Self> {
        Self::connect_with(addr, &Config::new()).await
    }

    /// Connects with these settings.
    pub async fn connect_with(addr: impl ToRcpAddr, config: &Config) -> io::Result<Self> {
        let (addrs, config) = (OwnedAddr::each(&addr), config.clone().background(true));
        let mut connected = Self::connect_to(&addrs.first, &config).await;
        for addr in addrs.fallbacks {
            if connected.is_err() {
                connected = Self::connect_to(&OwnedAddr::Resolved(addr), &config).await;
            }
        }
        connected
    }

    /// Finishes the stream, and waits until everything written is acknowledged.
    pub async fn close(&self) -> io::Result<()> {
        self.complete(|wait| self.0.0.close(wait)).await
    }

    /// Makes dropping the stream [abort](Self::abort) it.
    pub fn set_zero_linger(&self) -> io::Result<()> {
        self.0.set_linger(Some(Duration::ZERO))
    }

    /// Halves it, so that one future can read while another writes.
    pub fn split(&mut self) -> (ReadHalf<'_>, WriteHalf<'_>) {
        split::borrowed(self)
    }

    /// The same, with halves that can move to tasks of their own.
    pub fn into_split(self) -> (OwnedReadHalf, OwnedWriteHalf) {
        split::owned(self)
    }

    /// Waits until the stream is in any of these states, and says which.
    pub async fn ready(&self, interest: Interest) -> io::Result<Ready> {
        self.complete(|wait| self.0.0.ready(wait, interest)).await
    }

    /// Waits until a read would not wait.
    pub async fn readable(&self) -> io::Result<()> {
        self.ready(Interest::READABLE).await.map(drop)
    }

    /// Waits until a write would not wait.
    pub async fn writable(&self) -> io::Result<()> {
        self.ready(Interest::WRITABLE).await.map(drop)
    }

    /// Says that a read would not wait, or has the task woken when that is so.
    pub fn poll_read_ready(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        poll(context, |wait| self.0.0.ready(wait, Interest::READABLE)).map_ok(drop)
    }

    /// Says that a write would not wait, or has the task woken when that is so.
    pub fn poll_write_ready(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        poll(context, |wait| self.0.0.ready(wait, Interest::WRITABLE)).map_ok(drop)
    }

    /// Reads what has come, or fails with `WouldBlock`.
    pub fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.0.read(&WaitMode::Try, buffer)
    }

    /// Like [`try_read`](Self::try_read), into several buffers.
    pub fn try_read_vectored(&self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.0.0.read_vectored(&WaitMode::Try, buffers)
    }

    /// Like [`try_read`](Self::try_read), into the buffer's next chunk, which it advances over.
    pub fn try_read_buf<B: BufMut>(&self, buffer: &mut B) -> io::Result<usize> {
        // The buffer's own code must not run under the worker's lock.
        let mut bytes = vec![0; buffer.chunk_mut().len().min(MAX_READ_BUF)];
        let len = self.try_read(&mut bytes)?;
        buffer.put_slice(&bytes[..len]);
        Ok(len)
    }

    /// Writes what there is room for, or fails with `WouldBlock`.
    pub fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        self.try_write_vectored(&[IoSlice::new(bytes)])
    }

    /// Like [`try_write`](Self::try_write), from several buffers.
    pub fn try_write_vectored(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.0.write(&WaitMode::Try, parts)
    }

    /// Reads without taking the bytes out of the stream.
    pub async fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.complete(|wait| self.0.0.peek(wait, &mut *buffer)).await
    }

    /// Like [`peek`](Self::peek), or has the task woken when there is something to read.
    pub fn poll_peek(
        &self,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<usize>> {
        poll(context, |wait| self.0.0.peek(wait, buffer))
    }

    #[inline]
    pub(super) fn poll_read_shared(
        &self,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        poll(context, |wait| self.0.0.read(wait, buffer)).map_ok(drop)
    }

    #[inline]
    pub(super) fn poll_write_shared(
        &self,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        poll(context, |wait| self.0.0.write(wait, parts))
    }

    pub(super) fn flush_shared(&self) -> io::Result<()> {
        (&self.0).flush()
    }

    pub(super) fn poll_shutdown_shared(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        poll(context, |wait| self.0.0.finish(wait))
    }

    /// Finishes this direction without waiting. What a panic has cut short must not look whole.
    pub(super) fn finish_on_drop(&self) {
        let is_cut_short = std::thread::panicking() && !self.0.0.has_finished();
        _ = if is_cut_short { self.abort() } else { self.0.shutdown(Shutdown::Write) };
    }

    async fn connect_to(addr: &OwnedAddr, config: &Config) -> io::Result<Self> {
        let mut repeats = 0;
        loop {
            let stream = Self::of(match Connector::open_shared(addr, config) {
                Ok(stream) => stream,
                Err(new) => new.bind_in_pool().await?,
            });
            match stream.complete(|wait| stream.0.0.await_answer(wait)).await {
                Err(error) if Connector::should_repeat(&error, repeats) => repeats += 1,
                answer => return answer.map(|()| stream),
            }
        }
    }
}

impl AsRef<Self> for RcpStream {
    fn as_ref(&self) -> &Self {
        self
    }
}

async_read!(RcpStream);
async_write!(RcpStream);
