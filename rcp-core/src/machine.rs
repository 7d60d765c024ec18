//! The contract between the protocol and its driver.

use crate::{Batch, Frame, Host, LinkProfile, Multicast, Port, Settings, Time};

/// What a driver builds a machine from.
pub struct MachineConfig<'a> {
    /// The port that the machine owns.
    pub port: Port,
    /// What the application has chosen.
    pub settings: Settings,
    /// Listed by [`LinkId`](crate::LinkId).
    pub links: &'a [LinkProfile],
    /// A set's address on each link. A group's data goes to the last.
    pub multicast_hosts: &'a dyn Fn(Multicast) -> Vec<Host>,
    /// Session ids are drawn from it, so it must be different each time.
    pub seed: u64,
}

/// What a call by the application leaves for the driver to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Work {
    /// Nothing, as when a message joins a bundle that was held already.
    None,
    /// There may be frames to transmit.
    Transmit,
    /// The same, and nothing is held but the bundle that has just been begun.
    TransmitAndCorkAnew,
}

/// The protocol behind one port. Input comes through `handle_*`, and output through `poll_*`.
///
/// After any input, or any call by the application, the driver polls for frames, and only then
/// asks for the deadline. Time never goes backwards.
pub trait Machine {
    /// A frame has come from `host`.
    fn handle_frame(&mut self, now: Time, host: Host, frame: &Frame<'_>);

    /// The deadline has passed. Calling this early does no harm.
    fn handle_timeout(&mut self, now: Time);

    /// The links have changed. They are listed by [`LinkId`](crate::LinkId).
    fn handle_links(&mut self, links: &[LinkProfile]);

    /// Lets go of the messages that were held for company.
    fn uncork(&mut self);

    /// Adds frames to the links' batches. Returns whether more wait for room there.
    fn poll_transmit(&mut self, now: Time, batches: &mut [Batch]) -> bool;

    /// Whether a poll would find nothing to send. The driver may then put the poll off, for as
    /// long as it may be late for a deadline.
    fn is_quiet(&self, now: Time) -> bool;

    /// When to call [`Machine::handle_timeout`].
    fn deadline(&self) -> Time;

    /// Whether it has been closed and has nothing left to do.
    fn is_finished(&self) -> bool;
}
