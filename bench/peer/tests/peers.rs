//! Each peer completes its measurement between two hosts of a lab.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use rcp_sys::Key;
use rcp_sys::lab::{self, Ip, Lab};
use serde_json::Value;

fn assert_measures(protocol: &'static str, options: &'static str, figure: &'static str) {
    lab::test(|| {
        let (lab, folder) = (Lab::pair().ip(Ip::V4).build().unwrap(), tempfile::tempdir().unwrap());
        Key::generate().write_new(folder.path().join("key")).unwrap();
        let end = |host: usize, role: &str| {
            let mut command = lab[host].command(env!("CARGO_BIN_EXE_bench-peer"));
            command.args([role, protocol, &format!("{}:5201", lab[1].ipv4()), "certificate"]);
            command.arg("--time=50ms").args(options.split_whitespace()).stdout(Stdio::piped());
            command.current_dir(&folder).env("RCP_KEY_FILE", "key").spawn().unwrap()
        };
        let mut server = end(1, "server");
        BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let output = end(0, "client").wait_with_output().unwrap();
        server.kill().and_then(|()| server.wait()).unwrap();
        assert!(output.status.success());
        let figures: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(figures.pointer(figure).unwrap().as_f64().unwrap() > 0.0, "{figures}");
    });
}

#[test]
fn rustls_floods() {
    assert_measures("tls", "--size=100003", "/gbps");
}

#[test]
fn rustls_echoes() {
    assert_measures("tls", "--work=echo", "/rtt_us/p50");
}

#[test]
fn quinn_floods() {
    assert_measures("quic", "--size=100003", "/gbps");
}

#[test]
fn tonic_calls_on_tls() {
    assert_measures("grpc-tls", "--in-flight=20", "/calls_per_second");
}

#[test]
fn tonic_calls_on_rcp() {
    assert_measures("grpc-rcp", "--in-flight=20", "/calls_per_second");
}
