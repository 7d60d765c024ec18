//! Disks as destinations and as sources. Image files stand in where root is not needed.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::process::Command;

use nix::fcntl::OFlag;
use nix::sys::signal::Signal;

use crate::files::noise;
use crate::pipes::feed;
use crate::rack::{self, MIB, Rack, Running, all_end_with, eventually};

pub fn overwrite(rack: &Rack, host: usize, device: &str) -> Running {
    rack.start(host, &format!("recv --group disks --device {device}"))
}

/// Data between holes, and a size that is no multiple of a sector.
fn plant_sparse_image(rack: &Rack) -> Vec<u8> {
    let image = File::create(rack.path("image")).unwrap();
    image.write_all_at(&noise("middle", MIB), MIB as u64 + 4096).unwrap();
    image.set_len(3 * MIB as u64 + 77).unwrap();
    rack.read("image")
}

#[test]
fn holes_are_zeroed_the_rest_is_left_and_a_small_disk_is_not_touched() {
    rack::test(2, |rack| {
        let image = plant_sparse_image(rack);
        rack.write_noise("large", 4 * MIB);
        rack.write_noise("small", 3 * MIB);
        let (large, small) = (overwrite(rack, 1, "large"), overwrite(rack, 2, "small"));
        rack.send("--group disks --to h1,h2 image").ends_with(3).blames("h2", "small is too small");
        large.ends_with(0);
        assert!(!small.ends_with(1).errors.contains("overwritten"));
        assert!(rack.read("large") == [&image, &noise("large", 4 * MIB)[image.len()..]].concat());
        assert!(rack.read("small") == noise("small", 3 * MIB));
    });
}

#[test]
fn an_interruption_says_partly_overwritten_and_resumes() {
    rack::test(1, |rack| {
        rack.write_noise("image", 16 * MIB);
        rack.write_noise("disk", 16 * MIB);
        let image = rack.read("image");
        let receiver = overwrite(rack, 1, "disk");
        let sender = rack.send("--group disks --to h1 --max-rate 40mbit image");
        let (disk, mut mark) = (File::open(rack.path("disk")).unwrap(), [0; 16]);
        eventually("writing is under way", || {
            disk.read_exact_at(&mut mark, 2 * MIB as u64).is_ok()
                && image[2 * MIB..].starts_with(&mark)
        });
        sender.signal(Signal::SIGTERM);
        sender.ends_with(1).blames("h1", "partly overwritten");
        receiver.ends_with(1).said("disk is partly overwritten");

        let receiver = overwrite(rack, 1, "disk");
        assert!(rack.send("--group disks --to h1 image").ends_with(0).number("bytes") <= 14 * MIB);
        receiver.ends_with(0);
        assert!(rack.read("disk") == image);
    });
}

#[test]
fn a_pipe_goes_onto_a_disk_as_far_as_it_fits() {
    rack::test(2, |rack| {
        rack.write_noise("large", 2 * MIB);
        rack.write_noise("small", MIB);
        let (large, small) = (overwrite(rack, 1, "large"), overwrite(rack, 2, "small"));
        let mut sender = rack.send("--group disks --to h1,h2 --exec cat");
        feed(&mut sender, noise("pipe", 2 * MIB));
        sender.ends_with(3).blames("h2", "too small").blames("h2", "small is partly overwritten");
        large.ends_with(0);
        small.ends_with(1);
        assert!(rack.read("large") == noise("pipe", 2 * MIB));
    });
}

/// A block device over a file of the rack's.
pub struct Loop(pub String);

impl Loop {
    fn over(rack: &Rack, file: &str, len: usize) -> Self {
        rack.write_noise(file, len);
        Self::attach(rack, file, &[])
    }

    pub fn attach(rack: &Rack, file: &str, options: &[&str]) -> Self {
        let made = Command::new("losetup")
            .args(["--find", "--show"])
            .args(options)
            .arg(rack.path(file))
            .output()
            .unwrap();
        assert!(made.status.success(), "{made:?}");
        Self(String::from_utf8(made.stdout).unwrap().trim().to_owned())
    }

    /// Holds it as a mounted file system would.
    fn claim(&self) -> File {
        File::options().read(true).custom_flags(OFlag::O_EXCL.bits()).open(&self.0).unwrap()
    }
}

impl Drop for Loop {
    fn drop(&mut self) {
        Command::new("losetup").args(["--detach", &self.0]).status().unwrap();
    }
}

#[test]
#[ignore = "needs root"]
fn a_block_device_is_overwritten_unless_it_is_in_use() {
    rack::test(2, |rack| {
        let image = plant_sparse_image(rack);
        let [free, busy] = ["free", "busy"].map(|name| Loop::over(rack, name, 4 * MIB));
        let _claim = busy.claim();
        let (good, refused) = (overwrite(rack, 1, &free.0), overwrite(rack, 2, &busy.0));
        rack.send("--group disks --to h1,h2 image").ends_with(3).blames("h2", "is in use");
        good.ends_with(0);
        refused.ends_with(1).said("is in use");
        assert!(rack.read("free") == [&image, &noise("free", 4 * MIB)[image.len()..]].concat());
        assert!(rack.read("busy") == noise("busy", 4 * MIB));
    });
}

#[test]
#[ignore = "needs root"]
fn a_block_device_is_cloned_to_a_device_and_to_a_file_unless_it_is_in_use() {
    rack::test(2, |rack| {
        let [master, clone] = ["master", "clone"].map(|name| Loop::over(rack, name, 4 * MIB));
        let send = || rack.send(&format!("--group disks --to h1,h2 {}", master.0));
        let claim = master.claim();
        send().ends_with(1).said("is in use");
        drop(claim);
        all_end_with([overwrite(rack, 1, &clone.0), rack.recv(2, "--group disks"), send()], 0);
        assert!(rack.read("clone") == rack.read("master"));
        assert!(rack.read(&master.0.replace("/dev", "h2")) == rack.read("master"));
    });
}
