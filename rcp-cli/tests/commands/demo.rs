use std::process::{Command, Output};

use rcp_sys::lab::{self, Lab};
use serde_json::Value;

use crate::support::{BENCH, number, succeeded};

fn demo(demo: &mut Command) -> (Output, Value) {
    demo.args(["demo", "--time=200ms", "--json"]).env("RCP_INTERFACE", "the-users-own");
    let output = demo.output().unwrap();
    let report = succeeded(&output);
    for row in report["rows"].as_array().unwrap() {
        let [rcp, tcp, advantage] = ["/rcp", "/tcp", "/advantage"].map(|field| number(row, field));
        let measure = row["measure"].as_str().unwrap();
        let is_rate = measure.contains("bandwidth") || measure.contains("messages");
        let expected = if is_rate { rcp / tcp } else { tcp / rcp };
        assert!(rcp > 0.0 && tcp > 0.0 && (advantage / expected - 1.0).abs() < 1e-9, "{row}");
    }
    (output, report)
}

#[test]
fn the_demo_compares_clean_and_lossy_virtual_links() {
    let (output, report) = demo(&mut Command::new(BENCH));
    let caption = report["caption"].as_str().unwrap();
    assert!(caption.contains("virtual links"), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(report["rows"].to_string().contains("loses 1%"));
}

#[test]
fn without_namespaces_the_demo_stays_on_one_host_and_says_what_to_do() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        // A user who has no id in its namespace has no privilege, and may make no other.
        let (output, report) = demo(lab[0].command("unshare").args(["--user", BENCH]));
        assert!(report["caption"].as_str().unwrap().contains("one host"));
        assert!(String::from_utf8_lossy(&output.stderr).contains("sysctl"));
    });
}
