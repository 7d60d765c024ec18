//! Taking pieces from the old versions of files, so that only what has changed is sent.

mod search;

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::Result;

use super::compare::DigestPeer;
use super::store::Store;
use super::upstream::Upstream;
use crate::cast::manifest::EntryId;
use crate::cast::pieces::{Layout, PIECE_BYTES, Piece, PieceSet, numbers_from};
use crate::cast::protocol::{Digest, MAX_REQUEST_PIECES};

/// The sender hashes this many pieces while the receiver does.
const PIECES_PER_ROUND: usize = 256;

/// A piece that an old file has had, as the sender has confirmed.
pub struct Reusable {
    pub number: usize,
    offset: u64,
    digest: Digest,
}

/// Finds the `lacking` pieces that the store has in old versions of their files, and takes them out
/// of that set.
pub fn find(
    layout: &Layout,
    lacking: &mut PieceSet,
    store: &mut dyn Store,
    upstream: &Upstream,
) -> Result<Vec<Reusable>> {
    let (mut reusable, mut buffer, mut next) = (Vec::new(), Vec::new(), lacking.first_one());
    while let Some(first) = next {
        let file = layout.piece(first).file;
        let all = layout.pieces_of(file);
        next = numbers_from(lacking, all.end).next();
        // A file of one piece differs in that piece.
        let Some(old) = (all.len() > 1).then(|| store.old_version(file)).flatten() else {
            continue;
        };
        let numbers = Vec::from_iter(all.filter(|&number| lacking[number]));
        let mut wanted = Vec::with_capacity(numbers.len());
        for numbers in numbers.chunks(MAX_REQUEST_PIECES) {
            wanted.extend(
                numbers.iter().map(|&number| layout.piece(number)).zip(upstream.anchors(numbers)?),
            );
        }
        let offsets = numbers.into_iter().zip(search::locate(&old, &wanted));
        let candidates =
            Vec::from_iter(offsets.filter_map(|(number, offset)| Some((number, offset?))));
        for round in candidates.chunks(PIECES_PER_ROUND) {
            upstream.announce(&Vec::from_iter(round.iter().map(|&(number, _)| number)))?;
            let digest = |&(number, offset): &(usize, u64)| {
                read(&old, layout.piece(number), offset, &mut buffer)
            };
            let digests = Vec::from_iter(round.iter().map(digest));
            let verdicts = upstream.compare(digests.clone())?;
            for ((&(number, offset), digest), is_same) in round.iter().zip(digests).zip(verdicts) {
                if let Some(digest) = digest.filter(|_| is_same) {
                    lacking.set(number, false);
                    reusable.push(Reusable { number, offset, digest });
                }
            }
        }
    }
    Ok(reusable)
}

/// Copies pieces from old files to the store.
#[derive(Default)]
pub struct Copier {
    old: Option<(EntryId, Option<File>)>,
    buffer: Vec<u8>,
}

impl Copier {
    /// Returns false if the old file has the piece no more.
    pub fn copy(&mut self, piece: Piece, from: &Reusable, store: &mut dyn Store) -> Result<bool> {
        self.old.take_if(|(file, _)| *file != piece.file);
        let (_, old) = self.old.get_or_insert_with(|| (piece.file, store.old_version(piece.file)));
        let digest = old.as_ref().and_then(|old| read(old, piece, from.offset, &mut self.buffer));
        if digest != Some(from.digest) {
            return Ok(false);
        }
        store.write(piece, &self.buffer[..piece.len]).map(|()| true)
    }
}

/// Reads as much as the piece has into the buffer, and hashes that.
fn read(old: &File, piece: Piece, offset: u64, buffer: &mut Vec<u8>) -> Option<Digest> {
    buffer.resize(PIECE_BYTES, 0);
    old.read_exact_at(&mut buffer[..piece.len], offset).ok()?;
    Some(blake3::hash(&buffer[..piece.len]).into())
}
