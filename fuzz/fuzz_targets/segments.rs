#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| _ = rcp_fuzz::sim::fuzz_segments::segments(bytes));
