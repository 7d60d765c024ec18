//! The parts of a piece, for when a node has most of it.

use std::ops::{BitOrAssign, Range};

use serde::{Deserialize, Serialize};

use super::pieces::PIECE_BYTES;
use super::protocol::Digest;

/// A page, which is what disk images and databases change by.
const BLOCK_BYTES: usize = PIECE_BYTES / u64::BITS as usize;

/// Some of a piece's blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blocks(u64);

impl Blocks {
    /// Where they lie in a piece of this length.
    pub fn ranges(self, len: usize) -> impl Iterator<Item = Range<usize>> {
        let starts = (0..len).step_by(BLOCK_BYTES);
        let own = starts.filter(move |start| self.0 >> (start / BLOCK_BYTES) & 1 == 1);
        own.map(move |start| start..len.min(start + BLOCK_BYTES))
    }

    pub fn bytes(self, len: usize) -> usize {
        self.ranges(len).map(|range| range.len()).sum()
    }
}

impl BitOrAssign for Blocks {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

/// A piece's hash, and a short one of each block. Those are only hints.
#[derive(Debug, Serialize, Deserialize)]
pub struct BlockHashes {
    pub digest: Digest,
    blocks: Vec<[u8; 8]>,
}

impl BlockHashes {
    pub fn of(piece: &[u8]) -> Self {
        Self { digest: blake3::hash(piece).into(), blocks: short_hashes(piece).collect() }
    }

    /// The blocks in which `old` differs.
    pub fn differing(&self, old: &[u8]) -> Blocks {
        let pairs = short_hashes(old).zip(&self.blocks).enumerate();
        Blocks(pairs.fold(0, |set, (at, (old, new))| set | u64::from(old != *new) << at))
    }
}

fn short_hashes(piece: &[u8]) -> impl Iterator<Item = [u8; 8]> {
    let hash = |block| *blake3::hash(block).as_bytes().first_chunk().expect("a hash is longer");
    piece.chunks(BLOCK_BYTES).map(hash)
}
