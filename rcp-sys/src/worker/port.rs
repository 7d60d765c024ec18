//! What a worker keeps for one port.

use rcp_core::names::Identity;
use rcp_core::{Frame, Host, Multicast, Nanos, Port, Time};

use super::arrivals::Arrivals;
use super::protocol::Protocol;

/// Names a port within its worker, until the application has released it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PortId(pub(super) usize);

impl From<PortId> for usize {
    fn from(id: PortId) -> Self {
        id.0
    }
}

/// A port stays until the protocol and the application have both done with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Open,
    /// The protocol has finished or been given up, and the application may still ask how.
    Unbound,
    /// The application has gone, and the protocol is delivering the rest.
    Released,
}

pub(crate) struct BoundPort {
    number: Port,
    set: Option<Multicast>,
    protocol: Protocol,
    identity: Identity,
    phase: Phase,
    arrivals: Arrivals,
}

impl BoundPort {
    pub(super) fn new(
        number: Port,
        set: Option<Multicast>,
        protocol: Protocol,
        identity: Identity,
    ) -> Self {
        Self { number, set, protocol, identity, phase: Phase::Open, arrivals: Arrivals::default() }
    }

    pub fn number(&self) -> Port {
        self.number
    }

    /// The multicast set that it listens to.
    pub(super) fn set(&self) -> Option<Multicast> {
        self.set
    }

    pub(super) fn identity(&self) -> &Identity {
        &self.identity
    }

    #[inline]
    pub fn protocol(&self) -> &Protocol {
        &self.protocol
    }

    #[inline]
    pub(super) fn protocol_mut(&mut self) -> &mut Protocol {
        &mut self.protocol
    }

    /// Whether it is still open on the links.
    #[inline]
    pub fn is_bound(&self) -> bool {
        self.phase != Phase::Unbound
    }

    /// Returns the phase that it was in.
    pub(super) fn enter(&mut self, phase: Phase) -> Phase {
        std::mem::replace(&mut self.phase, phase)
    }

    #[inline]
    pub fn arrivals(&self) -> &Arrivals {
        &self.arrivals
    }

    /// For how long a waiter should let frames gather before it polls again, if bulk is coming in.
    #[inline]
    pub fn coalescing_delay(&self, now: Time) -> Option<Nanos> {
        self.arrivals.coalescing_delay(now, self.protocol.unhurried_bytes())
    }

    #[inline]
    pub(super) fn handle_frame(&mut self, now: Time, arrived: Time, host: Host, frame: &Frame<'_>) {
        self.arrivals.on_frame(now, arrived, frame.size());
        self.protocol.machine().handle_frame(now, host, frame);
    }
}
