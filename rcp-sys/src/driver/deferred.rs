//! What is found under the lock, and must be done without it.
//!
//! Wakers and destructors are the application's code, which may call a socket. And a thread that
//! is woken under the lock would only wait for it.

use std::task::Waker;

use super::platform::Wakeups;
use super::platform::thread::Thread;
use crate::worker::{Completion, Job};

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

    /// Does it all, and keeps the memory. Returns what the worker must be told.
    pub fn run(&mut self, wakeups: &Wakeups) -> Vec<Completion> {
        for waiter in self.wakes.drain(..) {
            match waiter {
                Waiter::Sleeper => wakeups.wake_sleeper(),
                Waiter::Follower(thread) => thread.unpark(),
                Waiter::Task(waker) => waker.wake(),
            }
        }
        self.jobs.drain(..).filter_map(Job::run).collect()
    }
}
