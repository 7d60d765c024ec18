//! A copy is never more open than its source.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown, symlink};
use std::path::Path;

use nix::mount::{MsFlags, mount};
use nix::sys::stat::Mode;
use nix::unistd::mkfifo;
use rcp_sys::lab::Keep;

use crate::files::{chmod, on_disk, snapshot, xattrs};
use crate::rack::{self, Ended, MIB, Rack, all_end_with, eventually};

pub const ACCESS: &str = "system.posix_acl_access";
pub const DEFAULT: &str = "system.posix_acl_default";
const CAPABILITY: &str = "security.capability";

/// Mode 600 after `setfacl -m u:0:rw`. Without root, 0 is the only id that the lab has.
const ONE_MORE_USER: &str = "u::6 u:0:6 g::0 m::6 o::0";
const ALL_BUT_ONE_USER: &str = "u::6 u:0:0 g::4 m::4 o::4";
const OPEN_FOLDER: &str = "u::7 u:0:7 g::5 m::7 o::5";

/// Takes entries as `setfacl` does, but with the rights as a digit.
pub fn set_acl(path: &Path, name: &str, entries: &str) {
    let mut acl = 2u32.to_le_bytes().to_vec();
    for entry in entries.split(' ') {
        let [kind, id, rights] = entry.split(':').collect::<Vec<_>>()[..] else {
            panic!("{entry}")
        };
        let tag: u16 = match (kind, id) {
            ("u", "") => 1,
            ("u", _) => 2,
            ("g", "") => 4,
            ("g", _) => 8,
            ("m", _) => 16,
            _ => 32,
        };
        acl.extend([tag, rights.parse().unwrap()].map(u16::to_le_bytes).as_flattened());
        acl.extend(id.parse().unwrap_or(u32::MAX).to_le_bytes());
    }
    xattr::set(path, name, &acl).unwrap();
}

fn mode(rack: &Rack, path: &str) -> u32 {
    fs::metadata(rack.path(path)).unwrap().mode() & 0o7777
}

fn cast_with(rack: &Rack, flags: &str) -> Ended {
    all_end_with([rack.recv(1, flags), rack.send("--to h1 top")], 0).remove(1)
}

fn plant_acls(rack: &Rack) {
    for name in ["plain", "shared", "denied", "sub/inner"] {
        rack.write_noise(&format!("top/{name}"), 100);
    }
    mkfifo(&rack.path("top/fifo"), Mode::S_IRWXU).unwrap();
    set_acl(&rack.path("top/shared"), ACCESS, ONE_MORE_USER);
    set_acl(&rack.path("top/fifo"), ACCESS, ONE_MORE_USER);
    set_acl(&rack.path("top/denied"), ACCESS, ALL_BUT_ONE_USER);
    set_acl(&rack.path("top/sub"), ACCESS, "u::7 g::0 g:0:5 m::5 o::0");
    set_acl(&rack.path("top/sub"), DEFAULT, OPEN_FOLDER);
}

#[test]
fn acls_arrive_and_follow_the_source_without_sending_data_again() {
    rack::test(1, |rack| {
        plant_acls(rack);
        rack.cast("top", "");
        // The mode stays as it is in each of these.
        xattr::remove(rack.path("top/shared"), ACCESS).unwrap();
        xattr::remove(rack.path("top/fifo"), ACCESS).unwrap();
        xattr::remove(rack.path("top/sub"), DEFAULT).unwrap();
        set_acl(&rack.path("top/plain"), ACCESS, ALL_BUT_ONE_USER);
        set_acl(&rack.path("top/denied"), ACCESS, "u::6 g::4 g:0:0 m::4 o::4");
        assert_eq!(rack.cast("top", "").number("bytes"), 0);
    });
}

#[test]
fn the_acl_of_a_followed_links_target_arrives() {
    rack::test(1, |rack| {
        rack.write("blob", "secret");
        set_acl(&rack.path("blob"), ACCESS, ONE_MORE_USER);
        fs::create_dir(rack.path("top")).unwrap();
        symlink("../blob", rack.path("top/inner")).unwrap();
        symlink("blob", rack.path("named")).unwrap();
        for (words, copy) in [("--follow-links top", "h1/top/inner"), ("named", "h1/named")] {
            all_end_with([rack.recv(1, ""), rack.send(&format!("--to h1 {words}"))], 0);
            assert_eq!(xattrs(&rack.path(copy)), xattrs(&rack.path("blob")));
        }
    });
}

#[test]
fn nothing_is_inherited_from_a_default_acl_at_the_receiver() {
    rack::test(1, |rack| {
        rack.write("top/sub/file", "text");
        fs::create_dir(rack.path("h1")).unwrap();
        set_acl(&rack.path("h1"), DEFAULT, OPEN_FOLDER);
        rack.cast("top", "");

        rack.write("top/sub/new", "text");
        rack.write("top/sub/deeper/new", "text");
        mkfifo(&rack.path("top/sub/fifo"), Mode::S_IRWXU).unwrap();
        ["top/sub", "h1/top/sub"]
            .iter()
            .for_each(|it| set_acl(&rack.path(it), DEFAULT, OPEN_FOLDER));
        rack.cast("top", "");
    });
}

#[test]
fn where_acls_cannot_be_kept_the_mode_is_narrowed_and_that_is_said() {
    rack::test(1, |rack| {
        plant_acls(rack);
        fs::create_dir(rack.path("h1")).unwrap();
        mount(Some("plain"), &rack.path("h1"), Some("ramfs"), MsFlags::empty(), None::<&str>)
            .unwrap();
        // This copy has the mask for its group's rights.
        rack.write("h1/top/shared", "");
        fs::copy(rack.path("top/shared"), rack.path("h1/top/shared")).unwrap();
        for _ in ["new", "there already"] {
            let sent = cast_with(rack, "");
            let modes =
                ["shared", "fifo", "denied", "sub"].map(|it| mode(rack, &format!("h1/top/{it}")));
            assert_eq!(modes, [0o600, 0o600, 0o600, 0o700]);
            assert_eq!(mode(rack, "h1/top/plain"), mode(rack, "top/plain"));
            sent.remarks("modes narrowed in place of ACLs").remarks("default ACLs left out");
        }
    });
}

#[test]
fn extended_attributes_arrive_on_read_only_files_without_privileges() {
    rack::test(1, |rack| {
        // tmpfs has these only since Linux 6.6.
        let disk = on_disk();
        let (top, dir) = (disk.path().join("top"), disk.path().join("in"));
        fs::create_dir(&top).unwrap();
        fs::write(top.join("file"), "text").unwrap();
        for attributes in
            [[("user.a", &b"\0\xff"[..]), ("user.b", b"")], [("user.a", b"new"), ("user.c", b"c")]]
        {
            for path in [top.join("file"), top.clone()] {
                xattrs(&path).keys().for_each(|name| xattr::remove(&path, name).unwrap());
                attributes.iter().for_each(|(name, value)| xattr::set(&path, name, value).unwrap());
                chmod(path, 0o555);
            }
            let receiver =
                rack.start_unprivileged(1, Keep::NetRaw, &format!("recv '{}'", dir.display()));
            all_end_with([rack.send(&format!("--to h1 '{}'", top.display())), receiver], 0);
            assert_eq!(snapshot(&dir.join("top")), snapshot(&top));
        }
    });
}

#[test]
fn capabilities_arrive_only_with_special_files_and_stale_ones_go() {
    rack::test(1, |rack| {
        let net_raw = [0x0200_0001u32, 1 << 13, 0, 0, 0].map(u32::to_le_bytes);
        rack.write("top/ping", "program");
        xattr::set(rack.path("top/ping"), CAPABILITY, net_raw.as_flattened()).unwrap();
        let sent = cast_with(rack, "");
        assert!(xattrs(&rack.path("h1/top/ping")).is_empty());
        sent.remarks("for want of --special-files: top/ping");

        cast_with(rack, "--special-files --owners");
        rack.assert_has(1, "top");
        xattr::remove(rack.path("top/ping"), CAPABILITY).unwrap();
        rack.cast("top", "");
    });
}

#[test]
fn folders_inherit_the_set_gid_bit_and_keep_it() {
    rack::test(1, |rack| {
        rack.write("top/sub/file", "text");
        ["top", "top/sub"].iter().for_each(|folder| chmod(rack.path(folder), 0o750));
        fs::create_dir(rack.path("h1")).unwrap();
        chmod(rack.path("h1"), 0o2775);
        for flags in ["", "", "--special-files"] {
            rack.write("top/sub/file", format!("changed for {flags}"));
            cast_with(rack, flags);
            assert_eq!([mode(rack, "h1/top"), mode(rack, "h1/top/sub")], [0o2750; 2]);
            assert_eq!(mode(rack, "h1/top/sub/file"), mode(rack, "top/sub/file"));
        }
    });
}

#[test]
fn a_folder_that_guards_its_files_is_closed_before_they_are_staged() {
    rack::test(1, |rack| {
        rack.write("top/a secret", "readable, but for the folder");
        rack.write_noise("top/long", 16 * MIB);
        chmod(rack.path("top"), 0o700);
        fs::create_dir_all(rack.path("h1/top")).unwrap();
        chmod(rack.path("h1/top"), 0o755);
        let _both = [rack.recv(1, ""), rack.send("--to h1 --max-rate 10mbit top")];
        eventually("a file is staged", || rack.path("h1/top").read_dir().unwrap().count() > 0);
        assert_eq!(mode(rack, "h1/top"), 0o700);
    });
}

#[test]
#[ignore = "needs root"]
fn a_set_id_program_does_not_come_to_lend_the_receivers_rights() {
    rack::test(1, |rack| {
        rack.write("top/game", "program");
        chown(rack.path("top/game"), Some(1234), Some(5678)).unwrap();
        chmod(rack.path("top/game"), 0o6755);
        let sent = cast_with(rack, "--special-files");
        assert_eq!(mode(rack, "h1/top/game"), 0o755);
        sent.remarks("for want of --owners");
    });
}
