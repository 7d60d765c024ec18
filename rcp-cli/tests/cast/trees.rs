//! What arrives is what was sent.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, chown, symlink};
use std::time::{Duration, SystemTime};

use nix::sys::stat::{Mode, SFlag, mknod};
use nix::unistd::mkfifo;
use rcp_sys::lab::Direction::ToHost;
use rcp_sys::lab::{Faults, Ip, Keep, Lab};

use crate::files::{chmod, snapshot};
use crate::rack::{self, MIB, Rack, all_end_with};

fn plant_awkward_tree(rack: &Rack) {
    let top = rack.path("top");
    rack.write_noise("top/long", 3 * MIB + 1);
    rack.write_noise("top/locked/inner/file", 5000);
    for name in ["empty", "-rf", "new\nline \u{1b}[2J", &"n".repeat(255)] {
        rack.write(&format!("top/{name}"), if name == "empty" { "" } else { name });
    }
    fs::write(top.join(OsStr::from_bytes(b"not utf-8 \xff\xfe")), "bytes").unwrap();
    fs::create_dir(top.join("hollow")).unwrap();
    fs::hard_link(top.join("long"), top.join("locked/twin")).unwrap();
    fs::hard_link(top.join("empty"), top.join("also empty")).unwrap();
    symlink("locked/inner", top.join("shortcut")).unwrap();
    mkfifo(&top.join("fifo"), Mode::S_IRWXU).unwrap();
    let before_1970 = SystemTime::UNIX_EPOCH - Duration::new(86_400, 123);
    File::open(top.join("-rf")).unwrap().set_modified(before_1970).unwrap();
    for (name, mode) in [("long", 0o751), ("locked/inner/file", 0o400), ("hollow", 0o1777)] {
        chmod(top.join(name), mode);
    }
    ["locked/inner", "locked"].into_iter().for_each(|name| chmod(top.join(name), 0o555));
}

#[test]
fn an_awkward_tree_arrives_exact_and_can_be_updated_with_only_cap_net_raw() {
    rack::test(2, |rack| {
        plant_awkward_tree(rack);
        let cast_unprivileged = || {
            let start = |host, words| rack.start_unprivileged(host, Keep::NetRaw, words);
            all_end_with(
                [start(0, "send --to h1,h2 top/"), start(1, "recv h1"), start(2, "recv h2")],
                0,
            );
            (1..=2).for_each(|host| rack.assert_has(host, "top"));
        };
        cast_unprivileged();
        rack.write("top/locked/inner/file", "changed inside read-only folders");
        rack.write("top/locked/new/file", "added to them");
        chmod(rack.path("h1/top/empty"), 0o000);
        cast_unprivileged();
    });
}

#[test]
fn many_files_cross_a_lossy_switch_once_and_are_not_sent_again() {
    rack::test(8, |rack| {
        for number in 0..3000 {
            rack.write_noise(&format!("top/{}/{number}", number % 37), number * 3);
        }
        (1..=8).for_each(|host| rack.host(host).set_loss(ToHost, 0.02).unwrap());
        let total = rack.cast("top", "").number("bytes");
        assert_eq!(total, (0..3000).sum::<usize>() * 3);
        assert!((1..=8).all(|host| rack.host(host).dropped_frames().unwrap() > 0));
        let first = rack.bytes_on_the_wire();
        assert!(first < 2 * total, "{first} bytes for {total}");
        // A receiver that answered for each file would send more frames than this.
        assert!(rack.host(1).traffic().unwrap().frames_sent < 3000);

        rack.write_noise("top/0/new", 777);
        assert_eq!(rack.cast("top", "").number("bytes"), 777);
        assert!(rack.bytes_on_the_wire() - first < total / 8);
    });
}

#[test]
fn damaged_doubled_and_reordered_frames_change_nothing() {
    rack::test_on(Lab::switch(3).relays([1]), |rack| {
        let faults = Faults {
            seed: 1,
            damage: 0.03,
            duplication: 0.03,
            reordering: 0.03,
            ..Faults::default()
        };
        rack.host(1).relay().set_faults(ToHost, faults);
        rack.write_noise("image", 4 * MIB);
        rack.cast("image", "");
        let counts = rack.host(1).relay().counts(ToHost);
        assert!(counts.damaged > 0 && counts.duplicated > 0 && counts.reordered > 0);
    });
}

#[test]
fn a_five_gibibyte_sparse_image_keeps_its_holes() {
    rack::test(1, |rack| {
        let marks = [12_345, (4 << 30) - 2, (5 << 30) - 70_000];
        let image = File::create(rack.path("image")).unwrap();
        image.set_len(5 << 30).unwrap();
        marks.iter().for_each(|&at| image.write_all_at(&u64::to_be_bytes(at), at).unwrap());
        let receiver = rack.recv(1, "");
        assert!(rack.send("--to h1 image").ends_with(0).number("bytes") < MIB);
        receiver.ends_with(0);

        let copy = File::open(rack.path("h1/image")).unwrap();
        let shape = |file: &File| file.metadata().map(|it| (it.len(), it.blocks())).unwrap();
        assert_eq!(shape(&copy), shape(&image));
        for at in marks {
            let mut mark = [0; 8];
            copy.read_exact_at(&mut mark, at).unwrap();
            assert_eq!(u64::from_be_bytes(mark), at);
        }
    });
}

#[test]
fn links_out_of_the_tree_stop_the_send_unless_followed_or_kept() {
    rack::test(1, |rack| {
        rack.write_noise("cache/blobs/5f1e", 70_000);
        rack.write("cache/snapshots/main/README", "a model");
        symlink("../../blobs/5f1e", rack.path("cache/snapshots/main/weights")).unwrap();
        symlink("README", rack.path("cache/snapshots/main/about")).unwrap();
        let _receiver = rack.recv(1, "--keep-running");
        let send = |flag| rack.send(&format!("--to h1 {flag} cache/snapshots/main"));

        send("").ends_with(1).said("main/weights -> ../../blobs/5f1e").said("--follow-links");
        assert_eq!(rack.bytes_on_the_wire(), 0);
        send("--keep-links").ends_with(0);
        rack.assert_has(1, "cache/snapshots/main");
        send("--follow-links").ends_with(0);
        assert!(rack.read("h1/main/weights") == rack.read("cache/blobs/5f1e"));
        assert!(rack.path("h1/main/about").is_symlink());
    });
}

#[test]
fn receivers_may_share_a_folder_with_each_other_or_with_the_source() {
    rack::test(5, |rack| {
        plant_awkward_tree(rack);
        let source = snapshot(&rack.path("top"));
        let inode = || fs::metadata(rack.path("top/long")).unwrap().ino();
        let before = inode();
        let dirs = (1..).zip(["h1", "h1", "h1", ".", "."]);
        let receivers: Vec<_> =
            dirs.map(|(host, dir)| rack.start(host, &format!("recv {dir}"))).collect();
        rack.send("--to h[1-5] top").ends_with(0);
        all_end_with(receivers, 0);
        rack.assert_has(1, "top");
        assert_eq!((snapshot(&rack.path("top")), inode()), (source, before));
    });
}

#[test]
fn a_mount_inside_dir_is_written_to_and_has_its_space_checked() {
    rack::test(1, |rack| {
        rack::mount_memory(&rack.path("h1/top"), "size=2m");
        rack.write_noise("top/fits", MIB);
        rack.cast("top", "");
        rack.write_noise("top/does not", 2 * MIB);
        let _receiver = rack.recv(1, "");
        rack.send("--to h1 top").ends_with(1).blames("h1", "h1/top: 1 MiB is free");
    });
}

#[test]
fn the_udp_link_reaches_hosts_by_address_with_or_without_multicast() {
    rack::test_on(Lab::switch(3).ip(Ip::V4), |rack| {
        rack.host(2).set_multicast_filtered(true).unwrap();
        rack.write_noise("image", 4 * MIB);
        let receivers = rack.receivers(1..=2, "--link udp");
        let sent = rack.send("--link udp --to 198.18.0.[2-3] image").ends_with(0);
        assert_eq!(sent.served(), ["198.18.0.2", "198.18.0.3"]);
        all_end_with(receivers, 0);
        (1..=2).for_each(|host| rack.assert_has(host, "image"));
        assert!(rack.host(2).dropped_frames().unwrap() > 0);
    });
}

#[test]
#[ignore = "needs root"]
fn owners_set_id_bits_and_device_nodes_arrive_only_on_request() {
    rack::test(2, |rack| {
        rack.write("top/su", "program");
        chown(rack.path("top/su"), Some(1234), Some(5678)).unwrap();
        chmod(rack.path("top/su"), 0o6755);
        mknod(&rack.path("top/null"), SFlag::S_IFCHR, Mode::S_IRUSR, 0x103).unwrap();
        let receivers = [rack.recv(1, "--owners --special-files"), rack.recv(2, "")];
        let sent = rack.send("--to h1,h2 top").ends_with(0);
        all_end_with(receivers, 0);

        let describe =
            |path| fs::metadata(rack.path(path)).map(|it| (it.uid(), it.gid(), it.mode())).unwrap();
        rack.assert_has(1, "top");
        assert_eq!(describe("h1/top/su"), (1234, 5678, 0o106755));
        assert_eq!(describe("h2/top/su"), (0, 0, 0o100755));
        assert!(!rack.path("h2/top/null").exists());
        assert!(sent.output.contains("device nodes left out"));
    });
}
