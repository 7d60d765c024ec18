//! Sessions that the application holds: streams, and the ties between a group's ends.
//!
//! A stream is the messages of one session's default channel, joined; an empty one finishes it.
//! So each stream has credit of its own, and never outlives its session.

use std::io::IoSlice;

use bytes::BufMut;

use super::{Endpoint, PeerId};
use crate::session::Session;
use crate::wire::Service;
use crate::{Addr, Cause, Channel, Failure, Message, SendError, SendMode, Work};

/// One write stops after about this much, so that frames leave while the rest is copied.
const MAX_WRITE: usize = 256 << 10;

impl Endpoint {
    /// Starts to open a connection. It stays until [`Endpoint::release`].
    pub fn connect(&mut self, to: Addr) -> Result<PeerId, SendError> {
        if let Some(old) = self.by_addr.get(&to) {
            self.end(*old, Cause::Abandoned);
        }
        let id = self.call(to)?;
        self.peers[id.0].connection.is_owned = true;
        Ok(id)
    }

    /// Whether [`Endpoint::accept`] has a connection to give.
    pub fn can_accept(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// The next connection that a peer has opened. It stays until [`Endpoint::release`].
    pub fn accept(&mut self) -> Option<PeerId> {
        self.backlog.pop_front()
    }

    /// A connection that something has happened to since it was last returned here.
    pub fn poll_changed(&mut self) -> Option<PeerId> {
        self.news.pop()
    }

    /// The other end of a connection.
    pub fn addr_of(&self, id: PeerId) -> Addr {
        self.peers[id.0].addr
    }

    /// Whether the peer has the connection too, or why it never will.
    pub fn is_open(&self, id: PeerId) -> Result<bool, Cause> {
        let peer = &self.peers[id.0];
        peer.ending.map_or(Ok(peer.session.as_ref().is_some_and(Session::is_confirmed)), Err)
    }

    /// Whether a connection's session is over.
    pub fn has_ended(&self, id: PeerId) -> bool {
        self.peers[id.0].ending.is_some()
    }

    /// Whether this end has finished its direction of a stream.
    pub fn has_finished(&self, id: PeerId) -> bool {
        self.peers[id.0].connection.has_finished_writing
    }

    /// Why bytes that were written to a connection will never be acknowledged, if some will not.
    pub fn loss_of(&self, id: PeerId) -> Option<Failure> {
        self.peers[id.0].loss
    }

    /// How much of what was written to a connection is not acknowledged yet.
    pub fn queued_to(&self, id: PeerId) -> usize {
        self.peers[id.0].outbox.unacked_bytes()
    }

    /// Whether any connection has yet to be released, or to deliver what was written to it.
    pub fn has_connections(&self) -> bool {
        self.peers.iter().any(|(_, peer)| peer.connection.is_owned || !peer.outbox.is_empty())
    }

    /// Whether [`Endpoint::write`] would do something other than fail with [`SendError::Full`].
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
            while !rest.is_empty() && written < MAX_WRITE {
                let (piece, later) =
                    rest.split_at(rest.len().min(self.peers[id.0].outbox.stream_piece_len()));
                work =
                    work.max(self.queue(id, Channel::DEFAULT, Message::Slice(piece), true, mode));
                (rest, written) = (later, written + piece.len());
            }
        }
        Ok((written, work))
    }

    /// Ends this direction of a stream. The peer reads that as end of file.
    pub fn finish(&mut self, id: PeerId) {
        if matches!(self.check_write(id), Ok(()) | Err(SendError::Full)) {
            self.queue(id, Channel::DEFAULT, Message::Slice(&[]), true, SendMode::AckNow);
        }
        self.peers[id.0].connection.has_finished_writing = true;
        self.publish(id);
    }

    /// Throws away what the peer has sent and will send.
    pub fn stop_reading(&mut self, id: PeerId) {
        self.peers[id.0].connection.has_stopped_reading = true;
        self.discard_unread(id);
        self.publish(id);
    }

    /// The next bytes of a stream: `None` if they have yet to come, and empty at its finish.
    #[inline]
    pub fn peek(&self, id: PeerId) -> Result<Option<&[u8]>, Cause> {
        let peer = &self.peers[id.0];
        match (peer.connection.inbox.peek(), peer.ending) {
            (Some(bytes), _) => Ok(Some(bytes)),
            _ if peer.connection.has_stopped_reading => Ok(Some(&[])),
            (None, Some(cause)) => Err(cause),
            (None, None) if peer.is_leaving => {
                Err(peer.loss.map_or(Cause::Abandoned, |loss| loss.cause))
            }
            (None, None) => Ok(None),
        }
    }

    /// Moves as many of a stream's bytes as there are into `buffer`.
    #[inline]
    pub fn read(&mut self, id: PeerId, mut buffer: impl BufMut) -> (usize, Work) {
        let (mut filled, mut work) = (0, Work::None);
        loop {
            let inbox = &mut self.peers[id.0].connection.inbox;
            // The finish stays in the inbox, so that it can be read again and again.
            let Some(piece) =
                inbox.peek().filter(|piece| !piece.is_empty() && buffer.has_remaining_mut())
            else {
                break;
            };
            let len = piece.len().min(buffer.remaining_mut());
            buffer.put_slice(&piece[..len]);
            filled += len;
            if len < piece.len() {
                inbox.skip(len);
            } else if let Some(((), after)) = self.pop_from(id, |_| ()) {
                work = work.max(after);
            }
        }
        self.commons.counters.bytes_received += filled as u64;
        (filled, work)
    }

    /// Closes a connection once what was written to it is acknowledged.
    pub fn disconnect(&mut self, id: PeerId) {
        self.leave(id);
        self.publish(id);
    }

    /// Closes a connection now. Unless it has read a finish, the peer sees an error.
    pub fn reset(&mut self, id: PeerId) {
        self.abort(id, Cause::Abandoned);
        self.publish(id);
    }

    /// The application has done with a connection, whose id may now go to another.
    pub fn release(&mut self, id: PeerId) {
        self.leave(id);
        self.peers[id.0].connection.is_owned = false;
        self.remove_if_done(id);
    }

    /// Hands a connection's next message to `take`.
    #[inline]
    pub(crate) fn pop_from<T>(
        &mut self,
        id: PeerId,
        take: impl FnOnce(&[u8]) -> T,
    ) -> Option<(T, Work)> {
        let (taken, finished) = self.peers[id.0].connection.inbox.pop(|(), _, body| take(&body))?;
        self.commons.counters.messages_received += 1;
        Some((taken, finished.map_or(Work::None, |((), receipt)| self.settle(id, receipt))))
    }

    #[inline]
    pub(super) fn publish(&mut self, id: PeerId) {
        if self.service != Service::Messages {
            self.news.push(id);
        }
    }

    #[inline]
    fn check_write(&self, id: PeerId) -> Result<(), SendError> {
        let peer = &self.peers[id.0];
        match (peer.loss, peer.ending) {
            (Some(failure), _) => Err(SendError::Failed(failure)),
            _ if peer.is_leaving || peer.connection.has_finished_writing => Err(SendError::Closed),
            (None, Some(cause)) => {
                Err(SendError::Failed(Failure { peer: peer.addr, cause, in_doubt: false }))
            }
            _ if !self.has_room_for(id, Channel::DEFAULT) => Err(SendError::Full),
            _ => Ok(()),
        }
    }
}
