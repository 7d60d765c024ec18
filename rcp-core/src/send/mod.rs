//! Messages on their way out: queued, bundled or fragmented, and kept until acknowledged.

mod channel_queue;
mod content;
mod credit;
mod extent;
mod outbox;
mod ticket;

pub(crate) use self::channel_queue::Next;
pub(crate) use self::content::{Content, Framing, bundle_limit};
pub(crate) use self::credit::SendCredit;
pub(crate) use self::extent::Extent;
pub(crate) use self::outbox::Outbox;
pub(crate) use self::ticket::Completion;
pub use self::ticket::{Outcome, Ticket};
