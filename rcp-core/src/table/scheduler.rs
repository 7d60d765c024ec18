//! The sending side of a session table: which entries have something queued, their turns at the
//! links, and their timers.
//!
//! It knows entries by their places. One that has passed to another entry costs a needless visit.

use super::entries::Entries;
use super::entry::Entry;
use crate::addr::LinkSet;
use crate::schedule::{RunQueue, Timers};
use crate::session::{Resources, Session};
use crate::{Batch, Channel, SendMode, Ticket, Time, Work};

/// One call visits this many entries at most, so that it is short however many there are.
pub(super) const VISITS_PER_CALL: usize = 256;
/// A channel takes another message, of any length, while it has less unacknowledged than its path
/// may hold, taken between these bounds.
const CHANNEL_QUEUE_BYTES: (usize, usize) = (4 << 20, 64 << 20);
/// Once a port has this much unacknowledged, each channel is limited to the short queue.
const PORT_QUEUE_BYTES: usize = 256 << 20;
const SHORT_QUEUE_BYTES: usize = 32 << 10;
/// How far a channel may be filled for a sender that must not wait, while the port has less than
/// half of its limit.
const RESERVE_BYTES: usize = 32 << 20;

/// The short path: a request or reply comes, the application answers, and that frame leaves before
/// any bookkeeping is done. One entry at a time is on it, and this has its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Deferred {
    /// It has received or queued a message, and is ready without being in a queue.
    Ready(usize),
    /// It has sent a lone message, and has nothing more to send.
    Sent(usize),
}

#[derive(Debug, Default)]
pub(super) struct Scheduler {
    /// For each link, the entries that may have frames for it, or a new deadline.
    ready: Vec<RunQueue<usize>>,
    /// The links whose queues are not empty.
    busy_links: LinkSet,
    deferred: Option<Deferred>,
    timers: Timers<usize>,
    corked: RunQueue<usize>,
    /// The entries that may have unacknowledged messages.
    unflushed: RunQueue<usize>,
    /// The unacknowledged bytes of all entries, as of their last turns.
    queued_bytes: usize,
}

impl Scheduler {
    pub fn new(links: usize) -> Self {
        Self { ready: (0..links).map(|_| RunQueue::default()).collect(), ..Self::default() }
    }

    /// The entry may have frames to send, or a new deadline.
    #[inline(always)]
    pub fn wake<T>(&mut self, entry: &Entry<T>) {
        self.enqueue(entry.id().place(), entry.links());
    }

    /// The same, and its next frame may take the short path. Nothing else may be deferred.
    #[inline(always)]
    pub fn wake_on_short_path(&mut self, place: usize) {
        debug_assert!(self.deferred.is_none());
        self.deferred = Some(Deferred::Ready(place));
    }

    pub fn waits_for_link<T>(&self, entry: &Entry<T>) -> bool {
        let place = entry.id().place();
        !self.awaited_links(place).is_empty() || self.deferred == Some(Deferred::Ready(place))
    }

    /// Whether the entry's channel takes another message.
    #[inline]
    pub fn has_room<T>(&self, entry: &Entry<T>, channel: Channel) -> bool {
        let (least, most) = CHANNEL_QUEUE_BYTES;
        let limit = || match entry.session() {
            _ if self.queued_bytes >= PORT_QUEUE_BYTES => SHORT_QUEUE_BYTES,
            Some(session) => session.capacity_bytes().clamp(least, most),
            None => least,
        };
        let is_within = |bytes| bytes < SHORT_QUEUE_BYTES || bytes < limit();
        entry.outbox().is_none_or(|outbox| outbox.has_room(channel, is_within))
    }

    /// Whether it takes one more from a sender that must not wait.
    pub fn has_reserve<T>(&self, entry: &Entry<T>, channel: Channel) -> bool {
        self.queued_bytes < PORT_QUEUE_BYTES / 2
            && entry.outbox().is_some_and(|it| it.has_room(channel, |bytes| bytes < RESERVE_BYTES))
    }

    /// A message has been queued in this mode. Returns the outbox's `work` as it is for the port.
    #[inline(always)]
    pub fn on_queued<T>(
        &mut self,
        place: usize,
        mode: SendMode,
        work: Work,
        entries: &mut Entries<T>,
    ) -> Work {
        self.mark_unflushed(place);
        if mode == SendMode::Cork {
            self.corked.push(place);
        }
        if self.deferred != Some(Deferred::Ready(place)) {
            self.catch_up(entries);
            self.wake_on_short_path(place);
        }
        if self.corked.len() > 1 { Work::Transmit } else { work }
    }

    #[inline(always)]
    pub fn mark_unflushed(&mut self, place: usize) {
        self.unflushed.push(place);
    }

    /// Brings the entry's share of the port's unacknowledged bytes up to date.
    #[inline]
    pub fn recount<T>(&mut self, entry: &mut Entry<T>) {
        self.queued_bytes = self.queued_bytes + entry.unacked_bytes() - entry.recount();
    }

    /// Lets the corked messages go.
    #[inline]
    pub fn uncork<T>(&mut self, mode: SendMode, entries: &mut Entries<T>) {
        while let Some(place) = self.corked.pop() {
            if let Some(entry) = entries.at_mut(place) {
                entry.uncork(mode);
                self.wake(entry);
            }
        }
    }

    /// Tickets that between them stand for everything unacknowledged.
    pub fn tickets<T>(&mut self, entries: &mut Entries<T>) -> Vec<Ticket> {
        self.catch_up(entries);
        let mut tickets = Vec::new();
        for _ in 0..self.unflushed.len() {
            let Some(place) = self.unflushed.pop() else { break };
            if let Some(entry) = entries.at(place)
                && let Some(outbox) = entry.outbox().filter(|outbox| !outbox.is_empty())
            {
                tickets.extend(outbox.tickets(entry.addr()));
                self.unflushed.push(place);
            }
        }
        tickets
    }

    /// Returns whether a lone message was all there was to send, and has been sent.
    #[inline(always)]
    pub fn send_lone<T>(
        &mut self,
        now: Time,
        entries: &mut Entries<T>,
        resources: &mut Resources,
        batches: &mut [Batch],
    ) -> bool {
        if let Some(Deferred::Ready(place)) = self.deferred
            && !self.has_ready()
            && let Some(entry) = entries.at_mut(place)
            && let Some(session) = entry.plain_session_mut()
            && let batch = &mut batches[session.lead().link().index()]
            && !batch.is_full()
            && session.send_lone(now, &mut resources.credit, batch)
        {
            resources.counters.frames_sent += 1;
            self.deferred = Some(Deferred::Sent(place));
            return true;
        }
        false
    }

    /// Gives the ready entries their turns. Returns whether some are still ready.
    #[inline(never)]
    pub fn transmit<T>(
        &mut self,
        now: Time,
        entries: &mut Entries<T>,
        resources: &mut Resources,
        batches: &mut [Batch],
    ) -> bool {
        self.catch_up(entries);
        for link in self.busy_links {
            let (batch, mut visits) = (&mut batches[link.index()], 0..VISITS_PER_CALL);
            while !batch.is_full()
                && visits.next().is_some()
                && let Some(place) = self.ready[link.index()].pop()
            {
                let Some(entry) = entries.at_mut(place) else { continue };
                entry.transmit(now, link, resources, batch);
                self.recount(entry);
                if batch.is_full() {
                    self.enqueue(place, LinkSet::of(link));
                }
                self.enqueue(
                    place,
                    entry.session().map(Session::pending_links).unwrap_or_default(),
                );
                self.timers.set(place, entry.deadline(self.awaited_links(place)));
            }
            if self.ready[link.index()].is_empty() {
                self.busy_links = self.busy_links.without(link);
            }
        }
        self.has_ready()
    }

    /// Does the bookkeeping that the short path has put off.
    #[inline(always)]
    pub fn catch_up<T>(&mut self, entries: &mut Entries<T>) {
        if let Some(deferred) = self.deferred.take() {
            self.finish(deferred, entries);
        }
    }

    /// Whether no entry has a frame to send. It says no rather than look at many.
    #[inline]
    pub fn is_quiet<T>(&self, now: Time, entries: &Entries<T>) -> bool {
        let is_quiet = |place| entries.at(place).is_none_or(|entry| entry.is_quiet(now));
        let mut queues = self.busy_links.map(|link| &self.ready[link.index()]);
        !matches!(self.deferred, Some(Deferred::Ready(place)) if !is_quiet(place))
            && queues.all(|ready| ready.len() <= 1 && ready.front().is_none_or(is_quiet))
    }

    /// The earliest timer, which is not known while bookkeeping is deferred.
    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        self.deferred.is_none().then(|| self.timers.earliest())
    }

    pub fn pop_expired(&mut self, now: Time) -> Option<usize> {
        self.timers.pop_expired(now)
    }

    pub fn cancel_timer(&mut self, place: usize) {
        self.timers.set(place, Time::NEVER);
    }

    #[inline(always)]
    fn enqueue(&mut self, place: usize, links: LinkSet) {
        links.for_each(|link| self.ready[link.index()].push(place));
        self.busy_links = self.busy_links.with(links);
    }

    /// The links at which the entry waits for its turn.
    #[inline]
    fn awaited_links(&self, place: usize) -> LinkSet {
        self.busy_links.filter(|link| self.ready[link.index()].contains(place)).collect()
    }

    #[inline(always)]
    fn has_ready(&self) -> bool {
        !self.busy_links.is_empty()
    }

    #[inline(never)]
    fn finish<T>(&mut self, deferred: Deferred, entries: &mut Entries<T>) {
        let (Deferred::Ready(place) | Deferred::Sent(place)) = deferred;
        let Some(entry) = entries.at_mut(place) else { return };
        if let Some(session) = entry.session_mut() {
            session.catch_up();
        }
        match deferred {
            Deferred::Ready(_) => self.wake(entry),
            Deferred::Sent(_) => {
                self.recount(entry);
                self.timers.set(place, entry.deadline(LinkSet::default()));
            }
        }
    }
}
