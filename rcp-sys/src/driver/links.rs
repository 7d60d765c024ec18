//! A driver's links, each with the batch that waits for it.

use std::{io, mem};

use rcp_core::{Batch, DropReason, Frame, Host, LinkProfile, Nanos, Time};

use crate::link::{Link, NETWORK, Stamp};
use crate::{LinkCounters, LinkError, clock};

/// The most frames that a round takes from a link before it answers them.
pub(super) const RECEIVE_BUDGET: usize = 64;
/// Timing the link pays for batches of this many frames.
const TIMED_FRAMES: usize = 8;
/// How often the links do their chores when there is nothing else to do, and when there is.
const CHORES_WHEN_IDLE: Nanos = Nanos::from_micros(200);
const CHORES_WHEN_BUSY: Nanos = Nanos::from_millis(1);
/// How soon a link that pushed back is offered its frames again.
const BACK_PRESSURE_PAUSE: Nanos = Nanos::from_micros(50);

/// The links in the order of their ids.
pub(super) struct Links {
    links: Vec<Box<dyn Link>>,
    profiles: Vec<LinkProfile>,
    batches: Vec<Batch>,
    description: String,
    /// What has ended a link for good.
    fault: Option<io::Error>,
    /// How many may sleep on the links' descriptors.
    watchers: usize,
    retry_at: Time,
    last_chores: Time,
    has_woken_somebody: bool,
}

impl Links {
    pub fn new(links: Vec<Box<dyn Link>>, description: String) -> Self {
        let profiles: Vec<_> = links.iter().map(|link| link.profile()).collect();
        Self {
            batches: profiles.iter().cloned().map(Batch::new).collect(),
            links,
            profiles,
            description,
            fault: None,
            watchers: 0,
            retry_at: Time::NEVER,
            last_chores: Time(0),
            has_woken_somebody: false,
        }
    }

    pub fn all(&self) -> &[Box<dyn Link>] {
        &self.links
    }

    pub fn all_mut(&mut self) -> &mut [Box<dyn Link>] {
        &mut self.links
    }

    /// The link to other hosts, which the driver must have, and its batch.
    pub fn network(&mut self) -> (&dyn Link, &mut Batch) {
        (&*self.links[NETWORK.index()], &mut self.batches[NETWORK.index()])
    }

    pub fn profiles(&self) -> &[LinkProfile] {
        &self.profiles
    }

    #[inline]
    pub fn batches(&mut self) -> &mut [Batch] {
        &mut self.batches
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

    pub fn have_failed(&self) -> bool {
        self.fault.is_some()
    }

    #[inline]
    pub fn check(&self) -> io::Result<()> {
        self.fault.as_ref().map_or(Ok(()), |fault| Err(copy_of(fault)))
    }

    /// Adds or removes somebody who may sleep on the descriptors.
    pub fn watch(&mut self, joins: bool) {
        self.watchers = if joins { self.watchers + 1 } else { self.watchers - 1 };
        if self.watchers == usize::from(joins) {
            self.links.iter_mut().for_each(|link| link.set_watched(joins));
        }
    }

    /// Hands each frame that has come, or what is wrong with it, to `sink`. Returns how many.
    #[inline]
    pub fn receive(
        &mut self,
        mut sink: impl FnMut(Host, Result<Frame<'_>, DropReason>, Stamp),
    ) -> usize {
        let mut received = 0;
        for (link, profile) in self.links.iter_mut().zip(&self.profiles) {
            received += link.receive(RECEIVE_BUDGET, &mut |host, bytes, stamp| {
                sink(host, Frame::parse_from(profile, bytes), stamp);
            });
        }
        received
    }

    /// Offers each link its batch. Returns whether any frame went.
    #[inline]
    pub fn flush(&mut self, now: Time) -> bool {
        self.retry_at = Time::NEVER;
        !self.batches.iter().all(Batch::is_empty) && self.send_batches(now)
    }

    /// When to flush again, if a link has pushed back.
    #[inline]
    pub fn retry_at(&self) -> Time {
        self.retry_at
    }

    /// A descriptor was readable, so if no frame explains that, a chore does.
    pub fn on_readable(&mut self) {
        self.has_woken_somebody = true;
    }

    /// To be asked once in each round.
    #[inline]
    pub fn are_chores_due(&mut self, now: Time, has_received: bool, has_sent: bool) -> bool {
        let interval = if has_received || has_sent { CHORES_WHEN_BUSY } else { CHORES_WHEN_IDLE };
        (mem::take(&mut self.has_woken_somebody) && !has_received)
            || now - self.last_chores >= interval
    }

    /// Returns whether a profile has changed.
    pub fn do_chores(&mut self, now: Time) -> bool {
        self.last_chores = now;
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

    fn send_batches(&mut self, now: Time) -> bool {
        let mut has_sent = false;
        for (link, batch) in self.links.iter_mut().zip(&mut self.batches) {
            let waiting @ 1.. = batch.len() else { continue };
            let started = (waiting >= TIMED_FRAMES).then(clock::now);
            link.send(batch);
            has_sent |= batch.len() < waiting;
            if !batch.is_empty() {
                self.retry_at = now + BACK_PRESSURE_PAUSE;
            } else if let Some(started) = started {
                batch.on_timed(waiting, clock::now() - started);
            }
        }
        has_sent
    }
}

#[cold]
fn copy_of(fault: &io::Error) -> io::Error {
    match fault.get_ref().and_then(|cause| cause.downcast_ref::<LinkError>()) {
        Some(cause) => cause.clone().into(),
        None => io::Error::new(fault.kind(), fault.to_string()),
    }
}
