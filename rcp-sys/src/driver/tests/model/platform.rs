//! The driver's `platform`, on `shuttle` and in virtual time.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use rcp_core::Time;
pub use shuttle::sync::atomic::AtomicUsize;
pub use shuttle::sync::{Mutex, MutexGuard};
pub use shuttle::thread_local;

pub use super::world::now;
use super::world::{block_until, on_change, unless};
use crate::worker::testing::Cable;

shuttle::lazy_static! {
    /// The driver has the near end.
    pub static ref CABLE: Cable = Cable::new(on_change);
}

/// All threads share one.
pub fn current_core() -> usize {
    0
}

#[derive(Debug, Default)]
pub struct Flag(AtomicBool);

impl Flag {
    pub fn raise(&self) {
        self.0.store(true, Relaxed);
        on_change();
    }

    pub fn lower(&self) {
        self.0.store(false, Relaxed);
    }

    pub fn is_raised(&self) -> bool {
        self.0.load(Relaxed)
    }

    pub fn wait(&self, until: Time) {
        block_until(|| unless(self.is_raised(), until));
    }
}

pub struct Wakeups {
    sleeper: Flag,
    timer: AtomicU64,
}

impl Wakeups {
    pub fn new(_: Vec<OwnedFd>) -> io::Result<Self> {
        Ok(Self { sleeper: Flag::default(), timer: AtomicU64::new(Time::NEVER.0) })
    }

    pub fn wake_sleeper(&self) {
        self.sleeper.raise();
    }

    pub fn set_timer(&self, at: Time) {
        self.timer.store(at.0, Relaxed);
        on_change();
    }

    pub fn wait_as_sleeper(&self, until: Time) -> bool {
        block_until(|| unless(self.sleeper.is_raised() || CABLE.near.is_readable(), until));
        self.sleeper.lower();
        CABLE.near.is_readable()
    }

    pub fn wait_as_background(&self, until: Time) -> bool {
        block_until(|| unless(CABLE.near.is_readable(), until.min(self.timer())));
        CABLE.near.is_readable()
    }

    pub fn wait_for_timer(&self, until: Time) {
        block_until(|| until.min(self.timer()));
    }

    fn timer(&self) -> Time {
        Time(self.timer.load(Relaxed))
    }
}

pub mod thread {
    use std::sync::Arc;
    use std::time::Duration;

    use rcp_core::Time;
    pub use shuttle::thread::yield_now;

    use super::{Flag, block_until, now};

    #[derive(Clone, Default)]
    pub struct Thread(Arc<Flag>);

    shuttle::thread_local! {
        static CURRENT: Thread = Thread::default();
    }

    impl Thread {
        pub fn unpark(&self) {
            self.0.raise();
        }
    }

    pub fn current() -> Thread {
        CURRENT.with(Thread::clone)
    }

    pub fn park() {
        park_until(Time::NEVER);
    }

    pub fn park_timeout(timeout: Duration) {
        park_until(now() + timeout.into());
    }

    pub fn sleep(length: Duration) {
        let until = now() + length.into();
        block_until(|| until);
    }

    fn park_until(until: Time) {
        let Thread(token) = current();
        token.wait(until);
        token.lower();
    }
}
