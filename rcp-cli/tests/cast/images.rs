//! A disk gets a whole image that can work on it, and the one that was meant for it.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::path::Path;
use std::process::{Command, Stdio};

use crate::devices::{Loop, overwrite};
use crate::files::{noise, run};
use crate::pipes::{collect, feed};
use crate::rack::{self, Ended, MIB, Rack, Running, all_end_with, eventually};

const DISK_BYTES: usize = 2 * MIB;

fn send(rack: &Rack, words: &str) -> Running {
    rack.send(&format!("--group disks --to h1 {words}"))
}

/// Expects `disk` to refuse what is sent, for this reason and with no byte changed.
#[track_caller]
fn assert_refused(rack: &Rack, device: &str, words: &str, reason: &str) {
    let receiver = overwrite(rack, 1, device);
    let mut sender = send(rack, words);
    drop(sender.input());
    sender.ends_with(1).blames("h1", reason);
    assert!(!receiver.ends_with(1).errors.contains("overwritten"));
    assert!(rack.read("disk") == noise("disk", DISK_BYTES));
}

fn write_to(rack: &Rack, device: &str, words: &str) -> Ended {
    all_end_with([overwrite(rack, 1, device), send(rack, words)], 0).remove(1)
}

/// An image with the parts of a GPT header that say which disks it suits.
fn plant_gpt(rack: &Rack, sector_bytes: usize, disk_bytes: usize) {
    let mut image = noise("image", MIB);
    let last_usable = (disk_bytes / sector_bytes - 34) as u64;
    image[sector_bytes..][..8].copy_from_slice(b"EFI PART");
    image[sector_bytes + 48..][..8].copy_from_slice(&last_usable.to_le_bytes());
    rack.write("image", image);
}

#[test]
fn a_disk_takes_no_pipe_whose_end_says_nothing() {
    rack::test(1, |rack| {
        rack.write_noise("disk", DISK_BYTES);
        assert_refused(rack, "disk", "-", "--exec COMMAND, or give the length with --size");
        assert_refused(rack, "disk --force", "-", "no bare pipe");
    });
}

#[test]
fn a_command_that_fails_fails_everywhere() {
    rack::test(2, |rack| {
        rack.write_noise("image", MIB);
        for (command, status, damage) in [
            ("cat missing", "exit status: 1", false),
            ("cat missing | cat", "exit status: 1", false),
            ("cat image; exit 3", "exit status: 3", true),
            ("cat image; exec >&-; sleep 0.3; kill -9 $$", "signal: 9", true),
        ] {
            rack.write_noise("disk", DISK_BYTES);
            let (disk, mut reader) =
                (overwrite(rack, 1, "disk"), rack.start(2, "recv --group disks -"));
            collect(&mut reader);
            let sender = rack.send(&format!("--group disks --to h1,h2 --exec '{command}'"));
            let sent = sender.ends_with(1).blames("h1", status).blames("h2", status);
            assert_eq!(sent.output.contains("may be partly overwritten"), damage);
            reader.ends_with(1).said(status);
            let is_changed = rack.read("disk") != noise("disk", DISK_BYTES);
            let is_admitted = disk.ends_with(1).said(status).errors.contains("partly overwritten");
            assert!(damage || !is_changed);
            assert!(is_admitted || !is_changed);
        }
        write_to(rack, "disk", "--exec 'cat image | cat'");
        assert!(rack.read("disk")[..MIB] == rack.read("image"));
    });
}

#[test]
fn a_command_ends_with_its_sender() {
    rack::test(1, |rack| {
        let _receiver = rack.start(1, "recv --group disks -");
        let sender = send(rack, "--exec 'echo $$ > pid; echo begun >&2; exec sleep 600'");
        sender.await_saying("begun");
        sender.signal(nix::sys::signal::Signal::SIGTERM);
        sender.ends_with(1);
        let pid = String::from_utf8(rack.read("pid")).unwrap();
        let program = Path::new("/proc").join(pid.trim()).join("exe");
        eventually("the command ends", || !program.exists());
    });
}

#[test]
fn a_pipe_must_have_the_size_that_was_given() {
    rack::test(1, |rack| {
        rack.write_noise("disk", DISK_BYTES);
        assert_refused(rack, "disk", "--size 3MiB -", "disk is too small");
        for (len, code, text) in [
            (MIB - 1, 1, "ended after 1048575 of its 1048576 bytes"),
            (MIB + 1, 1, "goes on past the 1048576 bytes"),
            (MIB, 0, "received 1 MiB"),
        ] {
            let (receiver, mut sender) = (overwrite(rack, 1, "disk"), send(rack, "--size 1MiB -"));
            feed(&mut sender, noise("pipe", len));
            sender.ends_with(code);
            receiver.ends_with(code).said(text);
        }
        assert!(
            rack.read("disk") == [&noise("pipe", MIB), &noise("disk", DISK_BYTES)[MIB..]].concat()
        );
    });
}

#[test]
fn a_file_on_standard_input_has_a_known_end() {
    rack::test(1, |rack| {
        rack.write_noise("disk", DISK_BYTES);
        rack.write_noise("image", MIB);
        let mut image = File::open(rack.path("image")).unwrap();
        image.seek(SeekFrom::Start(MIB as u64 - 100)).unwrap();
        let receiver = overwrite(rack, 1, "disk");
        run(rack.command(0, "send --group disks --to h1 -").stdin(Stdio::from(image)));
        receiver.ends_with(0);
        assert_eq!(rack.read("disk")[..100], rack.read("image")[MIB - 100..]);
    });
}

#[test]
fn an_image_that_is_not_raw_is_refused_unless_forced() {
    rack::test(1, |rack| {
        rack.write_noise("disk", DISK_BYTES);
        for (at, magic, format) in [
            (0, &b"QFI\xfb\0\0\0\x03"[..], "qcow2"),
            (0, b"KDMV", "VMDK"),
            (0, b"vhdxfile", "VHDX"),
            (64, b"\x7f\x10\xda\xbe", "VDI"),
            (0, b"\x1f\x8b\x08", "gzip"),
            (0, b"\xfd7zXZ\0", "xz"),
            (0, b"\x28\xb5\x2f\xfd", "zstd"),
            (0, b"BZh91AY&SY", "bzip2"),
        ] {
            rack.write("image", [&noise("start", at), magic, &noise("rest", MIB)].concat());
            assert_refused(rack, "disk", "image", format);
            assert_refused(rack, "disk", "--exec 'cat image'", format);
        }
        let trickle = "--exec 'head -c 2 image; sleep 0.2; tail -c +3 image'";
        assert_refused(rack, "disk", trickle, "bzip2");
        assert_refused(rack, "disk", "--exec true", "is empty");
        write_to(rack, "disk --force", "image");
        assert!(rack.read("disk").starts_with(&rack.read("image")));
    });
}

#[test]
fn a_gpt_for_a_larger_disk_is_refused() {
    rack::test(1, |rack| {
        rack.write_noise("disk", DISK_BYTES);
        plant_gpt(rack, 512, 2 * DISK_BYTES);
        assert_refused(rack, "disk", "image", "GPT for a disk of 4 MiB");
        plant_gpt(rack, 512, DISK_BYTES);
        write_to(rack, "disk", "image");
    });
}

#[test]
fn a_node_that_missed_one_image_does_not_take_the_next_for_it() {
    rack::test(2, |rack| {
        ["boot.img", "root.img", "disk", "other"]
            .iter()
            .for_each(|name| rack.write_noise(name, MIB));
        let mut behind = overwrite(rack, 1, "disk --expect boot.img");
        let in_step = overwrite(rack, 2, "other --expect root.img");
        [&behind, &in_step].iter().for_each(|receiver| receiver.await_saying("waiting"));
        let sent = rack.send("--group disks --to h1,h2 --max-wait 3s root.img").ends_with(3);
        sent.blames("h1", "expects 'boot.img', and this transfer is 'root.img'");
        in_step.ends_with(0);
        send(rack, "--max-wait 3s --exec 'cat root.img'").ends_with(1).blames("h1", "has no name");
        assert!(behind.is_running() && rack.read("disk") == noise("disk", MIB));

        let impatient = overwrite(rack, 2, "other --expect boot.img --max-wait 100ms");
        impatient.ends_with(1).said("with a transfer called 'boot.img'");

        all_end_with([send(rack, "--as boot.img --exec 'cat boot.img'"), behind], 0);
        assert!(rack.read("disk") == rack.read("boot.img"));
    });
}

#[test]
#[ignore = "needs root"]
fn a_gpt_for_other_sectors_is_refused() {
    rack::test(1, |rack| {
        for (own, other) in [(4096, 512), (512, 4096)] {
            rack.write_noise("disk", DISK_BYTES);
            let disk = Loop::attach(rack, "disk", &["--sector-size", &own.to_string()]);
            plant_gpt(rack, other, DISK_BYTES);
            for words in ["image", "--exec 'cat image'"] {
                assert_refused(rack, &disk.0, words, &format!("GPT for {other}-byte sectors"));
            }
            plant_gpt(rack, own, DISK_BYTES);
            write_to(rack, &disk.0, "image");
        }
    });
}

#[test]
#[ignore = "needs root"]
fn the_old_partitions_are_gone_afterwards_or_that_is_a_failure() {
    rack::test(1, |rack| {
        rack.write_noise("disk", DISK_BYTES);
        rack.write_noise("image", MIB);
        let disk = Loop::attach(rack, "disk", &["--partscan"]);
        let partition = format!("{}p1", disk.0);
        let is_known = || Path::new(&partition.replace("/dev", "/sys/class/block")).exists();
        run(Command::new("addpart").args([&disk.0, "1", "64", "1024"]));

        let in_use = File::open(&partition).unwrap();
        let receiver = overwrite(rack, 1, &disk.0);
        send(rack, "image").ends_with(1).blames("h1", "still has its old partitions");
        receiver.ends_with(1);
        assert!(is_known());

        drop(in_use);
        write_to(rack, &disk.0, "image");
        assert!(!is_known());
    });
}
