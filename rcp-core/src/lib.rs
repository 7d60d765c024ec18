//! The RCP protocol as state machines: no I/O, no clock and no threads.
//!
//! A driver owns the links and the clock, and runs each [`Machine`] in a loop. Programs use the
//! `rcp-sys` crate, which is such a driver; `docs/protocol.md` is the specification.

mod addr;
mod batch;
mod counters;
mod crypto;
mod defer;
pub mod echo;
mod endpoint;
mod failure;
mod flight;
pub mod group;
mod handshake;
mod limits;
mod link;
mod machine;
mod message;
mod messages;
pub mod names;
mod path;
mod pool;
pub mod query;
mod receive;
pub mod schedule;
mod send;
mod sequence;
mod session;
mod settings;
mod stats;
mod streams;
mod table;
#[cfg(test)]
mod testing;
mod time;
pub mod wire;

pub use addr::{Addr, Host, LinkId, Multicast, Port};
pub use batch::{Batch, Outgoing};
pub use counters::{Counters, DropReason, Drops};
pub use crypto::{ClusterKey, unguessable};
pub use defer::DeferQueue;
pub use endpoint::Role;
pub use failure::{Cause, Failure, Hint, SendError};
pub use handshake::{Job, JobOutput};
pub use limits::{MAX_MESSAGE_LIMIT, MAX_WINDOW_FRAMES, MIN_MESSAGE_LIMIT};
pub use link::{LinkProfile, Medium};
pub use machine::{Machine, MachineConfig, Work};
pub use message::{Channel, Message, SendMode};
pub use messages::{MessageEndpoint, PeerChange, SendPermit};
pub use pool::{Buffer, Pool};
pub use receive::Body;
pub use send::{Outcome, Ticket};
pub use settings::Settings;
pub use stats::{FlowStats, Limit, PathStats, PathUse};
pub use streams::{StreamEndpoint, StreamId};
pub use table::PeerId;
pub use time::{Nanos, Time};
pub use wire::Frame;
