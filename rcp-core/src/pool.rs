//! Buffers that are used again, so that the steady state neither allocates nor faults pages in.

use std::mem;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use parking_lot::Mutex;

/// A buffer this short lies in its handle, since a trip to the pool would cost more than its use.
const INLINE_CAPACITY: usize = 96;
/// Large, because a pack that grows at all mostly grows to the full.
const GROWTH: usize = 16;
/// Past this many spare bytes, a buffer is kept only if its size has hardly any spares.
const SPARE_BYTES: usize = 16 << 20;
const SPARES_ALWAYS_KEPT: usize = 2;

#[derive(Debug, Default)]
struct Spares {
    /// Indexed by the binary logarithm of the capacity.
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
        let memory = if len <= INLINE_CAPACITY {
            Memory::Inline([0; _])
        } else {
            Memory::Lent(self.lend(len))
        };
        Buffer { memory, len }
    }

    fn lend(&self, len: usize) -> Loan {
        let capacity = len.next_power_of_two();
        let mut spares = self.0.lock();
        let spare = spares.by_size[capacity.ilog2() as usize].pop();
        spares.bytes -= spare.as_ref().map_or(0, |spare| spare.len());
        drop(spares);
        // Zeroed pages are mapped when first written, so an announced length alone costs nothing.
        let memory = spare.unwrap_or_else(|| vec![0; capacity].into());
        Loan { memory, pool: self.clone() }
    }

    /// Gives the spare buffers back to the allocator.
    pub(crate) fn trim(&self) {
        let _freed_outside_the_lock = mem::take(&mut *self.0.lock());
    }
}

/// A message's bytes, which return to their [`Pool`] when dropped.
#[derive(Debug)]
pub struct Buffer {
    memory: Memory,
    len: usize,
}

#[derive(Debug)]
enum Memory {
    Inline([u8; INLINE_CAPACITY]),
    Lent(Loan),
}

#[derive(Debug)]
struct Loan {
    memory: Box<[u8]>,
    pool: Pool,
}

impl Memory {
    #[inline]
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Inline(bytes) => bytes,
            Self::Lent(loan) => &loan.memory,
        }
    }

    #[inline]
    fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Inline(bytes) => bytes,
            Self::Lent(loan) => &mut loan.memory,
        }
    }
}

impl Buffer {
    /// Lengthens the buffer and returns the new part. If it must move, it makes room to go
    /// on growing towards `final_len` bytes.
    #[inline]
    pub(crate) fn grow(&mut self, more: usize, final_len: usize, pool: &Pool) -> &mut [u8] {
        let start = self.len;
        if start + more > self.memory.bytes().len() {
            let mut larger = pool.take(final_len.min(GROWTH * (start + more)));
            larger[..start].copy_from_slice(self);
            *self = larger;
        }
        self.len = start + more;
        &mut self.memory.bytes_mut()[start..self.len]
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.memory.bytes()[..self.len]
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory.bytes_mut()[..self.len]
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let spares = &mut *self.pool.0.lock();
        let capacity = self.memory.len();
        let same_size = &mut spares.by_size[capacity.ilog2() as usize];
        if spares.bytes + capacity <= SPARE_BYTES || same_size.len() < SPARES_ALWAYS_KEPT {
            spares.bytes += capacity;
            same_size.push(mem::take(&mut self.memory));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dropped_buffer_serves_the_next_of_its_size() {
        let pool = Pool::default();
        pool.take(1000)[0] = 7;
        assert_eq!(pool.take(600)[0], 7);
        pool.trim();
        assert_eq!(pool.take(600)[0], 0);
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
