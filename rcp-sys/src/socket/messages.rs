//! The socket for messages.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use rcp_core::{Addr, Body, Endpoint, Role, SendError, SendMode, Work};

use super::binding::Binding;
use super::handle::Handle;
use super::inlet::Inlet;
use crate::driver::{Call, Patience, Slot, Subject};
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
        Binding::at(addr.written(), Role::Messages, config).map(Self::on)
    }

    /// Binds any free port from which `peer` can be reached: `localhost:0` or `:0`.
    pub fn bind_for(config: &Config, peer: impl ToRcpAddr) -> io::Result<Self> {
        Binding::towards(peer.written(), Role::Messages, config).map(Self::on)
    }

    /// Looks a peer up. The first use of a name that is not in the host table asks the link, and
    /// waits for the answer even in non-blocking mode, as a DNS lookup does.
    pub fn resolve(&self, addr: impl ToRcpAddr) -> io::Result<RcpAddr> {
        self.0.handle.binding.resolve(addr.written())
    }

    /// Queues a message on the default channel, waiting only if the queue to that peer is full.
    #[inline]
    pub fn send_to(&self, message: &[u8], addr: impl ToRcpAddr) -> io::Result<usize> {
        let (to, patience) =
            (self.0.handle.binding.route(addr.written())?, self.0.handle.write_patience());
        self.0.queue(patience, (to, Channel::DEFAULT), message.into(), None, |_| message.len())
    }

    /// Sends a message and waits until it is acknowledged, in non-blocking mode too.
    /// If the write timeout passes after it was queued, the message stays queued.
    pub fn send_to_sync(&self, message: &[u8], addr: impl ToRcpAddr) -> io::Result<usize> {
        let to = self.0.handle.binding.route(addr.written())?;
        let patience = Patience::Block(self.0.handle.options.write_timeout.get());
        let ticket =
            self.0.send(patience, to, Channel::DEFAULT, message.into(), Some(SendMode::AckNow))?;
        self.0.wait(patience, &ticket).map(|()| message.len())
    }

    /// Queues a slice, gathered parts or, without a copy, a [`Bytes`], on a channel.
    pub fn send<'a>(
        &self,
        message: impl Into<Message<'a>>,
        addr: impl ToRcpAddr,
        channel: Channel,
    ) -> io::Result<Ticket> {
        let to = self.0.handle.binding.route(addr.written())?;
        self.0.send(self.0.handle.write_patience(), to, channel, message.into(), None)
    }

    /// What has become of one of this socket's messages so far.
    pub fn outcome(&self, ticket: &Ticket) -> Outcome {
        let Ok(mut call) = self.0.handle.call() else { return Outcome::InDoubt };
        let has_links =
            call.wait_for(Patience::Try(None), None, is_settled(ticket.0.clone())).is_ok();
        match call.slot().engine.endpoint().outcome(&ticket.0) {
            Outcome::Pending if !has_links => Outcome::InDoubt,
            outcome => outcome,
        }
    }

    /// Waits until one of this socket's messages is acknowledged, or says why it will not be.
    pub fn wait(&self, ticket: &Ticket) -> io::Result<()> {
        self.0.wait(self.0.handle.write_patience(), ticket)
    }

    /// Receives a message. If it does not fit the buffer, that is an error and it stays queued.
    #[inline]
    pub fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, RcpAddr)> {
        self.0.take_into(self.0.handle.read_patience(), buffer).map(|(len, (from, _))| (len, from))
    }

    /// Receives a message of any length. A long one comes in the buffer that it was assembled in.
    pub fn recv_bytes(&self) -> io::Result<(Bytes, RcpAddr)> {
        self.0.take_bytes(self.0.handle.read_patience()).map(|(bytes, (from, _))| (bytes, from))
    }

    /// Lends the next message to `look`, allocating nothing. `look` may use the socket.
    #[inline]
    pub fn recv_with<T>(&self, look: impl FnOnce(&[u8], RcpAddr, Channel) -> T) -> io::Result<T> {
        self.0.take_viewed(self.0.handle.read_patience(), |payload, (from, channel)| {
            look(payload, from, channel)
        })
    }

    /// Waits until everything sent so far is acknowledged or has failed. Each call reports one
    /// peer whose messages failed, until there are no more.
    pub fn flush(&self) -> io::Result<()> {
        self.0.settle(self.0.handle.write_patience(), &self.0.start_flush()?)?;
        self.0.check_failures()
    }

    /// Delivers what was accepted, frees the port, and reports a failure if there was one.
    /// Messages that were not read are lost, and calls in other threads fail.
    pub fn close(&self) -> io::Result<()> {
        self.0.close(self.0.handle.linger_patience())
    }

    fn on(binding: Arc<Binding>) -> Self {
        Self(Arc::new(Messages { handle: Handle::new(binding, None, has_message) }))
    }
}

#[inline]
fn has_message(slot: &Slot, _: Subject) -> bool {
    let endpoint = slot.engine.endpoint();
    endpoint.next_len().is_some() || endpoint.is_closed()
}

fn is_settled(ticket: rcp_core::Ticket) -> impl crate::driver::Condition {
    move |slot: &Slot| slot.engine.endpoint().outcome(&ticket) != Outcome::Pending
}

/// The socket itself, whose operations are told how patient to be.
pub(crate) struct Messages {
    pub handle: Handle,
}

impl Messages {
    /// Queues a message, and returns what `then` makes of the endpoint straight afterwards.
    #[inline(always)]
    pub fn queue<T>(
        &self,
        patience: Patience<'_>,
        (to, channel): (Addr, Channel),
        message: Message<'_>,
        haste: Option<SendMode>,
        then: impl FnOnce(&Endpoint) -> T,
    ) -> io::Result<T> {
        let mut call = self.handle.call()?;
        call.check_links()?;
        let endpoint = call.slot().engine.endpoint_mut();
        if haste.is_none() && endpoint.append_corked(to, channel, &message) {
            return Ok(then(endpoint));
        }
        self.check_and_queue(&mut call, patience, (to, channel), message, haste, then)
    }

    #[inline(never)]
    fn check_and_queue<T>(
        &self,
        call: &mut Call<'_>,
        patience: Patience<'_>,
        (to, channel): (Addr, Channel),
        mut message: Message<'_>,
        haste: Option<SendMode>,
        then: impl FnOnce(&Endpoint) -> T,
    ) -> io::Result<T> {
        let (len, is_short) = (message.len(), message.is_bundled());
        let permit = loop {
            match call.slot().engine.endpoint_mut().check_send(to, channel, len) {
                Ok(_) if message.is_worth_copying_ahead() => message = call.copy_ahead(message),
                Ok(permit) => break permit,
                Err(SendError::Full) => call.wait(patience, None, move |slot| {
                    slot.engine.endpoint().has_room(to, channel)
                })?,
                Err(error) => return Err(self.handle.binding.refusal(call, error, len)),
            }
        };
        let haste = haste.unwrap_or_else(|| self.handle.haste(call, is_short));
        let endpoint = call.slot().engine.endpoint_mut();
        match endpoint.send_checked(permit, message, haste) {
            Ok(work) => {
                let result = then(endpoint);
                call.after_send(work, haste, !is_short);
                Ok(result)
            }
            Err(error) => Err(self.handle.binding.refusal(call, error, len)),
        }
    }

    pub fn send(
        &self,
        patience: Patience<'_>,
        to: Addr,
        channel: Channel,
        message: Message<'_>,
        haste: Option<SendMode>,
    ) -> io::Result<Ticket> {
        let ticket = self.queue(patience, (to, channel), message, haste, |endpoint| {
            endpoint.ticket(to, channel)
        })?;
        Ok(Ticket(ticket.expect("the message has only just been queued")))
    }

    pub fn wait(&self, patience: Patience<'_>, ticket: &Ticket) -> io::Result<()> {
        let mut call = self.handle.call()?;
        call.wait(patience, None, is_settled(ticket.0.clone()))?;
        let failure = call.slot().engine.endpoint_mut().take_failure_of(&ticket.0);
        failure.map_or(Ok(()), |failure| Err(self.handle.binding.report(&mut call, failure)))
    }

    /// Hurries everything queued, and returns tickets that stand for all of it.
    pub fn start_flush(&self) -> io::Result<Vec<rcp_core::Ticket>> {
        let mut call = self.handle.call()?;
        let tickets = call.slot().engine.endpoint_mut().start_flush();
        call.uncork();
        Ok(tickets)
    }

    /// Waits until each of these has an outcome.
    pub fn settle(&self, patience: Patience<'_>, tickets: &[rcp_core::Ticket]) -> io::Result<()> {
        let (mut call, patience) = (self.handle.call()?, patience.in_all());
        tickets
            .iter()
            .try_for_each(|ticket| call.wait(patience(), None, is_settled(ticket.clone())))
    }

    pub fn check_failures(&self) -> io::Result<()> {
        self.take_failure(&mut self.handle.call()?)
    }

    pub fn close(&self, patience: Patience<'_>) -> io::Result<()> {
        let mut call = self.handle.call()?;
        call.slot().engine.endpoint_mut().close();
        call.drive();
        let waited = call.wait_for(patience, None, Slot::is_closed);
        if waited.is_err() || !patience.postpone(call.slot().is_closed())? {
            call.slot().engine.endpoint_mut().abandon();
            call.drive();
            call.unbind();
        }
        self.take_failure(&mut call).map_err(|failure| waited.err().unwrap_or(failure))
    }

    fn take_failure(&self, call: &mut Call<'_>) -> io::Result<()> {
        let failure = call.slot().engine.endpoint_mut().take_failure();
        failure.map_or(Ok(()), |failure| Err(self.handle.binding.report(call, failure)))
    }
}

impl Inlet for Messages {
    type Envelope = (RcpAddr, Channel);

    fn handle(&self) -> &Handle {
        &self.handle
    }

    #[inline]
    fn next_len(&self, call: &mut Call<'_>) -> io::Result<usize> {
        call.slot().engine.endpoint().next_len().ok_or_else(|| Error::Closed.into())
    }

    #[inline]
    fn pop(&self, call: &mut Call<'_>, take: impl FnOnce(Body<'_>, Self::Envelope)) -> Work {
        let (endpoint, site) = (call.slot().engine.endpoint_mut(), self.handle.binding.site());
        let received =
            endpoint.receive(|body, from, channel| take(body, (site.show(from), channel)));
        received.map_or(Work::None, |((), work)| work)
    }
}

impl Drop for Messages {
    fn drop(&mut self) {
        super::warn_of_unseen(self.close(self.handle.drop_patience()));
    }
}
