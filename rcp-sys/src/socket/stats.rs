//! What a socket tells about its link and its peers.

use std::time::Duration;

use rcp_core::{FlowStats, Limit};

use crate::link::LinkSettings;
use crate::{LinkCounters, LinkKind, RcpAddr};

/// The link under a socket.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LinkInfo {
    /// In words, such as "the packet and udp links of eth0".
    pub description: String,
    /// `None` for a socket that is bound to `localhost`.
    pub kind: Option<LinkKind>,
    /// The first interface's name, if there is one.
    pub interface: Option<String>,
    /// What it has dropped, for all the sockets of this process.
    pub counters: LinkCounters,
}

/// The flow to one peer, or to a group.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PeerStats {
    /// The peer.
    pub addr: RcpAddr,
    /// How many frames may be in flight.
    pub window_frames: u32,
    /// The smoothed round-trip time.
    pub round_trip: Duration,
    /// The recent share of frames that were lost.
    pub loss: f64,
    /// The length of a full frame.
    pub frame_size: usize,
    /// Frames of every kind that were sent.
    pub frames_sent: u64,
    /// Frames that made up for a lost one.
    pub frames_resent: u64,
    /// Bytes accepted and not yet acknowledged.
    pub queued_bytes: usize,
    /// What limits the flow now.
    pub limit: Limit,
}

impl PeerStats {
    pub(crate) fn new(flow: FlowStats, settings: &LinkSettings) -> Self {
        let FlowStats {
            addr,
            window_frames,
            round_trip,
            loss,
            frame_size,
            frames_sent,
            frames_resent,
            queued_bytes,
            limit,
        } = flow;
        let (addr, round_trip) = (settings.show(addr), round_trip.into());
        Self {
            addr,
            window_frames,
            round_trip,
            loss,
            frame_size,
            frames_sent,
            frames_resent,
            queued_bytes,
            limit,
        }
    }
}
