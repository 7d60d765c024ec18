//! What a driver keeps for one port.

use rcp_core::names::Identity;
use rcp_core::{Multicast, Port};

use super::Engine;
use super::cadence::Cadence;
use super::spin::Spinner;
use super::waiters::Waiters;

/// A slot's place in its driver.
pub(crate) type SlotId = usize;

pub(crate) struct Slot {
    pub engine: Engine,
    pub(super) port: Port,
    /// Whether the port is still open on the links.
    pub(super) is_bound: bool,
    /// Whether the application still holds a socket or stream of this port.
    pub(super) is_owned: bool,
    pub(super) set: Option<Multicast>,
    pub(super) identity: Identity,
    /// Counts the answers to its look-ups of names.
    pub(super) answers: u64,
    pub(super) waiters: Waiters,
    pub(super) spinner: Spinner,
    /// Counts arrivals, so that a waiting thread can tell that its port is busy.
    pub(super) frames: u64,
    pub(super) cadence: Cadence,
}

impl Slot {
    /// Whether the engine has finished, or been given up.
    pub fn is_closed(&self) -> bool {
        !self.is_bound
    }

    pub fn port(&self) -> Port {
        self.port
    }
}
