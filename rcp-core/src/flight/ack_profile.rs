//! What a sender assumes of the end that acknowledges its frames.

use crate::Nanos;
use crate::limits::ACK_DELAY;
use crate::limits::MAX_RECEIVE_QUEUE_FRAMES;

#[derive(Clone, Copy, Debug)]
pub(crate) struct AckProfile {
    /// How many frames can wait there.
    pub queue_frames: u32,
    /// For how long it may hold an acknowledgement back.
    pub ack_delay: Nanos,
    /// About how many frames leave together on one acknowledgement.
    pub frames_per_ack: u32,
}

impl AckProfile {
    /// The member that acknowledges for a group. It does so seldom, to keep the feedback low.
    pub const GROUP: Self =
        Self { queue_frames: MAX_RECEIVE_QUEUE_FRAMES, ack_delay: ACK_DELAY, frames_per_ack: 16 };

    /// A peer that has offered these terms.
    pub fn of_session(queue_frames: u32, ack_delay: Nanos) -> Self {
        let queue_frames = queue_frames.min(MAX_RECEIVE_QUEUE_FRAMES);
        Self { queue_frames, ack_delay, frames_per_ack: 1 }
    }
}
