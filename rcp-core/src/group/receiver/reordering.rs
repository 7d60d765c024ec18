//! How far the path reorders a feed, so that frames that are only late call for no repair.

use crate::sequence::FrameNumber;

/// A distance is forgotten once no frame has been half as late for this many frames.
const MEMORY_FRAMES: u64 = 8192;

#[derive(Debug)]
pub(super) struct Reordering {
    distance: u64,
    expires: FrameNumber,
}

impl Reordering {
    pub const NONE: Self = Self { distance: 0, expires: FrameNumber(0) };

    /// A frame has come, after others up to `horizon`.
    #[inline]
    pub fn on_frame(&mut self, number: FrameNumber, horizon: FrameNumber) {
        if horizon >= self.expires {
            self.distance = 0;
        }
        let lateness = horizon - number;
        if lateness > self.distance / 2 {
            self.distance = self.distance.max(lateness + lateness / 8);
            self.expires = horizon + MEMORY_FRAMES;
        }
    }

    /// How many of the newest frames may still be on their way.
    pub fn distance(&self) -> u64 {
        self.distance
    }
}
