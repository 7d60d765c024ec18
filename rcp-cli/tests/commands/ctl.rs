use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Output};

use rcp_sys::lab::{self, Lab};

use crate::support::{BENCH, CTL, assert_fails, await_log, command, succeeded};

fn keygen(home: &Path) -> Output {
    Command::new(CTL).arg("keygen").env_clear().env("HOME", home).output().unwrap()
}

#[test]
fn a_key_is_private_and_never_overwritten() {
    let home = tempfile::tempdir().unwrap();
    let file = home.path().join(".config/rcp/key");
    assert!(keygen(home.path()).status.success());
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);

    let key = fs::read(&file).unwrap();
    assert_fails(&keygen(home.path()), 1, &["exists"]);
    assert_eq!(fs::read(&file).unwrap(), key);
}

#[test]
fn json_keeps_every_character_and_lets_none_act_on_a_terminal() {
    let folder = tempfile::tempdir().unwrap();
    let name = "é\u{1b}\u{7f}\u{9b}2J\u{61c}\u{200f}\u{2028}\u{202e}\u{2066}";
    let output = Command::new(CTL).args(["keygen", "--json", name]).current_dir(&folder).output();
    let output = output.unwrap();
    assert_eq!(succeeded(&output)["file"], name);
    let printed = String::from_utf8(output.stdout).unwrap();
    assert_eq!(printed.replace(|it| matches!(it, ' '..='~'), ""), "é\n");
}

#[test]
fn the_commands_find_a_new_key_by_themselves() {
    lab::test(|| {
        let lab = Lab::pair().build().unwrap();
        let home = tempfile::tempdir().unwrap();
        assert!(keygen(home.path()).status.success());
        let start = |host, words| {
            let mut keyed = command(host, BENCH, words);
            keyed.env_remove("RCP_OPEN").env("HOME", home.path()).spawn().unwrap()
        };
        let mut server = start(&lab[1], "server");
        await_log(&mut server, "listening on");
        succeeded(&start(&lab[0], "lat h1:7000 -t 10ms --json").wait_with_output().unwrap());

        let open = command(&lab[0], BENCH, "lat h1:7000 --open --peer-timeout 2s").output();
        assert_fails(&open.unwrap(), 1, &["key"]);
    });
}

#[test]
fn every_command_has_man_pages_and_completions() {
    let share = tempfile::tempdir().unwrap();
    assert!(Command::new(CTL).arg("manual").arg(share.path()).status().unwrap().success());
    for (file, text) in [
        ("man/man1/rcp-bench-lat.1", r"\-\-pace"),
        ("man/man1/rcp-cat.1", r"\-\-listen"),
        ("man/man1/rcp-ctl-keygen.1", "cluster key"),
        ("bash-completion/completions/rcp-bench.bash", "--transport"),
        ("fish/vendor_completions.d/rcp-cat.fish", "listen"),
        ("zsh/site-functions/_rcp-ctl", "keygen"),
    ] {
        assert!(fs::read_to_string(share.path().join(file)).unwrap().contains(text), "{file}");
    }

    let complete = "source bash-completion/completions/rcp-bench.bash
        COMP_WORDS=(rcp-bench lat --tr) COMP_CWORD=2
        $(complete -p rcp-bench | grep -o '_rcp[^ ]*') rcp-bench --tr lat
        echo ${COMPREPLY[@]}";
    let offered = Command::new("bash").args(["-c", complete]).current_dir(&share).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&offered.stdout), "--transport\n");
}
