//! A descriptor is readable and writable as a kernel socket is, for `poll` and for mio.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::thread;
use std::time::Duration;

use mio::{Events, Interest, Poll, Token};
use nix::poll::{PollFd, PollFlags, poll};
use rcp_sys::{Error, RcpStream};

use crate::bed::{Bed, PATIENCE, Setup};
use crate::support::*;

on_every_link! {
    a_stream_is_writable_only_while_it_has_room,
    a_half_closed_stream_lets_a_level_triggered_loop_sleep,
    mio_tells_reading_from_writing,
    mio_drives_an_echo_server,
    mio_tells_of_room_for_a_message,
}

const READ: PollFlags = PollFlags::POLLIN;
const WRITE: PollFlags = PollFlags::POLLOUT;
const BOTH: Interest = Interest::READABLE.add(Interest::WRITABLE);

fn is_ready(socket: &impl AsFd, wanted: PollFlags, timeout: Duration) -> bool {
    poll(&mut [PollFd::new(socket.as_fd(), wanted)], timeout.as_millis() as u16).unwrap() > 0
}

/// Repeats `send` until the peer's credit is spent and the queue is full. Returns what it took.
fn fill(socket: &impl AsFd, mut send: impl FnMut(&[u8]) -> std::io::Result<usize>) -> usize {
    let (bytes, mut sent) = (payload(1, 64 * KIB), 0);
    loop {
        match send(&bytes) {
            Ok(len) => sent += len,
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::WouldBlock);
                if !is_ready(socket, WRITE, 10 * MOMENT) {
                    return sent;
                }
            }
        }
    }
}

fn fill_stream(mut stream: &RcpStream) -> usize {
    stream.set_nonblocking(true).unwrap();
    fill(&stream, move |bytes| stream.write(bytes))
}

/// Whether any event says readable, and whether any says writable.
fn events_within(poll: &mut Poll, timeout: Duration) -> (bool, bool) {
    let mut events = Events::with_capacity(8);
    poll.poll(&mut events, Some(timeout)).unwrap();
    (events.iter().any(|it| it.is_readable()), events.iter().any(|it| it.is_writable()))
}

fn a_stream_is_writable_only_while_it_has_room(bed: &Bed) {
    let (mut near, mut far) = bed.streams();
    assert!(is_ready(&near, WRITE, Duration::ZERO) && !is_ready(&near, READ, MOMENT));
    let written = fill_stream(&near);
    assert!(!is_ready(&near, READ | WRITE, MOMENT));
    far.write_all(b"?").unwrap();
    assert!(is_ready(&near, READ, PATIENCE) && !is_ready(&near, WRITE, MOMENT));
    far.read_exact(&mut vec![0; written]).unwrap();
    assert!(is_ready(&near, WRITE, PATIENCE));
    near.write_all(b"!").unwrap();
}

fn a_half_closed_stream_lets_a_level_triggered_loop_sleep(bed: &Bed) {
    let (mut near, mut far) = bed.streams();
    let written = fill_stream(&near);
    far.shutdown(Shutdown::Write).unwrap();
    assert!(is_ready(&near, READ, PATIENCE));
    assert_eq!(near.read(&mut [0]).unwrap(), 0);
    assert!(!is_ready(&near, READ | WRITE, MOMENT));
    assert_eq!(near.read(&mut [0]).unwrap(), 0);

    far.read_exact(&mut vec![0; written]).unwrap();
    assert!(is_ready(&near, WRITE, PATIENCE) && is_ready(&near, READ, PATIENCE));
    near.write_all(b"!").unwrap();
    assert!(!is_ready(&near, READ, MOMENT));
}

fn mio_tells_reading_from_writing(bed: &Bed) {
    let ((mut near, mut far), mut poll) = (bed.streams(), Poll::new().unwrap());
    let written = fill_stream(&near);
    poll.registry().register(&mut near, Token(0), BOTH).unwrap();
    assert_eq!(events_within(&mut poll, MOMENT), (false, false));

    for byte in [b"1", b"2"] {
        far.write_all(byte).unwrap();
        assert_eq!(events_within(&mut poll, PATIENCE), (true, false));
        assert_eq!(near.read(&mut [0; 8]).unwrap(), 1);
    }
    far.read_exact(&mut vec![0; written]).unwrap();
    assert_eq!(events_within(&mut poll, PATIENCE), (false, true));

    poll.registry().reregister(&mut near, Token(0), Interest::READABLE).unwrap();
    far.shutdown(Shutdown::Write).unwrap();
    assert_eq!(events_within(&mut poll, PATIENCE), (true, false));
    poll.registry().deregister(&mut near).unwrap();
}

fn mio_drives_an_echo_server(bed: &Bed) {
    let (mut listener, mut poll) = (bed.far.listener(), Poll::new().unwrap());
    poll.registry().register(&mut listener, Token(0), Interest::READABLE).unwrap();
    assert_would_block(listener.accept());
    let client = bed.near.connect(&bed.far).unwrap();
    assert_eq!(events_within(&mut poll, PATIENCE), (true, false));
    let (mut stream, _) = listener.accept().unwrap();
    poll.registry().register(&mut stream, Token(1), BOTH).unwrap();

    thread::scope(|scope| {
        scope.spawn(|| pour(&client, &client, 24 * MIB));
        let (mut buffer, mut unsent) = (vec![0; MIB], 0..0);
        loop {
            let is_reading = unsent.is_empty();
            let moved = match is_reading {
                true => stream.read(&mut buffer),
                false => stream.write(&buffer[unsent.clone()]),
            };
            match moved {
                Ok(0) => break stream.shutdown(Shutdown::Write).unwrap(),
                Ok(len) if is_reading => unsent = 0..len,
                Ok(len) => unsent.start += len,
                Err(error) => loop {
                    assert_eq!(error.kind(), ErrorKind::WouldBlock);
                    let (is_readable, is_writable) = events_within(&mut poll, PATIENCE);
                    assert!(is_readable || is_writable, "mio stayed silent");
                    if (is_reading && is_readable) || (!is_reading && is_writable) {
                        break;
                    }
                },
            }
        }
    });
}

fn mio_tells_of_room_for_a_message(bed: &Bed) {
    let ((mut near, far, to), mut poll) = (bed.sockets(), Poll::new().unwrap());
    poll.registry().register(&mut near, Token(0), BOTH).unwrap();
    assert_eq!(events_within(&mut poll, PATIENCE), (false, true));
    let sent = fill(&near, |bytes| near.send_to(bytes, to));
    assert_eq!(events_within(&mut poll, MOMENT), (false, false));
    (0..sent / (64 * KIB)).for_each(|_| _ = far.recv_bytes().unwrap());
    assert_eq!(events_within(&mut poll, PATIENCE), (false, true));
    near.send_to(b"more", to).unwrap();
    assert_receives(&far, b"more");
}

#[test]
fn mio_refuses_a_socket_that_has_no_background_thread() {
    Setup::LOCALHOST.test(|bed| {
        let mut socket = bed.near.socket_with(0, |config| config.background(false));
        let registered = Poll::new().unwrap().registry().register(&mut socket, Token(0), BOTH);
        assert_mentions(&failure::<Error>(registered), &["`Config::background`"]);
    });
}
