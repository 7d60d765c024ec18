//! What a session table needs of the layer above it.

use std::fmt::Debug;

use super::entry::{Entry, PeerId};
use crate::receive::Chunk;
use crate::send::Completion;
use crate::wire::Service;
use crate::{Addr, Cause};

/// Who decides how long a session lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lifetime {
    /// The table does, unseen: an idle session is forgotten, and when a peer restarts, the messages
    /// that were never offered to its old session move to the new one.
    Implicit,
    /// The client does. It holds each session's id until it releases it; the session is kept alive
    /// meanwhile, and ends if the peer restarts.
    Explicit,
}

/// Messages, streams or a group's control traffic.
pub(crate) trait Client {
    /// What it keeps with each session.
    type Data: Default + Debug;

    /// What its sessions are for. The peer must mean the same.
    const SERVICE: Service;
    const LIFETIME: Lifetime;
    /// Whether peers may send long messages by rendezvous. That budget is shared, so it suits only
    /// a client that reads all its sessions together.
    const ALLOWS_RENDEZVOUS: bool;

    /// Whether peers that open a session must try again later.
    fn is_busy(&self) -> bool {
        false
    }

    /// A peer has opened a session.
    fn on_accepted(&mut self, _: PeerId) {}

    /// A chunk is whole and in order. Its charge must be given back to the table once it is read.
    fn on_chunk(&mut self, from: (PeerId, Addr), data: &mut Self::Data, chunk: Chunk);

    /// A chunk that nobody will read, now that something has happened to this entry.
    fn pop_unwanted(&mut self, entry: &mut Entry<Self::Data>) -> Option<(PeerId, Chunk)>;

    /// How many bytes may be left unacknowledged at such an end without counting as a failure.
    fn expendable_bytes(_: &Self::Data, _: Cause) -> usize {
        0
    }

    /// Messages to a peer have failed.
    fn on_failure(&mut self, _: Addr, _: Completion) {}

    /// A session is idle, and should give back its spare memory.
    fn shrink_session(_: &mut Self::Data) {}

    /// The same for the whole port.
    fn shrink(&mut self) {}
}
