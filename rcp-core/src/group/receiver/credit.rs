//! Flow control: how much more of one sender's data a member can store.

use crate::group::limits::{INITIAL_CREDIT, MAX_SEGMENT_LEN};
use crate::limits::credit_cost;
use crate::sequence::SegmentNumber;

/// The buffer for one sender's data. A very large group gets more, since its reports are rarer.
const BUFFER_BYTES: u64 = 16 << 20;
/// A gap is reported within one interval and repaired within the next, without the sender stopping.
const BUFFERED_INTERVALS: u64 = 3;

#[derive(Debug)]
pub(super) struct Credit {
    /// The sender has been told that there is room for the segments below this.
    limit: SegmentNumber,
    /// The most bytes that one segment can occupy.
    segment_cost: u64,
    /// How many segments `BUFFER_BYTES` hold, and how many may wait in all.
    least_capacity: u64,
    capacity: u64,
    unread_bytes: u64,
    newest_chunk_cost: u64,
}

impl Credit {
    pub fn new(start: SegmentNumber, max_frame: usize) -> Self {
        let segment_cost = max_frame.min(MAX_SEGMENT_LEN) as u64;
        let capacity = BUFFER_BYTES / segment_cost;
        Self {
            limit: start + INITIAL_CREDIT,
            segment_cost,
            least_capacity: capacity,
            capacity,
            unread_bytes: 0,
            newest_chunk_cost: 0,
        }
    }

    pub fn limit(&self) -> SegmentNumber {
        self.limit
    }

    /// How much the sender may have sent beyond the first gap.
    pub fn window_bytes(&self) -> u64 {
        self.capacity * self.segment_cost
    }

    /// What waits for the application, apart from the chunk that it has had no time to read.
    pub fn overdue_bytes(&self) -> u64 {
        self.unread_bytes.saturating_sub(self.newest_chunk_cost)
    }

    #[inline]
    pub fn set_report_interval(&mut self, frames: u16) {
        self.capacity = self.least_capacity.max(BUFFERED_INTERVALS * u64::from(frames));
    }

    /// Whether a segment fits, if `next` is the first that is missing. It may be past the limit,
    /// since a sender that drops slow members does not wait for their credit.
    #[inline]
    pub fn takes(&self, segment: SegmentNumber, next: SegmentNumber) -> bool {
        segment < self.limit || segment < self.possible_limit(next)
    }

    /// Moves the limit as far as it can go, for a report.
    pub fn raise_limit(&mut self, next: SegmentNumber) {
        self.limit = self.limit.max(self.possible_limit(next));
    }

    /// Whether the sender, having got to `end`, is near a limit that could be raised by much.
    #[inline]
    pub fn is_worth_reporting(&self, next: SegmentNumber, end: SegmentNumber) -> bool {
        self.limit - end < self.capacity / 4
            && self.possible_limit(next) - self.limit >= self.capacity / 8
    }

    #[inline]
    pub fn on_delivered(&mut self, chunk_len: u32) {
        self.newest_chunk_cost = credit_cost(chunk_len);
        self.unread_bytes += self.newest_chunk_cost;
    }

    #[inline]
    pub fn on_consumed(&mut self, chunk_len: u32) {
        self.unread_bytes -= credit_cost(chunk_len);
    }

    fn possible_limit(&self, next: SegmentNumber) -> SegmentNumber {
        next + self.capacity.saturating_sub(self.unread_bytes / self.segment_cost)
    }
}
