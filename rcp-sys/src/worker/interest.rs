//! What a call can wait for.

use std::sync::Arc;

use rcp_core::group::Sender;
use rcp_core::names::LookupId;
use rcp_core::{Addr, Channel, Outcome, StreamId, Ticket};

use super::port::{BoundPort, Phase, PortId};
use super::protocol::Protocol;
use crate::answers_to;

/// What events are about: a port as a whole, or one of its streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Source {
    pub port: PortId,
    pub stream: Option<StreamId>,
}

/// A state of a [`Source`]. Each is also reached by the failure that rules it out.
///
/// They are finer than "readable" and "writable", so that an acknowledgement from one peer does
/// not wake the threads that wait for the others.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Interest {
    /// There is a message, a byte, a stream to accept or an event.
    Readable,
    /// A message socket has something for a buffer of this length.
    Receivable(usize),
    /// It has an event.
    PeerEvent,
    /// It has either, of any length.
    MessageOrEvent,
    /// It has a failure to report.
    #[cfg_attr(not(feature = "tokio"), expect(dead_code))]
    Failed,
    /// A stream or a group sender has room for more.
    Writable,
    /// A message socket has room on this channel to this peer.
    WritableTo(Addr, Channel),
    /// The peer has accepted the stream.
    Connected,
    /// The stream's finish is acknowledged, and all that was written before it.
    #[cfg_attr(not(feature = "tokio"), expect(dead_code))]
    Drained,
    /// This message has an outcome.
    Settled(Ticket),
    /// Every member has what was sent to the group before this mark.
    Flushed(u64),
    /// This many members have the message with this index.
    Confirmed(u64, usize),
    /// The group has these members.
    Joined(Quorum),
    /// This look-up has finished.
    Resolved(LookupId),
    /// The stream has ended, or the port is closed.
    Closed,
}

impl Interest {
    /// Look-ups are the worker's own, and never ready here.
    #[inline(always)]
    pub(super) fn is_ready(&self, port: &BoundPort, stream: Option<StreamId>) -> bool {
        use Protocol::{Messages, Receiver, Sender, Streams};
        match (self, port.protocol(), stream) {
            (Self::Readable, Messages(it), _) => it.is_readable(0) || it.has_event(),
            (Self::Receivable(room), Messages(it), _) => it.is_readable(*room),
            (Self::PeerEvent, Messages(it), _) => it.has_event() || it.is_closed(),
            (Self::MessageOrEvent, Messages(it), _) => it.is_readable(usize::MAX) || it.has_event(),
            (Self::Failed, Messages(it), _) => it.has_error(),
            (Self::Readable, Streams(it), None) => it.can_accept() || it.is_closed(),
            (Self::Readable, Streams(it), Some(id)) => it.peek(id) != Ok(None),
            (Self::Readable, Sender(it), _) => it.has_event() || it.is_closed(),
            (Self::Readable, Receiver(it), _) => it.peek().is_some() || it.is_closed(),
            (Self::Writable, Streams(it), Some(id)) => it.can_write(id),
            (Self::Writable, Sender(it), _) => it.has_room(),
            (Self::WritableTo(to, channel), Messages(it), _) => it.has_room(*to, *channel),
            (Self::Connected, Streams(it), Some(id)) => it.is_open(id) != Ok(false),
            (Self::Drained, Streams(it), Some(id)) => it.is_settled(id),
            (Self::Settled(ticket), Messages(it), _) => it.outcome(ticket) != Outcome::Pending,
            (Self::Flushed(mark), Sender(it), _) => it.is_flushed(*mark),
            (Self::Confirmed(index, count), Sender(it), _) => it.is_quorum_decided(*index, *count),
            (Self::Joined(quorum), Sender(it), _) => quorum.is_met_by(it),
            (Self::Closed, Streams(it), Some(id)) => it.has_ended(id),
            (Self::Closed, _, None) => port.phase() == Phase::Closed,
            _ => false,
        }
    }
}

/// The members that a group's sender waits for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Quorum {
    count: usize,
    names: Arc<[String]>,
}

impl Quorum {
    pub fn at_least(count: usize) -> Self {
        Self { count, names: Arc::new([]) }
    }

    pub fn named(names: &[impl AsRef<str>]) -> Self {
        Self { count: 0, names: names.iter().map(|name| name.as_ref().into()).collect() }
    }

    /// How many members the count lacks.
    pub fn shortfall(&self, sender: &Sender) -> usize {
        self.count.saturating_sub(sender.names().len())
    }

    /// The names that no member has.
    pub fn absent<'a>(&'a self, sender: &'a Sender) -> impl Iterator<Item = &'a String> {
        self.names.iter().filter(|name| !sender.names().any(|member| answers_to(member, name)))
    }

    fn is_met_by(&self, sender: &Sender) -> bool {
        self.shortfall(sender) == 0 && self.absent(sender).next().is_none()
    }
}
