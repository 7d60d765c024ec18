//! The rings through which an `AF_XDP` socket and the kernel pass buffers.

use std::io;
use std::marker::PhantomData;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, Release};

use libc::xdp_ring_offset;

use crate::os::mapping::Mapping;

/// Our end of a ring of plain `T`s. It is used either to push or to pop, never both.
#[derive(Debug)]
pub(super) struct Ring<T> {
    memory: Mapping,
    producer: usize,
    consumer: usize,
    entries: usize,
    /// A power of two.
    capacity: u32,
    /// How many entries we have pushed or popped.
    position: u32,
    entry: PhantomData<T>,
}

impl<T: Copy> Ring<T> {
    /// Maps the ring that the kernel keeps at `page_offset` of the socket.
    pub(super) fn map(
        socket: impl AsFd,
        page_offset: u64,
        layout: xdp_ring_offset,
        capacity: u32,
    ) -> io::Result<Self> {
        let entries = layout.desc as usize;
        let len = entries + capacity as usize * size_of::<T>();
        Ok(Self {
            memory: Mapping::shared(socket, page_offset, len)?,
            producer: layout.producer as usize,
            consumer: layout.consumer as usize,
            entries,
            capacity,
            position: 0,
            entry: PhantomData,
        })
    }

    /// Adds an entry, for the kernel to see at [`Self::publish`]. A ring never fills, because it
    /// has room for every buffer.
    #[inline]
    pub(super) fn push(&mut self, entry: T) {
        // SAFETY: the place is aligned and in the mapping, and the kernel has finished with it.
        unsafe { self.advance().write(entry) };
    }

    #[inline]
    pub(super) fn publish(&self) {
        self.memory.word(self.producer).store(self.position, Release);
    }

    /// How many pushed entries the kernel has yet to take.
    #[inline]
    pub(super) fn untaken(&self) -> u32 {
        self.position.wrapping_sub(self.memory.word(self.consumer).load(Acquire))
    }

    /// Takes up to `limit` of the entries that the kernel has published.
    #[inline]
    pub(super) fn pop(&mut self, limit: usize, mut take: impl FnMut(T)) -> usize {
        self.memory.prefetch(self.offset());
        let waiting = self.memory.word(self.producer).load(Acquire).wrapping_sub(self.position);
        let count = limit.min(waiting as usize);
        for _ in 0..count {
            // SAFETY: the kernel has written the entry, and leaves it until we release it.
            take(unsafe { self.advance().read() });
        }
        if count > 0 {
            self.memory.word(self.consumer).store(self.position, Release);
        }
        count
    }

    /// The entry that was pushed a whole lap ago.
    #[inline]
    pub(super) fn oldest(&self) -> T {
        // SAFETY: the place is aligned and in the mapping, and only we write to it.
        unsafe { self.place().read() }
    }

    fn advance(&mut self) -> *mut T {
        let place = self.place();
        self.position = self.position.wrapping_add(1);
        place
    }

    fn place(&self) -> *mut T {
        self.memory.at(self.offset(), size_of::<T>()).cast()
    }

    fn offset(&self) -> usize {
        self.entries + (self.position & (self.capacity - 1)) as usize * size_of::<T>()
    }
}
