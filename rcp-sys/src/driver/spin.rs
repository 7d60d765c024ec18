//! For how long to spin before sleeping, and when to let another thread have the core.

use std::thread;

use rcp_core::{Nanos, Time};

use crate::{Wait, clock};

/// Long enough for a sleeping peer to wake and answer, so that two spinners find each other.
const LONGEST_SPIN: Nanos = Nanos::from_micros(100);
/// A wait longer than this is one that spinning could not have helped.
const FUTILE_WAIT: Nanos = Nanos::from_micros(400);
const STILL_FLOWING: Nanos = Nanos::from_millis(2);
/// After this many frames a wait is for bulk, and looks less often: each look at a slot that
/// the kernel is filling costs the sender a cache miss.
const BULK_FRAMES: u64 = 16;
const BULK_LOOK_INTERVAL: Nanos = Nanos::from_micros(3);
/// On a core of its own a spinner yields only this often, to find out if that is still so.
const YIELD_INTERVAL: Nanos = Nanos::from_micros(15);
/// A yield that takes longer than this has let another thread run.
const SWITCH: Nanos = Nanos(1_500);
/// A yield that takes longer than this has gone to a thread that computes. Only a sleeper that
/// wakes can take the core back from such a one, so spinning stops for a while.
const HOGGED: Nanos = Nanos::from_millis(1);
const ABSTAIN: Nanos = Nanos::from_millis(20);
/// Unless a frame has come for every so much of that time: then the thread may well have been their
/// sender, which a sleeper would interrupt at every frame.
const FLOOD_FRAME_TIME: Nanos = Nanos::from_micros(8);

/// What a port has learnt about waiting.
#[derive(Clone, Copy, Debug)]
pub(super) struct Spinner {
    policy: Wait,
    budget: Nanos,
    shares_core: bool,
    has_sleeping_task: bool,
    abstain_until: Time,
    last_progress: Time,
    last_yield: Time,
    /// The port's count of frames: now, and when the wait began.
    frames: u64,
    frames_at_start: u64,
    /// The count by which the last long yield proves to have gone to a sender, and until when.
    flood: Option<(u64, Time)>,
}

impl Spinner {
    pub fn new(policy: Wait) -> Self {
        let zero = Time(0);
        Self {
            policy,
            budget: LONGEST_SPIN,
            shares_core: false,
            has_sleeping_task: false,
            abstain_until: zero,
            last_progress: zero,
            last_yield: zero,
            frames: 0,
            frames_at_start: 0,
            flood: None,
        }
    }

    /// A wait begins.
    #[inline]
    pub fn begin(&mut self, now: Time) {
        (self.last_progress, self.last_yield, self.frames_at_start) = (now, now, self.frames);
    }

    /// Takes in the port's count of frames, and returns how many are new.
    #[inline]
    pub fn count_frames(&mut self, now: Time, total: u64) -> u64 {
        if self.flood.take_if(|(frames, until)| total >= *frames && now < *until).is_some() {
            (self.budget, self.abstain_until, self.last_progress) = (LONGEST_SPIN, Time(0), now);
        }
        total - std::mem::replace(&mut self.frames, total)
    }

    /// Frames have come or gone, so more may be about to.
    #[inline]
    pub fn on_progress(&mut self, now: Time) {
        self.budget =
            if now - self.last_progress > FUTILE_WAIT { self.budget / 2 } else { LONGEST_SPIN };
        (self.last_progress, self.last_yield) = (now, now);
    }

    /// A task's wait has no clear beginning, so it counts from the send that may be answered.
    #[inline]
    pub fn await_answer(&mut self, sent: Time) {
        if sent > self.last_progress {
            self.begin(sent);
        }
    }

    pub fn on_task_asleep(&mut self) {
        self.has_sleeping_task = true;
    }

    /// A task that has slept does not see its frames come, but can tell how long they took.
    #[inline]
    pub fn on_task_served(&mut self) {
        if std::mem::take(&mut self.has_sleeping_task) {
            self.on_progress(clock::now());
        }
    }

    #[inline]
    pub fn should_spin(&self, now: Time) -> bool {
        match self.policy {
            Wait::Spin => true,
            Wait::Sleep => false,
            Wait::Adaptive => now - self.last_progress < self.budget && now >= self.abstain_until,
        }
    }

    /// Whether frames are flowing, and the policy lets a waiter leave them to gather.
    #[inline]
    pub fn may_nap(&self, now: Time) -> bool {
        self.policy != Wait::Spin && now - self.last_progress < STILL_FLOWING
    }

    /// Whether looking again at once is better than letting another thread run.
    #[inline]
    pub fn is_eager(&self) -> bool {
        self.policy != Wait::Sleep && !self.shares_core && !self.is_amid_bulk()
    }

    /// One step of a spin, to be taken without the lock.
    #[inline]
    pub fn pause(&mut self, now: Time) {
        if !self.shares_core && now - self.last_yield < YIELD_INTERVAL {
            let is_bulk = self.is_amid_bulk() && now - self.last_progress < YIELD_INTERVAL;
            while is_bulk && clock::now() - now < BULK_LOOK_INTERVAL {
                std::hint::spin_loop();
            }
            return;
        }
        thread::yield_now();
        self.on_yielded(now, clock::now());
    }

    fn on_yielded(&mut self, from: Time, until: Time) {
        let away = until - from;
        (self.last_yield, self.shares_core) = (until, away > SWITCH);
        if away > HOGGED {
            self.abstain_until = until + ABSTAIN;
            self.flood = Some((self.frames + away.0 / FLOOD_FRAME_TIME.0, until + HOGGED));
        }
    }

    #[inline]
    fn is_amid_bulk(&self) -> bool {
        self.frames - self.frames_at_start >= BULK_FRAMES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spins_after_a_long_yield_that_brought(frames: u64) -> bool {
        let (mut spinner, back) = (Spinner::new(Wait::Adaptive), Time(0) + Nanos::from_millis(3));
        spinner.on_yielded(Time(0), back);
        spinner.count_frames(back, frames);
        spinner.on_progress(back);
        spinner.should_spin(back)
    }

    #[test]
    fn a_core_is_left_to_a_thread_that_computes_and_shared_with_one_that_sends() {
        assert!(!spins_after_a_long_yield_that_brought(70));
        assert!(spins_after_a_long_yield_that_brought(1000));
    }
}
