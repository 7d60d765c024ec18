//! Where the pieces of a new file may lie in an old one. As in zsync, the receiver does the search.
//!
//! Neighbours have mostly moved together, so one find leads to a whole run. Between runs it rolls a
//! hash over one piece's length, which holds an anchor however far the data has moved.

use std::fs::File;
use std::os::unix::fs::FileExt;

use foldhash::HashMap;

use crate::cast::anchor::{ANCHOR_BYTES, Anchor, ROLLING_BYTES, rolling_hashes};
use crate::cast::pieces::{PIECE_BYTES, Piece};

/// Where nothing is found, it searches ever more sparsely, down to one piece's length in so many.
const MAX_STRIDE: usize = 16;
/// Data that repeats could match a rolling hash at every offset.
const MAX_HITS_PER_WINDOW: usize = 64;

/// For each piece, an offset in `old` that has its anchor. The pieces are in order.
pub(super) fn locate(old: &File, wanted: &[(Piece, Anchor)]) -> Vec<Option<u64>> {
    let mut by_hash = HashMap::default();
    for (index, (_, anchor)) in wanted.iter().enumerate() {
        // One that several pieces have would say nothing.
        by_hash.entry(anchor.rolling).and_modify(|it| *it = None).or_insert(Some(index));
    }
    let mut search = Search { old, wanted, by_hash, found: vec![None; wanted.len()] };
    let len = old.metadata().map_or(0, |it| it.len());
    let (mut position, mut shift, mut stride) = (0, 0, 1);
    while position < len {
        match search.at_same_shift(position, shift).or_else(|| search.in_window(position, len)) {
            Some((index, offset)) => {
                shift = offset as i64 - wanted[index].0.offset as i64;
                // Something may have been cut out of the run's last piece.
                (position, stride) = (search.mark_run(index, shift).max(offset) + 1, 1);
            }
            None => {
                position += (stride * PIECE_BYTES) as u64;
                stride = MAX_STRIDE.min(2 * stride);
            }
        }
    }
    search.found
}

struct Search<'a> {
    old: &'a File,
    wanted: &'a [(Piece, Anchor)],
    by_hash: HashMap<u64, Option<usize>>,
    found: Vec<Option<u64>>,
}

impl Search<'_> {
    /// The next piece from `position` on, if it has moved as far as the last run.
    fn at_same_shift(&self, position: u64, shift: i64) -> Option<(usize, u64)> {
        let index =
            self.wanted.partition_point(|(piece, _)| piece.offset as i64 + shift < position as i64);
        Some((index, self.shifted(index, shift)?))
    }

    /// The first new piece that starts within a piece's length of `position`.
    fn in_window(&self, position: u64, len: u64) -> Option<(usize, u64)> {
        let mut window =
            vec![0; (len - position).min((PIECE_BYTES + ROLLING_BYTES) as u64) as usize];
        self.old.read_exact_at(&mut window, position).ok()?;
        let hits = rolling_hashes(&window).filter_map(|(at, hash)| {
            let index = self.by_hash.get(&hash)?.filter(|&index| self.found[index].is_none())?;
            Some((index, position + at as u64))
        });
        hits.take(MAX_HITS_PER_WINDOW).find(|&(index, offset)| self.has_anchor(index, offset))
    }

    /// Notes the piece and its neighbours that have moved alike. Returns where the last one starts.
    fn mark_run(&mut self, index: usize, shift: i64) -> u64 {
        self.mark_while_shifted((index.saturating_sub(MAX_STRIDE + 1)..index).rev(), shift);
        self.mark_while_shifted(index.., shift)
    }

    fn mark_while_shifted(&mut self, indexes: impl Iterator<Item = usize>, shift: i64) -> u64 {
        let mut last = 0;
        for index in indexes {
            let Some(offset) = self.shifted(index, shift) else { break };
            (self.found[index], last) = (Some(offset), offset);
        }
        last
    }

    fn shifted(&self, index: usize, shift: i64) -> Option<u64> {
        let offset = self.wanted.get(index)?.0.offset.checked_add_signed(shift)?;
        self.has_anchor(index, offset).then_some(offset)
    }

    fn has_anchor(&self, index: usize, offset: u64) -> bool {
        let ((piece, anchor), mut start) = (self.wanted[index], [0; ANCHOR_BYTES]);
        let start = &mut start[..piece.len.min(ANCHOR_BYTES)];
        self.old.read_exact_at(start, offset).is_ok() && Anchor::of(start) == anchor
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::cast::manifest::tests::{entry, file, manifest};
    use crate::cast::pieces::Layout;

    /// How many of the new file's pieces are not found with their own bytes.
    fn missed(old: &[u8], new: &[u8]) -> usize {
        let layout =
            Layout::of(&manifest([entry(None, "new", file(new.len() as u64, &[]))])).unwrap();
        let bytes = |piece: Piece| &new[piece.offset as usize..piece.end() as usize];
        let anchored =
            |piece: Piece| (piece, Anchor::of(&bytes(piece)[..piece.len.min(ANCHOR_BYTES)]));
        let wanted =
            Vec::from_iter((0..layout.count()).map(|number| anchored(layout.piece(number))));
        let mut stored = tempfile::tempfile().unwrap();
        stored.write_all(old).unwrap();
        let is_missed = |(offset, (piece, _)): &(Option<u64>, &(Piece, Anchor))| {
            offset.is_none_or(|offset| !old[offset as usize..].starts_with(bytes(*piece)))
        };
        locate(&stored, &wanted).into_iter().zip(&wanted).filter(is_missed).count()
    }

    #[test]
    fn an_edit_costs_its_own_pieces_and_one_more() {
        for seed in 0..30 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut old = vec![0; 64 * PIECE_BYTES + rng.usize(..PIECE_BYTES)];
            // Some files begin with a stretch in which every piece has the same anchor.
            rng.fill(&mut old[seed as usize % 3 * 4 * PIECE_BYTES..]);
            let (at, cut) =
                (rng.usize(..32 * PIECE_BYTES), rng.usize(..12 * PIECE_BYTES) * rng.usize(..2));
            let mut added = vec![0; [0, cut, rng.usize(..6 * PIECE_BYTES)][rng.usize(..3)]];
            rng.fill(&mut added);
            let new = [&old[..at], &added, &old[at + cut..]].concat();
            assert!(missed(&old, &new) <= added.len().div_ceil(PIECE_BYTES) + 1, "seed {seed}");
        }
    }

    #[test]
    fn halves_that_have_changed_places_are_found() {
        let mut old = vec![0; 40 * PIECE_BYTES];
        fastrand::Rng::with_seed(1).fill(&mut old);
        let (first, second) = old.split_at(17 * PIECE_BYTES + 5);
        assert_eq!(missed(&old, &[second, first].concat()), 1);
        assert_eq!(missed(&[], &old), 40);
    }
}
