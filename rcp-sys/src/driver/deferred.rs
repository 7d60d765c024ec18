//! What is found under the lock, and must be done without it.
//!
//! Wakers and destructors are the application's code, which may call a socket. And a thread that
//! is woken under the lock would only wait for it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::Waker;

use super::platform::Wakeups;
use super::platform::thread::Thread;
use crate::worker::{Job, JobResult};

/// Somebody to wake.
#[derive(Clone)]
pub(super) enum Waiter {
    /// The thread that sleeps on the links.
    Sleeper,
    /// A parked thread.
    Follower(Thread),
    Task(Waker),
}

#[derive(Default)]
pub(super) struct Deferred {
    pub wakes: Vec<Waiter>,
    pub jobs: Vec<Job>,
}

impl Deferred {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.wakes.is_empty() && self.jobs.is_empty()
    }

    /// Does the part that is the library's own. Returns what the worker must be told.
    pub fn run_own(&mut self, wakeups: &Wakeups) -> Vec<JobResult> {
        for waiter in &self.wakes {
            match waiter {
                Waiter::Sleeper => wakeups.wake_sleeper(),
                Waiter::Follower(thread) => thread.unpark(),
                Waiter::Task(_) => {}
            }
        }
        self.jobs.extract_if(.., |job| !job.calls_application()).filter_map(Job::run).collect()
    }

    /// Does the rest, and keeps the memory.
    pub fn run_application_code(&mut self) {
        for waiter in self.wakes.drain(..) {
            if let Waiter::Task(waker) = waiter {
                contain_panic(|| waker.wake());
            }
        }
        self.jobs.drain(..).for_each(|job| contain_panic(|| _ = job.run()));
    }
}

/// The panic has been reported by then. It is no fault of the thread that happens to poll, which
/// may be the background thread that every socket relies on.
fn contain_panic(code: impl FnOnce()) {
    _ = catch_unwind(AssertUnwindSafe(code));
}
