//! A short, seeded run of each fuzz target.

use rcp_tests::sim::{for_seeds, fuzz, payload};

fn run(seeds: u64, longest: usize, target: fn(&[u8])) {
    for_seeds(seeds, |rng| {
        let len = rng.usize(..longest);
        let bytes = payload(rng, len);
        let heap = allocation_counter::measure(|| target(&bytes));
        assert!(heap.bytes_max < 64 << 20 && heap.bytes_current < 4 << 10, "{heap:?}");
    });
}

#[test]
fn the_parser_takes_any_bytes() {
    run(50_000, 120, fuzz::parser);
}

#[test]
fn endpoints_take_any_frames() {
    run(1000, 1000, fuzz::endpoint);
}

#[test]
fn groups_take_any_frames() {
    run(500, 1000, fuzz::group);
}
