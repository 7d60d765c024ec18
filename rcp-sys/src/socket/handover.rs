//! Giving a closed listener's port to the next socket that wants it, in any process.
//!
//! The streams that outlive the listener still use the port. They move to another only when it is
//! asked for, since a firewall may let nothing but the first one through.

use std::io::{self, Read};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use super::binding::Binding;
use crate::namespace::Namespace;
use crate::unix_server::UnixServer;

/// How long a bind waits for a process that has been asked. One that is stopped never answers.
const TIMEOUT: Duration = Duration::from_secs(2);

fn name(port: u16) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("rcp-closed/{port}"))
}

/// Offers the port for as long as the result lasts. Where no thread can wait for takers, the
/// streams move at once.
pub(super) fn offer(binding: &Arc<Binding>) -> Option<UnixServer> {
    // The new port would be opened in the wrong place.
    if binding.settings().namespace() != Namespace::current() {
        return None;
    }
    let start = || {
        let listener = UnixListener::bind_addr(&name(binding.local_addr.port())?)?;
        let binding = Arc::downgrade(binding);
        UnixServer::start("rcp-port", listener, move |_taker| {
            binding.upgrade().inspect(|binding| binding.vacate());
        })
    };
    let server = binding.choices.background.then(start).and_then(Result::ok);
    if server.is_none() {
        binding.vacate();
    }
    server
}

/// Asks for the port, and waits until whoever has offered it, if anybody, has let it go.
pub(super) fn request(port: u16) {
    let ask = || {
        let mut holder = UnixStream::connect_addr(&name(port)?)?;
        holder.set_read_timeout(Some(TIMEOUT))?;
        holder.read(&mut [0])
    };
    // Binding again tells whether it has worked.
    _ = ask();
}
