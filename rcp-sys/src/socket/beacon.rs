//! The descriptor that tells `poll` and `epoll` when to call a socket.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use parking_lot::Mutex;

use crate::driver::{Bell, Driver};

/// Why a socket wants a call. Each is put out by the call that it asks for, and by no other.
#[derive(Clone, Copy, Debug)]
pub(super) enum Reason {
    Readable,
    /// A call that failed with `WouldBlock` on the sending side is worth repeating.
    Retry,
}

#[derive(Debug, Default)]
struct Lamp {
    reasons: Mutex<[bool; 2]>,
    /// Made only when the application asks for the descriptor.
    bell: OnceLock<Arc<Bell>>,
}

impl Lamp {
    fn set(&self, reason: Reason, holds: bool) {
        let mut reasons = self.reasons.lock();
        let has_changed = std::mem::replace(&mut reasons[reason as usize], holds) != holds;
        match self.bell.get().filter(|_| has_changed) {
            // Also if it is ringing already, for the sake of an edge-triggered `epoll`.
            Some(bell) if holds => bell.ring(),
            Some(bell) if !reasons.contains(&true) => bell.silence(),
            _ => {}
        }
    }
}

struct Switch(Arc<Lamp>, Reason);

impl Wake for Switch {
    fn wake(self: Arc<Self>) {
        self.0.set(self.1, true);
    }
}

#[derive(Debug)]
pub(super) struct Beacon {
    lamp: Arc<Lamp>,
    switches: [Waker; 2],
    /// The bell with the links and timers, for when no background thread watches those.
    with_links: OnceLock<Epoll>,
}

impl Beacon {
    pub fn new() -> Self {
        let lamp = Arc::new(Lamp::default());
        let switch = |reason| Waker::from(Arc::new(Switch(Arc::clone(&lamp), reason)));
        Self {
            switches: [Reason::Readable, Reason::Retry].map(switch),
            lamp,
            with_links: OnceLock::new(),
        }
    }

    /// Makes the descriptor, which must not exist yet.
    pub fn open(&self, unattended: Option<&Driver>) -> io::Result<()> {
        let bell = Bell::new()?;
        if let Some(driver) = unattended {
            let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
            for descriptor in driver.descriptors().chain([bell.as_fd()]) {
                epoll.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
            }
            self.with_links.get_or_init(|| epoll);
        }
        let reasons = self.lamp.reasons.lock();
        if reasons.contains(&true) {
            bell.ring();
        }
        self.lamp.bell.get_or_init(|| bell);
        Ok(())
    }

    #[inline]
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        let bell = self.lamp.bell.get()?;
        Some(self.with_links.get().map_or(bell.as_fd(), |epoll| epoll.0.as_fd()))
    }

    pub fn covers_links(&self) -> bool {
        self.with_links.get().is_some()
    }

    pub fn set(&self, reason: Reason, holds: bool) {
        self.lamp.set(reason, holds);
    }

    /// What lights the lamp for this reason when it is woken.
    pub fn switch(&self, reason: Reason) -> &Waker {
        &self.switches[reason as usize]
    }
}
