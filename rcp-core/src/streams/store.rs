//! A port's streams by their ids, and the totals that bound them.

use slab::Slab;

use super::id::StreamId;
use super::stream::Stream;
use crate::limits::BASE_CREDIT;
use crate::schedule::RunQueue;

/// A stream takes another write while it has less than this queued.
const STREAM_QUEUE_BYTES: usize = 4 << 20;
/// Once the port has this much queued, each stream is limited to the base credit.
const PORT_QUEUE_BYTES: usize = 256 << 20;

#[derive(Debug, Default)]
pub(super) struct Store {
    /// Boxed, so that what a crowd of streams took is given back.
    slab: Slab<Box<Stream>>,
    generation: u64,
    /// The places of those that something has happened to.
    changed: RunQueue<usize>,
    queued_bytes: usize,
}

impl Store {
    pub fn len(&self) -> usize {
        self.slab.len()
    }

    pub fn ids(&self) -> Vec<StreamId> {
        self.slab.iter().map(|(_, stream)| stream.id()).collect()
    }

    #[inline]
    pub fn get(&self, id: StreamId) -> Option<&Stream> {
        self.slab.get(id.place()).map(Box::as_ref).filter(|stream| stream.id() == id)
    }

    #[inline]
    pub fn get_mut(&mut self, id: StreamId) -> Option<&mut Stream> {
        self.slab.get_mut(id.place()).map(Box::as_mut).filter(|stream| stream.id() == id)
    }

    /// Whichever stream has this place now.
    pub fn id_at(&self, place: usize) -> Option<StreamId> {
        self.slab.get(place).map(|stream| stream.id())
    }

    pub fn insert(&mut self, make: impl FnOnce(StreamId) -> Stream) -> StreamId {
        self.generation += 1;
        let id = StreamId::new(self.slab.vacant_key(), self.generation);
        self.slab.insert(Box::new(make(id)));
        id
    }

    /// Removes a stream if it has ended and the application has done with it.
    pub fn remove_if_done(&mut self, id: StreamId) -> Option<Box<Stream>> {
        self.get(id).filter(|stream| stream.ending().is_some() && !stream.is_held())?;
        Some(self.slab.remove(id.place()))
    }

    #[inline]
    pub fn mark_changed(&mut self, id: StreamId) {
        self.changed.push(id.place());
    }

    #[inline]
    pub fn poll_changed(&mut self) -> Option<StreamId> {
        let held = |place| self.slab.get(place).filter(|it| it.is_held()).map(|it| it.id());
        std::iter::from_fn(|| self.changed.pop()).find_map(held)
    }

    /// Whether the stream's queue takes another write.
    #[inline]
    pub fn has_room(&self, stream: &Stream) -> bool {
        let queued = stream.outgoing.queued_bytes();
        queued < BASE_CREDIT as usize
            || (queued < STREAM_QUEUE_BYTES && self.queued_bytes < PORT_QUEUE_BYTES)
    }

    pub fn on_queued(&mut self, len: usize) {
        self.queued_bytes += len;
    }

    pub fn on_dequeued(&mut self, len: usize) {
        self.queued_bytes -= len;
    }
}
