//! The RCP protocol as state machines.

mod addr;
mod batch;
pub mod wire;

pub use addr::{Addr, Host, LinkId, Multicast, Port};
pub use batch::{Batch, LinkProfile, Outgoing};
