#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    rcp_fuzz::sim::fuzz_segments::segments(bytes);
});
