//! The soak run, in short.

use std::time::Duration;

use rcp_sys::lab;
use rcp_tests::soak::Soak;

#[test]
fn a_short_soak_loses_repeats_and_alters_nothing() {
    lab::test(|| {
        let soak = Soak { hosts: 6, duration: Duration::from_secs(6), seed: 1 };
        let report = soak.run().unwrap();
        assert!(report.violations.is_empty(), "{report}");
    });
}
