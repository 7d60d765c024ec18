//! Messages on their way out: queued, bundled or split, funded, and kept until acknowledged.

mod allowance;
mod content;
mod lane;
mod outbox;
mod ticket;

pub(crate) use self::allowance::Allowance;
pub(crate) use self::content::{Content, bundle_limit};
pub(crate) use self::lane::{Extent, Next};
pub(crate) use self::outbox::Outbox;
pub use self::outbox::SendMode;
pub(crate) use self::ticket::Fate;
pub use self::ticket::{Outcome, Ticket};
