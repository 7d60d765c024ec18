//! Standard input to standard output.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::files::noise;
use crate::rack::{self, MIB, Running, all_end_with};

pub fn feed(sender: &mut Running, data: Vec<u8>) -> JoinHandle<bool> {
    let mut input = sender.input();
    thread::spawn(move || input.write_all(&data).is_ok())
}

pub fn collect(receiver: &mut Running) -> JoinHandle<Vec<u8>> {
    let (mut output, mut data) = (receiver.output(), Vec::new());
    thread::spawn(move || output.read_to_end(&mut data).map(|_| data).unwrap())
}

#[test]
fn a_pipe_waits_for_a_reader_that_sleeps_past_the_timeout() {
    rack::test(2, |rack| {
        let data = noise("pipe", 96 * MIB);
        let [mut quick, mut sleepy] =
            [1, 2].map(|host| rack.start(host, "recv --peer-timeout 3s -"));
        let mut sender = rack.send("--to h1,h2 --peer-timeout 3s -");
        let (fed, quick_data) = (feed(&mut sender, data.clone()), collect(&mut quick));
        thread::sleep(Duration::from_secs(5));
        assert!(!fed.is_finished());
        assert!(collect(&mut sleepy).join().unwrap() == data && quick_data.join().unwrap() == data);
        assert_eq!(sender.ends_with(0).number("bytes"), data.len());
        all_end_with([quick, sleepy], 0);
    });
}

#[test]
fn a_pipe_does_not_wait_for_a_node_that_is_stuck_in_another() {
    rack::test(3, |rack| {
        let (mut stuck, mut first) = (rack.start(1, "recv -"), rack.send("--to h1 -"));
        feed(&mut first, noise("first", MIB));
        let mut unread = stuck.output();
        unread.read_exact(&mut [0]).unwrap();

        let data = noise("second", 48 * MIB);
        let mut second = rack.start(2, "send --to h3 -v -");
        second.await_saying("h1");
        let mut receiver = rack.start(3, "recv -");
        feed(&mut second, data.clone());
        assert!(collect(&mut receiver).join().unwrap() == data);
        all_end_with([second, receiver], 0);
        assert!(stuck.is_running());
    });
}

#[test]
fn an_empty_pipe_is_a_success() {
    rack::test(1, |rack| {
        let (receiver, mut sender) = (rack.start(1, "recv -"), rack.send("--to h1 -"));
        drop(sender.input());
        assert_eq!(receiver.ends_with(0).output, "");
        sender.ends_with(0);
    });
}

#[test]
fn a_trickle_arrives_at_once_and_a_pipe_cut_short_is_a_failure() {
    rack::test(1, |rack| {
        for (signal, reason) in
            [(Signal::SIGKILL, "lost the sender"), (Signal::SIGTERM, "interrupted")]
        {
            let mut receiver = rack.start(1, "recv --peer-timeout 3s -");
            let mut sender = rack.send("--to h1 --peer-timeout 3s -");
            let (mut input, mut word) = (sender.input(), [0; 5]);
            input.write_all(b"hello").unwrap();
            receiver.output().read_exact(&mut word).unwrap();
            assert_eq!(&word, b"hello");
            sender.signal(signal);
            receiver.ends_with(1).said(reason);
        }
    });
}

#[test]
fn a_receiver_whose_reader_has_stopped_ends_with_its_sender() {
    rack::test(1, |rack| {
        for (signal, timeout, reason) in [
            (Signal::SIGINT, "10min", "the sender gave up: interrupted"),
            (Signal::SIGKILL, "3s", "lost the sender"),
        ] {
            let mut receiver = rack.start(1, &format!("recv --peer-timeout {timeout} -"));
            let mut sender = rack.send(&format!("--to h1 --peer-timeout {timeout} -"));
            feed(&mut sender, noise("pipe", 64 * MIB));
            let mut unread = receiver.output();
            unread.read_exact(&mut vec![0; MIB]).unwrap();
            sender.signal(signal);
            receiver.ends_with(1).said(reason);
        }
    });
}

#[test]
fn a_stopped_reader_does_not_hide_the_senders_end_behind_fetched_data() {
    rack::test(2, |rack| {
        rack.write_noise("image", 8 * MIB);
        let early = rack.recv(2, "");
        early.await_saying("waiting");
        let sender = rack.send("--to h1,h2 --max-wait 2s --max-rate 20mbit image");
        rack.await_staged(2, MIB);
        // It has missed the start, so all that it writes is fetched.
        let mut late = rack.start(1, "recv --peer-timeout 10min -");
        let mut unread = late.output();
        unread.read_exact(&mut [0]).unwrap();
        early.ends_with(0);
        // Time for more batches to queue up on its line.
        thread::sleep(Duration::from_millis(300));
        sender.signal(Signal::SIGINT);
        assert!(sender.ends_with(3).number("catch_up_bytes") > 0);
        late.ends_with(1).said("the sender gave up: interrupted");
    });
}

#[test]
fn a_reader_that_closes_a_folder_and_a_latecomer_fail_alone() {
    rack::test(4, |rack| {
        let data = noise("pipe", 40 * MIB);
        let [mut good, mut closing] = [1, 2].map(|host| rack.start(host, "recv -"));
        let folder = rack.recv(3, "");
        [&good, &closing, &folder].iter().for_each(|receiver| receiver.await_saying("waiting"));
        let mut sender = rack.send("--to h[1-4] --max-wait 3s -");
        let (mut input, collected) = (sender.input(), collect(&mut good));
        input.write_all(&data[..1]).unwrap();
        closing.output().read_exact(&mut [0]).unwrap();
        let late = rack.start(4, "recv -");
        late.await_saying("its pipe has begun");
        input.write_all(&data[1..]).unwrap();
        drop(input);

        let sent =
            sender.ends_with(3).blames("h2", "Broken pipe").blames("h3", "receive it with -");
        assert_eq!(sent.served(), ["h1"]);
        assert!(collected.join().unwrap() == data);
        all_end_with([closing, folder], 1);
    });
}

#[test]
fn one_file_can_go_to_standard_output_with_its_holes_as_zeros() {
    rack::test(1, |rack| {
        let image = File::create(rack.path("image")).unwrap();
        image.write_all_at(&noise("middle", MIB), MIB as u64).unwrap();
        image.set_len(3 * MIB as u64).unwrap();
        let mut receiver = rack.start(1, "recv -");
        let sender = rack.send("--to h1 image");
        assert!(collect(&mut receiver).join().unwrap() == rack.read("image"));
        all_end_with([sender, receiver], 0);
    });
}
