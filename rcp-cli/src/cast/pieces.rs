//! The files' data, cut into numbered pieces. Both ends derive the same cut from the manifest.

use std::fs::File;
use std::io;
use std::iter;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};
use bitvec::vec::BitVec;
use nix::errno::Errno;
use nix::unistd::{Whence, lseek};

use super::manifest::{EntryId, Kind, Manifest};

/// Small enough to stay in the processor's cache between decryption, hashing and writing.
pub const PIECE_BYTES: usize = 256 << 10;
/// That is 16 TiB of long files, and a set of them takes 8 MiB.
pub const MAX_PIECES: usize = 1 << 26;

/// One bit for each piece of a transfer.
pub type PieceSet = BitVec<u8>;

/// The numbers in `set`, from `first` on.
pub fn numbers_from(set: &PieceSet, first: usize) -> impl Iterator<Item = usize> {
    set[first..].iter_ones().map(move |number| first + number)
}

/// Cuts `range` into offsets and lengths that fit a buffer of one piece.
pub fn chunks(range: Range<u64>) -> impl Iterator<Item = (u64, usize)> {
    let end = range.end;
    range.step_by(PIECE_BYTES).map(move |at| (at, (end - at).min(PIECE_BYTES as u64) as usize))
}

/// A stretch of one file, without holes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub file: EntryId,
    pub offset: u64,
    pub len: usize,
}

impl Piece {
    pub fn end(self) -> u64 {
        self.offset + self.len as u64
    }
}

/// Says where each piece lies.
#[derive(Debug)]
pub struct Layout {
    extents: Vec<Extent>,
    /// For each entry, how many pieces come before it; and last, how many there are.
    bounds: Vec<u32>,
}

#[derive(Debug)]
struct Extent {
    file: EntryId,
    bytes: Range<u64>,
    first_piece: usize,
}

impl Layout {
    pub fn of(manifest: &Manifest) -> Result<Self> {
        let (mut extents, mut bounds, mut count) = (Vec::new(), vec![0], 0);
        for (file, entry) in manifest.iter() {
            if let Kind::File(content) = &entry.kind {
                for bytes in content.data() {
                    let pieces = (bytes.end - bytes.start).div_ceil(PIECE_BYTES as u64);
                    ensure!(
                        pieces <= (MAX_PIECES - count) as u64,
                        "a transfer holds at most 16 TiB of data; send it in parts"
                    );
                    extents.push(Extent { file, bytes, first_piece: count });
                    count += pieces as usize;
                }
            }
            bounds.push(count as u32);
        }
        Ok(Self { extents, bounds })
    }

    pub fn count(&self) -> usize {
        self.bounds[self.bounds.len() - 1] as usize
    }

    /// The piece with this number, which must be below [`count`](Self::count).
    pub fn piece(&self, number: usize) -> Piece {
        // Every extent has a piece, so in a tree of small files there is little to search.
        let first = number.saturating_sub(self.count() - self.extents.len());
        let near = &self.extents[first..self.extents.len().min(number + 1)];
        let after = near.partition_point(|extent| extent.first_piece <= number);
        let Extent { file, bytes, first_piece } = &near[after - 1];
        let offset = bytes.start + (number - first_piece) as u64 * PIECE_BYTES as u64;
        Piece { file: *file, offset, len: (bytes.end - offset).min(PIECE_BYTES as u64) as usize }
    }

    pub fn pieces_of(&self, file: EntryId) -> Range<usize> {
        self.bounds[file.index()] as usize..self.bounds[file.index() + 1] as usize
    }

    pub fn no_pieces(&self) -> PieceSet {
        PieceSet::repeat(false, self.count())
    }

    pub fn total_bytes(&self) -> u64 {
        self.extents.iter().map(|extent| extent.bytes.end - extent.bytes.start).sum()
    }

    pub fn bytes_of(&self, numbers: impl IntoIterator<Item = usize>) -> u64 {
        numbers.into_iter().map(|number| self.piece(number).len as u64).sum()
    }

    /// The first of `numbers` that together fit in `max_bytes`, and at most `max_count`.
    pub fn leading(
        &self,
        numbers: impl IntoIterator<Item = usize>,
        max_bytes: usize,
        max_count: usize,
    ) -> Vec<usize> {
        let mut bytes = 0;
        let fitting = numbers.into_iter().take(max_count).take_while(|&number| {
            bytes += self.piece(number).len;
            bytes <= max_bytes
        });
        fitting.collect()
    }
}

/// The parts of `range` where the file system has data for `file`, as opposed to holes.
pub fn stored_ranges(
    file: &File,
    mut range: Range<u64>,
) -> impl Iterator<Item = io::Result<Range<u64>>> {
    let seek = move |from: u64, whence| lseek(file, from as i64, whence).map(|at| at as u64);
    iter::from_fn(move || {
        let found = seek(range.start, Whence::SeekData)
            .and_then(|start| Ok(start..seek(start, Whence::SeekHole)?.min(range.end)));
        let data = match found {
            Ok(data) => data,
            Err(Errno::ENXIO) => return None,
            // The file system cannot tell, so everything counts as data.
            Err(Errno::EINVAL) => range.clone(),
            Err(error) => return Some(Err(error.into())),
        };
        range.start = data.end;
        (!data.is_empty()).then_some(Ok(data))
    })
}

/// Whether `file` holds nothing but zeros in all of `ranges`.
pub fn is_zero_in(file: &File, ranges: &[Range<u64>]) -> io::Result<bool> {
    let mut buffer = Vec::new();
    for stored in ranges.iter().flat_map(|range| stored_ranges(file, range.clone())) {
        for (offset, len) in chunks(stored?) {
            buffer.resize(len, 0);
            file.read_exact_at(&mut buffer, offset)?;
            // Unlike `any`, this is compiled to vector instructions.
            if buffer.iter().fold(0, |bits, byte| bits | byte) != 0 {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cast::manifest::tests::{entry, file, manifest};

    const PIECE: u64 = PIECE_BYTES as u64;

    #[test]
    fn pieces_cover_the_data_and_skip_the_holes() {
        let manifest = manifest([
            entry(None, "short", file(5, &[])),
            entry(None, "empty", file(0, &[])),
            entry(None, "sparse", file(9 * PIECE, &[(0, 7), (PIECE + 8, 9 * PIECE - 3)])),
        ]);
        let layout = Layout::of(&manifest).unwrap();
        let cut: Vec<_> = (0..layout.count())
            .map(|number| layout.piece(number))
            .map(|piece| (piece.file.index(), piece.offset, piece.len as u64))
            .collect();
        assert_eq!(cut, [(0, 0, 5), (2, 7, PIECE), (2, PIECE + 7, 1), (2, 9 * PIECE - 3, 3)]);
        let ranges: Vec<_> = manifest.files().map(|(id, _)| layout.pieces_of(id)).collect();
        assert_eq!(ranges, [0..1, 1..1, 1..4]);
        assert_eq!(layout.total_bytes(), PIECE + 9);
        assert_eq!(layout.leading([0, 2, 1, 3], PIECE_BYTES, 9), [0, 2]);
    }

    #[test]
    fn too_much_data_is_refused_at_once() {
        let huge = manifest([entry(None, "huge", file(i64::MAX as u64, &[]))]);
        assert!(Layout::of(&huge).unwrap_err().to_string().contains("16 TiB"));
    }
}
