//! Each kind of silence, and what `rcp-ctl doctor` makes of it.

use std::fs;
use std::process::{Command, Output};

use rcp_sys::lab::Direction::{FromHost, ToHost};
use rcp_sys::lab::{self, Host, Ip, Keep, Lab};
use rcp_sys::{Config, Key, LinkKind, RcpSocket};
use serde_json::Value;

use crate::support::{CTL, Running, assert_fails, command, eventually, serve, succeeded};

const CAST: &str = env!("CARGO_BIN_EXE_rcp-cast");
/// A host that replies ends the wait, so it can be as long as a loaded machine needs.
const PATIENT: &str = "--wait 60s";

struct Visit {
    code: i32,
    report: Value,
}

fn doctor(host: &Host, words: &str) -> Visit {
    let wait = if words.contains("--wait") { "" } else { "--wait 2s" };
    command(host, CTL, &format!("doctor --json {wait} {words}")).output().unwrap().into()
}

impl From<Output> for Visit {
    fn from(output: Output) -> Self {
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(report["ok"], output.status.success());
        Self { code: output.status.code().unwrap(), report }
    }
}

impl Visit {
    /// Asserts the verdict of a check in the list at `pointer`, and what its words include.
    #[track_caller]
    fn assert(&self, pointer: &str, check: &str, verdict: &str, phrases: &[&str]) {
        let checks = self.report.pointer(pointer).and_then(Value::as_array);
        let found = checks.and_then(|checks| checks.iter().find(|it| it["check"] == check));
        let found = found.unwrap_or_else(|| panic!("no {check} in {:#}", self.report));
        assert_eq!(found["verdict"], verdict, "{:#}", self.report);
        assert_eq!(found["remedy"].is_string(), verdict != "ok", "{found}");
        for phrase in phrases {
            assert!(found.to_string().contains(phrase), "no {phrase:?} in {found}");
        }
    }

    #[track_caller]
    fn assert_here(&self, check: &str, verdict: &str, phrases: &[&str]) {
        self.assert("/checks", check, verdict, phrases);
    }

    #[track_caller]
    fn assert_host(&self, host: usize, check: &str, verdict: &str, phrases: &[&str]) {
        self.assert(&format!("/hosts/{host}/checks"), check, verdict, phrases);
    }

    /// Asserts that of all the checks of the only host, just this one has failed.
    #[track_caller]
    fn assert_diagnosis(&self, check: &str, phrases: &[&str]) {
        self.assert_host(0, check, "failed", phrases);
        let checks = self.report["hosts"][0]["checks"].as_array().unwrap();
        assert_eq!(checks.iter().filter(|it| it["verdict"] == "failed").count(), 1, "{checks:?}");
        assert_eq!(self.code, 1);
    }
}

fn bind(host: &Host, address: &str, config: Config) -> RcpSocket {
    host.run(|| RcpSocket::bind_with(address, &config)).unwrap()
}

fn open() -> Config {
    Config::new().open()
}

fn echoes_answered(host: &Host) -> u64 {
    let listing = succeeded(&command(host, CTL, "stat --json").output().unwrap());
    listing["processes"][0]["echoes_answered"].as_u64().unwrap()
}

#[test]
fn a_server_and_a_receiver_pass_every_check_on_both_links() {
    lab::test(|| {
        // These interfaces filter multicast, so a process that had not joined would fail.
        let lab = Lab::switch(3).ip(Ip::V4).macvlan().build().unwrap();
        let folder = tempfile::tempdir().unwrap();
        let key = folder.path().join("key");
        Key::generate().write_new(&key).unwrap();
        for (link, frame) in [("packet", "1500 bytes"), ("udp", "1472 bytes")] {
            let flags = format!("--link {link} --key {}", key.display());
            let _server = serve(&lab[1], &flags);
            let recv = format!("recv {flags} {}", folder.path().display());
            let _receiver = Running(command(&lab[2], CAST, &recv).spawn().unwrap());

            let visit = doctor(&lab[0], &format!("{flags} {PATIENT} h1:7000 h[1-2]"));
            assert_eq!(visit.code, 0, "{:#}", visit.report);
            for check in ["key", "interface", "privileges", "xdp"] {
                visit.assert_here(check, "ok", &[]);
            }
            visit.assert_host(0, "port", "ok", &["7000"]);
            for host in 0..3 {
                visit.assert_host(host, "frame_size", "ok", &[frame]);
                for check in ["reach", "version", "key", "multicast"] {
                    visit.assert_host(host, check, "ok", &[]);
                }
            }
        }
    });
}

#[test]
fn a_host_behind_another_interface_is_found_there() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        lab[0].add_spare_cable(["spare0", "spare1"]).unwrap();
        let _server = serve(&lab[1], "");
        doctor(&lab[0], "-i spare0 h1")
            .assert_diagnosis("reach", &["wrong interface", "--interface eth0"]);

        let undecided = doctor(&lab[0], "h1");
        undecided.assert_here("interface", "failed", &["eth0", "spare0", "--interface"]);
        undecided.assert_diagnosis("reach", &["not tried"]);
    });
}

#[test]
fn a_host_on_the_other_link_is_found_there() {
    lab::test(|| {
        let lab = Lab::switch(3).ip(Ip::V4).build().unwrap();
        let _servers = [serve(&lab[1], "--link udp"), serve(&lab[2], "--link packet")];
        doctor(&lab[0], "h1:7000").assert_diagnosis("reach", &["other link", "--link udp"]);
        doctor(&lab[0], "--link udp h2")
            .assert_diagnosis("reach", &["other link", "--link packet"]);
    });
}

#[test]
fn an_empty_port_is_told_from_a_silent_host() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let _server = serve(&lab[1], "");
        let visit = doctor(&lab[0], "h1:7009");
        visit.assert_host(0, "reach", "ok", &["02:00:00:00:00:02"]);
        visit.assert_diagnosis("port", &["nobody is on port 7009"]);
    });
}

#[test]
fn a_port_is_checked_on_each_host_of_a_list() {
    lab::test(|| {
        let lab = Lab::switch(3).build().unwrap();
        let _servers = [serve(&lab[1], ""), serve(&lab[2], "--port 7001")];
        let visit = doctor(&lab[0], "h[1-2]:7000");
        visit.assert_host(0, "port", "ok", &[]);
        visit.assert_host(1, "port", "failed", &["nobody is on port 7000"]);
    });
}

#[test]
fn a_one_way_link_is_named_beside_an_empty_host_and_stat_tells_them_apart() {
    lab::test(|| {
        let lab = Lab::switch(2).build().unwrap();
        let assert_names_both = || {
            let phrases = ["cannot be told apart", "no RCP program", "one way", "rcp-ctl stat"];
            doctor(&lab[0], "--wait 200ms h1:7000").assert_diagnosis("reach", &phrases);
        };
        assert_names_both();

        let _server = serve(&lab[1], "");
        lab[1].set_loss(ToHost, 1.0).unwrap();
        assert_names_both();
        assert!(lab[1].dropped_frames().unwrap() > 0);
        assert_eq!(echoes_answered(&lab[1]), 0);

        lab[1].set_loss(FromHost, 1.0).unwrap();
        lab[1].set_loss(ToHost, 0.0).unwrap();
        assert_names_both();
        eventually(|| echoes_answered(&lab[1]) > 0);
    });
}

#[test]
fn a_link_that_passes_only_broadcast_is_named() {
    lab::test(|| {
        let lab = Lab::switch(2).relays([1]).build().unwrap();
        let _server = serve(&lab[1], "");
        lab[1].relay().set_filter(ToHost, |frame| frame[0] == 0xff);
        let visit = doctor(&lab[0], &format!("{PATIENT} h1:7000"));
        visit.assert_diagnosis("reach", &["nothing sent to [02:00:00:00:00:02]:7000 arrives"]);
    });
}

#[test]
fn the_one_port_that_filters_multicast_is_named() {
    lab::test(|| {
        let lab = Lab::switch(3).build().unwrap();
        let _servers = [serve(&lab[1], ""), serve(&lab[2], "")];
        lab[2].set_multicast_filtered(true).unwrap();
        let visit = doctor(&lab[0], &format!("{PATIENT} h1 h2"));
        assert!(lab[2].dropped_frames().unwrap() > 0);
        visit.assert_host(0, "multicast", "ok", &[]);
        visit.assert_host(1, "reach", "ok", &[]);
        visit.assert_host(1, "multicast", "failed", &["switch port"]);
        assert_eq!(visit.code, 3);
    });
}

#[test]
fn across_a_router_only_multicast_is_missed() {
    lab::test(|| {
        let lab = Lab::router(2).build().unwrap();
        let _server = serve(&lab[1], "--link udp");
        let (v4, v6) = (lab[1].ipv4(), lab[1].ipv6());
        let visit = doctor(&lab[0], &format!("{PATIENT} --link udp {v4} [{v6}]:7000 {v6}"));
        assert_eq!(visit.code, 0, "{:#}", visit.report);
        (0..3).for_each(|host| visit.assert_host(host, "multicast", "warning", &["router"]));
        doctor(&lab[0], &v4.to_string()).assert_diagnosis("reach", &["--link udp"]);
    });
}

#[test]
fn a_host_that_is_reached_by_ipv6_may_receive_multicast_by_ipv4() {
    lab::test(|| {
        let lab = Lab::switch(2).ip(Ip::Both).build().unwrap();
        let _server = serve(&lab[1], "--link udp");
        let visit = doctor(&lab[0], &format!("{PATIENT} --link udp {}", lab[1].ipv6()));
        visit.assert_host(0, "multicast", "ok", &[]);
    });
}

#[test]
fn each_mismatch_of_keys_is_named() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let folder = tempfile::tempdir().unwrap();
        let (key, file) = (Key::generate(), folder.path().join("key"));
        key.write_new(&file).unwrap();
        let keyed = |words| doctor(&lab[0], &format!("--key {} {words}", file.display()));

        let _colleague = serve(&lab[1], "");
        keyed("h1").assert_diagnosis("key", &["runs open"]);
        let _other = bind(&lab[1], ":7001", Config::new().key(Key::generate()));
        keyed("h1:7001").assert_diagnosis("key", &["another key"]);
        doctor(&lab[0], "h1:7001").assert_diagnosis("key", &["this end none"]);

        let _ours = bind(&lab[1], ":7002", Config::new().key(key));
        assert_eq!(keyed("--wait 60s h1:7002").code, 0);
    });
}

#[test]
fn another_version_is_named() {
    lab::test(|| {
        let lab = Lab::switch(2).relays([1]).build().unwrap();
        let _server = serve(&lab[1], "");
        for direction in [ToHost, FromHost] {
            lab[1].relay().set_filter(direction, |frame| {
                let (covered, checksum) = frame[14..].split_last_chunk_mut().unwrap();
                covered[1] = 1;
                *checksum = crc_fast::crc32_iscsi(covered).to_be_bytes();
                true
            });
        }
        doctor(&lab[0], "h1").assert_diagnosis("version", &["wire version 1", "same release"]);
    });
}

#[test]
fn both_ends_on_one_host_are_recognised() {
    lab::test(|| {
        let lab = Lab::pair().ip(Ip::V4).build().unwrap();
        doctor(&lab[0], "--wait 200ms h0:7000")
            .assert_diagnosis("reach", &["this host", "port 7000"]);

        let _server = serve(&lab[0], "--name twin");
        let visit = doctor(&lab[0], &format!("{PATIENT} h0:7000 h0 localhost:7000"));
        assert_eq!(visit.code, 0, "{:#}", visit.report);
        (0..3).for_each(|host| visit.assert_host(host, "reach", "ok", &["shared memory"]));
        doctor(&lab[0], "twin")
            .assert_diagnosis("reach", &["on this host", "connect to localhost:"]);

        let _udp = bind(&lab[0], ":7100", open().link(LinkKind::Udp));
        let visit = doctor(&lab[0], "h0:7100");
        visit.assert_diagnosis("reach", &["another interface or link", "localhost:7100"]);
    });
}

#[test]
fn a_stale_table_and_a_shared_name_are_named() {
    lab::test(|| {
        let lab = Lab::switch(4).names(["h0", "h1", "twin", "twin"]).build().unwrap();
        let _sockets = [1, 2, 3].map(|host| bind(&lab[host], ":7000", open()));
        let table = tempfile::NamedTempFile::new().unwrap();
        fs::write(&table, "02:00:00:00:00:99 h1\n").unwrap();
        let visit = doctor(&lab[0], &format!("--hosts {} h1", table.path().display()));
        visit.assert_diagnosis("reach", &["00:99]", "00:02]", "host table"]);

        // A claimant that is kept from running for long enough goes unnoticed.
        eventually(|| doctor(&lab[0], "twin").report.to_string().contains("claim this name"));
    });
}

#[test]
fn on_udp_two_addresses_of_a_host_are_told_from_two_hosts() {
    lab::test(|| {
        let lab = Lab::switch(4).ip(Ip::V4).names(["h0", "h1", "twin", "twin"]).build().unwrap();
        let udp = || open().link(LinkKind::Udp);
        let _sockets = [1, 2, 3].map(|host| bind(&lab[host], ":7000", udp()));
        lab[1].add_address("eth0", "198.18.0.77/24".parse().unwrap()).unwrap();
        let _confined = bind(&lab[1], "198.18.0.77:7001", udp());
        let visit = doctor(&lab[0], &format!("{PATIENT} --link udp h1:7001 h1"));
        visit.assert_host(0, "reach", "ok", &["198.18.0.77"]);
        visit.assert_host(1, "reach", "ok", &[]);

        let report = || doctor(&lab[0], "--link udp twin").report.to_string();
        eventually(|| report().contains("claim this name"));
    });
}

#[test]
fn a_narrow_port_is_measured_and_a_smaller_mtu_is_noted() {
    lab::test(|| {
        let lab = Lab::switch(3).mtu(9000).relays([1]).build().unwrap();
        lab[1].relay().set_filter(FromHost, |frame| frame.len() <= 14 + 4321);
        lab[2].set_mtu(1500).unwrap();
        let _servers = [serve(&lab[1], ""), serve(&lab[2], "")];
        let visit = doctor(&lab[0], &format!("{PATIENT} h1 h2"));
        visit.assert_host(0, "frame_size", "failed", &["take 9000", "only 4321 pass", "MTU"]);
        visit.assert_host(1, "frame_size", "warning", &["1500 bytes pass", "9000"]);
    });
}

#[test]
fn light_loss_is_not_taken_for_a_barrier() {
    lab::test(|| {
        let lab = Lab::switch(2).build().unwrap();
        let _server = serve(&lab[1], "");
        lab[1].set_loss(ToHost, 0.1).unwrap();
        eventually(|| {
            assert_eq!(doctor(&lab[0], &format!("{PATIENT} h1")).code, 0);
            lab[1].dropped_frames().unwrap() >= 5
        });
    });
}

#[test]
fn the_faults_of_this_host_come_with_their_commands() {
    lab::test(|| {
        let lab = Lab::switch(1).ip(Ip::V4).build().unwrap();
        let unprivileged = |script: &str| {
            Visit::from(lab[0].run(|| {
                lab::drop_privileges(Keep::Nothing).unwrap();
                Command::new("sh").args(["-c", script, CTL]).output().unwrap()
            }))
        };
        let visit = unprivileged("ulimit -n 99; $0 doctor --json --key /nowhere");
        visit.assert_here("privileges", "failed", &["setcap cap_net_raw+ep", "--link udp"]);
        visit.assert_here("key", "failed", &["/nowhere"]);
        visit.assert_here("limits", "warning", &["ulimit -n"]);
        assert_eq!(visit.code, 1);
        unprivileged("$0 doctor --json --open --link xdp").assert_here(
            "xdp",
            "failed",
            &["cap_bpf"],
        );
        assert_eq!(unprivileged("$0 doctor --json --open --link udp").code, 0);

        lab[0].set_carrier(false).unwrap();
        doctor(&lab[0], "").assert_here("interface", "failed", &["no carrier", "cable"]);
    });
}

#[test]
#[ignore = "needs root"]
fn xdp_is_rehearsed_or_attached_and_a_server_on_it_replies() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let _server = serve(&lab[1], "--link xdp");
        let visit = doctor(&lab[0], &format!("{PATIENT} h1:7000"));
        visit.assert_here("xdp", "ok", &["--link xdp attaches it"]);
        assert_eq!(visit.code, 0, "{:#}", visit.report);
        doctor(&lab[0], "--link xdp").assert_here("xdp", "ok", &["copy mode"]);
        doctor(&lab[1], "--link xdp").assert_here("xdp", "warning", &["already uses XDP"]);
    });
}

#[test]
#[ignore = "needs root"]
fn hosts_are_probed_through_xdp_unless_another_program_has_it() {
    lab::test(|| {
        let lab = Lab::switch(3).ip(Ip::V4).build().unwrap();
        let _servers = [serve(&lab[1], "--link xdp"), serve(&lab[2], "--link udp")];
        let visit = doctor(&lab[0], &format!("{PATIENT} --link xdp h1:7000"));
        visit.assert_host(0, "reach", "ok", &["replies on the xdp link"]);
        assert_eq!(visit.code, 0, "{:#}", visit.report);
        doctor(&lab[0], "--link xdp h2")
            .assert_diagnosis("reach", &["silent on the xdp link", "--link udp"]);

        let _rival = serve(&lab[0], "--link xdp");
        let visit = doctor(&lab[0], &format!("{PATIENT} --link xdp h1:7000"));
        visit.assert_here("xdp", "warning", &["already uses XDP"]);
        visit.assert_host(0, "reach", "ok", &["replies on the packet link"]);
    });
}

#[test]
#[ignore = "needs root"]
fn xdp_on_a_stacked_device_is_said_to_only_send() {
    lab::test(|| {
        let lab = Lab::switch(2).macvlan().build().unwrap();
        let _server = serve(&lab[1], "--link xdp");
        let visit = doctor(&lab[0], &format!("{PATIENT} --link xdp h1:7000"));
        visit.assert_here("xdp", "warning", &["only sends", "macvlan", "--link packet"]);
        assert_eq!(visit.code, 0, "{:#}", visit.report);
    });
}

#[test]
fn people_read_a_line_for_each_check_and_a_remedy_under_each_failure() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let run =
            |host: &str| command(&lab[0], CTL, "doctor --wait 50ms").arg(host).output().unwrap();
        let said = String::from_utf8(run("a\x1b:2J:1").stdout).unwrap();
        assert!(said.starts_with("this host\n  warn  key  "), "{said}");
        assert!(said.contains("  FAIL  reach  ") && said.contains("  remedy: "), "{said}");
        assert!(!said.contains('\x1b'));
        assert_fails(&run("node[3-1]"), 2, &["backwards"]);
    });
}
