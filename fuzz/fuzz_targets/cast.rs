#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| rcp_cli::cast::fuzz::peer_input(bytes));
