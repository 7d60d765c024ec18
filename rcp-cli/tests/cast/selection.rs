//! What is sent, and where it arrives.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use nix::sys::signal::Signal;
use rcp_sys::lab::Keep;

use crate::files::{chmod, names_under};
use crate::rack::{self, MIB, all_end_with};

#[test]
fn every_unreadable_file_is_named_and_the_rest_is_sent_only_on_request() {
    rack::test(1, |rack| {
        for path in ["top/a", "top/locked/b", "top/listed/c", "top/sub/d", "top/z", "blob"] {
            rack.write(path, "text");
        }
        symlink("a", rack.path("top/to a")).unwrap();
        symlink("../blob", rack.path("top/to blob")).unwrap();
        for (path, mode) in
            [("top/a", 0), ("top/locked", 0), ("top/listed", 0o400), ("top/sub/d", 0), ("blob", 0)]
        {
            chmod(rack.path(path), mode);
        }
        let unreadable = ["top/a", "top/listed/c", "top/locked", "top/sub/d", "top/to blob"];
        let send = |flags| {
            let words = format!("send --to h1 --follow-links {flags} top");
            rack.start_unprivileged(0, Keep::NetRaw, &words)
        };
        let refused = send("").ends_with(1).said("--skip-unreadable");
        unreadable.iter().fold(refused, |it, path| it.said(&format!("cannot read {path}: ")));
        assert_eq!(rack.bytes_on_the_wire(), 0);

        let receiver = rack.recv(1, "");
        let sent = send("--skip-unreadable --json").ends_with(3).remarks("top/a and 4 more");
        receiver.ends_with(3).said("unreadable at the sender");
        let named = sent.json()["unreadable"].as_array().unwrap().clone();
        assert_eq!(
            named.iter().map(|it| &it["path"]).collect::<Vec<_>>(),
            unreadable.map(serde_json::Value::from).each_ref()
        );
        assert_eq!(sent.json()["ok"], false);
        assert_eq!(names_under(&rack.path("h1/top")), ["listed", "sub", "to a", "z"]);

        let _receiver = rack.recv(1, "");
        assert!(send("--skip-unreadable").ends_with(3).output.contains("left out 5 unreadable"));
    });
}

#[test]
fn a_folders_contents_arrive_in_dir_only_on_request() {
    rack::test(1, |rack| {
        for path in ["top/.hidden", "top/sub/a", "top/logs/b", "h1/mine"] {
            rack.write(path, "text");
        }
        symlink("sub/a", rack.path("top/link")).unwrap();
        chmod(rack.path("h1"), 0o750);
        let send = rack.send("--to h1 --contents --exclude /logs top");
        all_end_with([rack.recv(1, "--expect top"), send], 0);
        assert_eq!(names_under(&rack.path("h1")), [".hidden", "link", "mine", "sub", "sub/a"]);
        assert_eq!(fs::metadata(rack.path("h1")).unwrap().mode() & 0o777, 0o750);
        rack.assert_has(1, "top/sub");
        rack.cast("top/", "");
    });
}

#[test]
fn another_name_serves_for_a_path_that_has_none() {
    rack::test(1, |rack| {
        let listed = rack.start(0, "send --dry-run --as image --exclude /image/* /").ends_with(0);
        assert_eq!(listed.output, "image/\nwould send up to 0 B\n");
    });
}

#[test]
fn a_tree_in_a_read_only_folder_is_updated_and_resumed() {
    rack::test(1, |rack| {
        ["app/old", "lib/old", "new/file"].iter().for_each(|path| rack.write(path, "text"));
        ["app", "lib"].iter().for_each(|name| drop(rack.cast(name, "")));
        chmod(rack.path("h1"), 0o555);
        let recv = || rack.start_unprivileged(1, Keep::NetRaw, "recv h1");

        rack.write_noise("lib/image", 16 * MIB);
        let (receiver, sender) = (recv(), rack.send("--to h1 --max-rate 20mbit app lib"));
        rack::eventually("the transfer gets under way", || {
            let mut files = fs::read_dir(rack.path("h1/lib")).unwrap().flatten();
            files.any(|file| file.metadata().is_ok_and(|it| it.len() > MIB as u64))
        });
        sender.signal(Signal::SIGINT);
        all_end_with([sender, receiver], 1);
        let resumed = all_end_with([rack.send("--to h1 app lib"), recv()], 0);
        assert!(resumed[0].number("bytes") <= 15 * MIB);
        ["app", "lib"].iter().for_each(|name| rack.assert_has(1, name));

        chmod(rack.path("app"), 0o555);
        for text in ["once", "and again"] {
            rack.write("app/old", text);
            all_end_with([rack.send("--to h1 app"), recv()], 0);
            rack.assert_has(1, "app");
        }
        let _receiver = recv();
        rack.send("--to h1 app new").ends_with(1).blames("h1", "where new is to go");
        assert_eq!(names_under(&rack.path("h1/app")), ["old"]);
    });
}
