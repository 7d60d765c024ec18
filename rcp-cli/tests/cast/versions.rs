//! Trees as they are deployed, and then their next versions, to 8 nodes on a lossy network.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use rcp_sys::lab::{Direction, Ip, Lab};

use crate::files::{noise, run};
use crate::rack::{self, MIB, Rack, all_end_with};

const TREES: [&str; 3] = ["hub", "env", "root"];
const WEIGHTS_BYTES: usize = 8 * MIB;

fn link(rack: &Rack, path: &str, target: &str) {
    fs::create_dir_all(rack.path(path).parent().unwrap()).unwrap();
    symlink(target, rack.path(path)).unwrap();
}

fn add_snapshot(rack: &Rack, revision: &str, blob: &str) {
    link(rack, &format!("hub/snapshots/{revision}/model.bin"), "../../blobs/weights");
    link(rack, &format!("hub/snapshots/{revision}/config.json"), &format!("../../blobs/{blob}"));
    rack.write(&format!("hub/blobs/{blob}"), revision);
    rack.write("hub/refs/main", revision);
}

fn plant(rack: &Rack) {
    rack.write_noise("hub/blobs/weights", WEIGHTS_BYTES);
    add_snapshot(rack, "first", "c1");
    run(Command::new("python3").args(["-m", "venv"]).arg(rack.path("env")));
    rack.write_noise("root/usr/lib/libc.so.6", 4 * MIB);
    rack.write("root/usr/bin/mawk", "program");
    link(rack, "root/lib", "usr/lib");
    link(rack, "root/etc/alternatives/awk", "/usr/bin/mawk");
    link(rack, "root/usr/bin/awk", "/etc/alternatives/awk");
    link(rack, "root/dev/fd", "/proc/self/fd");
}

fn change(rack: &Rack) {
    add_snapshot(rack, "second", "c2");
    fs::remove_dir_all(rack.path("hub/snapshots/first")).unwrap();
    fs::remove_file(rack.path("env/bin/pip")).unwrap();
    rack.write("env/bin/tool", "#!/bin/sh");
    let library = "root/usr/lib/libc.so.6";
    rack.write(library, [noise("patch", 999), rack.read(library)].concat());
}

fn deploy_twice(has_multicast: bool) {
    rack::test_on(Lab::switch(9).ip(Ip::V4), |rack| {
        for host in (0..=8).map(|host| rack.host(host)) {
            host.set_multicast_filtered(!has_multicast).unwrap();
            host.set_loss(Direction::ToHost, 0.01).unwrap();
        }
        let to = Vec::from_iter((1..=8).map(|host| rack.host(host).ipv4().to_string())).join(",");
        let deploy = || {
            let receivers = rack.receivers(1..=8, "");
            let sent = rack.send(&format!("--to {to} --delete {}", TREES.join(" "))).ends_with(0);
            all_end_with(receivers, 0);
            (1..=8).for_each(|host| TREES.iter().for_each(|tree| rack.assert_has(host, tree)));
            sent
        };
        plant(rack);
        assert_eq!(deploy().json()["travel"] == "relay", !has_multicast);
        change(rack);
        assert!(deploy().number("bytes") < MIB);
    });
}

#[test]
#[ignore = "needs python3-venv"]
fn reach_everyone_by_multicast() {
    deploy_twice(true);
}

#[test]
#[ignore = "needs python3-venv"]
fn reach_everyone_by_relay() {
    deploy_twice(false);
}
