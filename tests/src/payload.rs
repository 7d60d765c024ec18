//! Test data.

/// `len` bytes that follow from `seed` and do not repeat, so that a misplaced slice shows.
pub fn payload(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
