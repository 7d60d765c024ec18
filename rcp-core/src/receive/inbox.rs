//! Whole chunks that wait for the application, which reads them a message at a time.

use std::collections::VecDeque;
use std::ops::{Deref, Range};

use bytes::Bytes;

use crate::pool::Spare;
use crate::wire::{FragmentHead, bundle};
use crate::{Buffer, Channel, DropReason, Pool};

/// What a chunk holds of its receiver's memory, to be given back once it is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Charge {
    pub len: u32,
    /// Whether it counts against the budget for rendezvous, and not against credit.
    pub rendezvous: bool,
}

#[derive(Debug)]
pub(crate) struct Chunk {
    channel: Channel,
    charge: Charge,
    buffer: Buffer,
    bundled: bool,
    /// What is left of the next message.
    unread: Range<usize>,
}

impl Chunk {
    #[inline]
    pub fn charge(&self) -> Charge {
        self.charge
    }

    /// `head` is that of any of its fragments.
    #[inline(always)]
    pub fn new(head: &FragmentHead, buffer: Buffer) -> Result<Self, DropReason> {
        let FragmentHead { channel, bundled, rendezvous, .. } = *head;
        let unread = match bundle::payload_at(&buffer, 0) {
            _ if !bundled => 0..buffer.len(),
            Some(first) if bundle::is_valid(&buffer[first.end..]) => first,
            _ => return Err(DropReason::Violation),
        };
        Ok(Self {
            channel,
            charge: Charge { len: buffer.len() as u32, rendezvous },
            buffer,
            bundled,
            unread,
        })
    }
}

/// A received message's payload.
#[derive(Debug)]
pub enum Body<'a> {
    /// A short message, in the bundle that it came in.
    Bundled(&'a [u8]),
    /// A long message, in the buffer that its fragments were written to.
    Whole(Buffer),
}

impl Deref for Body<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Bundled(bytes) => bytes,
            Self::Whole(buffer) => buffer,
        }
    }
}

impl From<Body<'_>> for Bytes {
    fn from(body: Body<'_>) -> Self {
        match body {
            Body::Bundled(bytes) => Self::copy_from_slice(bytes),
            Body::Whole(buffer) => Self::from_owner(buffer),
        }
    }
}

/// A queue of chunks, each with its source `S`.
#[derive(Debug)]
pub(crate) struct Inbox<S> {
    chunks: VecDeque<(S, Chunk)>,
    spare: Spare,
}

impl<S> Default for Inbox<S> {
    fn default() -> Self {
        Self { chunks: VecDeque::new(), spare: Spare::default() }
    }
}

impl<S> Inbox<S> {
    #[inline(always)]
    pub fn push(&mut self, source: S, chunk: Chunk) {
        self.chunks.push_back((source, chunk));
    }

    /// Adds a chunk that has come in one fragment.
    #[inline(always)]
    pub fn push_whole(
        &mut self,
        source: S,
        head: &FragmentHead,
        bytes: &[u8],
        pool: &Pool,
    ) -> Result<(), DropReason> {
        let mut buffer = self.spare.take(bytes.len(), pool);
        buffer.copy_from_slice(bytes);
        Chunk::new(head, buffer).map(|chunk| self.push(source, chunk))
    }

    #[inline]
    pub fn chunk_count(&self) -> usize {
        self.chunks.len()
    }

    /// What is left of the next message.
    #[inline]
    pub fn peek(&self) -> Option<&[u8]> {
        self.chunks.front().map(|(_, chunk)| &chunk.buffer[chunk.unread.clone()])
    }

    #[inline]
    pub fn next_len(&self) -> Option<usize> {
        self.chunks.front().map(|(_, chunk)| chunk.unread.len())
    }

    /// Hands the next message to `take`. The last message of a chunk also yields its charge.
    #[inline(always)]
    pub fn pop<T>(
        &mut self,
        take: impl FnOnce(&mut S, Channel, Body<'_>) -> T,
    ) -> Option<(T, Option<(S, Charge)>)> {
        let (source, chunk) = self.chunks.front_mut()?;
        if chunk.bundled
            && let Some(following) = bundle::payload_at(&chunk.buffer, chunk.unread.end)
        {
            let message = std::mem::replace(&mut chunk.unread, following);
            return Some((
                take(source, chunk.channel, Body::Bundled(&chunk.buffer[message])),
                None,
            ));
        }
        let (mut source, Chunk { channel, charge, buffer, bundled, unread }) =
            self.chunks.pop_front()?;
        let taken = match bundled {
            true => {
                let taken = take(&mut source, channel, Body::Bundled(&buffer[unread]));
                self.spare.keep(buffer);
                taken
            }
            false => take(&mut source, channel, Body::Whole(buffer)),
        };
        Some((taken, Some((source, charge))))
    }

    /// Takes the oldest chunk out unread.
    pub fn pop_chunk(&mut self) -> Option<(S, Chunk)> {
        self.chunks.pop_front()
    }

    /// The source and the channel of the next message.
    #[inline]
    pub fn front(&self) -> Option<(&S, Channel)> {
        self.chunks.front().map(|(source, chunk)| (source, chunk.channel))
    }

    /// Undoes [`Self::pop_chunk`].
    pub fn put_back(&mut self, source: S, chunk: Chunk) {
        self.chunks.push_front((source, chunk));
    }

    /// Takes the chunks of the chosen sources out unread.
    pub fn extract(&mut self, is_chosen: impl Fn(&S) -> bool) -> VecDeque<(S, Chunk)> {
        let chosen;
        (chosen, self.chunks) = self.chunks.drain(..).partition(|(source, _)| is_chosen(source));
        chosen
    }

    pub fn shrink(&mut self) {
        self.chunks.shrink_to_fit();
        self.spare = Spare::default();
    }
}
