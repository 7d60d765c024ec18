//! Loss recovery and congestion control, the subjects of RFC 9002: when the next frame may leave,
//! and what became of the earlier ones.

mod ack_profile;
mod backlog;
mod controller;
mod frame_size;
mod loss;
mod pacer;
mod probe;
mod rtt;

pub(crate) use self::ack_profile::AckProfile;
use self::backlog::Backlog;
use self::controller::{Controller, Delivery};
pub(crate) use self::frame_size::FrameSizer;
use self::loss::LossDetector;
pub(crate) use self::pacer::Pacer;
pub(crate) use self::probe::{ProbeTimer, keepalive_interval};
use self::rtt::Rtt;
use crate::sequence::FrameNumber;
use crate::wire::Ack;
use crate::{Batch, DropReason, Nanos, Time};

/// What the sender remembers of a frame until it is acknowledged or lost.
pub(crate) trait SentFrame {
    /// Whether the loss of this frame says anything about congestion.
    fn loss_signals_congestion(&self) -> bool;

    /// Whether it only asked for a sign of life, which the answer to any other frame is too.
    fn is_probe(&self) -> bool {
        false
    }
}

/// The sliding window of a session or a group, with the mechanisms that move it.
#[derive(Debug)]
pub(crate) struct Flight<T> {
    frames: LossDetector<T>,
    rtt: Rtt,
    backlog: Backlog,
    controller: Controller,
    pacer: Pacer,
    probe: ProbeTimer,
    peer_ack_delay: Nanos,
    /// The newest frame that left with the window at least half full.
    last_well_used: FrameNumber,
}

impl<T: SentFrame> Flight<T> {
    pub fn new(peer: AckProfile, peer_timeout: Nanos) -> Self {
        Self {
            frames: LossDetector::default(),
            rtt: Rtt::default(),
            backlog: Backlog::default(),
            controller: Controller::new(peer),
            pacer: Pacer::default(),
            probe: ProbeTimer::new(peer_timeout),
            peer_ack_delay: peer.ack_delay,
            last_well_used: FrameNumber(0),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.frames.in_flight() == 0
    }

    pub fn window(&self) -> u32 {
        self.controller.window()
    }

    /// The window, or what is in flight if the sender's own link holds it well below that.
    pub fn used_window(&self) -> u32 {
        self.window().min(self.frames.in_flight().max(self.window() / 2)).max(1)
    }

    /// How many frames the path may hold, beyond those that wait at the receiver.
    #[inline]
    pub fn path_frames(&self) -> u32 {
        self.controller.path_frames()
    }

    pub fn loss_share(&self) -> f64 {
        self.controller.loss_share()
    }

    pub fn round_trip(&self) -> Nanos {
        self.rtt.smoothed()
    }

    /// The time for each frame at the rate that the window allows. It is long until that is known.
    pub fn frame_interval(&self) -> Nanos {
        self.controller.mean_delay() / self.window().into()
    }

    pub fn probe(&self) -> &ProbeTimer {
        &self.probe
    }

    pub fn probe_mut(&mut self) -> &mut ProbeTimer {
        &mut self.probe
    }

    /// Takes a first measurement that no acknowledgement has brought.
    pub fn assume_round_trip(&mut self, round_trip: Nanos) {
        self.rtt.record(round_trip);
    }

    /// This is one of so many flights that together may take one flow's share of a congested link.
    pub fn couple(&mut self, flights: usize) {
        self.controller.couple(flights);
    }

    /// The contents of the frames in flight, oldest first.
    pub fn into_outstanding(self) -> impl Iterator<Item = T> {
        self.frames.into_outstanding()
    }

    /// When the next frame may leave; never, until an acknowledgement makes room in the window.
    #[inline]
    pub fn next_send_time(&self) -> Time {
        if self.is_full() { self.next_send_time_without_acks() } else { self.pacer.next() }
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.frames.in_flight() >= self.window()
    }

    /// Whether at least half of the window is in use.
    #[inline]
    pub fn is_well_used(&self) -> bool {
        self.frames.in_flight() * 2 >= self.window()
    }

    /// Whether the next frame fills the window or half of it, so that its acknowledgement should
    /// not be delayed.
    #[inline]
    pub fn needs_immediate_ack(&self) -> bool {
        let after = self.frames.in_flight() + 1;
        after == self.window() || (after == self.window() / 2 && after > 1)
    }

    /// How many frames may follow at once the one that has just left, before one
    /// [needs an immediate acknowledgement](Self::needs_immediate_ack).
    #[inline]
    pub fn burst_allowance(&self, now: Time) -> u64 {
        let (in_flight, window) = (self.frames.in_flight(), self.window());
        let ack_point = if in_flight < window / 2 { window / 2 } else { window };
        u64::from(ack_point.saturating_sub(in_flight + 1))
            .min(self.pacer.frames_due(now, self.controller.pacing_gap()))
    }

    /// The frame waits for `lead` behind the rest of its batch.
    #[inline]
    pub fn on_sent(&mut self, now: Time, lead: Nanos, number: FrameNumber, content: T) {
        self.frames.on_sent(now, lead, number, content);
        self.after_sending(now, number, 1);
    }

    /// The frames from `first` on are the newest in `batch`.
    #[inline]
    pub fn on_run_sent(
        &mut self,
        now: Time,
        batch: &Batch,
        first: FrameNumber,
        contents: impl ExactSizeIterator<Item = T>,
    ) {
        let frames = contents.len();
        for (index, content) in contents.enumerate() {
            self.frames.on_sent(
                now,
                batch.lead_time(frames - 1 - index),
                first + index as u64,
                content,
            );
        }
        self.after_sending(now, first, frames as u64);
    }

    #[inline]
    fn after_sending(&mut self, now: Time, first: FrameNumber, frames: u64) {
        if self.is_well_used() {
            self.last_well_used = first + frames - 1;
        }
        self.pacer.on_run_sent(now, self.controller.pacing_gap(), frames);
        if self.is_full() && !self.controller.has_bursty_rival() {
            self.pacer.on_window_filled(self.window());
        }
        self.probe.start(now, self.probe_timeout());
    }

    /// Hands the content of each frame that has newly arrived to `on_acked`.
    /// The acknowledgement has `waited` here, and `next` is the first frame that has not been sent.
    #[inline]
    pub fn on_ack(
        &mut self,
        now: Time,
        ack: &Ack<'_>,
        waited: Nanos,
        next: FrameNumber,
        on_acked: impl FnMut(T),
    ) -> Result<(), DropReason> {
        let largest = next.expand(ack.largest);
        if largest >= next {
            return Err(DropReason::Violation);
        }
        let acked = self.frames.on_ack(now, largest, ack, on_acked);
        self.frames.detect_spurious_losses(now, largest, ack, |frame| {
            self.controller.on_spurious_loss(frame)
        });
        if acked.frames == 0 {
            return Ok(());
        }
        if let Some(round_trip) = acked.round_trip.map(|round_trip| round_trip - waited)
            && round_trip > ack.delay
            && ack.delay.wire_micros() < u16::MAX
        {
            // The wait behind the rest of the batch is only an estimate.
            let (outside_peer, lead) = (round_trip - ack.delay, acked.lead);
            self.controller.on_round_trip(outside_peer - lead * 5 / 4, outside_peer - lead / 2);
            self.rtt.record(round_trip - ack.delay.min(self.peer_ack_delay));
        }
        let count_waiting = || self.frames.count_behind(largest, now, ack.delay);
        if let Some(excess) =
            self.backlog.on_ack(now, ack.delay, self.rtt.smoothed(), count_waiting)
        {
            self.controller.on_receiver_backlog(excess);
        }
        let is_window_limited = largest - self.last_well_used < acked.frames.into();
        let delivery = Delivery { frames: acked.frames, newest: largest, is_window_limited };
        self.controller.on_delivered(now, delivery, next);
        // The delay tells a peer that was not running from a lost frame or answer.
        self.probe.learn(now - waited, ack.delay > self.peer_ack_delay * 4);
        self.probe.on_answer();
        // A ping that a later frame has overtaken is not probed for. Otherwise, on a lossy path,
        // each lost ping would cause another.
        let mut awaited = (self.frames.outstanding())
            .filter(|(number, content)| *number > largest || content.loss_signals_congestion())
            .peekable();
        if awaited.peek().is_none() {
            return Ok(());
        }
        // Nor is a later one, for a long while: a slow peer would always have some to answer.
        if awaited.all(|(_, content)| content.is_probe()) {
            self.probe.start_unhurried(now, self.probe_timeout());
        } else {
            self.probe.start(now, self.probe_timeout());
        }
        Ok(())
    }

    /// The content of a frame that is now judged lost.
    #[inline]
    pub fn pop_lost(&mut self, now: Time, next: FrameNumber) -> Option<T> {
        let (number, content) = self.frames.pop_lost(now)?;
        if content.loss_signals_congestion() {
            self.controller.on_lost(number, next);
        }
        // The peer owes no acknowledgement now, so its silence must not count towards the timeout.
        if self.is_empty() {
            self.probe.on_answer();
        }
        Some(content)
    }

    pub fn start_probe_timer(&mut self, now: Time) {
        self.probe.start(now, self.probe_timeout());
    }

    /// Whether an answer is overdue. The caller then sends a frame that asks for one.
    pub fn wants_probe(&mut self, now: Time) -> bool {
        self.probe.fire(now)
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.frames.deadline().min(self.probe.deadline())
    }

    /// A group's acker has changed. If the new one has a frame that the old one lost, that loss
    /// was not spurious.
    pub fn on_new_receiver(&mut self) {
        self.frames.forget_losses();
    }

    pub fn shrink(&mut self) {
        self.frames.shrink();
    }

    /// While the receiver is descheduled, a frame stops counting against the window once its
    /// acknowledgement would have come.
    fn next_send_time_without_acks(&self) -> Time {
        // A queue that outlasts the absence keeps the link busy, and may itself be the silence's cause.
        let would_idle = self.backlog.absence() > self.controller.queue_delay();
        let has_room = self.frames.in_flight() < self.controller.limit();
        let Some(sent_at) = self.frames.sent_at(self.window()).filter(|_| would_idle && has_room)
        else {
            return Time::NEVER;
        };
        let overdue_at = sent_at + self.controller.mean_delay() * 9 / 8;
        self.backlog.presumed_absent(overdue_at.max(self.pacer.next()))
    }

    fn probe_timeout(&self) -> Nanos {
        self.rtt.probe_timeout() + self.peer_ack_delay
    }
}

#[cfg(test)]
mod tests {
    use bitvec::slice::BitSlice;

    use super::*;

    struct IsData(bool);

    impl SentFrame for IsData {
        fn loss_signals_congestion(&self) -> bool {
            self.0
        }
    }

    fn probes_for_an_overtaken(content: IsData) -> bool {
        let mut flight = Flight::new(AckProfile::of_session(64, Nanos::ZERO), Nanos::from_secs(10));
        let (first, batch) = (FrameNumber::FIRST, crate::testing::batch());
        flight.on_run_sent(Time(0), &batch, first, [content, IsData(false)].into_iter());
        let (largest, delay, bitmap) = ((first + 1).wire(), Nanos::ZERO, BitSlice::empty());
        let ack = Ack { largest, run: 1, delay, limit: 0, bitmap };
        flight.on_ack(Time(1_000), &ack, Nanos::ZERO, first + 2, drop).unwrap();
        assert!(flight.deadline() < Time::NEVER, "its loss must still be judged");
        flight.probe().deadline() < Time::NEVER
    }

    #[test]
    fn a_ping_that_was_overtaken_calls_for_no_further_ping() {
        assert!(probes_for_an_overtaken(IsData(true)));
        assert!(!probes_for_an_overtaken(IsData(false)));
    }
}
