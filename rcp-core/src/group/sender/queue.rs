//! A group's messages that have yet to be cut into segments.

use std::collections::VecDeque;

use bytes::Bytes;

use crate::send::{Content, pack_limit};
use crate::sequence::MessageIndex;
use crate::wire::SliceHead;
use crate::{Channel, Message, Pool};

#[derive(Debug)]
struct Parcel {
    first_message: u64,
    channel: Channel,
    content: Content,
}

/// One slice of a parcel, as the group numbers and repairs it.
#[derive(Debug)]
pub(super) struct Segment {
    pub head: SliceHead,
    pub payload: Bytes,
    /// The first message that needs a later segment than this.
    pub completes: u64,
}

#[derive(Debug)]
pub(super) struct Queue {
    parcels: VecDeque<Parcel>,
    /// What is left of the parcel that is being cut, with the index of its first message.
    cutting: Option<(u64, SliceHead, Bytes)>,
    next_message: u64,
    bytes: usize,
    /// The most payload in a segment.
    slice_room: usize,
    pack_limit: usize,
    is_holding: bool,
    has_discarded: bool,
}

impl Queue {
    pub fn new(slice_room: usize) -> Self {
        Self {
            parcels: VecDeque::new(),
            cutting: None,
            next_message: 0,
            bytes: 0,
            slice_room,
            pack_limit: pack_limit(slice_room),
            is_holding: false,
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
        self.parcels.front().map_or(self.next_message, |parcel| parcel.first_message)
    }

    /// The first message from which on none has been cut, and none is longer than `max_message`.
    pub fn first_for_joiner(&self, max_message: usize) -> u64 {
        let fits = |parcel: &&Parcel| parcel.content.len() as usize <= max_message;
        let oldest_fitting = self.parcels.iter().rev().take_while(fits).last();
        oldest_fitting.map_or(self.next_message, |parcel| parcel.first_message)
    }

    /// Whether a segment can be cut. The last pack cannot while it is held.
    pub fn is_ready(&self) -> bool {
        let held = usize::from(
            self.is_holding && self.parcels.back().is_some_and(|last| last.content.is_pack()),
        );
        self.cutting.is_some() || self.parcels.len() > held
    }

    pub fn set_slice_room(&mut self, slice_room: usize) {
        (self.slice_room, self.pack_limit) = (slice_room, pack_limit(slice_room));
    }

    /// Returns whether the message joined a pack that was held already.
    #[inline]
    pub fn push(
        &mut self,
        channel: Channel,
        message: Message<'_>,
        hold: bool,
        pool: &Pool,
    ) -> bool {
        let (first_message, packed) = (self.next_message, message.is_packed());
        let was_holding = std::mem::replace(&mut self.is_holding, hold);
        self.next_message += 1;
        if let Some(last) = self.parcels.back_mut().filter(|last| packed && last.channel == channel)
        {
            let before = last.content.len();
            if last.content.append(&message, self.pack_limit, pool) {
                self.bytes += (last.content.len() - before) as usize;
                return was_holding && hold;
            }
        }
        let content = Content::new(message, packed, pool);
        self.bytes += content.len() as usize;
        self.parcels.push_back(Parcel { first_message, channel, content });
        false
    }

    /// Counts a message that goes to nobody.
    pub fn skip(&mut self) {
        self.clear();
        self.next_message += 1;
        self.has_discarded = true;
    }

    pub fn release(&mut self) {
        self.is_holding = false;
    }

    /// Whether any message has gone to nobody, in whole or in part, since this was last asked.
    pub fn take_has_discarded(&mut self) -> bool {
        std::mem::take(&mut self.has_discarded)
    }

    pub fn clear(&mut self) {
        self.has_discarded |= self.bytes > 0;
        (self.parcels, self.cutting, self.bytes) = (VecDeque::new(), None, 0);
    }

    #[inline]
    pub fn cut(&mut self) -> Option<Segment> {
        let (first_message, head, mut rest) = self.cutting.take().or_else(|| {
            let Parcel { first_message, channel, content } = self.parcels.pop_front()?;
            let (len, packed) = (content.len(), content.is_pack());
            let head = SliceHead {
                channel,
                parcel: MessageIndex::of(first_message).wire(),
                len,
                offset: 0,
                packed,
                admitted: false,
            };
            Some((first_message, head, content.into_bytes()))
        })?;
        let payload = rest.split_to(self.slice_room.min(rest.len()));
        self.bytes -= payload.len();
        if rest.is_empty() {
            return Some(Segment { head, payload, completes: self.first_uncut() });
        }
        self.cutting = Some((
            first_message,
            SliceHead { offset: head.offset + payload.len() as u32, ..head },
            rest,
        ));
        Some(Segment { head, payload, completes: first_message })
    }
}
