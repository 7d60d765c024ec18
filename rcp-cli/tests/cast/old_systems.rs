//! Receivers on an old kernel and C library, and work left by an old release.

use std::fs::{self, File};
use std::process::Command;

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::stat::Mode;
use nix::unistd::mkfifo;

use crate::devices::Loop;
use crate::files::{chmod, noise, on_disk, run};
use crate::permissions::{ACCESS, DEFAULT, set_acl};
use crate::rack::{self, MIB, Rack, Running, all_end_with, mount_memory};

fn old_receiver(rack: &Rack) -> Running {
    let build = on_disk();
    let (source, library) = (build.path().join("old.c"), build.path().join("old.so"));
    fs::write(&source, include_str!("old_system.c")).unwrap();
    run(Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&library, &source]));
    let mut command = rack.command(1, "recv h1");
    command.env("LD_PRELOAD", library);
    let receiver = Running::start(command);
    receiver.await_saying("waiting");
    assert!(!receiver.errors().contains("LD_PRELOAD"));
    receiver
}

#[test]
fn a_tree_with_a_fifo_and_more_files_than_descriptors_arrives_on_an_old_system() {
    rack::test(1, |rack| {
        (0..1500).for_each(|number| rack.write_noise(&format!("top/{number}"), 10));
        mkfifo(&rack.path("top/fifo"), Mode::S_IRWXU).unwrap();
        nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE, 1024, 1024)
            .unwrap();
        for _ in ["new", "there already"] {
            all_end_with([old_receiver(rack), rack.send("--to h1 top")], 0);
            rack.assert_has(1, "top");
        }
    });
}

#[test]
#[ignore = "needs root"]
fn a_write_error_that_syncfs_hides_is_a_failure() {
    rack::test(1, |rack| {
        // The disk fails once more is written to it than its backing store holds.
        mount_memory(&rack.path("thin"), "size=8m");
        File::create(rack.path("thin/disk")).unwrap().set_len(128 << 20).unwrap();
        let disk = Loop::attach(rack, "thin/disk", &[]);
        run(Command::new("mkfs.ext4").args(["-q", "-b4096", "-O^has_journal", "-N512", &disk.0]));
        fs::create_dir(rack.path("h1")).unwrap();
        let options = Some("errors=continue");
        mount(Some(&*disk.0), &rack.path("h1"), Some("ext4"), MsFlags::empty(), options).unwrap();

        (0..64).for_each(|number| rack.write_noise(&format!("top/{number}"), MIB / 4));
        let receiver = old_receiver(rack);
        rack.send("--to h1 top").ends_with(1).blames("h1", "cannot store");
        receiver.ends_with(1);
        assert!(!rack.path("h1/top").exists());
        umount2(&rack.path("h1"), MntFlags::MNT_DETACH).unwrap();
    });
}

/// The names, modes and contents are those that release 0.1.0 leaves on the node `h1`.
#[test]
fn resume_state_of_format_1_is_taken_over_whole() {
    const STATE: &str = "h1/.rcp-cast-5ab2fbf8a81bff16";
    rack::test(1, |rack| {
        rack.write_noise("top/done", 1000);
        rack.write_noise("top/sub/half", 2 * MIB);
        rack.write_noise("image", 2 * MIB);

        // That release let its work inherit ACLs.
        fs::create_dir(rack.path("h1")).unwrap();
        set_acl(&rack.path("h1"), DEFAULT, "u::7 u:0:7 g::5 m::7 o::5");
        let [top, image, gone] = ["6c7f5c2caad73c4d", "b599ca00e0bfe0d8", "c16b4e36d147596b"]
            .map(|hash| format!("{STATE}-{hash}"));
        rack.write(STATE, "rcp-cast resume state 1\ntop\0image\0gone\0");
        rack.write(&format!("{top}/done"), noise("top/done", 1000));
        rack.write(&format!("{top}/sub/half"), noise("top/sub/half", MIB));
        rack.write(&image, noise("image", MIB));
        rack.write(&gone, "no longer sent");
        for (path, mode) in [(STATE, 0o600), (&top, 0o700), (&image, 0o600), (&gone, 0o600)] {
            chmod(rack.path(path), mode);
        }
        assert!(xattr::get(rack.path(&image), ACCESS).unwrap().is_some());

        let ended = all_end_with([rack.recv(1, ""), rack.send("--to h1 top image")], 0);
        assert_eq!(ended[1].number("bytes"), 2 * MIB);
        ["top", "image"].iter().for_each(|name| rack.assert_has(1, name));
    });
}
