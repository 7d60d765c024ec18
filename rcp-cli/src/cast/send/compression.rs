//! When to compress, and how hard: only while the network is the limit and the data shrinks.

use std::time::{Duration, Instant};

use anyhow::Result;
use rcp_sys::{Limit, PeerStats, RcpAddr};

use crate::cast::batch::Encoded;
use crate::cast::packing::Packer;

/// zstd's levels, each with the bytes a second that it makes of programs on most of a core. On a faster
/// network than the last, receivers would spend longer expanding a batch than waiting for it.
const LEVELS: [(i32, f64); 5] = [(9, 15e6), (6, 25e6), (3, 70e6), (1, 120e6), (-3, 300e6)];
/// The level until the network's rate is known.
const FIRST_LEVEL: i32 = 1;
/// With this much queued, the network does not run dry while a batch is compressed.
const BACKLOG_BYTES: usize = 512 << 10;
const RATE_SAMPLE: Duration = Duration::from_millis(5);
/// Samples count for about so long.
const RATE_MEMORY: Duration = Duration::from_millis(40);
/// Data that does not shrink is tried ever more rarely, down to one batch in so many.
const MAX_SKIPPED_BATCHES: u32 = 256;

/// A flow that has a backlog because of the network, and not of a busy receiver.
#[derive(Clone, Copy, Debug)]
pub struct Backlogged {
    to: RcpAddr,
    sent_bytes: u64,
}

impl Backlogged {
    /// The one with the most queued.
    pub fn among(flows: Vec<PeerStats>) -> Option<Self> {
        let flow = flows.into_iter().max_by_key(|flow| flow.queued_bytes)?;
        let sent_bytes = flow.frames_sent * flow.frame_size as u64;
        let waits_for_network = !matches!(flow.limit, Limit::Credit | Limit::Application);
        (waits_for_network && flow.queued_bytes >= BACKLOG_BYTES)
            .then_some(Self { to: flow.addr, sent_bytes })
    }
}

/// The decisions, apart from the clock.
#[derive(Debug, Default)]
struct Effort {
    /// What `--max-rate` allows, and what the network has lately carried, in bytes a second.
    cap: Option<f64>,
    rate: Option<f64>,
    last_level: Option<i32>,
    /// Where the next sample of the rate begins.
    sample: Option<(Instant, Backlogged)>,
    /// How many batches have been skipped after the last one that did not shrink, and are still to be.
    pause: u32,
    to_skip: u32,
}

impl Effort {
    /// The level that suits the network's rate.
    fn level(&self) -> Option<i32> {
        let Some(rate) = self.rate.into_iter().chain(self.cap).reduce(f64::min) else {
            return Some(FIRST_LEVEL);
        };
        let suiting =
            |rate| LEVELS.iter().find(|(_, speed)| rate <= *speed).map(|(level, _)| *level);
        // A change starts the compressor afresh, so a rate that wavers must not cause one.
        let is_near = |level| [0.8, 1.25].iter().any(|it| suiting(rate * it) == Some(level));
        self.last_level.filter(|level| is_near(*level)).or(suiting(rate))
    }

    fn next_level(&mut self, now: Instant, flow: Option<Backlogged>) -> Option<i32> {
        self.measure(now, flow);
        let is_skipped = self.to_skip > 0;
        self.to_skip = self.to_skip.saturating_sub(1);
        let is_held_up = flow.is_some() || self.cap.is_some();
        let level = self.level();
        self.last_level = level.filter(|_| self.rate.is_some());
        level.filter(|_| is_held_up && !is_skipped)
    }

    fn measure(&mut self, now: Instant, flow: Option<Backlogged>) {
        if let Some(((began, before), flow)) = self.sample.zip(flow)
            && before.to == flow.to
        {
            if now - began < RATE_SAMPLE {
                return;
            }
            let bytes = flow.sent_bytes.saturating_sub(before.sent_bytes);
            let rate = bytes as f64 / (now - began).as_secs_f64();
            let weight = (now - began).div_duration_f64(RATE_MEMORY).min(1.0);
            self.rate = Some(self.rate.map_or(rate, |old| old + weight * (rate - old)));
        }
        self.sample = flow.map(|flow| (now, flow));
    }

    fn on_tried(&mut self, has_shrunk: bool) {
        self.pause = if has_shrunk { 0 } else { (2 * self.pause).clamp(1, MAX_SKIPPED_BATCHES) };
        self.to_skip = self.pause;
    }
}

/// Compresses for one thread that sends batches in a row.
pub struct Compression {
    effort: Effort,
    packer: Packer,
}

impl Compression {
    pub fn new(max_bits_per_second: Option<u64>, window_log: u32) -> Self {
        let cap = max_bits_per_second.map(|bits| bits as f64 / 8.0);
        Self { effort: Effort { cap, ..Effort::default() }, packer: Packer::new(window_log) }
    }

    /// Has `encode` make the next batch for this flow.
    pub fn encode(
        &mut self,
        flow: Option<Backlogged>,
        encode: impl FnOnce(Option<&mut Packer>) -> Result<Encoded>,
    ) -> Result<Vec<u8>> {
        let level = self.effort.next_level(Instant::now(), flow);
        level.inspect(|&level| self.packer.set_level(level));
        let Encoded { bytes, is_compressed } = encode(level.map(|_| &mut self.packer))?;
        if level.is_some() {
            self.effort.on_tried(is_compressed);
        }
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The levels of 1,000 batches that wait for a link of so many MB/s.
    fn levels(link: u64, shrinks: bool) -> Vec<Option<i32>> {
        let (mut effort, began) = (Effort::default(), Instant::now());
        let batch = |number: u64| {
            let flow =
                Backlogged { to: "10.0.0.1:1".parse().unwrap(), sent_bytes: number * 100_000 };
            let now = began + Duration::from_micros(flow.sent_bytes / link);
            effort.next_level(now, Some(flow)).inspect(|_| effort.on_tried(shrinks))
        };
        (0..1000).map(batch).collect()
    }

    #[test]
    fn the_slower_the_link_the_harder_it_tries() {
        let last = [3000, 125, 37, 12].map(|link| levels(link, true)[999]);
        assert_eq!(last, [None, Some(-3), Some(3), Some(9)]);
    }

    #[test]
    fn nothing_is_compressed_while_the_network_has_no_backlog() {
        assert_eq!(Effort::default().next_level(Instant::now(), None), None);
    }

    #[test]
    fn data_that_does_not_shrink_is_seldom_tried() {
        assert!((1..15).contains(&levels(12, false).into_iter().flatten().count()));
    }
}
