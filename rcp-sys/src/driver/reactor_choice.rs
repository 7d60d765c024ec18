//! Which asynchronous runtime watches the links, if any.
//!
//! Watching costs each frame a little, and may wake the runtime, which a task or a thread that polls
//! for itself would pay for nothing. So a runtime has the links only while its tasks keep sleeping.

use std::sync::Arc;

/// After this many sleeps a runtime gets the links, and after this many polls without one it loses them.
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
    /// Whether its runtime has been seen running since that was last asked.
    has_run: bool,
    /// How many tasks in a row have gone to sleep on a runtime that does not watch.
    sleeps: u32,
    /// How many times frames have been polled for since a task last went to sleep.
    polls: u32,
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
        (self.sleeps, self.polls, self.has_run) = (0, 0, true);
    }

    /// The same on one that does not. Returns the starter if it should from now on.
    pub fn on_unwatched_sleep(&mut self) -> Option<Starter> {
        (self.sleeps, self.polls) = ((self.sleeps + 1) % STREAK, 0);
        self.starter.as_ref().filter(|_| self.sleeps == 0).cloned()
    }

    /// A spinning task or the reactor has found frames. Returns whether the reactor should go.
    #[inline]
    pub fn on_frames(&mut self) -> bool {
        (self.sleeps, self.polls) = (0, self.polls.saturating_add(1));
        self.polls >= STREAK && self.reactor.is_some()
    }

    pub fn on_event(&mut self) {
        self.has_run = true;
    }

    /// Whether there is a reactor whose runtime has been seen running since this was last asked.
    pub fn take_has_run(&mut self) -> bool {
        std::mem::take(&mut self.has_run) && self.reactor.is_some()
    }

    pub fn replace(&mut self, reactor: Option<Arc<dyn Reactor>>) -> Option<Arc<dyn Reactor>> {
        std::mem::replace(&mut self.reactor, reactor)
    }
}
