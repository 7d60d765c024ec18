//! Frames on their way in: recorded, funded, put together, and queued for the application.

mod admission;
mod arrivals;
mod grant;
mod inbox;
mod partial;
mod reassembly;

pub(crate) use self::admission::{Admissions, Decision, Request, STALL, Standing};
pub(crate) use self::arrivals::{ACK_DELAY, ReceivedFrames};
pub(crate) use self::grant::{CreditBudget, Grant, Update};
pub use self::inbox::Body;
pub(crate) use self::inbox::{Chunk, Inbox, Receipt};
pub(crate) use self::partial::Partial;
pub(crate) use self::reassembly::Reassembly;
