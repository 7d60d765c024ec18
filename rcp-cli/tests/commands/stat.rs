//! `rcp-ctl stat` on live processes.

use std::io::Read;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::Duration;
use std::{fs, thread};

use rcp_sys::lab::Direction::ToHost;
use rcp_sys::lab::{self, Faults, Host, Lab, Pipe, Process};
use rcp_sys::{Config, GroupReceiver, GroupSender, RcpListener, RcpSocket, Slow, Wait};
use serde_json::Value;

use crate::support::{CTL, command, eventually, number, succeeded};

fn stat(host: &Host) -> Value {
    succeeded(&command(host, CTL, "stat --json").output().unwrap())["processes"].take()
}

fn bind(host: &Host, port: u16) -> RcpSocket {
    host.run(|| RcpSocket::bind_with(format!(":{port}"), &Config::new().open())).unwrap()
}

/// The names of the sockets on which the processes of the calling thread's host answer.
fn listeners() -> Vec<String> {
    let table = fs::read_to_string("/proc/thread-self/net/unix").unwrap();
    let names = table.lines().filter_map(|line| Some(line.split_once(" @")?.1));
    names.filter(|name| name.starts_with("rcp/stat/")).map(Into::into).collect()
}

fn call(name: &str) -> UnixStream {
    UnixStream::connect_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap()
}

/// A process with port 7000, which goes on "spinning", "sleeping" or "computing".
fn start(host: &Host, doing: &str) -> Process {
    let application = |doing: String, mut parent: Pipe| {
        let wait = if doing == "spinning" { Wait::Spin } else { Wait::Sleep };
        let socket = RcpSocket::bind_with(":7000", &Config::new().open().wait(wait)).unwrap();
        parent.send(&()).unwrap();
        loop {
            if doing == "computing" {
                thread::yield_now();
            } else {
                socket.recv_bytes().unwrap();
            }
        }
    };
    let mut process = host.process(doing.to_owned(), application).unwrap();
    process.recv::<()>().unwrap();
    process
}

#[test]
fn a_flow_shows_its_resends_its_drops_and_what_limits_it() {
    lab::test(|| {
        let lab = Lab::switch(2).relays([1]).build().unwrap();
        let (near, _far) = (bind(&lab[0], 7001), bind(&lab[1], 7000));
        lab[1].relay().set_faults(ToHost, Faults { seed: 1, damage: 0.05, ..Faults::default() });
        near.send_to_sync(&vec![1; 1 << 20], "h1:7000").unwrap();

        let endpoint = stat(&lab[0])[0]["endpoints"][0].take();
        assert_eq!(endpoint["address"], "[02:00:00:00:00:01]:7001");
        assert_eq!(endpoint["bytes_sent"], 1 << 20);
        assert_eq!(endpoint["peers"][0]["address"], "[02:00:00:00:00:02]:7000");
        assert_eq!(endpoint["peers"][0]["limit"], "application");
        for field in ["window_frames", "rtt_us", "frames_resent"] {
            assert!(number(&endpoint, &format!("/peers/0/{field}")) > 0.0, "{endpoint}");
        }
        assert!(number(&stat(&lab[1]), "/0/drops/damaged") > 0.0);
        let text = command(&lab[1], CTL, "stat").output().unwrap().stdout;
        let text = String::from_utf8(text).unwrap();
        for phrase in ["udp links of eth0; dropped: damaged", ":7000 messages", "application"] {
            assert!(text.contains(phrase), "{text}");
        }

        let limit = || stat(&lab[0])[0]["endpoints"][0]["peers"][0]["limit"].take();
        near.set_linger(Some(Duration::ZERO)).unwrap();
        near.set_nonblocking(true).unwrap();
        lab[1].relay().set_faults(ToHost, Faults::default());
        // Nobody reads at the far end.
        eventually(|| {
            while near.send_to(&[2; 10_000], "h1:7000").is_ok() {}
            limit() == "credit"
        });
    });
}

#[test]
fn a_peer_that_does_not_acknowledge_leaves_the_window_as_the_limit() {
    lab::test(|| {
        let lab = Lab::switch(2).build().unwrap();
        let (near, _far) = (bind(&lab[0], 7001), bind(&lab[1], 7000));
        near.set_linger(Some(Duration::ZERO)).unwrap();
        near.send_to_sync(b"hello", "h1:7000").unwrap();
        lab[1].set_loss(ToHost, 1.0).unwrap();
        near.set_nodelay(true).unwrap();
        (0..200).for_each(|index| assert_eq!(near.send_to(&[index], "h1:7000").unwrap(), 1));
        eventually(|| stat(&lab[0])[0]["endpoints"][0]["peers"][0]["limit"] == "window");
        assert!(lab[1].dropped_frames().unwrap() > 0);
    });
}

#[test]
fn a_group_member_shows_its_loss_of_multicast_frames_at_both_ends() {
    lab::test(|| {
        let (lab, config) = (Lab::switch(3).build().unwrap(), Config::new().open());
        let sender = lab[0].run(|| GroupSender::bind_with("a", Slow::Wait, &config)).unwrap();
        let _members =
            [1, 2].map(|k| lab[k].run(|| GroupReceiver::join_with("a", &config)).unwrap());
        sender.wait_for_count(2, Duration::from_secs(10)).unwrap();
        lab[2].set_loss(ToHost, 0.1).unwrap();
        sender.send(vec![1; 4 << 20]).unwrap();
        sender.flush().unwrap();

        let at_sender = stat(&lab[0])[0]["endpoints"][0]["peers"].take();
        let losses_of = |host: usize| {
            let mac = format!("[02:00:00:00:00:{:02x}]", host + 1);
            let is_it = |peer: &&Value| peer["address"].as_str().unwrap().starts_with(&mac);
            let row = at_sender.as_array().unwrap().iter().find(is_it).unwrap();
            [number(row, "/loss"), number(&stat(&lab[host]), "/0/endpoints/0/peers/0/loss")]
        };
        assert!(losses_of(1).iter().all(|loss| *loss < 0.01), "{at_sender}");
        assert!(losses_of(2).iter().all(|loss| (0.03..0.2).contains(loss)), "{at_sender}");
    });
}

#[test]
fn every_kind_of_socket_is_listed_until_it_closes() {
    lab::test(|| {
        let (lab, config) = (Lab::pair().build().unwrap(), Config::new().open());
        let sockets = lab[0].run(|| {
            let listener = RcpListener::bind_with(":2", &config).unwrap();
            let sender = GroupSender::bind_with("a", Slow::Wait, &config).unwrap();
            (bind(&lab[0], 1), listener, sender, GroupReceiver::join_with("b", &config).unwrap())
        });
        let listed = stat(&lab[0]);
        let endpoints = listed[0]["endpoints"].as_array().unwrap();
        let mut kinds: Vec<_> = endpoints.iter().map(|it| it["kind"].as_str().unwrap()).collect();
        kinds.sort_unstable();
        assert_eq!(kinds, ["group_receiver", "group_sender", "messages", "streams"]);
        assert_eq!(stat(&lab[1]), Value::Array(Vec::new()));

        drop(sockets);
        eventually(|| lab[0].run(listeners).is_empty());
    });
}

#[test]
fn a_process_answers_whatever_it_is_doing_and_a_stopped_one_is_named() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        for doing in ["spinning", "sleeping", "computing"] {
            let process = start(&lab[0], doing);
            let listed = stat(&lab[0]);
            assert_eq!(listed[0]["pid"], process.id(), "{doing}");
            assert_eq!(listed[0]["endpoints"][0]["kind"], "messages", "{doing}");
        }
        let process = start(&lab[0], "sleeping");
        process.stop().unwrap();
        assert!(stat(&lab[0])[0]["error"].as_str().unwrap().contains("stopped"));
    });
}

#[test]
fn an_asker_that_stalls_holds_up_neither_the_application_nor_the_next_asker() {
    lab::test(|| {
        const PORTS: u16 = 48;
        let lab = Lab::pair().build().unwrap();
        // So many flows that their status overfills a Unix socket.
        let [near, far] =
            [0, 1].map(|host| Vec::from_iter((1..=PORTS).map(|port| bind(&lab[host], port))));
        for socket in &near {
            (1..=PORTS).for_each(|port| _ = socket.send_to(b"hello", ("h1", port)).unwrap());
            socket.flush().unwrap();
        }
        let mut stalled = lab[0].run(|| call(&listeners()[0]));
        stalled.read_exact(&mut [0]).unwrap();
        near[0].send_to_sync(b"still here", "h1:1").unwrap();

        let listed = stat(&lab[0]);
        assert_eq!(listed[0]["endpoints"].as_array().unwrap().len(), far.len(), "{listed}");
        let mut rest = Vec::new();
        stalled.read_to_end(&mut rest).unwrap();
        assert!(!rest.ends_with(b"]}]}"), "the stalled asker was not cut off");
    });
}

#[test]
#[ignore = "needs root"]
fn another_user_is_told_nothing() {
    const NOBODY: u32 = 65534;
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let _process = start(&lab[0], "sleeping");
        assert_eq!(stat(&lab[0]).as_array().unwrap().len(), 1);

        let ask = |name: String, mut parent: Pipe| {
            nix::unistd::setuid(NOBODY.into()).unwrap();
            let mut told = Vec::new();
            call(&name).read_to_end(&mut told).unwrap();
            let listed = rcp_sys::diagnosis::processes().unwrap().len();
            parent.send(&(told.len(), listed)).unwrap();
        };
        let mut asker = lab[0].process(lab[0].run(listeners).remove(0), ask).unwrap();
        assert_eq!(asker.recv::<(usize, usize)>().unwrap(), (0, 0));
    });
}
