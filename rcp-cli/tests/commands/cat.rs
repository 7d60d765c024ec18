use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command};
use std::thread;
use std::time::Duration;

use rcp_sys::lab::{self, Direction, Faults, Lab};

use crate::support::{CAT, assert_fails, assert_succeeds, await_log, command};

const SHORT_TIMEOUT: &str = "--peer-timeout 2s";

fn listen(lab: &Lab, words: &str, adjust: impl FnOnce(&mut Command) -> &mut Command) -> Child {
    let mut command = command(&lab[1], CAT, &format!("--listen :7000 -v {words}"));
    let mut receiver = adjust(&mut command).spawn().unwrap();
    await_log(&mut receiver, "listening on");
    receiver
}

fn send(lab: &Lab, words: &str) -> Child {
    command(&lab[0], CAT, &format!("h1:7000 {words}")).spawn().unwrap()
}

fn noise(length: usize) -> Vec<u8> {
    let mut data = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut data);
    data
}

fn assert_crosses(lab: &Lab, data: &[u8]) {
    let receiver = listen(lab, "", |command| command);
    let mut sender = send(lab, "");
    let mut input = sender.stdin.take().unwrap();
    let received = thread::scope(|scope| {
        scope.spawn(move || input.write_all(data).unwrap());
        receiver.wait_with_output().unwrap()
    });
    assert_succeeds(&sender.wait_with_output().unwrap());
    assert_succeeds(&received);
    assert!(received.stdout == data, "the data differs");
}

/// A sender and a receiver between which some data has passed, and whose input is still open.
fn under_way(lab: &Lab) -> (Child, Child) {
    let mut receiver = listen(lab, SHORT_TIMEOUT, |command| command);
    let mut sender = send(lab, SHORT_TIMEOUT);
    pass(&mut sender, &mut receiver, b"first");
    (sender, receiver)
}

fn pass(sender: &mut Child, receiver: &mut Child, word: &[u8; 5]) {
    sender.stdin.as_mut().unwrap().write_all(word).unwrap();
    let mut passed = [0; 5];
    receiver.stdout.as_mut().unwrap().read_exact(&mut passed).unwrap();
    assert_eq!(&passed, word);
}

#[test]
fn any_length_crosses_between_hosts_without_ip_addresses() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        for length in [0, 1, 3_000_001] {
            assert_crosses(&lab, &noise(length));
        }
    });
}

#[test]
fn data_crosses_loss_and_damage_intact() {
    assert_crosses_loss_and_damage(16 << 20);
}

#[test]
#[ignore = "takes 2 GiB of memory, and too long for every run"]
fn a_gibibyte_crosses_loss_and_damage_intact() {
    assert_crosses_loss_and_damage(1 << 30);
}

fn assert_crosses_loss_and_damage(length: usize) {
    lab::test(|| {
        let lab = Lab::switch(2).relays([1]).build().unwrap();
        let relay = lab[1].relay();
        for direction in Direction::BOTH {
            relay.set_faults(
                direction,
                Faults { seed: 1, loss: 0.05, damage: 0.02, ..Faults::default() },
            );
        }
        assert_crosses(&lab, &noise(length));
        let counts = relay.counts(Direction::ToHost);
        println!("{counts:?}");
        assert!(
            counts.lost > 0 && counts.damaged > 0 && relay.counts(Direction::FromHost).lost > 0
        );
    });
}

#[test]
fn an_input_that_idles_past_the_timeout_is_no_failure() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let (mut sender, mut receiver) = under_way(&lab);
        thread::sleep(Duration::from_secs(3));
        pass(&mut sender, &mut receiver, b"later");
        assert_succeeds(&sender.wait_with_output().unwrap());
        assert_succeeds(&receiver.wait_with_output().unwrap());
    });
}

#[test]
fn the_receiver_fails_when_the_sender_dies() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let (mut sender, receiver) = under_way(&lab);
        sender.kill().unwrap();
        assert_fails(&receiver.wait_with_output().unwrap(), 1, &["the data is incomplete"]);
    });
}

#[test]
fn a_sender_with_idle_input_fails_when_the_receiver_dies() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let (mut sender, mut receiver) = under_way(&lab);
        let _still_open = sender.stdin.take();
        receiver.kill().unwrap();
        assert_fails(&sender.wait_with_output().unwrap(), 1, &[":7000"]);
    });
}

#[test]
fn a_full_disk_fails_both_ends_with_its_cause() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let folder = tempfile::tempdir().unwrap();
        let short = folder.path().join("short");
        std::fs::write(&short, "all of it is acknowledged before any is written").unwrap();
        for input in [short.as_path(), "/dev/zero".as_ref()] {
            let receiver =
                listen(&lab, "", |command| command.stdout(File::create("/dev/full").unwrap()));
            let sender =
                command(&lab[0], CAT, "h1:7000").stdin(File::open(input).unwrap()).output();
            assert_fails(&sender.unwrap(), 1, &["the receiver failed", "No space left"]);
            assert_fails(&receiver.wait_with_output().unwrap(), 1, &["No space left"]);
        }
    });
}

#[test]
fn an_unreadable_input_is_not_taken_for_its_end() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let receiver = listen(&lab, "", |command| command);
        let sender = command(&lab[0], CAT, "h1:7000").stdin(File::open("/").unwrap()).output();
        assert_fails(&sender.unwrap(), 1, &["cannot read standard input"]);
        assert_fails(&receiver.wait_with_output().unwrap(), 1, &["the data is incomplete"]);
    });
}
