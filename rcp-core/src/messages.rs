//! Messages to and from any address. The sessions under them are invisible.

use foldhash::HashMap;

use crate::endpoint::Endpoint;
use crate::machine::delegate_machine;
use crate::receive::Inbox;
use crate::send::{Completion, Framing};
use crate::table::{Client, Entry, Lifetime, SessionTable};
use crate::wire::Service;
use crate::{Addr, Body, Cause, Channel, Counters, Failure, FlowStats, MachineConfig, Message};
use crate::{Outcome, PeerId, Pool, Role, SendError, SendMode, Ticket, Work};

/// Past this many unseen failures, any send reports one.
const MAX_UNSEEN_FAILURES: usize = 1 << 16;

/// What waits for the application.
#[derive(Debug, Default)]
struct Mailbox {
    /// From all peers, in the order of arrival.
    inbox: Inbox<(PeerId, Addr)>,
    failures: HashMap<Addr, Completion>,
    is_closed: bool,
}

impl Client for Mailbox {
    type Data = ();
    type Source = (PeerId, Addr);

    const SERVICE: Service = Service::Messages;
    const LIFETIME: Lifetime = Lifetime::Implicit;
    const ALLOWS_RENDEZVOUS: bool = true;

    #[inline]
    fn inbox<'a>(&'a mut self, _: &'a mut ()) -> &'a mut Inbox<(PeerId, Addr)> {
        &mut self.inbox
    }

    #[inline]
    fn source(id: PeerId, addr: Addr) -> (PeerId, Addr) {
        (id, addr)
    }

    fn sender((from, _): (PeerId, Addr), _: PeerId) -> PeerId {
        from
    }

    fn shrink(&mut self) {
        self.inbox.shrink();
    }

    #[inline]
    fn is_reading(&self, _: &Entry<()>) -> bool {
        !self.is_closed
    }

    fn on_failure(&mut self, peer: Addr, completion: Completion) {
        self.failures.entry(peer).or_insert(completion);
    }
}

/// The result of checking one message, good until the endpoint is next used.
#[derive(Debug)]
pub struct SendPermit {
    to: Addr,
    channel: Channel,
    peer: Option<PeerId>,
}

/// The protocol behind a message socket.
#[derive(Debug)]
pub struct MessageEndpoint {
    endpoint: Endpoint<Mailbox>,
}

delegate_machine!(MessageEndpoint);

impl MessageEndpoint {
    /// An endpoint with no peers yet.
    pub fn new(config: MachineConfig<'_>) -> Self {
        Self { endpoint: Endpoint::new(Mailbox::default(), Role::Listener, config) }
    }

    /// Whether [`Self::send`] would do something other than fail with [`SendError::Full`].
    pub fn has_room(&self, to: Addr, channel: Channel) -> bool {
        let table = self.endpoint.table();
        self.is_closed()
            || table.entries().find(&to).is_none_or(|peer| table.has_room(peer, channel))
    }

    /// Checks a message of `len` bytes as [`Self::send`] would.
    #[inline(always)]
    pub fn check_send(
        &mut self,
        to: Addr,
        channel: Channel,
        len: usize,
    ) -> Result<SendPermit, SendError> {
        if self.is_closed() {
            return Err(SendError::Closed);
        }
        let table = self.endpoint.table();
        let entry = table.entries().find(&to);
        let peer_limit =
            entry.and_then(Entry::session).map_or(usize::MAX, |it| it.peer_max_message());
        let limit = peer_limit.min(self.endpoint.settings().max_message);
        if len > limit {
            return Err(SendError::TooLong { limit });
        }
        if !table.client().failures.is_empty()
            && let Some(peer) = self.failed_peer_to_report(to)
        {
            return Err(SendError::Failed(self.take_failure_to(peer)));
        }
        match entry {
            // It has broken the protocol, and is being told that the session is closed.
            Some(entry) if entry.is_draining() => {
                let id = entry.id();
                self.endpoint.table_mut().end(id, Cause::Violation);
                Ok(SendPermit { to, channel, peer: None })
            }
            Some(entry) if !table.has_room(entry, channel) => Err(SendError::Full),
            entry => Ok(SendPermit { to, channel, peer: entry.map(Entry::id) }),
        }
    }

    /// Adds a short message to a corked bundle, if it fits one. It then needs no checks and no
    /// transmission: a failure or a close would have uncorked the bundle, and a full queue is
    /// overfilled by one bundle at most.
    #[inline(always)]
    pub fn append_corked(&mut self, to: Addr, channel: Channel, message: &Message<'_>) -> bool {
        message.is_bundled() && self.endpoint.table_mut().append_corked(&to, channel, message)
    }

    /// Queues a message, opening a session if there is none.
    #[inline]
    pub fn send(
        &mut self,
        to: Addr,
        channel: Channel,
        message: &Message<'_>,
        mode: SendMode,
    ) -> Result<Work, SendError> {
        if mode == SendMode::Cork && self.append_corked(to, channel, message) {
            return Ok(Work::None);
        }
        let permit = self.check_send(to, channel, message.len())?;
        self.send_checked(permit, message, mode)
    }

    /// Queues the message that [`Self::check_send`] has just permitted.
    #[inline(always)]
    fn send_checked(
        &mut self,
        SendPermit { to, channel, peer }: SendPermit,
        message: &Message<'_>,
        mode: SendMode,
    ) -> Result<Work, SendError> {
        let id = match peer {
            Some(id) => id,
            None => self.endpoint.connect(to)?,
        };
        Ok(self.endpoint.table_mut().queue(id, channel, message, Framing::of(message), mode))
    }

    /// A ticket for the newest message to this peer and channel, unless that is settled already.
    pub fn ticket(&self, to: Addr, channel: Channel) -> Option<Ticket> {
        self.endpoint.table().entries().find(&to)?.outbox()?.ticket(to, channel)
    }

    /// What has become of a message that this endpoint accepted.
    pub fn outcome(&self, ticket: &Ticket) -> Outcome {
        ticket.final_outcome().unwrap_or_else(|| {
            let outbox =
                self.endpoint.table().entries().find(&ticket.peer()).and_then(Entry::outbox);
            let is_acked = outbox.is_some_and(|outbox| outbox.has_delivered(ticket));
            if is_acked { Outcome::Acknowledged } else { Outcome::Pending }
        })
    }

    /// Why the ticket's message failed, if it did. The application has then seen the failure.
    pub fn take_failure_of(&mut self, ticket: &Ticket) -> Option<Failure> {
        let failure = ticket.failure()?;
        let failures = &mut self.endpoint.table_mut().client_mut().failures;
        if failures.get(&ticket.peer()).is_some_and(|completion| ticket.belongs_to(completion)) {
            failures.remove(&ticket.peer());
        }
        Some(failure)
    }

    /// One of the failures that the application has not seen yet.
    pub fn take_failure(&mut self) -> Option<Failure> {
        let peer = *self.endpoint.table().client().failures.keys().next()?;
        Some(self.take_failure_to(peer))
    }

    /// Uncorks everything queued, and returns tickets that between them stand for all of it.
    pub fn start_flush(&mut self) -> Vec<Ticket> {
        self.endpoint.table_mut().uncork(SendMode::AckNow);
        self.endpoint.table_mut().tickets()
    }

    /// The length of the next message.
    #[inline]
    pub fn next_len(&self) -> Option<usize> {
        self.endpoint.table().client().inbox.next_len()
    }

    /// Hands the next message to `take`. Also returns whether there may now be frames to transmit.
    #[inline(always)]
    pub fn receive<T>(
        &mut self,
        take: impl FnOnce(Body<'_>, Addr, Channel) -> T,
    ) -> Option<(T, Work)> {
        let (table, mut len) = (self.endpoint.table_mut(), 0);
        let (taken, finished) = table.client_mut().inbox.pop(
            #[inline(always)]
            |(_, from), channel, body| {
                len = body.len();
                take(body, *from, channel)
            },
        )?;
        table.counters_mut().count_received(len);
        Some((
            taken,
            finished.map_or(Work::None, |((id, _), charge)| table.on_consumed(id, charge)),
        ))
    }

    /// Accepts no more sessions, and throws away what has not been read. Each session ends once
    /// its messages are acknowledged.
    pub fn close(&mut self) {
        self.endpoint.table_mut().close();
        self.endpoint.table_mut().client_mut().is_closed = true;
        self.endpoint.table_mut().for_each(SessionTable::drain);
    }

    /// Whether [`Self::close`] has been called.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.endpoint.table().is_closed()
    }

    /// Gives up whatever is still unacknowledged, and closes every session now.
    pub fn abandon(&mut self) {
        self.endpoint.table_mut().abandon();
    }

    /// The endpoint's running totals.
    pub fn counters(&self) -> Counters {
        self.endpoint.table().counters()
    }

    /// The pool from which to copy a long message before sending it.
    pub fn pool(&self) -> &Pool {
        self.endpoint.table().pool()
    }

    /// The flow to each peer that has a session.
    pub fn flows(&self) -> impl Iterator<Item = FlowStats> {
        self.endpoint.table().flows()
    }

    /// The peer whose failure the application must see before it sends to `to`, if there is one.
    #[cold]
    fn failed_peer_to_report(&self, to: Addr) -> Option<Addr> {
        let failures = &self.endpoint.table().client().failures;
        if failures.contains_key(&to) {
            return Some(to);
        }
        (failures.len() >= MAX_UNSEEN_FAILURES).then(|| failures.keys().next().copied())?
    }

    fn take_failure_to(&mut self, peer: Addr) -> Failure {
        let completion = self.endpoint.table_mut().client_mut().failures.remove(&peer);
        completion.and_then(|it| it.failure()).expect("the peer has a failure")
    }
}
