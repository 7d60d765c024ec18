//! Round-trip time: how long to wait for an answer (RFC 6298).

use crate::Nanos;

/// Assumed until the first sample. Too low a guess costs only a few pings.
const INITIAL: Nanos = Nanos::from_micros(300);
/// Covers the jitter of a path so steady that its measured variation is next to nothing.
const MIN_MARGIN: Nanos = Nanos::from_micros(20);

#[derive(Debug)]
pub(crate) struct Rtt {
    is_measured: bool,
    smoothed: Nanos,
    variation: Nanos,
}

impl Default for Rtt {
    fn default() -> Self {
        Self { is_measured: false, smoothed: INITIAL, variation: INITIAL / 2 }
    }
}

impl Rtt {
    pub fn record(&mut self, sample: Nanos) {
        if !self.is_measured {
            *self = Self { is_measured: true, smoothed: sample, variation: sample / 2 };
            return;
        }
        // A peer that was descheduled once says nothing about the path, so a sample counts for
        // at most four times the estimate. A real change still gets through in a few samples.
        let sample = sample.min(self.smoothed * 4 + MIN_MARGIN);
        self.variation = (self.variation * 3 + Nanos(self.smoothed.0.abs_diff(sample.0))) / 4;
        self.smoothed = (self.smoothed * 7 + sample) / 8;
    }

    pub fn smoothed(&self) -> Nanos {
        self.smoothed
    }

    /// How long an answer that is sent at once may take.
    pub fn probe_timeout(&self) -> Nanos {
        self.smoothed + MIN_MARGIN.max(self.variation * 4)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(samples: impl IntoIterator<Item = u64>) -> Rtt {
        let mut rtt = Rtt::default();
        samples.into_iter().for_each(|micros| rtt.record(Nanos::from_micros(micros)));
        rtt
    }

    #[test]
    fn one_long_sample_is_no_reason_to_wait_longer() {
        assert!(
            after([10; 50].into_iter().chain([20_000])).probe_timeout() < Nanos::from_micros(100)
        );
    }

    #[test]
    fn a_lasting_rise_is_followed() {
        let rtt = after([10; 50].into_iter().chain([2_000; 30]));
        assert!(rtt.probe_timeout() > Nanos::from_micros(2_000));
    }
}
