//! When a member speaks. Between them, the members send a bounded share of what they receive.

use crate::group::FRAMES_PER_REPORT;
use crate::{Nanos, Time};

/// Members that answer one poll are this far apart.
const STAGGER: Nanos = Nanos::from_micros(2);
/// Out of turn, the members together report a gap about this often at most.
const GAP_SPACING: Nanos = Nanos::from_micros(50);
/// The loss share is an average over about this many frames.
const LOSS_SAMPLE_FRAMES: f64 = 256.0;

#[derive(Debug)]
pub(super) struct Reporting {
    /// Spreads the members evenly over any interval.
    phase: f64,
    interval: u64,
    /// The count of frames, or of forwarded segments, at which it is this member's turn.
    turns: [u64; 2],
    due: Time,
    last: Time,
    loss: f64,
    expected: u64,
    received: u64,
    hears_nothing: bool,
}

/// What a turn is counted in.
#[derive(Clone, Copy, Debug)]
pub(super) enum Clock {
    Frames,
    Forwarded,
}

impl Reporting {
    pub fn new(member: u16) -> Self {
        const GOLDEN_RATIO: f64 = 1.618_033_988_749_895;
        let phase = (f64::from(member) * GOLDEN_RATIO).fract();
        Self {
            phase,
            interval: 64,
            turns: [0; 2],
            // The first report lifts the sender's guess at this member's room.
            due: Time(0),
            last: Time(0),
            loss: 0.0,
            expected: 0,
            received: 0,
            hears_nothing: false,
        }
    }

    pub fn due(&self) -> Time {
        self.due
    }

    pub fn by(&mut self, deadline: Time) {
        self.due = self.due.min(deadline);
    }

    /// A frame has come, and with it the news of `advance` frames in all.
    #[inline]
    pub fn on_frame(&mut self, interval: u16, advance: u64) {
        self.interval = u64::from(interval).max(1);
        self.expected += advance;
        self.received += 1;
        self.hears_nothing = false;
    }

    pub fn on_missed(&mut self, frames: u64) {
        self.expected += frames;
        self.hears_nothing |= frames > 0 && self.received == 0;
    }

    /// The share of frames lost, as of the last report.
    pub fn loss(&self) -> f64 {
        self.loss
    }

    pub fn hears_nothing(&self) -> bool {
        self.hears_nothing
    }

    /// Reports if `count` has reached this member's turn.
    #[inline]
    pub fn on_count(&mut self, now: Time, clock: Clock, count: u64) {
        let turn = &mut self.turns[clock as usize];
        if count >= *turn || *turn - count > self.interval {
            let offset = (self.phase * self.interval as f64) as u64;
            let was_turn = count >= *turn && *turn != 0;
            *turn = count + self.interval - (count + offset) % self.interval;
            if was_turn {
                self.by(now);
            }
        }
    }

    /// Everyone has been asked at once.
    pub fn on_poll(&mut self, now: Time) {
        self.by(now + STAGGER * (self.phase * self.group_size() as f64) as u64);
    }

    /// A gap has shown in a stream that may now pause.
    pub fn on_lone_gap(&mut self, now: Time) {
        self.by(now.max(self.last + GAP_SPACING * self.group_size()));
    }

    /// A report is being made. Returns the loss share for it.
    pub fn on_report(&mut self, now: Time) -> f64 {
        let (expected, received) =
            (std::mem::take(&mut self.expected) as f64, std::mem::take(&mut self.received) as f64);
        self.loss = ((self.loss * LOSS_SAMPLE_FRAMES + expected - received)
            / (LOSS_SAMPLE_FRAMES + expected))
            .max(0.0);
        (self.due, self.last) = (Time::NEVER, now);
        self.loss
    }

    fn group_size(&self) -> u64 {
        self.interval / FRAMES_PER_REPORT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_take_turns_and_each_reports_once_an_interval() {
        let mut reports_at = [0; 600];
        for member in 1..=100 {
            let mut reporting = Reporting::new(member);
            reporting.on_report(Time(1));
            reporting.on_frame(600, 1);
            for frame in 1000..1601 {
                reporting.on_count(Time(1), Clock::Frames, frame);
                if reporting.due() != Time::NEVER {
                    reporting.on_report(Time(1));
                    reports_at[frame as usize % 600] += 1;
                }
            }
        }
        assert_eq!((reports_at.iter().sum(), reports_at.into_iter().max()), (100, Some(1)));
    }
}
