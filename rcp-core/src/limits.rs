//! The sizes on which both ends agree without negotiating.

use crate::Nanos;

/// The most frames that a sender has in flight.
pub const MAX_WINDOW_FRAMES: u32 = 16_384;
/// How many of the latest frame numbers a receiver remembers, and so how far a frame may be reordered.
pub(crate) const REPLAY_WINDOW_FRAMES: u32 = 2048;
/// The most frames that a sender lets queue at a receiver.
pub(crate) const MAX_RECEIVE_QUEUE_FRAMES: u32 = 2048;
/// How long an acknowledgement waits for a frame on which to piggyback.
pub(crate) const ACK_DELAY: Nanos = Nanos::from_micros(50);
/// The highest message limit that can be set.
pub const MAX_MESSAGE_LIMIT: usize = 1 << 31;
/// The lowest message limit that can be set.
pub const MIN_MESSAGE_LIMIT: usize = 32 << 10;

/// The longest bundle of short messages.
pub(crate) const MAX_BUNDLE_BYTES: usize = 24 << 10;
/// The credit that a session always has, once its messages are read. Any bundle fits in it.
pub(crate) const BASE_CREDIT: u64 = 32 << 10;
/// A chunk up to this length may be sent eagerly, on credit. A longer one needs a rendezvous.
pub(crate) const MAX_EAGER_BYTES: u32 = 256 << 10;
/// A chunk shorter than this always finds credit, and so never goes by rendezvous.
pub(crate) const MIN_RENDEZVOUS_BYTES: usize = 16 << 10;
/// How far past a channel's oldest unfinished chunk a sender may go.
pub(crate) const CHUNK_WINDOW: usize = 4096;

/// The credit that a chunk costs: its bytes and its bookkeeping.
pub(crate) fn credit_cost(len: u32) -> u64 {
    u64::from(len) + 192
}
