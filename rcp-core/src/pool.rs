//! Buffers that are used again, so that the steady state neither allocates nor faults pages in.

use std::cell::RefCell;
use std::io::IoSlice;
use std::mem;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::Mutex;

use crate::defer::Deferrer;

const MIN_CAPACITY: usize = 128;
/// A trip to the pool costs more than filling a buffer of the smallest sizes, so each thread
/// caches a few of those.
const CACHED_SIZES: usize = 5;
const CACHED_PER_SIZE: usize = 8;
/// The factor by which a buffer grows. A bundle that outgrows one mostly goes on to its limit.
const GROWTH: usize = 16;
/// Past this many spare bytes, a buffer is kept only if its size has hardly any spares.
const SPARE_BYTES: usize = 16 << 20;
const SPARES_ALWAYS_KEPT: usize = 2;
/// The most that glibc takes from its heap. It maps anything larger anew.
const MAX_HEAP_BYTES: usize = 32 << 20;

thread_local! {
    static THREAD_CACHE: [RefCell<Vec<Loan>>; CACHED_SIZES] = const { [const { RefCell::new(Vec::new()) }; _] };
}

/// Capacities are powers of two, and this counts them from the least.
#[inline]
fn size_class(len: usize) -> usize {
    (usize::BITS - (len.saturating_sub(1) / MIN_CAPACITY).leading_zeros()) as usize
}

/// Zeroed memory takes as long as a copy, unless it is so large that it comes as untouched pages.
fn allocate(capacity: usize) -> Vec<u8> {
    if capacity > MAX_HEAP_BYTES { vec![0; capacity] } else { Vec::with_capacity(capacity) }
}

/// Lets `visit` see the thread's buffers of one size, if it keeps such.
#[inline(always)]
fn with_cached<T>(class: usize, visit: impl FnOnce(&mut Vec<Loan>) -> Option<T>) -> Option<T> {
    THREAD_CACHE.try_with(|sizes| visit(&mut sizes.get(class)?.borrow_mut())).ok()?
}

fn clear_thread_cache() {
    for class in 0..CACHED_SIZES {
        drop(with_cached(class, |kept| Some(mem::take(kept))));
    }
}

#[derive(Debug, Default)]
struct Spares {
    by_size: [Vec<Vec<u8>>; 32],
    bytes: usize,
}

/// A store of spare buffers. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Pool {
    spares: Arc<Mutex<Spares>>,
    deferrer: Deferrer,
}

impl Pool {
    pub(crate) fn new(deferrer: Deferrer) -> Self {
        Self { spares: Arc::default(), deferrer }
    }

    /// For freeing memory outside the driver's lock.
    pub(crate) fn deferrer(&self) -> &Deferrer {
        &self.deferrer
    }

    /// A buffer of `len` bytes, whose contents are left over from earlier use.
    #[inline(never)]
    pub(crate) fn take(&self, len: usize) -> Buffer {
        let mut buffer = self.reserve(len);
        if buffer.loan.memory.len() < len {
            buffer.loan.initialize();
        }
        buffer.len = len;
        buffer
    }

    /// An empty buffer with room for `len` bytes, to be filled by [`Buffer::write_at`]. New memory
    /// is not touched before then, so an announced length alone costs neither time nor pages.
    #[inline(always)]
    pub(crate) fn reserve(&self, len: usize) -> Buffer {
        let class = size_class(len);
        Buffer { loan: with_cached(class, Vec::pop).unwrap_or_else(|| self.lend(class)), len: 0 }
    }

    /// A copy of the joined `parts`.
    pub(crate) fn copy(&self, parts: &[IoSlice<'_>]) -> Bytes {
        let mut buffer = self.reserve(parts.iter().map(|part| part.len()).sum());
        parts.iter().for_each(|part| buffer.write_at(buffer.len, part));
        Bytes::from_owner(buffer)
    }

    /// Has the spare buffers given back to the allocator.
    pub(crate) fn trim(&self) {
        clear_thread_cache();
        self.deferrer.discard(mem::take(&mut *self.spares.lock()));
    }

    #[inline(never)]
    fn lend(&self, class: usize) -> Loan {
        let mut spares = self.spares.lock();
        let spare = spares.by_size[class].pop();
        spares.bytes -= spare.as_ref().map_or(0, Vec::capacity);
        drop(spares);
        let memory = spare.unwrap_or_else(|| allocate(MIN_CAPACITY << class));
        Loan { memory, home: Arc::downgrade(&self.spares) }
    }
}

/// A message's bytes, whose memory is used again once they are dropped.
#[derive(Debug)]
pub struct Buffer {
    loan: Loan,
    len: usize,
}

impl Buffer {
    /// Stores `bytes` from `offset` on, and lengthens the buffer if they reach past its end.
    #[inline(always)]
    pub(crate) fn write_at(&mut self, offset: usize, bytes: &[u8]) {
        let (memory, end) = (&mut self.loan.memory, offset + bytes.len());
        if let Some(target) = memory.get_mut(offset..end) {
            target.copy_from_slice(bytes);
        } else {
            memory.resize(offset, 0);
            memory.extend_from_slice(bytes);
        }
        self.len = self.len.max(end);
    }

    /// Lengthens the buffer and returns the new part. If it must move, it makes room to go
    /// on growing towards `final_len` bytes.
    #[inline(always)]
    pub(crate) fn grow(&mut self, more: usize, final_len: usize, pool: &Pool) -> &mut [u8] {
        let start = self.len;
        if start + more > self.loan.memory.len() {
            self.move_to(pool.take(final_len.min(GROWTH * (start + more))));
        }
        self.len = start + more;
        &mut self.loan.memory[start..self.len]
    }

    pub(crate) fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    #[cold]
    fn move_to(&mut self, mut larger: Self) {
        larger[..self.len].copy_from_slice(self);
        *self = larger;
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.loan.memory[..self.len]
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.loan.memory[..self.len]
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        with_cached(size_class(self.loan.memory.capacity()), |kept| {
            let is_wanted = kept.len() < CACHED_PER_SIZE && self.loan.home.strong_count() > 0;
            is_wanted.then(|| kept.push(mem::take(&mut self.loan)))
        });
    }
}

/// A short buffer that its user keeps for its next message, which is quicker than any pool.
#[derive(Debug, Default)]
pub(crate) struct Spare(Option<Buffer>);

impl Spare {
    /// Like [`Pool::take`].
    #[inline(always)]
    pub fn take(&mut self, len: usize, pool: &Pool) -> Buffer {
        match self.0.take_if(|spare| len <= spare.loan.memory.len()) {
            Some(mut spare) => {
                spare.len = len;
                spare
            }
            None => pool.take(len),
        }
    }

    #[inline(always)]
    pub fn keep(&mut self, buffer: Buffer) {
        if self.0.is_none() && buffer.loan.memory.capacity() < MIN_CAPACITY << CACHED_SIZES {
            self.0 = Some(buffer);
        }
    }
}

/// Memory that returns to its pool when dropped, if that is still there.
#[derive(Debug, Default)]
struct Loan {
    /// Its length is how much of it is initialized.
    memory: Vec<u8>,
    home: Weak<Mutex<Spares>>,
}

impl Loan {
    #[cold]
    fn initialize(&mut self) {
        self.memory.resize(self.memory.capacity(), 0);
    }
}

impl Drop for Loan {
    #[inline]
    fn drop(&mut self) {
        // It never waits: after a fork, the lock may belong to a thread that no longer exists.
        if let Some(home) = self.home.upgrade()
            && let Some(mut spares) = home.try_lock()
        {
            spares.take_if_wanted(&mut self.memory);
        }
    }
}

impl Spares {
    /// Memory that it does not take is freed after the pool's lock is released.
    fn take_if_wanted(&mut self, memory: &mut Vec<u8>) {
        let same_size = &mut self.by_size[size_class(memory.capacity())];
        if self.bytes + memory.capacity() <= SPARE_BYTES || same_size.len() < SPARES_ALWAYS_KEPT {
            self.bytes += memory.capacity();
            same_size.push(mem::take(memory));
        }
    }
}

impl Drop for Spares {
    fn drop(&mut self) {
        clear_thread_cache();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dropped_buffer_serves_the_next_of_its_size() {
        let pool = Pool::default();
        pool.take(10_000)[0] = 7;
        assert_eq!(pool.take(9_000)[0], 7);
        pool.trim();
        assert_eq!(pool.take(9_000)[0], 0);
    }

    #[test]
    fn a_thread_keeps_only_a_few_short_buffers() {
        let pool = Pool::default();
        drop((0..100).map(|_| pool.take(10)).collect::<Vec<_>>());
        assert_eq!(pool.spares.lock().bytes, (100 - CACHED_PER_SIZE) * MIN_CAPACITY);
    }

    #[test]
    fn dropping_a_buffer_does_not_wait_for_the_pool() {
        let pool = Pool::default();
        let (buffer, spares) = (pool.take(10_000), pool.spares.lock());
        drop(buffer);
        assert_eq!(spares.bytes, 0);
    }

    #[test]
    fn growing_keeps_the_contents() {
        let mut buffer = Pool::default().take(3);
        buffer.copy_from_slice(b"abc");
        buffer.grow(500, 4096, &Pool::default()).fill(b'x');
        assert_eq!((&buffer[..4], buffer.len()), (&b"abcx"[..], 503));
    }

    #[test]
    fn new_memory_is_touched_only_as_far_as_it_is_written() {
        let mut buffer = Pool::default().reserve(16 << 20);
        buffer.write_at(2, b"cd");
        buffer.write_at(0, b"ab");
        buffer.write_at(3, b"de");
        assert_eq!((&buffer[..], buffer.loan.memory.len()), (&b"abcde"[..], 5));
    }

    #[test]
    fn spare_memory_is_bounded() {
        let pool = Pool::default();
        drop((0..64).map(|_| pool.take(1 << 20)).collect::<Vec<_>>());
        assert_eq!(pool.spares.lock().bytes, SPARE_BYTES);
    }
}
