//! A short, seeded run of each fuzz target.

use rcp_tests::sim::{for_seeds, fuzz, fuzz_segments, payload};

fn run(seeds: u64, longest: usize, mut target: impl FnMut(&[u8])) {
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

#[test]
fn a_listener_takes_any_messages_about_streams() {
    let mut read = 0;
    run(3000, 1000, |bytes| read += fuzz_segments::segments(bytes));
    assert!(read > 0, "no script got as far as a stream's data");
}
