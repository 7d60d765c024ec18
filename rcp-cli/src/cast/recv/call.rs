//! A receiver's end of its line.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Error, Result, anyhow, bail};
use rcp_sys::{Config, RcpAddr, RcpStream};

use super::compare::Judge;
use crate::cast::line::{Line, garbled};
use crate::cast::protocol::{Digest, Hello, Reply, Request};
use crate::output::printable;

/// What the sender has admitted this receiver to.
pub enum Offer {
    /// With the encoded manifest.
    Files(Vec<u8>),
    Pipe,
}

pub struct Call {
    line: Arc<Line>,
    sender: RcpAddr,
}

impl Call {
    /// Calls the sender and asks to be admitted.
    pub fn place(sender: RcpAddr, hello: Hello, config: &Config) -> Result<(Self, Offer)> {
        let stream = RcpStream::connect_with(sender, config).context("cannot call the sender")?;
        let call = Self { line: Arc::new(Line::new(stream)), sender };
        call.send(&Request::Hello(hello))?;
        match call.recv()? {
            (Reply::Files, manifest) => Ok((call, Offer::Files(manifest))),
            (Reply::Pipe, _) => Ok((call, Offer::Pipe)),
            _ => Err(call.out_of_turn()),
        }
    }

    pub fn line(&self) -> Arc<Line> {
        Arc::clone(&self.line)
    }

    pub fn send(&self, request: &Request) -> Result<()> {
        self.send_with(request, &[])
    }

    pub fn send_with(&self, request: &Request, attachment: &[u8]) -> Result<()> {
        // A sender that gives up says why before it hangs up.
        self.line.send_with(request, attachment).or_else(|error| {
            self.check()?;
            Err(self.lost(error))
        })
    }

    pub fn recv(&self) -> Result<(Reply, Vec<u8>)> {
        match self.line.recv().map_err(|error| self.lost(error))? {
            (Reply::Refused(reason), _) => {
                bail!("the sender turned this node away: {}", printable(&reason))
            }
            (Reply::Aborted(reason), _) => bail!("the sender gave up: {}", printable(&reason)),
            reply => Ok(reply),
        }
    }

    /// Fails if the sender has given up or died. It says nothing else unasked.
    pub fn check(&self) -> Result<()> {
        if self.line.has_news().map_err(|error| self.lost(error))? {
            self.recv()?;
            return Err(self.out_of_turn());
        }
        Ok(())
    }

    pub fn end(&self, result: &Request, deadline: Instant) {
        self.line.say_last(result, deadline);
        self.line.drain(deadline);
        self.line.hang_up(Instant::now());
    }

    pub fn out_of_turn(&self) -> Error {
        self.lost(garbled())
    }

    pub fn lost(&self, error: io::Error) -> Error {
        anyhow!("lost the sender at {}: {error}", self.sender)
    }
}

impl Judge for Call {
    fn announce(&self, numbers: &[usize]) -> Result<()> {
        self.send(&Request::Compare(numbers.to_vec()))
    }

    fn judge(&self, digests: Vec<Option<Digest>>) -> Result<Vec<bool>> {
        self.send(&Request::Digests(digests))?;
        match self.recv()? {
            (Reply::Same(verdicts), _) => Ok(verdicts),
            _ => Err(self.out_of_turn()),
        }
    }
}
