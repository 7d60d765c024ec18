//! What happens to frames on their way to a host.

use std::ops::AddAssign;
use std::rc::Rc;

use fastrand::Rng;
use rcp_core::Nanos;

use super::{chance, random_span};

/// The probability of each fault, for each frame.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// It is lost.
    pub loss: f64,
    /// It is lost with up to [`Faults::LONGEST_BURST`] that follow it.
    pub bursts: f64,
    /// One of its bits is flipped, or its end cut off.
    pub damage: f64,
    /// It is late by up to `lateness`, so that others overtake it.
    pub reordering: f64,
    /// See `reordering`.
    pub lateness: Nanos,
    /// It comes again, after anything up to [`Faults::LATEST_COPY`].
    pub duplication: f64,
}

impl Faults {
    /// The most frames that are lost in one burst.
    pub const LONGEST_BURST: u32 = 12;
    /// Long enough for a copy to meet a later session, as one that is replayed would.
    pub const LATEST_COPY: Nanos = Nanos::from_secs(30);

    /// Random loss and nothing else.
    pub fn loss(loss: f64) -> Self {
        Self { loss, ..Self::default() }
    }

    /// Any mixture that a session should survive.
    pub fn random(rng: &mut Rng) -> Self {
        let mut some = |most: f64| if rng.bool() { most * rng.f64() } else { 0.0 };
        Self {
            loss: some(0.2),
            bursts: some(0.01),
            damage: some(0.05),
            reordering: some(0.3),
            duplication: some(0.2),
            lateness: random_span(rng, Nanos::from_millis(20)),
        }
    }

    /// Calls `arrive` with each copy of the frame that gets through, and how late it is.
    pub(super) fn apply(
        &self,
        mut frame: Rc<[u8]>,
        burst_left: &mut u32,
        rng: &mut Rng,
        tally: &mut Tally,
        mut arrive: impl FnMut(Rc<[u8]>, Nanos),
    ) {
        if *burst_left == 0 && chance(rng, self.bursts) {
            *burst_left = rng.u32(2..=Self::LONGEST_BURST);
        }
        // A frame that is lost may still have been overheard, so its copy is made first.
        if chance(rng, self.duplication) {
            tally.duplicated += 1;
            arrive(frame.clone(), random_span(rng, Self::LATEST_COPY));
        }
        if *burst_left > 0 || chance(rng, self.loss) {
            *burst_left = burst_left.saturating_sub(1);
            tally.lost += 1;
            return;
        }
        if chance(rng, self.damage) {
            tally.damaged += 1;
            frame = damaged(&frame, rng);
        }
        let is_late = chance(rng, self.reordering);
        tally.reordered += u64::from(is_late);
        arrive(frame, if is_late { Nanos(rng.u64(..=self.lateness.0)) } else { Nanos::ZERO });
    }
}

fn damaged(frame: &[u8], rng: &mut Rng) -> Rc<[u8]> {
    let (mut frame, place) = (frame.to_vec(), rng.usize(..frame.len()));
    match rng.u8(..9) {
        8 => frame.truncate(place),
        bit => frame[place] ^= 1 << bit,
    }
    frame.into()
}

/// How many frames each fault has hit.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    /// Lost alone or in a burst.
    pub lost: u64,
    /// Changed or cut short.
    pub damaged: u64,
    /// Made late.
    pub reordered: u64,
    /// Copied.
    pub duplicated: u64,
    /// Dropped by a full queue.
    pub overflowed: u64,
    /// Longer than a port carries.
    pub too_long: u64,
    /// Sent across a partition.
    pub cut_off: u64,
}

impl Tally {
    /// Panics unless every fault has happened. A run of one seed is let off.
    pub fn assert_all_happened(&self) {
        let Self { lost, damaged, reordered, duplicated, overflowed, too_long, cut_off } = *self;
        let counts = [lost, damaged, reordered, duplicated, overflowed, too_long, cut_off];
        assert!(!counts.contains(&0) || std::env::var_os("RCP_SIM_SEED").is_some(), "{self:?}");
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, more: Self) {
        self.lost += more.lost;
        self.damaged += more.damaged;
        self.reordered += more.reordered;
        self.duplicated += more.duplicated;
        self.overflowed += more.overflowed;
        self.too_long += more.too_long;
        self.cut_off += more.cut_off;
    }
}
