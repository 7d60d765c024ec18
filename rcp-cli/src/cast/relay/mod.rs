//! What a sender and its receivers share where multicast does not reach them all.
//!
//! The pass is then a stream of bytes: signed batches back to back. Each node keeps the latest part in
//! a [`Log`], from which it feeds the next node, and the first node of a rack its neighbours by multicast.

mod feed;
mod log;
mod rack;
mod signature;

pub use self::feed::{Feeds, HOP_BYTES, RackFeed, parse_part};
pub use self::log::{Log, Marks};
pub use self::rack::{Site, rack_group};
pub use self::signature::{FRAME_HEAD_BYTES, Signer, batch_len, verify};
