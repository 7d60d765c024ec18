//! The protocol of one endpoint. No call here waits.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use rcp_sys::{Cause, Outcome, PeerEvent, RcpAddr, RcpSocket, Ticket};
use tracing::debug;

use super::matcher::{Body, Matcher, Posted, Unexpected};
use super::one_sided::{Responder, reply};
use super::operations::{Operation, Operations};
use super::peers::{Bulk, Departure, Peers};
use super::regions::Regions;
use super::types::{
    Completion, EndpointId, Envelope, Label, Location, Name, Notice, Pattern, PeerId, Until,
};
use super::wire::{self, BULK, Header, MAX_INLINE_BYTES, OpId, Purpose, Put};
use crate::memory::{Source, Target};
use crate::{AtomicOp, Datatype, Error, Refusal, Result};

/// A poll returns after so many messages.
const MESSAGES_PER_POLL: usize = 64;
/// Looking for lost peers costs as much as a poll.
const POLLS_PER_CHECK: u64 = 128;
/// Beyond this, one-sided operations are refused as [`Error::Busy`].
const MAX_PENDING: usize = 1 << 20;

/// An atomic operation on a peer's memory.
#[derive(Debug)]
pub struct Atomic<'a> {
    /// What it does.
    pub op: AtomicOp,
    /// The type of the elements.
    pub datatype: Datatype,
    /// Their length in bytes, up to [`MAX_ATOMIC_BYTES`](super::MAX_ATOMIC_BYTES).
    pub len: usize,
    /// That many bytes for each operand, back to back.
    pub operands: &'a [u8],
    /// Where the old values go, if they are wanted.
    pub fetched: Option<Target>,
}

/// The operations of an [`Endpoint`](super::Endpoint). Each that starts has one completion, with
/// its context. One with no context has none.
pub struct Engine<C> {
    socket: Arc<RcpSocket>,
    peers: Peers,
    matcher: Matcher<C>,
    operations: Operations<C>,
    responder: Responder,
    /// The errors of the peers that have died, in order.
    deaths: Vec<Error>,
    /// The socket's failure, after which nothing works.
    broken: Option<Error>,
    polls: u64,
}

impl<C> Engine<C> {
    pub(super) fn new(socket: Arc<RcpSocket>, regions: Arc<Regions>, own: EndpointId) -> Self {
        Self {
            peers: Peers::new(Arc::clone(&socket), Arc::clone(&regions), own),
            socket,
            matcher: Matcher::new(),
            operations: Operations::new(),
            responder: Responder::new(regions),
            deaths: Vec::new(),
            broken: None,
            polls: 0,
        }
    }

    /// Learns of a peer, which may be this endpoint itself. Nothing is sent yet.
    pub fn insert(&mut self, name: &Name) -> Result<PeerId> {
        self.peers.insert(name)
    }

    /// Fails if the peer has gone. From now on its death will be noticed.
    #[inline]
    pub fn watch(&mut self, peer: PeerId) -> Result<()> {
        self.check(peer).map(|()| self.peers.watch(peer))
    }

    /// An [`Error::Lost`] for each peer that is known to have died.
    pub fn deaths(&self) -> &[Error] {
        &self.deaths
    }

    /// Starts to send a message. Those to one peer are matched in the order of their starts.
    #[inline]
    pub fn send(
        &mut self,
        to: PeerId,
        label: Label,
        source: Source,
        until: Until,
        context: C,
    ) -> Result<()> {
        self.check(to)?;
        if until == Until::Matched || !self.may_send_eagerly(to, source.bytes()) {
            let (payload, loan) = source.lend();
            let send = Operation { loan: Some(loan), ..Operation::new(to, Some(context)) };
            self.request_to_send(label, payload, send);
        } else if until == Until::Arrived {
            let op = Some(self.operations.start(Operation::new(to, Some(context))));
            self.peers.send(to, &Header::Eager { label, op }, source.bytes());
        } else {
            self.peers.send(to, &Header::Eager { label, op: None }, source.bytes());
            self.operations.complete(context, Ok(()));
        }
        Ok(())
    }

    /// Sends a copy of a message, with no completion. It is [`Error::Busy`] for a moment if the peer
    /// has fallen behind.
    #[inline]
    pub fn inject(&mut self, to: PeerId, label: Label, payload: &[u8]) -> Result<()> {
        self.check(to)?;
        if self.may_send_eagerly(to, payload) {
            self.peers.send(to, &Header::Eager { label, op: None }, payload);
        } else if self.peers.credit(to).allows_copy() {
            self.request_to_send(label, Bytes::copy_from_slice(payload), Operation::new(to, None));
        } else {
            self.poll(&Arc::clone(&self.socket));
            return Err(Error::Busy);
        }
        Ok(())
    }

    /// Starts to receive the oldest message that matches. It fails if its sender goes, and one for
    /// any sender fails if any peer dies while it waits.
    #[inline]
    pub fn receive(&mut self, pattern: Pattern, target: Target, context: C) {
        if let Some(message) = self.matcher.take_message(&pattern) {
            return self.receive_claimed(message, target, context);
        }
        let watched = match pattern.from {
            Some(peer) => self.watch(peer),
            None => self.broken.clone().map_or(Ok(()), Err),
        };
        match watched {
            Ok(()) => self.matcher.post(Posted { pattern, target, context }),
            Err(error) => self.operations.complete(context, Err(error)),
        }
    }

    /// The oldest message that has come and matches.
    pub fn probe(&self, pattern: &Pattern) -> Option<Envelope> {
        self.matcher.peek(pattern)
    }

    /// Takes that message out of the matching, for [`receive_claimed`](Self::receive_claimed).
    pub fn claim(&mut self, pattern: &Pattern) -> Option<Unexpected> {
        self.matcher.take_message(pattern)
    }

    /// Starts to receive a message that has been claimed.
    pub fn receive_claimed(&mut self, message: Unexpected, target: Target, context: C) {
        let body = match &message.body {
            Body::Eager(payload) => Body::Eager(&**payload),
            Body::Rendezvous(send) => Body::Rendezvous(*send),
        };
        self.deliver(message.envelope, body, target, context);
    }

    /// Ends with [`Error::Cancelled`] the receives that have matched nothing, and the sends that no
    /// receive has asked for, if their context `is_meant`. Returns whether there was any.
    pub fn cancel(&mut self, mut is_meant: impl FnMut(&C) -> bool) -> bool {
        let has_receives = self.fail_receives(|it| is_meant(&it.context), &Error::Cancelled);
        let is_offered = |it: &Operation<C>| {
            it.offered.is_some() && it.context.as_ref().is_some_and(&mut is_meant)
        };
        self.operations.fail(is_offered, &Error::Cancelled) || has_receives
    }

    /// Starts to write into a peer's memory, and completes when the data is there. With a `notice`
    /// the peer gets a [`Notice`]. Up to [`MAX_INLINE_BYTES`] are copied at once, and take effect in
    /// order with the other operations of that size.
    pub fn put(
        &mut self,
        to: PeerId,
        at: Location,
        source: Source,
        notice: Option<u64>,
        context: C,
    ) -> Result<()> {
        self.check_room(to)?;
        let put = Operation::new(to, Some(context));
        if source.bytes().len() <= MAX_INLINE_BYTES {
            let op = self.operations.start(put);
            self.peers.send(to, &Header::Put(Put { at, notice, op }), source.bytes());
        } else {
            let (payload, loan) = source.lend();
            let op = self.operations.start(Operation { loan: Some(loan), ..put });
            self.peers.send_bulk(to, Purpose::Put(Put { at, notice, op }), Bulk::Bytes(payload));
        }
        Ok(())
    }

    /// Starts to fill `target` from a peer's memory.
    pub fn get(&mut self, from: PeerId, at: Location, target: Target, context: C) -> Result<()> {
        self.check_room(from)?;
        let len = target.len();
        let op = self.operations.start(Operation { target, ..Operation::new(from, Some(context)) });
        self.peers.send(from, &Header::Get { at, len, op }, &[]);
        Ok(())
    }

    /// Starts an atomic operation, and completes when it has been done.
    pub fn atomic(&mut self, on: PeerId, at: Location, atomic: Atomic, context: C) -> Result<()> {
        self.check_room(on)?;
        let Atomic { op: atomic, datatype, len, operands, fetched } = atomic;
        if len > super::MAX_ATOMIC_BYTES {
            let limit = super::MAX_ATOMIC_BYTES;
            return Err(Error::Invalid(format!(
                "an atomic operation takes at most {limit} bytes; split it"
            )));
        }
        let (fetches, target) = (fetched.is_some(), fetched.unwrap_or_else(Target::none));
        let op = self.operations.start(Operation { target, ..Operation::new(on, Some(context)) });
        self.peers.send(on, &Header::Atomic { at, len, datatype, atomic, fetches, op }, operands);
        Ok(())
    }

    /// The oldest completion that has not been taken.
    #[inline]
    pub fn next_completion(&mut self) -> Option<Completion<C>> {
        self.operations.next_completion()
    }

    /// The same for notices.
    pub fn next_notice(&mut self) -> Option<Notice> {
        self.responder.next_notice()
    }

    /// Takes what has come. Returns whether anything had.
    #[inline]
    pub(super) fn poll(&mut self, socket: &RcpSocket) -> bool {
        self.polls += 1;
        let (before, mut taken) = (self.operations.completed(), 0);
        while taken < MESSAGES_PER_POLL && self.take_message(socket) {
            taken += 1;
            // A further look would only delay the answer to the one message that was awaited.
            if self.operations.completed() > before && !self.matcher.has_receives() {
                break;
            }
        }
        if self.peers.has_backlog() {
            self.peers.flush();
        }
        self.operations.settle();
        while let Some((peer, error)) = self.peers.next_failure() {
            self.drain();
            self.on_failure(peer, &error);
        }
        if self.polls.is_multiple_of(POLLS_PER_CHECK) {
            self.look_for_losses();
        }
        taken > 0
    }

    pub(super) fn look_for_losses(&mut self) {
        while let Some(event) = self.socket.next_event() {
            let what = match event {
                PeerEvent::Closed(_) => "has ended without closing its endpoint",
                PeerEvent::Restarted(_) => "has been replaced by another process",
                PeerEvent::Died(_) => "has died, or has stopped answering",
                _ => continue,
            };
            // Its last messages count, and one of them may be a goodbye.
            let peer = self.peers.at(event.peer());
            self.drain();
            self.responder.forget(event.peer());
            peer.inspect(|&peer| self.remove(peer, Departure::Died, what));
        }
        while let Ok(Some(error)) = self.socket.take_error() {
            if let Some(rcp_sys::Error::Peer { addr, .. }) = rcp_sys::Error::of(&error)
                && let Some(peer) = self.peers.at(*addr)
            {
                self.drain();
                self.on_failure(peer, &error);
            }
        }
    }

    /// Whether it has work for which no message need come.
    pub(super) fn is_waiting_for_room(&self) -> bool {
        self.peers.has_backlog() || self.operations.is_settling()
    }

    pub(super) fn is_broken(&self) -> bool {
        self.broken.is_some()
    }

    /// Goes on saying goodbye. Returns whether every peer has heard it, or has gone.
    pub(super) fn leave(&mut self, told: &mut HashMap<PeerId, Option<Ticket>>) -> bool {
        self.peers.say_goodbye(told);
        let has_heard = |ticket: &Ticket| self.socket.outcome(ticket) != Outcome::Pending;
        told.iter().all(|(peer, ticket)| {
            self.check(*peer).is_err() || ticket.as_ref().is_some_and(has_heard)
        })
    }

    #[inline]
    fn check(&self, peer: PeerId) -> Result<()> {
        self.broken.clone().map_or_else(|| self.peers.check(peer), Err)
    }

    /// A target answers without its application, so waiting for room cannot deadlock.
    fn check_room(&mut self, peer: PeerId) -> Result<()> {
        self.check(peer)?;
        if self.peers.is_congested(peer) || self.operations.pending() >= MAX_PENDING {
            self.poll(&Arc::clone(&self.socket));
            return Err(Error::Busy);
        }
        Ok(())
    }

    #[inline]
    fn may_send_eagerly(&mut self, to: PeerId, payload: &[u8]) -> bool {
        payload.len() <= MAX_INLINE_BYTES && self.peers.credit(to).spend(payload.len())
    }

    fn request_to_send(&mut self, label: Label, payload: Bytes, send: Operation<C>) {
        let (to, len) = (send.peer, payload.len());
        let op = self.operations.start(Operation { offered: Some(payload), ..send });
        self.peers.send(to, &Header::RequestToSend { label, len, op }, &[]);
    }

    fn drain(&mut self) {
        let socket = Arc::clone(&self.socket);
        while self.take_message(&socket) {}
    }

    #[inline]
    fn take_message(&mut self, socket: &RcpSocket) -> bool {
        let taken = socket.try_recv_with(|message, from, channel| {
            let parts = (&mut self.peers, &mut self.operations);
            if channel == BULK && self.responder.continue_bulk(parts, from, message) {
                return;
            }
            match wire::decode(message) {
                Some(((id, header), payload)) => {
                    let peer = self.peers.identify(id, from);
                    self.on_message((peer, from), header, payload);
                }
                None => debug!("{from} has sent something that no endpoint would"),
            }
        });
        match taken {
            Err(error) if error.kind() != ErrorKind::WouldBlock => self.on_broken(error),
            taken => return taken.is_ok(),
        }
        false
    }

    #[inline]
    fn on_message(&mut self, (peer, from): (PeerId, RcpAddr), header: Header, payload: &[u8]) {
        let Self { peers, operations, responder, .. } = self;
        match header {
            Header::Eager { label, op } => {
                op.inspect(|&op| reply(peers, peer, op, Ok(&[])));
                self.on_arrival(
                    Envelope { from: peer, label, len: payload.len() },
                    Body::Eager(payload),
                );
            }
            Header::RequestToSend { label, len, op } => {
                self.on_arrival(Envelope { from: peer, label, len }, Body::Rendezvous(op));
            }
            Header::ClearToSend { send, receive, len } => {
                self.on_clear_to_send(peer, send, receive, len)
            }
            Header::Credit(bytes) => peers.credit(peer).on_granted(bytes),
            Header::Put(put) => responder.put(peers, peer, put, payload),
            Header::Get { at, len, op } => responder.get(peers, peer, (at, len), op),
            Header::Atomic { at, len, datatype, atomic, fetches, op } => {
                let old = responder.atomic((at, len), (datatype, atomic), fetches, payload);
                reply(peers, peer, op, old.as_deref().map_err(|refusal| *refusal));
            }
            Header::Reply { op, result } => {
                operations.get(op, peer).into_iter().for_each(|it| it.target.write(0, payload));
                operations.finish(op, peer, result.map_err(Into::into));
            }
            Header::Bulk { len, purpose } => {
                responder.begin_bulk((peers, operations), (peer, from), len, purpose)
            }
            Header::Hello => {}
            Header::Goodbye => self.remove(peer, Departure::Closed, "has closed its endpoint"),
            Header::Died(id) => {
                let what = "has died, as another peer reports";
                peers.find(id).inspect(|&dead| self.remove(dead, Departure::Died, what));
            }
        }
    }

    #[inline]
    fn on_arrival(&mut self, envelope: Envelope, body: Body<&[u8]>) {
        if let Some(Posted { target, context, .. }) = self.matcher.take_receive(&envelope) {
            return self.deliver(envelope, body, target, context);
        }
        let body = match body {
            Body::Eager(payload) => Body::Eager(payload.into()),
            Body::Rendezvous(send) => Body::Rendezvous(send),
        };
        self.matcher.keep(Unexpected { envelope, body });
    }

    #[inline]
    fn deliver(&mut self, envelope: Envelope, body: Body<&[u8]>, target: Target, context: C) {
        let (from, len) = (envelope.from, envelope.len.min(target.len()));
        let mut receive =
            Operation { target, envelope: Some(envelope), ..Operation::new(from, Some(context)) };
        match body {
            Body::Eager(payload) => {
                receive.target.write(0, payload);
                self.operations.end(receive, Ok(()));
                if let Some(bytes) = self.peers.credit(from).on_taken(payload.len()) {
                    self.peers.send(from, &Header::Credit(bytes), &[]);
                }
            }
            Body::Rendezvous(send) => match self.check(from) {
                Ok(()) => {
                    let receive = self.operations.start(receive);
                    self.peers.send(from, &Header::ClearToSend { send, receive, len }, &[]);
                }
                lost => self.operations.end(receive, lost),
            },
        }
    }

    fn on_clear_to_send(&mut self, peer: PeerId, send: OpId, receive: OpId, len: usize) {
        match self.operations.get(send, peer).and_then(|it| it.offered.take()) {
            Some(mut payload) => {
                payload.truncate(len);
                let purpose = Purpose::Answer { op: receive, send: Some(send) };
                self.peers.send_bulk(peer, purpose, Bulk::Bytes(payload));
            }
            None => reply(&mut self.peers, peer, receive, Err(Refusal::Withdrawn)),
        }
    }

    #[cold]
    fn on_failure(&mut self, peer: PeerId, error: &io::Error) {
        let what = match rcp_sys::Error::of(error) {
            Some(rcp_sys::Error::Peer { cause: Cause::Silent, .. }) => {
                "has died, or has stopped answering".into()
            }
            _ => format!("cannot be reached: {error}"),
        };
        self.remove(peer, Departure::Died, &what);
    }

    #[cold]
    fn remove(&mut self, peer: PeerId, how: Departure, what: &str) {
        if self.peers.remove(peer, how, what)
            && let Err(error) = self.peers.check(peer)
        {
            let has_died = how == Departure::Died;
            self.fail_receives(|it| it.pattern.from.map_or(has_died, |from| from == peer), &error);
            self.operations.fail(|it| it.peer == peer, &error);
            self.deaths.extend(has_died.then_some(error));
        }
    }

    #[cold]
    fn on_broken(&mut self, error: io::Error) {
        let error = self.broken.get_or_insert(error.into()).clone();
        self.fail_receives(|_| true, &error);
        self.operations.fail(|_| true, &error);
    }

    fn fail_receives(&mut self, is_meant: impl FnMut(&Posted<C>) -> bool, error: &Error) -> bool {
        let failed = self.matcher.withdraw(is_meant);
        let has_any = !failed.is_empty();
        failed.into_iter().for_each(|it| self.operations.complete(it.context, Err(error.clone())));
        has_any
    }
}
