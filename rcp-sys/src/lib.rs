//! Reliable messages, streams and multicast on raw Ethernet.
#![allow(dead_code, unused_imports)]

mod host_table;
mod interface;
#[cfg(feature = "lab")]
pub mod lab;
mod link;
mod os;

pub use host_table::{HostTable, HostTableError};
pub use interface::Interface;
pub use link::LinkError;
pub use link::raw;
