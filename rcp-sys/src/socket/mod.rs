//! The sockets that applications hold.

#[macro_use]
mod common;
mod address_book;
mod beacon;
mod binding;
mod handle;
mod inlet;
mod listener;
mod messages;
mod options;
mod resolve;
mod stats;
mod stream;

pub(crate) use self::binding::Binding;
pub(crate) use self::handle::Handle;
pub(crate) use self::inlet::Inlet;
pub use self::listener::{Incoming, RcpListener};
pub use self::messages::{RcpSocket, Ticket};
pub use self::stats::{LinkInfo, PeerStats};
pub use self::stream::RcpStream;

/// A drop has nobody to return a failure to.
pub(crate) fn warn_of_unseen(closed: std::io::Result<()>) {
    if let Err(error) = closed
        && error.kind() != std::io::ErrorKind::WouldBlock
        && crate::Error::of(&error) != Some(&crate::Error::Forked)
    {
        tracing::warn!("a dropped socket did not deliver everything: {error}");
    }
}
