//! Half-open sessions, as in TCP's SYN queue: offered in a welcome, and not yet used.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::Agreement;
use crate::flight::Pacer;
use crate::query::Topic;
use crate::wire::SessionId;
use crate::{Addr, Frame, Nanos, Time};

const CAPACITY: usize = 1024;
/// About as long as Linux keeps a half-open TCP connection.
const LIFETIME: Nanos = Nanos::from_secs(60);
/// A key agreement takes about half of this, so replayed hellos cannot take the whole thread.
const KEY_AGREEMENT_GAP: Nanos = Nanos::from_micros(150);

#[derive(Debug)]
pub(crate) struct Offer {
    /// Where the hello has come from.
    pub peer: Addr,
    /// Whether it keeps a session with this end under another address.
    pub is_further: bool,
    pub agreement: Agreement,
    /// The digest of the hello. An initiator that was told to try again keeps its id, but not this.
    pub hello: Topic,
    /// Sent again if the hello is.
    pub welcome: Vec<u8>,
    pub welcomed_at: Time,
    /// How often this end's addresses had changed when the welcome listed them.
    pub address_changes: u32,
}

pub(crate) fn digest_of(hello: &Frame<'_>) -> Topic {
    Topic::hash("hello", hello.body)
}

/// What an offer is searched by.
#[derive(Debug)]
struct Key {
    from: Addr,
    instance: u64,
    peer_id: SessionId,
    local: SessionId,
    expires: Time,
}

/// A bounded pool of offers, from which the oldest is evicted.
#[derive(Debug, Default)]
pub(crate) struct HalfOpen {
    offers: HashMap<SessionId, Box<Offer>>,
    /// The oldest first.
    order: VecDeque<Key>,
    key_agreements: Pacer,
}

impl HalfOpen {
    /// Whether there is time for one more key agreement.
    pub fn may_agree_on_key(&mut self, now: Time) -> bool {
        let may = self.key_agreements.next() <= now;
        if may {
            self.key_agreements.on_sent(now, KEY_AGREEMENT_GAP);
        }
        may
    }

    pub fn insert(&mut self, now: Time, offer: Offer) {
        if self.order.len() == CAPACITY
            && let Some(oldest) = self.order.pop_front()
        {
            self.offers.remove(&oldest.local);
        }
        let Agreement { local, peer, .. } = offer.agreement;
        let (instance, peer_id) = (peer.instance.get(), SessionId(peer.session.get()));
        let expires = now + LIFETIME;
        self.order.push_back(Key { from: offer.peer, instance, peer_id, local, expires });
        self.offers.insert(local, offer.into());
    }

    /// When the oldest offer expires.
    #[inline]
    pub fn deadline(&self) -> Time {
        self.order.front().map_or(Time::NEVER, |oldest| oldest.expires)
    }

    pub fn expire(&mut self, now: Time) {
        while self.deadline() <= now
            && let Some(oldest) = self.order.pop_front()
        {
            self.offers.remove(&oldest.local);
        }
        self.shrink_if_empty();
    }

    pub fn get(&self, local: SessionId) -> Option<&Offer> {
        self.offers.get(&local).map(Box::as_ref)
    }

    /// The offer that was made to the hello with this id and digest.
    pub fn made_to(&mut self, peer: Addr, id: SessionId, hello: Topic) -> Option<&mut Offer> {
        let candidates = self.order.iter().filter(|it| it.peer_id == id && it.from == peer);
        let mut ids = candidates.map(|it| it.local);
        let local = ids.find(|id| self.get(*id).is_some_and(|offer| offer.hello == hello))?;
        self.offers.get_mut(&local).map(Box::as_mut)
    }

    /// Withdraws every offer to a peer that now has a session, so that none can displace it. Its
    /// hellos may have come from any of its addresses.
    pub fn withdraw(&mut self, from: Addr, aliases: &[Addr], instance: u64) {
        self.order.retain(|it| {
            let is_at =
                |addr: &Addr| (addr.host.bytes, addr.port) == (it.from.host.bytes, it.from.port);
            let is_to_peer =
                it.from == from || it.instance == instance || aliases.iter().any(is_at);
            !is_to_peer || self.offers.remove(&it.local).is_none()
        });
        self.shrink_if_empty();
    }

    /// A burst of hellos must not cost memory for good.
    fn shrink_if_empty(&mut self) {
        if self.order.is_empty() {
            (self.offers, self.order) = Default::default();
        }
    }
}
