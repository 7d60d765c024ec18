//! The socket for messages.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rcp_core::SendMode;

use super::binding::{Binding, Service};
use super::close::Close;
use super::handle::Handle;
use super::message_port::{Messages, Ticket};
use super::receive::Receive;
use crate::addr::{Candidates, OwnedAddr};
use crate::driver::{WaitError, WaitMode};
use crate::worker::Interest;
use crate::{Channel, Config, Message, Outcome, PeerEvent, RcpAddr, Received, ToRcpAddr};

/// Reliable messages of any size, to and from any peer: `UdpSocket` without the losses.
///
/// A message is delivered at most once and whole, and in order on its channel. If it is not
/// acknowledged, the failure comes out of [`flush`](Self::flush), [`close`](Self::close) or the next
/// send to that peer, and nothing more goes to that peer until it has. Only a [connected](Self::connect)
/// socket's receive reports it, so one dead client does not end a server's loop.
///
/// That loop needs no care for its clients. A reply to one that has died or restarted fails at
/// once, and one that never reads or sends too much does not hold up the others.
///
/// Dropping the socket closes it, which in blocking mode waits until what was sent is acknowledged.
///
/// ```no_run
/// let socket = rcp_sys::RcpSocket::bind(":7000")?;
/// loop {
///     let (message, from) = socket.recv_bytes()?;
///     if let Err(error) = socket.send(message, from, rcp_sys::Channel::DEFAULT) {
///         eprintln!("{error}");
///     }
/// }
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct RcpSocket(pub(crate) Arc<Messages>);

common_methods!(RcpSocket);
receiving_methods!(RcpSocket);
sending_methods!(RcpSocket);

impl RcpSocket {
    /// Binds `:PORT`, or any free port for `:0`, with the settings of the environment.
    /// `localhost:PORT` reaches this host alone, and needs no interface and no privilege.
    pub fn bind(addr: impl ToRcpAddr) -> io::Result<Self> {
        Self::bind_with(addr, &Config::new())
    }

    /// Like [`bind`](Self::bind), with these settings.
    pub fn bind_with(addr: impl ToRcpAddr, config: &Config) -> io::Result<Self> {
        Self::bind_any(OwnedAddr::each(&addr), config)
    }

    pub(crate) fn bind_any(addrs: Candidates, config: &Config) -> io::Result<Self> {
        addrs.try_each(|addr| Binding::at(addr.written(), Service::Messages, config)).map(Self::on)
    }

    /// Binds any free port from which `peer` can be reached: `localhost:0` or `:0`.
    pub fn bind_for(config: &Config, peer: impl ToRcpAddr) -> io::Result<Self> {
        Binding::towards(peer.written(), Service::Messages, config).map(Self::on)
    }

    /// Looks a peer up. The first use of a name that is not in the host table asks the link, and
    /// waits for the answer even in non-blocking mode, as a DNS lookup does.
    pub fn resolve(&self, addr: impl ToRcpAddr) -> io::Result<RcpAddr> {
        self.0.handle.binding.resolve(addr.written())
    }

    /// Queues a message on the default channel, waiting only if the queue to that peer is full.
    #[inline]
    pub fn send_to(&self, message: &[u8], addr: impl ToRcpAddr) -> io::Result<usize> {
        let to = self.0.handle.binding.route(addr.written())?;
        self.0.send_slice(&self.0.handle.write_mode(), to, message)
    }

    /// Like [`send_to`](Self::send_to), but fails with `WouldBlock` where that would wait.
    pub fn try_send_to(&self, message: &[u8], addr: RcpAddr) -> io::Result<usize> {
        let to = self.0.handle.binding.settings().route(addr)?;
        self.0.send_slice(&WaitMode::TryWithNotice, to, message)
    }

    /// Makes `addr` the socket's one peer, and begins to call it without waiting for the answer.
    ///
    /// Others are refused from now on, and what they have sent is lost. When the peer closes,
    /// restarts, dies or cannot be reached, a receive fails after its last message, and goes on
    /// failing until there is a new session, as after the next send.
    pub fn connect(&self, addr: impl ToRcpAddr) -> io::Result<()> {
        self.0.connect(self.0.handle.binding.route(addr.written())?)
    }

    /// The peer that it is connected to.
    pub fn peer_addr(&self) -> io::Result<RcpAddr> {
        self.0.peer().map(|peer| self.0.handle.binding.settings().show(peer))
    }

    /// Queues a message for the peer that it is connected to, as `UdpSocket::send` does.
    #[doc(alias = "send")]
    pub fn send_to_peer(&self, message: &[u8]) -> io::Result<usize> {
        self.0.send_slice(&self.0.handle.write_mode(), self.0.peer()?, message)
    }

    /// Sends a message and waits until it is acknowledged, in non-blocking mode too.
    /// If the write timeout passes after it was queued, the message stays queued.
    pub fn send_to_sync(&self, message: &[u8], addr: impl ToRcpAddr) -> io::Result<usize> {
        let to = self.0.handle.binding.route(addr.written())?;
        let wait = &WaitMode::block(self.0.handle.options.write_timeout.get());
        let mode = Some(SendMode::AckNow);
        let ticket = self.0.send(wait, (to, Channel::DEFAULT), &message.into(), mode)?;
        self.0.wait(wait, &ticket).map(|()| message.len())
    }

    /// Queues a slice, gathered parts or, without a copy, a [`Bytes`], on a channel.
    pub fn send<'a>(
        &self,
        message: impl Into<Message<'a>>,
        addr: impl ToRcpAddr,
        channel: Channel,
    ) -> io::Result<Ticket> {
        let to = self.0.handle.binding.route(addr.written())?;
        self.0.send(&self.0.handle.write_mode(), (to, channel), &message.into(), None)
    }

    /// Like [`send`](Self::send), but fails with `WouldBlock` where that would wait. A [`Bytes`]
    /// that goes without a copy is acknowledged without delay, so that its memory is soon free.
    #[inline]
    pub fn try_send<'a>(
        &self,
        message: impl Into<Message<'a>>,
        addr: RcpAddr,
        channel: Channel,
    ) -> io::Result<Ticket> {
        let to = self.0.handle.binding.settings().route(addr)?;
        let message = message.into();
        let is_lent = matches!(message, Message::Bytes(_)) && !message.is_bundled();
        self.0.send(&WaitMode::Try, (to, channel), &message, is_lent.then_some(SendMode::AckNow))
    }

    /// What has become of one of this socket's messages so far.
    pub fn outcome(&self, ticket: &Ticket) -> Outcome {
        let Ok(mut call) = self.0.handle.call() else { return Outcome::InDoubt };
        match call.wait(&WaitMode::Try, &Interest::Settled(ticket.0.clone())) {
            Err(WaitError::Dead(_)) => Outcome::InDoubt,
            _ => call.protocol().messages().outcome(&ticket.0),
        }
    }

    /// Waits until one of this socket's messages is acknowledged, or says why it will not be.
    pub fn wait(&self, ticket: &Ticket) -> io::Result<()> {
        self.0.wait(&self.0.handle.write_mode(), ticket)
    }

    /// Receives a message. If it does not fit the buffer, that is an error and it stays queued for a
    /// longer one. Meanwhile the messages of other peers and channels pass it.
    #[inline]
    pub fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, RcpAddr)> {
        self.0.take_into(&self.0.handle.read_mode(), buffer).map(|(len, (from, _))| (len, from))
    }

    /// Like [`recv_from`](Self::recv_from), without the sender.
    pub fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.recv_from(buffer).map(|(len, _)| len)
    }

    /// Copies as much of the next message as fits the buffer, and leaves it queued.
    pub fn peek_from(&self, buffer: &mut [u8]) -> io::Result<(usize, RcpAddr)> {
        self.0.peek(&self.0.handle.read_mode(), buffer)
    }

    /// Like [`peek_from`](Self::peek_from), without the sender.
    pub fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.peek_from(buffer).map(|(len, _)| len)
    }

    /// Receives a message of any length. A long one comes in the buffer that it was assembled in.
    pub fn recv_bytes(&self) -> io::Result<(Bytes, RcpAddr)> {
        self.0.take_bytes(&self.0.handle.read_mode()).map(|(bytes, (from, _))| (bytes, from))
    }

    /// Lends the next message to `look`, allocating nothing. `look` may use the socket.
    #[inline]
    pub fn recv_with<T>(&self, look: impl FnOnce(&[u8], RcpAddr, Channel) -> T) -> io::Result<T> {
        self.0.take_viewed(&self.0.handle.read_mode(), |payload, (from, channel)| {
            look(payload, from, channel)
        })
    }

    /// Like [`recv_with`](Self::recv_with), but fails with `WouldBlock` where that would wait.
    #[inline]
    pub fn try_recv_with<T>(
        &self,
        look: impl FnOnce(&[u8], RcpAddr, Channel) -> T,
    ) -> io::Result<T> {
        self.0.take_viewed(&WaitMode::Try, |payload, (from, channel)| look(payload, from, channel))
    }

    /// Waits until there is a message or an event, and takes neither. It fails with `WouldBlock` if
    /// `timeout` passes first.
    #[inline]
    pub fn wait_readable(&self, timeout: Option<Duration>) -> io::Result<()> {
        let wait = &WaitMode::block(timeout.map(Into::into));
        self.0.handle.call()?.receive_when(wait, &Interest::MessageOrEvent, |_| Ok(()))
    }

    /// The address to give peers that cannot be called first. Where the socket takes calls over IP it is
    /// an IP address, since those cross routers and need no privilege. Otherwise it is [`local_addr`](Self::local_addr).
    pub fn advertised_addr(&self) -> io::Result<RcpAddr> {
        let (own, binding) = (self.local_addr()?, &self.0.handle.binding);
        Ok(binding.settings().own_ip().map_or(own, |ip| RcpAddr::new(ip, own.port())))
    }

    /// Starts to keep [`PeerEvent`]s, beginning with a `Connected` for each present peer, and to
    /// ping the peers so that a death is noticed. The calls that return events do this too.
    /// The descriptor is readable while there is one, and the last 65,536 are kept.
    pub fn watch_peers(&self) -> io::Result<()> {
        self.0.watch_peers().map(drop)
    }

    /// The oldest event that has not been seen, without waiting.
    pub fn next_event(&self) -> Option<PeerEvent> {
        self.0.next_event(&WaitMode::Try).ok()
    }

    /// Waits for the next event, failing with `WouldBlock` if `timeout` passes first.
    pub fn wait_event(&self, timeout: Option<Duration>) -> io::Result<PeerEvent> {
        self.0.next_event(&WaitMode::block(timeout.map(Into::into)))
    }

    /// Receives a message or an event. A peer's messages come after its `Connected`, and before
    /// the event that ends its session.
    pub fn recv_or_event(&self) -> io::Result<Received> {
        self.0.take_message_or_event(&self.0.handle.read_mode())
    }

    /// Closes the session with a peer at once, and tells it. What is unread from it or
    /// unacknowledged to it is lost, which only tickets tell. Either end may open a new session.
    pub fn disconnect(&self, peer: RcpAddr) -> io::Result<()> {
        self.0.disconnect(self.0.handle.binding.settings().route(peer)?)
    }

    /// One of the failures that a later call would have reported, without waiting.
    pub fn take_error(&self) -> io::Result<Option<io::Error>> {
        let mut call = self.0.handle.call()?;
        let failure = call.protocol().messages_mut().take_error();
        call.transmit();
        Ok(self.0.handle.binding.check(&mut call, failure).err())
    }

    /// Waits until everything sent so far is acknowledged or has failed. Each call reports one
    /// peer whose messages failed, until there are no more.
    pub fn flush(&self) -> io::Result<()> {
        self.0.finish_flush(&self.0.handle.write_mode(), &mut self.0.start_flush()?)
    }

    /// Delivers what was accepted, frees the port, and reports a failure if there was one.
    /// Messages that were not read are lost, and calls in other threads fail.
    pub fn close(&self) -> io::Result<()> {
        self.0.close(&self.0.handle.close_mode())
    }

    fn on(binding: Arc<Binding>) -> Self {
        Self(Arc::new(Messages::new(Handle::new(binding, None))))
    }
}
