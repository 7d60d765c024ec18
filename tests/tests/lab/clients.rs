//! One client does not hurt the others, though the server's loop takes no care.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use rcp_sys::lab::Pipe;
use rcp_sys::{Cause, Channel, Error, RcpSocket};

use crate::bed::{Bed, PATIENCE, PORT, Settings};
use crate::support::*;

on_every_link! {
    a_client_that_dies_with_many_replies_due_holds_up_nobody,
    a_client_that_never_reads_holds_up_nobody,
    a_client_that_reads_late_gets_every_reply,
    a_restarted_client_gets_no_reply_to_an_old_request,
    a_restarted_client_inherits_no_error,
    a_message_that_is_too_long_stands_in_nobodys_way,
}

const REPLY_LEN: usize = 100_000;
const CLIENT_PORT: u16 = PORT + 1;

/// A request is a seed, and how many replies are wanted.
fn request(seed: u32, replies: u32) -> Vec<u8> {
    [seed, replies].map(u32::to_le_bytes).concat()
}

/// Receives, replies and counts its errors, until the socket is closed.
fn serve(socket: &RcpSocket, errors: &AtomicUsize) {
    let mut buffer = [0; 1024];
    loop {
        match socket.recv_from(&mut buffer) {
            Ok((_, client)) => {
                let [seed, replies] = [0, 1].map(|at| u32::from_le_bytes(buffer.as_chunks().0[at]));
                let reply = payload(seed.into(), REPLY_LEN);
                let failed = (0..replies).filter(|_| socket.send_to(&reply, client).is_err());
                errors.fetch_add(failed.count(), Relaxed);
            }
            Err(error) if Error::of(&error) == Some(&Error::Closed) => return,
            Err(_) => _ = errors.fetch_add(1, Relaxed),
        }
    }
}

/// Runs `case` beside that loop on `server`, and returns the loop's count of errors.
fn beside(server: &RcpSocket, bed: &Bed, case: impl FnOnce()) -> usize {
    struct Closer<'a>(&'a RcpSocket);
    impl Drop for Closer<'_> {
        fn drop(&mut self) {
            _ = self.0.close();
        }
    }
    let errors = AtomicUsize::new(0);
    server.set_write_timeout(None).unwrap();
    server.set_linger(Some(MOMENT)).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| bed.near.host.run(|| serve(server, &errors)));
        let _closer = Closer(server);
        case();
    });
    errors.into_inner()
}

#[track_caller]
fn assert_served(client: &RcpSocket, bed: &Bed, seeds: std::ops::Range<u32>) {
    let start = Instant::now();
    for seed in seeds {
        client.send_to(&request(seed, 1), bed.near.addr(PORT)).unwrap();
        assert_receives(client, &payload(seed.into(), REPLY_LEN));
    }
    assert!(start.elapsed() < PATIENCE / 2, "the server waited for a peer timeout");
}

/// Makes so many requests for so many replies each, and never reads.
fn greedy((settings, (to, requests, replies)): (Settings, (String, u32, u32)), mut parent: Pipe) {
    let socket = settings.socket(CLIENT_PORT);
    (0..requests).for_each(|seed| _ = socket.send_to(&request(seed, replies), &to).unwrap());
    socket.flush().unwrap();
    parent.send(&()).unwrap();
    _ = parent.recv::<()>();
}

fn a_client_that_dies_with_many_replies_due_holds_up_nobody(bed: &Bed) {
    let (server, other) = (bed.near.socket(PORT), bed.third.socket(0));
    beside(&server, bed, || {
        for (requests, replies) in [(200, 1), (1, 200), (1, 1000)] {
            let to = bed.near.addr(PORT).to_string();
            bed.far.start((to, requests, replies), greedy).kill().unwrap();
            assert_served(&other, bed, 0..20);
        }
    });
}

fn a_client_that_never_reads_holds_up_nobody(bed: &Bed) {
    let (server, other) = (bed.near.socket(PORT), bed.third.socket(0));
    let errors = beside(&server, bed, || {
        let _deaf = bed.far.start((bed.near.addr(PORT).to_string(), 2000, 1), greedy);
        assert_served(&other, bed, 0..20);
        assert!(server.peers().iter().all(|peer| peer.queued_bytes < 33 * MIB));
    });
    assert!((1500..2000).contains(&errors), "{errors} replies were refused");
}

fn a_client_that_reads_late_gets_every_reply(bed: &Bed) {
    let (server, late, other) = (bed.near.socket(PORT), bed.far.socket(0), bed.third.socket(0));
    let errors = beside(&server, bed, || {
        (0..200).for_each(|seed| _ = late.send_to(&request(seed, 1), bed.near.addr(PORT)).unwrap());
        late.flush().unwrap();
        assert_served(&other, bed, 0..3);
        (0..200).for_each(|seed| _ = assert_receives(&late, &payload(seed, REPLY_LEN)));

        // With nobody else waiting, it waits for as long as it takes.
        late.send_to(&request(7, 500), bed.near.addr(PORT)).unwrap();
        thread::sleep(30 * MOMENT);
        (0..500).for_each(|_| _ = assert_receives(&late, &payload(7, REPLY_LEN)));
    });
    assert_eq!(errors, 0);
}

fn a_restarted_client_gets_no_reply_to_an_old_request(bed: &Bed) {
    let (server, to) = (bed.near.socket(PORT), bed.near.addr(PORT));
    bed.far.start((to.to_string(), 3, 2), greedy).kill().unwrap();
    // The server is at work on the first old request, and has yet to read the other two.
    let (_, from) = server.recv_bytes().unwrap();
    let restarted = bed.far.socket(CLIENT_PORT);
    restarted.send_to_sync(&request(100, 1), to).unwrap();
    assert_eq!(lost_peer(server.send_to(b"late", from)), (from, Cause::Restarted));

    let errors = beside(&server, bed, || {
        assert_receives(&restarted, &payload(100, REPLY_LEN));
        assert_served(&restarted, bed, 101..104);
    });
    assert_eq!(errors, 4);
}

fn a_restarted_client_inherits_no_error(bed: &Bed) {
    let (server, to) = (bed.near.impatient().socket(PORT), bed.near.addr(PORT));
    for waits_for_the_timeout in [false, true] {
        bed.far.start((to.to_string(), 1, 1), greedy).kill().unwrap();
        let (_, from) = server.recv_bytes().unwrap();
        server.send_to(b"for the old one", from).unwrap();
        eventually(|| !waits_for_the_timeout || server.peers().is_empty());

        let restarted = bed.far.socket(CLIENT_PORT);
        restarted.send_to(b"new", to).unwrap();
        assert_eq!(assert_receives(&server, b"new"), from);
        server.send_to_sync(b"for the new one", from).unwrap();
        assert_receives(&restarted, b"for the new one");
        assert_eq!(lost_peer(server.flush()).0, from, "the loss is still told");
        server.flush().unwrap();
    }
}

fn a_message_that_is_too_long_stands_in_nobodys_way(bed: &Bed) {
    let (server, to) = (bed.near.socket(PORT), bed.near.addr(PORT));
    let (wordy, other, mut buffer) = (bed.far.socket(0), bed.third.socket(0), [0; 100]);
    wordy.send_to_sync(&payload(1, 5000), to).unwrap();
    wordy.send_to_sync(b"behind it", to).unwrap();
    wordy.wait(&wordy.send(b"beside it", to, Channel::ordered(1)).unwrap()).unwrap();
    other.send_to_sync(b"another's", to).unwrap();

    let too_short = |given| Error::BufferTooShort { needed: 5000, given };
    assert_eq!(failure::<Error>(server.recv_from(&mut buffer)), too_short(100));
    for expected in [b"beside it", b"another's"] {
        let len = server.recv(&mut buffer).unwrap();
        assert_eq!(&buffer[..len], expected);
    }
    server.set_read_timeout(Some(MOMENT)).unwrap();
    assert_would_block(server.recv(&mut buffer));

    assert_eq!(failure::<Error>(server.recv(&mut [0; 200])), too_short(200));
    assert_receives(&server, &payload(1, 5000));
    assert_receives(&server, b"behind it");
}
