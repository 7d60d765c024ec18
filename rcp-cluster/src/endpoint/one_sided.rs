//! The target's half of put, get and atomics, and the arrival of bulk.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use rcp_sys::RcpAddr;

use super::operations::Operations;
use super::peers::{Bulk, Peers};
use super::regions::{Access, Regions};
use super::types::{Location, Notice, PeerId};
use super::wire::{Header, MAX_INLINE_BYTES, OpId, Purpose, Put};
use crate::{AtomicOp, Datatype, Refusal};

/// Bulk that has begun to arrive.
pub(super) struct Arriving {
    peer: PeerId,
    purpose: Purpose,
    len: usize,
    received: usize,
    result: Result<(), Refusal>,
}

pub(super) struct Responder {
    regions: Arc<Regions>,
    /// By session, since the bare messages do not name their sender.
    arriving: HashMap<RcpAddr, Arriving>,
    notices: VecDeque<Notice>,
}

impl Responder {
    pub fn new(regions: Arc<Regions>) -> Self {
        Self { regions, arriving: HashMap::default(), notices: VecDeque::new() }
    }

    pub fn next_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    pub fn put(&mut self, peers: &mut Peers, from: PeerId, put: Put, payload: &[u8]) {
        let result = self.write(put.at, payload);
        self.end_put(peers, from, put, payload.len(), result);
    }

    pub fn get(&self, peers: &mut Peers, from: PeerId, (at, len): (Location, usize), op: OpId) {
        let is_inline = len <= MAX_INLINE_BYTES;
        let answered = self.regions.with(at, len, Access::READ, |memory| {
            if is_inline {
                reply(peers, from, op, Ok(memory));
            }
        });
        match answered {
            Ok(()) if is_inline => {}
            Ok(()) => peers.send_bulk(
                from,
                Purpose::Answer { op, send: None },
                Bulk::Registered { at, len },
            ),
            Err(refusal) => reply(peers, from, op, Err(refusal)),
        }
    }

    /// Returns the old values, if it `fetches`.
    pub fn atomic(
        &self,
        (at, len): (Location, usize),
        (datatype, atomic): (Datatype, AtomicOp),
        fetches: bool,
        operands: &[u8],
    ) -> Result<Vec<u8>, Refusal> {
        let needed = Access { read: fetches, write: atomic != AtomicOp::Read };
        self.regions.with(at, len.min(MAX_INLINE_BYTES), needed, |memory| {
            let old = if fetches { memory.to_vec() } else { Vec::new() };
            atomic.apply(datatype, memory, operands).map(|()| old)
        })?
    }

    pub fn begin_bulk<C>(
        &mut self,
        (peers, operations): (&mut Peers, &mut Operations<C>),
        (peer, from): (PeerId, RcpAddr),
        len: usize,
        purpose: Purpose,
    ) {
        // A put that does not fit must change nothing.
        let result = match purpose {
            Purpose::Put(put) => self.regions.with(put.at, len, Access::WRITE, |_| ()),
            Purpose::Answer { .. } => Ok(()),
        };
        self.go_on(peers, operations, from, Arriving { peer, purpose, len, received: 0, result });
    }

    /// Returns false if no bulk is under way, so that the message is a header.
    pub fn continue_bulk<C>(
        &mut self,
        (peers, operations): (&mut Peers, &mut Operations<C>),
        from: RcpAddr,
        chunk: &[u8],
    ) -> bool {
        let Some(mut bulk) = self.arriving.remove(&from) else { return false };
        match bulk.purpose {
            _ if chunk.is_empty() => {
                (bulk.received, bulk.result) = (bulk.len, Err(Refusal::UnknownKey))
            }
            Purpose::Answer { op, .. } => {
                operations
                    .get(op, bulk.peer)
                    .into_iter()
                    .for_each(|it| it.target.write(bulk.received, chunk));
            }
            Purpose::Put(Put { at, .. }) => {
                let at = Location { address: at.address.wrapping_add(bulk.received as u64), ..at };
                bulk.result = bulk.result.and_then(|()| self.write(at, chunk));
            }
        }
        bulk.received = bulk.received.saturating_add(chunk.len());
        self.go_on(peers, operations, from, bulk);
        true
    }

    /// The session has ended, and the next at that address begins with a header.
    pub fn forget(&mut self, from: RcpAddr) {
        self.arriving.remove(&from);
    }

    fn go_on<C>(
        &mut self,
        peers: &mut Peers,
        operations: &mut Operations<C>,
        from: RcpAddr,
        bulk: Arriving,
    ) {
        match bulk.purpose {
            _ if bulk.received < bulk.len => _ = self.arriving.insert(from, bulk),
            Purpose::Answer { op, send } => {
                operations.finish(op, bulk.peer, bulk.result.map_err(Into::into));
                send.inspect(|&send| reply(peers, bulk.peer, send, Ok(&[])));
            }
            Purpose::Put(put) => self.end_put(peers, bulk.peer, put, bulk.len, bulk.result),
        }
    }

    fn write(&self, at: Location, bytes: &[u8]) -> Result<(), Refusal> {
        self.regions.with(at, bytes.len(), Access::WRITE, |memory| memory.copy_from_slice(bytes))
    }

    fn end_put(
        &mut self,
        peers: &mut Peers,
        from: PeerId,
        put: Put,
        len: usize,
        result: Result<(), Refusal>,
    ) {
        let data = put.notice.filter(|_| result.is_ok());
        self.notices.extend(data.map(|data| Notice { from, data, len }));
        reply(peers, from, put.op, result.map(|()| &[][..]));
    }
}

pub(super) fn reply(peers: &mut Peers, to: PeerId, op: OpId, answer: Result<&[u8], Refusal>) {
    peers.send(to, &Header::Reply { op, result: answer.map(drop) }, answer.unwrap_or_default());
}
