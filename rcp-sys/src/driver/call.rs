//! One call by the application: it holds the lock, and drives the protocol for what it has done.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use parking_lot::MutexGuard;
use rcp_core::{Counters, Message, SendMode, Time, Work};

use super::state::State;
use super::{Condition, Driver, Slot, SlotId, Subject};
use crate::{Error, LinkCounters, clock};

/// A long send returns after this many batches, and leaves the rest to later calls or the background.
const BATCHES_PER_SEND: usize = 4;
/// Calls that need not look at the clock do so now and then, to see whether a round is due.
const CALLS_PER_GLANCE: u32 = 32;

pub(crate) struct Call<'a> {
    pub(super) driver: &'a Arc<Driver>,
    pub(super) state: MutexGuard<'a, State>,
    pub(super) slot: SlotId,
    /// The latest look at the clock, if this call has taken one.
    now: Option<Time>,
}

impl Driver {
    #[inline]
    pub fn call(self: &Arc<Self>, slot: SlotId) -> Result<Call<'_>, Error> {
        // In a forked child the lock may belong to a thread that no longer exists.
        if self.generation.is_inherited() {
            return Err(Error::Forked);
        }
        let state = self.state.try_lock().unwrap_or_else(|| self.knock());
        Ok(Call { driver: self, state, slot, now: None })
    }

    #[cold]
    fn knock(&self) -> MutexGuard<'_, State> {
        self.knocking.fetch_add(1, Relaxed);
        let state = self.state.lock();
        self.knocking.fetch_sub(1, Relaxed);
        state
    }

    #[inline]
    pub(super) fn is_knocked_at(&self) -> bool {
        self.knocking.load(Relaxed) > 0
    }

    /// Lets a call that waits for the lock have it, and the core too if they share one.
    pub(super) fn make_way(&self, state: &mut MutexGuard<'_, State>) {
        if self.is_knocked_at() {
            MutexGuard::unlocked_fair(state, std::thread::yield_now);
        }
    }

    /// The application has done with a port. It closes when its engine has finished, or at once
    /// if nobody is left to see to that.
    pub fn release(&self, id: SlotId) {
        if self.generation.is_inherited() {
            return;
        }
        let mut state = self.state.lock();
        state.board.slots[id].is_owned = false;
        if !state.board.slots[id].is_bound || !state.attendance.has_background() {
            state.unbind(id);
        }
        if state.board.slots.is_empty() {
            self.on_deserted(state);
        }
    }
}

impl<'a> Call<'a> {
    #[inline]
    pub fn slot(&mut self) -> &mut Slot {
        &mut self.state.board.slots[self.slot]
    }

    #[inline]
    pub fn check_links(&self) -> io::Result<()> {
        self.state.links.check()
    }

    /// The port's totals, with the damaged frames that could have been for it.
    pub fn counters(&mut self) -> Counters {
        let mut counters = self.slot().engine.counters();
        counters.drops.merge(&self.state.board.drops);
        counters
    }

    pub fn link_report(&mut self) -> (String, LinkCounters) {
        (self.state.links.description().into(), self.state.links.counters())
    }

    /// How soon a short message should leave, if the socket allows holding it.
    #[inline]
    pub fn haste(&mut self) -> SendMode {
        let is_held = self.state.holding.is_holding() || {
            let now = self.look_at_clock();
            self.state.holding.is_back_to_back(now)
        };
        if is_held { SendMode::Cork } else { SendMode::Now }
    }

    /// Follows up the queueing of a message. A long one may leave more than the window takes.
    #[inline]
    pub fn after_send(&mut self, work: Work, haste: SendMode, is_long: bool) {
        if work != Work::None {
            self.send_queued(work, haste, is_long);
        }
    }

    /// A call that receives or flushes begins: nothing is held back any longer.
    #[inline]
    pub fn uncork(&mut self) {
        let was_holding = self.state.holding.is_holding();
        self.state.uncork();
        if was_holding {
            self.drive();
        }
    }

    /// Follows up the taking of a message.
    #[inline(always)]
    pub fn after_receive(&mut self, work: Work, is_long: bool) {
        self.state.quick_calls = self.state.quick_calls.wrapping_add(1);
        if work != Work::None {
            self.drive();
        } else if self.now.is_none()
            && (is_long || self.state.quick_calls.is_multiple_of(CALLS_PER_GLANCE))
        {
            self.glance();
        }
    }

    /// Does a round if one is due.
    #[inline(never)]
    fn glance(&mut self) {
        let now = self.look_at_clock();
        if self.state.is_round_due(now) {
            self.state.attendance.on_busy(now);
            self.state.round(now);
        }
    }

    /// Acts on whatever the call has changed in its engine.
    pub fn drive(&mut self) {
        let now = self.look_at_clock();
        self.state.board.touched.push(self.slot);
        self.state.transmit(now);

        if self.state.has_backlog() || self.state.is_round_due(now) {
            self.send_backlog(1);
        }
    }

    /// Has `waker` woken when the condition is met.
    pub fn notify(&mut self, subject: Subject, waker: &Waker, is_met: impl Condition) {
        self.slot().waiters.add(subject, waker, is_met);
    }

    pub fn stop_notifying(&mut self, subject: Subject, waker: &Waker) {
        self.slot().waiters.remove(subject, waker);
        self.state.tasks.stop_spinning(waker);
    }

    /// The application is about to wait outside any call, so nobody will be back by themselves.
    pub fn summon_background(&mut self) {
        self.driver.summon_background(&mut self.state.attendance);
    }

    /// Counts a descriptor in or out that the application waits on outside any call.
    pub fn depend(&mut self, depends: bool) {
        self.state.attendance.count_dependant(depends);
        self.summon_background();
    }

    /// Says that the application itself sleeps on the links' descriptors, or has ceased to.
    pub fn watch_links(&mut self, watches: bool) {
        self.state.links.watch(watches);
    }

    pub fn forget_waiters(&mut self, subject: Subject) {
        self.slot().waiters.forget(subject);
    }

    /// Closes the port without waiting for its engine.
    pub fn unbind(&mut self) {
        self.state.unbind(self.slot);
    }

    /// Copies a long message without the lock, so that the protocol goes on meanwhile.
    pub fn copy_ahead(&mut self, message: Message<'_>) -> Message<'static> {
        let (now, pool) = (self.look_at_clock(), self.slot().engine.pool().clone());
        self.driver.cover(&mut self.state, now);
        let copy = MutexGuard::unlocked(&mut self.state, || message.into_bytes(&pool));
        self.look_at_clock();
        copy.into()
    }

    #[inline]
    pub(super) fn look_at_clock(&mut self) -> Time {
        *self.now.insert(clock::now())
    }

    fn send_queued(&mut self, work: Work, haste: SendMode, is_long: bool) {
        let now = self.now.unwrap_or_else(clock::now);
        let state = &mut *self.state;
        if haste == SendMode::Cork {
            state.attendance.on_backlog(now);
            if state.holding.on_held(now, self.slot, work == Work::TransmitAndCorkAnew) {
                state.uncork();
            }
        }
        state.board.touched.push(self.slot);
        state.transmit(now);
        let mut now = self.look_at_clock();
        if self.state.has_backlog() && !is_long && self.state.attendance.has_background() {
            // A short message does not pay for the long one that it has overtaken.
            self.state.receive(now);
            self.state.attendance.on_backlog(now);
        } else if self.state.has_backlog() || self.state.is_round_due(now) {
            // A sender that never waits must still hear its acknowledgements.
            self.send_backlog(if is_long { BATCHES_PER_SEND } else { 1 });
            now = self.look_at_clock();
        }
        if is_long {
            self.state.attendance.on_backlog(now);
        }
        self.state.holding.on_sent(now);
    }

    fn send_backlog(&mut self, batches: usize) {
        let batches = if self.state.attendance.has_background() { batches } else { usize::MAX };
        for _ in 0..batches {
            let now = self.look_at_clock();
            if !self.state.round(now) || !self.state.has_backlog() {
                return;
            }
            self.driver.make_way(&mut self.state);
        }
        let now = self.look_at_clock();
        self.state.attendance.on_backlog(now);
    }
}

impl Drop for Call<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(now) = self.now {
            self.driver.cover(&mut self.state, now);
        }
    }
}
