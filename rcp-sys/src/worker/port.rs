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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Bound,
    /// The protocol has finished or been given up, and the port's sockets are being closed.
    Closing,
    /// Another socket can have the number. The application may still ask what became of its data.
    Closed,
}

/// It stays until it is closed and nobody holds its id.
pub(crate) struct BoundPort {
    number: Port,
    set: Option<Multicast>,
    protocol: Protocol,
    identity: Identity,
    phase: Phase,
    /// Who holds its id: the application, and each job that is being run.
    holders: usize,
    arrivals: Arrivals,
}

impl BoundPort {
    pub(super) fn new(
        number: Port,
        set: Option<Multicast>,
        protocol: Protocol,
        identity: Identity,
    ) -> Self {
        let (phase, arrivals) = (Phase::Bound, Arrivals::default());
        Self { number, set, protocol, identity, phase, holders: 1, arrivals }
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

    #[inline]
    pub(super) fn phase(&self) -> Phase {
        self.phase
    }

    pub(super) fn renumber(&mut self, number: Port, identity: Identity) {
        (self.number, self.identity) = (number, identity);
    }

    pub(super) fn set_phase(&mut self, phase: Phase) {
        self.phase = phase;
    }

    pub(super) fn hold(&mut self) {
        self.holders += 1;
    }

    /// Returns whether the port can go.
    pub(super) fn release(&mut self) -> bool {
        self.holders -= 1;
        self.holders == 0 && self.phase == Phase::Closed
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
