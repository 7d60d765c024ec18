//! Byte streams.
//!
//! A stream is the messages of one session's default channel, joined; an empty one finishes it.
//! So each stream has credit of its own, and never outlives its session.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::BufMut;

use crate::endpoint::Endpoint;
use crate::machine::delegate_machine;
use crate::receive::Inbox;
use crate::send::Framing;
use crate::table::{Client, Entry, Lifetime};
use crate::wire::Service;
use crate::{Addr, Cause, Channel, Counters, Failure, FlowStats, MachineConfig, Message, PeerId};
use crate::{Pool, Role, SendError, SendMode, Work};

/// One read or write stops after about this much, so that frames move while the rest is copied.
const MAX_COPY: usize = 256 << 10;
/// The most streams that wait to be accepted.
const MAX_BACKLOG: usize = 1024;

#[derive(Debug, Default)]
struct Stream {
    inbox: Inbox<()>,
    has_finished_writing: bool,
    has_stopped_reading: bool,
}

/// The streams that wait to be accepted.
#[derive(Debug, Default)]
struct Backlog(VecDeque<PeerId>);

impl Client for Backlog {
    type Data = Stream;
    type Source = ();

    const SERVICE: Service = Service::Stream;
    const LIFETIME: Lifetime = Lifetime::Explicit;
    const ALLOWS_RENDEZVOUS: bool = false;

    fn is_busy(&self) -> bool {
        self.0.len() >= MAX_BACKLOG
    }

    fn on_accepted(&mut self, id: PeerId) {
        self.0.push_back(id);
    }

    #[inline]
    fn inbox<'a>(&'a mut self, stream: &'a mut Stream) -> &'a mut Inbox<()> {
        &mut stream.inbox
    }

    fn source(_: PeerId, _: Addr) {}

    #[inline]
    fn is_reading(&self, entry: &Entry<Stream>) -> bool {
        !entry.is_draining() && !entry.data().has_stopped_reading
    }

    fn shrink_session(stream: &mut Stream) {
        stream.inbox.shrink();
    }

    /// A finish is one byte, and a peer that has closed has no use for it.
    fn expendable_bytes(stream: &Stream, cause: Cause) -> usize {
        usize::from(stream.has_finished_writing && cause == Cause::Closed)
    }
}

/// The protocol behind a listener and its streams, or behind a port that opens streams.
///
/// A stream that has been [released](Self::release) and has gone reads as one that was reset.
#[derive(Debug)]
pub struct StreamEndpoint {
    endpoint: Endpoint<Backlog>,
}

delegate_machine!(StreamEndpoint);

impl StreamEndpoint {
    /// An endpoint with no streams yet.
    pub fn new(role: Role, config: MachineConfig<'_>) -> Self {
        Self { endpoint: Endpoint::new(Backlog::default(), role, config) }
    }

    /// Starts to open a stream. It stays until [`Self::release`].
    pub fn connect(&mut self, to: Addr) -> Result<PeerId, SendError> {
        self.endpoint.connect(to)
    }

    /// Whether [`Self::accept`] has a stream to give.
    pub fn can_accept(&self) -> bool {
        !self.endpoint.table().client().0.is_empty()
    }

    /// The next stream that a peer has opened. It stays until [`Self::release`].
    pub fn accept(&mut self) -> Option<PeerId> {
        self.endpoint.table_mut().client_mut().0.pop_front()
    }

    /// A stream that something has happened to since it was last returned here.
    #[inline]
    pub fn poll_changed(&mut self) -> Option<PeerId> {
        self.endpoint.table_mut().poll_changed()
    }

    /// The other end of a stream, which must not have been released.
    pub fn addr_of(&self, id: PeerId) -> Addr {
        self.entry(id).expect("the stream has not been released").addr()
    }

    /// Whether the peer has the stream too, or why it never will.
    pub fn is_open(&self, id: PeerId) -> Result<bool, Cause> {
        self.endpoint.table().is_open(id)
    }

    /// Whether a stream's session is over.
    pub fn has_ended(&self, id: PeerId) -> bool {
        self.is_open(id).is_err()
    }

    /// Whether this end has finished its direction of a stream.
    pub fn has_finished(&self, id: PeerId) -> bool {
        self.entry(id).is_some_and(|entry| entry.data().has_finished_writing)
    }

    /// Why bytes that were written to a stream will never be acknowledged, if some will not.
    pub fn loss_of(&self, id: PeerId) -> Option<Failure> {
        self.entry(id)?.loss()
    }

    /// How much of what was written to a stream is not acknowledged yet.
    pub fn queued_to(&self, id: PeerId) -> usize {
        self.entry(id).map_or(0, Entry::unacked_bytes)
    }

    /// Whether any stream has yet to be released, or to deliver what was written to it.
    pub fn has_connections(&self) -> bool {
        let mut entries = self.endpoint.table().entries().iter();
        entries.any(|entry| entry.is_held() || entry.unacked_bytes() > 0)
    }

    /// Whether [`Self::write`] would do something other than fail with [`SendError::Full`].
    pub fn can_write(&self, id: PeerId) -> bool {
        self.check_write(id) != Err(SendError::Full)
    }

    /// Queues the start of the joined `parts`, and returns how many bytes that is.
    #[inline]
    pub fn write(
        &mut self,
        id: PeerId,
        parts: &[IoSlice<'_>],
        mode: SendMode,
    ) -> Result<(usize, Work), SendError> {
        self.check_write(id)?;
        let (mut written, mut work) = (0, Work::None);
        for part in parts {
            let mut rest = &part[..];
            while !rest.is_empty() && written < MAX_COPY {
                let outbox = self.entry(id).and_then(Entry::outbox).expect("it has been checked");
                let (piece, later) = rest.split_at(rest.len().min(outbox.stream_piece_len()));
                work = work.max(self.queue(id, piece, mode));
                (rest, written) = (later, written + piece.len());
            }
        }
        Ok((written, work))
    }

    /// Ends this direction of a stream. The peer reads that as end of file.
    pub fn finish(&mut self, id: PeerId) {
        if matches!(self.check_write(id), Ok(()) | Err(SendError::Full)) {
            self.queue(id, &[], SendMode::AckNow);
        }
        self.change(id, |stream| stream.has_finished_writing = true);
    }

    /// Throws away what the peer has sent and will send.
    pub fn stop_reading(&mut self, id: PeerId) {
        self.change(id, |stream| stream.has_stopped_reading = true);
        self.endpoint.table_mut().discard_unwanted(id);
    }

    /// The next bytes of a stream: `None` if they have yet to come, and empty at its finish.
    #[inline]
    pub fn peek(&self, id: PeerId) -> Result<Option<&[u8]>, Cause> {
        let entry = self.entry(id).ok_or(Cause::Abandoned)?;
        match (entry.data().inbox.peek(), entry.ending()) {
            (Some(bytes), _) => Ok(Some(bytes)),
            _ if entry.data().has_stopped_reading => Ok(Some(&[])),
            (None, Some(cause)) => Err(cause),
            (None, None) if entry.is_draining() => {
                Err(entry.loss().map_or(Cause::Abandoned, |loss| loss.cause))
            }
            (None, None) => Ok(None),
        }
    }

    /// Moves a stream's next bytes into `buffer`, and returns how many that is.
    #[inline]
    pub fn read(&mut self, id: PeerId, mut buffer: impl BufMut) -> (usize, Work) {
        let (table, mut filled, mut work) = (self.endpoint.table_mut(), 0, Work::None);
        while filled < MAX_COPY
            && buffer.has_remaining_mut()
            && let Some(Stream { inbox, .. }) = table.data_mut(id)
            // The finish stays in the inbox, so that it can be read again and again.
            && let Some(piece @ [_, ..]) = inbox.peek()
        {
            let len = piece.len().min(buffer.remaining_mut());
            buffer.put_slice(&piece[..len]);
            filled += len;
            if len < piece.len() {
                inbox.skip(len);
            } else if let Some(((), finished)) = inbox.pop(|(), _, _| ()) {
                table.counters_mut().messages_received += 1;
                work =
                    work.max(finished.map_or(work, |((), charge)| table.on_consumed(id, charge)));
            }
        }
        table.counters_mut().bytes_received += filled as u64;
        (filled, work)
    }

    /// Closes a stream once what was written to it is acknowledged.
    pub fn disconnect(&mut self, id: PeerId) {
        self.endpoint.table_mut().drain(id);
    }

    /// Closes a stream now. Unless it has read a finish, the peer sees an error.
    pub fn reset(&mut self, id: PeerId) {
        self.endpoint.table_mut().abort(id, Cause::Abandoned);
    }

    /// The application has done with a stream, which is disconnected.
    pub fn release(&mut self, id: PeerId) {
        self.endpoint.table_mut().release(id);
    }

    /// Accepts no more streams, and resets those that wait to be accepted. The others go on.
    pub fn close(&mut self) {
        self.endpoint.table_mut().close();
        while let Some(id) = self.accept() {
            self.reset(id);
            self.release(id);
        }
    }

    /// Accepts no more streams, and ends each once what was written to it is acknowledged. With
    /// `finish` its peer then reads end of file, and without it an error.
    pub fn close_all(&mut self, finish: bool) {
        self.close();
        for id in Vec::from_iter(self.endpoint.table().entries().iter().map(Entry::id)) {
            match self.is_open(id) {
                Ok(false) => self.reset(id),
                _ if finish => self.finish(id),
                _ => {}
            }
            self.release(id);
        }
    }

    /// Whether [`Self::close`] has been called.
    pub fn is_closed(&self) -> bool {
        self.endpoint.table().is_closed()
    }

    /// Resets every stream.
    pub fn abandon(&mut self) {
        self.endpoint.table_mut().abandon();
    }

    /// The running totals of all its streams.
    pub fn counters(&self) -> Counters {
        self.endpoint.table().counters()
    }

    /// The pool that its streams' bytes are kept in.
    pub fn pool(&self) -> &Pool {
        self.endpoint.table().pool()
    }

    /// The flow of each stream that has a session.
    pub fn flows(&self) -> impl Iterator<Item = FlowStats> {
        self.endpoint.table().flows()
    }

    /// The flow of one stream, if it has a session.
    pub fn flow(&self, id: PeerId) -> Option<FlowStats> {
        self.endpoint.table().flow(id)
    }

    #[inline]
    fn entry(&self, id: PeerId) -> Option<&Entry<Stream>> {
        self.endpoint.table().entries().get(id)
    }

    fn change(&mut self, id: PeerId, change: impl FnOnce(&mut Stream)) {
        self.endpoint.table_mut().data_mut(id).map(change);
        self.endpoint.table_mut().mark_changed(id);
    }

    #[inline]
    fn queue(&mut self, id: PeerId, bytes: &[u8], mode: SendMode) -> Work {
        let message = Message::Slice(bytes);
        self.endpoint.table_mut().queue(id, Channel::DEFAULT, &message, Framing::Bundled, mode)
    }

    #[inline]
    fn check_write(&self, id: PeerId) -> Result<(), SendError> {
        let entry = self.entry(id).ok_or(SendError::Closed)?;
        match (entry.loss(), entry.ending()) {
            (Some(failure), _) => Err(SendError::Failed(failure)),
            _ if entry.is_draining() || entry.data().has_finished_writing => Err(SendError::Closed),
            (None, Some(cause)) => {
                Err(SendError::Failed(Failure { peer: entry.addr(), cause, in_doubt: false }))
            }
            _ if !self.endpoint.table().has_room(entry, Channel::DEFAULT) => Err(SendError::Full),
            _ => Ok(()),
        }
    }
}
