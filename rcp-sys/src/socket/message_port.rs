//! The operations of a message socket, for its blocking and its asynchronous face alike.

use std::io;

use rcp_core::{Addr, Body, MessageEndpoint, SendMode, Work};

use super::close::Close;
use super::handle::{Handle, Outgoing};
use super::receive::Receive;
use crate::driver::{Call, Length, WaitMode};
use crate::worker::{Interest, Protocol};
use crate::{Channel, Error, Message, PeerEvent, RcpAddr, Received};

/// Stands for a message that was accepted, to ask its socket what became of it.
#[derive(Clone, Debug)]
pub struct Ticket(pub(crate) rcp_core::Ticket);

/// The socket itself, whose operations are told how to wait.
pub(crate) struct Messages {
    pub handle: Handle,
    #[cfg(feature = "tokio")]
    pub full_queues: super::full_queues::FullQueues,
}

impl Messages {
    pub fn new(handle: Handle) -> Self {
        Self {
            handle,
            #[cfg(feature = "tokio")]
            full_queues: Default::default(),
        }
    }

    /// Queues a message, and returns what `then` makes of the endpoint straight afterwards.
    #[inline(always)]
    fn queue<T>(
        &self,
        wait: &WaitMode<'_>,
        (to, channel): (&Addr, Channel),
        message: &Message<'_>,
        mode: Option<SendMode>,
        then: impl Fn(&MessageEndpoint) -> T,
    ) -> io::Result<T> {
        let mut call = self.handle.call_to_send(wait)?;
        if mode.is_none() && call.protocol().messages_mut().append_corked(to, channel, message) {
            call.withdraw_notice(|| Interest::WritableTo(*to, channel));
            return Ok(then(call.protocol().messages()));
        }
        self.check_and_queue(&mut call, wait, (to, channel), message, mode, then)
    }

    #[inline(never)]
    fn check_and_queue<T>(
        &self,
        call: &mut Call<'_>,
        wait: &WaitMode<'_>,
        (&to, channel): (&Addr, Channel),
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

    #[inline(always)]
    pub fn send_slice(&self, wait: &WaitMode<'_>, to: Addr, message: &[u8]) -> io::Result<usize> {
        self.queue(wait, (&to, Channel::DEFAULT), &message.into(), None, |_| message.len())
    }

    pub fn send(
        &self,
        wait: &WaitMode<'_>,
        (to, channel): (Addr, Channel),
        message: &Message<'_>,
        mode: Option<SendMode>,
    ) -> io::Result<Ticket> {
        let ticket =
            self.queue(wait, (&to, channel), message, mode, |it| it.ticket(to, channel))?;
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

    pub fn connect(&self, peer: Addr) -> io::Result<()> {
        let mut call = self.handle.call()?;
        let connected = call.protocol().messages_mut().connect(peer);
        call.transmit();
        connected.map_err(|error| self.handle.binding.refusal(&mut call, error, 0))
    }

    pub fn peer(&self) -> io::Result<Addr> {
        Ok(self.handle.call()?.protocol().messages().peer().ok_or(Error::NotConnected)?)
    }

    pub fn disconnect(&self, peer: Addr) -> io::Result<()> {
        let mut call = self.handle.call()?;
        call.protocol().messages_mut().disconnect(peer);
        call.transmit();
        Ok(())
    }

    pub fn peek(&self, wait: &WaitMode<'_>, buffer: &mut [u8]) -> io::Result<(usize, RcpAddr)> {
        self.handle.call()?.receive_when(wait, &Self::interest(buffer.len()), |call| {
            let len = self.next_len(call, wait, buffer.len())?.min(buffer.len());
            let (message, from) = call.protocol().messages().peek().expect("it has a length");
            buffer[..len].copy_from_slice(&message[..len]);
            Ok((len, self.handle.binding.settings().show(from)))
        })
    }

    pub fn watch_peers(&self) -> io::Result<Call<'_>> {
        let mut call = self.handle.call()?;
        if call.protocol().messages_mut().watch_peers() != Work::None {
            call.transmit();
        }
        Ok(call)
    }

    pub fn next_event(&self, wait: &WaitMode<'_>) -> io::Result<PeerEvent> {
        self.watch_peers()?.receive_when(wait, &Interest::PeerEvent, |call| self.pop_event(call))
    }

    pub fn take_message_or_event(&self, wait: &WaitMode<'_>) -> io::Result<Received> {
        self.watch_peers()?.receive_when(wait, &Interest::MessageOrEvent, |call| {
            if call.protocol().messages().is_event_next() {
                return self.pop_event(call).map(Received::Event);
            }
            let mut taken = None;
            self.take_next(call, wait, usize::MAX, |body, (from, channel)| {
                taken = Some(Received::Message(body.into(), from, channel));
            })?;
            Ok(taken.expect("the message has just been measured"))
        })
    }

    fn pop_event(&self, call: &mut Call<'_>) -> io::Result<PeerEvent> {
        let (peer, change) = call.protocol().messages_mut().poll_event().ok_or(Error::Closed)?;
        Ok(PeerEvent::new(self.handle.binding.settings().show(peer), change))
    }

    /// All that had come must follow messages that are set aside, or the socket is closed.
    #[cold]
    fn wait_again(&self, call: &mut Call<'_>, wait: &WaitMode<'_>, room: usize) -> io::Result<()> {
        if call.protocol().messages().is_closed() {
            return Err(Error::Closed.into());
        }
        Ok(call.wait(wait, &Self::interest(room))?)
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

    #[inline(always)]
    fn interest(room: usize) -> Interest {
        Interest::Receivable(room)
    }

    #[inline(always)]
    fn next_len(&self, call: &mut Call<'_>, wait: &WaitMode<'_>, room: usize) -> io::Result<usize> {
        loop {
            match call.protocol().messages_mut().select(room) {
                Ok(Some(len)) => return Ok(len),
                Ok(None) => self.wait_again(call, wait, room)?,
                Err(failure) => return Err(self.handle.binding.report(call, failure)),
            }
        }
    }

    #[cold]
    fn on_too_long(&self, call: &mut Call<'_>, room: usize) {
        call.protocol().messages_mut().set_aside(room);
        call.transmit();
    }

    #[inline(always)]
    fn pop(&self, call: &mut Call<'_>, take: impl FnOnce(Body<'_>, Self::Envelope)) -> Work {
        let (endpoint, settings) = (call.protocol().messages_mut(), self.handle.binding.settings());
        let received = endpoint.receive(
            #[inline(always)]
            |body, from, channel| take(body, (settings.show(from), channel)),
        );
        received.map_or(Work::None, |((), work)| work)
    }
}

impl Drop for Messages {
    fn drop(&mut self) {
        self.close_and_log();
    }
}
