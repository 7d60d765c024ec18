//! A chunk of which some fragments have come.

use std::ops::Range;

use crate::{Buffer, DropReason, Pool};

#[derive(Debug)]
pub(crate) struct Partial {
    buffer: Buffer,
    len: u32,
    /// Everything below this has come.
    prefix: u32,
    /// What has come beyond the prefix: sorted, and never touching.
    ranges: Vec<Range<u32>>,
}

impl Partial {
    #[inline]
    pub fn new(len: u32, pool: &Pool) -> Self {
        Self { buffer: pool.reserve(len as usize), len, prefix: 0, ranges: Vec::new() }
    }

    pub fn len(&self) -> u32 {
        self.len
    }

    /// Stores a fragment, which must lie inside the chunk.
    #[inline]
    pub fn write(&mut self, offset: u32, bytes: &[u8]) -> Result<(), DropReason> {
        let mut range = offset..offset + bytes.len() as u32;
        // No honest sender makes this many gaps, and each costs memory and time.
        if offset > self.prefix && self.ranges.len() > (8 + self.len as usize / 256).min(8192) {
            return Err(DropReason::NoRoom);
        }
        self.buffer.write_at(offset as usize, bytes);
        if offset == self.prefix && self.ranges.is_empty() {
            self.prefix = range.end;
            return Ok(());
        }
        let first = self.ranges.partition_point(|other| other.end < range.start);
        let after = self.ranges.partition_point(|other| other.start <= range.end);
        if first < after {
            range = range.start.min(self.ranges[first].start)
                ..range.end.max(self.ranges[after - 1].end);
            self.ranges.drain(first..after);
        }
        if range.start <= self.prefix {
            self.prefix = self.prefix.max(range.end);
        } else {
            self.ranges.insert(first, range);
        }
        Ok(())
    }

    pub fn is_whole(&self) -> bool {
        self.prefix == self.len()
    }

    pub fn into_buffer(self) -> Buffer {
        self.buffer
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_fragments_in_any_order_make_it_whole_exactly_when_they_cover_it() {
        for seed in 0..500 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let message: Vec<u8> = (0..60).map(|_| rng.u8(..)).collect();
            let (mut partial, mut covered) = (Partial::new(60, &Pool::default()), [false; 60]);
            while covered.contains(&false) {
                assert!(!partial.is_whole(), "seed {seed}");
                let start = rng.usize(..60);
                let range = start..(start + rng.usize(1..12)).min(60);
                if partial.write(start as u32, &message[range.clone()]).is_ok() {
                    covered[range].fill(true);
                }
            }
            assert!(partial.is_whole(), "seed {seed}");
            assert_eq!(*partial.into_buffer(), message, "seed {seed}");
        }
    }
}
