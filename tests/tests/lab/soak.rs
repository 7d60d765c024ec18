//! The soak run, in short.

use std::time::Duration;

use rcp_sys::lab;
use rcp_tests::soak::Soak;

fn assert_passes(soak: Soak) {
    let report = soak.run().unwrap();
    assert!(report.violations.is_empty(), "{report}");
}

const SHORT: Soak =
    Soak { hosts: 6, streams: 3000, hogs: 0, duration: Duration::from_secs(6), seed: 1 };

#[test]
fn a_short_soak_loses_repeats_and_alters_nothing() {
    lab::test(|| assert_passes(SHORT));
}

#[test]
fn nor_does_one_on_a_starved_cpu() {
    lab::test(|| assert_passes(Soak { hogs: 2, duration: Duration::from_secs(12), ..SHORT }));
}
