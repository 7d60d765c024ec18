//! A group's messages that have yet to be cut into segments.

use std::collections::VecDeque;

use bytes::Bytes;

use crate::pool::Spare;
use crate::send::{Content, Framing, bundle_limit};
use crate::sequence::MessageIndex;
use crate::wire::FragmentHead;
use crate::{Channel, Message, Pool, SendMode};

#[derive(Debug)]
struct Chunk {
    first_message: u64,
    channel: Channel,
    content: Content,
}

/// One fragment of a chunk, as the group numbers and repairs it.
#[derive(Debug)]
pub(super) struct Segment {
    pub head: FragmentHead,
    pub payload: Bytes,
    /// A member that has every segment up to this one has the messages below this index.
    pub completes: u64,
}

#[derive(Debug)]
pub(super) struct Queue {
    chunks: VecDeque<Chunk>,
    /// What is left of the chunk that is being cut, with the index of its first message.
    cutting: Option<(u64, FragmentHead, Bytes)>,
    next_message: u64,
    bytes: usize,
    /// The most payload in a segment.
    fragment_room: usize,
    bundle_limit: usize,
    is_corked: bool,
    has_discarded: bool,
}

impl Queue {
    pub fn new(fragment_room: usize) -> Self {
        Self {
            chunks: VecDeque::new(),
            cutting: None,
            next_message: 0,
            bytes: 0,
            fragment_room,
            bundle_limit: bundle_limit(fragment_room),
            is_corked: false,
            has_discarded: false,
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn next_message(&self) -> u64 {
        self.next_message
    }

    /// The first message of which nothing has been cut.
    fn first_uncut(&self) -> u64 {
        self.chunks.front().map_or(self.next_message, |chunk| chunk.first_message)
    }

    /// The first message from which on none has been cut, and none is longer than `max_message`.
    pub fn first_for_joiner(&self, max_message: usize) -> u64 {
        let fits = |chunk: &&Chunk| chunk.content.len() as usize <= max_message;
        let oldest_fitting = self.chunks.iter().rev().take_while(fits).last();
        oldest_fitting.map_or(self.next_message, |chunk| chunk.first_message)
    }

    /// Whether a segment can be cut. The last bundle cannot while it is corked.
    pub fn is_ready(&self) -> bool {
        let corked = usize::from(
            self.is_corked && self.chunks.back().is_some_and(|last| last.content.is_bundle()),
        );
        self.cutting.is_some() || self.chunks.len() > corked
    }

    pub fn set_fragment_room(&mut self, fragment_room: usize) {
        (self.fragment_room, self.bundle_limit) = (fragment_room, bundle_limit(fragment_room));
    }

    /// Returns whether the message joined a bundle that was corked already.
    #[inline]
    pub fn push(
        &mut self,
        channel: Channel,
        message: &Message<'_>,
        mode: SendMode,
        pool: &Pool,
    ) -> bool {
        let (first_message, bundled) = (self.next_message, message.is_bundled());
        let cork = mode == SendMode::Cork;
        let was_corked = std::mem::replace(&mut self.is_corked, cork);
        self.next_message += 1;
        if let Some(last) = self.chunks.back_mut().filter(|last| bundled && last.channel == channel)
        {
            let before = last.content.len();
            if last.content.append(message, self.bundle_limit, pool) {
                self.bytes += (last.content.len() - before) as usize;
                return was_corked && cork;
            }
        }
        let content = Content::new(message, Framing::of(message), &mut Spare::default(), pool);
        self.bytes += content.len() as usize;
        self.chunks.push_back(Chunk { first_message, channel, content });
        false
    }

    /// Counts a message that goes to nobody.
    pub fn skip(&mut self) {
        self.clear();
        self.next_message += 1;
        self.has_discarded = true;
    }

    pub fn uncork(&mut self) {
        self.is_corked = false;
    }

    /// Whether any message has gone to nobody, in whole or in part, since this was last asked.
    pub fn take_has_discarded(&mut self) -> bool {
        std::mem::take(&mut self.has_discarded)
    }

    pub fn clear(&mut self) {
        self.has_discarded |= self.bytes > 0;
        (self.chunks, self.cutting, self.bytes) = (VecDeque::new(), None, 0);
    }

    #[inline]
    pub fn cut(&mut self) -> Option<Segment> {
        let (first_message, head, mut rest) = self.cutting.take().or_else(|| {
            let Chunk { first_message, channel, content } = self.chunks.pop_front()?;
            let (len, bundled) = (content.len(), content.is_bundle());
            let head = FragmentHead {
                channel,
                chunk: MessageIndex::of(first_message).wire(),
                len,
                offset: 0,
                bundled,
                rendezvous: false,
            };
            Some((first_message, head, content.into_bytes()))
        })?;
        let payload = rest.split_to(self.fragment_room.min(rest.len()));
        self.bytes -= payload.len();
        if rest.is_empty() {
            return Some(Segment { head, payload, completes: self.first_uncut() });
        }
        self.cutting = Some((
            first_message,
            FragmentHead { offset: head.offset + payload.len() as u32, ..head },
            rest,
        ));
        Some(Segment { head, payload, completes: first_message })
    }
}
