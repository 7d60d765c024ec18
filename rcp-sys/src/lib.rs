//! Reliable messages, streams and multicast on raw Ethernet.

#[cfg(feature = "lab")]
pub mod lab;
mod link;
mod os;
