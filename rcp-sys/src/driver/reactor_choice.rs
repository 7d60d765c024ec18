//! Which asynchronous runtime watches the links, if any.
//!
//! Watching costs each frame's sender a little, which a task that spins would pay for nothing. So a
//! runtime gets the links when its tasks keep going to sleep, and loses them when spinning pays.

use std::sync::Arc;

/// How many waits in a row must end in the same way for either to happen.
const STREAK: u32 = 16;

/// A runtime's event loop, which has the links' descriptors until this is dropped.
pub(crate) trait Reactor: Send + Sync {
    /// Whether the calling thread belongs to that runtime.
    fn is_current(&self) -> bool;
}

/// Gives the links to the calling thread's runtime, if that can take them.
pub(crate) type Starter = Arc<dyn Fn() -> Option<Arc<dyn Reactor>> + Send + Sync>;

#[derive(Default)]
pub(super) struct ReactorChoice {
    starter: Option<Starter>,
    reactor: Option<Arc<dyn Reactor>>,
    /// How many tasks in a row have gone to sleep on a runtime that does not watch.
    sleeps: u32,
    /// How many times in a row a spinning task has found frames.
    spins: u32,
}

impl ReactorChoice {
    pub fn offer(&mut self, starter: impl FnOnce() -> Starter) {
        self.starter.get_or_insert_with(starter);
    }

    /// Whether the calling thread's runtime watches.
    #[inline]
    pub fn is_current(&self) -> bool {
        self.reactor.as_ref().is_some_and(|reactor| reactor.is_current())
    }

    /// A task goes to sleep on a runtime that watches.
    pub fn on_watched_sleep(&mut self) {
        (self.sleeps, self.spins) = (0, 0);
    }

    /// The same on one that does not. Returns the starter if it should from now on.
    pub fn on_unwatched_sleep(&mut self) -> Option<Starter> {
        (self.sleeps, self.spins) = ((self.sleeps + 1) % STREAK, 0);
        self.starter.as_ref().filter(|_| self.sleeps == 0).cloned()
    }

    /// A spinning task has found frames. Returns whether the reactor should go.
    #[inline]
    pub fn on_spin_paid(&mut self) -> bool {
        (self.sleeps, self.spins) = (0, self.spins.saturating_add(1));
        self.spins >= STREAK && self.reactor.is_some()
    }

    pub fn replace(&mut self, reactor: Option<Arc<dyn Reactor>>) -> Option<Arc<dyn Reactor>> {
        std::mem::replace(&mut self.reactor, reactor)
    }
}
