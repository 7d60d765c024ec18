//! A message socket sees its peers come and go, and can be connected to one.

use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::panic::catch_unwind;
use std::time::Instant;

use nix::poll::{PollFd, PollFlags, poll};
use rcp_sys::PeerEvent::{Closed, Connected, Died, Restarted};
use rcp_sys::lab::Pipe;
use rcp_sys::{Cause, Channel, Error, Outcome, Received};

use crate::bed::{Bed, PATIENCE, PORT, Settings};
use crate::peers;
use crate::support::*;

on_every_link! {
    events_tell_of_each_way_to_come_and_go,
    events_come_in_order_with_the_messages,
    a_disconnected_peer_is_told_and_may_come_back,
    a_send_that_may_not_wait_does_not,
    a_connected_socket_hears_only_its_peer,
    a_connected_receive_fails_when_its_peer_is_gone,
    a_peek_leaves_the_message_and_an_error_can_be_taken,
    dead_peers_give_up_their_places,
}

/// Sends one message from this port, and stays.
fn greet((settings, (port, to)): (Settings, (u16, String)), mut parent: Pipe) {
    let socket = settings.socket(port);
    socket.send_to_sync(b"hello", to).unwrap();
    parent.send(&()).unwrap();
    _ = parent.recv::<()>();
}

fn events_tell_of_each_way_to_come_and_go(bed: &Bed) {
    let (server, peer) = (bed.near.impatient().socket(PORT), bed.far.addr(PORT + 1));
    let start = || bed.far.start((PORT + 1, bed.near.addr(PORT).to_string()), greet);
    let next = || server.wait_event(Some(PATIENCE)).unwrap();

    let mut first = start();
    assert_eq!(server.next_event(), Some(Connected(peer)), "it had come before the first call");
    assert_eq!(server.next_event(), None);
    first.kill().unwrap();
    let mut second = start();
    assert_eq!([next(), next()], [Restarted(peer), Connected(peer)]);
    second.send(&()).unwrap();
    assert!(second.wait().unwrap().success());
    assert_eq!(next(), Closed(peer));

    start().kill().unwrap();
    assert_eq!(next(), Connected(peer));
    (0..3).for_each(|_| _ = assert_receives(&server, b"hello"));
    let mut descriptor = [PollFd::new(server.as_fd(), PollFlags::POLLIN)];
    assert_eq!(poll(&mut descriptor, PATIENCE.as_millis() as u16), Ok(1));
    assert_eq!(server.next_event(), Some(Died(peer)));
    assert_eq!(poll(&mut descriptor, 0u16), Ok(0));
}

fn events_come_in_order_with_the_messages(bed: &Bed) {
    let (server, peer) = (bed.near.socket(PORT), bed.far.addr(PORT + 1));
    server.watch_peers().unwrap();
    bed.far.start((PORT + 1, bed.near.addr(PORT).to_string()), greet).kill().unwrap();
    bed.far.socket(PORT + 1).send_to(b"again", bed.near.addr(PORT)).unwrap();

    let message = |text: &'static str| Received::Message(text.into(), peer, Channel::DEFAULT);
    let [came, restarted, closed] =
        [Connected, Restarted, Closed].map(|it| Received::Event(it(peer)));
    for expected in [came.clone(), message("hello"), restarted, came, message("again"), closed] {
        assert_eq!(server.recv_or_event().unwrap(), expected);
    }
}

fn a_disconnected_peer_is_told_and_may_come_back(bed: &Bed) {
    let (near, far, to) = bed.sockets();
    let from = near.local_addr().unwrap();
    [&near, &far].iter().for_each(|socket| socket.watch_peers().unwrap());
    near.send_to_sync(b"never read", to).unwrap();
    far.send_to_sync(&payload(1, 5 * MIB), from).unwrap();
    let stuck = far.send(payload(2, MIB), from, Channel::DEFAULT).unwrap();

    far.disconnect(from).unwrap();
    assert_eq!(far.outcome(&stuck), Outcome::NotDelivered);
    for (socket, peer) in [(&near, to), (&far, from)] {
        let events = [(); 2].map(|()| socket.wait_event(Some(PATIENCE)).unwrap());
        assert_eq!(events, [Connected(peer), Closed(peer)]);
    }
    far.flush().unwrap();
    transfer(&near, &far, &[100]);
}

fn a_send_that_may_not_wait_does_not(bed: &Bed) {
    let ((near, far, to), message) = (bed.sockets(), payload(1, 64 * KIB));
    let mut sends = (0..1000).map(|count| (count, near.try_send_to(&message, to)));
    let (count, refusal) = sends.find(|(_, sent)| sent.is_err()).expect("the queue has a bound");
    let refusal = refusal.unwrap_err();
    assert_eq!((refusal.kind(), Error::of(&refusal)), (ErrorKind::WouldBlock, None));
    (0..count).for_each(|_| _ = assert_receives(&far, &message));
    assert_receives_nothing(&far);
}

fn a_connected_socket_hears_only_its_peer(bed: &Bed) {
    let ((near, far, to), stranger) = (bed.sockets(), bed.third.socket(0));
    let (from, mut buffer) = (near.local_addr().unwrap(), [0; 10]);
    assert_eq!(near.peer_addr().unwrap_err().kind(), ErrorKind::NotConnected);
    assert_eq!(failure::<Error>(near.send_to_peer(b"to whom?")), Error::NotConnected);
    stranger.send_to_sync(b"before", from).unwrap();

    near.connect(to).unwrap();
    assert_eq!(near.peer_addr().unwrap(), to);
    eventually(|| stranger.peers().is_empty());
    assert_eq!(lost_peer(stranger.send_to_sync(b"after", from)), (from, Cause::OtherService));
    assert_eq!(near.send_to_peer(b"ping").unwrap(), 4);
    far.send_to(b"pong", assert_receives(&far, b"ping")).unwrap();
    assert_eq!((near.recv(&mut buffer).unwrap(), &buffer[..4]), (4, &b"pong"[..]));

    // What is queued for the former peer still arrives.
    near.send_to_peer(&payload(1, MIB)).unwrap();
    near.connect(stranger.local_addr().unwrap()).unwrap();
    assert_receives(&far, &payload(1, MIB));
    _ = far.send_to_sync(b"former", from);
    stranger.send_to(b"present", from).unwrap();
    assert_receives(&near, b"present");
    assert_receives_nothing(&near);
}

fn a_connected_receive_fails_when_its_peer_is_gone(bed: &Bed) {
    let (near, to) = (bed.near.impatient().socket(0), bed.far.addr(PORT));
    near.connect(to).unwrap();
    assert_eq!(lost_peer(near.recv_bytes()), (to, Cause::Unreachable(None)));

    let far = bed.far.socket(PORT);
    near.send_to_peer(b"ping").unwrap();
    far.send_to(b"last words", assert_receives(&far, b"ping")).unwrap();
    far.close().unwrap();
    assert_receives(&near, b"last words");
    (0..2).for_each(|_| assert_eq!(lost_peer(near.recv_bytes()), (to, Cause::Closed)));
    drop(far);

    let mut echo = bed.far.start(PORT, peers::echo);
    assert_echoes(&near, to);
    echo.kill().unwrap();
    echo = bed.far.start(PORT, peers::echo);
    assert_eq!(lost_peer(near.recv_bytes()), (to, Cause::Restarted));
    assert_echoes(&near, to);
    echo.kill().unwrap();
    assert_eq!(lost_peer(near.recv_bytes()), (to, Cause::Silent));
}

fn a_peek_leaves_the_message_and_an_error_can_be_taken(bed: &Bed) {
    let (near, far, to) = bed.impatient().sockets();
    for len in [10, 300 * KIB] {
        let (message, mut start, mut whole) = (payload(1, len), [0; 4], vec![0; len + 1]);
        near.send_to(&message, to).unwrap();
        assert_eq!(far.peek_from(&mut start).unwrap(), (4, near.local_addr().unwrap()));
        assert_eq!((far.peek(&mut whole).unwrap(), &start[..]), (len, &message[..4]));
        assert_same(&whole[..len], &message);
        assert_receives(&far, &message);
    }

    assert!(catch_unwind(|| near.take_error().unwrap().is_none()).unwrap());
    let (absent, mut error) = (bed.third.addr(PORT + 1), None);
    near.send_to(b"to nobody", absent).unwrap();
    eventually(|| {
        error = near.take_error().unwrap();
        error.is_some()
    });
    assert_eq!(lost_peer(error.map_or(Ok(()), Err)).0, absent);
    near.flush().unwrap();
}

fn dead_peers_give_up_their_places(bed: &Bed) {
    let server = bed.near.socket_with(PORT, |config| config.max_peers(2));
    let (living, to) = (bed.third.socket(0), bed.near.addr(PORT));
    transfer(&living, &server, &[1]);
    bed.far.start((PORT + 1, to.to_string()), greet).kill().unwrap();
    assert_receives(&server, b"hello");

    let (newcomer, start) = (bed.third.socket(0), Instant::now());
    transfer(&newcomer, &server, &[100]);
    assert!(start.elapsed() < PATIENCE, "it took a whole peer timeout");
    let mut peers: Vec<_> = server.peers().iter().map(|peer| peer.addr).collect();
    peers.sort_by_key(|peer| *peer != living.local_addr().unwrap());
    assert_eq!(peers, [&living, &newcomer].map(|socket| socket.local_addr().unwrap()));
}
