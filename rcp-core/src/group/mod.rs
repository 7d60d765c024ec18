//! Reliable multicast.
//!
//! A sender cuts its messages into numbered segments and multicasts each once. Every member keeps
//! a session with it, which carries the key, liveness and the member's reports, and the segments
//! too if multicast does not reach that member. Losses are mended by parity over blocks of segments.

mod backoff;
mod name;
mod parity;
mod receiver;
mod sender;
mod wire;

pub use self::name::GroupName;
pub use self::receiver::{Interruption, Next, Origin, Receiver};
pub use self::sender::{Change, Event, MemberStats, Sender, Slow};

use crate::sequence::SegmentNumber;

/// Parity is computed over this many segments, starting at a multiple of it.
const BLOCK: u64 = 64;
/// A segment must fit a bundle, for members that get it over their session.
const MAX_SEGMENT_LEN: usize = 12 << 10;
/// How many segments a new member takes before its first report.
const FIRST_ALLOWANCE: u64 = 1024;
/// Members report once in this many frames for each member there is, which bounds their share.
const FRAMES_PER_REPORT: u64 = 8;

impl SegmentNumber {
    /// The first segment of this one's block.
    fn block(self) -> Self {
        Self(self.0 - self.0 % BLOCK)
    }

    /// For the block that starts here, a bit for each segment below `end`.
    fn columns_below(self, end: Self) -> u64 {
        !u64::MAX.unbounded_shl((end - self).min(BLOCK) as u32)
    }
}
