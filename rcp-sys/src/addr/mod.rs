//! Addresses as users write and see them.

mod resolved;
mod spec;

pub(crate) use resolved::Node;
pub use resolved::RcpAddr;
pub use spec::ToRcpAddr;
pub(crate) use spec::{Named, Written, bad_address};
