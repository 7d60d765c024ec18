//! Exit code 0 means stored; anything else is named, spares the old file, and can be resumed.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};

use nix::sys::signal::Signal;
use rcp_sys::lab::Keep;

use crate::files::chmod;
use crate::rack::{self, MIB, Rack, Running, all_end_with, eventually, mount_memory};

const SIZE: usize = 16 * MIB;
/// Far longer than a test waits, so that only a message from the other side ends a transfer.
const NO_TIMEOUT: &str = "--peer-timeout 10min";
const SHORT_TIMEOUT: &str = "--peer-timeout 3s";

/// A slow transfer of `image` over old files on `h1` and `h2`, an eighth of the way through.
fn under_way(rack: &Rack, flags: &str) -> (Running, [Running; 2]) {
    rack.write_noise("image", SIZE);
    ["h1/image", "h2/image"].iter().for_each(|path| rack.write(path, "old"));
    let receivers = [1, 2].map(|host| rack.recv(host, flags));
    let sender = rack.send(&format!("--to h1,h2 --max-rate 40mbit {flags} image"));
    (1..=2).for_each(|host| rack.await_staged(host, SIZE / 8));
    (sender, receivers)
}

fn assert_resumes(rack: &Rack) {
    assert_eq!(rack.read("h1/image"), b"old");
    assert!(rack.cast("image", "").number("bytes") <= SIZE - SIZE / 8);
}

#[test]
fn a_killed_sender_fails_its_receivers_and_a_second_run_resumes() {
    rack::test(2, |rack| {
        let (sender, receivers) = under_way(rack, SHORT_TIMEOUT);
        drop(sender);
        for ended in all_end_with(receivers, 1) {
            ended.said("lost the sender");
        }
        assert_resumes(rack);
    });
}

#[test]
fn a_killed_receiver_is_named_spares_the_other_and_resumes() {
    rack::test(2, |rack| {
        let (sender, [victim, other]) = under_way(rack, SHORT_TIMEOUT);
        drop(victim);
        other.ends_with(0);
        assert_eq!(sender.ends_with(3).blames("h1", "lost the receiver").served(), ["h2"]);
        assert_resumes(rack);
    });
}

#[test]
fn a_receiver_restarted_midway_finishes_in_the_same_run() {
    rack::test(2, |rack| {
        let (sender, [victim, other]) = under_way(rack, NO_TIMEOUT);
        drop(victim);
        all_end_with([rack.recv(1, NO_TIMEOUT), other], 0);
        // Its exit must not wait for the stream of the one that has died.
        assert_eq!(sender.ends_with(0).errors, "");
        (1..=2).for_each(|host| rack.assert_has(host, "image"));
    });
}

#[test]
fn a_restarted_receiver_takes_nothing_of_another_transfer_for_its_own() {
    rack::test(2, |rack| {
        drop(under_way(rack, NO_TIMEOUT));
        rack.write_noise("other/image", SIZE);
        assert_eq!(rack.cast("other/image", "").number("bytes"), SIZE);
    });
}

#[test]
fn an_interrupted_sender_ends_both_sides() {
    rack::test(2, |rack| {
        let (sender, receivers) = under_way(rack, NO_TIMEOUT);
        sender.signal(Signal::SIGINT);
        sender.ends_with(1).blames("h1", "interrupted").blames("h2", "interrupted");
        for ended in all_end_with(receivers, 1) {
            ended.said("the sender gave up: interrupted");
        }
        assert_resumes(rack);
    });
}

#[test]
fn terminated_receivers_end_both_sides() {
    rack::test(2, |rack| {
        let (sender, receivers) = under_way(rack, NO_TIMEOUT);
        receivers.iter().for_each(|receiver| receiver.signal(Signal::SIGTERM));
        all_end_with(receivers, 1);
        sender.ends_with(1).blames("h1", "interrupted").blames("h2", "interrupted");
        assert_resumes(rack);
    });
}

#[test]
fn a_read_only_folder_stays_so_whichever_side_is_interrupted() {
    rack::test(1, |rack| {
        rack.write_noise("top/image", SIZE);
        for victim in 0..2 {
            let _ = fs::remove_dir_all(rack.path("h1"));
            rack.write("h1/top/image", "old");
            ["top", "h1/top"].iter().for_each(|folder| chmod(rack.path(folder), 0o555));
            let both = [
                rack.send("--to h1 --max-rate 20mbit top"),
                rack.start_unprivileged(1, Keep::NetRaw, "recv h1"),
            ];
            let staged = || fs::read_dir(rack.path("h1/top")).unwrap().flatten();
            eventually("data is staged", || staged().any(|it| it.metadata().unwrap().len() > 3));
            both[victim].signal(Signal::SIGINT);
            all_end_with(both, 1);
            assert_eq!(fs::metadata(rack.path("h1/top")).unwrap().mode() & 0o777, 0o555);
        }
    });
}

#[test]
fn a_receiver_stopped_past_the_timeout_fails_on_both_sides() {
    rack::test(2, |rack| {
        let (sender, [victim, other]) = under_way(rack, SHORT_TIMEOUT);
        victim.signal(Signal::SIGSTOP);
        other.ends_with(0);
        sender.ends_with(3).blames("h1", "lost the receiver");
        victim.signal(Signal::SIGCONT);
        victim.ends_with(1).said("sender");
        assert_resumes(rack);
    });
}

#[test]
fn a_removed_interface_fails_that_receiver_only() {
    rack::test(2, |rack| {
        let (sender, [victim, other]) = under_way(rack, SHORT_TIMEOUT);
        rack.host(1).remove_interface().unwrap();
        victim.ends_with(1);
        other.ends_with(0);
        assert_eq!(sender.ends_with(3).served(), ["h2"]);
        assert_eq!(rack.read("h1/image"), b"old");
    });
}

#[test]
fn a_source_that_changes_fails_by_name() {
    rack::test(1, |rack| {
        // Far more than the sender reads ahead of the wire.
        rack.write_noise("image", 4 * SIZE);
        rack.write("h1/image", "old");
        let (receiver, sender) = (rack.recv(1, ""), rack.send("--to h1 --max-rate 40mbit image"));
        rack.await_staged(1, MIB);
        let image = File::options().write(true).open(rack.path("image")).unwrap();
        image.write_all_at(b"in a part that is sent already", 5).unwrap();
        sender.ends_with(1).said("image changed while").blames("h1", "image changed while");
        receiver.ends_with(1).said("image changed while");
        assert_eq!(rack.read("h1/image"), b"old");
    });
}

#[test]
fn space_is_checked_first_with_the_old_file_counted() {
    rack::test(2, |rack| {
        mount_memory(&rack.path("h1"), "size=6m");
        rack.write_noise("h1/image", 4 * MIB);
        rack.write_noise("image", 4 * MIB);
        let (old, [cramped, roomy]) =
            (rack.read("h1/image"), [1, 2].map(|host| rack.recv(host, "")));
        rack.send("--to h1,h2 image")
            .ends_with(3)
            .blames("h1", "2 MiB is free and 4 MiB is needed");
        cramped.ends_with(1).said("not enough space");
        roomy.ends_with(0);
        assert!(rack.read("h1/image") == old && rack.unfinished(1).is_empty());
    });
}

#[test]
fn a_disk_that_fills_midway_is_named_and_gets_its_space_back() {
    rack::test(2, |rack| {
        mount_memory(&rack.path("h1"), "size=20m");
        let (sender, [victim, other]) = under_way(rack, NO_TIMEOUT);
        rack.write_noise("h1/intruder", 5 * MIB);
        victim.ends_with(1).said("No space left");
        other.ends_with(0);
        sender.ends_with(3).blames("h1", "h1/image: No space left");
        assert!(rack.read("h1/image") == b"old" && rack.unfinished(1).is_empty());
    });
}

#[test]
fn what_was_only_queued_when_the_last_receiver_went_does_not_count_as_sent() {
    rack::test(1, |rack| {
        rack.write_noise("image", SIZE);
        let (receiver, sender) = (rack.recv(1, ""), rack.send("--to h1 --max-rate 10mbit image"));
        rack.await_staged(1, MIB / 2);
        receiver.signal(Signal::SIGINT);
        let sent = sender.ends_with(1);
        assert!(sent.number("sent_bytes") < rack.bytes_on_the_wire() + MIB / 2, "{sent:?}");
    });
}
