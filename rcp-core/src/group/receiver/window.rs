//! The segments of the blocks that are not complete yet, and their repair by parity.

use std::collections::VecDeque;
use std::mem;

use crate::DropReason;
use crate::group::block::{BLOCK, InBlock, columns};
use crate::group::parity;
use crate::group::wire::Gap;
use crate::sequence::SegmentNumber;

const PREFIX_LEN: usize = size_of::<u16>();

#[derive(Debug)]
struct Block {
    have: u64,
    /// The segments in the order of their arrival, each behind its length.
    symbols: Vec<u8>,
    starts: [u32; BLOCK as usize],
    rows: Vec<(u8, Vec<u8>)>,
}

impl Block {
    fn symbol(&self, column: u8) -> &[u8] {
        let from = &self.symbols[self.starts[usize::from(column)] as usize..];
        &from[..PREFIX_LEN + usize::from(u16::from_be_bytes([from[0], from[1]]))]
    }

    fn store(&mut self, column: u8, segment: &[u8]) {
        self.have |= 1 << column;
        self.starts[usize::from(column)] = self.symbols.len() as u32;
        self.symbols.extend((segment.len() as u16).to_be_bytes());
        self.symbols.extend_from_slice(segment);
    }

    /// Recovers the missing segments if there are enough rows, and returns which they are.
    fn decode(&mut self) -> Result<u64, DropReason> {
        let missing = !self.have;
        if self.rows.is_empty() || self.rows.len() < missing.count_ones() as usize {
            return Ok(0);
        }
        let mut rows = mem::take(&mut self.rows);
        rows.truncate(missing.count_ones() as usize);
        let row_len = rows.first().map_or(0, |(_, parity)| parity.len());
        for (row, parity) in &mut rows {
            for column in columns(self.have) {
                let symbol = Some(self.symbol(column))
                    .filter(|symbol| symbol.len() <= row_len && parity.len() == row_len);
                parity::mix(parity, *row, column, symbol.ok_or(DropReason::Violation)?);
            }
        }
        let lost: Vec<_> = columns(missing).collect();
        for (column, symbol) in lost.iter().zip(parity::solve(rows, &lost)) {
            let (len, rest) = symbol.split_first_chunk().ok_or(DropReason::Violation)?;
            self.store(
                *column,
                rest.get(..u16::from_be_bytes(*len).into()).ok_or(DropReason::Violation)?,
            );
        }
        Ok(missing)
    }
}

#[derive(Debug)]
pub(super) struct ReceiveWindow {
    /// The first is the block of `next`.
    blocks: VecDeque<Block>,
    start: SegmentNumber,
    next: SegmentNumber,
    spare: Vec<u8>,
}

impl ReceiveWindow {
    pub fn new(start: SegmentNumber) -> Self {
        Self { blocks: VecDeque::new(), start, next: start, spare: Vec::new() }
    }

    /// The first segment that has not been delivered.
    pub fn next(&self) -> SegmentNumber {
        self.next
    }

    /// Stores a segment. Returns the columns of its block that are new: it, and any that it repairs.
    #[inline]
    pub fn add_segment(
        &mut self,
        number: SegmentNumber,
        segment: &[u8],
    ) -> Result<u64, DropReason> {
        let column = (number - number.block()) as u8;
        let Some(block) = self.block_mut(number).filter(|block| block.have & 1 << column == 0)
        else {
            return Ok(0);
        };
        block.store(column, segment);
        Ok(1 << column | block.decode()?)
    }

    /// Stores a row of parity. Returns the columns that it repairs.
    pub fn add_parity(
        &mut self,
        start: SegmentNumber,
        row: u8,
        parity: &[u8],
    ) -> Result<u64, DropReason> {
        // Parity is of no use for the block in whose middle this member joined.
        let is_usable = start >= self.start && row < parity::ROWS;
        let is_wanted = |block: &&mut Block| {
            block.have != u64::MAX && block.rows.iter().all(|(held, _)| *held != row)
        };
        let Some(block) = is_usable.then(|| self.block_mut(start)).flatten().filter(is_wanted)
        else {
            return Ok(0);
        };
        block.rows.push((row, parity.to_vec()));
        block.decode()
    }

    /// A segment that has come, and has not been delivered yet.
    #[inline]
    pub fn get(&self, number: SegmentNumber) -> Option<&[u8]> {
        let block = self.blocks.get(((number - self.next.block()) / BLOCK) as usize)?;
        let column = (number - number.block()) as u8;
        (block.have & 1 << column != 0).then(|| &block.symbol(column)[PREFIX_LEN..])
    }

    /// Moves past the next segment, which has been delivered.
    #[inline]
    pub fn advance(&mut self) {
        self.next = self.next + 1;
        if self.next == self.next.block()
            && let Some(done) = self.blocks.pop_front()
        {
            self.spare = done.symbols;
        }
    }

    /// What is missing below `end`, a block at a time.
    pub fn gaps(&self, end: SegmentNumber) -> impl Iterator<Item = Gap> {
        let starts = (self.next.block().0..end.0).step_by(BLOCK as usize).map(SegmentNumber);
        starts.enumerate().filter_map(move |(index, start)| {
            let (have, rows) =
                self.blocks.get(index).map_or((0, 0), |block| (block.have, block.rows.len() as u8));
            let missing = start.columns_below(end) & !start.columns_below(self.next) & !have;
            (missing != 0).then(|| Gap {
                block: start.wire().into(),
                missing: missing.into(),
                parity_rows: rows,
            })
        })
    }

    #[inline]
    fn block_mut(&mut self, number: SegmentNumber) -> Option<&mut Block> {
        let index = (number.0.checked_sub(self.next.block().0)? / BLOCK) as usize;
        while self.blocks.len() <= index {
            let start = self.next.block() + self.blocks.len() as u64 * BLOCK;
            let mut symbols = mem::take(&mut self.spare);
            symbols.clear();
            self.blocks.push_back(Block {
                have: start.columns_below(self.start),
                symbols,
                starts: [0; _],
                rows: Vec::new(),
            });
        }
        self.blocks.get_mut(index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: SegmentNumber = SegmentNumber::FIRST;

    fn segment(column: u8) -> Vec<u8> {
        vec![column; 10 + usize::from(column)]
    }

    fn row(row: u8) -> Vec<u8> {
        let mut parity = vec![0; PREFIX_LEN + 73];
        for column in 0..64 {
            let symbol =
                [&(segment(column).len() as u16).to_be_bytes()[..], &segment(column)].concat();
            parity::mix(&mut parity, row, column, &symbol);
        }
        parity
    }

    #[test]
    fn rows_and_late_segments_together_repair_segments_of_any_length() {
        let mut window = ReceiveWindow::new(FIRST);
        for column in (0..64).filter(|column| ![0, 7, 63].contains(column)) {
            window.add_segment(FIRST + u64::from(column), &segment(column)).unwrap();
        }
        assert_eq!(
            [5, 5, 9].map(|number| window.add_parity(FIRST, number, &row(number))),
            [Ok(0); 3]
        );
        let gap = window.gaps(FIRST + 64).next().unwrap();
        assert_eq!((gap.missing.get(), gap.parity_rows), (1 | 1 << 7 | 1 << 63, 2));
        assert_eq!(window.add_segment(FIRST + 7, &segment(7)), Ok(1 | 1 << 7 | 1 << 63));
        assert_eq!(
            [window.get(FIRST), window.get(FIRST + 63)],
            [Some(&segment(0)[..]), Some(&segment(63)[..])]
        );
    }

    #[test]
    fn a_joiner_misses_nothing_from_before_its_start() {
        let mut window = ReceiveWindow::new(FIRST + 10);
        assert_eq!(window.add_segment(FIRST + 3, b"old"), Ok(0));
        assert_eq!(
            window.gaps(FIRST + 12).map(|gap| gap.missing.get()).collect::<Vec<_>>(),
            [0b11 << 10]
        );
    }
}
