//! Starting commands, and reading what they say.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Output, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use rcp_sys::lab::Host;
use serde_json::Value;

pub const BENCH: &str = env!("CARGO_BIN_EXE_rcp-bench");
pub const CAT: &str = env!("CARGO_BIN_EXE_rcp-cat");
pub const CTL: &str = env!("CARGO_BIN_EXE_rcp-ctl");

/// A command on `host`, with no key and all its standard streams piped.
pub fn command(host: &Host, program: &str, words: &str) -> Command {
    let mut command = host.command(program);
    command.args(words.split_whitespace()).env("RCP_OPEN", "1");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// A process that is killed when this is dropped.
pub struct Running(pub Child);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

/// Starts `rcp-bench server`, and returns when it listens.
pub fn serve(host: &Host, words: &str) -> Running {
    let mut server = Running(command(host, BENCH, &format!("server {words}")).spawn().unwrap());
    await_log(&mut server.0, "listening on");
    server
}

/// Reads standard error up to the line that has `text`.
pub fn await_log(child: &mut Child, text: &str) {
    // A byte at a time, so that the rest is left for the next reader.
    let mut log = BufReader::with_capacity(1, child.stderr.as_mut().unwrap());
    let mut seen = String::new();
    while !seen.contains(text) {
        assert!(log.read_line(&mut seen).unwrap() > 0, "no {text:?} in: {seen}");
    }
}

/// Runs a measurement that must succeed, and returns its JSON.
pub fn measure(host: &Host, words: &str) -> Value {
    let words = format!("{words} --json");
    succeeded(&command(host, BENCH, &words).output().unwrap())
}

#[track_caller]
pub fn assert_succeeds(output: &Output) {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// The JSON of a command that has succeeded.
#[track_caller]
pub fn succeeded(output: &Output) -> Value {
    assert_succeeds(output);
    let result: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(result["ok"], true);
    result
}

/// Asserts the exit code, and that standard error has each of `phrases`.
#[track_caller]
pub fn assert_fails(output: &Output, code: i32, phrases: &[&str]) {
    let said = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(code), "{said}");
    for phrase in phrases {
        assert!(said.contains(phrase), "no {phrase:?} in: {said}");
    }
}

#[track_caller]
pub fn number(result: &Value, pointer: &str) -> f64 {
    result
        .pointer(pointer)
        .and_then(Value::as_f64)
        .unwrap_or_else(|| panic!("no {pointer} in {result}"))
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(60), "it never happened");
        thread::sleep(Duration::from_millis(10));
    }
}
