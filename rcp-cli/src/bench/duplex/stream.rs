//! Messages of one size over a byte stream: RCP's, or TCP.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;

use anyhow::Result;
use rcp_sys::RcpStream;

use super::{Arrival, Duplex, Frames, RecvHalf, SendHalf, View};

/// Short messages are read many at a time, as any program that cares about their rate does.
const READ_AHEAD_BYTES: usize = 64 << 10;

pub(in crate::bench) fn duplex(stream: RcpStream, size: usize) -> io::Result<Duplex> {
    Ok(Duplex::new(stream.try_clone()?, StreamReceiver::new(stream, size)))
}

impl SendHalf for RcpStream {
    fn send(&mut self, message: &[u8]) -> Result<()> {
        Ok(self.write_all(message)?)
    }

    fn finish(&mut self) -> Result<()> {
        Ok(self.shutdown(Shutdown::Write)?)
    }

    fn frames(&self) -> Option<Frames> {
        Some(self.counters().into())
    }
}

pub(super) struct StreamReceiver<S> {
    reader: BufReader<S>,
    message: Vec<u8>,
}

impl<S: Read> StreamReceiver<S> {
    pub(super) fn new(stream: S, size: usize) -> Self {
        Self { reader: BufReader::with_capacity(READ_AHEAD_BYTES, stream), message: vec![0; size] }
    }
}

impl<S: Read + Send> RecvHalf for StreamReceiver<S> {
    fn receive(&mut self, view: View<'_>) -> Result<Arrival> {
        let size = self.message.len();
        if let Some(message) = self.reader.buffer().get(..size) {
            view(message)?;
            self.reader.consume(size);
            return Ok(Arrival::Data);
        }
        let start = self.reader.read(&mut self.message)?;
        if start == 0 {
            return Ok(Arrival::End);
        }
        self.reader.read_exact(&mut self.message[start..])?;
        view(&self.message)?;
        Ok(Arrival::Data)
    }
}
