//! When to compress, and how hard: only while the network is the limit and the data shrinks.

use std::time::{Duration, Instant};

use anyhow::Result;
use zstd::bulk::Compressor;

use crate::cast::batch::Encoded;

/// zstd's levels, each about half as fast as the one before.
const LEVELS: [i32; 4] = [-3, 1, 3, 6];
/// The effort is reconsidered after so many batches.
const BATCHES_PER_REVIEW: u32 = 4;
/// Above about 4 Gb/s, receivers would spend longer expanding a batch than the network on carrying it.
const FAST_BYTES_PER_SECOND: f64 = 500e6;
/// Data that does not shrink is tried ever more rarely, down to one batch in so many.
const MAX_SKIPPED_BATCHES: u32 = 256;

/// What the batches since the last review have cost.
#[derive(Clone, Copy, Debug, Default)]
struct Costs {
    batches: u32,
    sent_bytes: usize,
    encoding: Duration,
    /// The time for which the network has held the sender up.
    waiting: Duration,
}

/// The decisions, apart from the clock.
#[derive(Debug, Default)]
struct Effort {
    /// Counts up the levels; zero is no compression.
    step: usize,
    costs: Costs,
    /// How many batches have been skipped after the last one that did not shrink, and are still to be.
    pause: u32,
    to_skip: u32,
}

impl Effort {
    fn level(&self) -> Option<i32> {
        self.step.checked_sub(1).filter(|_| self.to_skip == 0).map(|step| LEVELS[step])
    }

    fn next_level(&mut self) -> Option<i32> {
        let level = self.level();
        self.to_skip = self.to_skip.saturating_sub(1);
        level
    }

    fn on_tried(&mut self, has_shrunk: bool) {
        self.pause = if has_shrunk { 0 } else { (2 * self.pause).clamp(1, MAX_SKIPPED_BATCHES) };
        self.to_skip = self.pause;
    }

    fn on_sent(&mut self, bytes: usize, encoding: Duration, waiting: Duration) {
        let costs = &mut self.costs;
        (costs.batches, costs.sent_bytes) = (costs.batches + 1, costs.sent_bytes + bytes);
        (costs.encoding, costs.waiting) = (costs.encoding + encoding, costs.waiting + waiting);
        if costs.batches < BATCHES_PER_REVIEW {
            return;
        }
        let Costs { sent_bytes, encoding, waiting, .. } = std::mem::take(costs);
        let is_fast =
            sent_bytes as f64 > FAST_BYTES_PER_SECOND * (encoding + waiting).as_secs_f64();
        if is_fast || waiting < encoding / 8 {
            self.step = self.step.saturating_sub(1);
        } else if waiting > encoding * 2 {
            self.step = LEVELS.len().min(self.step + 1);
        }
    }
}

/// Compresses for one thread that sends batches in a row.
#[derive(Default)]
pub struct Compression {
    effort: Effort,
    compressor: Compressor<'static>,
}

impl Compression {
    /// The level at which it would now try a batch.
    pub fn level(&self) -> Option<i32> {
        self.effort.level()
    }

    /// Has `encode` make a batch, and `send` it. That returns whether any wait in it was for the
    /// network, and not for receivers that are busy.
    pub fn send(
        &mut self,
        encode: impl FnOnce(Option<&mut Compressor>) -> Result<Encoded>,
        send: impl FnOnce(Vec<u8>) -> Result<bool>,
    ) -> Result<()> {
        let (level, began) = (self.effort.next_level(), Instant::now());
        level.map(|level| self.compressor.set_compression_level(level)).transpose()?;
        let Encoded { bytes, is_compressed } = encode(level.map(|_| &mut self.compressor))?;
        if level.is_some() {
            self.effort.on_tried(is_compressed);
        }
        let (len, encoded) = (bytes.len(), Instant::now());
        let waiting = if send(bytes)? { encoded.elapsed() } else { Duration::ZERO };
        self.effort.on_sent(len, encoded - began, waiting);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BATCH: usize = 256 << 10;

    /// The levels of 1,000 batches on a link of so many MB/s, where the fastest level does 800.
    fn levels(link: f64, shrinks: bool) -> Vec<Option<i32>> {
        let mut effort = Effort::default();
        let time = |bytes: usize, speed: f64| Duration::from_secs_f64(bytes as f64 / speed / 1e6);
        let batch = |_| {
            let level = effort.next_level();
            level.inspect(|_| effort.on_tried(shrinks));
            let speed = level.map_or(4000.0, |_| 1600.0 / (1 << effort.step) as f64);
            let bytes = if level.is_some() && shrinks { BATCH / 3 } else { BATCH };
            let encoding = time(BATCH, speed);
            effort.on_sent(bytes, encoding, time(bytes, link).saturating_sub(encoding));
            level
        };
        (0..1000).map(batch).collect()
    }

    #[test]
    fn the_slower_the_link_the_harder_it_tries() {
        let last = [3000.0, 125.0, 37.0, 5.0].map(|link| levels(link, true)[999]);
        assert_eq!(last, [None, Some(-3), Some(3), Some(6)]);
    }

    #[test]
    fn data_that_does_not_shrink_is_seldom_tried() {
        assert!((1..15).contains(&levels(12.0, false).into_iter().flatten().count()));
    }
}
