//! Where multicast does not pass, the receivers hand the data on.

use std::io::{Read, Write};
use std::thread;

use nix::mount::{MsFlags, mount};
use nix::sys::signal::Signal;
use rcp_sys::lab::{Direction, Ip, Lab, Rate};

use crate::files::noise;
use crate::rack::{self, Ended, MIB, Rack, all_end_with, mount_memory};

const LEN: usize = 24 * MIB;

/// Receivers on a switch that passes no multicast.
fn cloud(receivers: usize, body: impl FnOnce(&Rack)) {
    rack::test_on(Lab::switch(receivers + 1).ip(Ip::V4), |rack| {
        (0..=receivers).for_each(|host| rack.host(host).set_multicast_filtered(true).unwrap());
        rack.write_noise("image", LEN);
        body(rack);
    });
}

fn addresses(rack: &Rack, receivers: usize) -> String {
    Vec::from_iter((1..=receivers).map(|host| rack.host(host).ipv4().to_string())).join(",")
}

/// The sender has put no more than so many copies on its cable, and knows it.
#[track_caller]
fn assert_sent(rack: &Rack, sent: &Ended, copies: usize) {
    let (said, counted) = (sent.number("sent_bytes"), rack.bytes_on_the_wire());
    assert!(
        said >= LEN && counted > LEN && said.max(counted) < copies * LEN,
        "{counted}, {sent:?}"
    );
}

#[test]
fn the_sender_sends_one_copy_however_many_there_are() {
    cloud(6, |rack| {
        let entry = |host| format!("{} h{host}\n", rack.host(host).ipv4());
        rack.write("hosts", (1..=6).map(entry).collect::<String>());
        let none = None::<&str>;
        mount(Some(&rack.path("hosts")), "/etc/hosts", none, MsFlags::MS_BIND, none).unwrap();
        let receivers = rack.receivers(1..=6, "");
        let sent = rack.send("--to h[1-6] image").ends_with(0);
        all_end_with(receivers, 0);
        (1..=6).for_each(|host| rack.assert_has(host, "image"));
        assert_eq!(sent.json()["travel"], "relay");
        assert_sent(rack, &sent, 2);
    });
}

#[test]
fn the_others_go_on_when_a_relay_dies_stops_or_fills_its_disk() {
    cloud(6, |rack| {
        mount_memory(&rack.path("h5"), "size=40m");
        let mut receivers = rack.receivers(1..=6, "--peer-timeout 3s");
        let words =
            format!("--to {} --peer-timeout 3s --max-rate 60mbit image", addresses(rack, 6));
        let sender = rack.send(&words);
        [1, 3, 5].into_iter().for_each(|host| rack.await_staged(host, MIB));
        receivers[0].signal(Signal::SIGKILL);
        receivers[2].signal(Signal::SIGSTOP);
        _ = std::fs::write(rack.path("h5/ballast"), vec![1; 40 * MIB]);
        let sent = sender.ends_with(3);
        assert_eq!(sent.served(), [2, 4, 6].map(|host| rack.host(host).ipv4().to_string()));
        receivers.remove(4).ends_with(1).said("No space");
        [2, 4, 6].into_iter().for_each(|host| rack.assert_has(host, "image"));
    });
}

#[test]
fn a_slow_link_is_routed_around() {
    for direction in [Direction::ToHost, Direction::FromHost] {
        cloud(4, |rack| {
            rack.host(2)
                .limit(direction, Rate { bits_per_second: 1_000_000, queue_bytes: 64 << 10 })
                .unwrap();
            let mut receivers = rack.receivers(1..=4, "");
            let _sender = rack.send(&format!("--to {} image", addresses(rack, 4)));
            // Through that link it would take three minutes.
            receivers.pop().unwrap().ends_with(0);
            rack.assert_has(4, "image");
        });
    }
}

#[test]
fn a_pipe_reaches_everyone_though_a_relay_dies() {
    cloud(4, |rack| {
        let data = noise("pipe", LEN);
        let mut receivers =
            Vec::from_iter((1..=4).map(|host| rack.start(host, "recv --peer-timeout 3s -")));
        let mut sender = rack.send(&format!("--to {} --peer-timeout 3s -", addresses(rack, 4)));
        let (mut input, mut doomed) = (sender.input(), receivers.remove(1));
        thread::scope(|scope| {
            for mut output in Vec::from_iter(receivers.iter_mut().map(|it| it.output())) {
                let data = &data;
                scope.spawn(move || {
                    let mut got = Vec::new();
                    output.read_to_end(&mut got).unwrap();
                    assert!(got == *data, "{} bytes came", got.len());
                });
            }
            input.write_all(&data[..LEN / 8]).unwrap();
            let mut output = doomed.output();
            output.read_exact(&mut [0; 1000]).unwrap();
            doomed.signal(Signal::SIGKILL);
            input.write_all(&data[LEN / 8..]).unwrap();
            drop(input);
        });
        assert_eq!(sender.ends_with(3).json()["travel"], "relay");
        all_end_with(receivers, 0);
    });
}

#[test]
fn a_latecomer_joins_the_chain_and_fetches_only_the_beginning() {
    cloud(3, |rack| {
        let mut receivers = rack.receivers(1..=2, "");
        let words = format!("--to {} --max-wait 5s --max-rate 30mbit image", addresses(rack, 3));
        let sender = rack.send(&words);
        rack.await_staged(2, MIB);
        receivers.push(rack.recv(3, ""));
        let sent = sender.ends_with(0);
        all_end_with(receivers, 0);
        rack.assert_has(3, "image");
        assert!((MIB..LEN).contains(&sent.number("catch_up_bytes")), "{sent:?}");
    });
}

#[test]
fn nodes_that_multicast_reaches_get_it_so_and_feed_the_rest() {
    rack::test_on(Lab::switch(6).ip(Ip::V4), |rack| {
        [4, 5].into_iter().for_each(|host| rack.host(host).set_multicast_filtered(true).unwrap());
        rack.write_noise("image", LEN);
        let receivers = rack.receivers(1..=5, "");
        let sent =
            rack.send(&format!("--to {} --max-rate 60mbit image", addresses(rack, 5))).ends_with(0);
        all_end_with(receivers, 0);
        (1..=5).for_each(|host| rack.assert_has(host, "image"));
        assert_eq!(sent.json()["travel"], "relay-and-multicast");
        assert_sent(rack, &sent, 2);
    });
}

#[test]
fn a_relay_that_passes_on_wrong_bytes_is_left_out() {
    rack::test_on(Lab::switch(4).ip(Ip::V4).relays([1]), |rack| {
        (0..=3).for_each(|host| rack.host(host).set_multicast_filtered(true).unwrap());
        // With no key, whoever is in the cable can do what the relay itself could.
        rack.host(1).relay().set_filter(Direction::FromHost, |frame| {
            if frame.len() > 1000 {
                let (headers, payload) = frame.split_at_mut(42);
                let (covered, checksum) = payload.split_last_chunk_mut().unwrap();
                covered[900] ^= 1;
                *checksum = crc_fast::crc32_iscsi(covered).to_be_bytes();
                headers[40..].fill(0);
            }
            true
        });
        rack.write_noise("image", LEN / 4);
        let receivers = rack.receivers(1..=3, "--open --link udp -v");
        rack.send(&format!("--open --link udp --to {} image", addresses(rack, 3))).ends_with(0);
        all_end_with(receivers, 0).remove(1).said("wrong data");
        (1..=3).for_each(|host| rack.assert_has(host, "image"));
    });
}

#[test]
fn each_rack_behind_a_router_gets_one_copy_and_multicasts_it() {
    rack::test_on(Lab::switch(9).relays([0]), |rack| {
        let ip = |host: usize| format!("10.0.{}.{}", host.div_ceil(4), host + 1);
        for host in 0..=8 {
            // The first tells its rack, and the second stands in for the router.
            for prefix in [24, 16] {
                let address = format!("{}/{prefix}", ip(host)).parse().unwrap();
                rack.host(host).add_address("eth0", address).unwrap();
            }
        }
        for direction in [Direction::ToHost, Direction::FromHost] {
            rack.host(0).relay().set_filter(direction, |frame| {
                frame[12..14] == [8, 6] || frame[12..14] == [8, 0] && frame[0] & 1 == 0
            });
        }
        rack.write_noise("image", LEN);
        let receivers = rack.receivers(1..=8, "");
        let to = Vec::from_iter((1..=8).map(ip)).join(",");
        let sent = rack.send(&format!("--to {to} --max-rate 30mbit image")).ends_with(0);
        all_end_with(receivers, 0);
        (1..=8).for_each(|host| rack.assert_has(host, "image"));
        assert_eq!(sent.json()["travel"], "relay-and-multicast");
        assert_sent(rack, &sent, 2);
        // A chain would take seven. Each head multicasts one, and the first rack feeds the second.
        let passed_on: u64 =
            (1..=8).map(|host| rack.host(host).traffic().unwrap().bytes_sent).sum();
        assert!(passed_on < 5 * LEN as u64, "{passed_on}");
    });
}
