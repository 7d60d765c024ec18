//! What the application decides about an endpoint.

use crate::{ClusterKey, Nanos};

/// The choices that shape an endpoint.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Without one, frames are neither encrypted nor authenticated.
    pub key: Option<ClusterKey>,
    /// How long a peer may fail to answer before it counts as dead.
    pub peer_timeout: Nanos,
    /// The longest message to send or accept, between [`MIN_MESSAGE_LIMIT`](crate::MIN_MESSAGE_LIMIT)
    /// and [`MAX_MESSAGE_LIMIT`](crate::MAX_MESSAGE_LIMIT).
    pub max_message: usize,
    /// The most peers, streams or members at a time.
    pub max_peers: usize,
}

impl Settings {
    /// The defaults, with this key or none.
    pub fn new(key: Option<ClusterKey>) -> Self {
        Self { key, peer_timeout: Nanos::from_secs(10), max_message: 64 << 20, max_peers: 16_384 }
    }
}
