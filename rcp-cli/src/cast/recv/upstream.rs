//! A receiver's connection to the sender: requests and replies on the control stream.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use anyhow::{Context, Error, Result, anyhow};
use parking_lot::Mutex;
use rcp_sys::{Config, RcpAddr, RcpStream};

use super::compare::DigestPeer;
use super::relay::{self, Relay};
use crate::addresses::own_interface;
use crate::cast::anchor::Anchor;
use crate::cast::blocks::BlockHashes;
use crate::cast::control::{ControlStream, protocol_error};
use crate::cast::protocol::{
    Digest, Hello, Particulars, PipeEnd, RelayTerms, Reply, Request, TransferId,
};
use crate::output::printable;

/// More than the batches that answer one `Fetch`.
const MAX_UNREAD_REPLIES: usize = 64;

/// What the sender has admitted this receiver to.
pub enum Offer {
    /// With the encoded manifest.
    Files(Vec<u8>),
    Pipe(PipeEnd),
}

pub struct Upstream {
    control: Arc<ControlStream>,
    sender: RcpAddr,
    config: Config,
    /// It outlasts the download, for the nodes that this one feeds.
    relay: Mutex<Option<Relay>>,
    /// Replies that [`check`](Self::check) has read ahead. Reading the stream requires this lock.
    unread: Mutex<VecDeque<(Reply, Vec<u8>)>>,
    /// The first failure. Later errors of the stream only follow from it.
    failure: OnceLock<String>,
}

impl Upstream {
    /// Connects to the sender and asks to be admitted, if its transfer has the `expected` name.
    pub fn connect(
        sender: RcpAddr,
        hello: Hello,
        expected: Option<&OsStr>,
        config: &Config,
    ) -> Result<(Self, Offer)> {
        let stream =
            RcpStream::connect_with(sender, config).context("cannot connect to the sender")?;
        let control = Arc::new(ControlStream::new(stream));
        let upstream = Self {
            control,
            sender,
            config: config.clone(),
            relay: Mutex::default(),
            unread: Mutex::default(),
            failure: OnceLock::new(),
        };
        let ips = own_interface(config).map(|it| it.ips).unwrap_or_default();
        let particulars = Particulars { expected: expected.map(Into::into), ips };
        upstream.send_with(&Request::Hello(hello), &postcard::to_stdvec(&particulars)?)?;
        match upstream.recv()? {
            (Reply::Files, manifest) => Ok((upstream, Offer::Files(manifest))),
            (Reply::Pipe(end), _) => Ok((upstream, Offer::Pipe(end))),
            _ => Err(upstream.unexpected_reply()),
        }
    }

    /// Takes part in a pass that is relayed.
    pub fn relay(&self, transfer: TransferId, terms: RelayTerms) -> Result<relay::Reader> {
        let relay = Relay::start(self.sender, transfer, terms, &self.config)?;
        Ok(self.relay.lock().insert(relay).reader())
    }

    pub fn control(&self) -> Arc<ControlStream> {
        Arc::clone(&self.control)
    }

    pub fn send(&self, request: &Request) -> Result<()> {
        self.send_with(request, &[])
    }

    pub fn send_with(&self, request: &Request, attachment: &[u8]) -> Result<()> {
        // A sender that gives up says why before it hangs up.
        self.control.send_with(request, attachment).or_else(|error| {
            self.check()?;
            Err(self.lost(error))
        })
    }

    pub fn recv(&self) -> Result<(Reply, Vec<u8>)> {
        let mut unread = self.unread.lock();
        unread.pop_front().map_or_else(|| self.read(), Ok)
    }

    /// The start of the first file.
    pub fn head(&self) -> Result<Vec<u8>> {
        self.send(&Request::Head)?;
        let (Reply::Head, head) = self.recv()? else { return Err(self.unexpected_reply()) };
        Ok(head)
    }

    pub fn anchors(&self, numbers: &[usize]) -> Result<Vec<Anchor>> {
        self.send(&Request::Anchors(numbers.to_vec()))?;
        match self.recv()? {
            (Reply::Anchors(anchors), _) if anchors.len() == numbers.len() => Ok(anchors),
            _ => Err(self.unexpected_reply()),
        }
    }

    pub fn block_hashes(&self, numbers: Vec<usize>) -> Result<Vec<BlockHashes>> {
        self.send(&Request::BlockHashes(numbers))?;
        let (Reply::BlockHashes(hashes), _) = self.recv()? else {
            return Err(self.unexpected_reply());
        };
        Ok(hashes)
    }

    /// Fails if the sender has given up or died. Any thread may ask.
    pub fn check(&self) -> Result<()> {
        let mut unread = self.unread.lock();
        while unread.len() < MAX_UNREAD_REPLIES && self.control.is_readable() {
            unread.push_back(self.read()?);
        }
        self.failure.get().map_or(Ok(()), |failure| Err(anyhow!("{failure}")))
    }

    pub fn end(&self, result: &Request, deadline: Instant) {
        self.control.send_final(result, deadline);
        self.control.drain(deadline);
        self.control.close(Instant::now());
    }

    pub fn unexpected_reply(&self) -> Error {
        self.lost(protocol_error())
    }

    pub fn lost(&self, error: io::Error) -> Error {
        self.fail(format!("lost the sender at {}: {error}", self.sender))
    }

    fn read(&self) -> Result<(Reply, Vec<u8>)> {
        let (what, reason) = match self.control.recv().map_err(|error| self.lost(error))? {
            (Reply::Refused(reason), _) => ("turned this node away", reason),
            (Reply::Aborted(reason), _) => ("gave up", reason),
            reply => return Ok(reply),
        };
        Err(self.fail(format!("the sender {what}: {}", printable(&reason))))
    }

    fn fail(&self, cause: String) -> Error {
        anyhow!("{}", self.failure.get_or_init(|| cause))
    }
}

impl DigestPeer for Upstream {
    fn announce(&self, numbers: &[usize]) -> Result<()> {
        self.send(&Request::Compare(numbers.to_vec()))
    }

    fn compare(&self, digests: Vec<Option<Digest>>) -> Result<Vec<bool>> {
        self.send(&Request::Digests(digests))?;
        match self.recv()? {
            (Reply::Same(verdicts), _) => Ok(verdicts),
            _ => Err(self.unexpected_reply()),
        }
    }
}
