//! Accepting asynchronous streams.

use std::io;
use std::task::{Context, Poll};

use super::{RcpStream, open, poll};
use crate::addr::OwnedAddr;
use crate::{Config, Counters, LinkInfo, PeerStats, RcpAddr, ToRcpAddr};

/// The asynchronous [`crate::RcpListener`].
#[derive(Debug)]
pub struct RcpListener(crate::RcpListener);

asynchronous!(RcpListener {
    fn local_addr() -> io::Result<RcpAddr>;
    fn take_error() -> io::Result<Option<io::Error>>;
    fn counters() -> Counters;
    fn peers() -> Vec<PeerStats>;
    fn link() -> LinkInfo;
    fn close() -> io::Result<()>;
});
convertible!(RcpListener);

impl RcpListener {
    /// Binds with the settings of the environment.
    pub async fn bind(addr: impl ToRcpAddr) -> io::Result<Self> {
        Self::bind_with(addr, &Config::new()).await
    }

    /// Binds with these settings.
    pub async fn bind_with(addr: impl ToRcpAddr, config: &Config) -> io::Result<Self> {
        let addrs = OwnedAddr::each(&addr);
        open(config, move |config| crate::RcpListener::bind_any(addrs, config).map(Self::of)).await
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
