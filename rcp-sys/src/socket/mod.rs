//! The sockets that applications hold.

#[macro_use]
mod common;
mod address_book;
mod binding;
mod close;
mod connector;
mod descriptor;
#[cfg(feature = "tokio")]
mod full_queues;
mod handle;
mod handover;
mod listener;
mod message_port;
mod messages;
mod options;
mod peer_event;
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
pub use self::message_port::Ticket;
pub use self::messages::RcpSocket;
pub use self::peer_event::{PeerEvent, Received};
pub(crate) use self::receive::Receive;
pub use self::stats::{LinkInfo, PeerStats};
pub use self::stream::RcpStream;
