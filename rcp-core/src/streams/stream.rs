//! One stream, and its life cycle.

use std::mem;

use super::channels::{Channels, Priority};
use super::connection::Connection;
use super::id::StreamId;
use super::incoming::Incoming;
use super::outgoing::Outgoing;
use super::segment::{Header, Rejection};
use crate::{Addr, Cause, Failure, Outcome, Port, SendError, SendMode, Time};

/// ```text
/// Opening ──> Open ──> Closing
///    └─────────┴──────────┴──> Ended
/// ```
///
/// A stream that the peer has opened starts at `Open`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// It has waited for the listener's answer since then.
    Opening(Time),
    Open,
    /// Its close is on its way.
    Closing,
    Ended(Cause),
}

/// How far this direction is from its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Finish {
    Writing,
    /// It follows what is queued.
    Wanted,
    Sent,
    /// The peer has it, and all before it.
    Acked,
}

#[derive(Debug)]
pub(super) struct Stream {
    id: StreamId,
    /// The place of its connection, until it has ended.
    connection: usize,
    peer: Addr,
    local_port: Port,
    state: State,
    finish: Finish,
    /// The listener is known to take it, so the application need not wait for the answer.
    is_expected: bool,
    /// Nothing more is written or read, and it closes once all has been delivered.
    is_draining: bool,
    /// The application has its id, or can still accept it.
    is_held: bool,
    is_scheduled: bool,
    /// How many acknowledgements it waits for.
    awaited: u8,
    loss: Option<Failure>,
    pub outgoing: Outgoing,
    pub incoming: Incoming,
}

impl Stream {
    /// `opened_at` is set if this end has opened it.
    pub fn new(
        (id, number, connection): (StreamId, u32, usize),
        (local_port, peer): (Port, Addr),
        opened_at: Option<Time>,
    ) -> Self {
        Self {
            id,
            connection,
            peer,
            local_port,
            state: opened_at.map_or(State::Open, State::Opening),
            finish: Finish::Writing,
            is_expected: false,
            is_draining: false,
            is_held: true,
            is_scheduled: false,
            awaited: 0,
            loss: None,
            outgoing: Outgoing::new(number),
            incoming: Incoming::default(),
        }
    }

    #[inline]
    pub fn id(&self) -> StreamId {
        self.id
    }

    /// The place of its connection, unless it has ended.
    #[inline]
    pub fn connection(&self) -> Option<usize> {
        self.ending().is_none().then_some(self.connection)
    }

    pub fn peer(&self) -> Addr {
        self.peer
    }

    pub fn local_port(&self) -> Port {
        self.local_port
    }

    #[inline]
    pub fn ending(&self) -> Option<Cause> {
        if let State::Ended(cause) = self.state { Some(cause) } else { None }
    }

    pub fn is_open(&self) -> Result<bool, Cause> {
        self.ending().map_or(Ok(self.is_expected || !self.is_opening()), Err)
    }

    pub fn breakage(&self) -> Option<Cause> {
        let is_orderly =
            |cause| self.is_draining || (cause == Cause::Closed && self.incoming.is_whole());
        self.ending().filter(|cause| !is_orderly(*cause))
    }

    pub fn loss(&self) -> Option<Failure> {
        self.loss
    }

    #[inline]
    pub fn is_held(&self) -> bool {
        self.is_held
    }

    pub fn has_finished(&self) -> bool {
        self.finish != Finish::Writing
    }

    /// Whether its finish has arrived, or never will.
    pub fn is_settled(&self) -> bool {
        self.finish == Finish::Acked || self.ending().is_some()
    }

    #[inline]
    pub fn check_write(&self) -> Result<(), SendError> {
        match (self.loss, self.ending()) {
            (Some(failure), _) => Err(SendError::Failed(failure)),
            _ if self.is_draining || self.has_finished() => Err(SendError::Closed),
            (None, Some(cause)) => Err(SendError::Failed(self.failure(cause, false))),
            (None, None) => Ok(()),
        }
    }

    /// The next bytes: `None` if they have yet to come, and empty at the finish.
    #[inline]
    pub fn peek(&self) -> Result<Option<&[u8]>, Cause> {
        match (self.incoming.peek(), self.ending()) {
            _ if self.is_draining => Err(self.loss.map_or(Cause::Abandoned, |loss| loss.cause)),
            (None, Some(cause)) => Err(cause),
            (bytes, _) => Ok(bytes),
        }
    }

    pub fn expect(&mut self) {
        self.is_expected = true;
    }

    /// The listener has answered. Returns when it was asked.
    pub fn on_accepted(&mut self, port: Port) -> Option<Time> {
        let State::Opening(since) = self.state else { return None };
        (self.state, self.local_port) = (State::Open, port);
        Some(since)
    }

    pub fn finish(&mut self) {
        if self.check_write().is_ok() {
            self.finish = Finish::Wanted;
        } else if !self.has_finished() {
            self.finish = Finish::Acked;
        }
        self.outgoing.uncork();
    }

    pub fn drain(&mut self) {
        self.is_draining = true;
        self.outgoing.uncork();
    }

    pub fn release(&mut self) {
        self.is_held = false;
    }

    /// Gives the session a segment, and returns its length, unless that must wait for credit.
    pub fn take_turn(&mut self, channels: &mut Channels<'_>) -> Option<usize> {
        self.is_scheduled = false;
        // Data must not overtake the stream's opening.
        let priority = if self.is_opening() { Priority::Express } else { Priority::Bulk };
        self.outgoing.send_segment(priority, channels)
    }

    pub fn on_acked(&mut self) {
        self.awaited -= 1;
    }

    /// Queues for a turn, or takes the next steps towards its finish and its close.
    /// Returns whether it has closed.
    pub fn advance(&mut self, connection: &mut Connection, channels: &mut Channels<'_>) -> bool {
        if self.outgoing.queued_bytes() > 0 {
            if self.outgoing.has_segment() && !mem::replace(&mut self.is_scheduled, true) {
                connection.push_sendable(self.id);
            }
            return false;
        }
        if self.finish == Finish::Wanted {
            self.finish = Finish::Sent;
            self.signal_and_await(Header::Finish(self.outgoing.offset()), connection, channels);
        }
        let is_ending = self.is_draining || self.finish == Finish::Sent;
        if is_ending && self.outgoing.has_bulk_in_flight(channels) {
            if self.awaited == 0 {
                self.awaited = 1;
                connection.await_ack(Priority::Bulk, self.id, channels);
            }
            return false;
        }
        if self.is_draining && self.state != State::Closing {
            self.signal_and_await(self.farewell(), connection, channels);
            self.state = State::Closing;
        }
        if self.awaited == 0 && self.finish == Finish::Sent {
            self.finish = Finish::Acked;
        }
        self.awaited == 0 && self.state == State::Closing
    }

    /// Tells the peer that it ends now, and returns whether written bytes may be lost.
    pub fn reset(&mut self, channels: &mut Channels<'_>) -> bool {
        if self.state != State::Closing {
            channels.signal(self.outgoing.number(), self.farewell(), SendMode::AckNow);
        }
        self.outgoing.last_chunks().any(|(priority, serial)| !channels.is_acked(priority, serial))
    }

    /// Its session has ended. Returns the worst that has become of the bytes which that was given.
    pub fn fate(&self, cause: Cause, connection: &Connection) -> Outcome {
        let outcomes =
            self.outgoing.last_chunks().map(|(it, serial)| connection.outcome(it, serial));
        // A peer that has closed has no use for a finish.
        let lacks_finish = self.finish == Finish::Sent && cause != Cause::Closed;
        match { outcomes }.all(|outcome| outcome == Outcome::Acknowledged) {
            true if lacks_finish => Outcome::NotDelivered,
            true => Outcome::Acknowledged,
            false => Outcome::InDoubt,
        }
    }

    /// Ends it. `fate` is that of the bytes which its session was given.
    pub fn end(&mut self, cause: Cause, fate: Outcome) {
        let cause = match cause {
            Cause::Silent if self.is_open() == Ok(false) => Cause::Unreachable(None),
            cause => cause,
        };
        if fate != Outcome::Acknowledged || self.outgoing.queued_bytes() > 0 {
            self.loss = Some(self.failure(cause, fate == Outcome::InDoubt));
        }
        self.state = State::Ended(cause);
    }

    fn is_opening(&self) -> bool {
        matches!(self.state, State::Opening(_))
    }

    /// A stream that the application has never had must not be accepted.
    fn farewell(&self) -> Header {
        match self.is_open() {
            Ok(false) if self.outgoing.offset() == 0 && !self.has_finished() => {
                Header::Reject(Rejection::Cancelled)
            }
            _ => Header::Close(self.incoming.offset()),
        }
    }

    fn failure(&self, cause: Cause, in_doubt: bool) -> Failure {
        Failure { peer: self.peer, cause, in_doubt }
    }

    fn signal_and_await(
        &mut self,
        header: Header,
        connection: &mut Connection,
        channels: &mut Channels<'_>,
    ) {
        channels.signal(self.outgoing.number(), header, SendMode::AckNow);
        connection.await_ack(Priority::Express, self.id, channels);
        self.awaited += 1;
    }
}
