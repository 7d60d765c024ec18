//! Where the key comes from, and what it keeps from those who lack it.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::thread;

use rcp_core::wire::VERSION;
use rcp_sys::lab::Direction::ToHost;
use rcp_sys::lab::{self, Direction, Lab};
use rcp_sys::{Cause, Config, Error, Hint, Key, KeyError, RcpSocket};

use crate::bed::{Bed, PORT, Setup};
use crate::strangers::{RCP_OFFSET, mend_checksum};
use crate::support::*;

on_every_link! {
    ends_that_disagree_about_the_key_say_so_and_never_fall_back,
}

fn ends_that_disagree_about_the_key_say_so_and_never_fall_back(bed: &Bed) {
    let bed = bed.impatient();
    let (ours, theirs) = (Some(Key::generate()), Some(Key::generate()));
    let mismatches = [
        (&ours, &theirs, Hint::OtherKey),
        (&None, &theirs, Hint::NeedsKey),
        (&ours, &None, Hint::HasNoKey),
    ];
    thread::scope(|scope| {
        for (near_key, far_key, hint) in mismatches {
            let near = bed.near.with_key(near_key.clone()).socket(0);
            let far = bed.far.with_key(far_key.clone()).socket(0);
            scope.spawn(move || {
                let to = far.local_addr().unwrap();
                assert_eq!(
                    lost_peer(near.send_to_sync(b"secret", to)),
                    (to, Cause::Unreachable(Some(hint)))
                );
                assert_receives_nothing(&far);
                assert!(far.peers().is_empty());
            });
        }
    });
}

#[test]
fn another_wire_version_is_named() {
    Setup::PACKET.test_on(&[|plan| plan.relays([1])], |bed| {
        for direction in Direction::BOTH {
            bed.far.host.relay().set_filter(direction, |frame| {
                frame[RCP_OFFSET + 1] = VERSION + 1;
                mend_checksum(frame);
                true
            });
        }
        let (near, far, to) = bed.impatient().sockets();
        assert_mentions(
            &failure::<Error>(near.send_to_sync(b"hello", to)),
            &["another wire version"],
        );
        assert!(far.counters().drops.of(rcp_sys::DropReason::OtherVersion) > 0);
        assert_receives_nothing(&far);
    });
}

/// Whether a capture of a transfer has a piece of the payload in it.
fn payload_shows(bed: &Bed) -> bool {
    let (near, far, to) = bed.sockets();
    let secret = payload(1, 16);
    bed.far.host.relay().start_capture();
    for repeats in [1, 10, 5000] {
        near.send_to(&secret.repeat(repeats), to).unwrap();
        assert_receives(&far, &secret.repeat(repeats));
    }
    let capture = bed.far.host.relay().take_capture(ToHost).concat();
    assert!(capture.len() > 80_000);
    capture.windows(8).any(|window| window == &secret[..8])
}

#[test]
fn a_capture_of_an_open_transfer_holds_the_payload() {
    Setup::PACKET_OPEN.test_on(&[|plan| plan.relays([1])], |bed| assert!(payload_shows(bed)));
}

#[test]
fn a_capture_of_a_keyed_transfer_holds_no_payload() {
    Setup::PACKET.test_on(&[|plan| plan.relays([1])], |bed| assert!(!payload_shows(bed)));
}

#[test]
fn a_capture_of_a_keyed_udp_transfer_holds_no_payload() {
    Setup::UDP.test_on(&[|plan| plan.relays([1])], |bed| assert!(!payload_shows(bed)));
}

between_hosts! {
    a_replayed_transfer_delivers_nothing: |plan| plan.relays([1]),
}

fn a_replayed_transfer_delivers_nothing(bed: &Bed) {
    let (relay, (near, far, _)) = (bed.far.host.relay(), bed.sockets());
    relay.start_capture();
    transfer(&near, &far, &[10, 1000, 20_000]);
    let capture = relay.take_capture(ToHost);
    let replay_at = |far: &RcpSocket| {
        let dropped = far.counters().drops.total();
        capture.iter().for_each(|frame| relay.inject(ToHost, frame).unwrap());
        eventually(|| far.counters().drops.total() >= dropped + 10);
        assert_receives_nothing(far);
    };
    replay_at(&far);
    transfer(&near, &far, &[100]);

    near.close().unwrap();
    replay_at(&far);
    drop(far);
    replay_at(&bed.far.socket(PORT));
}

#[test]
fn an_altered_keyed_frame_is_dropped_whichever_byte_was_changed() {
    Setup::PACKET.test_on(&[|plan| plan.relays([1])], |bed| {
        let (relay, (near, far, to)) = (bed.far.host.relay(), bed.sockets());
        transfer(&near, &far, &[1]);
        relay.set_filter(ToHost, |_| false);
        relay.start_capture();
        let message = payload(1, 100);
        near.send_to(&message, to).unwrap();
        eventually(|| relay.counts(ToHost).lost > 3);
        let unseen =
            relay.take_capture(ToHost).into_iter().find(|frame| frame.len() > 100).unwrap();

        for place in RCP_OFFSET..unseen.len() {
            let mut altered = unseen.clone();
            altered[place] ^= 1;
            relay.inject(ToHost, &altered).unwrap();
        }
        eventually(|| far.counters().drops.total() >= 100);
        assert_receives_nothing(&far);
        relay.inject(ToHost, &unseen).unwrap();
        assert_receives(&far, &message);
        relay.set_filter(ToHost, |_| true);
        near.flush().unwrap();
    });
}

/// Runs `case` where the folder that it is given is the user's `~/.config/rcp`, and is empty.
pub fn with_key_folder(case: impl FnOnce(&Path)) {
    lab::test(|| {
        let folder = Key::default_path().unwrap().parent().unwrap().to_owned();
        // These mounts end with the test's private namespace.
        let first_to_exist = folder.ancestors().find(|folder| folder.exists()).unwrap();
        for hidden in [first_to_exist, Path::new("/etc")] {
            let none = None::<&str>;
            nix::mount::mount(none, hidden, Some("tmpfs"), nix::mount::MsFlags::empty(), none)
                .unwrap();
        }
        case(&folder);
    });
}

#[test]
fn without_a_key_nothing_binds_unless_told_open() {
    with_key_folder(|_| {
        let error: KeyError = failure(RcpSocket::bind("localhost:0"));
        assert_mentions(&error, &["rcp-ctl keygen", "`Config::open`", "RCP_OPEN=1"]);
        assert!(matches!(failure(rcp_sys::RcpListener::bind("localhost:0")), KeyError::Missing));
        assert!(matches!(failure(rcp_sys::RcpStream::connect("localhost:1")), KeyError::Missing));
        assert_eq!(Config::new().open().chosen_key().unwrap(), None);
    });
}

#[test]
fn the_users_key_comes_before_the_systems_and_each_must_be_private() {
    with_key_folder(|folder| {
        let (path, [own, system]) = (folder.join("key"), [(); 2].map(|()| Key::generate()));
        let found = || Config::new().chosen_key();
        let named = || Config::new().key_file(&path).chosen_key();
        system.write_new("/etc/rcp/key").unwrap();
        assert_eq!(found().unwrap(), Some(system));
        own.write_new(&path).unwrap();
        fs::write(&path, format!("{}\r\n", *own.to_text())).unwrap();
        assert_eq!(found().unwrap().as_ref(), Some(&own));

        fs::set_permissions(&path, Permissions::from_mode(0o640)).unwrap();
        assert!(matches!(failure(found()), KeyError::OpenToGroup(_)));
        assert_eq!(named().unwrap(), Some(own));
        fs::set_permissions(&path, Permissions::from_mode(0o644)).unwrap();
        assert_mentions(&failure::<KeyError>(named()), &["open to all", "chmod 600"]);
    });
}

#[test]
fn the_key_never_reaches_the_log() {
    lab::test(|| {
        let log = tempfile::NamedTempFile::new().unwrap();
        let subscriber = tracing_subscriber::fmt().with_env_filter("trace");
        subscriber.with_writer(log.reopen().unwrap()).init();
        let (lab, key) = (Lab::pair().build().unwrap(), Key::generate());
        let config = Config::new().key(key.clone());
        let [near, far] =
            [0, 1].map(|host| lab[host].run(|| RcpSocket::bind_with(":0", &config)).unwrap());
        transfer(&near, &far, &[100, 100_000]);

        let logged = io::read_to_string(&log).unwrap() + &format!("{config:?} {near:?}");
        let digits = &key.to_text()[..8];
        let bytes = u32::from_str_radix(digits, 16).unwrap().to_be_bytes();
        assert!(logged.contains("bound"));
        assert!(
            !logged.contains(digits)
                && !logged.contains(format!("{bytes:?}").trim_matches(['[', ']']))
        );
    });
}
