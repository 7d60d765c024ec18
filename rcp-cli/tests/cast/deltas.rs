//! Of a file that the nodes have in another version, only what has changed is sent.

use std::fs::{self, File};
use std::io::Read;

use crate::files::noise;
use crate::rack::{self, MIB, all_end_with};

const LEN: usize = 50 * MIB;
const CHANGE: usize = LEN / 100;

/// The file with `cut` bytes at `at` replaced by `added` others.
fn edited(file: &[u8], at: usize, cut: usize, added: usize) -> Vec<u8> {
    [&file[..at], &noise("change", added), &file[at + cut..]].concat()
}

#[test]
fn a_hundredth_that_is_overwritten_appended_inserted_or_cut_is_nearly_all_that_is_sent() {
    rack::test(1, |rack| {
        let old = noise("old", LEN);
        let middle = LEN / 3 + 7;
        for (at, cut, added) in [
            (middle, CHANGE, CHANGE),
            (LEN, 0, CHANGE),
            (middle, 0, CHANGE + 1),
            (middle, CHANGE + 1, 0),
        ] {
            rack.write("h1/file", &old);
            rack.write("file", edited(&old, at, cut, added));
            let mut held = File::open(rack.path("h1/file")).unwrap();
            let before = rack.bytes_on_the_wire();
            let sent = rack.cast("file", "");
            assert!(rack.bytes_on_the_wire() - before < 3 * CHANGE, "{at} {cut} {added}: {sent:?}");
            let mut kept = Vec::new();
            held.read_to_end(&mut kept).unwrap();
            assert!(kept == old, "the old file was changed in place");
        }
    });
}

#[test]
fn nodes_with_different_old_versions_get_the_union_of_their_changes() {
    rack::test(3, |rack| {
        let new = noise("new", LEN);
        rack.write("tree/file", &new);
        for host in 1..=3 {
            rack.write(
                &format!("h{host}/tree/file"),
                edited(&new, host * 10 * MIB + 3, CHANGE, host * 1000),
            );
        }
        assert!((3 * CHANGE..6 * CHANGE).contains(&rack.cast("tree", "").number("sent_bytes")));
    });
}

#[test]
fn an_old_file_that_changes_meanwhile_gives_no_wrong_byte() {
    rack::test(1, |rack| {
        let old = noise("old", 4 * MIB);
        rack.write("h1/file", &old);
        rack.write("file", edited(&old, 4 * MIB, 0, 4 * MIB));
        let receivers = rack.receivers(1..=1, "");
        let sender = rack.send("--to h1 --max-rate 10mbit file");
        rack.await_staged(1, MIB);
        receivers[0].signal(nix::sys::signal::Signal::SIGSTOP);
        fs::write(rack.path("h1/file"), noise("other", 4 * MIB)).unwrap();
        receivers[0].signal(nix::sys::signal::Signal::SIGCONT);
        assert_eq!(sender.ends_with(0).number("catch_up_bytes"), 4 * MIB);
        all_end_with(receivers, 0);
        rack.assert_has(1, "file");
    });
}

#[test]
fn pages_that_have_changed_all_over_a_file_cost_about_their_own_size() {
    rack::test(3, |rack| {
        let new = noise("new", LEN);
        rack.write("file", &new);
        // The third has its data moved as well.
        for (host, skipped) in [(1, 0), (2, 0), (3, 5)] {
            let mut old = new.clone();
            old.chunks_mut(300 * 4096).for_each(|part| part[host * 8192..][..4096].fill(0));
            rack.write(&format!("h{host}/file"), &old[skipped..]);
        }
        let sent = rack.cast("file", "");
        assert!(rack.bytes_on_the_wire() < 3 * CHANGE, "{sent:?}");
    });
}
