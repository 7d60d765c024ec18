//! Values between a test and a process that it has started, as lines of JSON.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// One end of the connection between a [`Process`](super::Process) and the test that started it.
#[derive(Debug)]
pub struct Pipe(BufReader<UnixStream>);

impl Pipe {
    pub(super) fn new(stream: UnixStream) -> Self {
        Self(BufReader::new(stream))
    }

    pub(super) fn try_clone(&self) -> io::Result<Self> {
        self.0.get_ref().try_clone().map(Self::new)
    }

    pub(super) fn to_parent() -> io::Result<Self> {
        Ok(Self::new(io::stdin().as_fd().try_clone_to_owned()?.into()))
    }

    /// Sends a value to the other end.
    pub fn send(&mut self, value: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(value)?;
        line.push(b'\n');
        self.0.get_mut().write_all(&line)
    }

    /// Waits for the other end's next value. Fails with `UnexpectedEof` if that end has gone.
    pub fn recv<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = Vec::new();
        self.0.read_until(b'\n', &mut line)?;
        Ok(serde_json::from_slice(&line)?)
    }
}
