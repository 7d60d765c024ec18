//! The sockets that applications hold.

#[macro_use]
mod common;
mod address_book;
mod binding;
mod close;
mod connector;
mod descriptor;
mod handle;
mod listener;
mod messages;
mod options;
mod receive;
mod resolve;
mod stats;
mod stream;

pub(crate) use self::binding::Binding;
pub(crate) use self::close::Close;
#[cfg(feature = "tokio")]
pub(crate) use self::connector::Connector;
pub(crate) use self::handle::{Handle, Outgoing};
pub use self::listener::{Incoming, RcpListener};
pub use self::messages::{RcpSocket, Ticket};
pub(crate) use self::receive::Receive;
pub use self::stats::{LinkInfo, PeerStats};
pub use self::stream::RcpStream;
