//! The descriptor that tells `poll` and `epoll` when to call a socket.

#[cfg(feature = "mio")]
mod mio;

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use nix::sys::socket::{setsockopt, sockopt};

use crate::driver::{Call, Direction, Driver, Signal};
use crate::open_files;

/// A Unix socket is writable while a quarter of its buffer or less is taken. This is more than
/// that of the least buffer, which has 4.5 KiB, and still goes in one piece.
const BALLAST_BYTES: usize = 2048;

#[derive(Debug)]
pub(super) struct Descriptor {
    pair: Arc<SocketPair>,
    /// The pair with the links and the timer, where no background thread watches those.
    with_links: Option<Epoll>,
}

impl Descriptor {
    /// If the application must do the background thread's job, `unattended` is the driver.
    pub fn open(unattended: Option<&Driver>) -> io::Result<Self> {
        Self::try_open(unattended).map_err(open_files::explain)
    }

    fn try_open(unattended: Option<&Driver>) -> io::Result<Self> {
        let pair = Arc::new(SocketPair::new()?);
        let Some(driver) = unattended else { return Ok(Self { pair, with_links: None }) };
        let epoll = driver.epoll()?;
        epoll.add(&pair.polled, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        Ok(Self { pair, with_links: Some(epoll) })
    }

    /// Makes it follow the call's source.
    pub fn attach(&self, call: &mut Call<'_>) {
        if self.with_links.is_some() {
            call.worker().links_mut().watch();
        }
        call.attach_descriptor(Arc::<SocketPair>::clone(&self.pair));
        call.transmit();
    }

    pub fn detach(&self, call: &mut Call<'_>) {
        if self.with_links.is_some() {
            call.worker().links_mut().unwatch();
        }
        call.detach_descriptor();
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.with_links.as_ref().map_or(self.pair.polled.as_fd(), |epoll| epoll.0.as_fd())
    }
}

/// Unlike an eventfd or a pipe, a socket can be neither readable nor writable.
#[derive(Debug)]
struct SocketPair {
    polled: UnixStream,
    hidden: UnixStream,
}

impl SocketPair {
    fn new() -> io::Result<Self> {
        let (polled, hidden) = UnixStream::pair()?;
        polled.set_nonblocking(true)?;
        hidden.set_nonblocking(true)?;
        setsockopt(&polled, sockopt::SndBuf, &0)?;
        Ok(Self { polled, hidden })
    }
}

impl Signal for SocketPair {
    fn set(&self, direction: Direction, is_ready: bool) {
        let (mut polled, mut hidden) = (&self.polled, &self.hidden);
        // Each write goes to an empty buffer, and each read takes that write.
        _ = match (direction, is_ready) {
            (Direction::Read, true) => hidden.write(&[0]),
            (Direction::Read, false) => polled.read(&mut [0]),
            (Direction::Write, true) => hidden.read(&mut [0; BALLAST_BYTES]),
            (Direction::Write, false) => polled.write(&[0; BALLAST_BYTES]),
        };
    }
}
