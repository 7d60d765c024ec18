//! A flow as an observer sees it.

use crate::{Addr, Nanos};

/// What keeps a flow from going faster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Limit {
    /// There is nothing more to send.
    Application,
    /// The receiver has no room.
    Credit,
    /// The congestion window is full, or the peer has yet to answer.
    Window,
    /// The link takes frames no faster.
    Link,
}

/// What a session uses one of its paths for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PathUse {
    /// Short messages, and its share of bulk.
    All,
    /// Short messages.
    Short,
    /// Its share of bulk.
    Bulk,
    /// Nothing, until another fails.
    Standby,
    /// The peer has never answered on it.
    Unproved,
    /// The peer has stopped answering on it.
    Failed,
}

/// The state of one way to a peer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PathStats {
    /// The peer's address there, on the link that the path uses.
    pub addr: Addr,
    /// What it is used for.
    pub usage: PathUse,
    /// How many frames may be in flight.
    pub window_frames: u32,
    /// The smoothed round-trip time.
    pub round_trip: Nanos,
    /// The recent share of frames that were lost.
    pub loss: f64,
    /// The length of a full frame.
    pub frame_size: usize,
    /// Frames of every kind that were sent.
    pub frames_sent: u64,
    /// Frames of every kind that the peer has sent.
    pub frames_received: u64,
}

/// The state of the flow to one peer or group. Of several paths, it describes the busiest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FlowStats {
    /// Where it goes.
    pub addr: Addr,
    /// How many frames may be in flight.
    pub window_frames: u32,
    /// The smoothed round-trip time.
    pub round_trip: Nanos,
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
