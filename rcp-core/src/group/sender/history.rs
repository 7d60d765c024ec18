//! The segments that some member may still lack, kept for repairs: PGM's transmit window.

use std::collections::VecDeque;

use super::queue::Segment;
use crate::group::block::{BLOCK, InBlock};
use crate::group::parity;
use crate::sequence::SegmentNumber;
use crate::wire::FragmentHead;

#[derive(Debug)]
pub(super) struct History {
    /// Each with the number of payload bytes before it.
    segments: VecDeque<(u64, Segment)>,
    first: SegmentNumber,
    total_bytes: u64,
}

impl Default for History {
    fn default() -> Self {
        Self { segments: VecDeque::new(), first: SegmentNumber::FIRST, total_bytes: 0 }
    }
}

impl History {
    /// The number that the next segment will have.
    pub fn end(&self) -> SegmentNumber {
        self.first + self.segments.len() as u64
    }

    pub fn push(&mut self, segment: Segment) {
        let before = self.total_bytes;
        self.total_bytes += segment.payload.len() as u64;
        self.segments.push_back((before, segment));
    }

    pub fn get(&self, number: SegmentNumber) -> Option<&Segment> {
        self.entry(number).map(|(_, segment)| segment)
    }

    /// How many payload bytes have been cut in all.
    pub fn total_bytes(&self) -> u64 {
        self.total_bytes
    }

    /// How many had been cut before this segment, which is kept or the end.
    pub fn bytes_before(&self, number: SegmentNumber) -> u64 {
        self.entry(number).map_or(self.total_bytes, |(before, _)| *before)
    }

    /// Everyone has the segments below `acked_end`. Those of its block stay, for parity.
    pub fn forget_below(&mut self, acked_end: SegmentNumber) {
        let count = acked_end.block() - self.first;
        self.segments.drain(..count as usize);
        self.first = self.first + count;
    }

    /// Frees the open block too. It can then be repaired by resending only.
    pub fn forget_all(&mut self) {
        (self.first, self.segments) = (self.end(), VecDeque::new());
    }

    /// Skips the rest of the open block, which nobody can then get or repair.
    pub fn leave_gap(&mut self) {
        (self.first, self.segments) = (self.end().block() + BLOCK, VecDeque::new());
    }

    /// Whether all the block's segments are here, as parity needs.
    pub fn has_whole(&self, block: SegmentNumber) -> bool {
        block >= self.first && block + BLOCK <= self.end()
    }

    /// The length of the block's rows, if all its segments are here.
    pub fn parity_len(&self, block: SegmentNumber) -> Option<usize> {
        let longest = self.block(block)?.map(|segment| segment.payload.len()).max()?;
        Some(size_of::<u16>() + FragmentHead::WIRE_LEN + longest)
    }

    /// Fills `parity` with a row. Each symbol is a segment behind its length.
    pub fn write_parity(&self, block: SegmentNumber, row: u8, parity: &mut [u8]) {
        parity.fill(0);
        for (column, segment) in (0..).zip(self.block(block).into_iter().flatten()) {
            let (len, rest) = parity.split_at_mut(size_of::<u16>());
            let (head, payload) = rest.split_at_mut(FragmentHead::WIRE_LEN);
            parity::mix(
                len,
                row,
                column,
                &((head.len() + segment.payload.len()) as u16).to_be_bytes(),
            );
            parity::mix(head, row, column, &segment.head.to_bytes());
            parity::mix(payload, row, column, &segment.payload);
        }
    }

    fn block(&self, block: SegmentNumber) -> Option<impl Iterator<Item = &Segment>> {
        let start = (block - self.first) as usize;
        self.has_whole(block)
            .then(|| self.segments.range(start..start + BLOCK as usize).map(|(_, segment)| segment))
    }

    fn entry(&self, number: SegmentNumber) -> Option<&(u64, Segment)> {
        self.segments.get(number.0.checked_sub(self.first.0)? as usize)
    }
}
