//! Everything that the driver asks of the system: threads, locks, the clock, and sleeping on
//! descriptors. The model check runs the rest of the driver on a simulation of this file.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
pub(super) use std::sync::atomic::AtomicUsize;
pub(super) use std::sync::{Mutex, MutexGuard};
pub(super) use std::{thread, thread_local};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use rcp_core::Time;

use crate::clock;
pub(super) use crate::clock::now;
use crate::interface::MAX_INTERFACES;

/// The same-host link and two for each interface. Sleeping on them allocates nothing.
const MAX_LINKS: usize = 1 + 2 * MAX_INTERFACES;

#[inline]
pub(super) fn current_core() -> usize {
    nix::sched::sched_getcpu().unwrap_or(0)
}

/// A descriptor that is readable from [`Flag::raise`] until [`Flag::lower`].
#[derive(Debug)]
pub(crate) struct Flag(EventFd);

impl Flag {
    pub fn new() -> io::Result<Self> {
        Ok(Self(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?))
    }

    // Neither can fail, except by finding the flag as it would leave it.
    pub(super) fn raise(&self) {
        _ = self.0.write(1);
    }

    pub(super) fn lower(&self) {
        _ = self.0.read();
    }
}

impl AsFd for Flag {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// What the threads of one driver sleep on.
pub(super) struct Wakeups {
    links: Vec<Arc<OwnedFd>>,
    /// Wakes the application's thread that sleeps on the links.
    sleeper: Flag,
    /// Wakes the background thread.
    timer: TimerFd,
}

impl Wakeups {
    pub fn new(links: Vec<OwnedFd>) -> io::Result<Self> {
        let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, flags)?;
        Ok(Self { links: links.into_iter().map(Arc::new).collect(), sleeper: Flag::new()?, timer })
    }

    /// What an application must poll to do the background thread's job.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.links.iter().map(AsFd::as_fd).chain([self.timer.as_fd()])
    }

    /// The same-host link's is the first.
    #[cfg(feature = "tokio")]
    pub fn links(&self) -> &[Arc<OwnedFd>] {
        &self.links
    }

    pub fn wake_sleeper(&self) {
        self.sleeper.raise();
    }

    /// Also resets the timer if it has gone off.
    pub fn set_timer(&self, at: Time) {
        let set = match at {
            Time::NEVER => self.timer.unset(),
            // Zero would mean never.
            at => {
                let at = Expiration::OneShot(clock::timespec(at.max(Time(1)) - Time(0)));
                self.timer.set(at, TimerSetTimeFlags::TFD_TIMER_ABSTIME)
            }
        };
        set.expect("the timer and the time are valid");
    }

    /// Sleeps until [`Wakeups::wake_sleeper`] or a link is readable. Returns whether a link is.
    pub fn wait_as_sleeper(&self, until: Time) -> bool {
        let (is_woken, is_readable) = wait(self.sleeper.as_fd(), &self.links, until);
        if is_woken {
            self.sleeper.lower();
        }
        is_readable
    }

    /// Sleeps until the timer goes off or a link is readable. Returns whether a link is.
    pub fn wait_as_background(&self, until: Time) -> bool {
        wait(self.timer.as_fd(), &self.links, until).1
    }

    pub fn wait_for_timer(&self, until: Time) {
        wait(self.timer.as_fd(), &[], until);
    }
}

/// Sleeps until `own` or a link is readable. Returns whether each of the two is.
fn wait(own: BorrowedFd<'_>, links: &[Arc<OwnedFd>], until: Time) -> (bool, bool) {
    let descriptor = |index: usize| {
        index.checked_sub(1).and_then(|link| links.get(link)).map_or(own, AsFd::as_fd)
    };
    let mut polled: [_; 1 + MAX_LINKS] =
        std::array::from_fn(|index| PollFd::new(descriptor(index), PollFlags::POLLIN));
    let polled = &mut polled[..=links.len()];
    // A signal only ends the sleep early, which every caller allows for.
    _ = ppoll(polled, (until != Time::NEVER).then(|| clock::timespec(until - now())), None);
    let is_ready = |polled: &PollFd<'_>| polled.any() == Some(true);
    (is_ready(&polled[0]), polled[1..].iter().any(is_ready))
}
