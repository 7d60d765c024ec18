//! The window that TCP would have on the same path (RFC 9438): a fair share of a congested link.

use crate::Nanos;

/// What is left of the window after a loss.
pub(super) const BETA: f64 = 0.7;
pub(super) const MIN_WINDOW: f64 = 2.0;
/// In frames per second cubed.
const C: f64 = 0.4;
/// Frames per round trip. With a cut to `BETA`, this takes the same share of a link as Reno does.
const RENO_GROWTH: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA);

/// How much more slowly each of a session's windows grows, so that at any rate of loss their sum
/// is one flow's, as with MPTCP's linked increases (RFC 6356).
#[derive(Clone, Copy, Debug)]
pub(super) struct Coupling {
    reno_growth: f64,
    c: f64,
}

impl Coupling {
    pub const NONE: Self = Self { reno_growth: RENO_GROWTH, c: C };

    /// Reno's window goes with the square root of its growth, and CUBIC's with the fourth root of C.
    pub fn among(windows: usize) -> Self {
        let windows = windows as f64;
        Self { reno_growth: RENO_GROWTH / windows.powi(2), c: C / windows.powi(4) }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Cubic {
    window: f64,
    /// Seconds of full use since the curve reached its plateau; negative before that.
    past_plateau: f64,
    /// What the curve adds in a round trip.
    curve_growth: f64,
}

impl Cubic {
    /// A window that is at its plateau.
    pub fn new(window: f64) -> Self {
        Self { window, past_plateau: 0.0, curve_growth: 0.0 }
    }

    pub fn window(&self) -> f64 {
        self.window
    }

    pub fn growth_per_round(&self, coupling: Coupling) -> f64 {
        self.curve_growth.max(coupling.reno_growth)
    }

    pub fn grow(&mut self, frames: f64) {
        self.window += frames;
    }

    /// The window has been in full use for a round trip of this length.
    pub fn on_round(&mut self, length: Nanos, coupling: Coupling) {
        let seconds = length.0 as f64 / 1e9;
        self.past_plateau += seconds;
        let slope = 3.0 * coupling.c * self.past_plateau * self.past_plateau;
        self.curve_growth = (slope * seconds).min(self.window / 4.0);
    }

    /// The window that follows if only this `share` of it got through, and `beta` of that is kept.
    pub fn after_loss(self, share: f64, beta: f64, coupling: Coupling) -> Self {
        let arrived = self.window * share;
        let window = (arrived * beta).max(MIN_WINDOW);
        // Fast convergence: a loss short of the plateau means that a new flow needs room.
        let plateau = if self.past_plateau < 0.0 { window.midpoint(arrived) } else { arrived };
        Self {
            past_plateau: -((plateau - window).max(0.0) / coupling.c).cbrt(),
            ..Self::new(window)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_rounds(mut cubic: Cubic, rounds: u32, length: Nanos) -> f64 {
        for _ in 0..rounds {
            cubic.on_round(length, Coupling::NONE);
            cubic.grow(cubic.growth_per_round(Coupling::NONE));
        }
        cubic.window().round()
    }

    #[test]
    fn a_short_path_grows_like_reno_and_a_long_one_by_the_clock() {
        let cut = Cubic::new(10_000.0).after_loss(1.0, BETA, Coupling::NONE);
        assert_eq!(after_rounds(cut, 100, Nanos::from_micros(100)), 7_053.0);
        // The RFC's K for this window is 19.6 s.
        let at_k = after_rounds(cut, 196, Nanos::from_millis(100));
        assert!((9_950.0..10_050.0).contains(&at_k), "{at_k}");
    }
}
