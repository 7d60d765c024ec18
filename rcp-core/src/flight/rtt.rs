//! Round-trip time: how long to wait for an answer, and whether a queue is building.

use std::ops::RangeInclusive;

use crate::Nanos;

/// Assumed until the first sample. Too low a guess costs only a few pings.
const INITIAL: Nanos = Nanos::from_micros(300);
/// Covers the jitter of a path so steady that its measured variation is next to nothing.
const MIN_MARGIN: Nanos = Nanos::from_micros(20);
/// Less extra delay than this comes from batching and scheduling as readily as from a queue.
const MIN_QUEUE_DELAY: Nanos = Nanos::from_micros(30);

#[derive(Debug)]
pub(crate) struct Rtt {
    /// The lowest ever seen: the path with empty queues.
    base: Option<Nanos>,
    smoothed: Nanos,
    variation: Nanos,
    latest: [Nanos; 4],
}

impl Default for Rtt {
    fn default() -> Self {
        Self { base: None, smoothed: INITIAL, variation: INITIAL / 2, latest: [INITIAL; 4] }
    }
}

impl Rtt {
    /// Takes in a round trip, and bounds on the part of it that was spent outside the two hosts.
    /// Doubt counts against a queue: the base goes by the upper bound, the latest by the lower.
    pub fn record(&mut self, sample: Nanos, in_network: RangeInclusive<Nanos>) {
        let (at_least, at_most) = in_network.into_inner();
        let Some(base) = self.base else {
            *self = Self {
                base: Some(at_most),
                smoothed: sample,
                variation: sample / 2,
                latest: [at_least; 4],
            };
            return;
        };
        self.base = Some(base.min(at_most));
        let [_, older @ ..] = self.latest;
        self.latest = [older[0], older[1], older[2], at_least];
        // A peer that was descheduled once says nothing about the path, so a sample counts for
        // at most four times the estimate. A real change still gets through in a few samples.
        let sample = sample.min(self.smoothed * 4 + MIN_MARGIN);
        self.variation = (self.variation * 3 + Nanos(self.smoothed.0.abs_diff(sample.0))) / 4;
        self.smoothed = (self.smoothed * 7 + sample) / 8;
    }

    pub fn smoothed(&self) -> Nanos {
        self.smoothed
    }

    /// The least of the last few samples: a standing queue raises it, a hiccup does not.
    pub fn standing(&self) -> Nanos {
        self.latest.into_iter().fold(self.latest[0], Nanos::min)
    }

    pub fn is_queueing(&self) -> bool {
        self.base.is_some_and(|base| self.standing() - base > MIN_QUEUE_DELAY.max(base / 8))
    }

    /// How long an answer that is sent at once may take.
    pub fn patience(&self) -> Nanos {
        self.smoothed + MIN_MARGIN.max(self.variation * 4)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(samples: impl IntoIterator<Item = u64>) -> Rtt {
        let mut rtt = Rtt::default();
        samples
            .into_iter()
            .map(Nanos::from_micros)
            .for_each(|sample| rtt.record(sample, sample..=sample));
        rtt
    }

    #[test]
    fn one_long_sample_is_neither_a_queue_nor_a_reason_for_patience() {
        let rtt = after([10; 50].into_iter().chain([20_000]));
        assert!(!rtt.is_queueing());
        assert!(rtt.patience() < Nanos::from_micros(100));
    }

    #[test]
    fn a_doubtful_sample_neither_lowers_the_base_nor_shows_a_queue() {
        let (mut rtt, micros) = (after([100; 50]), Nanos::from_micros);
        for _ in 0..4 {
            rtt.record(micros(300), micros(0)..=micros(200));
        }
        assert!(!rtt.is_queueing());
        for _ in 0..4 {
            rtt.record(micros(110), micros(110)..=micros(110));
        }
        assert!(!rtt.is_queueing());
    }

    #[test]
    fn a_lasting_rise_is_a_queue_and_is_followed() {
        let rtt = after([10; 50].into_iter().chain([2_000; 30]));
        assert!(rtt.is_queueing());
        assert!(rtt.patience() > Nanos::from_micros(2_000));
    }
}
