//! The programs in `rcp-sys/examples`, run as their comments say.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::thread;

use rcp_sys::lab::Direction::ToHost;
use rcp_sys::lab::{self, Host, Lab};
use rcp_sys::{Config, Key, RcpSocket};
use tempfile::TempDir;

use crate::support::*;

const ECHO: &str = env!("CARGO_BIN_EXE_example-echo");
const GROUP: &str = env!("CARGO_BIN_EXE_example-group");
const GRPC: &str = env!("CARGO_BIN_EXE_example-grpc");
const HTTP: &str = env!("CARGO_BIN_EXE_example-http");
const KMEANS: &str = env!("CARGO_BIN_EXE_example-kmeans");
const REQUEST: &str = env!("CARGO_BIN_EXE_example-request");

/// Four hosts with no IP address, and their key.
struct Cluster {
    lab: Lab,
    folder: TempDir,
}

impl Cluster {
    fn test(case: fn(&Self)) {
        lab::test(|| {
            let folder = tempfile::tempdir().unwrap();
            Key::generate().write_new(folder.path().join("key")).unwrap();
            case(&Self { lab: Lab::switch(4).build().unwrap(), folder });
        });
    }

    fn command(&self, host: usize, program: &str, words: &str) -> Command {
        let mut command = self.lab[host].command(program);
        command.args(words.split_whitespace()).env("RCP_KEY_FILE", self.folder.path().join("key"));
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        command
    }

    fn start(&self, host: usize, program: &str, words: &str) -> Running {
        Running(self.command(host, program, words).spawn().unwrap())
    }

    /// The output of a program that must succeed.
    fn run(&self, host: usize, program: &str, words: &str, input: &[u8]) -> Vec<u8> {
        let mut child = self.command(host, program, words).spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        let output = thread::scope(|scope| {
            scope.spawn(move || stdin.write_all(input).unwrap());
            child.wait_with_output().unwrap()
        });
        assert!(output.status.success(), "`{words}` has failed");
        output.stdout
    }

    fn lines(&self, host: usize, program: &str, words: &str) -> Vec<String> {
        self.run(host, program, words, b"").lines().map(Result::unwrap).collect()
    }
}

/// A program that is killed when this is dropped.
struct Running(Child);

impl Running {
    fn first_lines(&mut self, count: usize) -> Vec<String> {
        let lines = BufReader::new(self.0.stdout.take().unwrap()).lines();
        lines.take(count).map(Result::unwrap).collect()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn frames_sent(host: &Host) -> u64 {
    host.traffic().unwrap().frames_sent
}

#[test]
fn echo_bounces_messages() {
    Cluster::test(|cluster| {
        let _server = cluster.start(1, ECHO, "bounce :7000");
        let config = Config::new().key_file(cluster.folder.path().join("key"));
        let socket = cluster.lab[0].run(|| RcpSocket::bind_with(":0", &config)).unwrap();
        socket.send_to_sync(b"hello", "h1:7000").unwrap();
        assert_eq!(socket.recv_bytes().unwrap().0, "hello");
    });
}

#[test]
fn without_arguments_each_prints_its_usage_and_sends_nothing() {
    Cluster::test(|cluster| {
        let before = frames_sent(&cluster.lab[0]);
        for program in [ECHO, GROUP, GRPC, HTTP, KMEANS, REQUEST] {
            let output = cluster.command(0, program, "").stderr(Stdio::piped()).output().unwrap();
            assert!(!output.status.success());
            assert_mentions(&String::from_utf8_lossy(&output.stderr), &["usage: "]);
        }
        assert_eq!(frames_sent(&cluster.lab[0]), before);
    });
}

#[test]
fn echo_returns_its_input() {
    Cluster::test(|cluster| {
        let (mut server, input) = (cluster.start(1, ECHO, "serve :7000"), payload(1, 3 * MIB));
        assert_same(&cluster.run(0, ECHO, "call h1:7000", &input), &input);
        assert_mentions(&server.first_lines(1)[0], &[&format!("echoed {} bytes", input.len())]);
    });
}

#[test]
fn a_request_that_misses_its_deadline_holds_up_no_other() {
    Cluster::test(|cluster| {
        let _server = cluster.start(1, REQUEST, "serve :7000");
        let verdicts = cluster.lines(0, REQUEST, "ask h1:7000 2s 1ms 1h 2ms");
        assert_eq!(verdicts, ["1ms: done", "1h: too late", "2ms: done"]);
    });
}

#[test]
fn hyper_serves_and_gets_over_the_asynchronous_stream() {
    Cluster::test(|cluster| {
        let mut server = cluster.start(1, HTTP, "serve :8080");
        cluster.lab[1].set_loss(ToHost, 0.1).unwrap();
        let paths: Vec<_> = (0..200).map(|page| format!("/{page}")).collect();
        let answers = cluster.lines(0, HTTP, &format!("get h1:8080 {}", paths.join(" ")));
        let expected = paths.iter().map(|path| format!("200 OK \"hello from {path}\""));
        assert_eq!(answers, expected.collect::<Vec<_>>());
        assert!(cluster.lab[1].dropped_frames().unwrap() > 0);
        assert_mentions(&server.first_lines(1)[0], &["served"]);
    });
}

#[test]
fn tonic_serves_and_calls_through_loss() {
    Cluster::test(|cluster| {
        let mut server = cluster.start(1, GRPC, "serve :50051");
        cluster.lab[1].set_loss(ToHost, 0.1).unwrap();
        let words: Vec<_> = (0..200).map(|number| format!("word{number}")).collect();
        let replies = cluster.lines(0, GRPC, &format!("say http://h1:50051 {}", words.join(" ")));
        assert_eq!(replies, words.iter().map(|word| word.to_uppercase()).collect::<Vec<_>>());
        assert!(cluster.lab[1].dropped_frames().unwrap() > 0);
        let by_mac = format!("say http://[{}]:50051 again", cluster.lab[1].mac());
        assert_eq!(cluster.lines(2, GRPC, &by_mac), ["AGAIN"]);
        assert_mentions(&server.first_lines(1)[0], &[&cluster.lab[0].mac().to_string()]);
    });
}

#[test]
fn every_listener_prints_what_is_announced() {
    Cluster::test(|cluster| {
        let listeners = [1, 2, 3].map(|host| cluster.start(host, GROUP, "listen news"));
        cluster.run(0, GROUP, "announce news 3", b"first\nsecond\n");
        for mut listener in listeners {
            let lines = listener.first_lines(2);
            assert_mentions(&lines[0], &[&cluster.lab[0].mac().to_string(), " 0 \"first\""]);
            assert_mentions(&lines[1], &[" 1 \"second\""]);
        }
    });
}

#[test]
fn kmeans_on_three_workers_finds_what_one_process_finds() {
    Cluster::test(|cluster| {
        let work = |rank: usize| cluster.start(rank + 1, KMEANS, &format!("work h0:7000 {rank} 3"));
        let workers = [0, 1, 2].map(work);
        let together = cluster.lines(0, KMEANS, "lead :7000 3");
        for mut worker in workers {
            assert!(worker.0.wait().unwrap().success());
        }
        assert_eq!(together, cluster.lines(0, KMEANS, "alone"));
        let counts = together[1..].iter().map(|line| line.split_once(' ').unwrap().0);
        assert_eq!(counts.map(|count| count.parse::<u32>().unwrap()).sum::<u32>(), 200_000);
    });
}
