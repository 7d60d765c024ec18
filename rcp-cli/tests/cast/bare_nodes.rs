//! `push` to nodes that have nothing but a remote shell, in a cloud and behind a firewall.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use rcp_sys::lab::{Direction, Lab};

use crate::files::chmod;
use crate::push::{install_remote_shell, push};
use crate::rack::{self, MIB, RCP_CAST, Rack};

/// The host's remote shell does not see this program, has empty folders for temporary files but
/// for its home, and then runs `more`.
fn strip(rack: &Rack, host: usize, more: &str) {
    let folder = Path::new(RCP_CAST).parent().unwrap().display();
    let hide = format!("mount -t tmpfs none {folder}; mount -t tmpfs none /var/tmp");
    let tmp =
        r#"mount -t tmpfs none /tmp; mkdir -p "$HOME"; mount -c --bind . "$HOME"; cd "$HOME""#;
    rack.write(&format!("h{host}.prepare"), format!("{hide}; {tmp}; {more}"));
}

/// Gives the host a script in place of a program.
fn shadow(rack: &Rack, host: usize, program: &str, script: &str) {
    let path = format!("h{host}/bin/{program}");
    rack.write(&path, format!("#!/bin/sh\n{script}"));
    chmod(rack.path(path), 0o755);
    strip(rack, host, "PATH=$HOME/bin:$PATH");
}

fn copies(rack: &Rack, host: usize) -> Vec<PathBuf> {
    let folder = fs::read_dir(rack.path(format!("h{host}/.cache/rcp-cast")));
    folder.into_iter().flatten().map(|it| it.unwrap().path()).collect()
}

#[test]
fn a_node_without_this_version_is_brought_it_once_and_a_damaged_copy_is_replaced() {
    rack::test(2, |rack| {
        let _anchors = install_remote_shell(rack, 2);
        rack.write_noise("image", MIB);
        strip(rack, 1, "umask 0");
        shadow(rack, 2, "rcp-cast", "echo 'error: unrecognized subcommand' >&2; exit 2");
        let push = || push(rack, "-v --rsh ./rsh image h[1-2]:").ends_with(0);
        push().said("h1 is sent a copy").said("h2 is sent a copy");
        for host in 1..=2 {
            rack.assert_has(host, "image");
            let [copy] = &copies(rack, host)[..] else { panic!("{:?}", copies(rack, host)) };
            let modes = [copy, copy.parent().unwrap()].map(|it| fs::metadata(it).unwrap().mode());
            assert_eq!(modes.map(|mode| mode & 0o777), [0o700; 2]);
        }
        fs::write(&copies(rack, 2)[0], "#!/bin/sh\ntouch \"$HOME/ran\"").unwrap();
        assert!(!push().said("h2 is sent a copy").errors.contains("h1 is sent"));
        assert!(!rack.path("h2/ran").exists());
    });
}

#[test]
fn a_cache_that_runs_no_programs_is_a_link_or_is_full_is_passed_over() {
    rack::test(3, |rack| {
        let _anchors = install_remote_shell(rack, 3);
        rack.write("file", "text");
        strip(rack, 1, "mkdir .cache; mount -t tmpfs -o noexec none .cache");
        strip(rack, 2, "export LD_PRELOAD=/gone.so");
        strip(rack, 3, "mkdir .cache; mount -t tmpfs -o size=1m none .cache");
        fs::create_dir_all(rack.path("h2/.cache/theirs")).unwrap();
        symlink("theirs", rack.path("h2/.cache/rcp-cast")).unwrap();
        push(rack, "--rsh ./rsh file h[1-3]:").ends_with(0);
        (1..=3).for_each(|host| rack.assert_has(host, "file"));
        assert_eq!(copies(rack, 2), Vec::<PathBuf>::new());
    });
}

#[test]
fn a_node_that_cannot_run_the_copy_or_gets_a_wrong_one_says_so() {
    rack::test(2, |rack| {
        let _anchors = install_remote_shell(rack, 2);
        rack.write("file", "text");
        // As on another processor, what has been verified is no program for this kernel.
        shadow(rack, 1, "ln", r#"printf '\177ELF\0' > "$2"; /bin/chmod 700 "$2""#);
        shadow(rack, 2, "head", r#"/usr/bin/head "$@" | tr a b"#);
        let pushed = push(rack, "--rsh ./rsh file h[1-2]:").ends_with(1);
        let pushed = pushed.blames("h1", "cannot run the sender's").blames("h1", "format error");
        pushed.blames("h2", "wrong SHA-256").blames("h2", "install rcp-cast on the node");
        assert_eq!(copies(rack, 2), Vec::<PathBuf>::new());
    });
}

#[test]
fn a_login_that_is_dropped_is_tried_again_and_one_that_is_denied_is_not() {
    rack::test(2, |rack| {
        let _anchors = install_remote_shell(rack, 2);
        rack.write("file", "text");
        let script = r#"#!/bin/sh
            printf x >> "$1.tries"
            test "$1 $(cat "$1.tries")" = "h1 xxx" && exec ./rsh "$@"
            test "$1" = h2 && echo "me@jump: Permission denied (publickey)." >&2
            echo "kex_exchange_identification: Connection closed by remote host" >&2"#;
        rack.write("busy", script);
        chmod(rack.path("busy"), 0o755);
        let pushed = push(rack, "--rsh ./busy file h[1-2]:").ends_with(3);
        assert_eq!(pushed.blames("h2", "Permission denied").served(), ["h1"]);
        assert_eq!(rack.read("h2.tries"), b"x");
    });
}

#[test]
fn nodes_beyond_a_router_need_no_flag_even_if_their_names_are_only_the_remote_shells() {
    rack::test_on(Lab::router(4), |rack| {
        let _anchors = install_remote_shell(rack, 3);
        rack.write_noise("image", 16 * MIB);
        let pushed = push(rack, "--rsh ./rsh image h[1-3]:").ends_with(0);
        (1..=3).for_each(|host| rack.assert_has(host, "image"));
        assert_eq!(pushed.json()["travel"], "relay");
        assert!(rack.bytes_on_the_wire() < 32 * MIB, "{pushed:?}");
    });
}

#[test]
fn behind_a_firewall_it_names_the_ports_and_can_be_held_to_one() {
    rack::test_on(Lab::router(4).relays(0..4), |rack| {
        for host in 0..4 {
            rack.host(host).relay().set_filter(Direction::ToHost, |frame| {
                let has_port =
                    |ports: &[u8]| ports.chunks(2).any(|it| it == 7123_u16.to_be_bytes());
                frame[12..14] == [8, 6] || frame[12..14] == [8, 0] && has_port(&frame[34..38])
            });
        }
        let _anchors = install_remote_shell(rack, 3);
        rack.write_noise("image", 8 * MIB);
        let blocked = push(rack, "--rsh ./rsh --peer-timeout 1s image h[1-3]:").ends_with(1);
        blocked.blames("h3", "UDP ports 32768-61999").blames("h3", "--port");

        push(rack, "--rsh ./rsh --port 7123 image h[1-3]:").ends_with(0);
        (1..=3).for_each(|host| rack.assert_has(host, "image"));
        let relayed: u64 = (1..=3).map(|host| rack.host(host).traffic().unwrap().bytes_sent).sum();
        assert!(relayed > 8 * MIB as u64, "the nodes have passed on {relayed} bytes");
    });
}

#[test]
fn a_program_at_the_senders_path_that_others_could_have_put_there_is_not_run() {
    rack::test(1, |rack| {
        let _anchors = install_remote_shell(rack, 1);
        rack.write("file", "text");
        // The folder is a tmpfs, which everyone may write.
        strip(rack, 1, &format!(r#"echo 'touch "$HOME/ran"' >{RCP_CAST}; chmod 755 {RCP_CAST}"#));
        push(rack, "--rsh ./rsh file h1:").ends_with(0);
        assert!(!rack.path("h1/ran").exists());
    });
}
