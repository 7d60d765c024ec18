//! Finding out that nobody has the port which a stream is waiting for.
//!
//! The kernel says so for shared memory, and the peer's for UDP. Raw frames to such a port reach
//! no process, so those that its host has are asked by an echo.

use std::collections::VecDeque;

use super::channels::Sessions;
use super::deque::pop_front_if;
use super::id::StreamId;
use super::store::Store;
use crate::echo::{self, Addressee, Reply, Request};
use crate::endpoint::Endpoint;
use crate::query::Target;
use crate::{Addr, Frame, Host, Medium, Multicast, Nanos, Port, Time, unguessable};

/// How long a stream waits before the first echo. The pause grows fourfold, up to the second.
const PAUSES: (Nanos, Nanos) = (Nanos::from_millis(1), Nanos::from_millis(500));
/// A listener without UDP may yet answer a raw frame, and has this long to do so.
const RAW_GRACE: Nanos = Nanos::from_millis(50);

#[derive(Debug)]
pub(super) struct Inquiry {
    /// The streams that may be waiting for an answer, the oldest first.
    waiting: VecDeque<(StreamId, Time)>,
    due: Time,
    /// The nonce of the echoes about this address.
    asked: Option<(Addr, [u8; 8])>,
    /// An address that has refused UDP.
    suspected: Option<Addr>,
}

impl Default for Inquiry {
    fn default() -> Self {
        Self { waiting: VecDeque::new(), due: Time::NEVER, asked: None, suspected: None }
    }
}

impl Inquiry {
    #[inline]
    pub fn deadline(&self) -> Time {
        self.due
    }

    pub fn on_opened(&mut self, now: Time, id: StreamId) {
        self.waiting.push_back((id, now));
        self.due = self.due.min(now + PAUSES.0);
    }

    /// The waiting streams to this address.
    pub fn streams_to(&self, addr: Addr, streams: &Store) -> Vec<StreamId> {
        let is_to = |peer: Addr| (peer.host.bytes, peer.port) == (addr.host.bytes, addr.port);
        let ids = self.waiting.iter().map(|(id, _)| *id);
        ids.filter(|id| waits_for(*id, streams).is_some_and(is_to)).collect()
    }

    /// A link reports that nobody has this address. Returns whether that settles it.
    pub fn on_refusal(&mut self, addr: Addr, endpoint: &mut Endpoint<Sessions>) -> bool {
        let links = endpoint.links();
        let has_other_way = links[addr.host.link.index()].medium == Medium::Ip
            && Medium::Ethernet.first_link(links).is_some();
        if has_other_way && self.suspected.replace(addr) != Some(addr) {
            endpoint.broadcast_hello(addr);
        }
        !has_other_way
    }

    /// Asks about the oldest waiting stream, and returns its address if nobody has that.
    pub fn on_timeout(
        &mut self,
        now: Time,
        streams: &Store,
        endpoint: &mut Endpoint<Sessions>,
    ) -> Option<Addr> {
        while pop_front_if(&mut self.waiting, |(id, _)| waits_for(*id, streams).is_none()).is_some()
        {
        }
        let Some(&(id, since)) = self.waiting.front() else {
            *self = Self::default();
            return None;
        };
        let (peer, age) = (waits_for(id, streams)?, now - since);
        self.due = now + (age * 3).clamp(PAUSES.0, PAUSES.1);
        let medium = endpoint.links()[peer.host.link.index()].medium;
        if age >= PAUSES.0 && medium == Medium::Ethernet {
            self.ask(peer, endpoint);
        }
        if medium == Medium::Ip && age < RAW_GRACE {
            self.due = self.due.min(since + RAW_GRACE);
            return None;
        }
        let entry = endpoint.table().entries().find(&peer);
        self.suspected.take().filter(|_| entry.is_some_and(|it| it.session().is_none()))
    }

    /// The address that nobody has, if the frame is a genuine reply which says so.
    pub fn on_reply(
        &mut self,
        host: Host,
        frame: &Frame<'_>,
        endpoint: &Endpoint<Sessions>,
    ) -> Option<Addr> {
        let reply = Reply::given_by(frame, host, endpoint.settings().key.as_ref())?;
        let is_proof = reply.mismatch.is_none() && reply.port == Port(0);
        Some(self.asked.take_if(|(_, nonce)| is_proof && *nonce == reply.nonce)?.0)
    }

    fn ask(&mut self, peer: Addr, endpoint: &mut Endpoint<Sessions>) {
        let known = self.asked.filter(|(addr, _)| *addr == peer);
        let (_, nonce) = *self.asked.insert(known.unwrap_or((peer, unguessable().to_le_bytes())));
        let addressee = Addressee::HostWithoutPort(peer.host.bytes);
        let request = Request { nonce, addressee, port: peer.port, len: echo::MIN_LEN };
        let everyone = Multicast::EVERYONE.port;
        let frame = request.frame(endpoint.port(), Target::Shared(everyone));
        endpoint.send_stateless(Addr { port: everyone, ..peer }, frame);
    }
}

/// The listener whose answer the stream waits for, if it does.
fn waits_for(id: StreamId, streams: &Store) -> Option<Addr> {
    streams.get(id).filter(|stream| stream.is_open() == Ok(false)).map(|stream| stream.peer())
}
