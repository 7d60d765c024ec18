//! The Fast-Adapt/Slow-Recover window controller.
//!
//! Congestion cuts the window at once, in proportion to the loss, and it grows back over many round
//! trips. As in Compound TCP, the window has two parts. One is what [CUBIC](Cubic) would have, which
//! every loss cuts: that is RCP's share of a congested link. The other, the *surplus*, takes what
//! the first leaves unused. Random loss does not touch it, and it is given up when a queue builds.

mod base_delay;
mod cubic;
mod drain;
mod loss_rate;
mod round;

use std::ops::Range;

use self::base_delay::{BaseDelay, Tolerance};
use self::cubic::{BETA, Cubic, MIN_WINDOW};
use self::drain::Drain;
use self::loss_rate::LossRate;
pub(super) use self::round::Delivery;
use self::round::{Round, Rounds};
use super::ack_profile::AckProfile;
use crate::limits::MAX_WINDOW_FRAMES;
use crate::sequence::FrameNumber;
use crate::{Nanos, Time};

const INITIAL_WINDOW: f64 = 16.0;
/// The window may be this many bandwidth-delay products more than the receiver's queue.
const PIPES: f64 = 4.0;
/// Slow start ends when a round trip is a quarter, and this much, longer than in the last round.
const SLOW_START_DELAY: Nanos = Nanos::from_micros(30);
/// Frames leave this much faster than a window in a round trip: as a rule, and beside a rival's bursts.
const PACING_GAIN: (f64, f64) = (1.125, 2.0);
/// What is left of the window where there is no queue to drain, or only a rival's burst.
const GENTLE_BETA: f64 = 7.0 / 8.0;
/// A burst that is over sooner than this is no worse than the flow's own.
const BURST_DELAY: Nanos = Nanos::from_micros(100);
/// A round with a queue leaves between these shares of the window.
const DRAIN: (f64, f64) = (0.5, 15.0 / 16.0);
/// On a short lossy path so many frames may queue for so long, to bridge the hiccups of the hosts.
const HICCUP: (f64, Nanos) = (12.0, Nanos::from_micros(200));
/// A futile drain is undone, by up to this factor.
const MAX_RESTORE: f64 = 6.0;

/// The part of the state that a loss changes, and that is restored if the loss was spurious.
#[derive(Clone, Copy, Debug)]
struct Windows {
    total: f64,
    /// Never more than the total.
    cubic: Cubic,
    /// The total at which the path was last full; none during slow start.
    knee: Option<f64>,
}

/// The losses of one window, which count as one event.
#[derive(Debug)]
struct Episode {
    /// From its first loss to the last frame that had left when that was noticed.
    frames: Range<FrameNumber>,
    lost: u32,
    before: Windows,
    is_congestion: bool,
}

#[derive(Debug)]
pub(super) struct Controller {
    windows: Windows,
    /// How many frames can wait at the receiver.
    receive_queue: u32,
    /// So many frames of this flow's are no queue: those that leave together, and one more, since a
    /// ping is quicker than a full frame.
    harmless_frames: f64,
    /// The bandwidth-delay product in frames, as of the last round that the window limited.
    pipe: f64,
    loss_rate: LossRate,
    episode: Option<Box<Episode>>,
    rounds: Rounds,
    base_delay: BaseDelay,
    drain: Option<Drain>,
}

impl Controller {
    pub fn new(peer: AckProfile) -> Self {
        let receive_queue = peer.queue_frames;
        let total = f64::from(receive_queue).clamp(MIN_WINDOW, INITIAL_WINDOW);
        Self {
            windows: Windows { total, cubic: Cubic::new(total), knee: None },
            receive_queue,
            harmless_frames: (peer.frames_per_ack + 1).into(),
            pipe: 0.0,
            loss_rate: LossRate::default(),
            episode: None,
            rounds: Rounds::default(),
            base_delay: BaseDelay::UNKNOWN,
            drain: None,
        }
    }

    /// How many frames may be in flight.
    #[inline]
    pub fn window(&self) -> u32 {
        self.windows.total as u32
    }

    pub fn loss_share(&self) -> f64 {
        self.loss_rate.share()
    }

    /// How many frames may be in flight for the length of the path, beyond what the receiver can
    /// queue. The window stops growing there.
    #[inline]
    pub fn path_frames(&self) -> u32 {
        ((self.pipe * PIPES) as u32).min(MAX_WINDOW_FRAMES)
    }

    /// The most frames in flight that the path and the receiver's queue can hold.
    pub fn limit(&self) -> u32 {
        self.receive_queue.saturating_add(self.path_frames()).min(MAX_WINDOW_FRAMES)
    }

    /// The mean of the last round's round trips, without the time spent in either host.
    pub fn mean_delay(&self) -> Nanos {
        self.rounds.mean_delay()
    }

    /// The part of that which was spent in queues.
    pub fn queue_delay(&self) -> Nanos {
        self.mean_delay() - self.base_delay.get()
    }

    /// The pause after each frame. Pacing smooths bursts, and the window sets the speed.
    #[inline]
    pub fn pacing_gap(&self) -> Nanos {
        let gain = if self.meets_bursts() { PACING_GAIN.1 } else { PACING_GAIN.0 };
        Nanos((self.standing_delay().0 as f64 / (gain * self.windows.total)) as u64)
    }

    /// Whether a rival sends bursts into the queue, as Linux's TCP does with 64 KiB. A steady flow
    /// meets each of them, and so has a loss in far more round trips than the rival does.
    #[inline]
    pub fn meets_bursts(&self) -> bool {
        self.rounds.does_delay_swing()
            && self.queue_delay() > BURST_DELAY.max(self.base_delay.get() / 4)
    }

    /// Takes in bounds on the part of a round trip that was spent outside the two hosts.
    #[inline]
    pub fn on_round_trip(&mut self, at_least: Nanos, at_most: Nanos) {
        self.rounds.on_round_trip(at_least, at_most);
    }

    /// `next` is the first frame that has not been sent.
    #[inline]
    pub fn on_delivered(&mut self, now: Time, delivery: Delivery, next: FrameNumber) {
        self.loss_rate.on_delivered(delivery.frames.into(), self.windows.total);
        if delivery.is_window_limited {
            // A receiver that has been away answers for many windows in one round.
            let frames = delivery.frames.min(self.window().saturating_sub(self.rounds.delivered()));
            self.grow(Delivery { frames, ..delivery });
        }
        if let Some(round) = self.rounds.on_delivered(now, delivery, next) {
            self.base_delay.on_round(&round);
            if round.is_window_limited {
                self.on_full_round(&round);
            }
        }
    }

    /// Frame `lost` must be resent; `next` is the first that has not been sent yet.
    pub fn on_lost(&mut self, lost: FrameNumber, next: FrameNumber) {
        let (is_queueing, meets_bursts) = (self.is_queueing(), self.meets_bursts());
        self.episode.take_if(|episode| lost >= episode.frames.end);
        let episode = self.episode.get_or_insert_with(|| {
            let before = self.windows;
            Box::new(Episode { frames: lost..next, lost: 0, before, is_congestion: false })
        });
        episode.lost += 1;
        let (Windows { total, cubic, knee }, before) = (&mut self.windows, episode.before);
        let sent = before.total.max((episode.frames.end - episode.frames.start) as f64);
        if self.loss_rate.on_lost(episode.lost, sent) && !episode.is_congestion {
            // Until now frames have left at the old speed.
            (episode.is_congestion, episode.frames.end) = (true, next);
        }

        let arrived = (1.0 - f64::from(episode.lost) / sent).max(0.5);
        let beta = if meets_bursts { GENTLE_BETA } else { BETA };
        let (old, new) = (*cubic, before.cubic.after_loss(arrived, beta));
        *cubic = if new.window() < old.window() { new } else { old };
        if episode.is_congestion {
            *knee = Some(before.total * arrived);
            let beta = if is_queueing { BETA } else { GENTLE_BETA };
            *total = total.min(before.total * arrived * beta).max(cubic.window());
            self.drain = None;
            self.base_delay.on_congestion();
        } else if is_queueing && knee.is_some() {
            *total -= old.window() - cubic.window();
        }
    }

    /// A frame that was given up for lost has arrived after all.
    pub fn on_spurious_loss(&mut self, frame: FrameNumber) {
        self.loss_rate.on_spurious(self.windows.total);
        let is_its_own = |episode: &&mut Box<Episode>| episode.frames.contains(&frame);
        let Some(episode) = self.episode.as_mut().filter(is_its_own) else { return };
        episode.lost -= 1;
        if let Some(undone) = self.episode.take_if(|episode| episode.lost == 0) {
            let total = self.windows.total.max(undone.before.total);
            self.windows = Windows { total, ..undone.before };
        }
    }

    /// This many frames of the window only wait at the receiver.
    pub fn on_receiver_backlog(&mut self, excess_frames: u32) {
        let Windows { total, cubic, knee } = &mut self.windows;
        *total = (*total - f64::from(excess_frames)).max(*total * BETA).max(MIN_WINDOW);
        (*cubic, *knee) = (Cubic::new(cubic.window().min(*total)), Some(*total));
    }

    #[inline]
    fn standing_delay(&self) -> Nanos {
        self.rounds.standing_delay().unwrap_or(Nanos::ZERO)
    }

    fn is_queueing(&self) -> bool {
        self.shows_queue(self.standing_delay())
    }

    fn shows_queue(&self, delay: Nanos) -> bool {
        let (base, tolerance) = (self.base_delay.get(), self.tolerance());
        let own_frames = self.windows.total * (1.0 - ratio(base, delay));
        let is_hiccup = matches!(tolerance, Tolerance::Loose)
            && own_frames <= HICCUP.0
            && delay - base <= HICCUP.1.min(base / 2);
        self.base_delay.is_exceeded_by(delay, tolerance)
            && own_frames > self.harmless_frames
            && !is_hiccup
    }

    /// Where random loss leaves TCP no share to defend, a little more queue is allowed.
    fn tolerance(&self) -> Tolerance {
        let is_lossy = self.loss_rate.is_lossy() && self.lives_on_surplus();
        if is_lossy { Tolerance::Loose } else { Tolerance::Tight }
    }

    /// Whether it is random loss that keeps CUBIC's part small. A flow among many in one queue can
    /// have a small surplus too, or a large one if it has never seen that queue empty.
    fn lives_on_surplus(&self) -> bool {
        let Windows { total, cubic, .. } = &self.windows;
        *total >= INITIAL_WINDOW.max(1.5 * cubic.window()) && !self.base_delay.is_shared()
    }

    fn grow(&mut self, delivery: Delivery) {
        let (limit, is_queueing) = (f64::from(self.limit()), self.is_queueing());
        let has_slowed = self.standing_delay() > self.mean_delay() * 5 / 4 + SLOW_START_DELAY;
        let episode = self.episode.as_ref().filter(|episode| delivery.newest < episode.frames.end);
        let Windows { total, cubic, knee } = &mut self.windows;
        if *total >= limit || episode.is_some_and(|episode| episode.is_congestion) {
            return;
        }
        if has_slowed {
            knee.get_or_insert(*total);
        }
        let cubic_growth = match knee {
            None if self.episode.is_none() => *total,
            _ if episode.is_some() => 0.0,
            _ => cubic.growth_per_round(),
        };
        let growth = match *knee {
            None => *total,
            Some(_) if is_queueing => cubic_growth,
            // Slowly near the knee, and faster the further from it: up to it, and then past it.
            Some(knee) => {
                let (least, most) = (1.0 + *total / 128.0, 1.0 + *total / 4.0);
                ((*total - knee).abs() / 2.0).clamp(least, most).max(cubic_growth)
            }
        };
        let rounds = f64::from(delivery.frames) / *total;
        *total = (*total + growth * rounds).min(limit);
        cubic.grow((cubic_growth * rounds).min(*total - cubic.window()));
    }

    /// A round has ended in which the window limited the flow.
    fn on_full_round(&mut self, round: &Round) {
        self.pipe = f64::from(round.delivered) * ratio(self.base_delay.get(), round.length);
        if self.windows.knee.is_none() {
            return;
        }
        if self.window() < self.limit() {
            // A round that includes a stop of either end says nothing about the path.
            self.windows.cubic.on_round(round.length.min(round.mean_delay * 2));
        }
        self.drain_surplus(round);
    }

    /// Gives up the part of the surplus that is only queueing.
    fn drain_surplus(&mut self, round: &Round) {
        let (total, fair) = (self.windows.total, self.windows.cubic.window());
        if !self.base_delay.is_exceeded_by(round.mean_delay, self.tolerance())
            || self.base_delay.is_shared()
        {
            self.drain = None;
        }
        if let Some(futile) = self.drain.take_if(|drain| drain.on_round(round)) {
            self.base_delay.raise(round.mean_delay);
            self.windows.total = futile.window_before().clamp(total, total * MAX_RESTORE);
            return;
        }
        let least = round.least_delay.min(self.standing_delay());
        if total >= fair + 1.0 && self.shows_queue(least) {
            if self.lives_on_surplus() {
                self.drain.get_or_insert(Drain::new(total, round));
            }
            // The delay is that of the frames that were in flight, whatever the window is now.
            let kept = ratio(self.base_delay.get(), least).clamp(DRAIN.0, DRAIN.1);
            let drained =
                (f64::from(round.delivered) * kept).clamp(total * DRAIN.0, total * DRAIN.1);
            self.windows.total = drained.max(fair);
            self.windows.knee = Some(self.drain.as_ref().map_or(total, Drain::window_before));
        }
    }
}

/// `part` as a share of `whole`, at most 1.
fn ratio(part: Nanos, whole: Nanos) -> f64 {
    if part < whole { part.0 as f64 / whole.0 as f64 } else { 1.0 }
}

#[cfg(test)]
mod tests;
