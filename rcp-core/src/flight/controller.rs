//! The Fast-Adapt/Slow-Recover window controller.
//!
//! The window follows the share of frames that must be resent. It is cut at the first loss of a
//! round trip, in proportion to that share, and grows back a little with every round trip.

use super::backlog::HARMLESS_FRAMES;
use crate::sequence::FrameNumber;

const INITIAL_WINDOW: f64 = 16.0;
const MIN_WINDOW: f64 = 2.0;
/// The loss share is an average over the last round trip, but over no fewer frames than this.
const MIN_SAMPLE_FRAMES: f64 = 128.0;
/// Loss above this share is congestion, whatever the round-trip time says.
const HEAVY_LOSS: f64 = 0.12;
/// Loss below this share is as good as none.
const NEGLIGIBLE_LOSS: f64 = 0.001;
/// Congestion cuts the window by the loss share, kept within these bounds.
const CONGESTION_CUT: (f64, f64) = (0.3, 0.5);
/// Noise cuts the window by this much of the loss share.
const NOISE_CUT: f64 = 0.25;

/// What it takes to undo the last congestion cut.
#[derive(Debug)]
struct Undo {
    window: f64,
    /// The cut stands until this many of its losses have proved needless.
    losses: u32,
}

#[derive(Debug)]
pub(crate) struct Controller {
    window: f64,
    max_window: f64,
    starting: bool,
    loss_share: f64,
    /// Frames below these were sent before the last such cut, so their loss is old news.
    congestion_cut_at: FrameNumber,
    noise_cut_at: FrameNumber,
    undo: Option<Undo>,
}

impl Controller {
    pub fn new(max_frames: u32) -> Self {
        let max_window = f64::from(max_frames).max(MIN_WINDOW);
        Self {
            window: INITIAL_WINDOW.min(max_window),
            max_window,
            starting: true,
            loss_share: 0.0,
            congestion_cut_at: FrameNumber::FIRST,
            noise_cut_at: FrameNumber::FIRST,
            undo: None,
        }
    }

    /// How many frames may be in flight.
    pub fn window(&self) -> u32 {
        self.window as u32
    }

    pub fn loss_share(&self) -> f64 {
        self.loss_share
    }

    /// `frames` have arrived, of which the newest is `newest`. The window grows only if it was
    /// `well_used`: an application that never fills it has proved nothing about the path.
    pub fn on_delivered(
        &mut self,
        frames: u32,
        newest: FrameNumber,
        well_used: bool,
        queueing: bool,
    ) {
        let frames = f64::from(frames);
        if self.loss_share > f64::EPSILON {
            self.loss_share /= 1.0 + frames / self.sample_frames();
        }
        if !well_used || newest < self.congestion_cut_at {
            return;
        }
        self.starting &= !queueing;
        let growth_per_round = if self.starting {
            self.window
        } else if queueing {
            // With a cut of 0.3, this takes the same share of a link as TCP does.
            0.5
        } else if self.loss_share > NEGLIGIBLE_LOSS {
            1.0
        } else {
            (self.window / 16.0).max(1.0)
        };
        self.window = (self.window + growth_per_round * frames / self.window).min(self.max_window);
    }

    /// Frame `lost` must be resent; `next` is the first that has not been sent yet.
    pub fn on_lost(&mut self, lost: FrameNumber, next: FrameNumber, queueing: bool) {
        self.loss_share += (1.0 - self.loss_share) / self.sample_frames();
        self.starting = false;
        if lost < self.congestion_cut_at {
            if let Some(undo) = &mut self.undo {
                undo.losses += 1;
            }
        } else if queueing || self.loss_share > HEAVY_LOSS {
            self.undo = Some(Undo { window: self.window, losses: 1 });
            self.congestion_cut_at = next;
            self.cut(self.loss_share.clamp(CONGESTION_CUT.0, CONGESTION_CUT.1));
        } else if lost >= self.noise_cut_at {
            self.noise_cut_at = next;
            self.cut(self.loss_share * NOISE_CUT);
        }
    }

    /// The window is only filling a queue at the receiver.
    pub fn on_receiver_backlog(&mut self) {
        self.starting = false;
        self.window =
            (self.window * (1.0 - CONGESTION_CUT.0)).max(self.window.min(HARMLESS_FRAMES.into()));
    }

    /// A frame that was given up for lost has arrived after all.
    pub fn on_needless_resend(&mut self, frame: FrameNumber) {
        self.loss_share = (self.loss_share - 1.0 / self.sample_frames()).max(0.0);
        let Some(undo) = self.undo.as_mut().filter(|_| frame < self.congestion_cut_at) else {
            return;
        };
        undo.losses -= 1;
        if undo.losses == 0 {
            self.window = self.window.max(undo.window);
            self.undo = None;
        }
    }

    fn cut(&mut self, share: f64) {
        self.window = (self.window * (1.0 - share)).max(MIN_WINDOW);
    }

    fn sample_frames(&self) -> f64 {
        self.window.max(MIN_SAMPLE_FRAMES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: FrameNumber = FrameNumber::FIRST;

    fn with_window_of_128() -> Controller {
        let mut controller = Controller::new(2048);
        for _round in 0..3 {
            controller.on_delivered(controller.window(), FIRST, true, false);
        }
        assert_eq!(controller.window(), 128);
        controller
    }

    #[test]
    fn an_unused_window_does_not_grow() {
        let mut controller = with_window_of_128();
        controller.on_delivered(1000, FIRST, false, false);
        assert_eq!(controller.window(), 128);
    }

    #[test]
    fn loss_behind_a_queue_cuts_hard_and_once_a_round() {
        let mut controller = with_window_of_128();
        (0..5).for_each(|lost| controller.on_lost(FIRST + lost, FIRST + 128, true));
        assert_eq!(controller.window(), 89);
        controller.on_delivered(89, FIRST + 200, true, true);
        assert_eq!(controller.window(), 90, "recovery is slow");
    }

    #[test]
    fn light_loss_without_a_queue_hardly_cuts() {
        let mut controller = with_window_of_128();
        (0..3).for_each(|lost| controller.on_lost(FIRST + lost, FIRST + 128, false));
        assert_eq!(controller.window(), 127);
    }

    #[test]
    fn heavy_loss_cuts_without_a_queue() {
        let mut controller = with_window_of_128();
        (0..30).for_each(|lost| controller.on_lost(FIRST + lost, FIRST + 128, false));
        assert_eq!(controller.window(), 89);
    }

    #[test]
    fn a_cut_is_undone_when_all_its_losses_prove_needless() {
        let mut controller = with_window_of_128();
        (0..2).for_each(|lost| controller.on_lost(FIRST + lost, FIRST + 128, true));
        controller.on_needless_resend(FIRST);
        assert_eq!(controller.window(), 89);
        controller.on_needless_resend(FIRST + 1);
        assert_eq!(controller.window(), 128);
    }
}
