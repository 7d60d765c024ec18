//! Asynchronous byte streams.

use std::io::{self, IoSlice, Write};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{open, poll};
use crate::socket::Close;
use crate::{Config, Counters, LinkInfo, PeerStats, RcpAddr, ToRcpAddr};

/// The asynchronous [`crate::RcpListener`].
#[derive(Debug)]
pub struct RcpListener(crate::RcpListener);

asynchronous!(RcpListener {
    fn local_addr() -> io::Result<RcpAddr>;
    fn counters() -> Counters;
    fn peers() -> Vec<PeerStats>;
    fn link() -> LinkInfo;
    fn close() -> io::Result<()>;
});

impl RcpListener {
    /// Binds with the settings of the environment.
    pub async fn bind(addr: impl ToRcpAddr) -> io::Result<Self> {
        Self::bind_with(addr, &Config::new()).await
    }

    /// Binds with these settings.
    pub async fn bind_with(addr: impl ToRcpAddr, config: &Config) -> io::Result<Self> {
        let addr = addr.written().to_text();
        open(config, |config| crate::RcpListener::bind_with(addr, config).map(Self::of)).await
    }

    /// Waits for the next stream.
    pub async fn accept(&self) -> io::Result<(RcpStream, RcpAddr)> {
        let (stream, peer) = self.complete(|wait| self.0.0.accept(wait)).await?;
        Ok((RcpStream::of(stream), peer))
    }

    /// Takes the next stream, or has the task woken when there is one.
    pub fn poll_accept(&self, context: &mut Context<'_>) -> Poll<io::Result<(RcpStream, RcpAddr)>> {
        let accepted = poll(context, |wait| self.0.0.accept(wait));
        accepted.map_ok(|(stream, peer)| (RcpStream::of(stream), peer))
    }
}

/// The asynchronous [`crate::RcpStream`].
#[derive(Debug)]
pub struct RcpStream(crate::RcpStream);

asynchronous!(RcpStream {
    fn local_addr() -> io::Result<RcpAddr>;
    fn peer_addr() -> io::Result<RcpAddr>;
    fn set_nodelay(nodelay: bool) -> io::Result<()>;
    fn counters() -> Counters;
    fn peers() -> Vec<PeerStats>;
    fn link() -> LinkInfo;
    fn abort() -> io::Result<()>;
});

impl RcpStream {
    /// Connects with the settings of the environment.
    pub async fn connect(addr: impl ToRcpAddr) -> io::Result<Self> {
        Self::connect_with(addr, &Config::new()).await
    }

    /// Connects with these settings.
    pub async fn connect_with(addr: impl ToRcpAddr, config: &Config) -> io::Result<Self> {
        let addr = addr.written().to_text();
        let stream =
            open(config, |config| crate::RcpStream::initiate(addr, config).map(Self::of)).await?;
        stream.complete(|wait| stream.0.0.await_answer(wait)).await?;
        Ok(stream)
    }

    /// Finishes the stream, and waits until everything written is acknowledged.
    pub async fn close(&self) -> io::Result<()> {
        self.complete(|wait| self.0.0.close(wait)).await
    }
}

impl AsyncRead for RcpStream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        poll(context, |wait| self.0.0.read(wait, buffer)).map_ok(drop)
    }
}

impl AsyncWrite for RcpStream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        poll(context, |wait| self.0.0.write(wait, parts))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready((&self.0).flush())
    }

    /// Finishes this direction, and waits until everything written is acknowledged.
    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        poll(context, |wait| self.0.0.finish(wait))
    }
}
