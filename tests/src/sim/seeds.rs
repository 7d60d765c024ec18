//! Randomness that can be had again.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;
use std::{env, iter};

use bytes::Bytes;
use fastrand::Rng;
use rcp_core::Nanos;

const MOST_FAILURES_SHOWN: usize = 8;

static NOISE: LazyLock<Bytes> = LazyLock::new(|| {
    let mut noise = vec![0; 12 << 20];
    Rng::with_seed(0).fill(&mut noise);
    noise.into()
});

/// Calls `run` for each of `count` seeds, or for those that the environment asks for.
pub fn for_seeds(count: u64, mut run: impl FnMut(&mut Rng)) {
    let setting = |name| env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let seeds = match setting("RCP_SIM_SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..count * setting("RCP_SIM_SCALE").unwrap_or(1),
    };
    let fails = |seed: &u64| {
        catch_unwind(AssertUnwindSafe(|| run(&mut Rng::with_seed(*seed))))
            .inspect_err(|_| eprintln!("to repeat that run alone, set RCP_SIM_SEED={seed}"))
            .is_err()
    };
    let failed: Vec<_> = seeds.filter(fails).take(MOST_FAILURES_SHOWN).collect();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}

/// Random bytes, at most 8 MiB of them. They take no time to make and no memory to keep.
pub fn payload(rng: &mut Rng, len: usize) -> Bytes {
    let start = rng.usize(..NOISE.len() - len);
    NOISE.slice(start..start + len)
}

/// True with this probability.
pub fn chance(rng: &mut Rng, probability: f64) -> bool {
    probability > 0.0 && rng.f64() < probability
}

/// A number up to `most`, with every order of magnitude as likely as any other.
pub fn log_uniform(rng: &mut Rng, most: u64) -> u64 {
    iter::repeat_with(|| {
        let bits = rng.u32(0..=most.max(1).ilog2() + 1);
        rng.u64((1 << bits) / 2..1 << bits)
    })
    .find(|number| *number <= most)
    .unwrap_or(most)
}

/// Whole microseconds up to `longest`, drawn by [`log_uniform`].
pub fn random_span(rng: &mut Rng, longest: Nanos) -> Nanos {
    Nanos::from_micros(log_uniform(rng, longest.0 / 1_000))
}
