//! Noticing a server that sleeps between requests, so that it need not set a timer for each.
//!
//! Its next deadline is the probe timeout of its last reply, which the next request cancels.
//! Setting a near timer and cancelling it costs about as much as the rest of a request. So once
//! that has happened often enough in a row, deadlines get slack, as the kernel's timers do.

use rcp_core::{Nanos, Time};

/// How many times in a row a thread must answer, sleep, and be woken by a frame.
const REGULAR_SLEEPS: u32 = 16;
/// The slack is this many usual sleeps, up to a limit.
const SLEEPS_PER_SLACK: u64 = 10;
const MAX_SLACK: Nanos = Nanos::from_millis(5);
/// Beyond this the slack would end before the next request comes.
const LONGEST_REGULAR_SLEEP: Nanos = Nanos::from_micros(1500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WokenBy {
    Link,
    /// A deadline, another thread or a signal.
    Other,
}

/// The recent sleeps on the links.
#[derive(Clone, Debug, Default)]
pub(super) struct Sleeps {
    began: Time,
    ended: Time,
    usual_length: Nanos,
    regular: u32,
}

impl Sleeps {
    pub fn usual_length(&self) -> Nanos {
        self.usual_length
    }

    /// How late a deadline may be, if the sleeps are regular.
    #[inline]
    pub fn slack(&self) -> Option<Nanos> {
        (self.regular >= REGULAR_SLEEPS)
            .then(|| (self.usual_length * SLEEPS_PER_SLACK).min(MAX_SLACK))
    }

    pub fn on_sleep(&mut self, now: Time, last_sent: Time) {
        self.began = now;
        if last_sent < self.ended {
            self.on_irregularity();
        }
    }

    pub fn on_woken(&mut self, now: Time, by: WokenBy) {
        let length = now - self.began;
        self.ended = now;
        self.usual_length = (self.usual_length * 3 + length.min(MAX_SLACK)) / 4;
        let is_regular = by == WokenBy::Link && self.usual_length < LONGEST_REGULAR_SLEEP;
        self.regular = if is_regular { self.regular.saturating_add(1) } else { 0 };
    }

    /// For a waiter whose sleeps have no clear beginning: it has been woken by a frame again.
    pub fn on_next_request(&mut self, now: Time, last_sent: Time) {
        self.on_sleep(self.ended, last_sent);
        self.on_woken(now, WokenBy::Link);
    }

    /// A timer has gone off, or the thread has spun or sent bulk.
    #[inline]
    pub fn on_irregularity(&mut self) {
        self.regular = 0;
    }
}
