//! The Fast-Adapt/Slow-Recover window controller.
//!
//! Congestion cuts the window at once, in proportion to the loss, and it grows back over many round
//! trips. As in Compound TCP, the window has two parts. The loss-based one is what [CUBIC](Cubic)
//! would have, which every loss cuts: that is RCP's share of a congested link. The delay-based one,
//! the *surplus*, takes what the first leaves unused. Random loss does not touch it, and it is
//! *drained* when a queue builds.

mod base_delay;
mod cubic;
mod drain;
mod host_jitter;
mod loss_rate;
mod round;

use std::ops::Range;

use self::base_delay::{BaseDelay, Tolerance};
use self::cubic::{BETA, Coupling, Cubic, MIN_WINDOW};
use self::drain::Drain;
use self::host_jitter::{JitterAllowance, MAX_QUEUED_FRAMES};
use self::loss_rate::LossRate;
pub(super) use self::round::Delivery;
use self::round::{Round, Rounds};
use super::ack_profile::AckProfile;
use crate::limits::MAX_WINDOW_FRAMES;
use crate::sequence::FrameNumber;
use crate::{Nanos, Time};

const INITIAL_WINDOW: f64 = 16.0;
/// The window may be this many bandwidth-delay products more than the receiver's queue.
const MAX_BDPS: f64 = 4.0;
/// As in HyStart, slow start ends when the delay exceeds the last round's by a quarter and this much.
const SLOW_START_DELAY: Nanos = Nanos::from_micros(30);
/// Frames leave this much faster than one window in each round trip.
const PACING_GAIN: f64 = 1.125;
const PACING_GAIN_BESIDE_BURSTS: f64 = 2.0;
/// What a loss leaves of the window if there is no queue, or only a rival's burst.
const GENTLE_BETA: f64 = 7.0 / 8.0;
/// A rival's burst that queues for less than this is no longer than this flow's own.
const BURST_DELAY: Nanos = Nanos::from_micros(100);
/// One round of a drain leaves between these shares of the window.
const DRAIN_KEEPS_AT_LEAST: f64 = 0.5;
const DRAIN_KEEPS_AT_MOST: f64 = 15.0 / 16.0;
/// A large surplus drains to a little below the base delay. A latecomer has taken other flows' queue
/// for part of that, and would otherwise keep the queue standing and starve them, as LEDBAT does.
const DRAIN_UNDERSHOOT: f64 = 15.0 / 16.0;
/// A futile drain is undone, by up to this factor.
const MAX_RESTORE: f64 = 6.0;

/// The part of the state that a loss changes, and that is restored if the loss was spurious.
#[derive(Clone, Copy, Debug)]
struct Windows {
    total: f64,
    /// Never more than the total.
    cubic: Cubic,
    /// The total at which the path was last full, like CUBIC's `W_max`; none during slow start.
    knee: Option<f64>,
}

/// The losses of one window, which count as one event.
#[derive(Debug)]
struct LossEvent {
    /// From its first loss to the last frame that had left when that was noticed.
    frames: Range<FrameNumber>,
    lost: u32,
    before: Windows,
    is_congestion: bool,
}

#[derive(Debug)]
pub(super) struct Controller {
    windows: Windows,
    coupling: Coupling,
    /// How many frames can wait at the receiver.
    receive_queue: u32,
    /// This many of the flow's own frames do not count as a queue: those that leave together, and
    /// one more, since the base delay may have been measured with a short frame.
    harmless_frames: f64,
    /// The bandwidth-delay product in frames, as of the last round that the window limited.
    bdp_frames: f64,
    loss_rate: LossRate,
    loss_event: Option<Box<LossEvent>>,
    rounds: Rounds,
    base_delay: BaseDelay,
    drain: Option<Drain>,
    jitter_allowance: JitterAllowance,
}

impl Controller {
    pub fn new(peer: AckProfile) -> Self {
        let receive_queue = peer.queue_frames;
        let total = f64::from(receive_queue).clamp(MIN_WINDOW, INITIAL_WINDOW);
        Self {
            windows: Windows { total, cubic: Cubic::new(total), knee: None },
            coupling: Coupling::NONE,
            receive_queue,
            harmless_frames: (peer.frames_per_ack + 1).into(),
            bdp_frames: 0.0,
            loss_rate: LossRate::default(),
            loss_event: None,
            rounds: Rounds::default(),
            base_delay: BaseDelay::UNKNOWN,
            drain: None,
            jitter_allowance: JitterAllowance::default(),
        }
    }

    /// Only CUBIC's part is coupled. The surplus takes nothing that another flow wants.
    pub fn couple(&mut self, flights: usize) {
        self.coupling = Coupling::among(flights);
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
        ((self.bdp_frames * MAX_BDPS) as u32).min(MAX_WINDOW_FRAMES)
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
        let gain = if self.has_bursty_rival() { PACING_GAIN_BESIDE_BURSTS } else { PACING_GAIN };
        Nanos((self.standing_delay().0 as f64 / (gain * self.windows.total)) as u64)
    }

    /// Whether a rival sends bursts into the queue, as Linux's TCP does with 64 KiB. A paced flow
    /// has frames in every such burst, and so a loss in far more round trips than the rival does.
    #[inline]
    pub fn has_bursty_rival(&self) -> bool {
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
            // A receiver that was descheduled acknowledges many windows in one round.
            let frames = delivery.frames.min(self.window().saturating_sub(self.rounds.delivered()));
            self.grow(Delivery { frames, ..delivery });
        }
        if let Some(round) = self.rounds.on_delivered(now, delivery, next) {
            self.base_delay.on_round(&round);
            self.jitter_allowance.on_round();
            if round.is_window_limited {
                self.on_full_round(&round);
            }
        }
    }

    /// Frame `lost` must be resent; `next` is the first that has not been sent yet.
    pub fn on_lost(&mut self, lost: FrameNumber, next: FrameNumber) {
        let (is_queueing, has_bursty_rival) = (self.is_queueing(), self.has_bursty_rival());
        self.loss_event.take_if(|event| lost >= event.frames.end);
        let event = self.loss_event.get_or_insert_with(|| {
            let before = self.windows;
            Box::new(LossEvent { frames: lost..next, lost: 0, before, is_congestion: false })
        });
        event.lost += 1;
        let (Windows { total, cubic, knee }, before) = (&mut self.windows, event.before);
        let sent = before.total.max((event.frames.end - event.frames.start) as f64);
        if self.loss_rate.on_lost(event.lost, sent) && !event.is_congestion {
            // The frames sent so far left at the old rate, so their losses belong to this event.
            (event.is_congestion, event.frames.end) = (true, next);
        }

        let arrived = (1.0 - f64::from(event.lost) / sent).max(0.5);
        let beta = if has_bursty_rival { GENTLE_BETA } else { BETA };
        let (old, new) = (*cubic, before.cubic.after_loss(arrived, beta, self.coupling));
        *cubic = if new.window() < old.window() { new } else { old };
        if event.is_congestion {
            *knee = Some(before.total * arrived);
            let beta = if is_queueing { BETA } else { GENTLE_BETA };
            *total = total.min(before.total * arrived * beta).max(cubic.window());
            self.drain = None;
            self.base_delay.on_congestion();
            self.jitter_allowance.on_congestion();
        } else if is_queueing && knee.is_some() {
            *total -= old.window() - cubic.window();
        }
    }

    /// A frame that was declared lost has arrived after all. If all of an event's have, its cut is
    /// undone, as in the Eifel response (RFC 4015).
    pub fn on_spurious_loss(&mut self, frame: FrameNumber) {
        self.loss_rate.on_spurious(self.windows.total);
        let includes_it = |event: &&mut Box<LossEvent>| event.frames.contains(&frame);
        let Some(event) = self.loss_event.as_mut().filter(includes_it) else { return };
        event.lost -= 1;
        if let Some(undone) = self.loss_event.take_if(|event| event.lost == 0) {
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
        let base = self.base_delay.get();
        // The estimate of TCP Vegas.
        let queued_frames = self.windows.total * (1.0 - ratio(base, delay));
        let is_allowed = queued_frames <= self.harmless_frames
            || (queued_frames <= MAX_QUEUED_FRAMES && delay - base <= self.allowed_queue_delay());
        self.base_delay.is_exceeded_by(delay, self.tolerance()) && !is_allowed
    }

    fn allowed_queue_delay(&self) -> Nanos {
        if self.loss_rate.is_lossy() {
            self.jitter_allowance.queue_delay(self.base_delay.get())
        } else {
            Nanos::ZERO
        }
    }

    /// Where random loss keeps TCP from using the link anyway, a little more queue is allowed.
    fn tolerance(&self) -> Tolerance {
        let is_lossy = self.loss_rate.is_lossy() && self.has_large_surplus();
        if is_lossy { Tolerance::Loose } else { Tolerance::Tight }
    }

    /// Whether the surplus is so large that random loss must be what keeps CUBIC's part small.
    /// One of many flows in a queue can have a small surplus too, or a large one if it has never
    /// seen that queue empty. A dip in the delay or recurring congestion gives that away.
    fn has_large_surplus(&self) -> bool {
        let Windows { total, cubic, .. } = &self.windows;
        *total >= INITIAL_WINDOW.max(1.5 * cubic.window())
            && !self.base_delay.is_shared()
            && !self.jitter_allowance.is_suspended()
    }

    fn grow(&mut self, delivery: Delivery) {
        let (limit, is_queueing) = (f64::from(self.limit()), self.is_queueing());
        let has_delay_risen = self.standing_delay() > self.mean_delay() * 5 / 4 + SLOW_START_DELAY;
        let event = self.loss_event.as_ref().filter(|event| delivery.newest < event.frames.end);
        let Windows { total, cubic, knee } = &mut self.windows;
        if *total >= limit || event.is_some_and(|event| event.is_congestion) {
            return;
        }
        if has_delay_risen {
            knee.get_or_insert(*total);
        }
        let cubic_growth = match knee {
            None if self.loss_event.is_none() => *total,
            _ if event.is_some() => 0.0,
            _ => cubic.growth_per_round(self.coupling),
        };
        let growth = match *knee {
            None => *total,
            Some(_) if is_queueing => cubic_growth,
            // As in BIC: a binary search up to the knee, and then ever faster probing beyond it.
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
        self.bdp_frames = f64::from(round.delivered) * ratio(self.base_delay.get(), round.length);
        if self.windows.knee.is_none() {
            return;
        }
        if self.window() < self.limit() {
            // A round that includes a stop of either end says nothing about the path.
            self.windows.cubic.on_round(round.length.min(round.mean_delay * 2), self.coupling);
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
            let target = self.base_delay.get() + self.allowed_queue_delay() / 2;
            let mut kept = ratio(target, least).clamp(DRAIN_KEEPS_AT_LEAST, DRAIN_KEEPS_AT_MOST);
            if self.has_large_surplus() {
                self.drain.get_or_insert(Drain::new(total, round));
                kept *= DRAIN_UNDERSHOOT;
            }
            // The delay was caused by the frames that were in flight, whatever the window is now.
            let drained = (f64::from(round.delivered) * kept)
                .clamp(total * DRAIN_KEEPS_AT_LEAST, total * DRAIN_KEEPS_AT_MOST);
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
