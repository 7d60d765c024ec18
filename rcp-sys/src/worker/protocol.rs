//! The kinds of protocol machine that can stand behind a port.

use rcp_core::group::{Receiver, Sender};
use rcp_core::{Addr, PathStats};
use rcp_core::{Counters, FlowStats, Machine, MessageEndpoint, Pool, StreamEndpoint, StreamId};

use crate::diagnosis::EndpointKind;
use crate::os::exit::ExitStatus;

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "a box would cost every call a step")]
pub(crate) enum Protocol {
    Messages(MessageEndpoint),
    Streams(StreamEndpoint),
    Sender(Sender),
    Receiver(Receiver),
}

impl Protocol {
    #[inline]
    pub fn machine(&mut self) -> &mut dyn Machine {
        match self {
            Self::Messages(endpoint) => endpoint,
            Self::Streams(endpoint) => endpoint,
            Self::Sender(sender) => sender,
            Self::Receiver(receiver) => receiver,
        }
    }

    /// A stream that something has happened to.
    #[inline]
    pub fn poll_changed(&mut self) -> Option<StreamId> {
        match self {
            Self::Streams(endpoint) => endpoint.poll_changed(),
            Self::Messages(_) | Self::Sender(_) | Self::Receiver(_) => None,
        }
    }

    /// How much of a group's message a member still awaits, if it does not set the group's pace.
    #[inline]
    pub fn unhurried_bytes(&self) -> u64 {
        if let Self::Receiver(receiver) = self { receiver.unhurried_bytes() } else { 0 }
    }

    /// Has it deliver what it has accepted and then finish, whoever still holds its sockets.
    pub fn close_at_exit(&mut self, status: ExitStatus) {
        match self {
            Self::Messages(endpoint) => endpoint.close(),
            // What a failure has cut short must not look whole.
            Self::Streams(endpoint) => endpoint.close_all(status == ExitStatus::Success),
            Self::Sender(sender) => sender.close_when_flushed(),
            Self::Receiver(receiver) => receiver.close(),
        }
    }

    pub fn kind(&self) -> EndpointKind {
        match self {
            Self::Messages(_) => EndpointKind::Messages,
            Self::Streams(_) => EndpointKind::Streams,
            Self::Sender(_) => EndpointKind::GroupSender,
            Self::Receiver(_) => EndpointKind::GroupReceiver,
        }
    }

    pub fn counters(&self) -> Counters {
        match self {
            Self::Messages(endpoint) => endpoint.counters(),
            Self::Streams(endpoint) => endpoint.counters(),
            Self::Sender(sender) => sender.counters(),
            Self::Receiver(receiver) => receiver.counters(),
        }
    }

    pub fn pool(&self) -> &Pool {
        match self {
            Self::Messages(endpoint) => endpoint.pool(),
            Self::Streams(endpoint) => endpoint.pool(),
            Self::Sender(sender) => sender.pool(),
            Self::Receiver(receiver) => receiver.pool(),
        }
    }

    /// Each path of each session, with the address of its peer.
    pub fn paths(&self) -> Vec<(Addr, PathStats)> {
        match self {
            Self::Messages(endpoint) => endpoint.paths(),
            Self::Streams(endpoint) => endpoint.paths(),
            Self::Sender(sender) => sender.paths(),
            Self::Receiver(receiver) => receiver.paths(),
        }
    }

    pub fn flows(&self) -> Vec<FlowStats> {
        match self {
            Self::Messages(endpoint) => endpoint.flows().collect(),
            Self::Streams(endpoint) => endpoint.flows().collect(),
            Self::Sender(sender) => sender.flows().collect(),
            Self::Receiver(receiver) => receiver.flows().collect(),
        }
    }
}

/// Accessors for a socket that knows which kind it has bound.
macro_rules! accessors {
    ($variant:ident($machine:ty): $get:ident, $get_mut:ident) => {
        impl Protocol {
            #[inline]
            pub fn $get(&self) -> &$machine {
                let Self::$variant(machine) = self else { unreachable!("a port keeps its kind") };
                machine
            }

            #[inline]
            pub fn $get_mut(&mut self) -> &mut $machine {
                let Self::$variant(machine) = self else { unreachable!("a port keeps its kind") };
                machine
            }
        }
    };
}

accessors!(Messages(MessageEndpoint): messages, messages_mut);
accessors!(Streams(StreamEndpoint): streams, streams_mut);
accessors!(Sender(Sender): sender, sender_mut);
accessors!(Receiver(Receiver): receiver, receiver_mut);
