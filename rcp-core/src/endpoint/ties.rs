//! What a group's two ends need of the connections between them.

use std::io::IoSlice;

use super::{Endpoint, PeerId};
use crate::{Channel, Counters, LinkProfile, Message, Port, SendMode, Settings};

impl Endpoint {
    pub(crate) fn port(&self) -> Port {
        self.port
    }

    pub(crate) fn links(&self) -> &[LinkProfile] {
        &self.links
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.commons.settings
    }

    pub(crate) fn counters_mut(&mut self) -> &mut Counters {
        &mut self.commons.counters
    }

    /// The layer above has moved a message through the pool, which is therefore not idle.
    #[inline]
    pub(crate) fn keep_spare_buffers(&mut self) {
        self.trimming.on_moved();
    }

    /// Whether `id` stands for a connection that has not been released.
    pub(crate) fn is_owned(&self, id: PeerId) -> bool {
        self.peers.get(id.0).is_some_and(|peer| peer.connection.is_owned)
    }

    /// The longest frame and the longest message that a connection takes.
    pub(crate) fn session_limits(&self, id: PeerId) -> Option<(usize, usize)> {
        self.peers[id.0]
            .session
            .as_ref()
            .map(|session| (session.frame_size(), session.peer_max_message()))
    }

    /// Queues a short message reliably, unless the connection is ending.
    pub(crate) fn send_control(&mut self, id: PeerId, parts: [&[u8]; 4]) {
        if self.peers[id.0].ending.is_none() && !self.peers[id.0].is_leaving {
            self.queue(
                id,
                Channel::DEFAULT,
                Message::Parts(&parts.map(IoSlice::new)),
                true,
                SendMode::Now,
            );
        }
    }

    /// Sends a few bytes once, ahead of everything else.
    pub(crate) fn send_datagram(&mut self, id: PeerId, note: &[u8]) {
        if let Some(session) =
            self.peers[id.0].session.as_mut().filter(|session| !session.is_closing())
        {
            session.send_datagram(note);
            self.wake(id);
        }
    }

    pub(crate) fn try_longer_frames(&mut self, id: PeerId) {
        if let Some(session) = &mut self.peers[id.0].session {
            session.try_longer_frames();
            self.wake(id);
        }
    }
}
