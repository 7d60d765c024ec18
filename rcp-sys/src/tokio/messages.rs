//! The asynchronous socket for messages.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use rcp_core::Addr;
use tokio::task::{JoinHandle, spawn_blocking};

use super::{Waiting, open};
use crate::addr::Written;
use crate::driver::WaitMode;
use crate::socket::{Binding, Close, Receive};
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
        let mut lookup = Lookup::default();
        poll_fn(|context| lookup.poll(context, &self.0.0.handle.binding, addr.written())).await
    }

    /// Queues a message on the default channel.
    #[inline]
    pub fn send_to(
        &self,
        message: &[u8],
        addr: impl ToRcpAddr,
    ) -> impl Future<Output = io::Result<usize>> {
        self.complete_to(addr, move |wait, to| {
            self.0.0.queue(wait, (to, Channel::DEFAULT), &message.into(), None, |_| message.len())
        })
    }

    /// Queues a slice, gathered parts or, without a copy, a [`Bytes`], on a channel.
    pub async fn send<'a>(
        &self,
        message: impl Into<Message<'a>>,
        addr: impl ToRcpAddr,
        channel: Channel,
    ) -> io::Result<Ticket> {
        let message = message.into();
        self.complete_to(addr, |wait, to| self.0.0.send(wait, (to, channel), &message, None)).await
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
    pub fn recv_with<T>(
        &self,
        look: impl FnOnce(&[u8], RcpAddr, Channel) -> T,
    ) -> impl Future<Output = io::Result<T>> {
        let mut look = Some(look);
        self.complete(move |wait| {
            self.0.0.take_viewed(wait, |payload, (from, channel)| {
                look.take().expect("a call completes once")(payload, from, channel)
            })
        })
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

    /// Tries an operation towards a peer until it is done. It is one future and not two in a row,
    /// since moving an address from one to the other shows in the rate of short sends.
    #[inline(always)]
    fn complete_to<T>(
        &self,
        addr: impl ToRcpAddr,
        mut operation: impl FnMut(&WaitMode<'_>, Addr) -> io::Result<T>,
    ) -> impl Future<Output = io::Result<T>> {
        let handle = &self.0.0.handle;
        let (mut waiting, mut lookup) = (Waiting::new(handle), Lookup::default());
        poll_fn(
            #[inline(always)]
            move |context| {
                let to = match addr.written() {
                    Written::Resolved(to) => handle.binding.settings().route(to)?,
                    text => {
                        let to = ready!(lookup.poll(context, &handle.binding, text))?;
                        handle.binding.settings().route(to)?
                    }
                };
                waiting.poll(context, |wait| operation(wait, to))
            },
        )
    }
}

/// The look-up of a peer, which the first time goes through the blocking pool.
#[derive(Default)]
struct Lookup(Option<JoinHandle<io::Result<RcpAddr>>>);

impl Lookup {
    fn poll(
        &mut self,
        context: &mut Context<'_>,
        binding: &Arc<Binding>,
        peer: Written<'_>,
    ) -> Poll<io::Result<RcpAddr>> {
        if let Some(known) = binding.resolve_at_once(peer) {
            return Poll::Ready(Ok(known));
        }
        let running = self.0.get_or_insert_with(|| {
            let (binding, text) = (Arc::clone(binding), peer.to_text());
            spawn_blocking(move || binding.resolve(Written::Text(&text)))
        });
        let found = ready!(Pin::new(running).poll(context));
        self.0 = None;
        Poll::Ready(found?)
    }
}
