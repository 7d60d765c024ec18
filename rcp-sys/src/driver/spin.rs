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
    frames: u64,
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
        }
    }

    /// A wait begins.
    #[inline]
    pub fn begin(&mut self, now: Time) {
        (self.last_progress, self.last_yield, self.frames) = (now, now, 0);
    }

    #[inline]
    pub fn count_frames(&mut self, frames: u64) {
        self.frames += frames;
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
        self.policy != Wait::Sleep && !self.shares_core && self.frames < BULK_FRAMES
    }

    /// One step of a spin, to be taken without the lock.
    #[inline]
    pub fn pause(&mut self, now: Time) {
        if !self.shares_core && now - self.last_yield < YIELD_INTERVAL {
            let is_bulk = self.frames >= BULK_FRAMES && now - self.last_progress < YIELD_INTERVAL;
            while is_bulk && clock::now() - now < BULK_LOOK_INTERVAL {
                std::hint::spin_loop();
            }
            return;
        }
        thread::yield_now();
        self.last_yield = clock::now();
        let away = self.last_yield - now;
        self.shares_core = away > SWITCH;
        if away > HOGGED {
            self.abstain_until = self.last_yield + ABSTAIN;
        }
    }
}
