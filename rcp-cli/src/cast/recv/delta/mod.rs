//! Taking pieces from the old versions of files, so that only what has changed is sent.

mod search;

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;

use anyhow::Result;

use super::compare::DigestPeer;
use super::store::Store;
use super::upstream::Upstream;
use crate::cast::blocks::{BlockHashes, Blocks};
use crate::cast::manifest::EntryId;
use crate::cast::pieces::{Layout, PIECE_BYTES, Piece, PieceSet, numbers_from};
use crate::cast::protocol::{Digest, MAX_PATCH_PIECES, MAX_REQUEST_PIECES, Request};

/// The sender hashes this many pieces while the receiver does.
const PIECES_PER_ROUND: usize = 256;

/// Where an old file has a piece or most of it, and the hash that the piece must have.
pub struct Reusable {
    pub number: usize,
    offset: u64,
    digest: Digest,
}

/// What old files have of the new.
#[derive(Default)]
pub struct Found {
    pub whole: Vec<Reusable>,
    pub patchable: Patchable,
}

/// Pieces that still lack, but can be made from an old file and a few blocks.
pub type Patchable = HashMap<usize, Reusable>;

/// Finds the `lacking` pieces that the store has in old versions of their files, and takes them out
/// of that set.
pub fn find(
    layout: &Layout,
    lacking: &mut PieceSet,
    store: &mut dyn Store,
    upstream: &Upstream,
) -> Result<Found> {
    let (mut found, mut buffer, mut next) = (Found::default(), Vec::new(), lacking.first_one());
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
        let offsets = Vec::from_iter(numbers.into_iter().zip(search::locate(&old, &wanted)));
        let candidates =
            Vec::from_iter(offsets.iter().filter_map(|&(number, offset)| Some((number, offset?))));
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
                    found.whole.push(Reusable { number, offset, digest });
                }
            }
        }
        // One whose anchor is gone has probably moved as far as the one before it.
        let guesses = offsets.into_iter().scan(0, |shift: &mut u64, (number, offset)| {
            let own = layout.piece(number).offset;
            *shift = offset.map_or(*shift, |offset| offset.wrapping_sub(own));
            Some((number, own.wrapping_add(*shift)))
        });
        let guesses = Vec::from_iter(guesses.filter(|&(number, _)| lacking[number]));
        find_patchable(layout, &old, &guesses, upstream, &mut found.patchable)?;
    }
    Ok(found)
}

/// Compares the blocks of these pieces with those at their offsets in `old`.
fn find_patchable(
    layout: &Layout,
    old: &File,
    guesses: &[(usize, u64)],
    upstream: &Upstream,
    patchable: &mut Patchable,
) -> Result<()> {
    let (mut rounds, mut buffer, mut skipped) = (guesses.chunks(MAX_PATCH_PIECES), Vec::new(), 0);
    while let Some(round) = rounds.nth(skipped) {
        let hashes = upstream.block_hashes(round.iter().map(|&(number, _)| number).collect())?;
        let patch = |(&(number, offset), hashes): (&(usize, u64), BlockHashes)| {
            let len = layout.piece(number).len;
            buffer.resize(len, 0);
            old.read_exact_at(&mut buffer, offset).ok()?;
            let blocks = Some(hashes.differing(&buffer)).filter(|it| it.bytes(len) < len)?;
            patchable.insert(number, Reusable { number, offset, digest: hashes.digest });
            Some((number, blocks))
        };
        let patches = Vec::from_iter(round.iter().zip(hashes).filter_map(patch));
        // A file that has changed altogether is looked at ever more sparsely.
        skipped = if patches.is_empty() { 2 * skipped + 1 } else { 0 };
        upstream.send(&Request::Patches(patches))?;
    }
    Ok(())
}

/// Copies pieces from old files to the store.
#[derive(Default)]
pub struct Copier {
    old: Option<(EntryId, Option<File>)>,
    buffer: Vec<u8>,
}

impl Copier {
    /// Stores the piece, with the blocks of a `patch` in place of the old ones. Returns false if that
    /// does not give the right hash, as when the old file has changed.
    pub fn copy(
        &mut self,
        (piece, from): (Piece, &Reusable),
        patch: Option<(Blocks, &[u8])>,
        store: &mut dyn Store,
    ) -> Result<bool> {
        self.old.take_if(|(file, _)| *file != piece.file);
        let (_, old) = self.old.get_or_insert_with(|| (piece.file, store.old_version(piece.file)));
        let buffer = &mut self.buffer;
        buffer.resize(piece.len, 0);
        let is_read =
            old.as_ref().is_some_and(|old| old.read_exact_at(buffer, from.offset).is_ok())
                && patch.is_none_or(|(blocks, mut new)| {
                    blocks.ranges(piece.len).all(|range| new.read_exact(&mut buffer[range]).is_ok())
                });
        if !is_read || blake3::hash(buffer) != from.digest {
            return Ok(false);
        }
        store.write(piece, buffer).map(|()| true)
    }
}

/// Reads as much as the piece has into the buffer, and hashes that.
fn read(old: &File, piece: Piece, offset: u64, buffer: &mut Vec<u8>) -> Option<Digest> {
    buffer.resize(PIECE_BYTES, 0);
    old.read_exact_at(&mut buffer[..piece.len], offset).ok()?;
    Some(blake3::hash(&buffer[..piece.len]).into())
}
