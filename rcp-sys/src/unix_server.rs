//! A thread that sleeps on a Unix listener, so that the protocol's loops never look at that.

use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::SockRef;

use crate::os::fork::Generation;
use crate::threads::spawn_without_signals;

/// While the process is out of descriptors, the listener stays readable.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

/// Dropping it ends the thread.
#[derive(Debug)]
pub(crate) struct UnixServer {
    listener: Arc<UnixListener>,
    generation: Generation,
}

impl UnixServer {
    pub fn start(
        thread_name: &str,
        listener: UnixListener,
        answer: impl Fn(&UnixStream) + Send + 'static,
    ) -> io::Result<Self> {
        let listener = Arc::new(listener);
        let server = Self { listener: Arc::clone(&listener), generation: Generation::current() };
        spawn_without_signals(thread_name, move || serve(&listener, answer))?;
        Ok(server)
    }
}

impl Drop for UnixServer {
    fn drop(&mut self) {
        // After a fork the listener is still the parent's.
        if !self.generation.is_inherited() {
            _ = SockRef::from(&self.listener).shutdown(std::net::Shutdown::Both);
        }
    }
}

fn serve(listener: &UnixListener, answer: impl Fn(&UnixStream)) {
    loop {
        // A blocking `accept` would keep one of the application's descriptor numbers reserved.
        let mut polled = [PollFd::new(listener.as_fd(), PollFlags::POLLIN)];
        _ = poll(&mut polled, PollTimeout::NONE);
        if polled[0].revents().is_some_and(|events| events.contains(PollFlags::POLLHUP)) {
            return;
        }
        match listener.accept() {
            Ok((client, _)) => answer(&client),
            Err(_) => thread::sleep(PAUSE_AFTER_FAILURE),
        }
    }
}
