//! The two ways by which the pass comes: a parent's stream, and a rack's multicast. Both add to the
//! log, and what comes twice counts once.

use std::io::{self, Read};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::Bytes;
use parking_lot::Mutex;
use rcp_sys::{Error, GroupReceiver, RcpAddr, RcpStream};
use tracing::debug;

use super::Node;
use crate::cast::batch::MAX_BATCH_BYTES;
use crate::cast::control::ControlStream;
use crate::cast::protocol::Request;
use crate::cast::relay::{Marks, parse_part};
use crate::cast::threads;

/// A rack that has brought nothing for this long is heard no more.
const RACK_SILENCE: Duration = Duration::from_secs(1);

/// Adds bytes once the reader has left room, and all before them has come. Returns whether it may go on.
fn add(node: &Node, offset: u64, bytes: &Bytes, is_from_sender: bool) -> bool {
    let log = &node.feeds.log;
    let (end, history) = (offset + bytes.len() as u64, log.history());
    let fits = move |it: Marks| offset <= it.end && end.saturating_sub(it.consumed) <= history;
    log.wait(None, fits)
        && (is_from_sender || !node.distrusts_relays.load(Relaxed))
        && log.append(offset, bytes)
}

/// Takes the pass from one parent, until it is dropped.
pub(super) struct Subscription(Arc<StreamState>);

#[derive(Default)]
struct StreamState {
    control: OnceLock<Arc<ControlStream>>,
    has_ended: AtomicBool,
}

impl Subscription {
    pub fn start(node: &Arc<Node>, parent: RcpAddr) -> Result<Self> {
        let (node, state) = (Arc::clone(node), Arc::<StreamState>::default());
        let this = Self(Arc::clone(&state));
        threads::spawn("inflow", move || {
            _ = state.receive(&node, parent).inspect_err(|error| debug!("from {parent}: {error}"));
            state.end();
        })?;
        Ok(this)
    }

    pub fn is_open(&self) -> bool {
        self.0.control.get().is_some() && !self.has_ended()
    }

    pub fn has_ended(&self) -> bool {
        self.0.has_ended.load(Relaxed)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.0.end();
    }
}

impl StreamState {
    fn receive(&self, node: &Node, parent: RcpAddr) -> io::Result<()> {
        let stream = RcpStream::connect_with(parent, &node.config)?;
        let control = self.control.get_or_init(|| node.streams.add(stream));
        let (mut offset, mut buffer) = (node.feeds.log.marks().end, vec![0; MAX_BATCH_BYTES]);
        control.send(&Request::Subscribe { transfer: node.transfer, offset })?;
        while !self.has_ended.load(Relaxed) {
            let len = control.stream().read(&mut buffer)?;
            // The log has gone back, to a batch that was wrong.
            let has_gap = offset > node.feeds.log.marks().end;
            if len == 0
                || has_gap
                || !add(
                    node,
                    offset,
                    &Bytes::copy_from_slice(&buffer[..len]),
                    parent == node.sender,
                )
            {
                break;
            }
            offset += len as u64;
        }
        Ok(())
    }

    fn end(&self) {
        self.has_ended.store(true, Relaxed);
        self.control.get().map(|control| control.stream().abort());
    }
}

/// Takes the pass from a rack's head, until it is dropped.
pub(super) struct RackListener(Arc<RackState>);

struct RackState {
    group: GroupReceiver,
    heard_at: Mutex<Option<Instant>>,
}

impl RackListener {
    pub fn start(node: &Arc<Node>, group: String) -> Result<Self> {
        let group = GroupReceiver::join_with(group, &node.config)?;
        let (node, state) =
            (Arc::clone(node), Arc::new(RackState { group, heard_at: Mutex::default() }));
        let this = Self(Arc::clone(&state));
        threads::spawn("rack", move || {
            _ = state.receive(&node).inspect_err(|error| debug!("from the rack: {error}"))
        })?;
        Ok(this)
    }

    pub fn is_hearing(&self) -> bool {
        self.0.heard_at.lock().is_some_and(|at| at.elapsed() < RACK_SILENCE)
    }
}

impl Drop for RackListener {
    fn drop(&mut self) {
        _ = self.0.group.close();
    }
}

impl RackState {
    fn receive(&self, node: &Node) -> io::Result<()> {
        loop {
            match self.group.recv_bytes() {
                Ok((message, _)) => match parse_part(message) {
                    Some((offset, bytes)) if add(node, offset, &bytes, false) => {
                        *self.heard_at.lock() = Some(Instant::now());
                    }
                    _ => return Ok(()),
                },
                Err(error) => match Error::of(&error) {
                    Some(Error::Dropped { .. }) => self.group.rejoin()?,
                    // Another node becomes the head.
                    Some(Error::Peer { .. }) => {}
                    _ => return Err(error),
                },
            }
        }
    }
}
