//! Messages on their way out: queued, packed or split, funded, and kept until acknowledged.

mod allowance;
mod content;
mod lane;
mod outbox;
mod ticket;

pub(crate) use self::allowance::Allowance;
pub(crate) use self::content::{Content, pack_limit};
pub(crate) use self::lane::{Chunk, Next};
pub use self::outbox::Haste;
pub(crate) use self::outbox::Outbox;
pub(crate) use self::ticket::Fate;
pub use self::ticket::{Outcome, Ticket};
