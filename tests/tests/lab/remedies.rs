//! Errors name the true cause, and a remedy that a program on the library has.

use std::fs::{self, File};
use std::io;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rcp_sys::{Config, GroupReceiver, GroupSender, Key, RcpListener, RcpSocket, RcpStream, Slow};

use crate::bed::{Bed, PORT, Setup};
use crate::peers;
use crate::support::*;

on_every_link!(opening_says_when_descriptors_have_run_out);

#[test]
fn errors_name_methods_and_variables_and_no_flags() {
    Setup::PACKET.test(|bed| {
        let config = || bed.near.impatient().settings.config();
        let bind = |config: Config| RcpSocket::bind_with(":0", &config).map(drop);
        let socket = bed.near.impatient().socket(0);
        let send = |to: &str| socket.send_to_sync(b"hello", to).map(drop);
        let feed = GroupSender::bind_with("feed", Slow::Wait, &config()).unwrap();
        let cases: [(io::Result<()>, &[&str]); 12] = [
            (bind(config().interface("eth9")), &["`Config::interface`", "RCP_INTERFACE"]),
            (bind(config().key_file("/nowhere")), &["`Config::key_file`", "RCP_KEY_FILE"]),
            (bind(config().hosts_file("/nowhere")), &["`Config::hosts_file`", "RCP_HOSTS"]),
            (bind(config().name("two words")), &["`Config::name`", "RCP_NAME"]),
            (bind(config().ether_type(1)), &["`Config::ether_type`", "RCP_ETHER_TYPE"]),
            (bind(config().peer_timeout(Duration::ZERO)), &["`Config::peer_timeout`", "RCP_PEER"]),
            (bind(config().max_message(1)), &["`Config::max_message`"]),
            (bind(config().max_peers(0)), &["`Config::max_peers`"]),
            (send("198.18.0.2:7000"), &["`Config::link(LinkKind::Udp)`", "RCP_LINK=udp"]),
            (send("nobody:7000"), &["`Config::interface`", "`Config::hosts_file`"]),
            (send("[02:00:00:00:00:77]:7000"), &["RCP_INTERFACE", "RCP_LINK"]),
            (feed.wait_for(&["nobody"], MOMENT), &["RCP_LINK"]),
        ];
        for (result, words) in cases {
            let error = result.unwrap_err();
            assert_mentions(&error, words);
            assert!(!error.to_string().contains("--"), "{error}");
        }
    });
}

/// Runs `open` in a process that can get only `spare` more descriptors.
fn with_spare_descriptors<T>(spare: usize, open: impl FnOnce() -> T) -> T {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, 256, hard).unwrap();
    let mut taken: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    taken.truncate(taken.len() - spare);
    let opened = open();
    setrlimit(Resource::RLIMIT_NOFILE, soft, hard).unwrap();
    opened
}

#[track_caller]
fn assert_blames_descriptors(error: &io::Error) {
    assert_mentions(error, &["Too many open files", "ulimit -n"]);
}

/// Has `open` run out of descriptors at each of its steps in turn.
#[track_caller]
fn run_out_at_every_step<T>(mut open: impl FnMut() -> io::Result<T>) {
    for spare in 0..64 {
        match with_spare_descriptors(spare, &mut open) {
            Ok(_) => return assert_ne!(spare, 0, "it needs no descriptor"),
            Err(error) => assert_blames_descriptors(&error),
        }
    }
    panic!("it never succeeded");
}

fn opening_says_when_descriptors_have_run_out(bed: &Bed) {
    let folder = tempfile::tempdir().unwrap();
    let (key, hosts) = (folder.path().join("key"), folder.path().join("hosts"));
    Key::generate().write_new(&key).unwrap();
    fs::write(&hosts, "02:00:00:00:00:77 elsewhere\n").unwrap();
    // A worker of its own, so that nothing is open yet.
    let config = |worker| bed.near.impatient().settings.config().worker(worker);
    let (any, own) = (bed.near.settings.local(0), bed.near.addr(0));

    run_out_at_every_step(|| RcpSocket::bind_with(&any, &config(1).key_file(&key)));
    run_out_at_every_step(|| RcpSocket::bind_with(&any, &config(2).hosts_file(&hosts)));
    run_out_at_every_step(|| RcpListener::bind_with(own, &config(3)));
    if !own.is_local() {
        run_out_at_every_step(|| GroupReceiver::join_with("feed", &config(4)));
    }
    let _echo = bed.far.start((), peers::stream_echo);
    run_out_at_every_step(|| RcpStream::connect_with(bed.far.addr(PORT), &config(5)));
}

#[test]
fn an_open_socket_says_when_descriptors_have_run_out() {
    Setup::UDP.test(|bed| {
        let _neighbour = bed.near.start(PORT, peers::echo);
        let socket = bed.near.impatient().socket(0);
        with_spare_descriptors(0, || {
            assert_blames_descriptors(&socket.descriptor().unwrap_err());
            // DNS needs one, and so does shared memory.
            assert_blames_descriptors(&socket.resolve("elsewhere:7000").unwrap_err());
            assert_blames_descriptors(&socket.send_to_sync(b"", bed.near.addr(PORT)).unwrap_err());
        });
        assert_echoes(&socket, bed.near.addr(PORT));
    });
}
