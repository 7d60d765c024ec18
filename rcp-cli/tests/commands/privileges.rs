//! The error for a missing capability has the cause, and a remedy that works there. And the
//! commands are fit to be given one.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{env, fs};

use nix::mount::{MsFlags, mount};
use rcp_sys::lab::{self, Lab};
use serde_json::Value;

use crate::support::{BENCH, CAT, CTL, assert_fails, assert_succeeds};

const HOME: &str = "/mnt";
const INSTALLED: &str = "/usr/local/bin";
/// Starts a program with no capability, as an ordinary user would, though the lab has only root.
const AS_USER: &str = "setpriv --securebits +noroot";

/// Runs `case` on a host whose [`HOME`] is a file system of this kind.
fn with_home(kind: &'static str, flags: MsFlags, case: fn()) {
    lab::test(|| {
        Lab::pair().build().unwrap()[0].run(|| {
            mount_at(HOME, kind, flags);
            mount_at(INSTALLED, "tmpfs", MsFlags::empty());
            case();
        });
    });
}

fn mount_at(folder: &str, kind: &str, flags: MsFlags) {
    mount(Some(kind), folder, Some(kind), flags, None::<&str>).unwrap();
}

fn copy_home(program: &str, name: &str) -> PathBuf {
    let copy = Path::new(HOME).join(name);
    fs::copy(program, &copy).unwrap();
    copy
}

fn shell(script: &str) -> Output {
    Command::new("sh").args(["-c", script]).env("RCP_OPEN", "1").output().unwrap()
}

/// Asserts what a command and the doctor say, and returns the doctor's remedy.
#[track_caller]
fn assert_diagnosis(launcher: &str, name: &str, phrases: &[&str]) -> String {
    let program = copy_home(CAT, name);
    let output = shell(&format!("{launcher} {} h1:7000", program.display()));
    assert_fails(&output, 1, &[&["CAP_NET_RAW", "--link udp"], phrases].concat());

    let finding = examine(launcher, &copy_home(CTL, name));
    let [cause, remedy] = ["detail", "remedy"].map(|field| finding[field].as_str().unwrap());
    assert_fails(&output, 1, &[&format!("{cause}; {remedy}")]);
    remedy.into()
}

/// What the doctor finds about its privileges.
fn examine(launcher: &str, doctor: &Path) -> Value {
    let output = shell(&format!("{launcher} {} doctor --json", doctor.display()));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let mut checks = report["checks"].as_array().unwrap().iter();
    checks.find(|check| check["check"] == "privileges").unwrap().clone()
}

/// Runs the remedy's first command, and asserts that `program` then has its capability.
#[track_caller]
fn assert_cures(remedy: &str, program: &Path) {
    assert_succeeds(&shell(&remedy.split('`').nth(1).unwrap().replace("sudo ", "")));
    assert_eq!(examine(AS_USER, program)["verdict"], "ok");
}

#[test]
#[ignore = "needs setpriv and setcap"]
fn where_setcap_works_it_is_the_remedy() {
    with_home("tmpfs", MsFlags::empty(), || {
        let remedy = assert_diagnosis(AS_USER, "rcp", &["`sudo setcap cap_net_raw+ep /mnt/rcp`"]);
        assert_cures(&remedy, Path::new("/mnt/rcp"));
    });
}

#[test]
#[ignore = "needs setpriv and setcap"]
fn a_program_on_a_nosuid_mount_is_to_be_copied() {
    with_home("tmpfs", MsFlags::MS_NOSUID, || {
        let remedy = assert_diagnosis(AS_USER, "rcp", &["nosuid"]);
        assert_cures(&remedy, &Path::new(INSTALLED).join("rcp"));
    });
}

#[test]
#[ignore = "needs setpriv and setcap"]
fn a_program_on_a_file_system_without_capabilities_is_to_be_copied() {
    // Like NFS, it has no security attributes.
    with_home("ramfs", MsFlags::empty(), || {
        let remedy = assert_diagnosis(AS_USER, "rcp", &["cannot store"]);
        assert_cures(&remedy, &Path::new(INSTALLED).join("rcp"));
    });
}

#[test]
#[ignore = "needs setpriv"]
fn a_copy_is_not_sent_where_it_would_fail_again() {
    with_home("tmpfs", MsFlags::MS_NOSUID, || {
        mount_at(INSTALLED, "tmpfs", MsFlags::MS_NOSUID);
        assert!(!assert_diagnosis(AS_USER, "rcp", &["nosuid"]).contains(INSTALLED));
    });
}

#[test]
#[ignore = "needs setpriv"]
fn under_no_new_privs_the_remedy_is_an_ambient_capability() {
    with_home("tmpfs", MsFlags::empty(), || {
        let launcher = format!("{AS_USER} --no-new-privs");
        let phrases = ["no_new_privs", "AmbientCapabilities=CAP_NET_RAW"];
        assert!(!assert_diagnosis(&launcher, "rcp", &phrases).contains("setcap"));
        let launcher = format!("{launcher} --inh-caps +net_raw --ambient-caps +net_raw");
        assert_eq!(examine(&launcher, Path::new("/mnt/rcp"))["verdict"], "ok");
    });
}

#[test]
#[ignore = "needs setpriv"]
fn an_interpreter_is_not_to_be_given_the_capability() {
    with_home("tmpfs", MsFlags::empty(), || {
        let phrases = ["interpreter", "--inh-caps +net_raw --ambient-caps +net_raw"];
        assert!(!assert_diagnosis(AS_USER, "python3.12", &phrases).contains("setcap"));
    });
}

#[test]
fn a_bounding_set_without_the_capability_is_named() {
    with_home("tmpfs", MsFlags::empty(), || {
        lab::drop_privileges(lab::Keep::Nothing).unwrap();
        let phrases = ["bounding set", "--cap-add NET_RAW", "CapabilityBoundingSet=CAP_NET_RAW"];
        assert_diagnosis("", "rcp", &phrases);
    });
}

#[test]
#[ignore = "needs unshare"]
fn a_user_namespace_that_does_not_own_the_network_is_named() {
    with_home("tmpfs", MsFlags::empty(), || {
        let remedy = assert_diagnosis("unshare --map-root-user", "rcp", &["user namespace"]);
        assert!(!remedy.contains("setcap"));
    });
}

/// The lab's `Host::process` has a child jump to an address that it reads from a pipe.
#[test]
fn no_command_contains_the_labs_call_through_a_pointer() {
    // The message of that code's guard, joined here so that this test does not contain it itself.
    let guard = ["this process was not", "started by a lab"].join(" ");
    let contains_it =
        |program: &Path| String::from_utf8_lossy(&fs::read(program).unwrap()).contains(&guard);
    assert!(contains_it(&env::current_exe().unwrap()), "the guard's message has changed");
    for command in [BENCH, env!("CARGO_BIN_EXE_rcp-cast"), CAT, CTL] {
        assert!(!contains_it(Path::new(command)), "{command}");
    }
}
