//! Telling the losses of congestion from those that the path has at any speed.

/// The loss share is an average over the last round trip, but over no fewer frames than this.
const MIN_RECENT_FRAMES: f64 = 128.0;
/// The background loss is an average over this many times as many frames.
const BACKGROUND_SPAN: f64 = 8.0;
/// Loss above this share is congestion, whatever the path has lost before.
const HEAVY_LOSS: f64 = 0.12;
/// This much loss in one window is taken for random even on a path that has had none.
const TOLERATED_LOSS: f64 = 0.015;
const TOLERATED_FRAMES: f64 = 2.0;
/// A lone flow that keeps overfilling a shallow queue does not get its background loss up to this.
const LOSSY: f64 = 0.004;

#[derive(Debug, Default)]
pub(super) struct LossRate {
    recent: f64,
    /// The lasting share, without the losses of congestion.
    background: f64,
}

impl LossRate {
    /// The recent share of frames that were lost.
    pub fn share(&self) -> f64 {
        self.recent
    }

    /// Whether the path loses too much for TCP to be fast on it.
    pub fn is_lossy(&self) -> bool {
        self.background > LOSSY
    }

    #[inline]
    pub fn on_delivered(&mut self, frames: f64, window: f64) {
        if self.recent.max(self.background) > f64::EPSILON {
            let weight = frames / span(window);
            self.recent /= 1.0 + weight;
            self.background /= 1.0 + weight / BACKGROUND_SPAN;
        }
    }

    /// Takes in the loss that brings those of one window to `lost`. Returns whether that is more than
    /// random loss explains.
    pub fn on_lost(&mut self, lost: u32, window: f64) -> bool {
        self.recent += (1.0 - self.recent) / span(window);
        let expected = self.background * window;
        // Three standard deviations, and room for an error in the average.
        let by_chance = expected * 1.25 + 3.0 * expected.sqrt();
        let is_excess = f64::from(lost) > by_chance + TOLERATED_LOSS * window + TOLERATED_FRAMES;
        if !is_excess {
            self.background += (1.0 - self.background) / (span(window) * BACKGROUND_SPAN);
        }
        is_excess || self.recent.min(f64::from(lost) / window) > HEAVY_LOSS
    }

    /// A frame that was taken for lost has arrived.
    pub fn on_spurious(&mut self, window: f64) {
        self.recent = (self.recent - 1.0 / span(window)).max(0.0);
    }
}

fn span(window: f64) -> f64 {
    window.max(MIN_RECENT_FRAMES)
}
