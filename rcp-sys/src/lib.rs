//! Reliable messages, streams and multicast on raw Ethernet, with the API of `std::net`.
//!
//! ```no_run
//! use rcp_sys::RcpSocket;
//!
//! let socket = RcpSocket::bind(":7000")?;
//! socket.send_to(b"hello", "node2:7000")?; // returns once queued
//!
//! let mut buffer = [0; 1024];
//! let (len, from) = socket.recv_from(&mut buffer)?;
//! socket.flush()?; // everything sent so far is acknowledged
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! [`RcpSocket`] is like `UdpSocket`, but reliable and for messages of any size. [`RcpListener`]
//! and [`RcpStream`] mirror their TCP namesakes. [`GroupSender`] and [`GroupReceiver`] are reliable
//! multicast. Each needs the cluster's [`Key`] unless it is told
//! to be open; [`Config`] has that and the other settings. Errors are [`std::io::Error`]s with a
//! typed cause inside, mostly an [`Error`].

/// `unwrap`, and a `main` that returns an error, print its `Debug` form. That must have the remedy.
macro_rules! debug_as_display {
    ($error:ty) => {
        impl std::fmt::Debug for $error {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(self, f)
            }
        }
    };
}

// First, because it has macros that the groups use too.
#[macro_use]
mod socket;

mod addr;
mod clock;
mod config;
pub mod diagnosis;
mod driver;
mod error;
mod group;
mod host_table;
mod interface;
mod key;
#[cfg(feature = "lab")]
pub mod lab;
mod link;
mod namespace;
mod node_name;
mod open_files;
mod os;
#[doc(hidden)]
pub mod text_file;
mod threads;
#[cfg(feature = "tokio")]
pub mod tokio;
mod unix_server;
mod wait;
mod wording;
mod worker;

pub use addr::{RcpAddr, ToRcpAddr};
pub use config::{Config, LinkKind};
pub use error::Error;
pub use group::{Group, GroupEvent, GroupReceiver, GroupSender, Member, Origin};
pub use host_table::HostTableError;
pub use interface::Interface;
pub use key::{Key, KeyError};
pub use link::{LinkCounters, LinkError, raw};
pub use node_name::answers_to;
pub use rcp_core::group::Slow;
pub use rcp_core::{Cause, Channel, Counters, DropReason, Drops, Hint, Limit, Message, Outcome};
pub use socket::{
    Incoming, LinkInfo, PeerEvent, PeerStats, RcpListener, RcpSocket, RcpStream, Received, Ticket,
};
pub use wait::Wait;
#[doc(hidden)]
pub use wording::name_flags_in_errors;
