//! Seeded faults: what a relay does to each frame of one direction.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;

const ETHERNET_HEADER: usize = 14;
const SHORTEST_FRAME: usize = 60;
/// How much longer than the others a reordered frame may take.
const MAX_REORDERING: Duration = Duration::from_millis(1);
/// Frames beyond this many on their way are lost.
const MAX_IN_FLIGHT: usize = 1 << 16;

/// What goes wrong in one direction of a cable. The default is nothing.
///
/// Shares run from 0 to 1 and apply to each frame on its own. With the same seed, the same
/// sequence of frames meets the same fate.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Faults {
    /// Seeds every choice.
    pub seed: u64,
    /// The share of frames that are lost.
    pub loss: f64,
    /// The share of frames with which a burst of loss starts.
    pub burst: f64,
    /// How many frames in a row a burst takes.
    pub burst_frames: u32,
    /// The share of frames that arrive twice.
    pub duplication: f64,
    /// The share of frames that take up to a millisecond longer, so that others overtake them.
    pub reordering: f64,
    /// The share of frames in which one byte after the Ethernet header changes.
    pub damage: f64,
    /// How long every frame takes.
    pub delay: Duration,
    /// Whether short frames are padded to 60 bytes, as by a real NIC.
    pub padding: bool,
}

/// What a relay has done in one direction, so that a test can assert that its fault happened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct FaultCounts {
    /// Frames that reached the relay.
    pub frames: u64,
    /// Frames lost: singly, in bursts or to the filter.
    pub lost: u64,
    /// Bursts of loss that began.
    pub bursts: u64,
    /// Frames sent twice.
    pub duplicated: u64,
    /// Frames that left after a later one.
    pub reordered: u64,
    /// Frames with a changed byte.
    pub damaged: u64,
    /// Frames held for [`Faults::delay`].
    pub delayed: u64,
    /// Frames made longer.
    pub padded: u64,
}

pub(super) type FrameFilter = Box<dyn FnMut(&mut Vec<u8>) -> bool + Send>;

/// One direction of a faulty cable: frames go in, and come out when they are due.
pub(super) struct FaultQueue {
    faults: Faults,
    rng: Rng,
    burst_left: u32,
    /// By the time that they are due, and then by the order in which they came.
    in_flight: BTreeMap<(Instant, u64), Vec<u8>>,
    scheduled: u64,
    latest_out: u64,
    pub(super) counts: FaultCounts,
    pub(super) filter: Option<FrameFilter>,
    pub(super) capture: Option<Vec<Vec<u8>>>,
}

impl FaultQueue {
    pub(super) fn new() -> Self {
        Self {
            faults: Faults::default(),
            rng: Rng::with_seed(0),
            burst_left: 0,
            in_flight: BTreeMap::new(),
            scheduled: 0,
            latest_out: 0,
            counts: FaultCounts::default(),
            filter: None,
            capture: None,
        }
    }

    pub(super) fn set_faults(&mut self, faults: Faults) {
        self.faults = faults;
        self.rng.seed(faults.seed);
        self.burst_left = 0;
    }

    pub(super) fn push(&mut self, mut frame: Vec<u8>, now: Instant) {
        self.counts.frames += 1;
        if let Some(capture) = &mut self.capture {
            capture.push(frame.clone());
        }
        let kept = self.filter.as_mut().is_none_or(|keep| keep(&mut frame));
        if !kept || self.loses() || self.in_flight.len() >= MAX_IN_FLIGHT {
            self.counts.lost += 1;
            return;
        }
        if self.happens(self.faults.damage) && frame.len() > ETHERNET_HEADER {
            let place = self.rng.usize(ETHERNET_HEADER..frame.len());
            frame[place] ^= self.rng.u8(1..);
            self.counts.damaged += 1;
        }
        if self.faults.padding && frame.len() < SHORTEST_FRAME {
            frame.resize(SHORTEST_FRAME, 0);
            self.counts.padded += 1;
        }
        if self.happens(self.faults.duplication) {
            self.schedule(frame.clone(), now);
            self.counts.duplicated += 1;
        }
        self.counts.delayed += u64::from(!self.faults.delay.is_zero());
        self.schedule(frame, now);
    }

    pub(super) fn pop(&mut self, now: Instant) -> Option<Vec<u8>> {
        let due = self.in_flight.first_entry().filter(|first| first.key().0 <= now)?;
        let ((_, number), frame) = due.remove_entry();
        self.counts.reordered += u64::from(number < self.latest_out);
        self.latest_out = self.latest_out.max(number);
        Some(frame)
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.in_flight.first_key_value().map(|((due, _), _)| *due)
    }

    fn loses(&mut self) -> bool {
        if self.burst_left == 0 && self.happens(self.faults.burst) {
            self.burst_left = self.faults.burst_frames;
            self.counts.bursts += 1;
        }
        let in_burst = self.burst_left > 0;
        self.burst_left = self.burst_left.saturating_sub(1);
        in_burst || self.happens(self.faults.loss)
    }

    fn schedule(&mut self, frame: Vec<u8>, now: Instant) {
        let mut due = now + self.faults.delay;
        if self.happens(self.faults.reordering) {
            due += MAX_REORDERING.mul_f64(self.rng.f64());
        }
        self.scheduled += 1;
        self.in_flight.insert((due, self.scheduled), frame);
    }

    fn happens(&mut self, share: f64) -> bool {
        self.rng.f64() < share
    }
}
