//! Something else changes DIR during the transfer. Exit code 0 still means that all is there.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::path::Path;
use std::time::{Duration, SystemTime};

use nix::sys::signal::Signal;

use crate::files::{Mapping, chmod, noise};
use crate::rack::{self, MIB, Rack, Running, all_end_with, eventually};

const DAY: Duration = Duration::from_secs(24 * 3600);

fn slowly(rack: &Rack, name: &str) -> [Running; 2] {
    [rack.recv(1, ""), rack.send(&format!("--to h1 --max-rate 40mbit {name}"))]
}

/// Runs `disturb` while the receiver stands still, and expects an exact copy all the same.
fn assert_mends(rack: &Rack, name: &str, both: [Running; 2], disturb: impl FnOnce()) {
    both[0].signal(Signal::SIGSTOP);
    disturb();
    both[0].signal(Signal::SIGCONT);
    let sent = all_end_with(both, 0).remove(1);
    rack.assert_has(1, name);
    sent.remarks("was removed or changed during the transfer");
}

/// Changes a byte, and puts the time back.
fn forge(path: &Path) {
    let file = File::options().write(true).open(path).unwrap();
    let time = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(b"forged", 3).and_then(|()| file.set_modified(time)).unwrap();
}

#[test]
fn files_that_a_purge_takes_midway_are_fetched_again() {
    rack::test(1, |rack| {
        for number in 10..50 {
            let name = format!("top/{number}");
            rack.write_noise(&name, MIB / 4);
            File::open(rack.path(name))
                .unwrap()
                .set_modified(SystemTime::now() - 90 * DAY)
                .unwrap();
        }
        let both = slowly(rack, "top");
        let staged = rack.await_staged_file(1, "20");
        assert_mends(rack, "top", both, || {
            for file in fs::read_dir(staged).unwrap().flatten() {
                if file.metadata().unwrap().modified().unwrap() < SystemTime::now() - 30 * DAY {
                    fs::remove_file(file.path()).unwrap();
                }
            }
        });
    });
}

#[test]
fn what_was_there_already_and_is_changed_midway_is_mended() {
    let disturbances: [fn(&Path); 7] = [
        |top| fs::remove_file(top.join("file")).unwrap(),
        |top| forge(&top.join("file")),
        |top| chmod(top.join("file"), 0o666),
        |top| fs::remove_file(top.join("link")).unwrap(),
        |top| fs::remove_dir(top.join("hollow")).unwrap(),
        |top| fs::write(top.join("empty"), "not now").unwrap(),
        |top| fs::rename(top, top.with_file_name("aside")).unwrap(),
    ];
    rack::test(1, |rack| {
        rack.write_noise("top/file", 1000);
        rack.write("top/empty", "");
        fs::create_dir(rack.path("top/hollow")).unwrap();
        symlink("file", rack.path("top/link")).unwrap();
        rack.cast("top", "");
        for (round, disturb) in disturbances.into_iter().enumerate() {
            rack.write("long", noise(&round.to_string(), 4 * MIB));
            let both = slowly(rack, "top long");
            rack.await_staged(1, MIB / 4);
            assert_mends(rack, "top", both, || disturb(&rack.path("h1/top")));
        }
    });
}

#[test]
fn a_file_that_was_there_already_and_is_rewritten_through_a_mapping_is_mended() {
    rack::test(1, |rack| {
        rack.write_noise("file", MIB);
        rack.cast("file", "");
        let mut mapping = Mapping::of(&rack.path("h1/file"));
        rack.write_noise("long", 4 * MIB);
        let both = slowly(rack, "file long");
        rack.await_staged(1, MIB / 4);
        assert_mends(rack, "file", both, || mapping.overwrite(&noise("other", MIB)));
    });
}

#[test]
fn staged_work_that_is_damaged_midway_is_mended_whether_finished_open_or_resumed() {
    let disturbances: [fn(&Path); 4] = [
        |staged| forge(&staged.join("a")),
        |staged| forge(&staged.join("b")),
        |staged| File::create(staged.join("b")).map(drop).unwrap(),
        |staged| fs::remove_file(staged.join("b")).unwrap(),
    ];
    rack::test(1, |rack| {
        rack.write_noise("top/a", 1000);
        rack.write_noise("top/b", 6 * MIB);
        for is_resumed in [false, true] {
            for disturb in disturbances {
                let _ = fs::remove_dir_all(rack.path("h1"));
                let mut both = slowly(rack, "top");
                let staged = rack.await_staged_file(1, "b");
                let length = || fs::metadata(staged.join("b")).unwrap().len();
                eventually("it is under way", || length() >= MIB as u64);
                if is_resumed {
                    both[1].signal(Signal::SIGTERM);
                    all_end_with(both, 1);
                    let before = length();
                    both = slowly(rack, "top");
                    eventually("it goes on", || length() > before);
                }
                assert_mends(rack, "top", both, || disturb(&staged));
            }
        }
    });
}

#[test]
fn a_dir_that_is_moved_away_midway_is_made_again() {
    rack::test(1, |rack| {
        rack.write_noise("long", 4 * MIB);
        let both = slowly(rack, "long");
        rack.await_staged(1, MIB / 4);
        assert_mends(rack, "long", both, || fs::rename(rack.path("h1"), rack.path("old")).unwrap());
    });
}

#[test]
fn a_staged_folder_that_vanishes_under_the_writer_is_a_failure_that_names_the_cause() {
    rack::test(1, |rack| {
        (10..30).for_each(|number| rack.write_noise(&format!("top/{number}"), MIB / 4));
        let [receiver, sender] = slowly(rack, "top");
        let staged = rack.await_staged_file(1, "11");
        eventually("it is gone", || fs::remove_dir_all(&staged).is_ok());
        sender.ends_with(1).blames("h1", "such as a purge");
        receiver.ends_with(1);
        rack.cast("top", "");
    });
}

#[test]
fn an_image_file_that_is_changed_or_replaced_midway_is_a_failure() {
    let disturbances: [fn(&Path); 2] = [forge, |disk| fs::remove_file(disk).unwrap()];
    rack::test(1, |rack| {
        rack.write_noise("image", 4 * MIB);
        for disturb in disturbances {
            let disk = File::create(rack.path("disk")).unwrap();
            disk.set_len(4 * MIB as u64).unwrap();
            let receiver = rack.start(1, "recv --group disks --device disk");
            let sender = rack.send("--group disks --to h1 --max-rate 20mbit image");
            eventually("it is under way", || disk.metadata().unwrap().blocks() > 0);
            disturb(&rack.path("disk"));
            sender.ends_with(1).blames("h1", "another program changed or removed disk");
            receiver.ends_with(1);
        }
    });
}
