//! A queue of peers in which none stands twice.

use std::collections::VecDeque;

use super::PeerId;

#[derive(Debug, Default)]
pub(crate) struct PeerQueue {
    order: VecDeque<PeerId>,
    is_queued: Vec<bool>,
}

impl PeerQueue {
    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }

    pub fn len(&self) -> usize {
        self.order.len()
    }

    #[inline]
    pub fn contains(&self, peer: PeerId) -> bool {
        self.is_queued.get(peer.0) == Some(&true)
    }

    #[inline]
    pub fn push(&mut self, peer: PeerId) {
        if !self.contains(peer) {
            if self.is_queued.len() <= peer.0 {
                self.is_queued.resize(peer.0 + 1, false);
            }
            self.is_queued[peer.0] = true;
            self.order.push_back(peer);
        }
    }

    #[inline]
    pub fn pop(&mut self) -> Option<PeerId> {
        self.order.pop_front().inspect(|peer| self.is_queued[peer.0] = false)
    }
}
