//! What a process tells about its sockets. It travels as JSON, so that releases can differ.

use std::collections::BTreeMap;

use rcp_core::{Addr, Counters, Drops, FlowStats, Limit, PathStats, PathUse, Port};
use serde::{Deserialize, Serialize};

use crate::link::LinkSettings;
use crate::{LinkCounters, PeerStats, RcpAddr};

/// One process's sockets on one link.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LinkStatus {
    /// In words, such as "the packet and udp links of eth0".
    pub link: String,
    /// What the link has dropped.
    #[serde(flatten)]
    pub counters: LinkCounters,
    /// Dropped frames that no socket can be charged with, by reason.
    pub drops: BTreeMap<String, u64>,
    /// How many requests of a [`Prober`](super::Prober) have been replied to.
    pub echoes_answered: u64,
    /// The sockets, by port.
    pub endpoints: Vec<EndpointStatus>,
}

/// What a port is used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EndpointKind {
    /// An [`RcpSocket`](crate::RcpSocket).
    Messages,
    /// A listener with its streams, or one stream that was connected.
    Streams,
    /// A [`GroupSender`](crate::GroupSender). Its first peer is the multicast flow.
    GroupSender,
    /// A [`GroupReceiver`](crate::GroupReceiver).
    GroupReceiver,
}

/// One port, with the totals of its [`Counters`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EndpointStatus {
    /// Its address.
    pub address: String,
    /// What it is used for.
    pub kind: EndpointKind,
    /// Payload bytes accepted for sending.
    pub bytes_sent: u64,
    /// Payload bytes handed to the application.
    pub bytes_received: u64,
    /// Frames of every kind that were sent.
    pub frames_sent: u64,
    /// Frames of every kind that arrived.
    pub frames_received: u64,
    /// Frames that made up for a lost one.
    pub frames_resent: u64,
    /// Frames that arrived and were dropped, by reason.
    pub drops: BTreeMap<String, u64>,
    /// The peers that it has a session with.
    pub peers: Vec<PeerStatus>,
}

/// The flow to one peer, as in [`PeerStats`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PeerStatus {
    /// The peer's address.
    pub address: String,
    /// How many frames may be in flight.
    pub window_frames: u32,
    /// The smoothed round-trip time, in microseconds.
    pub rtt_us: f64,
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
    /// The [`Limit`] of the flow: `application`, `credit`, `window` or `link`.
    pub limit: String,
    /// The ways to the peer. A multicast flow has none.
    #[serde(default)]
    pub paths: Vec<PathStatus>,
}

/// One way to a peer.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PathStatus {
    /// This end's link, such as "udp eth0".
    pub link: String,
    /// The peer's address there.
    pub address: String,
    /// What it carries: `all`, `short` messages or `bulk`; or why it carries nothing: `standby`,
    /// `unproved` or `failed`.
    pub usage: String,
    /// How many frames may be in flight.
    pub window_frames: u32,
    /// The smoothed round-trip time, in microseconds.
    pub rtt_us: f64,
    /// The recent share of frames that were lost.
    pub loss: f64,
    /// The length of a full frame.
    pub frame_size: usize,
    /// Frames of every kind that this end has sent.
    pub frames_sent: u64,
    /// Frames of every kind that the peer has sent.
    pub frames_received: u64,
}

impl PathStatus {
    #[deny(clippy::wildcard_enum_match_arm, reason = "every known use needs its own name")]
    fn new(path: &PathStats, settings: &LinkSettings) -> Self {
        let usage = match path.usage {
            PathUse::All => "all",
            PathUse::Short => "short",
            PathUse::Bulk => "bulk",
            PathUse::Standby => "standby",
            PathUse::Unproved => "unproved",
            PathUse::Failed => "failed",
            _ => "other",
        };
        let (shown, link_port) = (settings.show(path.addr), path.addr.host.link_port);
        Self {
            link: settings.name_of(path.addr.host.link).into(),
            address: if link_port == 0 { shown } else { shown.with_port(link_port) }.to_string(),
            usage: usage.into(),
            window_frames: path.window_frames,
            rtt_us: path.round_trip.0 as f64 / 1e3,
            loss: path.loss,
            frame_size: path.frame_size,
            frames_sent: path.frames_sent,
            frames_received: path.frames_received,
        }
    }
}

impl EndpointStatus {
    pub(crate) fn new(
        settings: &LinkSettings,
        port: Port,
        kind: EndpointKind,
        counters: Counters,
        (flows, paths): (Vec<FlowStats>, Vec<(Addr, PathStats)>),
    ) -> Self {
        let mut by_peer = BTreeMap::<Addr, Vec<_>>::new();
        for (peer, path) in paths {
            by_peer.entry(peer).or_default().push(PathStatus::new(&path, settings));
        }
        let peer = |flow: FlowStats| PeerStatus {
            paths: by_peer.remove(&flow.addr).unwrap_or_default(),
            ..PeerStats::new(flow, settings).into()
        };
        Self {
            address: RcpAddr::on(settings.own, port.0).to_string(),
            kind,
            bytes_sent: counters.bytes_sent,
            bytes_received: counters.bytes_received,
            frames_sent: counters.frames_sent,
            frames_received: counters.frames_received,
            frames_resent: counters.frames_resent,
            drops: drops_by_name(&counters.drops),
            peers: flows.into_iter().map(peer).collect(),
        }
    }
}

impl From<PeerStats> for PeerStatus {
    #[deny(clippy::wildcard_enum_match_arm, reason = "every known limit needs its own name")]
    fn from(peer: PeerStats) -> Self {
        let limit = match peer.limit {
            Limit::Application => "application",
            Limit::Credit => "credit",
            Limit::Window => "window",
            Limit::Link => "link",
            _ => "other",
        };
        Self {
            address: peer.addr.to_string(),
            window_frames: peer.window_frames,
            rtt_us: peer.round_trip.as_nanos() as f64 / 1e3,
            loss: peer.loss,
            frame_size: peer.frame_size,
            frames_sent: peer.frames_sent,
            frames_resent: peer.frames_resent,
            queued_bytes: peer.queued_bytes,
            limit: limit.into(),
            paths: Vec::new(),
        }
    }
}

/// The reasons that have occurred, with their counts.
pub(crate) fn drops_by_name(drops: &Drops) -> BTreeMap<String, u64> {
    drops.iter().filter(|(_, count)| *count > 0).map(|(name, count)| (name.into(), count)).collect()
}
