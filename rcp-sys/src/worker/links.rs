//! A worker's links, each with the batch that waits for it.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use foldhash::HashMap;
use rcp_core::{
    Addr, Batch, DropReason, Frame, Host, LinkId, LinkProfile, Medium, Multicast, Nanos, Port, Time,
};

use crate::link::{Link, Listener, Log, Opened, Stamp};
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

/// Looking for UDP frames takes a system call. Beside raw frames, which take none, it is done in each
/// iteration only for this long after UDP traffic, and else at this interval.
const UDP_STAYS_ACTIVE: Nanos = Nanos::from_micros(200);
const IDLE_UDP_INTERVAL: Nanos = Nanos::from_micros(20);
/// An iteration that has found other frames answers those first, unless the look is this late.
const IDLE_UDP_SLACK: Nanos = Nanos::from_micros(100);

/// A link, and what is known about it.
struct Slot {
    link: Box<dyn Link>,
    /// Until then it is looked at in each iteration.
    active_until: Time,
    last_polled: Time,
    /// Why it does not work.
    fault: Option<io::Error>,
}

impl Slot {
    #[inline]
    fn on_traffic(&mut self, now: Time) {
        self.active_until = self.active_until.max(now + UDP_STAYS_ACTIVE);
    }

    #[inline]
    fn is_poll_due(&self, now: Time, has_other_frames: bool) -> bool {
        let interval = if has_other_frames { IDLE_UDP_SLACK } else { IDLE_UDP_INTERVAL };
        now < self.active_until || now - self.last_polled >= interval
    }
}

impl AsMut<dyn Link> for Slot {
    fn as_mut(&mut self) -> &mut (dyn Link + 'static) {
        &mut *self.link
    }
}

/// The links in the order of their ids. A link knows neither its id nor the rank of its interface.
pub(crate) struct Links {
    slots: Vec<Slot>,
    profiles: Vec<LinkProfile>,
    batches: Vec<Batch>,
    /// How many ports want each listener. Only a set can have several.
    listeners: HashMap<Listener, usize>,
    description: String,
    /// Whether no link to the network is left, or the same-host link has failed.
    have_failed: bool,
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
        let has_raw = links.iter().any(|link| link.profile().medium == Medium::Ethernet);
        let slots = Vec::from_iter(links.into_iter().map(|link| {
            let is_lazy = has_raw && link.profile().medium == Medium::Ip;
            let active_until = if is_lazy { Time(0) } else { Time::NEVER };
            Slot { link, active_until, last_polled: Time(0), fault: None }
        }));
        let profiles = profiles_of(&slots);
        Self {
            batches: profiles.iter().cloned().map(Batch::new).collect(),
            slots,
            profiles,
            listeners: HashMap::default(),
            description,
            have_failed: false,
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
        self.slots.iter().map(|it| BorrowedFd::try_clone_to_owned(&it.link.descriptor())).collect()
    }

    /// The links as one port sees them.
    pub fn profiles_for(&self, port: Port) -> Vec<LinkProfile> {
        let of_port = |(slot, profile): (&Slot, &LinkProfile)| {
            let address =
                profile.address.map(|own| Host { link_port: slot.link.link_port(port), ..own });
            LinkProfile { address, ..profile.clone() }
        };
        self.slots.iter().zip(&self.profiles).map(of_port).collect()
    }

    /// A set's address on each link that strangers can use.
    pub fn multicast_hosts(&self, set: Multicast) -> Vec<Host> {
        self.open_links().map(|(link, it)| Host { link, ..it.multicast_host(set) }).collect()
    }

    /// Every address of [`Multicast::EVERYONE`] on the links of this medium.
    pub fn query_hosts(&self, medium: Medium) -> Vec<Host> {
        let links = self.open_links().filter(|(id, _)| self.profiles[id.index()].medium == medium);
        let hosts = |(link, it): (LinkId, &dyn Link)| {
            let both = [
                Some(it.multicast_host(Multicast::EVERYONE)),
                it.other_multicast_host(Multicast::EVERYONE),
            ];
            both.into_iter().flatten().map(move |host| Host { link, ..host })
        };
        links.flat_map(hosts).collect()
    }

    /// The address from which `peer` sees this host's frames come, if they can reach it.
    pub fn source_towards(&self, peer: Host) -> Option<Host> {
        self.slots[peer.link.index()].link.source_towards(peer)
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
        for link in self.slots.iter_mut().map(|it| it.link.counters()) {
            sum.receive_overflows += link.receive_overflows;
            sum.send_failures += link.send_failures;
        }
        sum
    }

    #[inline]
    pub fn have_failed(&self) -> bool {
        self.have_failed
    }

    #[inline]
    pub fn check(&self) -> io::Result<()> {
        if self.have_failed { Err(self.first_fault()) } else { Ok(()) }
    }

    /// Somebody may sleep on the descriptors from now on. A frame that has come already need not
    /// wake them, so an iteration must come between this and the sleep.
    pub fn watch(&mut self) {
        self.watchers += 1;
        if self.watchers == 1 {
            self.slots.iter_mut().for_each(|it| it.link.set_watched(true));
        }
    }

    /// Undoes one [`Links::watch`].
    pub fn unwatch(&mut self) {
        self.watchers -= 1;
        if self.watchers == 0 {
            self.slots.iter_mut().for_each(|it| it.link.set_watched(false));
        }
    }

    /// A sleep on the descriptors has ended.
    pub fn on_woken(&mut self, now: Time, was_readable: bool) {
        self.maintenance.last_looked = now;
        self.maintenance.has_unexplained_wake |= was_readable;
        if was_readable {
            self.slots.iter_mut().for_each(|it| it.last_polled = Time(0));
        }
    }

    /// Gives the sockets back if the links have that listener already.
    pub(super) fn attach(&mut self, opened: Opened) -> io::Result<Option<Opened>> {
        let listener = opened.listener();
        if let Some(ports) = self.listeners.get_mut(&listener) {
            *ports += 1;
            return Ok(Some(opened));
        }
        opened.attach(&mut self.slots)?;
        self.listeners.insert(listener, 1);
        Ok(None)
    }

    /// Gives the sockets back if no other port wants the listener.
    pub(super) fn detach(&mut self, listener: Listener) -> Option<Opened> {
        let ports = self.listeners.get_mut(&listener)?;
        *ports -= 1;
        (*ports == 0).then(|| {
            self.listeners.remove(&listener);
            Opened::detach(listener, &mut self.slots)
        })
    }

    pub(super) fn report_refusals(&mut self, port: Port) {
        self.slots.iter_mut().for_each(|it| it.link.report_refusals(port));
    }

    /// A port of ours, and an address to which it has sent though nobody has it.
    pub(super) fn poll_refusal(&mut self) -> Option<(Port, Addr)> {
        LinkId::with(&mut self.slots).find_map(|(link, slot)| {
            let (from, to) = slot.link.poll_refusal()?;
            Some((from, Addr { host: Host { link, ..to.host }, ..to }))
        })
    }

    /// Whether it is sure that no process of this host has the port.
    pub(super) fn is_vacant(&self, port: Port) -> bool {
        self.slots.iter().any(|it| it.link.is_vacant(port))
    }

    pub(super) fn poll_logs(&mut self) -> impl Iterator<Item = Log> {
        self.slots.iter_mut().filter_map(|it| it.link.poll_log())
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
        self.is_drained = true;
        for (link, (slot, profile)) in LinkId::with(self.slots.iter_mut().zip(&self.profiles)) {
            if !slot.is_poll_due(now, received > 0) && self.watchers == 0 {
                continue;
            }
            let count = slot.link.receive(budget, &mut |host, bytes, stamp| {
                let (least, most) = self.stamps.wait_since(now, stamp);
                let frame = match Frame::parse_from(profile, bytes) {
                    Ok(frame) if !profile.opens_sessions && !frame.is_in_session() => {
                        Err(DropReason::Misdirected)
                    }
                    parsed => parsed.map(|frame| frame.after_waiting(least..=most)),
                };
                sink(Host { link, ..host }, &frame, now - least);
            });
            slot.last_polled = now;
            if count > 0 {
                slot.on_traffic(now);
                received += count;
                self.is_drained &= count < budget;
            }
        }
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
        for (slot, batch) in self.slots.iter_mut().zip(&mut self.batches) {
            let waiting @ 1.. = batch.len() else { continue };
            let started = (waiting >= TIMED_FRAMES).then(clock::now);
            slot.link.send(batch);
            slot.on_traffic(now);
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
        // One that has failed is still maintained: it may return, and its descriptor would stay readable.
        for slot in &mut self.slots {
            match slot.link.maintain() {
                // Sockets have been told that they are dead.
                _ if self.have_failed => {}
                Ok(changed) => has_changed |= changed | slot.fault.take().is_some(),
                Err(_) if slot.fault.is_some() => {}
                Err(error) => (slot.fault, has_changed) = (Some(error), true),
            }
        }
        if has_changed {
            self.update_profiles();
        }
        has_changed
    }

    fn update_profiles(&mut self) {
        self.profiles = profiles_of(&self.slots);
        for (batch, profile) in self.batches.iter_mut().zip(&self.profiles) {
            if batch.profile() != profile {
                *batch = Batch::new(profile.clone());
            }
        }
        let (local, network) = self.slots.split_first().expect("a worker has the same-host link");
        self.have_failed = local.fault.is_some()
            || (!network.is_empty() && network.iter().all(|it| it.fault.is_some()));
    }

    /// The links that open sessions. One with no address counts only if there is no other.
    fn open_links(&self) -> impl Iterator<Item = (LinkId, &dyn Link)> {
        let has_address = self.profiles.iter().any(|it| it.address.is_some());
        let is_usable = move |it: &LinkProfile| {
            it.opens_sessions
                && (it.address.is_some() || it.medium == Medium::Memory || !has_address)
        };
        let all = LinkId::with(self.slots.iter().zip(&self.profiles));
        all.filter(move |(_, (_, profile))| is_usable(profile))
            .map(|(id, (slot, _))| (id, &*slot.link))
    }

    #[cold]
    fn first_fault(&self) -> io::Error {
        let fault =
            self.slots.iter().find_map(|it| it.fault.as_ref()).expect("the links have failed");
        match fault.get_ref().and_then(|cause| cause.downcast_ref::<LinkError>()) {
            Some(cause) => cause.clone().into(),
            None => io::Error::new(fault.kind(), fault.to_string()),
        }
    }
}

/// The links' own profiles, with their ids, and with ranks in place of the kernel's indexes.
fn profiles_of(slots: &[Slot]) -> Vec<LinkProfile> {
    let mut interfaces = Vec::new();
    let place = |(link, slot): (LinkId, &Slot)| {
        let profile = slot.link.profile();
        if profile.medium != Medium::Memory && !interfaces.contains(&profile.interface) {
            interfaces.push(profile.interface);
        }
        let on_link =
            |host: Option<Host>| Some(Host { link, ..host.filter(|_| slot.fault.is_none())? });
        LinkProfile {
            interface: interfaces.iter().position(|it| *it == profile.interface).unwrap_or(0),
            address: on_link(profile.address),
            everyone: on_link(profile.everyone),
            ..profile
        }
    };
    LinkId::with(slots).map(place).collect()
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
