//! Deciding what to send for the gaps that members report: no more for a block than the
//! member with the most losses in it needs.

use std::collections::BTreeMap;

use crate::group::block::InBlock;
use crate::group::parity::ROWS;
use crate::sequence::{FrameNumber, SegmentNumber};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Repair {
    Resend(SegmentNumber),
    Parity { block: SegmentNumber, row: u8 },
}

/// What one member lacks of one block.
#[derive(Clone, Copy, Debug)]
pub(super) struct RepairRequest {
    pub block: SegmentNumber,
    pub missing: u64,
    pub parity_rows: u8,
    /// Frames from this one on may still reach it.
    pub frame_end: FrameNumber,
    /// It has, or can have, all the other segments of the block.
    pub can_use_parity: bool,
}

#[derive(Debug, Default)]
struct Block {
    /// The last repairs, oldest first.
    sent: Vec<(FrameNumber, Repair)>,
    rows_used: u8,
    rows_due: u8,
    resends_due: u64,
}

#[derive(Debug, Default)]
pub(super) struct Repairs {
    blocks: BTreeMap<SegmentNumber, Block>,
    /// No block below this has repairs due.
    first_due: Option<SegmentNumber>,
}

impl Repairs {
    /// Enough to cover what can be on its way for one block.
    const REMEMBERED: usize = 128;

    pub fn is_due(&self) -> bool {
        self.first_due.is_some()
    }

    /// Plans what the request calls for beyond the repairs that are planned or on their way.
    pub fn plan(&mut self, request: RepairRequest) {
        let block = self.blocks.entry(request.block).or_default();
        let (mut missing, mut rows) = (
            request.missing & !block.resends_due,
            u32::from(request.parity_rows) + u32::from(block.rows_due),
        );
        for (_, repair) in
            block.sent.iter().rev().take_while(|(frame, _)| *frame >= request.frame_end)
        {
            match repair {
                Repair::Resend(segment) => missing &= !(1 << (*segment - request.block)),
                Repair::Parity { .. } => rows += 1,
            }
        }
        let shortfall =
            missing.count_ones().saturating_sub(if request.can_use_parity { rows } else { 0 })
                as u8;
        if shortfall == 0 {
            return;
        }
        if request.can_use_parity && shortfall <= ROWS - block.rows_used - block.rows_due {
            block.rows_due += shortfall;
        } else {
            block.resends_due |= missing;
        }
        self.first_due =
            Some(self.first_due.map_or(request.block, |first| first.min(request.block)));
    }

    /// The oldest repair that is due, which the caller sends as frame `frame`.
    pub fn pop(&mut self, frame: FrameNumber) -> Option<Repair> {
        let is_due = |block: &Block| block.rows_due > 0 || block.resends_due != 0;
        let from = self.first_due.take()?;
        let (&start, block) = self.blocks.range_mut(from..).find(|(_, block)| is_due(block))?;
        let repair = if block.resends_due != 0 {
            let column = block.resends_due.trailing_zeros();
            block.resends_due &= !(1 << column);
            Repair::Resend(start + column.into())
        } else {
            (block.rows_due, block.rows_used) = (block.rows_due - 1, block.rows_used + 1);
            Repair::Parity { block: start, row: block.rows_used - 1 }
        };
        if block.sent.len() == Self::REMEMBERED {
            block.sent.remove(0);
        }
        block.sent.push((frame, repair));
        self.first_due =
            self.blocks.range(start..).find(|(_, block)| is_due(block)).map(|(start, _)| *start);
        Some(repair)
    }

    pub fn forget_below(&mut self, acked_end: SegmentNumber) {
        while let Some(oldest) =
            self.blocks.first_entry().filter(|oldest| *oldest.key() < acked_end.block())
        {
            oldest.remove();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;

    const BLOCK: SegmentNumber = SegmentNumber::FIRST;
    const FRAME: FrameNumber = FrameNumber::FIRST;

    fn request(missing: u64, frame_end: u64, can_use_parity: bool) -> RepairRequest {
        RepairRequest {
            block: BLOCK,
            missing,
            parity_rows: 0,
            frame_end: FRAME + frame_end,
            can_use_parity,
        }
    }

    fn drain(repairs: &mut Repairs, frame: u64) -> Vec<Repair> {
        iter::from_fn(|| repairs.pop(FRAME + frame)).collect()
    }

    #[test]
    fn different_losses_share_their_rows() {
        let mut repairs = Repairs::default();
        [0b1, 0b110, 0b1000]
            .into_iter()
            .for_each(|missing| repairs.plan(request(missing, 64, true)));
        assert_eq!(drain(&mut repairs, 70), [0, 1].map(|row| Repair::Parity { block: BLOCK, row }));
    }

    #[test]
    fn a_repair_is_repeated_only_once_it_is_known_to_be_lost() {
        let mut repairs = Repairs::default();
        repairs.plan(request(0b100, 5, false));
        assert_eq!(drain(&mut repairs, 7), [Repair::Resend(BLOCK + 2)]);
        (0..100).for_each(|_member| repairs.plan(request(0b100, 7, false)));
        assert!(!repairs.is_due());
        repairs.plan(request(0b100, 8, false));
        assert_eq!(drain(&mut repairs, 9), [Repair::Resend(BLOCK + 2)]);
    }
}
