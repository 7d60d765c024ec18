//! When a member reports.
//!
//! PGM and NORM avoid feedback implosion by random backoff and suppression. Here reports are unicast,
//! so members cannot hear each other. Instead each has a slot in an interval that grows with the group.

use crate::group::limits::FRAMES_PER_REPORT;
use crate::{Nanos, Time};

/// Members that answer one poll are this far apart.
const STAGGER: Nanos = Nanos::from_micros(2);
/// Outside their slots, the members together report a gap about this often at most.
const GAP_SPACING: Nanos = Nanos::from_micros(50);
/// The loss share is an average over about this many frames.
const LOSS_SAMPLE_FRAMES: f64 = 256.0;

#[derive(Debug)]
pub(super) struct ReportTimer {
    /// Spreads the members evenly over any interval.
    phase: f64,
    interval: u64,
    /// For each [`Counter`], the value at which this member's next slot comes.
    slots: [u64; 2],
    due: Time,
    last: Time,
    loss: f64,
    expected: u64,
    received: u64,
    lacks_multicast: bool,
}

/// What slots are counted in.
#[derive(Clone, Copy, Debug)]
pub(super) enum Counter {
    Frames,
    UnicastSegments,
}

impl ReportTimer {
    pub fn new(member: u16) -> Self {
        const GOLDEN_RATIO: f64 = 1.618_033_988_749_895;
        let phase = (f64::from(member) * GOLDEN_RATIO).fract();
        Self {
            phase,
            interval: 64,
            slots: [0; 2],
            // The first report raises the initial credit.
            due: Time(0),
            last: Time(0),
            loss: 0.0,
            expected: 0,
            received: 0,
            lacks_multicast: false,
        }
    }

    pub fn due(&self) -> Time {
        self.due
    }

    pub fn schedule(&mut self, deadline: Time) {
        self.due = self.due.min(deadline);
    }

    /// A frame has come, and has raised the highest frame number by `advance`.
    #[inline]
    pub fn on_frame(&mut self, interval: u16, advance: u64) {
        self.interval = u64::from(interval).max(1);
        self.expected += advance;
        self.received += 1;
        self.lacks_multicast = false;
    }

    pub fn on_missed(&mut self, frames: u64) {
        self.expected += frames;
        self.lacks_multicast |= frames > 0 && self.received == 0;
    }

    /// The share of frames lost, as of the last report.
    pub fn loss(&self) -> f64 {
        self.loss
    }

    pub fn lacks_multicast(&self) -> bool {
        self.lacks_multicast
    }

    /// Reports if `count` has reached this member's slot.
    #[inline]
    pub fn on_count(&mut self, now: Time, counter: Counter, count: u64) {
        let slot = &mut self.slots[counter as usize];
        if count >= *slot || *slot - count > self.interval {
            let offset = (self.phase * self.interval as f64) as u64;
            let was_slot = count >= *slot && *slot != 0;
            *slot = count + self.interval - (count + offset) % self.interval;
            if was_slot {
                self.schedule(now);
            }
        }
    }

    /// All members have been polled at once, so they stagger their answers.
    pub fn on_poll(&mut self, now: Time) {
        self.schedule(now + STAGGER * (self.phase * self.group_size() as f64) as u64);
    }

    /// There is a gap, and the sender has nothing more to send, so this member may get no slot.
    pub fn on_tail_gap(&mut self, now: Time) {
        self.schedule(now.max(self.last + GAP_SPACING * self.group_size()));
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
    fn each_member_reports_once_an_interval_in_a_slot_of_its_own() {
        let mut reports_at = [0; 600];
        for member in 1..=100 {
            let mut reports = ReportTimer::new(member);
            reports.on_report(Time(1));
            reports.on_frame(600, 1);
            for frame in 1000..1601 {
                reports.on_count(Time(1), Counter::Frames, frame);
                if reports.due() != Time::NEVER {
                    reports.on_report(Time(1));
                    reports_at[frame as usize % 600] += 1;
                }
            }
        }
        assert_eq!((reports_at.iter().sum(), reports_at.into_iter().max()), (100, Some(1)));
    }
}
