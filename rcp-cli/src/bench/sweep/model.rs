//! The cost of a message as `T(n) = L + n / W`, and what follows from it.

use serde::Serialize;

/// The size of the floating-point numbers that programs exchange.
const WORD_BYTES: f64 = 8.0;

#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Model {
    /// `L`, one way.
    pub(super) latency_us: f64,
    /// `W`.
    pub(super) bytes_per_second: f64,
}

impl Model {
    /// Fits pairs of bytes and one-way microseconds. Returns `None` if they show no rising line.
    ///
    /// It makes the relative errors least, or the longest message alone would decide both terms.
    pub(super) fn fit(points: &[(f64, f64)]) -> Option<Self> {
        let weighted = |term: &dyn Fn(f64, f64) -> f64| -> f64 {
            points.iter().map(|&(size, time)| term(size, time) / (time * time)).sum()
        };
        let total = weighted(&|_, _| 1.0);
        let (mean_size, mean_time) = (weighted(&|n, _| n) / total, weighted(&|_, t| t) / total);
        let slope = weighted(&|n, t| (n - mean_size) * (t - mean_time))
            / weighted(&|n, _| (n - mean_size).powi(2));
        let latency_us = mean_time - slope * mean_size;
        let is_line = points.len() > 1 && slope > 0.0 && latency_us > 0.0;
        is_line.then(|| Self { latency_us, bytes_per_second: 1e6 / slope })
    }

    /// `L x W`: the size at which a message spends as long on its bytes as on starting.
    pub(super) fn break_even_bytes(self) -> f64 {
        self.latency_us / 1e6 * self.bytes_per_second
    }

    /// The operations for each word sent above which computing outweighs communication.
    pub(super) fn balance(self, operations_per_second: f64) -> f64 {
        operations_per_second / (self.bytes_per_second / WORD_BYTES)
    }

    /// How many times as long a program computes as it communicates.
    pub(super) fn compute_ratio(self, operations_per_second: f64, operations_per_word: f64) -> f64 {
        operations_per_word / self.balance(operations_per_second)
    }
}

/// The size at which back-to-back messages first reach half of their greatest bandwidth, between
/// pairs of rising size and bandwidth. Returns `None` if the smallest is already past it.
pub(super) fn half_bandwidth_bytes(points: &[(f64, f64)]) -> Option<f64> {
    let half = points.iter().map(|point| point.1).reduce(f64::max)? / 2.0;
    let reached = points.iter().position(|point| point.1 >= half)?;
    let (below, above) = (points[reached.checked_sub(1)?], points[reached]);
    Some(below.0 + (above.0 - below.0) * (half - below.1) / (above.1 - below.1))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_near(value: f64, expected: f64, share: f64) -> bool {
        (value / expected - 1.0).abs() < share
    }

    fn times(noise: impl Fn(i32) -> f64) -> Vec<(f64, f64)> {
        let point = |power| (4f64.powi(power), (13.0 + 4f64.powi(power) / 80.0) * noise(power));
        (0..14).map(point).collect()
    }

    /// The figures of Gruber et al., 2003.
    #[test]
    fn the_published_example_comes_out() {
        let model = Model::fit(&times(|_| 1.0)).unwrap();
        assert!(is_near(model.latency_us, 13.0, 1e-6));
        assert!(is_near(model.bytes_per_second, 80e6, 1e-6));
        assert!(is_near(model.break_even_bytes(), 1040.0, 1e-6));
        assert!(is_near(model.balance(1000e6), 100.0, 1e-6));
        assert!(is_near(model.compute_ratio(1000e6, 330.0), 3.3, 1e-6));
    }

    #[test]
    fn noise_in_long_messages_does_not_swamp_the_latency() {
        let model = Model::fit(&times(|power| if power % 2 == 0 { 1.1 } else { 0.9 })).unwrap();
        assert!(is_near(model.latency_us, 13.0, 0.1), "{model:?}");
        assert!(is_near(model.bytes_per_second, 80e6, 0.1), "{model:?}");
    }

    #[test]
    fn what_is_not_a_rising_line_has_no_model() {
        assert!(Model::fit(&[]).is_none());
        assert!(Model::fit(&[(64.0, 5.0)]).is_none());
        assert!(Model::fit(&[(1.0, 5.0), (64.0, 4.0)]).is_none());
    }

    #[test]
    fn half_the_bandwidth_lies_between_measured_sizes() {
        assert_eq!(half_bandwidth_bytes(&[(100.0, 1.0), (300.0, 3.0), (900.0, 4.0)]), Some(200.0));
        assert_eq!(half_bandwidth_bytes(&[(100.0, 3.0), (300.0, 4.0)]), None);
    }
}
