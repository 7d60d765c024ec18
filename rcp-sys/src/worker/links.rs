//! A worker's links, each with the batch that waits for it.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use foldhash::HashMap;
use rcp_core::{Batch, DropReason, Frame, Host, LinkProfile, Multicast, Nanos, Time};

use crate::link::{Link, Listener, Log, NETWORK, Opened, Stamp};
use crate::{LinkCounters, LinkError, clock};

/// The most frames that an iteration takes from a link before it answers them.
const RECEIVE_BUDGET: usize = 64;
/// The same while threads contend for the worker, how long a batch may then take to send, and for
/// how long after the last contention that holds.
const CONTENDED_RECEIVE_BUDGET: usize = 16;
const CONTENDED_BATCH_TIME: Nanos = Nanos::from_micros(10);
const CONTENTION_MEMORY: Nanos = Nanos::from_millis(25);
/// Timing the link pays for batches of this many frames.
const TIMED_FRAMES: usize = 4;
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
    /// How many ports want each listener. Only a set can have several.
    listeners: HashMap<Listener, usize>,
    description: String,
    /// What has ended a link for good.
    fault: Option<io::Error>,
    /// How many may sleep on the links' descriptors.
    watchers: usize,
    retry_at: Time,
    stamps: StampClock,
    is_drained: bool,
    frames_received: u64,
    is_contended: bool,
    last_contention: Time,
    maintenance: Maintenance,
}

impl Links {
    pub fn new(links: Vec<Box<dyn Link>>, description: String) -> Self {
        let profiles: Vec<_> = links.iter().map(|link| link.profile()).collect();
        Self {
            batches: profiles.iter().cloned().map(Batch::new).collect(),
            links,
            profiles,
            listeners: HashMap::default(),
            description,
            fault: None,
            watchers: 0,
            retry_at: Time::NEVER,
            stamps: StampClock::default(),
            is_drained: true,
            frames_received: 0,
            is_contended: false,
            last_contention: Time(0),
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

    /// How many frames have come so far.
    pub fn frames_received(&self) -> u64 {
        self.frames_received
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

    /// Gives the sockets back if the links have that listener already.
    pub(super) fn attach(&mut self, opened: Opened) -> io::Result<Option<Opened>> {
        let listener = opened.listener();
        if let Some(ports) = self.listeners.get_mut(&listener) {
            *ports += 1;
            return Ok(Some(opened));
        }
        opened.attach(&mut self.links)?;
        self.listeners.insert(listener, 1);
        Ok(None)
    }

    /// Gives the sockets back if no other port wants the listener.
    pub(super) fn detach(&mut self, listener: Listener) -> Option<Opened> {
        let ports = self.listeners.get_mut(&listener)?;
        *ports -= 1;
        (*ports == 0).then(|| {
            self.listeners.remove(&listener);
            Opened::detach(listener, &mut self.links)
        })
    }

    pub(super) fn poll_logs(&mut self) -> impl Iterator<Item = Log> {
        self.links.iter_mut().filter_map(|link| link.poll_log())
    }

    /// Another thread has had to wait for an iteration. If that recurs, they are kept short.
    pub(super) fn on_contention(&mut self, now: Time) {
        if now - std::mem::replace(&mut self.last_contention, now) < CONTENTION_MEMORY {
            self.is_contended = true;
            self.batches.iter_mut().for_each(|batch| batch.limit_time(Some(CONTENDED_BATCH_TIME)));
        }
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
        let budget = if self.is_contended { CONTENDED_RECEIVE_BUDGET } else { RECEIVE_BUDGET };
        let mut received = 0;
        for (link, profile) in self.links.iter_mut().zip(&self.profiles) {
            received += link.receive(budget, &mut |host, bytes, stamp| {
                let (least, most) = self.stamps.wait_since(now, stamp);
                let frame = Frame::parse_from(profile, bytes);
                sink(host, &frame.map(|frame| frame.after_waiting(least..=most)), now - least);
            });
        }
        self.is_drained = received < budget;
        if self.is_drained {
            self.stamps.last_drained = now;
        }
        if received > 0 {
            self.frames_received += received as u64;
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
        if self.is_contended && now - self.last_contention >= CONTENTION_MEMORY {
            self.is_contended = false;
            self.batches.iter_mut().for_each(|batch| batch.limit_time(None));
        }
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
