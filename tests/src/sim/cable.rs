//! How a host is joined to the network's one switch.

use fastrand::Rng;
use rcp_core::{Nanos, Time};

use super::{Faults, chance, random_span};

/// Ethernet's preamble, header, check sequence and gap.
const FRAMING_BYTES: u64 = 38;

/// A host's network card, its cable, and the switch port at the other end.
#[derive(Clone, Copy, Debug)]
pub struct Cable {
    /// In each direction.
    pub bits_per_second: u64,
    /// From one end to the other. A round trip between two hosts crosses four.
    pub delay: Nanos,
    /// Frames come to the host up to this much later, in order.
    pub jitter: Nanos,
    /// If set, the host is beyond routers, which hash the UDP ports of what comes to it onto so many
    /// routes. Each has the cable's rate and queue.
    pub routes: Option<usize>,
    /// How much the switch queues for this host before it drops frames.
    pub queue_bytes: u64,
    /// Whether that is the burst of a policer, which delays no frame, and not a queue.
    pub is_policed: bool,
    /// The longest frame, as the host believes.
    pub mtu: usize,
    /// The longest frame that the switch port really carries.
    pub port_mtu: usize,
    /// Whether the switch passes multicast frames to this host.
    pub hears_multicast: bool,
    /// Whether the card gathers a frame from parts.
    pub gathers: bool,
    /// How long the card holds its interrupt back. The host cannot tell that from the network's delay.
    pub moderation: Nanos,
    /// How many frames can wait for the host.
    pub ring_frames: usize,
    /// Whether the host learns how long a frame has waited there, as it does not on UDP.
    pub has_timestamps: bool,
    /// How long the host takes to notice a frame. Those that come meanwhile are handled with it.
    pub reaction: Nanos,
    /// How long the host works on each frame that it receives.
    pub frame_time: Nanos,
    /// What happens to frames that come to this host.
    pub faults: Faults,
}

impl Default for Cable {
    /// A clean 10 Gb/s port in a rack.
    fn default() -> Self {
        Self {
            bits_per_second: 10_000_000_000,
            delay: Nanos::from_micros(5),
            jitter: Nanos::ZERO,
            routes: None,
            queue_bytes: 1 << 20,
            is_policed: false,
            mtu: 1500,
            port_mtu: usize::MAX,
            hears_multicast: true,
            gathers: true,
            moderation: Nanos::ZERO,
            ring_frames: 4096,
            has_timestamps: true,
            reaction: Nanos::from_micros(2),
            frame_time: Nanos::ZERO,
            faults: Faults::default(),
        }
    }
}

impl Cable {
    /// The default cable, at this speed.
    pub fn megabits(per_second: u64) -> Self {
        Self { bits_per_second: per_second * 1_000_000, ..Self::default() }
    }

    /// The same cable, losing this share of the frames that come to the host.
    pub fn with_loss(self, loss: f64) -> Self {
        Self { faults: Faults::loss(loss), ..self }
    }

    /// Any cable that a session should survive.
    pub fn random(rng: &mut Rng) -> Self {
        let queue_bytes = rng.choice([20 << 10, 128 << 10, 1 << 20]).unwrap();
        Self {
            delay: random_span(rng, Nanos::from_millis(2)),
            queue_bytes,
            mtu: rng.choice([512, 1280, 1500, 1500, 1500, 9000, 9000]).unwrap(),
            port_mtu: if chance(rng, 0.15) { rng.usize(512..2000) } else { usize::MAX },
            gathers: rng.bool(),
            reaction: random_span(rng, Nanos::from_micros(200)),
            faults: if chance(rng, 0.8) { Faults::random(rng) } else { Faults::default() },
            ..Self::megabits(rng.choice([100, 1_000, 10_000, 100_000]).unwrap())
        }
    }

    /// How long this many bytes occupy the cable.
    pub(super) fn time_for(&self, bytes: u64) -> Nanos {
        Nanos(bytes * 8_000_000_000 / self.bits_per_second)
    }

    /// Puts a frame behind those that leave by `busy_until`, and returns when it reaches the far end.
    pub(super) fn carry(&self, now: Time, len: usize, busy_until: &mut Time) -> Time {
        *busy_until = now.max(*busy_until) + self.time_for(len as u64 + FRAMING_BYTES);
        *busy_until + self.delay
    }
}

/// The switch's port towards a host.
#[derive(Debug, Default)]
pub(super) struct Downlink {
    busy_until: Time,
    last_arrival: Time,
}

impl Downlink {
    /// When a frame that reaches the port now reaches the host, unless the port drops it.
    pub fn carry(&mut self, now: Time, len: usize, cable: &Cable, rng: &mut Rng) -> Option<Time> {
        if self.busy_until - now > cable.time_for(cable.queue_bytes) {
            return None;
        }
        let after_queue = cable.carry(now, len, &mut self.busy_until);
        let arrival = if cable.is_policed { now + cable.delay } else { after_queue };
        if cable.jitter == Nanos::ZERO {
            return Some(arrival);
        }
        self.last_arrival = self.last_arrival.max(arrival + Nanos(rng.u64(..=cable.jitter.0)));
        Some(self.last_arrival)
    }
}
