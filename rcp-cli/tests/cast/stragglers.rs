//! Receivers that are slow or late hold nobody up, and lose nothing.

use std::thread;
use std::time::Duration;

use nix::sys::signal::Signal;
use rcp_sys::lab::Direction::ToHost;

use crate::pipes::collect;
use crate::rack::{self, MIB, all_end_with};

#[test]
fn a_receiver_that_comes_halfway_catches_up() {
    rack::test(2, |rack| {
        rack.write_noise("image", 16 * MIB);
        let early = rack.recv(1, "");
        early.await_saying("waiting");
        let sender = rack.send("--to h1,h2 --max-wait 2s --max-rate 40mbit image");
        rack.await_staged(1, 2 * MIB);
        all_end_with([rack.recv(2, ""), early], 0);
        let caught_up = sender.ends_with(0).number("catch_up_bytes");
        assert!((2 * MIB..16 * MIB).contains(&caught_up), "{caught_up}");
        (1..=2).for_each(|host| rack.assert_has(host, "image"));
    });
}

#[test]
fn the_others_finish_while_one_receiver_stands_still() {
    rack::test(3, |rack| {
        rack.write_noise("image", 112 * MIB);
        let mut receivers = rack.receivers(1..=3, "--peer-timeout 100s");
        let sender = rack.send("--to h[1-3] --peer-timeout 100s --max-rate 800mbit image");
        let straggler = receivers.remove(0);
        rack.await_staged(1, MIB);
        straggler.signal(Signal::SIGSTOP);
        all_end_with(receivers, 0);
        straggler.signal(Signal::SIGCONT);
        straggler.ends_with(0);
        assert!(sender.ends_with(0).number("catch_up_bytes") > 0);
        (1..=3).for_each(|host| rack.assert_has(host, "image"));
    });
}

#[test]
fn the_pass_waits_when_everyone_has_fallen_behind() {
    rack::test(1, |rack| {
        rack.write_noise("image", 128 * MIB);
        let mut receiver = rack.start(1, "recv -");
        let sender = rack.send("--to h1 -v image");
        sender.await_saying("Dropped");
        // Time enough for the rest to go by, if the pass went on.
        thread::sleep(Duration::from_secs(1));
        assert!(collect(&mut receiver).join().unwrap() == rack.read("image"));
        receiver.ends_with(0);
        // It rejoins only a pass that is not over.
        assert!(sender.ends_with(0).errors.matches("Joined").count() > 1);
    });
}

#[test]
fn a_node_that_loses_a_tenth_of_its_frames_completes() {
    rack::test(3, |rack| {
        rack.host(2).set_loss(ToHost, 0.1).unwrap();
        rack.write_noise("image", 8 * MIB);
        rack.cast("image", "");
        assert!(rack.host(2).dropped_frames().unwrap() > 300);
    });
}

#[test]
fn a_short_outage_passes_unnoticed() {
    rack::test(2, |rack| {
        rack.write_noise("image", 8 * MIB);
        let receivers = rack.receivers(1..=2, "");
        let sender = rack.send("--to h1,h2 --max-rate 40mbit image");
        rack.await_staged(1, MIB);
        rack.host(1).set_link_up(false).unwrap();
        assert!(!rack.path("h1/image").exists());
        thread::sleep(Duration::from_millis(500));
        rack.host(1).set_link_up(true).unwrap();
        sender.ends_with(0);
        all_end_with(receivers, 0);
        (1..=2).for_each(|host| rack.assert_has(host, "image"));
    });
}

#[test]
fn max_rate_holds() {
    rack::test(1, |rack| {
        rack.write_noise("image", 2 * MIB);
        let seconds = rack.cast("image", "--max-rate 16mbit").json()["seconds"].as_f64().unwrap();
        assert!(seconds > 0.9, "{seconds}");
    });
}
