//! The asynchronous socket for messages.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{BufMut, Bytes};
use rcp_core::Addr;
use tokio::io::{Interest, ReadBuf, Ready};
use tokio::task::{JoinHandle, spawn_blocking};

use super::{Waiting, open, poll};
use crate::addr::{OwnedAddr, Written};
use crate::driver::{WaitError, WaitMode};
use crate::socket::{Binding, Close, Receive};
use crate::{
    Channel, Config, Counters, LinkInfo, Message, Outcome, PeerEvent, PeerStats, RcpAddr, Received,
    Ticket, ToRcpAddr, worker,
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
    fn peer_addr() -> io::Result<RcpAddr>;
    fn watch_peers() -> io::Result<()>;
    fn disconnect(peer: RcpAddr) -> io::Result<()>;
    fn take_error() -> io::Result<Option<io::Error>>;
});
convertible!(RcpSocket);

impl RcpSocket {
    /// Binds with the settings of the environment.
    pub async fn bind(addr: impl ToRcpAddr) -> io::Result<Self> {
        Self::bind_with(addr, &Config::new()).await
    }

    /// Binds with these settings.
    pub async fn bind_with(addr: impl ToRcpAddr, config: &Config) -> io::Result<Self> {
        let addrs = OwnedAddr::each(&addr);
        open(config, |config| crate::RcpSocket::bind_any(addrs, config).map(Self::of)).await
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
        self.complete_to(addr, move |wait, to| self.0.0.send_slice(wait, to, message))
    }

    /// See [`crate::RcpSocket::connect`].
    pub async fn connect(&self, addr: impl ToRcpAddr) -> io::Result<()> {
        self.complete_to(addr, |_, peer| self.0.0.connect(peer)).await
    }

    /// Queues a message for the peer that it is connected to, as `UdpSocket::send` does.
    #[doc(alias = "send")]
    pub async fn send_to_peer(&self, message: &[u8]) -> io::Result<usize> {
        let peer = self.0.0.peer()?;
        self.complete(|wait| self.0.0.send_slice(wait, peer, message)).await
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

    /// Like [`recv_from`](Self::recv_from), without the sender.
    pub async fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.recv_from(buffer).await?.0)
    }

    /// Like [`recv_from`](Self::recv_from), and appends to the buffer, which grows if it can.
    pub async fn recv_buf_from<B: BufMut>(&self, buffer: &mut B) -> io::Result<(usize, RcpAddr)> {
        self.complete(|wait| self.append(wait, buffer)).await
    }

    /// Like [`recv_buf_from`](Self::recv_buf_from), without the sender.
    pub async fn recv_buf<B: BufMut>(&self, buffer: &mut B) -> io::Result<usize> {
        Ok(self.recv_buf_from(buffer).await?.0)
    }

    /// Copies as much of the next message as fits the buffer, and leaves it queued.
    pub async fn peek_from(&self, buffer: &mut [u8]) -> io::Result<(usize, RcpAddr)> {
        self.complete(|wait| self.0.0.peek(wait, buffer)).await
    }

    /// Like [`peek_from`](Self::peek_from), without the sender.
    pub async fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.peek_from(buffer).await?.0)
    }

    /// The sender of the next message.
    pub async fn peek_sender(&self) -> io::Result<RcpAddr> {
        Ok(self.peek_from(&mut []).await?.1)
    }

    /// Waits for the next event. See [`crate::RcpSocket::watch_peers`].
    pub async fn next_event(&self) -> io::Result<PeerEvent> {
        self.complete(|wait| self.0.0.next_event(wait)).await
    }

    /// See [`crate::RcpSocket::recv_or_event`].
    pub async fn recv_or_event(&self) -> io::Result<Received> {
        self.complete(|wait| self.0.0.take_message_or_event(wait)).await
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

    // Readiness, and the calls that fail with `WouldBlock`.

    /// Waits until the socket is in any of these states, and says which.
    pub async fn ready(&self, interest: Interest) -> io::Result<Ready> {
        self.complete(|wait| self.readiness(wait, interest)).await
    }

    /// Waits until a receive may find something.
    pub async fn readable(&self) -> io::Result<()> {
        self.ready(Interest::READABLE).await.map(drop)
    }

    /// Waits for room to the peer for which this task's last `try_send_to` found none, or else to
    /// the connected peer. Each peer has its own queue, so otherwise it returns at once.
    pub async fn writable(&self) -> io::Result<()> {
        self.ready(Interest::WRITABLE).await.map(drop)
    }

    /// Queues a message if there is room for it.
    pub fn try_send_to(&self, message: &[u8], addr: RcpAddr) -> io::Result<usize> {
        let to = self.0.0.handle.binding.settings().route(addr)?;
        let sent = self.0.0.send_slice(&WaitMode::Try, to, message);
        let is_full = sent.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        self.0.0.full_queues.set(is_full.then_some(to));
        sent
    }

    /// Like [`try_send_to`](Self::try_send_to), to the peer that it is connected to.
    pub fn try_send(&self, message: &[u8]) -> io::Result<usize> {
        self.0.0.send_slice(&WaitMode::Try, self.0.0.peer()?, message)
    }

    /// Like [`recv_from`](Self::recv_from), if a message has come.
    pub fn try_recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, RcpAddr)> {
        self.0.0.take_into(&WaitMode::Try, buffer).map(|(len, (from, _))| (len, from))
    }

    /// Like [`recv`](Self::recv), if a message has come.
    pub fn try_recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.try_recv_from(buffer)?.0)
    }

    /// Like [`recv_buf_from`](Self::recv_buf_from), if a message has come.
    pub fn try_recv_buf_from<B: BufMut>(&self, buffer: &mut B) -> io::Result<(usize, RcpAddr)> {
        self.append(&WaitMode::Try, buffer)
    }

    /// Like [`recv_buf`](Self::recv_buf), if a message has come.
    pub fn try_recv_buf<B: BufMut>(&self, buffer: &mut B) -> io::Result<usize> {
        Ok(self.try_recv_buf_from(buffer)?.0)
    }

    /// Like [`peek_from`](Self::peek_from), if a message has come.
    pub fn try_peek_from(&self, buffer: &mut [u8]) -> io::Result<(usize, RcpAddr)> {
        self.0.0.peek(&WaitMode::Try, buffer)
    }

    /// Like [`peek`](Self::peek), if a message has come.
    pub fn try_peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.try_peek_from(buffer)?.0)
    }

    /// Like [`peek_sender`](Self::peek_sender), if a message has come.
    pub fn try_peek_sender(&self) -> io::Result<RcpAddr> {
        Ok(self.try_peek_from(&mut [])?.1)
    }

    // The same calls for futures that are written by hand.

    /// Polls [`readable`](Self::readable).
    pub fn poll_recv_ready(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        poll(context, |wait| self.readiness(wait, Interest::READABLE)).map_ok(drop)
    }

    /// Polls [`writable`](Self::writable).
    pub fn poll_send_ready(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        poll(context, |wait| self.readiness(wait, Interest::WRITABLE)).map_ok(drop)
    }

    /// Polls [`send_to`](Self::send_to).
    pub fn poll_send_to(
        &self,
        context: &mut Context<'_>,
        message: &[u8],
        addr: RcpAddr,
    ) -> Poll<io::Result<usize>> {
        let to = self.0.0.handle.binding.settings().route(addr)?;
        poll(context, |wait| self.0.0.send_slice(wait, to, message))
    }

    /// Polls [`send_to_peer`](Self::send_to_peer).
    pub fn poll_send(&self, context: &mut Context<'_>, message: &[u8]) -> Poll<io::Result<usize>> {
        poll(context, |wait| self.0.0.send_slice(wait, self.0.0.peer()?, message))
    }

    /// Polls [`recv_from`](Self::recv_from).
    pub fn poll_recv_from(
        &self,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<RcpAddr>> {
        poll(context, |wait| self.append(wait, buffer)).map_ok(|(_, from)| from)
    }

    /// Polls [`recv`](Self::recv).
    pub fn poll_recv(
        &self,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_recv_from(context, buffer).map_ok(drop)
    }

    /// Polls [`peek_from`](Self::peek_from).
    pub fn poll_peek_from(
        &self,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<RcpAddr>> {
        let (len, from) =
            ready!(poll(context, |wait| self.0.0.peek(wait, buffer.initialize_unfilled())))?;
        buffer.advance(len);
        Poll::Ready(Ok(from))
    }

    /// Polls [`peek`](Self::peek).
    pub fn poll_peek(
        &self,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_peek_from(context, buffer).map_ok(drop)
    }

    /// Polls [`peek_sender`](Self::peek_sender).
    pub fn poll_peek_sender(&self, context: &mut Context<'_>) -> Poll<io::Result<RcpAddr>> {
        self.poll_peek_from(context, &mut ReadBuf::new(&mut []))
    }

    fn append(
        &self,
        wait: &WaitMode<'_>,
        buffer: &mut impl BufMut,
    ) -> io::Result<(usize, RcpAddr)> {
        self.0.0.take_into_buf(wait, buffer).map(|(len, (from, _))| (len, from))
    }

    fn readiness(&self, wait: &WaitMode<'_>, wanted: Interest) -> io::Result<Ready> {
        let (full, mut call) = (self.0.0.full_queues.get(), self.0.0.handle.call()?);
        let room = full.or(call.protocol().messages().peer());
        let states = [
            (wanted.is_readable(), Some(worker::Interest::Receivable(0)), Ready::READABLE),
            (
                wanted.is_writable(),
                room.map(|to| worker::Interest::WritableTo(to, Channel::DEFAULT)),
                Ready::WRITABLE,
            ),
            (wanted.is_error(), Some(worker::Interest::Failed), Ready::ERROR),
        ];
        let mut ready = Ready::EMPTY;
        for (_, interest, state) in states.into_iter().filter(|(is_wanted, ..)| *is_wanted) {
            // A task that has its answer must not stay registered for the rest.
            let wait = if ready.is_empty() { wait } else { &WaitMode::Try };
            match interest.map_or(Ok(()), |interest| call.wait(wait, &interest)) {
                Ok(()) => ready |= state,
                Err(WaitError::WouldBlock) => {}
                Err(error) => return Err(error.into()),
            }
        }
        if ready.is_empty() { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(ready) }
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
                    Written::Resolved(to) => to,
                    text => ready!(lookup.poll(context, &handle.binding, text))?,
                };
                let to = handle.binding.settings().route(to)?;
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
