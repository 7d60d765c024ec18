//! Notices a source that changes while its stamp does not.
//!
//! The whole file is read once before any of it is used, and every later reading must agree with
//! that one. Bytes that were the same both times are the file's state between them.

use std::fs::File;
use std::hash::BuildHasher;
use std::io;
use std::os::unix::fs::FileExt;

use foldhash::quality::RandomState;

use crate::cast::pieces::Piece;

/// A quick hash of each piece of one file. It guards against accidents, not against an attacker.
pub struct Fingerprints {
    hasher: RandomState,
    of_pieces: Box<[u64]>,
}

impl Fingerprints {
    pub fn take(file: &File, pieces: impl Iterator<Item = Piece>) -> io::Result<Self> {
        let (hasher, mut buffer) = (RandomState::default(), Vec::new());
        let hashes = pieces.map(|piece| {
            buffer.resize(piece.len, 0);
            file.read_exact_at(&mut buffer, piece.offset).map(|()| hasher.hash_one(&buffer[..]))
        });
        Ok(Self { of_pieces: hashes.collect::<io::Result<_>>()?, hasher })
    }

    /// Whether `data` is what the file's piece at `index` held.
    pub fn matches(&self, index: usize, data: &[u8]) -> bool {
        self.of_pieces[index] == self.hasher.hash_one(data)
    }
}
