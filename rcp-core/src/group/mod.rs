//! Reliable multicast.
//!
//! A sender cuts its messages into numbered segments and multicasts each once. Members report their
//! gaps, and the sender repairs those with parity over blocks of segments, as NORM does (RFC 5740).
//! One member, the *acker*, acknowledges frames and so drives the congestion window, as in PGMCC.
//!
//! Every member also keeps a unicast session with the sender. It carries the group's key, liveness
//! and the member's reports, and the segments too if multicast does not reach that member.

mod backoff;
mod block;
mod limits;
mod name;
mod parity;
mod receiver;
mod sender;
mod sessions;
mod wire;

pub use self::name::GroupName;
pub use self::receiver::{Interruption, Next, Origin, Receiver};
pub use self::sender::{Change, Event, MemberStats, Sender, Slow};
