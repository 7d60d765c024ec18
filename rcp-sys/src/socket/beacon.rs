//! The descriptor that tells `poll` and `epoll` when to call a socket.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use crate::driver::{Bell, Driver};

/// A bell that knows whether it is ringing. It changes only under the driver's lock.
#[derive(Debug)]
struct Lamp {
    bell: Arc<Bell>,
    is_lit: AtomicBool,
}

impl Lamp {
    fn set(&self, lit: bool) {
        match (self.is_lit.swap(lit, Ordering::Relaxed), lit) {
            (false, true) => self.bell.ring(),
            (true, false) => self.bell.silence(),
            _ => {}
        }
    }
}

impl Wake for Lamp {
    fn wake(self: Arc<Self>) {
        self.set(true);
    }
}

#[derive(Debug)]
pub(super) struct Beacon {
    lamp: Arc<Lamp>,
    /// Two wakers for the one lamp, so that waiting to read does not cancel waiting to retry.
    pub on_readable: Waker,
    pub on_retry: Waker,
    /// The lamp with the links and timers, for when no background thread watches those.
    with_links: Option<Epoll>,
}

struct Relay(Waker);

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.0.wake_by_ref();
    }
}

impl Beacon {
    pub fn new(unattended: Option<&Driver>) -> io::Result<Self> {
        let lamp = Arc::new(Lamp { bell: Bell::new()?, is_lit: AtomicBool::new(false) });
        let with_links = unattended.map(|driver| {
            let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
            for descriptor in driver.descriptors().chain([lamp.bell.as_fd()]) {
                epoll.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
            }
            nix::Result::Ok(epoll)
        });
        let on_readable = Waker::from(Arc::clone(&lamp));
        let on_retry = Waker::from(Arc::new(Relay(on_readable.clone())));
        Ok(Self { with_links: with_links.transpose()?, lamp, on_readable, on_retry })
    }

    pub fn set(&self, lit: bool) {
        self.lamp.set(lit);
    }

    pub fn covers_links(&self) -> bool {
        self.with_links.is_some()
    }
}

impl AsFd for Beacon {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.with_links.as_ref().map_or(self.lamp.bell.as_fd(), |epoll| epoll.0.as_fd())
    }
}
