//! Looking at a blocking stream without waiting.

use std::io::{self, ErrorKind};

use rcp_sys::RcpStream;

/// Whether bytes or the stream's end have come. A write on another thread must not overlap this,
/// since the stream is non-blocking for a moment.
pub(crate) fn can_read_now(stream: &RcpStream) -> io::Result<bool> {
    stream.set_nonblocking(true)?;
    let peeked = stream.peek(&mut [0]);
    stream.set_nonblocking(false)?;
    match peeked {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
        peeked => peeked.map(|_| true),
    }
}
