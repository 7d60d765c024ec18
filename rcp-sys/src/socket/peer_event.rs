//! What a message socket tells of its peers.

use bytes::Bytes;
use rcp_core::{Channel, PeerChange};

use crate::RcpAddr;

/// A change among a socket's peers. Each `Connected` is followed by one of the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PeerEvent {
    /// A session with it has begun, whichever end has opened that.
    Connected(RcpAddr),
    /// It has closed its socket, or one of the two ends has disconnected the other.
    Closed(RcpAddr),
    /// It has restarted, or had given up on this end. What was kept about it is out of date.
    Restarted(RcpAddr),
    /// It has stopped answering.
    Died(RcpAddr),
}

impl PeerEvent {
    pub(crate) fn new(peer: RcpAddr, change: PeerChange) -> Self {
        match change {
            PeerChange::Connected => Self::Connected(peer),
            PeerChange::Closed => Self::Closed(peer),
            PeerChange::Restarted => Self::Restarted(peer),
            PeerChange::Died => Self::Died(peer),
        }
    }

    /// The peer that it is about.
    pub fn peer(&self) -> RcpAddr {
        let (Self::Connected(peer) | Self::Closed(peer) | Self::Restarted(peer) | Self::Died(peer)) =
            *self;
        peer
    }
}

/// What [`RcpSocket::recv_or_event`](crate::RcpSocket::recv_or_event) gives.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Received {
    /// A message, its sender and its channel.
    Message(Bytes, RcpAddr, Channel),
    /// A change among the peers.
    Event(PeerEvent),
}
