//! One epoll descriptor for all the sockets of the same-host link.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};

/// The most connections in each direction. Beyond that, idle ones are closed and made anew.
pub(super) const MAX_CONNECTIONS: usize = 1024;
const EVENTS_PER_CALL: usize = 64;

/// What has become ready, with its key in the table that holds it.
#[derive(Clone, Copy, Debug)]
pub(super) enum Source {
    Listener(usize),
    Inbound(usize),
    Outbound(usize),
    Multicast(usize),
    Waker,
}

impl Source {
    fn event(self) -> EpollEvent {
        let (tag, key, trigger) = match self {
            // A process that is out of descriptors cannot accept, and must not spin on that.
            Self::Listener(key) => (0, key, EpollFlags::EPOLLET),
            Self::Inbound(key) => (1, key, EpollFlags::empty()),
            Self::Outbound(key) => (2, key, EpollFlags::empty()),
            Self::Multicast(key) => (3, key, EpollFlags::empty()),
            Self::Waker => (4, 0, EpollFlags::empty()),
        };
        EpollEvent::new(EpollFlags::EPOLLIN | trigger, (key as u64) << 8 | tag)
    }

    fn of(event: EpollEvent) -> Self {
        let key = (event.data() >> 8) as usize;
        match event.data() as u8 {
            0 => Self::Listener(key),
            1 => Self::Inbound(key),
            2 => Self::Outbound(key),
            3 => Self::Multicast(key),
            _ => Self::Waker,
        }
    }
}

#[derive(Debug)]
pub(super) struct Events {
    epoll: Epoll,
    waker: EventFd,
}

impl Events {
    pub(super) fn new() -> io::Result<Self> {
        let events = Self {
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            waker: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
        };
        events.add(&events.waker, Source::Waker)?;
        Ok(events)
    }

    pub(super) fn add(&self, socket: impl AsFd, source: Source) -> nix::Result<()> {
        self.epoll.add(socket, source.event())
    }

    /// Reports a listener again if connections still wait on it.
    pub(super) fn repeat(&self, socket: impl AsFd, source: Source) {
        let _ = self.epoll.modify(socket, &mut source.event());
    }

    /// Closing a socket is not enough: a forked child may hold it open.
    pub(super) fn remove(&self, socket: impl AsFd) {
        let _ = self.epoll.delete(socket);
    }

    /// Makes the descriptor readable until [`Self::clear_waker`].
    pub(super) fn wake(&self) {
        let _ = self.waker.write(1);
    }

    pub(super) fn clear_waker(&self) {
        let _ = self.waker.read();
    }

    pub(super) fn ready(&self) -> io::Result<impl Iterator<Item = Source> + use<>> {
        let mut events = [EpollEvent::empty(); EVENTS_PER_CALL];
        let count = match self.epoll.wait(&mut events, EpollTimeout::ZERO) {
            Err(Errno::EINTR) => 0,
            other => other?,
        };
        Ok(events.into_iter().take(count).map(Source::of))
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}
