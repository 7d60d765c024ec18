//! Addresses as users write and see them.

mod conversions;
mod resolved;
mod spec;

pub use conversions::ToRcpAddr;
pub(crate) use resolved::Node;
pub use resolved::RcpAddr;
pub(crate) use spec::{Candidates, Named, OwnedAddr, Written, bad_address};
