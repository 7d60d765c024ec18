//! The contract between the protocol and its driver.

use crate::{Addr, PathStats, Settings, Time};
use crate::{Batch, DeferQueue, Frame, Host, Job, JobOutput, LinkProfile, Multicast, Port};

/// What a driver builds a machine from.
pub struct MachineConfig<'a> {
    /// The port that the machine owns.
    pub port: Port,
    /// What the application has chosen.
    pub settings: Settings,
    /// Listed by [`LinkId`](crate::LinkId).
    pub links: &'a [LinkProfile],
    /// A set's address on each link that opens sessions.
    pub multicast_hosts: &'a dyn Fn(Multicast) -> Vec<Host>,
    /// Where the machine leaves what must not run under the driver's lock.
    pub defer_queue: &'a DeferQueue,
    /// Session ids are drawn from it, so it must be different each time.
    pub seed: u64,
}

/// What a call by the application leaves for the driver to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Work {
    /// Nothing, as when a message joins a bundle that was corked already.
    None,
    /// Nothing yet: a full bundle waits for the next, so that the two share a system call. The
    /// driver checks that they have not been corked for too long.
    KeepCorked,
    /// There may be frames to transmit.
    Transmit,
    /// The same, and nothing is corked but the bundle that has just been begun.
    TransmitAndCorkAnew,
}

/// The protocol behind one port. Input comes through `handle_*`, and output through `poll_*`.
/// Time never goes backwards.
///
/// After any input, or any call by the application, the driver does this:
///
/// 1. It calls [`poll_transmit`](Self::poll_transmit), and gives the batches to the links.
/// 2. It calls [`catch_up`](Self::catch_up), while the frames are on their way.
/// 3. It takes each [`poll_job`](Self::poll_job), asks for the [`deadline`](Self::deadline), and
///    wakes whoever waits for something that has happened.
/// 4. With its lock released, it runs the jobs and the [`DeferQueue`]. Each job's output is a new
///    input, for [`handle_job`](Self::handle_job).
///
/// # Under the driver's lock
///
/// No call on a machine runs the application's code or logs, apart from closures that the caller
/// passes in. Sends only borrow their [`Message`](crate::Message), so one that is copied or refused
/// stays with the caller, who drops it without the lock. A [`Bytes`](bytes::Bytes) that is kept
/// comes back through the [`DeferQueue`] when the last reference to it goes, even if that is in a
/// [`Batch`] or a machine that is dropped. So check that queue whenever the lock is released.
///
/// A call copies about 256 KiB and visits a few hundred peers at most. Key agreement is a [`Job`],
/// and large frees go through the queue. These calls can take longer:
///
/// - Those that concern a whole port: closing, abandoning, flushing and listing flows. Dropping a
///   machine frees all its memory, and belongs outside the lock.
/// - A send of a borrowed message, so [copy a long one first](crate::Message::is_worth_copying_ahead).
/// - A frame that begins or ends a long gap, which works in proportion to the gap.
pub trait Machine {
    /// A frame has come from `host`.
    fn handle_frame(&mut self, now: Time, host: Host, frame: &Frame<'_>);

    /// The deadline has passed. Calling this early does no harm.
    fn handle_timeout(&mut self, now: Time);

    /// The links have changed. They are listed by [`LinkId`](crate::LinkId).
    fn handle_links(&mut self, links: &[LinkProfile]);

    /// One of this machine's jobs has been run.
    fn handle_job(&mut self, now: Time, output: JobOutput);

    /// Lets the [corked](crate::SendMode::Cork) messages go.
    fn uncork(&mut self);

    /// Adds frames to the links' batches. Returns whether to poll again once those are sent.
    fn poll_transmit(&mut self, now: Time, batches: &mut [Batch]) -> bool;

    /// Slow work that a handshake waits for. The driver must run it and hand back its output.
    fn poll_job(&mut self) -> Option<Job>;

    /// Does the bookkeeping that was put off so that an answer could leave sooner: for the
    /// acknowledgement that came with a short message, for the last frame sent, and for timers.
    ///
    /// Calls that depend on it do it first, so the frames are the same whenever it is done. Only
    /// the calls that take `&self` cannot: until then the deadline is "now", and a message whose
    /// acknowledgement has just come may still count as pending or queued.
    fn catch_up(&mut self);

    /// Whether a poll would find no frame to send and no job. The driver may then put off all
    /// the steps above, for as long as it may be late for a deadline.
    fn is_quiet(&self, now: Time) -> bool;

    /// When to call [`Machine::handle_timeout`].
    fn deadline(&self) -> Time;

    /// Whether it has been closed and has nothing left to do.
    fn is_finished(&self) -> bool;

    /// The application has looked up `addr`. Returns the address that the peer there already has
    /// under this port, and else sees to it that it gets this one, whichever it calls from.
    fn identify(&mut self, addr: Addr) -> Addr;

    /// Each path of each session, with the address of its peer.
    fn paths(&self) -> Vec<(Addr, PathStats)>;
}

/// Implements [`Machine`] for a type by that of its field `endpoint`.
macro_rules! delegate_machine {
    ($type:ty) => {
        impl $crate::Machine for $type {
            #[inline]
            fn handle_frame(
                &mut self,
                now: $crate::Time,
                host: $crate::Host,
                frame: &$crate::Frame<'_>,
            ) {
                self.endpoint.handle_frame(now, host, frame);
            }

            fn handle_timeout(&mut self, now: $crate::Time) {
                self.endpoint.handle_timeout(now);
            }

            fn handle_links(&mut self, links: &[$crate::LinkProfile]) {
                self.endpoint.handle_links(links);
            }

            fn handle_job(&mut self, now: $crate::Time, output: $crate::JobOutput) {
                self.endpoint.handle_job(now, output);
            }

            #[inline]
            fn uncork(&mut self) {
                self.endpoint.uncork();
            }

            #[inline]
            fn poll_transmit(&mut self, now: $crate::Time, batches: &mut [$crate::Batch]) -> bool {
                self.endpoint.poll_transmit(now, batches)
            }

            #[inline]
            fn poll_job(&mut self) -> Option<$crate::Job> {
                self.endpoint.poll_job()
            }

            #[inline]
            fn catch_up(&mut self) {
                self.endpoint.catch_up();
            }

            #[inline]
            fn is_quiet(&self, now: $crate::Time) -> bool {
                self.endpoint.is_quiet(now)
            }

            #[inline]
            fn deadline(&self) -> $crate::Time {
                self.endpoint.deadline()
            }

            #[inline]
            fn is_finished(&self) -> bool {
                self.endpoint.is_finished()
            }

            fn identify(&mut self, addr: $crate::Addr) -> $crate::Addr {
                self.endpoint.identify(addr)
            }

            fn paths(&self) -> Vec<($crate::Addr, $crate::PathStats)> {
                self.endpoint.paths()
            }
        }
    };
}

pub(crate) use delegate_machine;
