//! Messages on their way in: given room, put together, and queued for the application.

mod credit;
mod inbox;
mod partial;
mod reassembly;
mod rendezvous;

pub(crate) use self::credit::{CreditBudget, CreditUpdate, ReceiveCredit};
pub use self::inbox::Body;
pub(crate) use self::inbox::{Charge, Chunk, Inbox};
pub(crate) use self::partial::Partial;
pub(crate) use self::reassembly::Reassembly;
pub(crate) use self::rendezvous::{Decision, Progress, RendezvousQueue, Request};
