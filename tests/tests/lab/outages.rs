//! Short outages pass unnoticed. Long ones give one typed error, and then all works again.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::thread;
use std::time::Instant;

use nix::poll::{PollFd, PollFlags, poll};
use rcp_sys::lab::Direction::{FromHost, ToHost};
use rcp_sys::lab::Host;
use rcp_sys::{Cause, Channel, Error, LinkError, Outcome};

use crate::bed::{Bed, PATIENCE, PORT, SHORT_TIMEOUT, Setup};
use crate::peers;
use crate::support::*;

on_every_link! {
    a_restarted_peer_gets_no_old_byte_and_works_at_once,
    a_restarted_client_is_served_on_its_old_port,
    a_killed_peer_is_an_error_and_never_end_of_file,
    a_short_stop_passes_unnoticed,
    a_long_stop_gives_an_error_on_each_side,
    an_application_that_computes_is_not_dead,
}

between_hosts! {
    short_link_flaps_pass_unnoticed,
    a_long_link_outage_gives_an_error_on_each_side,
    a_one_way_link_ends_in_an_error_that_mentions_it,
}

fn a_restarted_peer_gets_no_old_byte_and_works_at_once(bed: &Bed) {
    let (mut old, to) = (bed.far.start(PORT, peers::echo), bed.far.addr(PORT));
    let near = bed.near.socket(0);
    assert_echoes(&near, to);
    old.stop().unwrap();
    let ticket = near.send(b"for the old one", to, Channel::DEFAULT).unwrap();
    old.kill().unwrap();

    let (new, start) = (bed.far.socket(PORT), Instant::now());
    let error: Error = failure(near.flush());
    assert!(
        matches!(error, Error::Peer { cause: Cause::Restarted, in_doubt: true, .. }),
        "{error}"
    );
    assert!(start.elapsed() < PATIENCE / 2, "the restart was found only by the timeout");
    assert_eq!(near.outcome(&ticket), Outcome::InDoubt);
    transfer(&near, &new, &[100]);
}

fn a_restarted_client_is_served_on_its_old_port(bed: &Bed) {
    let far = bed.far.socket(PORT);
    for life in 0..3 {
        let argument = (bed.far.addr(PORT).to_string(), life);
        let mut client = bed.near.start(argument, |(settings, (to, life)), mut parent| {
            let socket = settings.socket(PORT + 1);
            socket.send_to_sync(&payload(life, 5000), to).unwrap();
            parent.send(&()).unwrap();
            thread::sleep(PATIENCE);
        });
        client.kill().unwrap();
        assert_eq!(assert_receives(&far, &payload(life, 5000)), bed.near.addr(PORT + 1));
    }
    assert_receives_nothing(&far);
}

fn a_killed_peer_is_an_error_and_never_end_of_file(bed: &Bed) {
    let bed = bed.impatient();
    let mut echo = bed.far.start((), peers::stream_echo);
    let [mut reading, mut writing] = [(); 2].map(|()| bed.near.connect(&bed.far).unwrap());
    assert_stream_echoes(&reading);
    echo.kill().unwrap();
    let silent = (bed.far.addr(PORT), Cause::Silent);
    assert_eq!(lost_peer(io::copy(&mut io::repeat(1), &mut writing)), silent);
    assert_eq!(lost_peer(reading.read(&mut [0])), silent);
    assert_eq!(lost_peer(writing.close()), silent);
}

fn a_short_stop_passes_unnoticed(bed: &Bed) {
    let (echo, to) = (bed.far.start(PORT, peers::echo), bed.far.addr(PORT));
    let (near, message) = (bed.near.socket(0), payload(1, MIB));
    assert_echoes(&near, to);
    echo.stop().unwrap();
    let ticket = near.send(&message, to, Channel::DEFAULT).unwrap();
    thread::sleep(6 * MOMENT);
    assert_eq!(near.outcome(&ticket), Outcome::Pending);
    echo.resume().unwrap();
    assert_receives(&near, &message);
    near.flush().unwrap();
}

fn a_long_stop_gives_an_error_on_each_side(bed: &Bed) {
    let bed = bed.impatient();
    let mut echo = bed.far.start((), peers::stream_echo);
    let mut near = bed.near.connect(&bed.far).unwrap();
    assert_stream_echoes(&near);
    echo.stop().unwrap();
    assert_eq!(lost_peer(near.read(&mut [0])), (bed.far.addr(PORT), Cause::Silent));
    echo.resume().unwrap();
    assert_mentions(&echo.recv::<String>().unwrap(), &[&near.local_addr().unwrap().to_string()]);
    assert_stream_echoes(&bed.near.connect(&bed.far).unwrap());
}

fn an_application_that_computes_is_not_dead(bed: &Bed) {
    const LEN: usize = 12 * MIB;
    let bed = bed.impatient();
    let mut reader = bed.far.start((), |(settings, ()), mut parent| {
        let listener = settings.listener();
        parent.send(&()).unwrap();
        let (mut stream, mut read) = (listener.accept().unwrap().0, Vec::new());
        thread::sleep(SHORT_TIMEOUT * 3 / 2);
        stream.read_to_end(&mut read).unwrap();
        assert_same(&read, &payload(1, LEN));
    });
    let start = Instant::now();
    let mut near = bed.near.connect(&bed.far).unwrap();
    near.write_all(&payload(1, LEN)).unwrap();
    assert!(start.elapsed() > SHORT_TIMEOUT, "the writer never had to wait");
    near.close().unwrap();
    assert!(reader.wait().unwrap().success());
}

fn short_link_flaps_pass_unnoticed(bed: &Bed) {
    let (near, far, to) = bed.sockets();
    transfer(&near, &far, &[1]);
    for (seed, host) in [(1, &bed.near.host), (2, &bed.far.host)] {
        for set_link in [Host::set_link_up, Host::set_carrier] {
            set_link(host, false).unwrap();
            let ticket = near.send(payload(seed, MIB), to, Channel::DEFAULT).unwrap();
            thread::sleep(MOMENT);
            assert_eq!(near.outcome(&ticket), Outcome::Pending);
            set_link(host, true).unwrap();
            assert_receives(&far, &payload(seed, MIB));
            near.flush().unwrap();
        }
    }
}

fn a_long_link_outage_gives_an_error_on_each_side(bed: &Bed) {
    let bed = bed.impatient();
    let (near, far, to) = bed.sockets();
    let from = near.local_addr().unwrap();
    transfer(&near, &far, &[1]);
    bed.far.host.set_link_up(false).unwrap();
    near.send_to(b"old", to).unwrap();
    far.send_to(b"old", from).unwrap();
    assert_eq!(lost_peer(near.flush()), (to, Cause::Silent));
    assert_eq!(lost_peer(far.flush()), (from, Cause::Silent));

    bed.far.host.set_link_up(true).unwrap();
    transfer(&near, &far, &[100]);
    transfer(&far, &near, &[100]);
}

fn a_one_way_link_ends_in_an_error_that_mentions_it(bed: &Bed) {
    let bed = bed.impatient();
    let (near, third) = (bed.near.socket(0), bed.third.socket(0));
    let (far, to) = (bed.far.socket(PORT), bed.far.addr(PORT));
    transfer(&near, &far, &[1]);
    bed.far.host.set_loss(FromHost, 1.0).unwrap();
    near.send_to(b"heard", to).unwrap();
    third.send_to(b"never sent", to).unwrap();

    let known: Error = failure(near.flush());
    assert!(matches!(known, Error::Peer { cause: Cause::Silent, in_doubt: true, .. }), "{known}");
    let new: Error = failure(third.flush());
    assert!(matches!(new, Error::Peer { in_doubt: false, .. }));
    assert_mentions(&new, &["both ways"]);
    assert_receives(&far, b"heard");
    assert_receives_nothing(&far);
    assert!(bed.far.host.dropped_frames().unwrap() > 0);
}

mod a_removed_interface_wakes_its_sockets_with_an_error {
    link_test!(packet, PACKET, a_removed_interface_wakes_its_sockets_with_an_error);
    link_test!(
        #[ignore = "needs root"]
        xdp,
        XDP,
        a_removed_interface_wakes_its_sockets_with_an_error
    );
}

fn a_removed_interface_wakes_its_sockets_with_an_error(bed: &Bed) {
    let (near, far, to) = bed.impatient().sockets();
    transfer(&near, &far, &[1]);
    let removed = LinkError::InterfaceRemoved { name: "eth0".into() };
    // Only one of the threads polls, and nothing else happens at the other ports.
    let (idle, polled) = (bed.impatient().far.socket(0), bed.impatient().far.socket(0));
    let mut descriptor = [PollFd::new(polled.as_fd(), PollFlags::POLLIN)];
    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(failure::<LinkError>(far.recv_bytes()), removed));
        thread::sleep(MOMENT);
        scope.spawn(|| assert_eq!(failure::<LinkError>(idle.recv_bytes()), removed));
        thread::sleep(MOMENT);
        bed.far.host.remove_interface().unwrap();
    });
    assert_eq!(poll(&mut descriptor, 10_000u16), Ok(1));
    assert_eq!(failure::<LinkError>(far.send_to(b"hello", near.local_addr().unwrap())), removed);
    assert_eq!(lost_peer(near.send_to_sync(b"hello", to)), (to, Cause::Silent));
}

#[test]
fn a_client_that_vanishes_does_not_end_a_server() {
    Setup::PACKET.test(|bed| {
        let bed = bed.impatient();
        let (_echo, to) = (bed.far.start(PORT, peers::echo), bed.far.addr(PORT));
        let (vanishing, staying) = (bed.third.socket(0), bed.near.socket(0));
        assert_echoes(&vanishing, to);
        bed.third.host.set_loss(ToHost, 1.0).unwrap();
        vanishing.send_to(b"never answered", to).unwrap();
        let start = Instant::now();
        eventually(|| {
            assert_echoes(&staying, to);
            start.elapsed() > SHORT_TIMEOUT * 3 / 2
        });
        assert!(bed.third.host.dropped_frames().unwrap() > 0);
    });
}
