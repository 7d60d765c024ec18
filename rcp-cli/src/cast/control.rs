//! The control stream between the sender and one receiver, framed into messages.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rcp_sys::RcpStream;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::manifest::MAX_ENCODED_BYTES;
use crate::peek::can_read_now;

const MAX_MESSAGE_BYTES: usize = 1 << 20;

/// A message is two little-endian 32-bit lengths, a value, and an attachment of raw bytes.
/// One thread at a time reads; any may write.
#[derive(Debug)]
pub struct ControlStream {
    stream: RcpStream,
    writing: Mutex<()>,
}

impl ControlStream {
    pub fn new(stream: RcpStream) -> Self {
        Self { stream, writing: Mutex::new(()) }
    }

    /// For the bare bytes that follow a `Subscribe`.
    pub fn stream(&self) -> &RcpStream {
        &self.stream
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        self.send_with(message, &[])
    }

    pub fn send_with(&self, message: &impl Serialize, attachment: &[u8]) -> io::Result<()> {
        let _whole = self.writing.lock();
        self.write(message, attachment)
    }

    /// The next message and its attachment.
    pub fn recv<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<u8>)> {
        let message_bytes = self.read_length(MAX_MESSAGE_BYTES)?;
        let attached_bytes = self.read_length(MAX_ENCODED_BYTES)?;
        let message =
            postcard::from_bytes(&self.read(message_bytes)?).map_err(|_| protocol_error())?;
        Ok((message, self.read(attached_bytes)?))
    }

    /// Whether [`recv`](Self::recv) has a message or an error waiting.
    pub fn is_readable(&self) -> bool {
        let _no_write_overlaps = self.writing.lock();
        can_read_now(&self.stream).unwrap_or(true)
    }

    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.stream.set_read_timeout(timeout)
    }

    /// Sends a last message, unless a write is stuck until `deadline`. A peer that misses it
    /// learns from the broken stream, so nothing here can fail.
    pub fn send_final(&self, message: &impl Serialize, deadline: Instant) {
        let Some(_whole) = self.writing.try_lock_until(deadline) else { return };
        let _ = (self.stream.set_write_timeout(Some(time_until(deadline))))
            .and_then(|()| self.write(message, &[]))
            .and_then(|()| self.stream.shutdown(Shutdown::Write));
    }

    /// Reads until the peer closes, which shows that it has received our final message.
    pub fn drain(&self, deadline: Instant) {
        let mut ignored = vec![0; 64 << 10];
        while Instant::now() < deadline
            && self.set_read_timeout(Some(time_until(deadline))).is_ok()
            && (&self.stream).read(&mut ignored).is_ok_and(|len| len > 0)
        {}
    }

    /// Delivers what was sent, if that can be done by `deadline`.
    pub fn close(&self, deadline: Instant) {
        let _ =
            self.stream.set_linger(Some(time_until(deadline))).and_then(|()| self.stream.close());
    }

    fn write(&self, message: &impl Serialize, attachment: &[u8]) -> io::Result<()> {
        let value = postcard::to_stdvec(message).map_err(io::Error::other)?;
        let lengths = [value.len(), attachment.len()].map(|len| (len as u32).to_le_bytes());
        let mut stream = &self.stream;
        stream.write_all(&[lengths.as_flattened(), &value].concat())?;
        stream.write_all(attachment)?;
        stream.flush()
    }

    fn read_length(&self, limit: usize) -> io::Result<usize> {
        let mut length = [0; 4];
        self.fill(&mut length)?;
        Some(u32::from_le_bytes(length) as usize)
            .filter(|&len| len <= limit)
            .ok_or_else(protocol_error)
    }

    fn read(&self, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn fill(&self, buffer: &mut [u8]) -> io::Result<()> {
        (&self.stream).read_exact(buffer).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => io::Error::new(ErrorKind::UnexpectedEof, "it hung up"),
            _ => error,
        })
    }
}

/// Streams that other threads may be waiting on. An exit would wait for their peers, even dead ones.
#[derive(Debug, Default)]
pub struct OpenStreams(Mutex<Vec<Weak<ControlStream>>>);

impl OpenStreams {
    pub fn add(&self, stream: RcpStream) -> Arc<ControlStream> {
        let (control, mut all) = (Arc::new(ControlStream::new(stream)), self.0.lock());
        all.retain(|it| it.strong_count() > 0);
        all.push(Arc::downgrade(&control));
        control
    }

    pub fn abort(&self) {
        self.0.lock().iter().filter_map(Weak::upgrade).for_each(|it| _ = it.stream.abort());
    }
}

/// The error for a message that cannot be decoded, or that comes out of turn.
pub fn protocol_error() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "it broke the protocol; run the same rcp-cast on both")
}

/// Never zero, which a timeout cannot be.
fn time_until(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1))
}
