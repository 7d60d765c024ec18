//! `push`, through a stand-in for ssh and through a real sshd.

use std::fs;
use std::process::Command;

use nix::sys::signal::Signal;
use rcp_sys::lab::{Ip, Lab};

use crate::files::{chmod, run, snapshot};
use crate::rack::{self, MIB, RCP_CAST, Rack, Running, eventually, mount_memory};

/// Writes `rsh`, which runs a script on a host, in that host's home and with none of our
/// variables, after `HOST.prepare` if there is one. The hosts are entered through the processes returned.
pub fn install_remote_shell(rack: &Rack, hosts: usize) -> Vec<Running> {
    let script = r#"#!/bin/sh
        test -e "$1.pid" || { echo "rsh: no route to $1" >&2; exit 255; }
        echo "$2" > "$1.script"; pid=$(cat "$1.pid"); prepare=$(cat "$1.prepare" 2>/dev/null); cd "$1"
        exec nsenter --target "$pid" --net --uts unshare --mount \
            env -i "HOME=$PWD" PATH=/usr/bin:/bin sh -c "${prepare:-:}; $2""#;
    rack.write("rsh", script);
    chmod(rack.path("rsh"), 0o755);
    let anchor = |host| {
        let anchor = Running::start(rack.host(host).command("cat"));
        rack.write(&format!("h{host}.pid"), anchor.id().to_string());
        fs::create_dir_all(rack.path(format!("h{host}"))).unwrap();
        anchor
    };
    (1..=hosts).map(anchor).collect()
}

pub fn push(rack: &Rack, words: &str) -> Running {
    let mut command = rack.command(0, &format!("push --json {words}"));
    command.env_remove("RCP_KEY_FILE");
    Running::start(command)
}

/// The lab has its own process ids, so these are all this test's.
fn receivers_alive() -> usize {
    let processes = fs::read_dir("/proc").unwrap().flatten();
    let commands = processes.filter_map(|process| fs::read(process.path().join("cmdline")).ok());
    commands.filter(|command| command.split(|byte| *byte == 0).nth(1) == Some(b"recv")).count()
}

#[test]
fn push_needs_no_key_and_no_receiver_and_dir_stays_text() {
    rack::test(2, |rack| {
        let _anchors = install_remote_shell(rack, 2);
        rack.write_noise("top/file", MIB);
        let dir = "-it's $(touch pwned); `a` \"b\"";
        push(
            rack,
            &format!("--rsh ./rsh top {}", shlex::try_quote(&format!("h[1-2]:{dir}")).unwrap()),
        )
        .ends_with(0);
        for home in ["h1", "h2"].map(|host| rack.path(host)) {
            assert_eq!(snapshot(&home.join(dir).join("top")), snapshot(&rack.path("top")));
            assert_eq!(home.read_dir().unwrap().count(), 1);
        }
        assert_eq!(receivers_alive(), 0);
    });
}

#[test]
fn a_commands_output_is_pushed_onto_a_device_and_force_travels() {
    rack::test(1, |rack| {
        let _anchors = install_remote_shell(rack, 1);
        rack.write("image", b"QFI\xfb");
        rack.write("h1/disk", "12345");
        let push = |flags| push(rack, &format!("--rsh ./rsh --device {flags} h1:disk"));
        push("--exec 'cat image'").ends_with(1).blames("h1", "qcow2");
        push("--force --exec 'cat gone'").ends_with(1).blames("h1", "`cat gone` failed");
        assert_eq!(rack.read("h1/disk"), b"12345");
        push("--force --exec 'cat image'").ends_with(0);
        assert_eq!(rack.read("h1/disk"), b"QFI\xfb5");
    });
}

#[test]
fn every_node_is_checked_before_anything_is_sent() {
    rack::test(2, |rack| {
        mount_memory(&rack.path("h2"), "size=1m");
        let _anchors = install_remote_shell(rack, 2);
        rack.write_noise("image", 2 * MIB);
        let push =
            |flags| push(rack, &format!("--rsh ./rsh --max-wait 10min {flags} image h[1-3]:"));

        let strict = push("--min-receivers 3").ends_with(1);
        strict.blames("h2", "not enough space").blames("h3", "rsh: no route to h3");
        assert!(rack.bytes_on_the_wire() < MIB && rack.path("h1").read_dir().unwrap().count() == 0);
        push("--remote-command /no/rcp-cast").ends_with(1).blames("h1", "/no/rcp-cast");
        assert_eq!(push("").ends_with(3).served(), ["h1"]);
        rack.assert_has(1, "image");
    });
}

#[test]
fn settings_travel_from_flags_and_from_the_environment() {
    rack::test_on(Lab::switch(2).ip(Ip::V4), |rack| {
        let _anchors = install_remote_shell(rack, 1);
        rack.write_noise("image", MIB);
        let mut command = rack.command(0, "push --rsh ./rsh --interface 198.18.0.0/24 image h1:");
        command.env("RCP_LINK", "udp");
        Running::start(command).ends_with(0);
        rack.assert_has(1, "image");
        let script = String::from_utf8(rack.read("h1.script")).unwrap();
        assert!(script.contains("198.18.0.0/24") && !script.contains("key"), "{script}");
    });
}

#[test]
fn settings_outlast_a_remote_command_that_clears_the_environment_as_sudo_does() {
    rack::test(1, |rack| {
        let _anchors = install_remote_shell(rack, 1);
        rack.write_noise("image", MIB);
        for (flag, variable) in [("", "88b7"), ("--ether-type 0x88b8", "88b7"), ("", "")] {
            let words = format!("push --rsh ./rsh --remote-command 'env -i {RCP_CAST}' {flag}");
            let mut command = rack.command(0, &format!("{words} image h1:"));
            command.env("RCP_ETHER_TYPE", variable).env("RCP_PEER_TIMEOUT", "47s");
            Running::start(command).ends_with(0);
            let script = String::from_utf8(rack.read("h1.script")).unwrap();
            assert!(script.contains("--peer-timeout=47s"), "{script}");
        }
        rack.assert_has(1, "image");
    });
}

#[test]
fn no_receiver_outlives_push_and_a_second_push_resumes() {
    rack::test(1, |rack| {
        let _anchors = install_remote_shell(rack, 1);
        rack.write_noise("image", 16 * MIB);
        for (signal, staged) in [(Signal::SIGTERM, MIB), (Signal::SIGKILL, 4 * MIB)] {
            let pusher = push(rack, "--rsh ./rsh --max-rate 20mbit --peer-timeout 10min image h1:");
            rack.await_staged(1, staged);
            assert_eq!(receivers_alive(), 1);
            pusher.signal(signal);
            eventually("the receiver ends", || receivers_alive() == 0);
        }
        assert!(push(rack, "--rsh ./rsh image h1:").ends_with(0).number("bytes") <= 12 * MIB);
        rack.assert_has(1, "image");
    });
}

/// Starts an sshd with default limits on each of these hosts, and writes `ssh.conf` for them.
fn start_sshds(rack: &Rack, hosts: &[usize], aliases: &str) -> Vec<Running> {
    for key in ["host", "user"] {
        run(Command::new("ssh-keygen").args(["-qted25519", "-N", "", "-f"]).arg(rack.path(key)));
    }
    mount_memory("/run".as_ref(), "mode=755");
    fs::create_dir("/run/sshd").unwrap();
    let scratch = rack.path("").display().to_string();
    let keys = format!("HostKey {scratch}host\nAuthorizedKeysFile {scratch}user.pub\n");
    rack.write("sshd.conf", keys + "StrictModes no\n");
    let common = "User root\nIdentityFile user\nStrictHostKeyChecking no\nUserKnownHostsFile known\n\
                  KexAlgorithms curve25519-sha256\n";
    rack.write("ssh.conf", format!("{common}{aliases}"));
    let start = |&host: &usize| {
        // Each node sees its own folder under one path.
        let serve = format!(
            "mkdir -p h{host} in && mount --bind h{host} in && exec /usr/sbin/sshd -Def sshd.conf"
        );
        let mut command = rack.host(host).command("unshare");
        command.args(["--mount", "sh", "-c", &serve]).current_dir(&scratch);
        let server = Running::start(command);
        server.await_saying("Server listening");
        server
    };
    hosts.iter().map(start).collect()
}

#[test]
#[ignore = "needs root"]
fn push_works_through_a_real_sshd() {
    rack::test_on(Lab::switch(4).ip(Ip::V4), |rack| {
        let alias = |host| format!("Host alias{host}\nHostName {}\n", rack.host(host).ipv4());
        let _servers = start_sshds(rack, &[1, 2], &[1, 2, 3].map(alias).concat());
        rack.write_noise("top/file", 8 * MIB);
        let dir = rack.path("in");
        let pushed =
            push(rack, &format!("--rsh 'ssh -F ssh.conf' top alias[1-3]:{}", dir.display()));
        assert_eq!(
            pushed.ends_with(3).blames("alias3", "Connection refused").served(),
            ["alias1", "alias2"]
        );
        (1..=2).for_each(|host| rack.assert_has(host, "top"));
        assert_eq!(receivers_alive(), 0);
    });
}

#[test]
#[ignore = "needs root"]
fn forty_nodes_are_reached_through_a_default_sshd_as_jump_host() {
    rack::test_on(Lab::switch(42).ip(Ip::V4), |rack| {
        let alias = |host| format!("Host n{host}\nHostName {}\n", rack.host(host).ipv4());
        let aliases = (1..=41).map(alias).collect::<String>() + "Host !n41 *\nProxyJump n41\n";
        let _servers = start_sshds(rack, &Vec::from_iter(1..=41), &aliases);
        rack.write("file", "text");
        let dir = rack.path("in");
        push(rack, &format!("--rsh 'ssh -F ssh.conf' file n[1-40]:{}", dir.display())).ends_with(0);
        (1..=40).for_each(|host| rack.assert_has(host, "file"));
    });
}
