//! What a message socket keeps with each session.

use std::cell::Cell;
use std::num::NonZeroU64;

use crate::session::Session;
use crate::{Addr, PeerId, Time};

/// Where a chunk has come from.
pub(super) type Source = (PeerId, Addr);

/// Tells a socket from others that have had its address.
pub(super) type Instance = NonZeroU64;

pub(super) fn instance_of(session: &Session) -> Instance {
    NonZeroU64::new(session.peer_instance()).unwrap_or(NonZeroU64::MIN)
}

/// Which end has sent the first message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Conversation {
    #[default]
    NotBegun,
    BegunHere,
    /// The peer is a *client*, and what goes to it counts as a reply. This many of its messages
    /// have been read and not answered.
    BegunByPeer(u16),
}

/// Sends and receives only look the entry up, so what they change is in cells.
#[derive(Debug, Default)]
pub(super) struct Peer {
    /// The one that has the session, or before the handshake the client that this end calls back.
    instance: Option<Instance>,
    conversation: Cell<Conversation>,
    has_called: bool,
    /// Neither a failure nor a former client stands between the application and this peer.
    is_cleared: Cell<bool>,
    /// Its coming has been told in an event, so its going must be.
    is_announced: bool,
    is_ignored: bool,
    refused_at: Cell<Time>,
}

impl Peer {
    /// For a session that this end opens to a client whose last one has ended.
    pub fn of_former_client(instance: Instance) -> Self {
        let conversation = Cell::new(Conversation::BegunByPeer(0));
        Self { instance: Some(instance), conversation, ..Self::default() }
    }

    pub fn instance(&self) -> Option<Instance> {
        self.instance
    }

    /// Whether the peer has opened the session.
    pub fn has_called(&self) -> bool {
        self.has_called
    }

    pub fn on_established(&mut self, instance: Instance, has_called: bool) {
        if self.instance.replace(instance).is_some_and(|former| former != instance) {
            self.conversation.set(Conversation::BegunHere);
        }
        self.has_called = has_called;
    }

    /// Its instance, if it is a client.
    pub fn as_client(&self) -> Option<Instance> {
        self.instance.filter(|_| matches!(self.conversation.get(), Conversation::BegunByPeer(_)))
    }

    pub fn awaits_reply(&self) -> bool {
        matches!(self.conversation.get(), Conversation::BegunByPeer(1..))
    }

    #[inline(always)]
    pub fn on_read(&self) {
        self.conversation.set(match self.conversation.get() {
            Conversation::BegunByPeer(count) => Conversation::BegunByPeer(count.saturating_add(1)),
            Conversation::NotBegun => Conversation::BegunByPeer(1),
            Conversation::BegunHere => Conversation::BegunHere,
        });
    }

    #[inline(always)]
    pub fn on_send(&self) {
        self.conversation.set(match self.conversation.get() {
            Conversation::BegunByPeer(count) => Conversation::BegunByPeer(count.saturating_sub(1)),
            Conversation::NotBegun | Conversation::BegunHere => Conversation::BegunHere,
        });
    }

    #[inline(always)]
    pub fn is_cleared(&self) -> bool {
        self.is_cleared.get()
    }

    pub fn set_cleared(&self, is_cleared: bool) {
        self.is_cleared.set(is_cleared);
    }

    /// Returns whether that is a change.
    pub fn set_announced(&mut self, is_announced: bool) -> bool {
        std::mem::replace(&mut self.is_announced, is_announced) != is_announced
    }

    /// Whether its messages are thrown away, since the socket is connected to another.
    #[inline(always)]
    pub fn is_ignored(&self) -> bool {
        self.is_ignored
    }

    pub fn set_ignored(&mut self, is_ignored: bool) {
        self.is_ignored = is_ignored;
    }

    /// When a reply was last refused for its backlog.
    pub fn refused_at(&self) -> Time {
        self.refused_at.get()
    }

    pub fn on_refused(&self, now: Time) {
        self.refused_at.set(now);
    }
}
