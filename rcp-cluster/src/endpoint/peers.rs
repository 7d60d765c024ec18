//! The peers: who they are, whether they live, and what waits for room in the socket.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice};
use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use rcp_sys::{Channel, Message, RcpAddr, RcpSocket, Ticket};

use super::credit::Credit;
use super::regions::{Access, Regions};
use super::types::{EndpointId, Location, Name, PeerId};
use super::wire::{self, BULK, CHUNK_BYTES, CONTROL, Header, Purpose};
use crate::{Error, Result};

/// How a peer has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Departure {
    Closed,
    Died,
}

struct Peer {
    id: EndpointId,
    addr: RcpAddr,
    /// Where its last message has come from.
    seen_at: Option<RcpAddr>,
    has_session: bool,
    gone: Option<(Departure, Arc<str>)>,
    credit: Credit,
    control: VecDeque<Bytes>,
    bulk: VecDeque<Bulk>,
}

/// What is still to go on the bulk channel.
pub(super) enum Bulk {
    Bytes(Bytes),
    /// It is copied chunk by chunk, since its owner may take it back at any time.
    Registered {
        at: Location,
        len: usize,
    },
}

pub(super) struct Peers {
    socket: Arc<RcpSocket>,
    regions: Arc<Regions>,
    own: EndpointId,
    all: Vec<Peer>,
    by_id: HashMap<EndpointId, PeerId>,
    by_addr: HashMap<RcpAddr, PeerId>,
    /// Those for which something waits.
    backlogged: Vec<PeerId>,
    /// Those to which a send has failed, until that has been dealt with.
    failed: Vec<(PeerId, io::Error)>,
}

impl Peers {
    pub fn new(socket: Arc<RcpSocket>, regions: Arc<Regions>, own: EndpointId) -> Self {
        let (all, by_id, by_addr, backlogged, failed) = Default::default();
        Self { socket, regions, own, all, by_id, by_addr, backlogged, failed }
    }

    pub fn insert(&mut self, name: &Name) -> Result<PeerId> {
        match self.find(name.id()) {
            Some(peer) => Ok(peer),
            None => Ok(self.add(name.id(), self.socket.resolve(name.address())?)),
        }
    }

    pub fn find(&self, id: EndpointId) -> Option<PeerId> {
        self.by_id.get(&id).copied()
    }

    pub fn at(&self, addr: RcpAddr) -> Option<PeerId> {
        self.by_addr.get(&addr).copied()
    }

    /// The sender of a message.
    #[inline]
    pub fn identify(&mut self, id: EndpointId, from: RcpAddr) -> PeerId {
        let found = self.find(id).unwrap_or_else(|| self.add(id, from));
        let peer = &mut self.all[found.0];
        if peer.seen_at != Some(from) {
            // Answers should take the session that is there, whichever address it goes by.
            if !std::mem::replace(&mut peer.has_session, true) {
                peer.addr = from;
            }
            peer.seen_at = Some(from);
            self.by_addr.insert(from, found);
        }
        found
    }

    #[inline]
    pub fn check(&self, peer: PeerId) -> Result<()> {
        match &self.all[peer.0].gone {
            Some((_, cause)) => Err(Error::Lost { peer, rank: None, cause: Arc::clone(cause) }),
            None => Ok(()),
        }
    }

    #[inline]
    pub fn credit(&mut self, peer: PeerId) -> &mut Credit {
        &mut self.all[peer.0].credit
    }

    /// Makes sure that the peer's death would be noticed.
    #[inline]
    pub fn watch(&mut self, peer: PeerId) {
        if !self.all[peer.0].has_session {
            self.send(peer, &Header::Hello, &[]);
        }
    }

    /// Sends at once, or else keeps a copy. A failure comes out of [`Self::next_failure`].
    #[inline]
    pub fn send(&mut self, to: PeerId, header: &Header, payload: &[u8]) {
        wire::encode(self.own, header, |header| {
            let peer = &mut self.all[to.0];
            peer.has_session = true;
            if peer.gone.is_some() {
                return;
            }
            let parts = [IoSlice::new(header), IoSlice::new(payload)];
            match peer.control.is_empty().then(|| offer(&self.socket, &parts, peer.addr, CONTROL)) {
                Some(Ok(true)) => {}
                Some(Err(error)) => self.failed.push((to, error)),
                Some(Ok(false)) | None => {
                    peer.control.push_back([header, payload].concat().into());
                    self.mark_backlogged(to);
                }
            }
        });
    }

    pub fn send_bulk(&mut self, to: PeerId, purpose: Purpose, bulk: Bulk) {
        let len = match &bulk {
            Bulk::Bytes(bytes) => bytes.len(),
            Bulk::Registered { len, .. } => *len,
        };
        let header = wire::encode(self.own, &Header::Bulk { len, purpose }, Bytes::copy_from_slice);
        let peer = &mut self.all[to.0];
        if peer.gone.is_none() {
            peer.has_session = true;
            peer.bulk.push_back(Bulk::Bytes(header));
            peer.bulk.extend((len > 0).then_some(bulk));
            self.mark_backlogged(to);
            self.flush();
        }
    }

    /// Whether so much waits for the peer that no more should be started.
    pub fn is_congested(&self, peer: PeerId) -> bool {
        !self.all[peer.0].control.is_empty()
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.backlogged.is_empty()
    }

    /// Hands the socket as much as it has room for.
    pub fn flush(&mut self) {
        self.backlogged.retain(|&id| {
            let flushed = flush(&self.socket, &self.regions, &mut self.all[id.0]);
            flushed.map_err(|error| self.failed.push((id, error))) == Ok(false)
        });
    }

    #[inline]
    pub fn next_failure(&mut self) -> Option<(PeerId, io::Error)> {
        self.failed.pop()
    }

    /// Sends the peer nothing more, and tells the others of a death. Returns false if it had gone already.
    pub fn remove(&mut self, gone: PeerId, how: Departure, what: &str) -> bool {
        let peer = &mut self.all[gone.0];
        if peer.gone.is_some() {
            return false;
        }
        peer.gone = Some((how, format!("at {} {what}", peer.addr).into()));
        (peer.control, peer.bulk) = Default::default();
        if how == Departure::Died {
            // That gives the socket's loans back.
            _ = self.socket.disconnect(peer.addr);
            let id = peer.id;
            self.in_session().into_iter().for_each(|it| self.send(it, &Header::Died(id), &[]));
        }
        true
    }

    /// Sends a goodbye to each peer that has nothing waiting before it, and is not in `told`.
    pub fn say_goodbye(&mut self, told: &mut HashMap<PeerId, Option<Ticket>>) {
        for id in self.in_session() {
            let ticket = told.entry(id).or_default();
            if ticket.is_none() && !self.backlogged.contains(&id) {
                let send = |it: &[u8]| self.socket.try_send(it, self.all[id.0].addr, CONTROL);
                match wire::encode(self.own, &Header::Goodbye, send) {
                    Ok(sent) => *ticket = Some(sent),
                    Err(error) if is_full(&error) => {}
                    Err(error) => self.failed.push((id, error)),
                }
            }
        }
    }

    fn in_session(&self) -> Vec<PeerId> {
        let living =
            self.all.iter().enumerate().filter(|(_, it)| it.has_session && it.gone.is_none());
        living.map(|(index, _)| PeerId(index)).collect()
    }

    fn add(&mut self, id: EndpointId, addr: RcpAddr) -> PeerId {
        let (peer, (control, bulk)) = (PeerId(self.all.len()), Default::default());
        let credit = Credit::new();
        self.all.push(Peer {
            id,
            addr,
            seen_at: None,
            has_session: false,
            gone: None,
            credit,
            control,
            bulk,
        });
        self.by_id.insert(id, peer);
        self.by_addr.insert(addr, peer);
        peer
    }

    fn mark_backlogged(&mut self, id: PeerId) {
        if !self.backlogged.contains(&id) {
            self.backlogged.push(id);
        }
    }
}

fn is_full(error: &io::Error) -> bool {
    error.kind() == ErrorKind::WouldBlock
        || matches!(rcp_sys::Error::of(error), Some(rcp_sys::Error::Backlog { .. }))
}

/// Returns whether the socket has taken the message.
#[inline]
fn offer<'a>(
    socket: &RcpSocket,
    message: impl Into<Message<'a>>,
    to: RcpAddr,
    channel: Channel,
) -> io::Result<bool> {
    match socket.try_send(message, to, channel) {
        Err(error) if is_full(&error) => Ok(false),
        sent => sent.map(|_| true),
    }
}

/// Returns whether nothing is left.
fn flush(socket: &RcpSocket, regions: &Regions, peer: &mut Peer) -> io::Result<bool> {
    while let Some(message) = peer.control.front()
        && offer(socket, message.clone(), peer.addr, CONTROL)?
    {
        peer.control.pop_front();
    }
    while let Some(bulk) = peer.bulk.front_mut() {
        let rest = match bulk {
            Bulk::Bytes(bytes) => {
                let chunk = bytes.len().min(CHUNK_BYTES);
                if !offer(socket, bytes.slice(..chunk), peer.addr, BULK)? {
                    break;
                }
                *bytes = bytes.slice(chunk..);
                bytes.len()
            }
            Bulk::Registered { at, len } => {
                let chunk = CHUNK_BYTES.min(*len);
                let send = |memory: &mut [u8]| offer(socket, &*memory, peer.addr, BULK);
                let Ok(is_sent) = regions.with(*at, chunk, Access::READ, send) else {
                    *bulk = Bulk::Bytes(Bytes::new());
                    continue;
                };
                if !is_sent? {
                    break;
                }
                (at.address, *len) = (at.address.wrapping_add(chunk as u64), *len - chunk);
                *len
            }
        };
        if rest == 0 {
            peer.bulk.pop_front();
        }
    }
    Ok(peer.control.is_empty() && peer.bulk.is_empty())
}
