//! Half-open sessions, as in TCP's SYN queue: offered in a welcome, and not yet used.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::Agreement;
use crate::flight::Pacer;
use crate::wire::SessionId;
use crate::{Addr, Frame, Nanos, Time};

const CAPACITY: usize = 1024;
/// A key agreement takes about half of this, so replayed hellos cannot take the whole thread.
const KEY_AGREEMENT_GAP: Nanos = Nanos::from_micros(150);

#[derive(Debug)]
pub(crate) struct Offer {
    /// Where the hello has come from.
    pub peer: Addr,
    /// Whether it keeps a session with this end under another address.
    pub is_further: bool,
    pub agreement: Agreement,
    /// The body of the hello. An initiator that was told to try again keeps its id, but not this.
    pub hello: Box<[u8]>,
    /// Sent again if the hello is.
    pub welcome: Vec<u8>,
}

/// A bounded pool of offers, from which the oldest is evicted.
#[derive(Debug, Default)]
pub(crate) struct HalfOpen {
    offers: HashMap<SessionId, Offer>,
    /// Each offer's initiator and the initiator's id, with our own; oldest first.
    order: VecDeque<(Addr, SessionId, SessionId)>,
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

    pub fn insert(&mut self, offer: Offer) {
        if self.order.len() == CAPACITY
            && let Some((.., oldest)) = self.order.pop_front()
        {
            self.offers.remove(&oldest);
        }
        let Agreement { local, peer, .. } = offer.agreement;
        self.order.push_back((offer.peer, SessionId(peer.session.get()), local));
        self.offers.insert(local, offer);
    }

    pub fn get(&self, local: SessionId) -> Option<&Offer> {
        self.offers.get(&local)
    }

    /// The offer that was made to this very hello.
    pub fn made_to(&self, peer: Addr, hello: &Frame<'_>) -> Option<&Offer> {
        let candidates =
            self.order.iter().filter(|(addr, id, _)| *id == hello.session() && *addr == peer);
        candidates
            .filter_map(|(.., local)| self.get(*local))
            .find(|offer| *offer.hello == *hello.body)
    }

    /// Withdraws every offer to a peer that now has a session, so that none can displace it. That
    /// is at its address, and to the same hello where it has come by another link.
    pub fn withdraw(&mut self, peer: Addr, peer_id: SessionId) {
        self.order.retain(|(addr, id, local)| {
            let is_to_peer = *addr == peer || (addr.port, *id) == (peer.port, peer_id);
            !is_to_peer || self.offers.remove(local).is_none()
        });
    }
}
