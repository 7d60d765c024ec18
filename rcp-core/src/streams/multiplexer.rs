//! The way of a port's streams to and from the sessions that they share.

use std::io::IoSlice;

use bytes::BufMut;
use slab::Slab;

use super::backlog::{Backlog, LEASE};
use super::channels::{Channels, Priority, Table};
use super::connection::Connection;
use super::id::StreamId;
use super::incoming::Memory;
use super::segment::{HEADER_LEN, Header, Rejection};
use super::store::Store;
use super::stream::Stream;
use crate::schedule::{RunQueue, Timers};
use crate::{Addr, Cause, DropReason, Hint, Nanos, Outcome, PeerId, Pool, Port, Role, SendError};
use crate::{SendMode, Time, Work};

/// One read or write stops after about this much, so that frames move while the rest is copied.
pub(super) const MAX_COPY: usize = 256 << 10;
/// A session is given this many chunks of bulk ahead, so that no stream's turn is far off.
const UNSENT_BULK_CHUNKS: usize = 4;
/// Only a peer that asks and asks, and takes no answer, leaves this many chunks unsent.
const MAX_UNSENT_EXPRESS_CHUNKS: usize = 4096;
/// A stream that has sent nothing for this long gives back its credit.
const SHRINK_AFTER: Nanos = Nanos::from_millis(100);
/// How long a session stays after its last stream.
const LINGER: Nanos = Nanos::from_secs(2);
/// Longer, so that the listener ends only a session whose other end has gone.
const LISTENER_LINGER: Nanos = Nanos::from_secs(3);

#[derive(Debug)]
pub(super) struct Multiplexer {
    role: Role,
    max_streams: usize,
    linger: Nanos,
    streams: Store,
    connections: Slab<Connection>,
    backlog: Backlog,
    memory: Memory,
    /// The places of the streams that have a corked segment.
    corked: RunQueue<usize>,
    /// The places of the connections whose streams have segments to send.
    sending: RunQueue<usize>,
    shrink_timers: Timers<usize>,
    linger_timers: Timers<usize>,
}

impl Multiplexer {
    pub fn new(role: Role, max_streams: usize, pool: Pool) -> Self {
        let (streams, connections, backlog, corked, sending, shrink_timers, linger_timers) =
            Default::default();
        Self {
            role,
            max_streams,
            linger: if role == Role::Listener { LISTENER_LINGER } else { LINGER },
            streams,
            connections,
            backlog,
            memory: Memory::new(pool),
            corked,
            sending,
            shrink_timers,
            linger_timers,
        }
    }

    #[inline]
    pub fn streams(&self) -> &Store {
        &self.streams
    }

    #[inline]
    pub fn poll_changed(&mut self) -> Option<StreamId> {
        self.streams.poll_changed()
    }

    pub fn backlog(&self) -> &Backlog {
        &self.backlog
    }

    pub fn accept(&mut self, table: &mut Table) -> Option<StreamId> {
        self.backlog.pop().inspect(|_| self.update_busy(table))
    }

    pub fn connections(&self) -> &Slab<Connection> {
        &self.connections
    }

    pub fn stop_lingering(&mut self, table: &mut Table) {
        self.linger = Nanos::ZERO;
        for place in Vec::from_iter(self.connections.iter().map(|(place, _)| place)) {
            self.linger_if_idle(place, table);
        }
    }

    // The application's calls.

    /// Opens a stream in a session that has not ended.
    pub fn open(
        &mut self,
        (now, own): (Time, Port),
        session: PeerId,
        table: &mut Table,
    ) -> StreamId {
        let place = self.connection_of(session, table);
        let connection = &mut self.connections[place];
        let (number, port) = connection.next_stream(own);
        let id = self.streams.insert(|id| {
            let mut stream = Stream::new((id, number, place), (port, connection.peer()), Some(now));
            if connection.has_lease(now) {
                stream.expect();
            }
            stream
        });
        connection.insert(number, id);
        connection.channels(table).signal(number, Header::Open(port), SendMode::Now);
        id
    }

    #[inline]
    pub fn check_write(&self, id: StreamId) -> Result<(), SendError> {
        let stream = self.streams.get(id).ok_or(SendError::Closed)?;
        stream.check_write()?;
        if self.streams.has_room(stream) { Ok(()) } else { Err(SendError::Full) }
    }

    #[inline(always)]
    pub fn write(
        &mut self,
        id: StreamId,
        parts: &[IoSlice<'_>],
        mode: SendMode,
        table: &mut Table,
    ) -> Result<(usize, Work), SendError> {
        self.check_write(id)?;
        let stream = self.streams.get_mut(id).expect("it has been checked");
        let place = stream.connection().expect("it has been checked");
        let mut channels = self.connections[place].channels(table);
        let (mut written, mut queued, mut work) = (0, 0, Work::None);
        if let Some(limit) = stream.incoming.poll_piggyback(&mut self.memory) {
            work = channels.signal(stream.outgoing.number(), Header::Credit(limit), mode);
        }
        for part in parts.iter().filter(|part| !part.is_empty()) {
            let is_cut = written + part.len() > MAX_COPY;
            let data =
                if is_cut { whole_segments(part, MAX_COPY - written, &channels) } else { part };
            work = work.max(
                stream.outgoing.send_express(data, mode, &mut channels).unwrap_or_else(|| {
                    queued += data.len();
                    stream.outgoing.push(data, mode, &channels)
                }),
            );
            written += data.len();
            if is_cut || written == MAX_COPY {
                break;
            }
        }
        if queued > 0 {
            self.streams.on_queued(queued);
            if mode == SendMode::Cork {
                self.corked.push(id.place());
            }
            if work != Work::None {
                table.on_pool_used();
                self.advance(id, table);
            }
        }
        // A new bundle is not all that is corked while a segment is.
        Ok((written, if self.corked.is_empty() { work } else { work.min(Work::Transmit) }))
    }

    #[inline(always)]
    pub fn read(&mut self, id: StreamId, buffer: impl BufMut, table: &mut Table) -> (usize, Work) {
        let Some(stream) = self.streams.get_mut(id) else { return (0, Work::None) };
        let len = stream.incoming.read(buffer, MAX_COPY, &mut self.memory);
        table.on_pool_used();
        let connection = stream.connection().map(|place| &self.connections[place]);
        (len, give_credit(stream, connection, &mut self.memory, table))
    }

    pub fn finish(&mut self, id: StreamId, table: &mut Table) {
        self.streams.get_mut(id).map(Stream::finish);
        self.advance(id, table);
    }

    pub fn stop_reading(&mut self, id: StreamId, table: &mut Table) {
        if let Some(stream) = self.streams.get_mut(id) {
            stream.incoming.discard(&self.memory);
            let connection = stream.connection().map(|place| &self.connections[place]);
            give_credit(stream, connection, &mut self.memory, table);
            self.streams.mark_changed(id);
        }
    }

    pub fn disconnect(&mut self, id: StreamId, table: &mut Table) {
        self.streams.get_mut(id).map(Stream::drain);
        self.stop_reading(id, table);
        self.advance(id, table);
    }

    pub fn reset(&mut self, id: StreamId, cause: Cause, table: &mut Table) {
        let Some(stream) = self.streams.get_mut(id) else { return };
        if let Some(place) = stream.connection() {
            let is_in_doubt = stream.reset(&mut self.connections[place].channels(table));
            let fate = if is_in_doubt { Outcome::InDoubt } else { Outcome::Acknowledged };
            self.end(id, cause, fate, table);
        }
        self.disconnect(id, table);
    }

    pub fn release(&mut self, id: StreamId, table: &mut Table) {
        // One that the listener has yet to hear of must not keep calling.
        if self.streams.get(id).is_some_and(|stream| stream.is_open() == Ok(false)) {
            self.reset(id, Cause::Abandoned, table);
        }
        self.disconnect(id, table);
        self.streams.get_mut(id).map(Stream::release);
        self.remove_if_done(id, table);
    }

    #[inline]
    pub fn uncork(&mut self, table: &mut Table) {
        while let Some(place) = self.corked.pop() {
            if let Some(id) = self.streams.id_at(place) {
                self.streams.get_mut(id).expect("it has just been found").outgoing.uncork();
                self.advance(id, table);
            }
        }
    }

    // The event loop.

    #[inline]
    pub fn has_segments(&self) -> bool {
        !self.sending.is_empty()
    }

    /// Lets the streams take turns to give their sessions bulk. Returns whether any had room.
    pub fn feed(&mut self, table: &mut Table) -> bool {
        let mut has_fed = false;
        for _ in 0..self.sending.len() {
            let Some(place) = self.sending.pop() else { break };
            while let Some(connection) = self.connections.get_mut(place)
                && let mut channels = connection.channels(table)
                && channels.unsent_chunks(Priority::Bulk) < UNSENT_BULK_CHUNKS
                && let Some(id) = connection.pop_sendable()
            {
                has_fed = true;
                let stream = self.streams.get_mut(id).filter(|it| it.ending().is_none());
                if let Some(len) = stream.and_then(|stream| stream.take_turn(&mut channels)) {
                    self.streams.on_dequeued(len);
                    self.advance(id, table);
                }
            }
            if self.connections.get(place).is_some_and(Connection::has_sendable) {
                self.sending.push(place);
            }
        }
        has_fed
    }

    /// Passes on to the streams what has happened to their sessions.
    #[inline(always)]
    pub fn dispatch(&mut self, own: Port, table: &mut Table) {
        while let Some(session) = table.poll_changed() {
            let place = self.connection_of(session, table);
            let delivered = self.deliver(own, place, table);
            // Its last stream may have closed.
            let Some(connection) = self.connections.get_mut(place) else { continue };
            let entry = table.entries().get(session).expect("a connection holds its session");
            match (entry.ending(), delivered) {
                (Some(cause), _) => self.end_connection(place, cause, table),
                (None, Ok(())) if !entry.is_draining() => {
                    if entry.is_confirmed()
                        && let Some(first) = connection.on_confirmed()
                    {
                        self.streams.get_mut(first).map(Stream::expect);
                        self.streams.mark_changed(first);
                    }
                    while let Some(connection) = self.connections.get_mut(place)
                        && let Some(id) = connection.poll_acked(table)
                    {
                        self.streams.get_mut(id).map(Stream::on_acked);
                        self.advance(id, table);
                    }
                }
                (None, delivered) => {
                    let cause = entry.loss().map_or(Cause::Violation, |loss| loss.cause);
                    delivered.unwrap_or_else(|reason| table.counters_mut().drops.count(reason));
                    self.end_connection(place, cause, table);
                }
            }
        }
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.shrink_timers.earliest().min(self.linger_timers.earliest())
    }

    pub fn on_timeout(&mut self, now: Time, table: &mut Table) {
        while let Some(place) = self.shrink_timers.pop_expired(now) {
            if let Some(stream) = self.streams.id_at(place).and_then(|id| self.streams.get_mut(id))
                && let Some(connection) = stream.connection()
                && !stream
                    .outgoing
                    .shrink_if_idle(&mut self.connections[connection].channels(table))
            {
                self.shrink_timers.set(place, now + SHRINK_AFTER);
            }
        }
        while let Some(place) = self.linger_timers.pop_expired(now) {
            if self.connections.get(place).is_some_and(Connection::is_idle) {
                self.end_connection(place, Cause::Abandoned, table);
            }
        }
    }

    /// Closes a session now, unless it has ended, and ends its streams.
    #[cold]
    pub fn end_connection(&mut self, place: usize, cause: Cause, table: &mut Table) {
        let connection = self.connections.remove(place);
        table.data_mut(connection.session()).expect("a connection holds it").connection = None;
        table.abort(connection.session(), cause);
        table.release(connection.session());
        for id in connection.streams() {
            let stream = self.streams.get(id).expect("a stream leaves its connection first");
            self.end(id, cause, stream.fate(cause, &connection), table);
        }
    }

    /// The place of a session's connection, which is made if there is none.
    #[inline(always)]
    fn connection_of(&mut self, session: PeerId, table: &mut Table) -> usize {
        let known = table.entries().get(session).and_then(|entry| entry.data().connection);
        known.unwrap_or_else(|| self.add_connection(session, table))
    }

    #[cold]
    fn add_connection(&mut self, session: PeerId, table: &mut Table) -> usize {
        let entry = table.entries().get(session).expect("the session is held");
        let completion = entry.outbox().map(|it| it.completion().clone()).unwrap_or_default();
        let place = self.connections.insert(Connection::new(session, entry.addr(), completion));
        table.data_mut(session).expect("the session is held").connection = Some(place);
        self.linger_timers.set(place, table.now() + self.linger);
        place
    }

    /// Takes all the messages that a session has received.
    #[inline(always)]
    fn deliver(&mut self, own: Port, place: usize, table: &mut Table) -> Result<(), DropReason> {
        while let Some(connection) = self.connections.get(place)
            && let session = connection.session()
            && let Some(data) = table.data_mut(session)
            && let Some((parsed, finished)) = data.inbox.pop(
                #[inline(always)]
                |(), channel, message| {
                    let (number, header) = Header::parse(&message)?;
                    let priority = Priority::of(channel).ok_or(DropReason::Violation)?;
                    let id = connection.find(number);
                    if let Header::Data { offset, .. } = header
                        && let Some(stream) = id.and_then(|id| self.streams.get_mut(id))
                    {
                        let data = (message, header.wire_len());
                        stream.incoming.on_data((offset, priority), data, &mut self.memory)?;
                    }
                    Ok((number, id, header))
                },
            )
        {
            if let Some(((), charge)) = finished {
                table.on_consumed(session, charge);
            }
            let is_live = table.entries().get(session).is_some_and(|it| it.outbox().is_some());
            match parsed? {
                (_, Some(id), Header::Data { is_low, .. }) => {
                    let stream = self.streams.get_mut(id).expect("its connection has it");
                    if is_low {
                        stream.incoming.on_sender_low();
                    }
                    if is_live {
                        give_credit(stream, Some(connection), &mut self.memory, table);
                    }
                    self.streams.mark_changed(id);
                }
                (number, None, Header::Open(port)) if is_live => {
                    self.on_open(place, number, (own, port), table)?;
                }
                (_, Some(id), header) if is_live => self.on_signal(id, place, header, table)?,
                // The stream has ended at this end.
                _ => {}
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn on_open(
        &mut self,
        place: usize,
        number: u32,
        (own, proposed): (Port, Port),
        table: &mut Table,
    ) -> Result<(), DropReason> {
        let connection = &mut self.connections[place];
        let peer = match self.role == Role::Listener && !table.is_closed() {
            true if self.streams.len() >= self.max_streams => Err(Rejection::Busy),
            true => self
                .backlog
                .reserve(Addr { port: proposed, ..connection.peer() })
                .ok_or(Rejection::Busy),
            false => Err(Rejection::NotListening),
        };
        let answer = peer.map_or_else(Header::Reject, |peer| {
            let id = self.streams.insert(|id| Stream::new((id, number, place), (own, peer), None));
            connection.insert(number, id);
            self.backlog.push(id);
            let has_lease = self.streams.len() <= self.max_streams / 2;
            if has_lease {
                self.backlog.on_lease(table.now());
            }
            Header::Accept { port: peer.port, has_lease }
        });
        self.update_busy(table);
        let mut channels = self.connections[place].channels(table);
        channels.signal(number, answer, SendMode::Now);
        check_answers(&channels)
    }

    #[inline(never)]
    fn on_signal(
        &mut self,
        id: StreamId,
        place: usize,
        header: Header,
        table: &mut Table,
    ) -> Result<(), DropReason> {
        let stream = self.streams.get_mut(id).expect("its connection has it");
        let connection = &mut self.connections[place];
        check_answers(&connection.channels(table))?;
        let fate = |received| match stream.outgoing.offset() == received {
            true => Outcome::Acknowledged,
            false => Outcome::NotDelivered,
        };
        let mut ending = None;
        match header {
            Header::Open(_) | Header::Data { .. } => return Err(DropReason::Violation),
            Header::Close(received) => ending = Some((Cause::Closed, fate(received))),
            Header::Reject(rejection) => {
                let cause = match rejection {
                    Rejection::Cancelled => Cause::Closed,
                    // Another listener may have the port now, so the caller should try again.
                    Rejection::NotListening if connection.has_moved(table) => Cause::Closed,
                    Rejection::NotListening => Cause::OtherService,
                    Rejection::Busy => Cause::Unreachable(Some(Hint::Busy)),
                };
                ending = Some((cause, fate(0)));
                connection.set_lease(Time(0));
                if self.backlog.remove(id) {
                    stream.release();
                }
            }
            Header::Accept { port, has_lease } => {
                if let Some(opened_at) = stream.on_accepted(port) {
                    connection.set_lease(if has_lease { opened_at + LEASE } else { Time(0) });
                }
            }
            Header::Finish(offset) => stream.incoming.on_finish(offset),
            Header::Credit(limit) => {
                if stream.outgoing.on_credit(limit) {
                    self.shrink_timers.set(id.place(), table.now() + SHRINK_AFTER);
                }
            }
            Header::Blocked => stream.incoming.on_sender_blocked(),
            Header::Release(total) => stream.incoming.on_release(total)?,
        }
        give_credit(stream, Some(connection), &mut self.memory, table);
        match ending {
            Some((cause, fate)) => self.end(id, cause, fate, table),
            None => self.advance(id, table),
        }
        Ok(())
    }

    /// Has a stream send whatever it can now.
    fn advance(&mut self, id: StreamId, table: &mut Table) {
        self.streams.mark_changed(id);
        let Some(stream) = self.streams.get_mut(id) else { return };
        let Some(place) = stream.connection() else { return };
        let connection = &mut self.connections[place];
        if stream.advance(connection, &mut connection.channels(table)) {
            self.end(id, Cause::Closed, Outcome::Acknowledged, table);
        } else if connection.has_sendable() {
            self.sending.push(place);
        }
    }

    /// `fate` is that of the bytes which the stream has given to its session.
    fn end(&mut self, id: StreamId, cause: Cause, fate: Outcome, table: &mut Table) {
        let Some(stream) = self.streams.get_mut(id) else { return };
        let Some(place) = stream.connection() else { return };
        stream.end(cause, fate);
        stream.incoming.repay_if_read(&mut self.memory);
        let (number, queued) = (stream.outgoing.number(), stream.outgoing.queued_bytes());
        if queued > 0 {
            table.pool().deferrer().discard(stream.outgoing.give_up());
            self.streams.on_dequeued(queued);
        }
        self.streams.mark_changed(id);
        self.remove_if_done(id, table);
        if let Some(connection) = self.connections.get_mut(place) {
            connection.remove(number);
            self.linger_if_idle(place, table);
        }
    }

    fn remove_if_done(&mut self, id: StreamId, table: &mut Table) {
        if let Some(stream) = self.streams.remove_if_done(id) {
            self.backlog.free(stream.peer());
            self.shrink_timers.set(id.place(), Time::NEVER);
            self.update_busy(table);
        }
    }

    fn update_busy(&self, table: &mut Table) {
        table.client_mut().is_busy =
            self.backlog.is_long() || self.streams.len() >= self.max_streams;
    }

    fn linger_if_idle(&mut self, place: usize, table: &mut Table) {
        match &self.connections[place] {
            connection if !connection.is_idle() => {}
            connection if connection.is_confirmed() && self.linger > Nanos::ZERO => {
                self.linger_timers.set(place, table.now() + self.linger);
            }
            _ => self.end_connection(place, Cause::Abandoned, table),
        }
    }
}

/// Tells the stream's peer of the room that reading has made, if it needs to know.
#[inline(always)]
fn give_credit(
    stream: &mut Stream,
    connection: Option<&Connection>,
    memory: &mut Memory,
    table: &mut Table,
) -> Work {
    let Some(connection) = connection else {
        stream.incoming.repay_if_read(memory);
        return Work::None;
    };
    stream.incoming.poll_credit(memory).map_or(Work::None, |limit| {
        let number = stream.outgoing.number();
        connection.channels(table).signal(number, Header::Credit(limit), SendMode::Now)
    })
}

/// The segments that hold the first `len` bytes. A short one would end a run of frames.
fn whole_segments<'a>(data: &'a [u8], len: usize, channels: &Channels<'_>) -> &'a [u8] {
    &data[..len.next_multiple_of(channels.outbox().bundle_limit() - HEADER_LEN).min(data.len())]
}

fn check_answers(channels: &Channels<'_>) -> Result<(), DropReason> {
    let is_bounded = channels.unsent_chunks(Priority::Express) < MAX_UNSENT_EXPRESS_CHUNKS;
    if is_bounded { Ok(()) } else { Err(DropReason::Violation) }
}
