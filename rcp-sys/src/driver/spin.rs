//! The spin policy: whether a waiting thread spins or sleeps, and when it yields its core.
//!
//! Spinning pays only while waits are shorter than a wake-up. This is a pure state machine, which
//! learns that from the waits that it is told of.

use rcp_core::{Nanos, Time};

use crate::Wait;

/// A wait this short costs about as much spent spinning as asleep.
const SHORT_WAIT: Nanos = Nanos::from_micros(40);
/// On a core that is shared, a spinner mostly yields to others, and so costs little.
const SHORT_WAIT_ON_SHARED_CORE: Nanos = Nanos::from_micros(400);
/// A frame that reached the host this soon was a prompt answer, however slowly the thread woke.
const PROMPT_ARRIVAL: Nanos = Nanos::from_micros(10);
/// Long enough for a sleeping peer to wake and answer, so that two spinners find each other.
const LONGEST_SPIN: Nanos = Nanos::from_micros(100);

/// A short wait scores one and a long one loses three, so three waits in four must be short.
const MAX_SCORE: u32 = 12;
const PENALTY: u32 = 3;
const SCORE_TO_SPIN: u32 = 4;
/// Two peers that both sleep make each other's waits long. So after this many waits that were not
/// far from short, spinning is tried again, for as many as the peer needs to follow.
const NEAR_MISSES_PER_TRIAL: u32 = 400;
const TRIAL_SCORE: u32 = SCORE_TO_SPIN + (SCORE_TO_SPIN + 1) * PENALTY;
const NEAR_MISS: Nanos = SHORT_WAIT_ON_SHARED_CORE;

/// After this many frames a wait is for bulk, and polls less often: each look at a slot that
/// the kernel is filling costs the sender a cache miss.
const BULK_FRAMES: u64 = 16;
const BULK_POLL_INTERVAL: Nanos = Nanos::from_micros(3);
/// Bulk is over if nothing has come for this long.
const BULK_TIMEOUT: Nanos = Nanos::from_millis(2);

/// On a core of its own a spinner yields only this often, to find out if that is still so.
const YIELD_INTERVAL: Nanos = Nanos::from_micros(15);
/// A yield that takes longer than this has let another thread run.
const CONTEXT_SWITCH: Nanos = Nanos(1_500);
/// A yield that takes longer than this has gone to a thread that computes. Only a sleeper that
/// wakes can take the core back from such a one, so spinning stops for a while.
const LONG_YIELD: Nanos = Nanos::from_millis(1);
const PAUSE_AFTER_LONG_YIELD: Nanos = Nanos::from_millis(20);
/// On an overloaded core a yield takes far longer than that, and the pause is this many times as long.
const PAUSE_PER_YIELD: u64 = 10;
/// Unless a frame has come for every so much of that time: then the thread may well have been their
/// sender, which a sleeper would interrupt at every frame.
const FLOOD_FRAME_TIME: Nanos = Nanos::from_micros(8);

/// What a spinner does between two polls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pause {
    None,
    /// Keep the core, and touch no shared memory.
    Until(Time),
    /// Yield, and then call [`Spinner::on_yielded`].
    Yield,
}

/// What one thread has learnt about its waits.
#[derive(Clone, Copy, Debug)]
pub(super) struct Spinner {
    score: u32,
    near_misses: u32,
    /// When the wait began, or frames last came or went.
    last_progress: Time,
    /// How many have come since the wait began.
    frames: u64,
    /// A bit for each of the last yields, the latest lowest: whether it let another thread run.
    recent_switches: u8,
    last_yield: Time,
    resume_at: Time,
    /// How many more frames, and by when, would show that the last long yield went to their sender.
    flood: Option<(u64, Time)>,
}

impl Spinner {
    pub const fn new() -> Self {
        Self {
            score: MAX_SCORE,
            near_misses: 0,
            last_progress: Time(0),
            frames: 0,
            recent_switches: 0,
            last_yield: Time(0),
            resume_at: Time(0),
            flood: None,
        }
    }

    /// A wait begins, unless frames have come or gone since `at`.
    #[inline]
    pub fn begin(&mut self, at: Time) {
        if at > self.last_progress {
            (self.last_progress, self.last_yield, self.frames) = (at, at, 0);
        }
    }

    /// The waiter has seen `frames` new frames, of which the last reached the host at `arrived`.
    #[inline]
    pub fn on_frames(&mut self, now: Time, frames: u64, arrived: Time) {
        self.frames += frames;
        let waited = now - self.last_progress;
        let short_wait = match frames {
            _ if self.recent_switches.count_ones() >= 2 => SHORT_WAIT_ON_SHARED_CORE,
            // A sender in bulk would pay for each wake-up, and have less time for the next burst.
            BULK_FRAMES.. => LONGEST_SPIN,
            _ => SHORT_WAIT,
        };
        let is_proven = |(missing, by): &mut (u64, Time)| {
            *missing = missing.saturating_sub(frames);
            *missing == 0 && now < *by
        };
        if self.flood.take_if(is_proven).is_some() {
            (self.score, self.resume_at) = (MAX_SCORE, Time(0));
        } else if waited < short_wait || arrived - self.last_progress < PROMPT_ARRIVAL {
            self.score = MAX_SCORE.min(self.score + 1);
        } else {
            self.score = self.score.saturating_sub(PENALTY);
            self.near_misses += u32::from(waited < NEAR_MISS);
            if self.near_misses == NEAR_MISSES_PER_TRIAL {
                (self.score, self.near_misses) = (TRIAL_SCORE, 0);
            }
        }
        self.on_sent(now);
    }

    /// The same for a waiter that polls for every port, and so has no end to count bulk from.
    pub fn on_any_frames(&mut self, now: Time, frames: u64, arrived: Time) {
        self.on_frames(now, frames, arrived);
        self.frames = 0;
    }

    /// The waiter has sent frames, so more may be about to go or come.
    #[inline]
    pub fn on_sent(&mut self, now: Time) {
        (self.last_progress, self.last_yield) = (now, now);
    }

    #[inline]
    pub fn should_spin(&self, wait: Wait, now: Time) -> bool {
        match wait {
            Wait::Spin => true,
            Wait::Sleep => false,
            Wait::Adaptive => {
                self.score >= SCORE_TO_SPIN
                    && now - self.last_progress < LONGEST_SPIN
                    && now >= self.resume_at
            }
        }
    }

    /// Whether frames are flowing, and may be left to gather.
    #[inline]
    pub fn may_coalesce(&self, wait: Wait, now: Time) -> bool {
        wait != Wait::Spin && now - self.last_progress < BULK_TIMEOUT
    }

    /// Whether polling again at once is better than letting another thread run.
    #[inline]
    pub fn is_eager(&self, wait: Wait, now: Time) -> bool {
        self.should_spin(wait, now) && !self.shares_core() && self.frames < BULK_FRAMES
    }

    #[inline]
    pub fn pause(&self, now: Time) -> Pause {
        if self.shares_core() || now - self.last_yield >= YIELD_INTERVAL {
            Pause::Yield
        } else if self.frames >= BULK_FRAMES && now - self.last_progress < YIELD_INTERVAL {
            Pause::Until(now + BULK_POLL_INTERVAL)
        } else {
            Pause::None
        }
    }

    pub fn on_yielded(&mut self, from: Time, until: Time) {
        let away = until - from;
        self.last_yield = until;
        self.recent_switches = self.recent_switches << 1 | u8::from(away > CONTEXT_SWITCH);
        if away > LONG_YIELD {
            self.resume_at = until + PAUSE_AFTER_LONG_YIELD.max(away * PAUSE_PER_YIELD);
            self.flood = Some((away.0 / FLOOD_FRAME_TIME.0, until + LONG_YIELD));
        }
    }

    #[inline]
    fn shares_core(&self) -> bool {
        self.recent_switches & 1 == 1
    }
}
