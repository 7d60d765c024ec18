//! Percentiles of measured times.

use std::fmt;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::Serialize;

/// Times, kept to three digits.
pub(super) struct Samples(Histogram<u64>);

impl Samples {
    pub(super) fn new() -> Self {
        const HOUR_NANOS: u64 = 3_600_000_000_000;
        Self(Histogram::new_with_max(HOUR_NANOS, 3).expect("the bounds are valid"))
    }

    pub(super) fn record(&mut self, time: Duration) {
        self.0.saturating_record(time.as_nanos() as u64);
    }

    pub(super) fn len(&self) -> u64 {
        self.0.len()
    }

    pub(super) fn percentiles(&self) -> Percentiles {
        let micros = |quantile| self.0.value_at_quantile(quantile) as f64 / 1e3;
        let [p50, p99, p999, max] = [0.5, 0.99, 0.999, 1.0].map(micros);
        Percentiles { p50, p99, p999, max, mean: self.0.mean().round() / 1e3 }
    }
}

/// In microseconds.
#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Percentiles {
    pub(super) p50: f64,
    pub(super) p99: f64,
    p999: f64,
    max: f64,
    mean: f64,
}

impl fmt::Display for Percentiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { p50, p99, p999, max, mean } = self;
        write!(f, "p50 {p50:.2} us, p99 {p99:.2}, p99.9 {p999:.2}, max {max:.2}, mean {mean:.2}")
    }
}
