//! The two directions of a cable.

/// One direction of a host's cable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// What the host receives: its downlink.
    ToHost,
    /// What the host sends: its uplink.
    FromHost,
}

impl Direction {
    /// Both of them.
    pub const BOTH: [Self; 2] = [Self::ToHost, Self::FromHost];
}
