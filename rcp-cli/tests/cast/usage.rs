//! The command line, and what the user sees.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::symlink;
use std::process::Stdio;

use nix::pty::openpty;
use nix::sys::signal::Signal;
use rcp_sys::lab::Keep;

use crate::rack::{self, MIB};

#[test]
fn mistakes_get_one_error_and_the_right_exit_code() {
    rack::test(1, |rack| {
        ["file", "other/file"].iter().for_each(|path| rack.write(path, "text"));
        symlink(rack.path("other"), rack.path("other/up")).unwrap();
        for (words, code, complaint) in [
            ("send file", 2, "--to"),
            ("send --receivers 2 file", 2, "--group"),
            ("send --to h[2-1] file", 2, "backwards"),
            ("send --to h1 --min-receivers 2 file", 2, "only 1"),
            ("send --to h1 - file", 2, "standard input"),
            ("send --to h1 --exclude [ file", 2, "--exclude ["),
            ("send --to h1 --follow-links --keep-links file", 2, "cannot be used with"),
            ("send --to h1 --exec true file", 2, "cannot be used with"),
            ("send --to h1 --size 4 file", 2, "--size is for"),
            ("send --to h1 --as new file other", 2, "--as names one"),
            ("send --to h1 --as a/b file", 2, "without a /"),
            ("send --to h1 --contents other other", 2, "takes one folder"),
            ("send --to h1 --contents --as new other", 2, "cannot be used with"),
            ("send --to h1 --contents file", 1, "takes a folder"),
            ("send --to h1 --delete -", 2, "are for folders"),
            ("send --dry-run --delete other", 2, "--to"),
            ("recv --force in", 2, "cannot be used with"),
            ("push h1:in", 2, "nothing to send"),
            ("push --exec true h1:in", 2, "only with --device"),
            ("push --device --exec true file h1:in", 2, "takes the place of PATH"),
            ("push --device - h1:disk", 2, "--size"),
            ("send --to h1 gone", 1, "cannot read gone"),
            ("send --to h1 file other/file", 1, "the same name"),
            ("send --to h1 /dev/null", 1, "use -"),
            ("send --to h1 --follow-links other", 1, "leads back"),
            ("recv --device file", 2, "--group"),
            ("recv --group g --device /dev/null", 1, "neither a block device"),
            ("recv file", 1, "not a folder"),
            ("recv --keep-running -", 2, "--keep-running"),
            ("push file h1", 2, "HOSTS:DIR"),
            ("push --dry-run file h1:~bob/in", 2, "full path"),
            ("push --rsh ./gone file h1:in", 1, "cannot run ./gone"),
        ] {
            rack.start(0, words).ends_with(code).said(complaint);
        }
        assert_eq!(rack.send("--to h1 gone").ends_with(1).json()["ok"], false);
    });
}

#[test]
fn a_missing_privilege_is_named_at_once() {
    rack::test(1, |rack| {
        rack.start_unprivileged(1, Keep::Nothing, "recv -").ends_with(1).said("setcap");
    });
}

#[test]
fn a_dry_run_lists_what_is_not_excluded_and_sends_nothing() {
    rack::test(1, |rack| {
        for path in ["top/a\u{1b}[2J", "top/b.tmp", "top/.git/c", "top/sub/d"] {
            rack.write(path, "12345");
        }
        let listed = rack
            .start(0, "send --dry-run --to n[1-2] --exclude *.tmp --exclude .git top")
            .ends_with(0);
        let expected =
            "top/\ntop/a\\u{1b}[2J\ntop/sub/\ntop/sub/d\nwould send up to 10 B to n1,n2\n";
        assert_eq!(listed.output, expected);
        assert_eq!(rack.bytes_on_the_wire(), 0);
    });
}

#[test]
fn a_node_file_with_a_line_for_each_core_counts_its_nodes() {
    rack::test(1, |rack| {
        rack.write("nodes", ["n1\n", "n2\n"].map(|line| line.repeat(4096)).concat());
        let listed = rack.start(0, "send --dry-run --to @nodes -").ends_with(0);
        assert_eq!(listed.output, "would send standard input to n1,n2\n");
    });
}

#[test]
fn an_mpi_host_file_that_spells_a_node_in_two_ways_reaches_it_once() {
    rack::test(2, |rack| {
        rack.write("nodes", "h1 slots=4 max_slots=8\nh2:4\nh1.cluster slots=4\n");
        rack.write("file", "text");
        let _receivers = rack.receivers(1..=2, "");
        assert_eq!(rack.send("--to @nodes file").ends_with(0).served(), ["h1", "h2"]);
    });
}

#[test]
fn a_terminal_shows_a_bar_with_the_rate_the_time_left_and_the_slowest_node() {
    rack::test(1, |rack| {
        rack.write_noise("image", 16 * MIB);
        let _receiver = rack.recv(1, "");
        let terminal = openpty(None, None).unwrap();
        let mut command = rack.command(0, "send --to h1 --max-rate 20mbit image");
        let mut sender = command
            .env("TERM", "xterm")
            .stdout(Stdio::null())
            .stderr(terminal.slave)
            .spawn()
            .unwrap();
        drop(command);

        let (mut screen, mut shown) = (File::from(terminal.master), String::new());
        while !["MiB/s", "s left", "slowest: h1"].iter().all(|part| shown.contains(part)) {
            let mut more = [0; 4096];
            let len = screen.read(&mut more).unwrap_or_else(|_| panic!("no bar in {shown:?}"));
            shown += &String::from_utf8_lossy(&more[..len]);
        }
        sender.kill().and_then(|()| sender.wait()).unwrap();
    });
}

#[test]
fn elsewhere_a_short_transfer_is_quiet() {
    rack::test(1, |rack| {
        rack.write_noise("file", 1000);
        let errors = rack.cast("file", "").errors;
        assert!(!errors.contains(['\r', '\u{1b}']) && errors.lines().count() <= 2, "{errors}");
    });
}

#[test]
fn a_waiting_sender_can_be_interrupted() {
    rack::test(1, |rack| {
        rack.write_noise("file", 1000);
        let receiver = rack.recv(1, "");
        let sender = rack.send("--to h1,h2 --max-wait 1h file");
        rack.await_staged(1, 0);
        sender.signal(Signal::SIGINT);
        sender.ends_with(1).said("interrupted").blames("h2", "had not come");
        receiver.ends_with(1).said("interrupted");
        assert!(rack.unfinished(1).is_empty());
    });
}
