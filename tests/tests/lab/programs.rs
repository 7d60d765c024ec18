//! Sockets fit the way programs work: deadlines, event loops, threads, exits and forks.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{process, thread};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::wait::{WaitStatus, wait};
use rcp_sys::{Error, RcpAddr, RcpSocket};

use crate::bed::{Bed, PATIENCE, PORT};
use crate::peers;
use crate::support::*;

on_every_link! {
    a_deadline_holds_under_unrelated_traffic,
    epoll_tells_of_messages_beside_other_descriptors,
    epoll_tells_of_streams_and_of_room_to_write,
    room_to_write_is_told_until_the_next_write_and_no_longer,
    a_send_to_one_peer_does_not_hide_the_room_for_another,
    a_send_that_is_given_up_does_not_keep_epoll_busy,
    epoll_drives_a_socket_that_has_no_background_thread,
    a_timeout_covers_all_the_waits_of_a_call,
    a_wait_can_be_interrupted,
    a_close_wakes_the_threads_that_wait,
    held_messages_leave_without_a_further_call,
    a_process_that_drops_its_socket_and_exits_has_delivered,
    a_forked_child_cannot_disturb_its_parent,
}

// Not on the xdp link, which the child would keep from its parent.
mod a_child_that_is_forked_while_a_link_opens_can_bind {
    link_test!(packet, PACKET, a_child_that_is_forked_while_a_link_opens_can_bind);
    link_test!(udp, UDP, a_child_that_is_forked_while_a_link_opens_can_bind);
}

/// An epoll set of readable descriptors, known by their places in a list.
struct Watch(Epoll);

impl Watch {
    fn new(descriptors: &[&dyn AsFd]) -> Self {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).unwrap();
        for (place, descriptor) in (0..).zip(descriptors) {
            epoll.add(descriptor.as_fd(), EpollEvent::new(EpollFlags::EPOLLIN, place)).unwrap();
        }
        Self(epoll)
    }

    fn ready_within(&self, timeout: Duration) -> Vec<u64> {
        let mut events = [EpollEvent::empty(); 4];
        let count = self.0.wait(&mut events, timeout.as_millis() as u16).unwrap();
        events[..count].iter().map(EpollEvent::data).collect()
    }

    /// Repeats a non-blocking call each time that epoll says so.
    fn retry<T>(&self, mut call: impl FnMut() -> io::Result<T>) -> T {
        loop {
            match call() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    assert_ne!(self.ready_within(PATIENCE), [0; 0], "epoll stayed silent");
                }
                result => return result.unwrap(),
            }
        }
    }
}

fn a_deadline_holds_under_unrelated_traffic(bed: &Bed) {
    let (_echo, to) = (bed.far.start(PORT, peers::echo), bed.far.addr(PORT));
    let (busy, waiting, is_over) = (bed.near.socket(0), bed.near.socket(0), AtomicBool::new(false));
    assert_echoes(&busy, to);
    waiting.set_read_timeout(Some(2 * MOMENT)).unwrap();
    let start = Instant::now();
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                assert!(start.elapsed() < PATIENCE, "the deadline moved with the traffic");
                assert_echoes(&busy, to);
            }
        });
        let outcome = waiting.recv_bytes();
        is_over.store(true, Relaxed);
        assert_eq!(failure::<Error>(outcome), Error::Timeout);
    });
    assert!(start.elapsed() >= 2 * MOMENT);
    assert!(busy.counters().messages_received > 1);
}

fn epoll_tells_of_messages_beside_other_descriptors(bed: &Bed) {
    let (near, far, to) = bed.sockets();
    let (pipe, mut pipe_writer) = io::pipe().unwrap();
    far.set_nonblocking(true).unwrap();
    let watch = Watch::new(&[&far, &pipe]);
    assert_eq!(watch.ready_within(MOMENT), [0; 0]);

    near.send_to_sync(b"one", to).unwrap();
    near.send_to_sync(b"two", to).unwrap();
    for message in [b"one", b"two"] {
        assert_eq!(watch.ready_within(PATIENCE), [0]);
        assert_receives(&far, message);
    }
    assert_would_block(far.recv_bytes());
    pipe_writer.write_all(b"!").unwrap();
    assert_eq!(watch.ready_within(PATIENCE), [1]);
}

fn epoll_tells_of_streams_and_of_room_to_write(bed: &Bed) {
    let listener = bed.far.listener();
    listener.set_nonblocking(true).unwrap();
    let callers = Watch::new(&[&listener]);
    let mut near = bed.near.connect(&bed.far).unwrap();
    assert_eq!(callers.ready_within(PATIENCE), [0]);
    let (mut far, _) = listener.accept().unwrap();
    near.set_nonblocking(true).unwrap();
    far.set_nonblocking(true).unwrap();

    let (writable, readable) = (Watch::new(&[&near]), Watch::new(&[&far]));
    let sent = payload(1, 12 * MIB);
    let mut rest = &sent[..];
    while let Ok(written) = near.write(rest) {
        rest = &rest[written..];
        assert!(!rest.is_empty(), "no write would have blocked");
    }
    let mut received = vec![0; sent.len()];
    thread::scope(|scope| {
        scope.spawn(|| {
            while !rest.is_empty() {
                rest = &rest[writable.retry(|| near.write(rest))..];
            }
        });
        let mut filled = 0;
        while filled < received.len() {
            filled += readable.retry(|| far.read(&mut received[filled..]));
        }
    });
    assert_same(&received, &sent);
}

fn epoll_drives_a_socket_that_has_no_background_thread(bed: &Bed) {
    let near = bed.near.socket_with(0, |config| config.background(false));
    near.set_nonblocking(true).unwrap();
    let (watch, message) = (Watch::new(&[&near]), payload(1, MIB));
    // The first call goes unheard, so only a timer can make it again.
    near.send_to(&message, bed.far.addr(PORT)).unwrap();
    let _echo = bed.far.start(PORT, peers::echo);
    assert_same(&watch.retry(|| near.recv_bytes()).0, &message);
    watch.retry(|| near.flush());
}

fn a_close_wakes_the_threads_that_wait(bed: &Bed) {
    // One at a time, so that no frame of another case does the waking.
    let socket = bed.near.socket(0);
    assert_wakes(
        || socket.close(),
        || assert_eq!(failure::<Error>(socket.recv_bytes()), Error::Closed),
    );
    assert_eq!(failure::<Error>(socket.send_to(b"late", bed.far.addr(PORT))), Error::Closed);

    let listener = bed.far.listener();
    assert_wakes(
        || listener.close(),
        || assert_eq!(failure::<Error>(listener.accept()), Error::Closed),
    );

    let (near, _far) = bed.streams();
    assert_wakes(
        || near.shutdown(Shutdown::Both),
        || assert_eq!((&near).read(&mut [0]).unwrap(), 0),
    );
}

/// Checks that `close` ends `wait` in two other threads.
fn assert_wakes(close: impl FnOnce() -> io::Result<()>, wait: impl Fn() + Sync) {
    let start = Instant::now();
    thread::scope(|scope| {
        scope.spawn(&wait);
        scope.spawn(&wait);
        thread::sleep(MOMENT);
        close().unwrap();
    });
    assert!(start.elapsed() < PATIENCE, "a thread woke only at its timeout");
}

fn held_messages_leave_without_a_further_call(bed: &Bed) {
    let far = bed.far.socket(PORT);
    let mut sender =
        bed.near.start(bed.far.addr(PORT).to_string(), |(settings, to), mut parent| {
            let socket = settings.socket(0);
            let to = socket.resolve(to).unwrap();
            socket.send_to_sync(b"hello", to).unwrap();
            parent.send(&()).unwrap();
            (0..1000u32).for_each(|number| _ = socket.send_to(&number.to_le_bytes(), to).unwrap());
            parent.recv::<()>().unwrap();
            parent.send(&socket.counters().frames_sent).unwrap();
        });
    assert_receives(&far, b"hello");
    (0..1000u32).for_each(|number| _ = assert_receives(&far, &number.to_le_bytes()));
    sender.send(&()).unwrap();
    assert!(sender.recv::<u64>().unwrap() < 1000, "no message was held for company");
}

fn a_process_that_drops_its_socket_and_exits_has_delivered(bed: &Bed) {
    let far = bed.far.socket(PORT);
    let mut sender =
        bed.near.start(bed.far.addr(PORT).to_string(), |(settings, to), mut parent| {
            let socket = settings.socket(0);
            parent.send(&()).unwrap();
            socket.send_to(&payload(1, 3 * MIB), to).unwrap();
        });
    assert!(sender.wait().unwrap().success());
    assert_receives(&far, &payload(1, 3 * MIB));
}

fn a_forked_child_cannot_disturb_its_parent(bed: &Bed) {
    let (_echo, to) = (bed.far.start(PORT + 1, peers::echo), bed.far.addr(PORT + 1));
    let near = bed.near.socket(0);
    assert_echoes(&near, to);
    let Ok(fork::Fork::Parent(_)) = fork::fork() else {
        let refused = [near.send_to(b"from the child", to).err(), near.recv_bytes().err()];
        let is_forked = |error: &io::Error| Error::of(error) == Some(&Error::Forked);
        drop(near);
        process::exit(refused.iter().flatten().filter(|error| is_forked(error)).count() as i32);
    };
    assert!(matches!(wait().unwrap(), WaitStatus::Exited(_, 2)), "both calls are refused");
    assert_echoes(&near, to);
    assert_receives_nothing(&near);
}

fn room_to_write_is_told_until_the_next_write_and_no_longer(bed: &Bed) {
    let (mut near, mut far) = bed.streams();
    near.set_nonblocking(true).unwrap();
    let bytes = payload(1, 64 * KIB);
    let mut written = 0;
    while let Ok(len) = near.write(&bytes) {
        written += len;
    }
    // The descriptor is made only now, and a read comes between the room and the write.
    let watch = Watch::new(&[&near]);
    far.read_exact(&mut vec![0; written]).unwrap();
    assert_eq!(watch.ready_within(PATIENCE), [0]);
    assert_would_block(near.read(&mut [0]));
    assert_eq!(watch.ready_within(MOMENT), [0]);
    near.write_all(b"!").unwrap();
    assert_eq!(watch.ready_within(MOMENT), [0; 0]);
}

/// Sends to a peer that does not read until there has long been no room. Returns how many messages.
fn fill(socket: &RcpSocket, to: RcpAddr) -> usize {
    let (message, mut sent) = (payload(1, 64 * KIB), 0);
    socket.set_nonblocking(true).unwrap();
    loop {
        let before = sent;
        while socket.send_to(&message, to).is_ok() {
            sent += 1;
        }
        if sent == before {
            return sent;
        }
        thread::sleep(4 * MOMENT);
    }
}

fn a_send_to_one_peer_does_not_hide_the_room_for_another(bed: &Bed) {
    let ((near, far, to), _third) = (bed.sockets(), bed.third.socket(PORT + 1));
    let watch = Watch::new(&[&near]);
    for _ in 0..fill(&near, to) {
        far.recv_bytes().unwrap();
    }
    assert_eq!(watch.ready_within(PATIENCE), [0]);
    near.send_to(b"another", bed.third.addr(PORT + 1)).unwrap();
    assert_eq!(watch.ready_within(MOMENT), [0]);
    near.send_to(b"again", to).unwrap();
    assert_eq!(watch.ready_within(MOMENT), [0; 0]);
}

fn a_send_that_is_given_up_does_not_keep_epoll_busy(bed: &Bed) {
    let (near, far, to) = bed.sockets();
    let watch = Watch::new(&[&near]);
    for _ in 0..fill(&near, to) {
        far.recv_bytes().unwrap();
    }
    assert_eq!(watch.ready_within(PATIENCE), [0]);
    let start = Instant::now();
    while watch.ready_within(MOMENT) == [0] {
        assert_would_block(near.recv_bytes());
        assert!(start.elapsed() < PATIENCE, "the descriptor stays readable");
    }
}

fn a_timeout_covers_all_the_waits_of_a_call(bed: &Bed) {
    const TIMEOUT: Duration = Duration::from_secs(3);
    let (near, far, to) = bed.sockets();
    fill(&near, to);
    near.set_write_timeout(Some(TIMEOUT)).unwrap();
    near.set_linger(Some(Duration::ZERO)).unwrap();
    let (start, sent_before) = (Instant::now(), near.counters().messages_sent);
    thread::scope(|scope| {
        // This makes room for the message, behind more than the peer has credit for.
        scope.spawn(|| {
            thread::sleep(TIMEOUT * 2 / 3);
            while near.counters().messages_sent == sent_before && start.elapsed() < TIMEOUT {
                far.recv_bytes().unwrap();
                thread::sleep(MOMENT / 10);
            }
        });
        assert_eq!(failure::<Error>(near.send_to_sync(b"last", to)), Error::Timeout);
        assert!(start.elapsed() < TIMEOUT * 3 / 2, "the timeout began again");
    });
    assert_eq!(near.counters().messages_sent, sent_before + 1);
}

fn a_wait_can_be_interrupted(bed: &Bed) {
    static STOP: AtomicBool = AtomicBool::new(false);
    let near = bed.near.socket_with(PORT + 1, |it| it.interrupt_when(|| STOP.load(Relaxed)));
    assert_wakes(
        || {
            STOP.store(true, Relaxed);
            Ok(())
        },
        || assert_eq!(near.recv_bytes().unwrap_err().kind(), io::ErrorKind::Interrupted),
    );
    // Nothing is lost, and a call that need not wait is not interrupted.
    bed.far.socket(0).send_to_sync(b"hello", bed.near.addr(PORT + 1)).unwrap();
    assert_receives(&near, b"hello");
}

fn a_child_that_is_forked_while_a_link_opens_can_bind(bed: &Bed) {
    let is_over = AtomicBool::new(false);
    // Without a background thread a link closes with its socket, so each bind opens one.
    let bind = || RcpSocket::bind_with(":0", &bed.near.settings.config().background(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            let start = Instant::now();
            while !is_over.load(Relaxed) && start.elapsed() < PATIENCE {
                bind().unwrap();
            }
        });
        for _ in 0..20 {
            thread::sleep(MOMENT / 16);
            if let fork::Fork::Child = fork::fork().unwrap() {
                nix::unistd::alarm::set(5);
                process::exit(i32::from(bind().is_err()));
            }
            assert!(matches!(wait().unwrap(), WaitStatus::Exited(_, 0)), "the child has hung");
        }
        is_over.store(true, Relaxed);
    });
}
