//! Finds the pieces that a receiver has already, by comparing hashes with the sender's.
//!
//! Nothing is taken on trust from an earlier run, so a crash, or a source that has changed
//! since, can make a receiver fetch more but never keep a wrong byte.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use anyhow::Result;

use crate::cast::manifest::EntryId;
use crate::cast::pieces::{Layout, PIECE_BYTES, PieceSet, numbers_from};
use crate::cast::protocol::{Digest, MAX_REQUEST_PIECES};

/// Rounds start small, so that a long file that differs costs little.
const FIRST_ROUND_BYTES: usize = 4 << 20;
const MAX_ROUND_BYTES: usize = 128 << 20;

/// The sender, as the other side of a comparison of hashes.
pub trait DigestPeer {
    /// Lets the sender start hashing these pieces.
    fn announce(&self, numbers: &[usize]) -> Result<()>;
    /// Which of the announced pieces have these hashes.
    fn compare(&self, digests: Vec<Option<Digest>>) -> Result<Vec<bool>>;
}

/// When the rest of a file is no longer worth comparing.
#[derive(Clone, Copy)]
pub enum GiveUp {
    /// It is of use only if it is whole.
    AtAnyDifference,
    /// It was written from its start up to some point.
    WhenNothingMatches,
    /// It may have gaps anywhere.
    Never,
}

#[derive(Clone, Copy)]
pub struct Comparison<'a> {
    pub layout: &'a Layout,
    pub peer: &'a dyn DigestPeer,
}

impl Comparison<'_> {
    /// Those `candidates` that are right in the files which `open` gives.
    pub fn matching(
        self,
        mut candidates: PieceSet,
        give_up: GiveUp,
        mut open: impl FnMut(EntryId) -> io::Result<File>,
    ) -> Result<PieceSet> {
        let layout = self.layout;
        let mut matching = layout.no_pieces();
        let mut buffer = vec![0; PIECE_BYTES];
        let (mut from, mut round_bytes) = (0, FIRST_ROUND_BYTES);
        loop {
            let remaining = numbers_from(&candidates, from);
            let round = layout.leading(remaining, round_bytes, MAX_REQUEST_PIECES);
            let Some(&last) = round.last() else { return Ok(matching) };
            self.peer.announce(&round)?;

            let pieces: Vec<_> = round.iter().map(|&number| layout.piece(number)).collect();
            let mut digests = Vec::with_capacity(pieces.len());
            for of_one_file in pieces.chunk_by(|one, next| one.file == next.file) {
                let file = open(of_one_file[0].file).ok();
                digests.extend(of_one_file.iter().map(|piece| {
                    let data = &mut buffer[..piece.len];
                    file.as_ref()?.read_exact_at(data, piece.offset).ok()?;
                    Some(Digest::from(blake3::hash(data)))
                }));
            }

            // Only the round's last file can have pieces left to skip.
            let file = layout.piece(last).file;
            let mut verdicts = HashSet::new();
            for ((&number, piece), same) in
                round.iter().zip(&pieces).zip(self.peer.compare(digests)?)
            {
                matching.set(number, same);
                verdicts.extend((piece.file == file).then_some(same));
            }
            let skips_rest = match give_up {
                GiveUp::AtAnyDifference => verdicts.contains(&false),
                GiveUp::WhenNothingMatches => !verdicts.contains(&true),
                GiveUp::Never => false,
            };
            if skips_rest {
                candidates[layout.pieces_of(file)].fill(false);
            }
            (from, round_bytes) = (last + 1, MAX_ROUND_BYTES.min(2 * round_bytes));
        }
    }
}
