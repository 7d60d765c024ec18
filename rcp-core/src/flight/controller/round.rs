//! Round trips, without the time spent in either host, gathered into rounds.
//!
//! A round ends when a frame that was sent after its beginning is acknowledged.

use std::mem;

use crate::sequence::FrameNumber;
use crate::{Nanos, Time};

/// Flows that send steadily leave the least delay of a round closer to its mean than this.
const BURST_SWING: f64 = 0.125;
const UNKNOWN: Nanos = Nanos(u64::MAX);

/// What an acknowledgement has newly confirmed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Delivery {
    pub frames: u32,
    pub newest: FrameNumber,
    /// An application that never fills the window has proved nothing about the path.
    pub is_window_limited: bool,
}

/// What one round has shown.
#[derive(Clone, Copy, Debug)]
pub(super) struct Round {
    pub length: Nanos,
    pub delivered: u32,
    /// Whether the window, and not the application, has limited the flow.
    pub is_window_limited: bool,
    /// Whether it has delivered about as much as the one before, or more.
    pub has_kept_pace: bool,
    pub least_delay: Nanos,
    pub mean_delay: Nanos,
}

/// The round that is under way.
#[derive(Debug)]
struct OpenRound {
    began: Time,
    /// The first frame that can end it.
    ends_with: FrameNumber,
    delivered: u32,
    is_window_limited: bool,
    least_delay: Nanos,
    total_delay: Nanos,
    samples: u32,
}

impl OpenRound {
    fn new(began: Time, ends_with: FrameNumber) -> Self {
        Self {
            began,
            ends_with,
            delivered: 0,
            is_window_limited: false,
            least_delay: UNKNOWN,
            total_delay: Nanos::ZERO,
            samples: 0,
        }
    }
}

#[derive(Debug)]
pub(super) struct Rounds {
    open: OpenRound,
    last_delivered: u32,
    last_mean_delay: Nanos,
    /// How far the mean delay lies above the least, as a smoothed share of the mean.
    swing: f64,
    latest_delays: [Nanos; 4],
}

impl Default for Rounds {
    fn default() -> Self {
        Self {
            open: OpenRound::new(Time(0), FrameNumber::FIRST),
            last_delivered: 0,
            last_mean_delay: UNKNOWN,
            swing: 0.0,
            latest_delays: [UNKNOWN; 4],
        }
    }
}

impl Rounds {
    /// How many frames this round has delivered so far.
    pub fn delivered(&self) -> u32 {
        self.open.delivered
    }

    /// That of the last round, or the greatest value before the first has ended.
    pub fn mean_delay(&self) -> Nanos {
        self.last_mean_delay
    }

    /// The least of the last few round trips: a standing queue raises it, one late frame does not.
    #[inline]
    pub fn standing_delay(&self) -> Option<Nanos> {
        self.latest_delays.into_iter().min().filter(|least| *least != UNKNOWN)
    }

    /// Whether the queue fills and empties within each round.
    pub fn does_delay_swing(&self) -> bool {
        self.swing > BURST_SWING
    }

    /// Takes in bounds on a round trip. So that uncertainty is never taken for a queue, the least
    /// delay uses the lower bound, and the mean, which sets the base, uses the upper.
    #[inline]
    pub fn on_round_trip(&mut self, at_least: Nanos, at_most: Nanos) {
        let [_, second, third, fourth] = self.latest_delays;
        self.latest_delays = [second, third, fourth, at_least];
        self.open.least_delay = self.open.least_delay.min(at_least);
        self.open.total_delay += at_most;
        self.open.samples = self.open.samples.saturating_add(1);
    }

    /// Returns the round that this ends, if it has had a round trip.
    #[inline]
    pub fn on_delivered(
        &mut self,
        now: Time,
        delivery: Delivery,
        next: FrameNumber,
    ) -> Option<Round> {
        self.open.delivered = self.open.delivered.saturating_add(delivery.frames);
        self.open.is_window_limited |= delivery.is_window_limited;
        if delivery.newest < self.open.ends_with {
            return None;
        }
        let ended = mem::replace(&mut self.open, OpenRound::new(now, next));
        self.last_mean_delay = Nanos(ended.total_delay.0.checked_div(ended.samples.into())?);
        if ended.is_window_limited {
            let swing = 1.0 - ended.least_delay.0 as f64 / self.last_mean_delay.0.max(1) as f64;
            self.swing += (swing - self.swing) / 8.0;
        }
        let before = mem::replace(&mut self.last_delivered, ended.delivered);
        Some(Round {
            length: now - ended.began,
            delivered: ended.delivered,
            is_window_limited: ended.is_window_limited,
            has_kept_pace: ended.delivered >= before - before / 8,
            least_delay: ended.least_delay,
            mean_delay: self.last_mean_delay,
        })
    }
}
