//! A rival for a switch port: bulk TCP with the CUBIC controller of RFC 9438.

use std::collections::VecDeque;

use rcp_core::{Nanos, Time};

use super::{Network, Node};

const FRAME_LEN: usize = 1500;
const INITIAL_WINDOW: f64 = 10.0;
const C: f64 = 0.4;
const BETA: f64 = 0.7;
const RENO_ALPHA: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA);

/// What the sender will learn of one frame.
#[derive(Debug)]
struct Outcome {
    sent_at: Time,
    known_at: Time,
    has_arrived: bool,
}

/// The state since the last congestion event.
#[derive(Debug)]
struct Epoch {
    began: Time,
    w_max: f64,
    k: f64,
    w_est: f64,
}

/// One flow that always has data. It has no machine: only its load on the port is simulated.
#[derive(Debug)]
pub struct Cubic {
    /// How many of its frames have arrived.
    pub delivered: u64,
    /// The part of its round trip that is not the way from the port to the host.
    other_delay: Nanos,
    window: f64,
    epoch: Option<Epoch>,
    in_flight: VecDeque<Outcome>,
}

impl Cubic {
    /// A flow whose round trip is `other_delay` more than the way from the port to the host.
    pub fn new(other_delay: Nanos) -> Self {
        let in_flight = VecDeque::new();
        Self { delivered: 0, other_delay, window: INITIAL_WINDOW, epoch: None, in_flight }
    }

    /// Takes the acknowledgements that are due, and fills the window. Returns when to call again.
    pub fn run<M>(&mut self, net: &mut Network, to: Node<M>) -> Time {
        let now = net.now();
        while self.in_flight.front().is_some_and(|oldest| oldest.known_at <= now) {
            match self.in_flight.pop_front().unwrap() {
                Outcome { has_arrived: true, sent_at, .. } => self.on_ack(now, now - sent_at),
                Outcome { sent_at, .. } => self.on_loss(now, sent_at),
            }
        }
        while self.in_flight.len() < self.window as usize {
            // Without some noise, one flow's phase would decide who finds the queue full.
            let frame_time = net.cable(to).time_for(FRAME_LEN as u64);
            let noise = Nanos(net.rng.u64(..=2 * frame_time.0));
            let arrival = net.cross_traffic(to, FRAME_LEN);
            let known_at = arrival.unwrap_or(now) + self.other_delay + noise;
            self.in_flight.push_back(Outcome {
                sent_at: now,
                known_at,
                has_arrived: arrival.is_some(),
            });
        }
        self.in_flight[0].known_at
    }

    fn on_ack(&mut self, now: Time, round_trip: Nanos) {
        self.delivered += 1;
        let Some(Epoch { began, w_max, k, w_est }) = &mut self.epoch else {
            self.window += 1.0;
            return;
        };
        *w_est += if *w_est < *w_max { RENO_ALPHA } else { 1.0 } / self.window;
        let t = (now + round_trip - *began).0 as f64 / 1e9;
        let target = (C * (t - *k).powi(3) + *w_max).clamp(self.window, 1.5 * self.window);
        self.window = (self.window + (target - self.window) / self.window).max(*w_est);
    }

    fn on_loss(&mut self, now: Time, sent_at: Time) {
        if self.epoch.as_ref().is_some_and(|epoch| sent_at < epoch.began) {
            return;
        }
        let is_shrinking = self.epoch.as_ref().is_some_and(|epoch| self.window < epoch.w_max);
        let w_max = if is_shrinking { self.window * (1.0 + BETA) / 2.0 } else { self.window };
        self.window = (self.window * BETA).max(2.0);
        let k = ((w_max - self.window) / C).cbrt();
        self.epoch = Some(Epoch { began: now, w_max, k, w_est: self.window });
    }
}
