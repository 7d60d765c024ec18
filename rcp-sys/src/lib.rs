//! Reliable messages, streams and multicast on raw Ethernet.

mod link;
mod os;
