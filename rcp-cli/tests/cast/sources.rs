//! A copy equals one state of its source, also where sizes and time stamps do not tell.

use std::fs;
use std::path::Path;

use crate::files::{Mapping, noise, on_disk};
use crate::rack::{self, MIB, Rack, all_end_with};

/// Far more than the sender reads ahead of the wire.
const SIZE: usize = 64 * MIB;

fn assert_notices_a_mapping(rack: &Rack, folder: &Path) {
    let image = folder.join("image");
    fs::write(&image, noise("old", SIZE)).unwrap();
    let (mut mapping, new) = (Mapping::of(&image), noise("new", SIZE));
    let receiver = rack.recv(1, "");
    let sender = rack.send(&format!("--to h1 --max-rate 80mbit '{}'", image.display()));
    rack.await_staged(1, MIB);
    mapping.overwrite(&new);
    sender.ends_with(1).said("image changed while");
    receiver.ends_with(1);
    assert!(!rack.path("h1/image").exists());
}

#[test]
fn a_source_in_memory_that_is_rewritten_through_a_dirty_mapping_fails() {
    rack::test(1, |rack| assert_notices_a_mapping(rack, &rack.path("")));
}

#[test]
fn a_source_on_disk_that_is_rewritten_through_a_dirty_mapping_fails() {
    rack::test(1, |rack| assert_notices_a_mapping(rack, on_disk().path()));
}

#[test]
fn files_whose_size_lies_arrive_with_their_content() {
    rack::test(1, |rack| {
        let paths =
            ["/proc/version", "/proc/sys/kernel/ostype", "/sys/devices/system/cpu/possible"];
        for paths in [&paths[..1], &paths] {
            all_end_with([rack.recv(1, ""), rack.send(&format!("--to h1 {}", paths.join(" ")))], 0);
            for path in paths.iter().map(Path::new) {
                let copy = rack.path("h1").join(path.file_name().unwrap());
                assert_eq!(fs::read_to_string(copy).unwrap(), fs::read_to_string(path).unwrap());
            }
        }
        rack.send("--dry-run /proc/self/pagemap").ends_with(1).said("at most 64 MiB");
    });
}

#[test]
fn one_source_can_arrive_under_another_name() {
    rack::test(1, |rack| {
        rack.write("build-17/file", "text");
        all_end_with(
            [rack.recv(1, "--expect latest"), rack.send("--to h1 --as latest build-17")],
            0,
        );
        assert_eq!(rack.read("h1/latest/file"), b"text");
    });
}
