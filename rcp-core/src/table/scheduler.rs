//! Which entries of a session table need attention, and when.
//!
//! It knows them by their places. One that has passed to another entry costs a needless visit.

use super::entry::Entry;
use crate::Time;
use crate::schedule::{RunQueue, Timers};

#[derive(Debug)]
pub(super) struct Scheduler {
    /// For each link, the entries that may have frames for it, or a new deadline.
    ready: Vec<RunQueue<usize>>,
    timers: Timers<usize>,
}

impl Scheduler {
    pub fn new(links: usize) -> Self {
        Self { ready: (0..links).map(|_| RunQueue::default()).collect(), timers: Timers::default() }
    }

    #[inline(always)]
    pub fn wake<T: Default>(&mut self, entry: &Entry<T>) {
        self.ready[entry.addr().host.link.index()].push(entry.id().place());
    }

    pub fn is_ready<T: Default>(&self, entry: &Entry<T>) -> bool {
        self.ready[entry.addr().host.link.index()].contains(entry.id().place())
    }

    #[inline]
    pub fn pop_ready(&mut self, link: usize) -> Option<usize> {
        self.ready[link].pop()
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.ready.iter().all(RunQueue::is_empty)
    }

    /// Whether each link has at most one ready entry, and that one passes the test.
    #[inline]
    pub fn are_few_ready(&self, mut test: impl FnMut(usize) -> bool) -> bool {
        self.ready.iter().all(|ready| ready.len() <= 1 && ready.front().is_none_or(&mut test))
    }

    #[inline]
    pub fn set_timer(&mut self, place: usize, at: Time) {
        self.timers.set(place, at);
    }

    pub fn pop_expired(&mut self, now: Time) -> Option<usize> {
        self.timers.pop_expired(now)
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.timers.earliest()
    }
}
