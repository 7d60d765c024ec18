//! What many cases do and check.

use std::fmt::Debug;
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::time::{Duration, Instant};
use std::{fs, thread};

use rcp_sys::{Cause, Error, RcpAddr, RcpSocket, RcpStream};
pub use rcp_tests::payload;

use crate::bed::PATIENCE;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
/// Long enough for a wait to be a real one.
pub const MOMENT: Duration = Duration::from_millis(50);

/// The typed cause of a call that must have failed.
#[track_caller]
pub fn failure<E: std::error::Error + Send + Sync + 'static>(result: io::Result<impl Sized>) -> E {
    let Err(error) = result else { panic!("the call succeeded") };
    error.downcast().unwrap_or_else(|other| panic!("the error is of another type: {other:?}"))
}

/// The peer that a call has failed on, and why.
#[track_caller]
pub fn lost_peer(result: io::Result<impl Sized>) -> (RcpAddr, Cause) {
    match failure(result) {
        Error::Peer { addr, cause, .. } => (addr, cause),
        other => panic!("the error names no peer: {other:?}"),
    }
}

#[track_caller]
pub fn assert_would_block(result: io::Result<impl Debug>) {
    assert_eq!(result.unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[track_caller]
pub fn assert_mentions(error: &impl ToString, words: &[&str]) {
    let text = error.to_string();
    assert!(words.iter().all(|word| text.contains(word)), "{text:?} lacks one of {words:?}");
}

/// Compares without printing megabytes.
#[track_caller]
pub fn assert_same(got: &[u8], expected: &[u8]) {
    assert_eq!(got.len(), expected.len());
    if got != expected {
        panic!("byte {:?} differs", got.iter().zip(expected).position(|(a, b)| a != b));
    }
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "the condition never held");
        thread::sleep(Duration::from_millis(2));
    }
}

/// Waits for half a second in which no thread of these processes runs, but for the calling one.
#[track_caller]
pub fn assert_falls_asleep(processes: &[u32]) {
    let own = nix::unistd::gettid().to_string();
    let activity = || -> Vec<String> {
        let threads =
            processes.iter().flat_map(|id| fs::read_dir(format!("/proc/{id}/task")).unwrap());
        let others = threads.map(Result::unwrap).filter(|thread| thread.file_name() != *own);
        // A thread may end meanwhile.
        let statuses = others.flat_map(|thread| fs::read_to_string(thread.path().join("status")));
        let tells = |line: &&str| line.starts_with("State:") || line.contains("ctxt_switches:");
        statuses.map(|status| status.lines().filter(tells).collect()).collect()
    };
    eventually(|| {
        let before = activity();
        thread::sleep(10 * MOMENT);
        activity() == before && !before.concat().contains("running")
    });
}

#[track_caller]
pub fn assert_receives(socket: &RcpSocket, expected: &[u8]) -> RcpAddr {
    let (message, from) = socket.recv_bytes().unwrap();
    assert_same(&message, expected);
    from
}

#[track_caller]
pub fn assert_receives_nothing(socket: &RcpSocket) {
    socket.set_read_timeout(Some(MOMENT)).unwrap();
    assert_would_block(socket.recv_bytes());
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
}

/// Sends a fresh message to an echoing peer, and checks the answer.
#[track_caller]
pub fn assert_echoes(socket: &RcpSocket, peer: RcpAddr) {
    let message = payload(fastrand::u64(..), 3000);
    socket.send_to(&message, peer).unwrap();
    assert_eq!(assert_receives(socket, &message), peer);
}

/// Writes fresh bytes to an echoing stream, and checks the answer.
#[track_caller]
pub fn assert_stream_echoes(mut stream: &RcpStream) {
    let (sent, mut answer) = (payload(fastrand::u64(..), 3000), [0; 3000]);
    stream.write_all(&sent).unwrap();
    stream.read_exact(&mut answer).unwrap();
    assert_same(&answer, &sent);
}

/// Sends messages of these lengths, and checks that they arrive whole, once and in order.
pub fn transfer(sender: &RcpSocket, receiver: &RcpSocket, lengths: &[usize]) {
    let (to, first_seed) = (receiver.local_addr().unwrap(), u64::from(fastrand::u32(..)));
    let messages = || (first_seed..).zip(lengths).map(|(seed, &len)| payload(seed, len));
    thread::scope(|scope| {
        scope.spawn(|| {
            messages().for_each(|message| _ = sender.send_to(&message, to).unwrap());
            sender.flush().unwrap();
        });
        messages().for_each(|message| _ = assert_receives(receiver, &message));
    });
    receiver.set_nonblocking(true).unwrap();
    assert_would_block(receiver.recv_bytes());
    receiver.set_nonblocking(false).unwrap();
}

/// Lengths from nothing to many frames, of about `total` bytes.
pub fn mixed_lengths(total: usize) -> Vec<usize> {
    const ROUND: [usize; 8] = [0, 1, 17, 900, 1500, 9000, 30_000, 300_000];
    ROUND.repeat(total.div_ceil(ROUND.iter().sum()))
}

/// Writes `len` bytes in uneven pieces and finishes, and checks that exactly those are read.
pub fn pour(mut writer: &RcpStream, mut reader: &RcpStream, len: usize) {
    let (sent, mut read) = (payload(fastrand::u64(..), len), Vec::new());
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut rest = &sent[..];
            for piece in mixed_lengths(len) {
                writer.write_all(rest.split_off(..piece.min(rest.len())).unwrap()).unwrap();
            }
            writer.shutdown(Shutdown::Write).unwrap();
        });
        reader.read_to_end(&mut read).unwrap();
    });
    assert_same(&read, &sent);
}
