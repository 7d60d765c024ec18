//! A worker's links, each with the batch that waits for it.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use rcp_core::{
    Batch, DeferQueue, DropReason, Frame, Host, LinkProfile, Multicast, Nanos, Port, Time,
};

use crate::link::{Bindings, Link, NETWORK, Stamp};
use crate::{LinkCounters, LinkError, clock};

/// The most frames that an iteration takes from a link before it answers them.
const RECEIVE_BUDGET: usize = 64;
/// Timing the link pays for batches of this many frames.
const TIMED_FRAMES: usize = 8;
/// How soon a link that pushed back is offered its frames again.
const BACK_PRESSURE_PAUSE: Nanos = Nanos::from_micros(50);
/// How often the links are maintained while nobody sleeps on their descriptors: with nothing else
/// to do, and amid traffic.
const IDLE_MAINTENANCE_INTERVAL: Nanos = Nanos::from_micros(200);
const BUSY_MAINTENANCE_INTERVAL: Nanos = Nanos::from_millis(1);
/// A sleeper is woken for nearly all that maintenance would find, so it needs less.
const LONGEST_MAINTENANCE_INTERVAL: Nanos = Nanos::from_millis(20);

/// The links in the order of their ids.
pub(crate) struct Links {
    links: Vec<Box<dyn Link>>,
    profiles: Vec<LinkProfile>,
    batches: Vec<Batch>,
    defer_queue: DeferQueue,
    bindings: Bindings,
    description: String,
    /// What has ended a link for good.
    fault: Option<io::Error>,
    /// How many may sleep on the links' descriptors.
    watchers: usize,
    retry_at: Time,
    stamps: StampClock,
    is_drained: bool,
    maintenance: Maintenance,
}

impl Links {
    pub fn new(links: Vec<Box<dyn Link>>, description: String) -> Self {
        let profiles: Vec<_> = links.iter().map(|link| link.profile()).collect();
        Self {
            defer_queue: DeferQueue::default(),
            batches: profiles.iter().cloned().map(Batch::new).collect(),
            links,
            profiles,
            bindings: Bindings::default(),
            description,
            fault: None,
            watchers: 0,
            retry_at: Time::NEVER,
            stamps: StampClock::default(),
            is_drained: true,
            maintenance: Maintenance::default(),
        }
    }

    /// Copies of the descriptors that become readable when a watched link needs an iteration.
    pub fn descriptors(&self) -> io::Result<Vec<OwnedFd>> {
        self.links.iter().map(|link| BorrowedFd::try_clone_to_owned(&link.descriptor())).collect()
    }

    /// The link to other hosts, which the worker must have.
    pub fn network(&self) -> &dyn Link {
        &*self.links[NETWORK.index()]
    }

    pub fn defer_queue(&self) -> &DeferQueue {
        &self.defer_queue
    }

    pub fn profiles(&self) -> &[LinkProfile] {
        &self.profiles
    }

    /// A set's address on each link.
    pub fn multicast_hosts(&self, set: Multicast) -> Vec<Host> {
        self.links.iter().map(|link| link.multicast_host(set)).collect()
    }

    /// In words for the user.
    pub fn description(&self) -> &str {
        &self.description
    }

    pub fn counters(&mut self) -> LinkCounters {
        let mut sum = LinkCounters::default();
        for link in self.links.iter_mut().map(|link| link.counters()) {
            sum.receive_overflows += link.receive_overflows;
            sum.send_failures += link.send_failures;
        }
        sum
    }

    #[inline]
    pub fn have_failed(&self) -> bool {
        self.fault.is_some()
    }

    #[inline]
    pub fn check(&self) -> io::Result<()> {
        self.fault.as_ref().map_or(Ok(()), |fault| Err(copy_of(fault)))
    }

    /// Somebody may sleep on the descriptors from now on. A frame that has come already need not
    /// wake them, so an iteration must come between this and the sleep.
    pub fn watch(&mut self) {
        self.watchers += 1;
        if self.watchers == 1 {
            self.links.iter_mut().for_each(|link| link.set_watched(true));
        }
    }

    /// Undoes one [`Links::watch`].
    pub fn unwatch(&mut self) {
        self.watchers -= 1;
        if self.watchers == 0 {
            self.links.iter_mut().for_each(|link| link.set_watched(false));
        }
    }

    /// A sleep on the descriptors has ended.
    pub fn on_woken(&mut self, now: Time, was_readable: bool) {
        self.maintenance.last_looked = now;
        self.maintenance.has_unexplained_wake |= was_readable;
    }

    pub(super) fn open_port(&mut self, wanted: u16, set: Option<Multicast>) -> io::Result<Port> {
        self.bindings.open(&mut self.links, wanted, set)
    }

    pub(super) fn close_port(&mut self, port: Port, set: Option<Multicast>) {
        self.bindings.close(&mut self.links, port, set);
    }

    #[inline]
    pub(super) fn batches(&mut self) -> &mut [Batch] {
        &mut self.batches
    }

    /// Hands `sink` each frame that has come, or what is wrong with it, and when it reached this
    /// host. Returns whether there was any.
    #[inline]
    pub(super) fn receive(
        &mut self,
        now: Time,
        mut sink: impl FnMut(Host, &Result<Frame<'_>, DropReason>, Time),
    ) -> bool {
        let mut received = 0;
        for (link, profile) in self.links.iter_mut().zip(&self.profiles) {
            received += link.receive(RECEIVE_BUDGET, &mut |host, bytes, stamp| {
                let (least, most) = self.stamps.wait_since(now, stamp);
                let frame = Frame::parse_from(profile, bytes);
                sink(host, &frame.map(|frame| frame.after_waiting(least..=most)), now - least);
            });
        }
        self.is_drained = received < RECEIVE_BUDGET;
        if self.is_drained {
            self.stamps.last_drained = now;
        }
        if received > 0 {
            (self.maintenance.last_traffic, self.maintenance.has_unexplained_wake) = (now, false);
        }
        received > 0
    }

    /// Whether the last [`Links::receive`] took every frame that had come.
    #[inline]
    pub(super) fn is_drained(&self) -> bool {
        self.is_drained
    }

    /// Offers each link its batch. Returns whether any frame went.
    #[inline]
    pub(super) fn flush(&mut self, now: Time) -> bool {
        self.retry_at = Time::NEVER;
        let mut has_sent = false;
        for (link, batch) in self.links.iter_mut().zip(&mut self.batches) {
            let waiting @ 1.. = batch.len() else { continue };
            let started = (waiting >= TIMED_FRAMES).then(clock::now);
            link.send(batch);
            has_sent |= batch.len() < waiting;
            self.maintenance.last_traffic = now;
            if !batch.is_empty() {
                self.retry_at = now + BACK_PRESSURE_PAUSE;
            } else if let Some(started) = started {
                batch.on_timed(waiting, clock::now() - started);
            }
        }
        has_sent
    }

    /// When to flush again, if a link has pushed back.
    #[inline]
    pub(super) fn retry_at(&self) -> Time {
        self.retry_at
    }

    #[inline]
    pub(super) fn is_maintenance_due(&self, now: Time) -> bool {
        let Maintenance { last_done, last_looked, last_traffic, has_unexplained_wake } =
            self.maintenance;
        let interval =
            if last_traffic == now { BUSY_MAINTENANCE_INTERVAL } else { IDLE_MAINTENANCE_INTERVAL };
        has_unexplained_wake
            || now - last_looked >= interval
            || now - last_done >= LONGEST_MAINTENANCE_INTERVAL
    }

    /// Does the links' work that takes system calls. Returns whether a profile has changed.
    pub(super) fn maintain(&mut self, now: Time) -> bool {
        self.maintenance = Maintenance { last_done: now, last_looked: now, ..Default::default() };
        self.stamps.epoch_offset = clock::epoch_offset();
        let mut has_changed = false;
        for (index, link) in self.links.iter_mut().enumerate() {
            match link.maintain() {
                Ok(false) => {}
                Ok(true) => {
                    self.profiles[index] = link.profile();
                    self.batches[index] = Batch::new(link.profile());
                    has_changed = true;
                }
                Err(error) => _ = self.fault.get_or_insert(error),
            }
        }
        has_changed
    }
}

#[derive(Clone, Copy, Default)]
struct Maintenance {
    last_done: Time,
    /// When it was last done, or a sleeper last watched for the need of it.
    last_looked: Time,
    last_traffic: Time,
    /// A descriptor was readable, and no frame has explained that.
    has_unexplained_wake: bool,
}

/// Turns the kernel's stamps, which are in the time of day, into waiting times.
#[derive(Default)]
struct StampClock {
    epoch_offset: Nanos,
    /// When the links last had no frame left.
    last_drained: Time,
}

impl StampClock {
    /// The least and the most that a frame has waited for this process. No wait is longer than
    /// the process was away, which also limits the error when the time of day is set.
    #[inline]
    fn wait_since(&self, now: Time, stamp: Stamp) -> (Nanos, Nanos) {
        let away = now - self.last_drained;
        let known = stamp.map(|stamp| away.min(now - (Time(0) + (stamp - self.epoch_offset))));
        (known.unwrap_or(Nanos::ZERO), known.unwrap_or(away))
    }
}

#[cold]
fn copy_of(fault: &io::Error) -> io::Error {
    match fault.get_ref().and_then(|cause| cause.downcast_ref::<LinkError>()) {
        Some(cause) => cause.clone().into(),
        None => io::Error::new(fault.kind(), fault.to_string()),
    }
}
