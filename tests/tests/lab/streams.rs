//! What streams and listeners promise.

use std::collections::HashSet;
use std::io::{ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::Shutdown;
use std::panic::catch_unwind;
use std::thread;
use std::time::Duration;

use rcp_sys::{Cause, Error, LinkKind, RcpListener, RcpStream};

use crate::bed::{Bed, PORT};
use crate::peers;
use crate::support::*;

on_every_link! {
    bytes_flow_both_ways_at_once,
    a_half_closed_stream_still_carries_the_answer,
    only_a_finish_reads_as_end_of_file,
    a_listener_keeps_its_streams_apart,
    an_unread_stream_does_not_hold_up_another,
    streams_and_listeners_time_out_and_do_not_block,
    a_port_of_the_other_kind_refuses,
    two_hundred_transfers_leave_memory_flat,
    thousands_of_streams_share_a_session_and_take_no_descriptor,
    the_shared_port_closes_a_while_after_its_last_stream,
    a_connect_finds_a_listener_that_has_restarted,
    no_connect_succeeds_once_its_listener_is_dropped,
    streams_with_other_settings_share_nothing,
    the_rest_of_what_std_has_works_as_it_does_there,
}

pub fn bytes_flow_both_ways_at_once(bed: &Bed) {
    let (near, far) = bed.streams();
    assert_eq!(near.peer_addr().unwrap(), far.local_addr().unwrap());
    assert_eq!(far.peer_addr().unwrap(), near.local_addr().unwrap());
    thread::scope(|scope| {
        scope.spawn(|| pour(&near, &far, 3 * MIB));
        pour(&far.try_clone().unwrap(), &near.try_clone().unwrap(), 2 * MIB);
    });
    near.close().unwrap();
    far.close().unwrap();
}

fn a_half_closed_stream_still_carries_the_answer(bed: &Bed) {
    let (mut near, mut far) = bed.streams();
    assert_eq!(near.write_vectored(&[b"ques", b"tion"].map(|part| IoSlice::new(part))).unwrap(), 8);
    near.shutdown(Shutdown::Write).unwrap();
    assert_eq!(failure::<Error>(near.write(b"more")), Error::Closed);

    let mut first = [0];
    assert_eq!((far.peek(&mut first).unwrap(), &first), (1, b"q"));
    assert_eq!(std::io::read_to_string(&far).unwrap(), "question");
    far.write_all(b"answer").unwrap();
    drop(far);
    assert_eq!(std::io::read_to_string(&near).unwrap(), "answer");
    assert_eq!(near.read(&mut first).unwrap(), 0);
}

fn only_a_finish_reads_as_end_of_file(bed: &Bed) {
    let listener = bed.far.listener();
    let endings: [fn(rcp_sys::RcpStream); 2] = [
        |stream| stream.abort().unwrap(),
        |_stream| std::panic::resume_unwind(Box::new("cut short")),
    ];
    for end in endings {
        let mut near = bed.near.connect(&bed.far).unwrap();
        let (mut far, from) = listener.accept().unwrap();
        near.write_all(b"half of it").unwrap();
        far.read_exact(&mut [0; 10]).unwrap();
        _ = thread::spawn(move || end(near)).join();
        assert_eq!(lost_peer(far.read(&mut [0])), (from, Cause::Closed));
    }
}

fn a_listener_keeps_its_streams_apart(bed: &Bed) {
    let _echo = bed.far.start((), peers::stream_echo);
    thread::scope(|scope| {
        for node in [&bed.near, &bed.third].repeat(6) {
            scope.spawn(|| {
                let stream = node.connect(&bed.far).unwrap();
                pour(&stream, &stream, 200 * KIB);
            });
        }
    });
}

fn an_unread_stream_does_not_hold_up_another(bed: &Bed) {
    let listener = bed.far.listener();
    let [(mut stuck, mut unread), (near, far)] =
        [(); 2].map(|()| (bed.near.connect(&bed.far).unwrap(), listener.accept().unwrap().0));
    drop(listener);

    stuck.set_write_timeout(Some(4 * MOMENT)).unwrap();
    let offered = payload(1, 24 * MIB);
    let mut rest = &offered[..];
    while let Ok(written) = stuck.write(rest) {
        rest = &rest[written..];
        assert!(!rest.is_empty(), "the writer was never held back");
    }
    pour(&near, &far, MIB);

    let mut read = vec![0; offered.len() - rest.len()];
    unread.read_exact(&mut read).unwrap();
    assert_same(&read, &offered[..read.len()]);
}

fn streams_and_listeners_time_out_and_do_not_block(bed: &Bed) {
    let listener = bed.far.listener();
    let mut near = bed.near.connect(&bed.far).unwrap();
    let _far = listener.accept().unwrap();

    listener.set_accept_timeout(Some(MOMENT)).unwrap();
    near.set_read_timeout(Some(MOMENT)).unwrap();
    assert_eq!(failure::<Error>(listener.accept()), Error::Timeout);
    assert_eq!(failure::<Error>(near.read(&mut [0])), Error::Timeout);

    listener.set_accept_timeout(None).unwrap();
    near.set_read_timeout(None).unwrap();
    listener.set_nonblocking(true).unwrap();
    near.set_nonblocking(true).unwrap();
    assert_would_block(listener.accept());
    assert_would_block(near.read(&mut [0]));

    near.shutdown(Shutdown::Read).unwrap();
    assert_eq!(near.read(&mut [0]).unwrap(), 0);
}

fn a_port_of_the_other_kind_refuses(bed: &Bed) {
    let refused = (bed.far.addr(PORT), Cause::OtherService);
    let (near, far, to) = bed.sockets();
    assert_eq!(lost_peer(bed.near.connect(&bed.far)), refused);
    drop(far);
    let _listener = bed.far.listener();
    assert_eq!(lost_peer(near.send_to_sync(b"hello", to)), refused);
}

fn two_hundred_transfers_leave_memory_flat(bed: &Bed) {
    let echo = bed.far.start((), peers::stream_echo);
    // An xdp link would close with each stream, and take milliseconds to open again.
    let _link = bed.near.socket(0);
    let memory_after = |transfers| {
        for _ in 0..transfers {
            let stream = bed.near.connect(&bed.far).unwrap();
            pour(&stream, &stream, 100 * KIB);
            stream.close().unwrap();
        }
        [echo.id(), std::process::id()].map(|id| rcp_sys::lab::resident_bytes(id).unwrap())
    };
    let (early, late) = (memory_after(100), memory_after(100));
    // To keep a third of each transfer would be more than this.
    let is_flat = early.iter().zip(late).all(|(early, late)| late < early + 3 * MIB as u64);
    assert!(is_flat, "{early:?} grew to {late:?}");
}

/// How many descriptors and threads this process has.
pub fn descriptors_and_threads() -> [usize; 2] {
    ["fd", "task"].map(|kind| std::fs::read_dir(format!("/proc/self/{kind}")).unwrap().count())
}

fn thousands_of_streams_share_a_session_and_take_no_descriptor(bed: &Bed) {
    const STREAMS: usize = 3000;
    let (listener, config) = (bed.far.listener(), bed.near.settings.config());
    let pair = || {
        let near = RcpStream::connect_with(bed.far.addr(PORT), &config).unwrap();
        let (far, from) = listener.accept().unwrap();
        assert_eq!(far.peer_addr().unwrap(), from);
        (near, far)
    };
    let (first, before) = (pair(), descriptors_and_threads());
    let pairs = Vec::from_iter(std::iter::repeat_with(pair).take(STREAMS).chain([first]));
    let now = descriptors_and_threads();
    // By UDP, each of the two workers has also connected one socket to the other.
    let connected = if bed.near.settings.link() == LinkKind::Udp { 2 } else { 0 };
    assert!(now[0] <= before[0] + connected && now[1] <= before[1], "{before:?} became {now:?}");
    assert_eq!(listener.peers().len(), 1);

    let ports = pairs.iter().map(|(_, far)| far.peer_addr().unwrap().port());
    assert_eq!(HashSet::<u16>::from_iter(ports).len(), pairs.len());
    for (near, far) in &pairs {
        write!(&*far, "{:>40}", far.peer_addr().unwrap()).unwrap();
        let mut told = [0; 40];
        (&*near).read_exact(&mut told).unwrap();
        assert_eq!(told, format!("{:>40}", near.local_addr().unwrap()).as_bytes());
    }
}

fn the_shared_port_closes_a_while_after_its_last_stream(bed: &Bed) {
    let _echo = bed.far.start((), peers::stream_echo);
    let stream = bed.near.connect(&bed.far).unwrap();
    assert_stream_echoes(&stream);
    let port = stream.local_addr().unwrap().port();
    drop(stream);
    eventually(|| bed.near.try_socket(port, &bed.near.settings.config()).is_ok());
    assert_stream_echoes(&bed.near.connect(&bed.far).unwrap());
}

fn a_connect_finds_a_listener_that_has_restarted(bed: &Bed) {
    let echo = bed.far.start((), peers::stream_echo);
    let mut old = bed.near.connect(&bed.far).unwrap();
    assert_stream_echoes(&old);
    drop(echo);
    let _echo = bed.far.start((), peers::stream_echo);
    assert_stream_echoes(&bed.near.connect(&bed.far).unwrap());

    assert_eq!(lost_peer(old.read(&mut [0])).1, Cause::Restarted);
    assert_eq!(old.take_error().unwrap().unwrap().kind(), ErrorKind::ConnectionReset);
    assert!(old.take_error().unwrap().is_none());
}

fn no_connect_succeeds_once_its_listener_is_dropped(bed: &Bed) {
    let config = bed.near.settings.config();
    for _ in 0..20 {
        let listener = bed
            .far
            .host
            .run(|| RcpListener::bind_with(bed.far.settings.local(0), &bed.far.settings.config()))
            .unwrap();
        let connect = {
            let to = bed.far.addr(listener.local_addr().unwrap().port());
            let config = &config;
            move || RcpStream::connect_with(to, config)
        };
        let _kept = [(); 5].map(|()| (connect().unwrap(), listener.accept().unwrap()));
        drop(listener);
        assert_eq!(connect().unwrap_err().kind(), ErrorKind::ConnectionRefused);
    }
}

fn streams_with_other_settings_share_nothing(bed: &Bed) {
    let listener = bed.far.listener();
    let _streams =
        [&bed.near, &bed.near, &bed.near.impatient()].map(|it| it.connect(&bed.far).unwrap());
    assert_eq!(listener.peers().len(), 2);
}

fn the_rest_of_what_std_has_works_as_it_does_there(bed: &Bed) {
    let (taken, config) = (bed.far.listener(), bed.far.settings.config());
    let ports = [PORT, PORT + 1].map(|port| bed.far.addr(port));
    let listener = bed.far.host.run(|| RcpListener::bind_with(&ports[..], &config)).unwrap();
    assert!(listener.take_error().unwrap().is_none());
    drop(taken);
    let addrs = [bed.far.addr(0), ports[1]];
    let mut near = RcpStream::connect_with(&addrs[..], &bed.near.settings.config()).unwrap();
    let (mut far, _) = catch_unwind(|| listener.accept()).unwrap().unwrap();

    let sent = payload(1, 30_000);
    sent.chunks(10_000).for_each(|piece| near.write_all(piece).unwrap());
    near.close().unwrap();
    let (mut peeked, mut head, mut tail) = (vec![0; 40_000], [0; 7], vec![0; 40_000]);
    assert_eq!(far.peek(&mut peeked).unwrap(), sent.len());
    let mut buffers =
        [IoSliceMut::new(&mut []), IoSliceMut::new(&mut head), IoSliceMut::new(&mut tail)];
    assert_eq!(far.read_vectored(&mut buffers).unwrap(), sent.len());
    assert_same(&peeked[..sent.len()], &sent);
    assert_same(&[&head[..], &tail].concat()[..sent.len()], &sent);
    assert!(far.take_error().unwrap().is_none(), "a close is no error");

    let instant = RcpStream::connect_timeout(ports[1], Duration::ZERO);
    assert_eq!(instant.unwrap_err().kind(), ErrorKind::InvalidInput);
}
