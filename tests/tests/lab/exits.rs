//! What a process has sent arrives though it exits, or drops a socket that may not block.

use std::io::{Read, Write};
use std::time::Instant;
use std::{process, thread};

use rcp_sys::lab::Pipe;
use rcp_sys::{Cause, Channel, GroupReceiver, GroupSender, RcpStream, Slow};

use crate::bed::{Bed, PATIENCE, PORT, Settings};
use crate::support::*;

on_every_link! {
    an_exit_finishes_a_stream_that_another_thread_holds,
    a_failed_exit_delivers_and_is_not_end_of_file,
    an_exit_delivers_messages_that_still_need_a_handshake,
    an_exit_gives_up_on_a_peer_that_never_reads,
    dropping_a_nonblocking_socket_never_waits_and_loses_nothing,
}

on_every_interface! { an_exit_delivers_to_a_group }

/// Writes `len` bytes and exits, beside a reader that must never see its call return.
fn write_and_exit(
    (settings, (to, len, status)): (Settings, (String, usize, i32)),
    mut parent: Pipe,
) {
    let mut stream = RcpStream::connect_with(to, &settings.config()).unwrap();
    let mut reader = stream.try_clone().unwrap();
    thread::spawn(move || {
        _ = reader.read(&mut [0]);
        process::abort();
    });
    parent.send(&()).unwrap();
    stream.write_all(&payload(1, len)).unwrap();
    process::exit(status);
}

fn an_exit_finishes_a_stream_that_another_thread_holds(bed: &Bed) {
    let (listener, to) = (bed.far.listener(), bed.far.addr(PORT).to_string());
    let mut writer = bed.near.start((to, 12 * MIB, 0), write_and_exit);
    let ((mut stream, _), mut read) = (listener.accept().unwrap(), Vec::new());
    stream.read_to_end(&mut read).unwrap();
    assert_same(&read, &payload(1, 12 * MIB));
    assert!(writer.wait().unwrap().success());
}

fn a_failed_exit_delivers_and_is_not_end_of_file(bed: &Bed) {
    let (listener, to) = (bed.far.listener(), bed.far.addr(PORT).to_string());
    let mut writer = bed.near.start((to, 20 * KIB, 3), write_and_exit);
    let ((mut stream, _), mut read) = (listener.accept().unwrap(), Vec::new());
    assert_eq!(lost_peer(stream.read_to_end(&mut read)).1, Cause::Closed);
    assert_same(&read, &payload(1, 20 * KIB));
    assert_eq!(writer.wait().unwrap().code(), Some(3));
}

fn an_exit_delivers_messages_that_still_need_a_handshake(bed: &Bed) {
    for (port, background) in [(PORT, true), (PORT + 1, false)] {
        let argument = (bed.far.addr(port).to_string(), background);
        let mut sender = bed.near.start(argument, |(settings, (to, background)), mut parent| {
            let config = settings.config().background(background);
            let socket = rcp_sys::RcpSocket::bind_with(settings.local(0), &config).unwrap();
            (0..3).for_each(|seed| _ = socket.send_to(&payload(seed, MIB), &to).unwrap());
            parent.send(&()).unwrap();
            process::exit(0);
        });
        let far = bed.far.socket(port);
        (0..3).for_each(|seed| _ = assert_receives(&far, &payload(seed, MIB)));
        assert!(sender.wait().unwrap().success());
    }
}

fn an_exit_gives_up_on_a_peer_that_never_reads(bed: &Bed) {
    let (_far, start) = (bed.far.socket(PORT), Instant::now());
    let to = bed.far.addr(PORT).to_string();
    let mut sender = bed.near.impatient().start(to, |(settings, to), mut parent| {
        let socket = settings.socket(0);
        socket.send_to_sync(&payload(1, 5 * MIB), &to).unwrap();
        socket.send_to(&payload(2, 5 * MIB), &to).unwrap();
        parent.send(&()).unwrap();
        process::exit(0);
    });
    assert!(sender.wait().unwrap().success());
    assert!(start.elapsed() < PATIENCE, "the exit waited for far longer than the peer timeout");
}

fn dropping_a_nonblocking_socket_never_waits_and_loses_nothing(bed: &Bed) {
    // The first mode needs a worker that has no background thread yet.
    for (port, background) in [(PORT, false), (PORT + 1, true)] {
        let near = bed.near.socket_with(0, |config| config.background(background));
        near.set_nonblocking(true).unwrap();
        near.send(payload(1, MIB), bed.far.addr(port), Channel::DEFAULT).unwrap();
        drop(near);
        assert_receives(&bed.far.socket(port), &payload(1, MIB));
    }

    let ((mut near, mut far), mut read) = (bed.streams(), Vec::new());
    near.set_nonblocking(true).unwrap();
    let (sent, mut written) = (payload(2, 64 * MIB), 0);
    while let Ok(len @ 1..) = near.write(&sent[written..]) {
        written += len;
    }
    drop(near);
    far.read_to_end(&mut read).unwrap();
    assert_same(&read, &sent[..written]);
}

fn an_exit_delivers_to_a_group(bed: &Bed) {
    let join = || GroupReceiver::join_with("prices", &bed.far.settings.config()).unwrap();
    let member = bed.far.host.run(join);
    let mut sender = bed.near.start((), |(settings, ()), mut parent| {
        let sender = GroupSender::bind_with("prices", Slow::Wait, &settings.config()).unwrap();
        sender.wait_for_count(1, PATIENCE).unwrap();
        sender.send(payload(1, 5 * MIB)).unwrap();
        parent.send(&()).unwrap();
        process::exit(0);
    });
    assert_same(&member.recv_bytes().unwrap().0, &payload(1, 5 * MIB));
    assert!(sender.wait().unwrap().success());
}
