//! The two channels of a session that its streams send on.

use std::io::IoSlice;

use bytes::Bytes;

use super::segment::Header;
use crate::limits::credit_cost;
use crate::receive::Inbox;
use crate::send::{Framing, Outbox};
use crate::table::{Client, Entry, Lifetime, SessionTable};
use crate::wire::Service;
use crate::{Addr, Buffer, Channel, Message, PeerId, Pool, SendMode, Work};

/// Up to this length a segment is copied, which lets it share a frame and a buffer with others.
pub(super) const MAX_COPIED: usize = 2 << 10;

pub(super) type Table = SessionTable<Sessions>;

/// The session table's client.
#[derive(Debug, Default)]
pub(super) struct Sessions {
    /// New peers must wait, since the port has many streams or is slow to accept them.
    pub is_busy: bool,
}

#[derive(Debug, Default)]
pub(super) struct SessionData {
    /// It is emptied after each frame, so that no stream holds up the others.
    pub inbox: Inbox<()>,
    /// The place of the session's [`Connection`](super::connection::Connection).
    pub connection: Option<usize>,
}

impl Client for Sessions {
    type Data = SessionData;
    type Source = ();

    const SERVICE: Service = Service::Stream;
    const LIFETIME: Lifetime = Lifetime::Explicit;
    const ALLOWS_RENDEZVOUS: bool = false;

    fn is_busy(&self) -> bool {
        self.is_busy
    }

    #[inline]
    fn inbox<'a>(&'a mut self, data: &'a mut SessionData) -> &'a mut Inbox<()> {
        &mut data.inbox
    }

    fn source(_: PeerId, _: Addr) {}

    #[inline]
    fn is_reading(&self, entry: &Entry<SessionData>) -> bool {
        !entry.is_draining()
    }

    fn shrink_session(data: &mut SessionData) {
        data.inbox.shrink();
    }
}

/// Which of the two channels. The session serves them in turns, a frame each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Priority {
    /// For everything but data, and for short writes that need not queue.
    Express,
    /// For the data that streams have queued, which they take turns to send.
    Bulk,
}

impl Priority {
    pub const BOTH: [Self; 2] = [Self::Express, Self::Bulk];

    #[inline]
    pub fn of(channel: Channel) -> Option<Self> {
        Self::BOTH.into_iter().find(|priority| priority.channel() == channel)
    }

    #[inline]
    pub fn channel(self) -> Channel {
        Channel::ordered(self as u8)
    }

    /// The stream's credit that data costs. Only bulk can come early, and so be kept in pieces.
    #[inline]
    pub fn cost(self, len: usize) -> u64 {
        match self {
            Self::Express => len as u64,
            Self::Bulk => credit_cost(len as u32),
        }
    }
}

/// The channels of one session, which must not have ended.
pub(super) struct Channels<'a> {
    table: &'a mut Table,
    session: PeerId,
}

impl<'a> Channels<'a> {
    #[inline]
    pub fn new(table: &'a mut Table, session: PeerId) -> Self {
        Self { table, session }
    }

    #[inline]
    pub fn pool(&self) -> &Pool {
        self.table.pool()
    }

    #[inline]
    pub fn outbox(&self) -> &Outbox {
        let entry = self.table.entries().get(self.session);
        entry.and_then(Entry::outbox).expect("streams end with their session")
    }

    #[inline]
    pub fn unsent_chunks(&self, priority: Priority) -> usize {
        self.outbox().unsent_chunks(priority.channel())
    }

    /// The serial number of the chunk that was queued last. It must not have been acknowledged.
    #[inline]
    pub fn newest(&self, priority: Priority) -> u64 {
        self.outbox().serials(priority.channel()).expect("a chunk is queued").1
    }

    /// Whether the chunk with this serial number has arrived, and all before it on its channel.
    pub fn is_acked(&mut self, priority: Priority, serial: u64) -> bool {
        self.table.catch_up();
        self.outbox().serials(priority.channel()).is_none_or(|(oldest, _)| oldest > serial)
    }

    /// Queues a message that has no data.
    pub fn signal(&mut self, stream: u32, header: Header, mode: SendMode) -> Work {
        let message = header.to_bytes(stream);
        self.queue(Priority::Express, &Message::Slice(&message), Framing::Bundled, mode)
    }

    #[inline(always)]
    pub fn send_express(&mut self, header: &[u8], data: &[u8], mode: SendMode) -> Work {
        let parts = [IoSlice::new(header), IoSlice::new(data)];
        self.queue(Priority::Express, &Message::Parts(&parts), Framing::Bundled, mode)
    }

    /// Queues a header and its data.
    pub fn send_segment(&mut self, priority: Priority, segment: Buffer) {
        if segment.len() <= MAX_COPIED {
            self.queue(priority, &Message::Slice(&segment), Framing::Bundled, SendMode::Now);
        } else {
            let message = Message::Bytes(Bytes::from_owner(segment));
            self.queue(priority, &message, Framing::Pooled, SendMode::Now);
        }
    }

    #[inline(always)]
    fn queue(
        &mut self,
        priority: Priority,
        message: &Message<'_>,
        framing: Framing,
        mode: SendMode,
    ) -> Work {
        self.table.queue(self.session, priority.channel(), message, framing, mode)
    }
}
