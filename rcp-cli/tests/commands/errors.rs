//! Each mistake gets one error, with its cause and its remedy.

use std::io;
use std::process::{Command, Output};

use rcp_sys::lab::{self, Host, Lab};
use serde_json::Value;

use crate::support::{BENCH, CAT, assert_fails, command, measure, serve};

/// Asserts a failure of one line, whose JSON says the same.
#[track_caller]
fn assert_one_error(host: &Host, words: &str, phrases: &[&str]) {
    let output = command(host, BENCH, &format!("{words} --json")).output().unwrap();
    assert_fails(&output, 1, phrases);
    let said = String::from_utf8_lossy(&output.stderr);
    assert_eq!(said, format!("rcp-bench: {}\n", json_error(&output)));
}

fn json_error(output: &Output) -> String {
    let result: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(result["ok"], false);
    result["error"].as_str().unwrap().to_owned()
}

#[test]
fn a_wrong_interface_lists_the_right_ones() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        assert_one_error(&lab[0], "lat h1:7000 -i eth9", &["eth9", "--interface", "eth0"]);
    });
}

#[test]
fn a_choice_of_interfaces_is_left_to_the_user() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        lab[0].add_spare_cable(["eth1", "eth2"]).unwrap();
        assert_one_error(
            &lab[0],
            "lat h1:7000",
            &["several", "--interface", "eth0", "eth1", "eth2"],
        );
    });
}

#[test]
fn an_unknown_name_is_named() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let _server = serve(&lab[1], "");
        assert_one_error(&lab[0], "lat nobody:7000 --peer-timeout 1s", &["nobody"]);
    });
}

#[test]
fn a_port_in_use_is_named() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let _server = serve(&lab[1], "");
        let output = command(&lab[1], CAT, "--listen :7000").output().unwrap();
        assert_fails(&output, 1, &["7000", "in use"]);
    });
}

#[test]
fn a_silent_peer_is_named() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let peer = format!("[{}]:7000", lab[1].mac());
        assert_one_error(&lab[0], &format!("lat {peer} --peer-timeout 500ms"), &[&peer]);
    });
}

#[test]
fn a_file_that_cannot_be_written_is_refused_before_anything_is_measured() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        for words in ["sweep h1:7000 --csv /nowhere/points", "window h1:7000 --svg /nowhere/plot"] {
            let words = format!("{words} --peer-timeout 1s");
            assert_one_error(&lab[0], &words, &["cannot write /nowhere/"]);
        }
    });
}

#[test]
fn a_peer_on_another_ether_type_is_silent() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let _server = serve(&lab[1], "--ether-type 88B7");
        measure(&lab[0], "lat h1:7000 -t 1ms --ether-type 0x88b7");
        assert_one_error(&lab[0], "lat h1:7000 --peer-timeout 500ms", &["h1"]);
    });
}

#[test]
fn wrong_usage_exits_with_2_and_still_prints_json() {
    for (words, phrase) in [
        ("lat localhost:1 --size lots", "write a size like"),
        ("lat localhost:1 --size 2GiB", "the longest message is 1 GiB"),
        ("lat localhost:1 --time 0s", "above zero"),
        ("lat localhost:1 --key k --open", "cannot be used with"),
        ("lat localhost:1 --peer-timeout 5ms", "10ms or more"),
        ("lat localhost:1 --ether-type 5ff", "0x0600 to 0xffff"),
        ("bw localhost:1 --congestion bbr", "needs --transport tcp"),
        ("rate localhost:1 --size 0 --transport tcp", "empty messages"),
        ("pattern shift localhost:1", "2 to 256 servers"),
        ("pattern shift h[0-256]:1", "2 to 256 servers"),
        ("rate", "<SERVER>"),
    ] {
        let output = Command::new(BENCH).args(words.split(' ')).arg("--json").output().unwrap();
        assert_fails(&output, 2, &[phrase]);
        assert!(json_error(&output).contains(phrase), "{words}");
    }
}

#[test]
fn a_closed_standard_output_is_an_error_and_no_panic() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let _server = serve(&lab[1], "");
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        let output = command(&lab[0], BENCH, "lat h1:7000 -t 1ms").stdout(writer).output();
        assert_fails(&output.unwrap(), 1, &["cannot write to standard output"]);
    });
}
