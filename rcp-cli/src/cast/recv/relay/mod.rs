//! A receiver's side of a pass that is relayed. Its threads take the pass in and hand it on, however
//! busy the disk is, and a [`Reader`] gives the download its batches.

mod inflow;
mod steering;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rcp_sys::{Config, RcpAddr, RcpListener, RcpStream};
use tracing::{debug, info};

use crate::cast::control::OpenStreams;
use crate::cast::protocol::{RelayTerms, Request, TransferId};
use crate::cast::relay::{FRAME_HEAD_BYTES, Feeds, Log, Site, batch_len, verify};
use crate::cast::threads;

/// What the threads share.
struct Node {
    feeds: Arc<Feeds>,
    streams: OpenStreams,
    terms: RelayTerms,
    transfer: TransferId,
    sender: RcpAddr,
    config: Config,
    /// Once it has been given wrong bytes, it takes only the sender's own.
    distrusts_relays: AtomicBool,
}

impl Node {
    fn close(&self) {
        self.feeds.log.close();
        self.streams.abort();
    }
}

/// It relays until this is dropped.
pub struct Relay {
    node: Arc<Node>,
    listener: Arc<RcpListener>,
}

impl Relay {
    pub fn start(
        sender: RcpAddr,
        transfer: TransferId,
        terms: RelayTerms,
        config: &Config,
    ) -> Result<Self> {
        // The sender, or another receiver, may be on this host and have the port.
        let bind = |port: u16| RcpListener::bind_with(format!(":{port}"), config);
        let listener = bind(terms.port).or_else(|_| bind(0));
        let listener = Arc::new(listener.context("cannot listen for other nodes")?);
        let streams = OpenStreams::default();
        let control = streams.add(RcpStream::connect_with(sender, config)?);
        let (port, site) = (listener.local_addr()?.port(), Site::of_this_node(config));
        control.send(&Request::Relay { transfer, ticket: terms.ticket, port, site })?;
        let (feeds, config) = (Feeds::new(terms.history), config.clone());
        let node = Arc::new(Node {
            feeds,
            streams,
            terms,
            transfer,
            sender,
            config,
            distrusts_relays: false.into(),
        });
        let this = Self { node: Arc::clone(&node), listener: Arc::clone(&listener) };
        threads::spawn("steer", {
            let node = Arc::clone(&node);
            move || {
                _ = steering::run(&node, &control)
                    .inspect_err(|error| debug!("relaying ends: {error:#}"));
                node.close();
            }
        })?;
        threads::spawn("accept", move || {
            while let Ok((stream, _)) = listener.accept() {
                let node = Arc::clone(&node);
                // The other node turns to the sender if it gets nothing here.
                _ = threads::spawn("feed", move || feed(&node, stream));
            }
        })?;
        Ok(this)
    }

    pub fn reader(&self) -> Reader {
        Reader { node: Arc::clone(&self.node), last: 0, next: 0 }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.node.close();
        _ = self.listener.close();
    }
}

fn feed(node: &Node, stream: RcpStream) {
    let control = node.streams.add(stream);
    if let Ok((Request::Subscribe { transfer, offset }, _)) = control.recv()
        && transfer == node.transfer
        && let Err(error) = node.feeds.to_stream(&control, offset)
    {
        debug!("a node is fed no more: {error}");
    }
}

/// What has come of the pass.
pub enum Next {
    /// The sender has signed its hash, which has yet to be checked.
    Batch(Vec<u8>),
    NothingYet,
    /// The sender guides this node no more.
    CutOff,
}

/// Takes the batches in order. Where the node has fallen too far behind, it skips some.
pub struct Reader {
    node: Arc<Node>,
    /// Where the last frame that it has given begins, and the next.
    last: u64,
    next: u64,
}

impl Reader {
    pub fn next(&mut self, timeout: Duration) -> Result<Next> {
        let log = &self.node.feeds.log;
        log.set_consumed(self.next);
        self.last = self.next.max(log.marks().start);
        self.next = self.last;
        let Some(head) = copy(log, self.last, FRAME_HEAD_BYTES, timeout) else {
            return Ok(self.nothing());
        };
        let start = self.last + FRAME_HEAD_BYTES as u64;
        let batch = match batch_len(&head).map(|len| copy(log, start, len, timeout)) {
            Some(None) => return Ok(self.nothing()),
            batch => batch.flatten(),
        };
        match batch.filter(|batch| verify(&self.node.terms.key, self.last, &head, batch)) {
            Some(batch) => {
                self.next = start + batch.len() as u64;
                Ok(Next::Batch(batch))
            }
            None => self.reject().map(|()| Next::NothingYet),
        }
    }

    /// The last batch is not what the sender has made. It comes again, from the sender itself.
    pub fn reject(&mut self) -> Result<()> {
        ensure!(
            !self.node.distrusts_relays.swap(true, Relaxed),
            "data arrived damaged even from the sender itself; suspect the memory of this node or the sender"
        );
        info!("a relay has passed on wrong data; the rest comes from the sender");
        self.next = self.last;
        self.node.feeds.log.restart(self.last);
        Ok(())
    }

    fn nothing(&self) -> Next {
        if self.node.feeds.log.is_closed() { Next::CutOff } else { Next::NothingYet }
    }
}

impl Drop for Reader {
    /// The rest is only passed on.
    fn drop(&mut self) {
        self.node.feeds.log.set_consumed(u64::MAX);
    }
}

/// So many bytes from `offset` on, unless they do not come in time or are gone.
fn copy(log: &Log, offset: u64, len: usize, timeout: Duration) -> Option<Vec<u8>> {
    log.wait(Some(timeout), move |marks| marks.end >= offset + len as u64).then_some(())?;
    let mut bytes = Vec::with_capacity(len);
    while bytes.len() < len {
        let part = log.read(offset + bytes.len() as u64)?;
        bytes.extend_from_slice(&part[..part.len().min(len - bytes.len())]);
    }
    Some(bytes)
}
