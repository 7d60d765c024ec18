//! The asynchronous socket for messages.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use rcp_core::Addr;
use tokio::task::spawn_blocking;

use super::open;
use crate::addr::Written;
use crate::socket::{Close, Receive};
use crate::{
    Channel, Config, Counters, LinkInfo, Message, Outcome, PeerStats, RcpAddr, Ticket, ToRcpAddr,
};

/// The asynchronous [`crate::RcpSocket`].
#[derive(Debug)]
pub struct RcpSocket(crate::RcpSocket);

asynchronous!(RcpSocket {
    fn local_addr() -> io::Result<RcpAddr>;
    fn set_nodelay(nodelay: bool) -> io::Result<()>;
    fn outcome(ticket: &Ticket) -> Outcome;
    fn counters() -> Counters;
    fn peers() -> Vec<PeerStats>;
    fn link() -> LinkInfo;
});

impl RcpSocket {
    /// Binds with the settings of the environment.
    pub async fn bind(addr: impl ToRcpAddr) -> io::Result<Self> {
        Self::bind_with(addr, &Config::new()).await
    }

    /// Binds with these settings.
    pub async fn bind_with(addr: impl ToRcpAddr, config: &Config) -> io::Result<Self> {
        let addr = addr.written().to_text();
        open(config, |config| crate::RcpSocket::bind_with(addr, config).map(Self::of)).await
    }

    /// Binds any free port from which `peer` can be reached.
    pub async fn bind_for(config: &Config, peer: impl ToRcpAddr) -> io::Result<Self> {
        let peer = peer.written().to_text();
        open(config, |config| crate::RcpSocket::bind_for(config, peer).map(Self::of)).await
    }

    /// Looks a peer up.
    pub async fn resolve(&self, addr: impl ToRcpAddr) -> io::Result<RcpAddr> {
        self.look_up(addr.written()).await
    }

    /// Queues a message on the default channel.
    #[inline]
    pub async fn send_to(&self, message: &[u8], addr: impl ToRcpAddr) -> io::Result<usize> {
        let binding = &self.0.0.handle.binding;
        let to = match binding.resolve_at_once(addr.written()) {
            Some(known) => known,
            None => self.look_up(addr.written()).await?,
        };
        self.complete(|wait| {
            let to = (binding.settings().route(to)?, Channel::DEFAULT);
            self.0.0.queue(wait, to, &message.into(), None, |_| message.len())
        })
        .await
    }

    /// Queues a slice, gathered parts or, without a copy, a [`Bytes`], on a channel.
    pub async fn send<'a>(
        &self,
        message: impl Into<Message<'a>>,
        addr: impl ToRcpAddr,
        channel: Channel,
    ) -> io::Result<Ticket> {
        let (message, to) = (message.into(), self.route(addr.written()).await?);
        self.complete(|wait| self.0.0.send(wait, (to, channel), &message, None)).await
    }

    /// Waits until a message is acknowledged, or says why it will not be.
    pub async fn wait(&self, ticket: &Ticket) -> io::Result<()> {
        self.complete(|wait| self.0.0.wait(wait, ticket)).await
    }

    /// Receives a message. If it does not fit the buffer, that is an error and it stays queued.
    pub async fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, RcpAddr)> {
        let (len, (from, _)) = self.complete(|wait| self.0.0.take_into(wait, buffer)).await?;
        Ok((len, from))
    }

    /// Receives a message of any length.
    pub async fn recv_bytes(&self) -> io::Result<(Bytes, RcpAddr)> {
        let (bytes, (from, _)) = self.complete(|wait| self.0.0.take_bytes(wait)).await?;
        Ok((bytes, from))
    }

    /// Lends the next message to `look`.
    #[inline]
    pub async fn recv_with<T>(
        &self,
        look: impl FnOnce(&[u8], RcpAddr, Channel) -> T,
    ) -> io::Result<T> {
        let mut look = Some(look);
        self.complete(|wait| {
            self.0.0.take_viewed(wait, |payload, (from, channel)| {
                look.take().expect("a call completes once")(payload, from, channel)
            })
        })
        .await
    }

    /// Waits until everything sent so far is acknowledged or has failed.
    pub async fn flush(&self) -> io::Result<()> {
        let mut tickets = self.0.0.start_flush()?;
        self.complete(|wait| self.0.0.finish_flush(wait, &mut tickets)).await
    }

    /// Delivers what was accepted, frees the port, and reports a failure if there was one.
    pub async fn close(&self) -> io::Result<()> {
        self.complete(|wait| self.0.0.close(wait)).await
    }

    async fn route(&self, addr: Written<'_>) -> io::Result<Addr> {
        Ok(self.0.0.handle.binding.settings().route(self.look_up(addr).await?)?)
    }

    async fn look_up(&self, addr: Written<'_>) -> io::Result<RcpAddr> {
        let binding = &self.0.0.handle.binding;
        if let Some(known) = binding.resolve_at_once(addr) {
            return Ok(known);
        }
        let (binding, text) = (Arc::clone(binding), addr.to_text());
        spawn_blocking(move || binding.resolve(Written::Text(&text))).await?
    }
}
