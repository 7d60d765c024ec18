//! What waits for a member's application: the chunks of all flows, and the errors between them.

use std::collections::VecDeque;

use super::flow::Sink;
use crate::receive::{Chunk, Inbox};
use crate::sequence::MessageIndex;
use crate::{Addr, Body, Cause, Pool};

/// A member follows no new sender while this many ended flows have left something unread.
const MAX_UNREAD_ENDINGS: usize = 256;

/// Where a message comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    /// The sender's own port.
    pub sender: Addr,
    /// How many messages it had sent before this one.
    pub index: u64,
}

/// Why a sender's messages stop here, before their end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interruption {
    /// It has dropped this member, which may rejoin.
    Dropped(Addr),
    /// Its session has ended.
    Lost(Addr, Cause),
}

/// What a member's application is to see next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// A message of this length.
    Message(usize),
    /// An error.
    Interruption(Interruption),
}

/// Tells one flow's chunks from those of all others, its sender's earlier ones included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Serial(u64);

/// A chunk of which the last message has been read.
#[derive(Clone, Copy, Debug)]
pub(super) struct Consumed {
    pub flow: Serial,
    pub len: u32,
}

#[derive(Debug)]
struct Ending {
    after_chunks: u64,
    /// None for a flow that ended cleanly, which only counts towards the bound.
    interruption: Option<Interruption>,
}

#[derive(Debug, Default)]
pub(super) struct Deliveries {
    inbox: Inbox<(Serial, Origin)>,
    pushed: u64,
    popped: u64,
    endings: VecDeque<Ending>,
    last_serial: Serial,
}

impl Deliveries {
    pub fn has_room_for_a_flow(&self) -> bool {
        self.endings.len() < MAX_UNREAD_ENDINGS
    }

    pub fn begin_flow(&mut self) -> Serial {
        self.last_serial.0 += 1;
        self.last_serial
    }

    /// Where a flow puts its chunks.
    pub fn sink<'a>(
        &'a mut self,
        flow: Serial,
        sender: Addr,
        pool: &'a Pool,
    ) -> Sink<'a, impl FnMut(MessageIndex, Chunk)> {
        let deliver = move |index: MessageIndex, chunk| {
            self.pushed += 1;
            self.inbox.push((flow, Origin { sender, index: index.count() }), chunk);
        };
        Sink { pool, deliver }
    }

    pub fn end_flow(&mut self, interruption: Option<Interruption>) {
        self.endings.push_back(Ending { after_chunks: self.pushed, interruption });
        self.skip_clean_endings();
    }

    #[inline]
    pub fn peek(&self) -> Option<Next> {
        match self.reached_ending().and_then(|ending| ending.interruption) {
            Some(interruption) => Some(Next::Interruption(interruption)),
            None => self.inbox.peek().map(|message| Next::Message(message.len())),
        }
    }

    pub fn skip_interruption(&mut self) {
        if self.reached_ending().is_some() {
            self.endings.pop_front();
            self.skip_clean_endings();
        }
    }

    /// Hands the next message to `take`.
    #[inline]
    pub fn pop<T>(
        &mut self,
        take: impl FnOnce(Body<'_>, Origin) -> T,
    ) -> Option<(T, Option<Consumed>)> {
        let (taken, finished) = self.inbox.pop(|(_, next_in_chunk), _, body| {
            let origin = *next_in_chunk;
            next_in_chunk.index += 1;
            take(body, origin)
        })?;
        let Some(((flow, _), charge)) = finished else { return Some((taken, None)) };
        self.popped += 1;
        self.skip_clean_endings();
        Some((taken, Some(Consumed { flow, len: charge.len })))
    }

    #[inline]
    fn reached_ending(&self) -> Option<&Ending> {
        self.endings.front().filter(|ending| ending.after_chunks <= self.popped)
    }

    #[inline]
    fn skip_clean_endings(&mut self) {
        while self.reached_ending().is_some_and(|ending| ending.interruption.is_none()) {
            self.endings.pop_front();
        }
    }
}
