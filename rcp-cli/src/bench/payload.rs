//! Payloads that never repeat, and cost next to nothing to make and to check.
//!
//! They are cut from one endless sequence of 64-bit words, in which word `k` is `k * STEP`.
//! Message `i` starts at word `i`. So making one more message takes one more word, whatever its
//! size, and checking takes no second copy to compare with.

use std::ops::Deref;

use bytes::Bytes;
use multiversion::multiversion;

/// The unit in which payloads may be cut without spoiling [`is_whole`].
pub(super) const WORD: usize = size_of::<u64>();
/// Odd, so that no word comes twice, and dense, so that every byte of a word changes.
const STEP: u64 = 0x9e37_79b9_7f4a_7c15;
const MESSAGES_PER_POOL: usize = 4096;
/// Below this size, copying a message is cheaper than sharing it.
const SHARED_FROM_BYTES: usize = 4096;

/// One message, which can be shared with the transport or read as a slice.
#[derive(Clone, Copy)]
pub(super) struct Payload<'a> {
    pool: &'a Bytes,
    bytes: &'a [u8],
}

impl Payload<'_> {
    pub(super) fn is_worth_sharing(self) -> bool {
        self.bytes.len() >= SHARED_FROM_BYTES
    }

    /// The same bytes, for a transport that sends them without a copy.
    pub(super) fn shared(self) -> Bytes {
        self.pool.slice_ref(self.bytes)
    }
}

impl Deref for Payload<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.bytes
    }
}

/// The messages of one run, in order.
pub(super) struct Payloads {
    size: usize,
    pool: Bytes,
    index: u64,
}

impl Payloads {
    pub(super) fn new(size: usize) -> Self {
        Self { size, pool: pool(0, size), index: 0 }
    }

    pub(super) fn size(&self) -> usize {
        self.size
    }

    #[inline]
    pub(super) fn next(&mut self) -> Payload<'_> {
        let place = (self.index % MESSAGES_PER_POOL as u64) as usize;
        if place == 0 && self.index > 0 {
            self.pool = pool(self.index, self.size);
        }
        self.index += 1;
        Payload { pool: &self.pool, bytes: &self.pool[place * WORD..][..self.size] }
    }
}

fn pool(first: u64, size: usize) -> Bytes {
    let mut words = vec![[0; WORD]; size.div_ceil(WORD) + MESSAGES_PER_POOL];
    let mut value = first.wrapping_mul(STEP);
    for word in &mut words {
        *word = value.to_le_bytes();
        value = value.wrapping_add(STEP);
    }
    words.into_flattened().into()
}

/// Whether `bytes` are the start of message number `index`.
#[inline]
pub(super) fn is_message(bytes: &[u8], index: u64) -> bool {
    continues_from(bytes, index.wrapping_mul(STEP))
}

/// Whether `bytes` are an unbroken piece of any message, starting at a word.
#[inline]
pub(super) fn is_whole(bytes: &[u8]) -> bool {
    bytes.first_chunk().is_none_or(|first| continues_from(bytes, u64::from_le_bytes(*first)))
}

/// With only the instructions that every x86-64 has, this would take longer than shared memory does.
#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn continues_from(bytes: &[u8], first: u64) -> bool {
    let mut expected = first;
    let (words, rest) = bytes.as_chunks::<WORD>();
    // Without an early exit the compiler turns this into vector instructions.
    let mut difference = 0;
    for word in words {
        difference |= u64::from_le_bytes(*word) ^ expected;
        expected = expected.wrapping_add(STEP);
    }
    difference == 0 && rest.iter().zip(expected.to_le_bytes()).all(|(got, want)| *got == want)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn messages_never_repeat_and_each_is_recognised() {
        let mut payloads = Payloads::new(13);
        let mut seen = HashSet::new();
        for index in 0..3 * MESSAGES_PER_POOL as u64 {
            let payload = payloads.next();
            assert!(is_message(&payload, index) && !is_message(&payload, index + 1));
            assert!(seen.insert(payload.shared()));
        }
    }

    #[test]
    fn any_flipped_bit_is_noticed() {
        let mut message = Payloads::new(77).next().to_vec();
        assert!(is_whole(&message) && is_whole(&message[2 * WORD..]));
        for bit in 0..message.len() * 8 {
            message[bit / 8] ^= 1 << (bit % 8);
            assert!(!is_message(&message, 0) && !is_whole(&message), "bit {bit}");
            message[bit / 8] ^= 1 << (bit % 8);
        }
    }

    #[test]
    fn swapped_pieces_are_noticed() {
        let mut message = Payloads::new(4096).next().to_vec();
        message[1024..3072].rotate_left(1024);
        assert!(!is_whole(&message));
    }
}
