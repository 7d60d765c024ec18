//! `--delete`.

use std::fs;
use std::os::unix::fs::symlink;

use nix::mount::{MsFlags, mount};
use nix::sys::signal::Signal;
use rcp_sys::lab::Keep;
use serde_json::json;

use crate::files::{chmod, names_under, snapshot};
use crate::rack::{self, MIB, Rack, all_end_with, mount_memory};

fn plant(rack: &Rack, paths: &[&str]) {
    paths.iter().for_each(|path| rack.write(path, "text"));
}

#[test]
fn a_dry_run_shows_what_would_go_on_each_node_and_then_just_that_goes() {
    rack::test(2, |rack| {
        plant(rack, &["top/sub/kept", "outside/file", "h1/beside", "h2/top/sub/stray"]);
        plant(rack, &["h1/top/old/inner/file", "h1/top/sub/kept"]);
        symlink(rack.path("outside"), rack.path("h1/top/way out")).unwrap();
        chmod(rack.path("h1/top/old/inner"), 0o555);
        let before = [1, 2].map(|host| snapshot(&rack.path(format!("h{host}"))));
        let receivers = [1, 2]
            .map(|host| rack.start_unprivileged(host, Keep::NetRaw, &format!("recv h{host}")));

        let shown = rack.start(0, "send --to h1,h2 --delete --dry-run top").ends_with(0);
        assert_eq!(
            shown.output,
            "top/\ntop/sub/\ntop/sub/kept\nh1: would delete top/old/inner/file\n\
             h1: would delete top/old/inner/\nh1: would delete top/old/\n\
             h1: would delete top/way out\nh2: would delete top/sub/stray\n\
             would send up to 4 B to h1,h2\n"
        );
        let answers = rack.send("--to h1,h2 --delete --dry-run top").ends_with(0).json();
        assert_eq!(answers["receivers"][1]["would_delete"], json!(["top/sub/stray"]));
        assert_eq!([1, 2].map(|host| snapshot(&rack.path(format!("h{host}")))), before);

        let sent = rack.send("--to h1,h2 --delete top").ends_with(0);
        sent.remarks("deleted top/old/inner/file and 3 more");
        all_end_with(receivers, 0);
        (1..=2).for_each(|host| rack.assert_has(host, "top"));
        assert!(rack.path("h1/beside").exists() && rack.path("outside/file").exists());
    });
}

#[test]
fn what_is_excluded_unreadable_or_mounted_stays() {
    rack::test(1, |rack| {
        plant(rack, &["top/secret/a", "top/cache/a", "top/disk/a", "outside/file"]);
        chmod(rack.path("top/secret"), 0);
        mount_memory(&rack.path("h1/top/disk"), "size=1m");
        fs::create_dir_all(rack.path("h1/top/old/bound")).unwrap();
        let (from, onto) = (rack.path("outside"), rack.path("h1/top/old/bound"));
        mount(Some(&from), &onto, None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
        plant(rack, &["h1/top/secret/b", "h1/top/cache", "h1/top/disk/b", "h1/top/b.log"]);
        plant(rack, &["h1/top/old/c.log", "h1/top/old/goes"]);

        let words =
            "send --json --to h1 --delete --skip-unreadable --exclude *.log --exclude cache/ top";
        let _receiver = rack.recv(1, "");
        let sent = rack.start_unprivileged(0, Keep::NetRaw, words).ends_with(3);
        sent.remarks("\"deleted top/old/goes\"").remarks("keeps out of: top/disk and 1 more");
        assert_eq!(
            names_under(&rack.path("h1/top")).join(" "),
            "b.log cache disk disk/a disk/b old old/bound old/bound/file old/c.log secret secret/b"
        );
    });
}

#[test]
fn nothing_goes_unless_the_rest_has_arrived() {
    rack::test(1, |rack| {
        plant(rack, &["h1/top/stray", "h1/top/image/was a folder"]);
        rack.write_noise("top/image", 16 * MIB);
        let receiver = rack.recv(1, "");
        let sender = rack.send("--to h1 --delete --max-rate 20mbit top");
        rack::eventually("data flows", || rack.bytes_on_the_wire() > MIB);
        sender.signal(Signal::SIGINT);
        all_end_with([sender, receiver], 1);
        assert!(rack.path("h1/top/stray").exists() && rack.path("h1/top/image").is_dir());
        rack.cast("top", "--delete");
    });
}

#[test]
fn a_folder_and_a_link_may_trade_places_unless_something_excluded_would_go() {
    rack::test(2, |rack| {
        plant(rack, &["top/usr/lib/a", "top/data/b", "outside/file", "h1/top/lib/c.log"]);
        symlink("usr/lib", rack.path("top/lib")).unwrap();
        symlink(rack.path("outside"), rack.path("h1/top/data")).unwrap();
        let _receiver = rack.recv(1, "");
        let refused = rack.send("--to h1 --delete --exclude *.log top").ends_with(1);
        refused.blames("h1", "top/lib is of another type");
        assert!(rack.path("h1/top/lib/c.log").exists());

        let sharing = [1, 2].map(|host| rack.start(host, "recv h1"));
        rack.send("--to h1,h2 --delete top").ends_with(0);
        all_end_with(sharing, 0);
        assert_eq!(names_under(&rack.path("h1/top")), names_under(&rack.path("top")));
        assert!(rack.path("h1/top/lib").is_symlink());
        assert_eq!(names_under(&rack.path("outside")), ["file"]);
    });
}

#[test]
fn with_contents_dir_is_the_tree_but_an_empty_source_never_empties_it() {
    rack::test(1, |rack| {
        plant(rack, &["top/a", "h1/stray/b"]);
        fs::create_dir(rack.path("unmounted")).unwrap();
        rack.send("--to h1 --delete --contents unmounted").ends_with(1).said("nothing to send");
        all_end_with([rack.recv(1, ""), rack.send("--to h1 --delete --contents top")], 0);
        assert_eq!(names_under(&rack.path("h1")), ["a"]);
    });
}

#[test]
fn a_service_deletes_only_if_it_was_started_with_consent() {
    rack::test(2, |rack| {
        plant(rack, &["top/a", "h1/top/stray", "h2/top/stray"]);
        let _services =
            [rack.recv(1, "--keep-running"), rack.recv(2, "--keep-running --allow-delete")];
        rack.send("--to h1,h2 --delete top").ends_with(3).blames("h1", "--allow-delete");
        assert_eq!(names_under(&rack.path("h1/top")), ["stray"]);
        rack.assert_has(2, "top");
    });
}

#[test]
fn a_receiver_whose_dir_holds_the_source_does_not_delete_what_is_new_there() {
    rack::test(2, |rack| {
        plant(rack, &["top/sub/a"]);
        let _first = rack.recv(1, "");
        let sender = rack.send("--to h1,h2 --max-wait 10min --delete top");
        rack.await_staged(1, 0);
        plant(rack, &["top/sub/written after the scan"]);
        let _second = rack.start(2, "recv .");
        sender.ends_with(1).said("top/sub changed while");
        assert!(rack.path("top/sub/written after the scan").exists());
    });
}

#[test]
fn a_source_below_the_destination_stays_with_all_that_is_beside_it() {
    rack::test(1, |rack| {
        plant(
            rack,
            &["h1/app/build/a", "h1/app/build/b.log", "h1/app/stray", "h1/app/data/unsent"],
        );
        plant(rack, &["h1/app/data/linked", "h1/app/old/.rcp-cast-0123456789abcdef"]);
        symlink("../data/linked", rack.path("h1/app/build/link")).unwrap();
        let _receiver = rack.recv(1, "");
        let sent =
            rack.send("--to h1 --delete --follow-links --exclude *.log --as app h1/app/build");
        sent.ends_with(0).remarks("source seems to be there").remarks("another receiver");
        assert_eq!(
            names_under(&rack.path("h1/app")).join(" "),
            "a build build/a build/b.log build/link data data/linked data/unsent link old \
             old/.rcp-cast-0123456789abcdef"
        );
    });
}

#[test]
fn a_followed_link_to_a_folder_is_excluded_as_one() {
    rack::test(1, |rack| {
        plant(rack, &["top/a", "outside/b", "h1/top/cache/mine"]);
        symlink("../outside", rack.path("top/cache")).unwrap();
        let sender = rack.send("--to h1 --delete --follow-links --exclude cache/ top");
        all_end_with([rack.recv(1, ""), sender], 0);
        assert_eq!(names_under(&rack.path("h1/top")), ["a", "cache", "cache/mine"]);
    });
}

#[test]
fn a_dry_run_fails_where_the_top_of_a_tree_is_in_the_way() {
    rack::test(1, |rack| {
        plant(rack, &["top/a", "h1/top"]);
        let _receiver = rack.recv(1, "");
        rack.send("--to h1 --delete --dry-run top").ends_with(1).blames("h1", "another type");
    });
}
