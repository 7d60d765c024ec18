//! What a session table needs of the layer above it.

use std::fmt::Debug;

use super::entry::{Entry, PeerId};
use crate::receive::Inbox;
use crate::send::Completion;
use crate::session::Session;
use crate::wire::Service;
use crate::{Addr, Cause, Role, Time};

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
    /// What it keeps with each chunk.
    type Source: Copy;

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

    /// Whether the peer at this address may open a session at all.
    fn accepts(&self, _: Addr) -> bool {
        true
    }

    /// Whether what is queued at an entry, and has not left, may go by a new session with its
    /// address. This end has had the given role in opening that.
    fn may_inherit(_: &Entry<Self::Data>, _: &Session, _: Role) -> bool {
        true
    }

    /// The entry has a new session, in whose opening this end has had the given role.
    fn on_established(&mut self, _: &mut Entry<Self::Data>, _: Role) {}

    /// Where a session's chunks go once they are whole and in order. The charge of each must be
    /// given back to the table when it has been read.
    fn inbox<'a>(&'a mut self, data: &'a mut Self::Data) -> &'a mut Inbox<Self::Source>;

    /// What its inboxes keep with a chunk from this peer.
    fn source(id: PeerId, addr: Addr) -> Self::Source;

    /// The session that a chunk has come from, which was found in the inbox of session `id`.
    fn sender(_: Self::Source, id: PeerId) -> PeerId {
        id
    }

    /// Whether the entry's chunks will still be read. If not, the table discards them.
    fn is_reading(&self, entry: &Entry<Self::Data>) -> bool;

    /// Messages to a peer have failed.
    fn on_failure(&mut self, _: &Entry<Self::Data>, _: Completion) {}

    /// The entry's session or handshake is about to end.
    fn on_ended(&mut self, _: Time, _: &mut Entry<Self::Data>, _: Cause) {}

    /// A session is idle, and should give back its spare memory.
    fn shrink_session(_: &mut Self::Data) {}

    /// The same for the whole port.
    fn shrink(&mut self, _: Time) {}
}
