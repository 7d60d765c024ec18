//! Buffers that are used again, so that the steady state neither allocates nor faults pages in.

use std::cell::RefCell;
use std::mem;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

const MIN_CAPACITY: usize = 128;
/// A trip to the pool costs more than filling a buffer of the smallest sizes, so each thread
/// keeps a few of those at hand.
const SIZES_AT_HAND: usize = 5;
const KEPT_AT_HAND: usize = 8;
/// Large, because a bundle that grows at all mostly grows to the full.
const GROWTH: usize = 16;
/// Past this many spare bytes, a buffer is kept only if its size has hardly any spares.
const SPARE_BYTES: usize = 16 << 20;
const SPARES_ALWAYS_KEPT: usize = 2;

thread_local! {
    static AT_HAND: [RefCell<Vec<Loan>>; SIZES_AT_HAND] = const { [const { RefCell::new(Vec::new()) }; _] };
}

/// Capacities are powers of two, and this counts them from the least.
#[inline]
fn size_class(len: usize) -> usize {
    (usize::BITS - (len.saturating_sub(1) / MIN_CAPACITY).leading_zeros()) as usize
}

/// Lets `visit` see the thread's buffers of one size, if it keeps such.
#[inline]
fn at_hand<T>(class: usize, visit: impl FnOnce(&mut Vec<Loan>) -> Option<T>) -> Option<T> {
    AT_HAND.try_with(|sizes| visit(&mut sizes.get(class)?.borrow_mut())).ok()?
}

fn empty_hand() {
    for class in 0..SIZES_AT_HAND {
        drop(at_hand(class, |kept| Some(mem::take(kept))));
    }
}

#[derive(Debug, Default)]
struct Spares {
    by_size: [Vec<Box<[u8]>>; 32],
    bytes: usize,
}

/// A store of spare buffers. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Pool(Arc<Mutex<Spares>>);

impl Pool {
    /// A buffer of `len` bytes, whose contents are left over from earlier use.
    #[inline]
    pub(crate) fn take(&self, len: usize) -> Buffer {
        let class = size_class(len);
        Buffer { loan: at_hand(class, Vec::pop).unwrap_or_else(|| self.lend(class)), len }
    }

    fn lend(&self, class: usize) -> Loan {
        let mut spares = self.0.lock();
        let spare = spares.by_size[class].pop();
        spares.bytes -= spare.as_ref().map_or(0, |spare| spare.len());
        drop(spares);
        // Zeroed pages are mapped when first written, so an announced length alone costs nothing.
        let memory = spare.unwrap_or_else(|| vec![0; MIN_CAPACITY << class].into());
        Loan { memory, home: Arc::downgrade(&self.0) }
    }

    /// Gives the spare buffers back to the allocator.
    pub(crate) fn trim(&self) {
        empty_hand();
        let _freed_outside_the_lock = mem::take(&mut *self.0.lock());
    }
}

/// A message's bytes, whose memory is used again once they are dropped.
#[derive(Debug)]
pub struct Buffer {
    loan: Loan,
    len: usize,
}

impl Buffer {
    /// Lengthens the buffer and returns the new part. If it must move, it makes room to go
    /// on growing towards `final_len` bytes.
    #[inline]
    pub(crate) fn grow(&mut self, more: usize, final_len: usize, pool: &Pool) -> &mut [u8] {
        let start = self.len;
        if start + more > self.loan.memory.len() {
            self.move_to(pool.take(final_len.min(GROWTH * (start + more))));
        }
        self.len = start + more;
        &mut self.loan.memory[start..self.len]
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
        at_hand(size_class(self.loan.memory.len()), |kept| {
            let is_wanted = kept.len() < KEPT_AT_HAND && self.loan.home.strong_count() > 0;
            is_wanted.then(|| kept.push(mem::take(&mut self.loan)))
        });
    }
}

/// Memory that returns to its pool when dropped, if that is still there.
#[derive(Debug, Default)]
struct Loan {
    memory: Box<[u8]>,
    home: Weak<Mutex<Spares>>,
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
    /// What it leaves is freed outside the lock.
    fn take_if_wanted(&mut self, memory: &mut Box<[u8]>) {
        let same_size = &mut self.by_size[size_class(memory.len())];
        if self.bytes + memory.len() <= SPARE_BYTES || same_size.len() < SPARES_ALWAYS_KEPT {
            self.bytes += memory.len();
            same_size.push(mem::take(memory));
        }
    }
}

impl Drop for Spares {
    fn drop(&mut self) {
        empty_hand();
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
        assert_eq!(pool.0.lock().bytes, (100 - KEPT_AT_HAND) * MIN_CAPACITY);
    }

    #[test]
    fn dropping_a_buffer_does_not_wait_for_the_pool() {
        let pool = Pool::default();
        let (buffer, spares) = (pool.take(10_000), pool.0.lock());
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
    fn spare_memory_is_bounded() {
        let pool = Pool::default();
        drop((0..64).map(|_| pool.take(1 << 20)).collect::<Vec<_>>());
        assert_eq!(pool.0.lock().bytes, SPARE_BYTES);
    }
}
