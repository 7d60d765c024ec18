//! Hashes of a piece's first bytes, by which a receiver finds it anywhere in an old file.

use serde::{Deserialize, Serialize};

/// How much of a piece an anchor covers, unless the piece is shorter.
pub const ANCHOR_BYTES: usize = 1024;
/// A gear hash depends on its last so many bytes alone.
pub const ROLLING_BYTES: usize = 64;

/// It is only a hint: a piece is used once all of it has the right BLAKE3 hash.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Anchor {
    pub rolling: u64,
    check: [u8; 8],
}

impl Anchor {
    /// That of a piece which starts with these bytes.
    pub fn of(start: &[u8]) -> Self {
        let mut hasher = gearhash::Hasher::default();
        hasher.update(&start[..start.len().min(ROLLING_BYTES)]);
        let check = *blake3::hash(start).as_bytes().first_chunk().expect("a hash is longer");
        Self { rolling: hasher.get_hash(), check }
    }
}

/// Each offset in `bytes`, with the rolling hash of an anchor that would start there.
pub fn rolling_hashes(bytes: &[u8]) -> impl Iterator<Item = (usize, u64)> {
    let mut hasher = gearhash::Hasher::default();
    let hashes = bytes.iter().map(move |&byte| {
        hasher.update(&[byte]);
        hasher.get_hash()
    });
    hashes.skip(ROLLING_BYTES - 1).enumerate()
}
