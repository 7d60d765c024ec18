//! `push`, through a stand-in for ssh and through a real sshd.

use std::fs;
use std::process::Command;

use nix::sys::signal::Signal;
use rcp_sys::lab::{Ip, Lab};

use crate::files::{chmod, snapshot};
use crate::rack::{self, MIB, RCP_CAST, Rack, Running, eventually, mount_memory};

/// Writes `rsh`, which runs a script on a host, in that host's home and with none of our
/// variables. The hosts are entered through the processes returned.
fn install_remote_shell(rack: &Rack, hosts: usize) -> Vec<Running> {
    let script = r#"#!/bin/sh
        test -e "$1.pid" || { echo "rsh: no route to $1" >&2; exit 255; }
        echo "$2" > "$1.script"; pid=$(cat "$1.pid"); cd "$1"
        exec nsenter --target "$pid" --net --uts env -i PATH=/usr/bin:/bin sh -c "$2""#;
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

fn push(rack: &Rack, words: &str) -> Running {
    let mut command = rack.command(0, &format!("push --json {words}"));
    command.env_remove("RCP_KEY_FILE");
    Running::start(command)
}

/// The lab has its own process ids, so these are all this test's.
fn receivers_alive() -> usize {
    let processes = fs::read_dir("/proc").unwrap().flatten();
    let commands = processes.filter_map(|process| fs::read(process.path().join("cmdline")).ok());
    commands.filter(|command| command.starts_with(b"rcp-cast\0recv")).count()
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

#[test]
#[ignore = "needs root"]
fn push_works_through_a_real_sshd() {
    rack::test_on(Lab::switch(4).ip(Ip::V4), |rack| {
        for key in ["host", "user"] {
            let made = Command::new("ssh-keygen")
                .args(["-qted25519", "-N", "", "-f"])
                .arg(rack.path(key))
                .status();
            assert!(made.unwrap().success());
        }
        mount_memory("/run".as_ref(), "mode=755");
        fs::create_dir("/run/sshd").unwrap();
        let scratch = rack.path("").display().to_string();
        rack.write(
            "sshd.conf",
            format!(
                "HostKey {scratch}host\nAuthorizedKeysFile {scratch}user.pub\nStrictModes no\n"
            ),
        );
        let _servers = [1, 2].map(|host| {
            // Each node sees its own folder under one path.
            let serve = format!("mkdir -p h{host} in && mount --bind h{host} in && exec /usr/sbin/sshd -Def sshd.conf");
            let mut command = rack.host(host).command("unshare");
            command.args(["--mount", "sh", "-c", &serve]).current_dir(&scratch);
            let server = Running::start(command);
            server.await_saying("Server listening");
            server
        });
        let mut config =
            String::from("IdentityFile user\nStrictHostKeyChecking no\nUserKnownHostsFile known\n");
        for host in 1..=3 {
            config += &format!("Host alias{host}\nHostName {}\n", rack.host(host).ipv4());
        }
        rack.write("ssh.conf", config);
        rack.write_noise("top/file", 8 * MIB);

        let pushed =
            push(rack, &format!("--rsh 'ssh -F ssh.conf' top root@alias[1-3]:{scratch}in"));
        assert_eq!(
            pushed.ends_with(3).blames("alias3", "Connection refused").served(),
            ["alias1", "alias2"]
        );
        (1..=2).for_each(|host| rack.assert_has(host, "top"));
        assert_eq!(receivers_alive(), 0);
    });
}
