//! The socket for messages.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use rcp_core::{Addr, Body, MessageEndpoint, SendMode, Work};

use super::binding::{Binding, Service};
use super::close::Close;
use super::handle::{Handle, Outgoing};
use super::receive::Receive;
use crate::driver::{Call, Length, WaitError, WaitMode};
use crate::worker::{Interest, Protocol};
use crate::{Channel, Config, Error, Message, Outcome, RcpAddr, ToRcpAddr};

/// Reliable messages of any size, to and from any peer: `UdpSocket` without the losses.
///
/// A message is delivered at most once and whole, and in order on its channel. If it is not
/// acknowledged, the failure comes out of [`flush`](Self::flush), [`close`](Self::close) or the next
/// send to that peer, and nothing more goes to that peer until it has. A receive never reports it,
/// so one dead client does not end a server's loop.
///
/// Dropping the socket closes it, which waits until what was sent is acknowledged.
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

/// Stands for a message that was accepted, to ask its socket what became of it.
#[derive(Clone, Debug)]
pub struct Ticket(pub(crate) rcp_core::Ticket);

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
        Binding::at(addr.written(), Service::Messages, config).map(Self::on)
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
        let to = (self.0.handle.binding.route(addr.written())?, Channel::DEFAULT);
        self.0.queue(&self.0.handle.write_mode(), to, &message.into(), None, |_| message.len())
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

    /// Receives a message. If it does not fit the buffer, that is an error and it stays queued.
    #[inline]
    pub fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, RcpAddr)> {
        self.0.take_into(&self.0.handle.read_mode(), buffer).map(|(len, (from, _))| (len, from))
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
        Self(Arc::new(Messages { handle: Handle::new(binding, None) }))
    }
}

/// The socket itself, whose operations are told how to wait.
pub(crate) struct Messages {
    pub handle: Handle,
}

impl Messages {
    /// Queues a message, and returns what `then` makes of the endpoint straight afterwards.
    #[inline(always)]
    pub fn queue<T>(
        &self,
        wait: &WaitMode<'_>,
        (to, channel): (Addr, Channel),
        message: &Message<'_>,
        mode: Option<SendMode>,
        then: impl Fn(&MessageEndpoint) -> T,
    ) -> io::Result<T> {
        let mut call = self.handle.call_to_send(wait)?;
        if mode.is_none() && call.protocol().messages_mut().append_corked(to, channel, message) {
            call.withdraw_notice(|| Interest::WritableTo(to, channel));
            return Ok(then(call.protocol().messages()));
        }
        self.check_and_queue(&mut call, wait, (to, channel), message, mode, then)
    }

    #[inline(never)]
    fn check_and_queue<T>(
        &self,
        call: &mut Call<'_>,
        wait: &WaitMode<'_>,
        (to, channel): (Addr, Channel),
        message: &Message<'_>,
        mode: Option<SendMode>,
        then: impl Fn(&MessageEndpoint) -> T,
    ) -> io::Result<T> {
        let (len, room, mut copy) = (message.len(), &Interest::WritableTo(to, channel), None);
        let outgoing = Outgoing { len, length: Length::of(message), mode, room };
        self.handle.send(call, wait, outgoing, |call, mode| {
            let check =
                |it: &mut Protocol| it.messages_mut().check_send(to, channel, len).map(drop);
            let message = call.copy_ahead(message, &mut copy, check)?;
            let endpoint = call.protocol().messages_mut();
            let work = endpoint.send(to, channel, message, mode)?;
            Ok((then(endpoint), work))
        })
    }

    pub fn send(
        &self,
        wait: &WaitMode<'_>,
        (to, channel): (Addr, Channel),
        message: &Message<'_>,
        mode: Option<SendMode>,
    ) -> io::Result<Ticket> {
        let ticket = self.queue(wait, (to, channel), message, mode, |it| it.ticket(to, channel))?;
        Ok(Ticket(ticket.expect("the message has only just been queued")))
    }

    pub fn wait(&self, wait: &WaitMode<'_>, ticket: &Ticket) -> io::Result<()> {
        let (mut call, settled) = (self.handle.call()?, Interest::Settled(ticket.0.clone()));
        call.wait(wait, &settled)?;
        call.withdraw_notice(|| settled);
        let failure = call.protocol().messages_mut().take_failure_of(&ticket.0);
        self.handle.binding.check(&mut call, failure)
    }

    /// Hurries everything queued, and returns tickets that stand for all of it.
    pub fn start_flush(&self) -> io::Result<Vec<rcp_core::Ticket>> {
        let mut call = self.handle.call()?;
        let tickets = call.protocol().messages_mut().start_flush();
        call.uncork();
        call.withdraw_flush_notices();
        Ok(tickets)
    }

    /// Waits until each ticket has an outcome, removing those that do.
    pub fn finish_flush(
        &self,
        wait: &WaitMode<'_>,
        tickets: &mut Vec<rcp_core::Ticket>,
    ) -> io::Result<()> {
        let mut call = self.handle.call()?;
        while let Some(ticket) = tickets.last() {
            call.wait(wait, &Interest::Settled(ticket.clone()))?;
            tickets.pop();
        }
        self.outcome(&mut call)
    }
}

impl Close for Messages {
    #[inline]
    fn handle(&self) -> &Handle {
        &self.handle
    }

    fn begin(&self, call: &mut Call<'_>) {
        call.protocol().messages_mut().close();
    }

    fn outcome(&self, call: &mut Call<'_>) -> io::Result<()> {
        let failure = call.protocol().messages_mut().take_failure();
        self.handle.binding.check(call, failure)
    }

    fn abort(&self, call: &mut Call<'_>) -> io::Result<()> {
        call.protocol().messages_mut().abandon();
        self.handle.binding.unbind(call);
        self.outcome(call)
    }
}

impl Receive for Messages {
    type Envelope = (RcpAddr, Channel);

    #[inline]
    fn next_len(&self, call: &mut Call<'_>) -> io::Result<usize> {
        call.protocol().messages().next_len().ok_or_else(|| Error::Closed.into())
    }

    #[inline]
    fn pop(&self, call: &mut Call<'_>, take: impl FnOnce(Body<'_>, Self::Envelope)) -> Work {
        let (endpoint, settings) = (call.protocol().messages_mut(), self.handle.binding.settings());
        let received =
            endpoint.receive(|body, from, channel| take(body, (settings.show(from), channel)));
        received.map_or(Work::None, |((), work)| work)
    }
}

impl Drop for Messages {
    fn drop(&mut self) {
        self.close_and_log();
    }
}
