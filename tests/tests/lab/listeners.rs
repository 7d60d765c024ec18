//! A port before its listener has come, and after that has gone.

use std::io::{self, ErrorKind, Read, Write};
use std::thread;

use rcp_sys::lab::Pipe;
use rcp_sys::{Cause, Config, Error, Hint, LinkKind, RcpListener, RcpStream};

use crate::bed::{Bed, PORT, Settings};
use crate::peers;
use crate::support::*;

on_every_link! {
    a_connect_to_a_port_that_nobody_has_is_refused,
    a_connect_to_a_listener_that_has_died_is_refused,
    a_listener_that_is_stopped_is_waited_for,
    a_connect_can_wait_for_its_listener,
    a_port_can_be_bound_again_while_its_streams_live,
    a_port_can_be_bound_again_while_a_dropped_stream_delivers,
    so_it_can_without_a_background_thread,
}

/// Not on xdp, where a host has one process at most.
mod another_process_can_bind_the_port_while_its_streams_live {
    link_test!(packet, PACKET, another_process_can_bind_the_port_while_its_streams_live);
    link_test!(udp, UDP, another_process_can_bind_the_port_while_its_streams_live);
    link_test!(auto, AUTO, another_process_can_bind_the_port_while_its_streams_live);
    link_test!(localhost, LOCALHOST, another_process_can_bind_the_port_while_its_streams_live);
}

#[test]
fn a_host_with_no_rcp_process_refuses_udp() {
    crate::bed::Setup::UDP.test(|bed| {
        for link in [LinkKind::Udp, LinkKind::Auto] {
            let config = bed.near.settings.config().link(link);
            let refused = lost_peer(RcpStream::connect_with(bed.far.addr(PORT), &config));
            assert_eq!(refused.1, NOT_LISTENING, "{link}");
        }
    });
}

const NOT_LISTENING: Cause = Cause::Unreachable(Some(Hint::NotListening));

fn a_connect_to_a_port_that_nobody_has_is_refused(bed: &Bed) {
    let _neighbour = bed.far.socket(PORT + 1);
    for _ in 0..3 {
        let error = bed.near.connect(&bed.far).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
        assert_mentions(&error, &["nothing listens"]);
    }
    let _listener = bed.far.listener();
    bed.near.connect(&bed.far).unwrap();
}

fn a_connect_to_a_listener_that_has_died_is_refused(bed: &Bed) {
    let echo = bed.far.start((), peers::stream_echo);
    let old = bed.near.connect(&bed.far).unwrap();
    assert_stream_echoes(&old);
    drop(echo);
    let _neighbour = bed.far.socket(PORT + 1);
    assert_eq!(lost_peer(bed.near.connect(&bed.far)).1, NOT_LISTENING);
}

fn a_listener_that_is_stopped_is_waited_for(bed: &Bed) {
    let echo = bed.far.start((), peers::stream_echo);
    // A host has one xdp process at most.
    let is_alone = bed.far.settings.link() == LinkKind::Xdp;
    let _neighbour = (!is_alone).then(|| bed.far.socket(PORT + 1));
    echo.stop().unwrap();
    thread::scope(|scope| {
        let connecting = scope.spawn(|| bed.near.connect(&bed.far));
        thread::sleep(4 * MOMENT);
        echo.resume().unwrap();
        assert_stream_echoes(&connecting.join().unwrap().unwrap());
    });
}

fn a_connect_can_wait_for_its_listener(bed: &Bed) {
    let _neighbour = bed.far.socket(PORT + 1);
    let config = bed.near.settings.config().wait_for_listener(true);
    thread::scope(|scope| {
        let connecting = scope.spawn(|| RcpStream::connect_with(bed.far.addr(PORT), &config));
        thread::sleep(4 * MOMENT);
        let _listener = bed.far.listener();
        connecting.join().unwrap().unwrap();
    });
}

fn a_port_can_be_bound_again_while_its_streams_live(bed: &Bed) {
    let mut generations = Vec::new();
    for _ in 0..3 {
        let listener = bed.far.listener();
        let taken = bed.far.try_socket(PORT, &bed.far.settings.config());
        assert_eq!(failure::<Error>(taken), Error::PortInUse(PORT));
        generations.push((bed.near.connect(&bed.far).unwrap(), listener.accept().unwrap().0));
        bed.far.host.run(|| drop(listener));
    }
    let _socket = bed.far.socket(PORT);
    for (near, far) in generations {
        pour(&near, &far, 300 * KIB);
        pour(&far, &near, 300 * KIB);
        assert_eq!(near.peer_addr().unwrap(), far.local_addr().unwrap());
    }
}

fn a_port_can_be_bound_again_while_a_dropped_stream_delivers(bed: &Bed) {
    let listener = bed.far.listener();
    let (mut near, (mut far, _)) =
        (bed.near.connect(&bed.far).unwrap(), listener.accept().unwrap());
    let (sent, mut read) = (payload(1, 6 * MIB), Vec::new());
    far.write_all(&sent).unwrap();
    far.set_nonblocking(true).unwrap();
    bed.far.host.run(|| drop((far, listener)));
    let _listener = bed.far.listener();
    near.read_to_end(&mut read).unwrap();
    assert_same(&read, &sent);
}

fn so_it_can_without_a_background_thread(bed: &Bed) {
    let bind = |config: Config| {
        bed.far.host.run(|| RcpListener::bind_with(bed.far.settings.local(PORT), &config)).unwrap()
    };
    let listener = bind(bed.far.settings.config().background(false));
    let (near, far) = thread::scope(|scope| {
        let accepting = scope.spawn(|| listener.accept().unwrap().0);
        (bed.near.connect(&bed.far).unwrap(), accepting.join().unwrap())
    });
    bed.far.host.run(|| drop(listener));
    let _listener = bind(bed.far.settings.config());
    pour(&near, &far, 300 * KIB);
}

/// Echoes one stream, and says when it has dropped its listener.
fn echo_once((settings, ()): (Settings, ()), mut parent: Pipe) {
    let listener = settings.listener();
    parent.send(&()).unwrap();
    let (stream, _) = listener.accept().unwrap();
    drop(listener);
    parent.send(&()).unwrap();
    io::copy(&mut &stream, &mut &stream).unwrap();
}

fn another_process_can_bind_the_port_while_its_streams_live(bed: &Bed) {
    let mut first = bed.far.start((), echo_once);
    let old = bed.near.connect(&bed.far).unwrap();
    first.recv::<()>().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| pour(&old, &old, 20 * MIB));
        let _second = bed.far.start((), peers::stream_echo);
        assert_stream_echoes(&bed.near.connect(&bed.far).unwrap());
    });
    old.close().unwrap();
}
