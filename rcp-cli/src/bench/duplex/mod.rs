//! Every transport behind the same two traits, so that one piece of code measures them all.

pub(super) mod asynchronous;
pub(super) mod group;
pub(super) mod message;
pub(super) mod raw;
pub(super) mod stream;
pub(super) mod tcp;
pub(super) mod udp;

use std::io;
use std::time::{Duration, Instant};

use anyhow::Result;
use rcp_sys::Counters;
use serde::{Deserialize, Serialize};

use super::payload::{Payload, Payloads};

/// How long an unreliable transport waits before it takes a message for lost.
const LOSS_TIMEOUT: Duration = Duration::from_millis(100);

/// How an end waits for its socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Waiting {
    /// As its transport does by default.
    Default,
    Spin,
}

/// One end of a run.
pub(super) struct Duplex {
    pub(super) tx: Box<dyn SendHalf>,
    pub(super) rx: Box<dyn RecvHalf>,
}

impl Duplex {
    pub(super) fn new(tx: impl SendHalf + 'static, rx: impl RecvHalf + 'static) -> Self {
        Self { tx: Box::new(tx), rx: Box::new(rx) }
    }
}

/// The sending half of a [`Duplex`].
pub(super) trait SendHalf: Send {
    /// Sends a message. An unreliable transport cuts it into datagrams.
    fn send(&mut self, message: &[u8]) -> Result<()>;

    /// The same, for transports that can do better with memory that they may keep.
    fn send_payload(&mut self, payload: Payload<'_>) -> Result<()> {
        self.send(&payload)
    }

    /// Sends the next `count` payloads, back to back.
    fn send_several(&mut self, payloads: &mut Payloads, count: usize) -> Result<()> {
        (0..count).try_for_each(|_| self.send_payload(payloads.next()))
    }

    /// Marks the end of the data. On an unreliable transport it may take several calls.
    fn finish(&mut self) -> Result<()>;

    /// How an unreliable transport cuts messages.
    fn datagrams(&self) -> Option<Datagrams> {
        None
    }

    /// The frames sent so far, where the transport tells.
    fn frames(&self) -> Option<Frames> {
        None
    }
}

/// Inspects a message or a datagram in the transport's own buffer.
pub(super) type View<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

/// The receiving half of a [`Duplex`].
pub(super) trait RecvHalf: Send {
    /// Waits for data, and shows it to `view`.
    fn receive(&mut self, view: View<'_>) -> Result<Arrival>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Arrival {
    Data,
    /// The other side has finished.
    End,
    /// The wait has ended on a transport that cannot tell whether anyone is there.
    Nothing,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Datagrams {
    /// The payload of a full one.
    pub(super) size: usize,
    /// How many one system call takes.
    pub(super) per_call: usize,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub(super) struct Frames {
    pub(super) sent: u64,
    pub(super) resent: u64,
}

impl From<Counters> for Frames {
    fn from(counters: Counters) -> Self {
        Self { sent: counters.frames_sent, resent: counters.frames_resent }
    }
}

impl Frames {
    pub(super) fn plus(self, other: Self) -> Self {
        Self { sent: self.sent + other.sent, resent: self.resent + other.resent }
    }
}

/// Repeats a non-blocking call until it does something, or until `timeout` has run out.
fn spin<T>(timeout: Duration, mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    // The clock is slow beside a look at a ring, and would delay the look that succeeds.
    const CALLS_PER_CLOCK_READ: usize = 1024;
    let mut started = None;
    loop {
        for _ in 0..CALLS_PER_CLOCK_READ {
            match call() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                done => return done,
            }
        }
        if started.get_or_insert_with(Instant::now).elapsed() > timeout {
            return Err(io::ErrorKind::WouldBlock.into());
        }
    }
}

/// Makes a call on a socket that either spins or has `timeout` as its own timeout.
fn retry<T>(
    waiting: Waiting,
    timeout: Duration,
    mut call: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    loop {
        match if waiting == Waiting::Spin { spin(timeout, &mut call) } else { call() } {
            // A call with a timeout ends so when the process is stopped and continued.
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            done => return done,
        }
    }
}
