//! Who gets a transfer, and what is said of those who do not.

use nix::sys::signal::Signal;
use rcp_sys::Key;
use rcp_sys::lab::Direction::FromHost;

use crate::rack::{self, MIB, Running, all_end_with, eventually};

#[test]
fn either_side_may_start_first() {
    rack::test(2, |rack| {
        rack.write_noise("image", MIB);
        let early = rack.recv(1, "");
        early.await_saying("waiting");
        let sender = rack.start(0, "send --to h[1-2] image");
        eventually("the early one is admitted", || !rack.unfinished(1).is_empty());
        all_end_with([rack.recv(2, ""), early], 0);
        assert!(
            sender.ends_with(0).output.starts_with("h1  ok\nh2  ok\n2 of 2 nodes have the data")
        );
        (1..=2).for_each(|host| rack.assert_has(host, "image"));
    });
}

#[test]
fn of_five_expected_the_absent_one_is_named() {
    rack::test(5, |rack| {
        rack.write_noise("image", MIB);
        let receivers = rack.receivers([1, 2, 4, 5], "");
        receivers.iter().for_each(|receiver| receiver.await_saying("waiting"));
        let sent = rack.send("--to h[1-5] --max-wait 3s image").ends_with(3);
        assert_eq!(
            sent.blames("h3", "did not come within 3s").said("h3").served(),
            ["h1", "h2", "h4", "h5"]
        );
        all_end_with(receivers, 0);
    });
}

#[test]
fn too_few_receivers_get_nothing() {
    rack::test(1, |rack| {
        rack.write("empty", "");
        let receiver = rack.recv(1, "");
        receiver.await_saying("waiting");
        let sent = rack.send("--to h1,h9 --min-receivers 2 --max-wait 3s empty").ends_with(1);
        sent.blames("h1", "--min-receivers is 2").blames("h9", "did not come");
        receiver.ends_with(1).said("--min-receivers is 2");
        assert_eq!(rack.path("h1").read_dir().unwrap().count(), 0);
    });
}

#[test]
fn those_not_asked_for_wait_for_their_own_transfer() {
    rack::test(3, |rack| {
        rack.write_noise("first", MIB);
        rack.write_noise("second", MIB);
        let receivers = rack.receivers(1..=3, "--group g");
        let lucky = rack.send("--group g --receivers 2 first").ends_with(0).served();
        let other = (1..=3).find(|host| !lucky.contains(&format!("h{host}"))).unwrap();
        rack.send(&format!("--group g --to h{other} second")).ends_with(0);
        all_end_with(receivers, 0);
        rack.assert_has(other, "second");
        assert!(!rack.path(format!("h{other}/first")).exists());
    });
}

#[test]
fn two_groups_on_the_same_hosts_do_not_mix() {
    rack::test(2, |rack| {
        let mut all = Vec::new();
        for group in ["red", "blue"] {
            rack.write_noise(&format!("{group}/image"), 6 * MIB);
            all.push(rack.send(&format!("--group {group} --receivers 2 {group}/image")));
            all.extend(
                (1..=2)
                    .map(|host| rack.start(host, &format!("recv --group {group} {group}{host}"))),
            );
        }
        all_end_with(all, 0);
        for (group, host) in [("red", 1), ("red", 2), ("blue", 1), ("blue", 2)] {
            assert!(
                rack.read(&format!("{group}{host}/image")) == rack.read(&format!("{group}/image"))
            );
        }
    });
}

#[test]
fn a_service_takes_two_senders_of_one_group_in_turn() {
    rack::test(2, |rack| {
        rack.write_noise("one", 6 * MIB);
        rack.write_noise("two", 6 * MIB);
        let _service = rack.recv(1, "--keep-running");
        let senders = [(0, "one"), (2, "two")];
        all_end_with(
            senders.map(|(host, name)| {
                rack.start(host, &format!("send --to h1 --max-rate 100mbit {name}"))
            }),
            0,
        );
        ["one", "two"].iter().for_each(|name| rack.assert_has(1, name));
    });
}

#[test]
fn a_service_takes_two_hundred_transfers_with_flat_memory() {
    rack::test(1, |rack| {
        let service = rack.recv(1, "--keep-running");
        let resident = |service: &Running| rcp_sys::lab::resident_bytes(service.id()).unwrap();
        let mut settled = 0;
        for round in 0..200 {
            rack.write("file", crate::files::noise(&round.to_string(), 50_000));
            rack.send("--to h1 file").ends_with(0);
            rack.assert_has(1, "file");
            if round < 50 {
                settled = resident(&service).max(settled);
            }
        }
        assert!(resident(&service) < settled + 8 * MIB as u64);
        service.signal(Signal::SIGTERM);
        service.ends_with(0);
    });
}

#[test]
fn a_receiver_on_the_senders_host_is_served_with_the_others() {
    rack::test(1, |rack| {
        rack.write_noise("image", 4 * MIB);
        let receivers = rack.receivers(0..=1, "");
        rack.send("--to h0,h1 image").ends_with(0);
        all_end_with(receivers, 0);
        (0..=1).for_each(|host| rack.assert_has(host, "image"));
    });
}

#[test]
fn another_key_another_group_and_a_one_way_link_end_in_deadlines() {
    rack::test(3, |rack| {
        rack.write_noise("image", 1000);
        Key::generate().write_new(rack.path("other")).unwrap();
        rack.host(3).set_loss(FromHost, 1.0).unwrap();
        let flags = (1..).zip(["--key other", "--group other", ""]);
        let receivers: Vec<_> =
            flags.map(|(host, flags)| rack.recv(host, &format!("--max-wait 3s {flags}"))).collect();
        let sent = rack.send("--to h[1-3] --max-wait 2s image").ends_with(1);
        ["h1", "h2", "h3"].iter().fold(sent, |sent, host| sent.blames(host, "same key"));
        for ended in all_end_with(receivers, 1) {
            ended.said("same --group, key");
        }
        assert!(rack.host(3).dropped_frames().unwrap() > 0);
    });
}

#[test]
fn a_node_that_multicast_does_not_reach_is_served_all_the_same() {
    rack::test(2, |rack| {
        rack.host(2).set_multicast_filtered(true).unwrap();
        rack.write_noise("image", 4 * MIB);
        rack.cast("image", "");
        assert!(rack.host(2).dropped_frames().unwrap() > 0);
    });
}

#[test]
fn hosts_with_different_frame_sizes_and_multicast_filters_are_served_together() {
    rack::test_on(rcp_sys::lab::Lab::switch(4).mtu(9000).macvlan(), |rack| {
        rack.host(1).set_mtu(1500).unwrap();
        rack.host(2).set_port_mtu(1500).unwrap();
        rack.write_noise("image", 4 * MIB + 1);
        rack.cast("image", "");
        assert!(rack.host(1).traffic().unwrap().frames_received > 4 * MIB as u64 / 1500);
    });
}
