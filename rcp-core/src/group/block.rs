//! Parity is computed over blocks of consecutive segments. A segment's place in its block is its
//! *column*, and a set of columns is a `u64` with one bit for each.

use crate::sequence::SegmentNumber;

/// How many segments a block has. Each block starts at a multiple of this.
pub(super) const BLOCK: u64 = 64;

pub(super) trait InBlock {
    /// The first segment of this one's block.
    fn block(self) -> Self;

    /// For the block that starts here, the columns of the segments below `end`.
    fn columns_below(self, end: Self) -> u64;
}

impl InBlock for SegmentNumber {
    #[inline]
    fn block(self) -> Self {
        Self(self.0 - self.0 % BLOCK)
    }

    #[inline]
    fn columns_below(self, end: Self) -> u64 {
        !u64::MAX.unbounded_shl((end - self).min(BLOCK) as u32)
    }
}

/// The columns in a set, lowest first.
pub(super) fn columns(mut bits: u64) -> impl Iterator<Item = u8> {
    std::iter::from_fn(move || {
        let column = (bits != 0).then(|| bits.trailing_zeros() as u8)?;
        bits &= bits - 1;
        Some(column)
    })
}
