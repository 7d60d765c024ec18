//! One session as its streams share it: their numbers, their turns, and what they wait for.

use std::collections::VecDeque;
use std::mem;

use foldhash::HashMap;

use super::channels::{Channels, Priority, Table};
use super::deque::pop_front_if;
use super::id::StreamId;
use crate::send::Completion;
use crate::{Addr, Outcome, PeerId, Port, Time};

/// The ports that further streams go by: all that are neither privileged nor drawn by `:0`.
const FIRST_ALIAS: u32 = 1024;
const ALIASES: u32 = 32768 - FIRST_ALIAS;

#[derive(Debug)]
pub(super) struct Connection {
    session: PeerId,
    peer: Addr,
    completion: Completion,
    is_confirmed: bool,
    streams: HashMap<u32, StreamId>,
    /// How many streams this end has opened.
    opened: u64,
    /// Until then the listener is known to be there, and to have room.
    lease_ends: Time,
    /// The streams that have a segment to send, in the order of their turns.
    sendable: VecDeque<StreamId>,
    /// For each channel, the streams that wait for the chunk with this serial number to arrive.
    awaited: [VecDeque<(u64, StreamId)>; 2],
}

impl Connection {
    pub fn new(session: PeerId, peer: Addr, completion: Completion) -> Self {
        let (is_confirmed, streams, opened, lease_ends, sendable, awaited) = Default::default();
        Self {
            session,
            peer,
            completion,
            is_confirmed,
            streams,
            opened,
            lease_ends,
            sendable,
            awaited,
        }
    }

    #[inline]
    pub fn session(&self) -> PeerId {
        self.session
    }

    pub fn peer(&self) -> Addr {
        self.peer
    }

    /// Whether the peer has left the port at which it was called.
    pub fn has_moved(&self, table: &Table) -> bool {
        table.entries().get(self.session).is_some_and(|entry| entry.addr() != self.peer)
    }

    #[inline]
    pub fn channels<'a>(&self, table: &'a mut Table) -> Channels<'a> {
        Channels::new(table, self.session)
    }

    /// What has become of a chunk, now that the session has ended.
    pub fn outcome(&self, priority: Priority, serial: u64) -> Outcome {
        self.completion.outcome(priority.channel(), serial).unwrap_or(Outcome::InDoubt)
    }

    pub fn is_idle(&self) -> bool {
        self.streams.is_empty()
    }

    pub fn streams(&self) -> impl Iterator<Item = StreamId> {
        self.streams.values().copied()
    }

    #[inline]
    pub fn find(&self, number: u32) -> Option<StreamId> {
        self.streams.get(&number).copied()
    }

    pub fn insert(&mut self, number: u32, id: StreamId) {
        self.streams.insert(number, id);
    }

    pub fn remove(&mut self, number: u32) {
        self.streams.remove(&number);
    }

    /// The session is confirmed. The first time, returns the stream that it was opened for.
    #[inline]
    pub fn on_confirmed(&mut self) -> Option<StreamId> {
        (!mem::replace(&mut self.is_confirmed, true)).then(|| self.find(0))?
    }

    pub fn is_confirmed(&self) -> bool {
        self.is_confirmed
    }

    /// The number of this end's next stream, and the port that it proposes. The first has `own`.
    pub fn next_stream(&mut self, own: Port) -> (u32, Port) {
        while self.streams.contains_key(&(self.opened as u32)) {
            self.opened += 1;
        }
        let (is_first, number) = (self.opened == 0, self.opened as u32);
        self.opened += 1;
        // Ports in a row start far apart, so that a host's sessions seldom propose the same.
        let alias = FIRST_ALIAS + number.wrapping_add(u32::from(own.0) * 19_619) % ALIASES;
        (number, if is_first { own } else { Port(alias as u16) })
    }

    pub fn has_lease(&self, now: Time) -> bool {
        now < self.lease_ends
    }

    pub fn set_lease(&mut self, ends: Time) {
        self.lease_ends = ends;
    }

    pub fn has_sendable(&self) -> bool {
        !self.sendable.is_empty()
    }

    pub fn push_sendable(&mut self, id: StreamId) {
        self.sendable.push_back(id);
    }

    pub fn pop_sendable(&mut self) -> Option<StreamId> {
        self.sendable.pop_front()
    }

    /// The stream wants to know when all that the channel has now has arrived.
    pub fn await_ack(&mut self, priority: Priority, id: StreamId, channels: &Channels<'_>) {
        self.awaited[priority as usize].push_back((channels.newest(priority), id));
    }

    /// A stream for which that has happened.
    #[inline]
    pub fn poll_acked(&mut self, table: &mut Table) -> Option<StreamId> {
        let mut channels = self.channels(table);
        Priority::BOTH.into_iter().zip(&mut self.awaited).find_map(|(priority, awaited)| {
            Some(pop_front_if(awaited, |(serial, _)| channels.is_acked(priority, *serial))?.1)
        })
    }
}
