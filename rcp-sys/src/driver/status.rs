//! Telling `rcp-ctl stat` what the driver is doing.
//!
//! A thread of its own sleeps on the listener, so the protocol's loops never look at it.

use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{getsockopt, sockopt};
use socket2::SockRef;

use crate::diagnosis::{self, LinkStatus};
use crate::os::fork::Generation;
use crate::threads::spawn_without_signals;

/// A client that reads nothing for this long makes way for the next.
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);
/// While the process is out of descriptors, the listener stays readable.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

/// Dropping it ends the thread.
#[derive(Debug)]
pub(super) struct StatusServer {
    listener: Arc<UnixListener>,
    generation: Generation,
}

impl StatusServer {
    /// `status` is `None` once there is nothing left to tell.
    pub fn start(status: impl Fn() -> Option<LinkStatus> + Send + 'static) -> io::Result<Self> {
        let listener = Arc::new(diagnosis::listen()?);
        let server = Self { listener: Arc::clone(&listener), generation: Generation::current() };
        spawn_without_signals("rcp-stat", move || serve(&listener, status))?;
        Ok(server)
    }
}

impl Drop for StatusServer {
    fn drop(&mut self) {
        // After a fork the listener is still the parent's.
        if !self.generation.is_inherited() {
            _ = SockRef::from(&self.listener).shutdown(std::net::Shutdown::Both);
        }
    }
}

fn serve(listener: &UnixListener, status: impl Fn() -> Option<LinkStatus>) {
    loop {
        // A blocking `accept` would keep one of the application's descriptor numbers reserved.
        let mut polled = [PollFd::new(listener.as_fd(), PollFlags::POLLIN)];
        _ = poll(&mut polled, PollTimeout::NONE);
        if polled[0].revents().is_some_and(|events| events.contains(PollFlags::POLLHUP)) {
            return;
        }
        match listener.accept() {
            Ok((client, _)) => _ = answer(&client, &status),
            Err(_) => thread::sleep(PAUSE_AFTER_FAILURE),
        }
    }
}

fn answer(client: &UnixStream, status: impl Fn() -> Option<LinkStatus>) -> io::Result<()> {
    let user = getsockopt(client, sockopt::PeerCredentials)?.uid();
    if !diagnosis::may_see(user, nix::unistd::geteuid().as_raw()) {
        return Ok(());
    }
    let Some(status) = status() else { return Ok(()) };
    client.set_write_timeout(Some(WRITE_TIMEOUT))?;
    let mut out = BufWriter::new(client);
    serde_json::to_writer(&mut out, &status)?;
    out.flush()
}
