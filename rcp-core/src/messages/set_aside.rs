//! Messages that were too long for the application's buffer, kept out of other messages' way.

use std::collections::VecDeque;

use super::peer::Source;
use crate::receive::{Chunk, Inbox};
use crate::{Channel, PeerId, Settings};

/// Each receive looks through them.
const MAX_QUEUES: usize = 256;

/// One such message, and those that must follow it on its channel.
#[derive(Debug)]
struct Queue {
    peer: PeerId,
    channel: Channel,
    /// The longest buffer that it has been reported not to fit.
    room: usize,
    chunks: Vec<(Source, Chunk)>,
}

#[derive(Debug, Default)]
pub(super) struct SetAside {
    /// The oldest first.
    queues: VecDeque<Queue>,
    bytes: usize,
}

impl SetAside {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    /// Whether some have not been offered a buffer as long as this.
    pub fn has_any_for(&self, room: usize) -> bool {
        self.queues.iter().any(|queue| room > queue.room)
    }

    pub fn chunks_of(&self, peer: PeerId) -> usize {
        self.queues.iter().filter(|it| it.peer == peer).map(|it| it.chunks.len()).sum()
    }

    /// Takes the inbox's next message, which does not fit `room`.
    pub fn add(&mut self, inbox: &mut Inbox<Source>, room: usize) {
        if let Some((&(peer, _), channel)) = inbox.front() {
            self.queues.push_back(Queue { peer, channel, room, chunks: Vec::new() });
            self.take_front(inbox, self.queues.len() - 1);
        }
    }

    /// Puts the message that a buffer of this length should get next at the front of the inbox.
    pub fn arrange(&mut self, inbox: &mut Inbox<Source>, room: usize) {
        if let Some(index) = self.queues.iter().position(|queue| room > queue.room) {
            let chunks = self.remove(index);
            return chunks.into_iter().rev().for_each(|(from, chunk)| inbox.put_back(from, chunk));
        }
        while let Some((&(peer, _), channel)) = inbox.front()
            && channel != Channel::UNORDERED
            && let Some(index) =
                self.queues.iter().position(|it| (it.peer, it.channel) == (peer, channel))
        {
            self.take_front(inbox, index);
        }
    }

    /// The peer that must give way, if these messages hold more of the port's places or memory than
    /// the others can spare.
    pub fn peer_to_evict(&self, settings: &Settings) -> Option<PeerId> {
        let is_over = self.queues.len() > MAX_QUEUES.min(settings.max_peers / 2)
            || self.bytes > settings.max_message.max(64 << 20);
        self.queues.front().filter(|_| is_over && self.queues.len() > 1).map(|queue| queue.peer)
    }

    /// Takes out the chunks of the chosen peers.
    pub fn extract(&mut self, is_chosen: impl Fn(Source) -> bool) -> Vec<(Source, Chunk)> {
        let mut chunks = Vec::new();
        while let Some(index) = self.queues.iter().position(|it| is_chosen(it.chunks[0].0)) {
            chunks.extend(self.remove(index));
        }
        chunks
    }

    fn take_front(&mut self, inbox: &mut Inbox<Source>, index: usize) {
        if let Some((from, chunk)) = inbox.pop_chunk() {
            self.bytes += chunk.charge().len as usize;
            self.queues[index].chunks.push((from, chunk));
        }
    }

    fn remove(&mut self, index: usize) -> Vec<(Source, Chunk)> {
        let chunks = self.queues.remove(index).map(|queue| queue.chunks).unwrap_or_default();
        self.bytes -= chunks.iter().map(|(_, chunk)| chunk.charge().len as usize).sum::<usize>();
        chunks
    }
}
