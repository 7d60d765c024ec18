//! One call by the application: it holds the lock, drives the protocol and waits.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};

use parking_lot::MutexGuard;
use rcp_core::{Counters, Haste, Message, Nanos, Time, Work};

use super::state::State;
use super::{Condition, Driver, Slot, SlotId, Topic};
use crate::{Error, LinkCounters, clock};

/// A send returns after this many batches, and leaves the rest to later calls or the background.
const BATCHES_PER_SEND: usize = 4;
/// Calls that need not look at the clock do so now and then, to see whether a round is due.
const CALLS_PER_GLANCE: u32 = 32;
const ROUND_INTERVAL: Nanos = Nanos::from_micros(30);
/// Amid a group's long message, a waiter that finds fewer frames than this lets more gather for
/// this long. A multicast frame would otherwise wake every member for itself.
const FEW_FRAMES: u64 = 16;
const NAP: Nanos = Nanos::from_micros(200);

/// How long a call may wait.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Patience<'a> {
    /// For this long, or for ever.
    Block(Option<Nanos>),
    /// Not at all. The waker, if any, is woken when it is worth calling again.
    None(Option<&'a Waker>),
}

impl<'a> Patience<'a> {
    /// Spreads this patience over several waits: each call gives what is left.
    pub fn in_all(self) -> impl Fn() -> Self + use<'a> {
        let start = clock::now();
        move || match self {
            Self::Block(Some(timeout)) => Self::Block(Some(timeout - (clock::now() - start))),
            unlimited_or_none => unlimited_or_none,
        }
    }
}

pub(crate) struct Call<'a> {
    driver: &'a Arc<Driver>,
    state: MutexGuard<'a, State>,
    slot: SlotId,
    /// The latest look at the clock, if this call has taken one.
    now: Option<Time>,
}

struct Unparker(Thread);

thread_local! {
    /// Kept, so that parking allocates nothing. A socket may be dropped after this has been.
    static UNPARKER: Waker = unparker();
}

fn unparker() -> Waker {
    Arc::new(Unparker(thread::current())).into()
}

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Driver {
    #[inline]
    pub fn call(self: &Arc<Self>, slot: SlotId) -> Result<Call<'_>, Error> {
        // In a forked child the lock may belong to a thread that no longer exists.
        if self.generation.is_inherited() {
            return Err(Error::Forked);
        }
        Ok(Call { driver: self, state: self.state.lock(), slot, now: None })
    }

    /// The application has done with a port. It closes when its engine has finished, or at once
    /// if nobody is left to see to that.
    pub fn release(&self, id: SlotId) {
        if self.generation.is_inherited() {
            return;
        }
        let mut state = self.state.lock();
        state.board.slots[id].is_held = false;
        if !state.board.slots[id].is_bound || state.attendance.background.is_none() {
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
        self.state.check_links()
    }

    /// The port's totals, with the damaged frames that could have been for it.
    pub fn counters(&mut self) -> Counters {
        let mut counters = self.slot().engine.counters();
        counters.drops.merge(&self.state.board.drops);
        counters
    }

    pub fn link_report(&mut self) -> (String, LinkCounters) {
        (self.state.description.clone(), self.state.link_counters())
    }

    /// How soon a short message should leave, if the socket allows holding it.
    #[inline]
    pub fn haste(&mut self) -> Haste {
        let is_held = self.state.attendance.is_holding() || {
            let now = self.look_at_clock();
            self.state.attendance.is_back_to_back(now)
        };
        if is_held { Haste::Hold } else { Haste::Now }
    }

    /// Follows up the queueing of a message. A long one may leave more than the window takes.
    #[inline]
    pub fn after_send(&mut self, work: Work, haste: Haste, is_long: bool) {
        if work != Work::None {
            self.send_queued(work, haste, is_long);
        }
    }

    /// A call that receives or flushes begins: nothing is held back any longer.
    #[inline]
    pub fn release_held(&mut self) {
        let was_holding = self.state.attendance.is_holding();
        self.state.release_held();
        if was_holding {
            self.drive();
        }
    }

    /// Follows up the taking of a message.
    #[inline]
    pub fn after_receive(&mut self, work: Work, is_long: bool) {
        self.state.quick_calls = self.state.quick_calls.wrapping_add(1);
        if work != Work::None {
            self.drive();
        } else if self.now.is_none()
            && (is_long || self.state.quick_calls.is_multiple_of(CALLS_PER_GLANCE))
        {
            let now = self.look_at_clock();
            if now - self.state.last_round > ROUND_INTERVAL {
                self.state.attendance.on_busy(now);
                self.state.round(now);
            }
        }
    }

    /// Acts on whatever the call has changed in its engine.
    pub fn drive(&mut self) {
        let now = self.look_at_clock();
        self.state.board.touched.push(self.slot);
        self.state.transmit(now);
        if self.state.has_backlog() {
            self.send_backlog();
        }
    }

    /// Waits until the condition is met, or returns `WouldBlock` when patience runs out.
    #[inline]
    pub fn wait(
        &mut self,
        patience: Patience<'_>,
        topic: Topic,
        is_met: impl Condition,
    ) -> io::Result<()> {
        match (self.wait_for(patience, topic, is_met)?, patience) {
            (true, _) => Ok(()),
            (false, Patience::Block(_)) => Err(Error::Timeout.into()),
            (false, Patience::None(_)) => Err(io::ErrorKind::WouldBlock.into()),
        }
    }

    /// Like [`Call::wait`], but returns whether the condition is met.
    #[inline]
    pub fn wait_for(
        &mut self,
        patience: Patience<'_>,
        topic: Topic,
        is_met: impl Condition,
    ) -> io::Result<bool> {
        if is_met(self.slot()) {
            return Ok(true);
        }
        match patience {
            Patience::Block(timeout) => self.block(timeout, topic, is_met),
            Patience::None(waker) => self.try_once(waker, topic, is_met),
        }
    }

    /// Has `waker` woken when the condition is met.
    pub fn notify(&mut self, topic: Topic, waker: &Waker, is_met: impl Condition) {
        self.slot().waiters.add(topic, waker, is_met);
    }

    pub fn stop_notifying(&mut self, topic: Topic, waker: &Waker) {
        self.slot().waiters.remove(topic, waker);
    }

    /// The application is about to wait outside any call, so nobody will be back by themselves.
    pub fn summon_background(&mut self) {
        self.driver.summon_background(&mut self.state.attendance);
    }

    /// Counts a descriptor in or out that the application waits on outside any call.
    pub fn depend(&mut self, depends: bool) {
        let attendance = &mut self.state.attendance;
        attendance.dependants =
            if depends { attendance.dependants + 1 } else { attendance.dependants - 1 };
        self.summon_background();
    }

    /// Says that the application itself sleeps on the links' descriptors, or has ceased to.
    pub fn watch_links(&mut self, watches: bool) {
        self.state.watch(watches);
    }

    pub fn forget_waiters(&mut self, topic: Topic) {
        self.slot().waiters.forget(topic);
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

    pub(super) fn state(&mut self) -> &mut State {
        &mut self.state
    }

    pub(super) fn driver(&self) -> &'a Arc<Driver> {
        self.driver
    }

    #[inline]
    fn look_at_clock(&mut self) -> Time {
        *self.now.insert(clock::now())
    }

    fn send_queued(&mut self, work: Work, haste: Haste, is_long: bool) {
        let now = self.now.unwrap_or_else(clock::now);
        let state = &mut *self.state;
        if haste == Haste::Hold {
            state.holding.push(self.slot);
            if state
                .attendance
                .on_held(now, work == Work::TransmitAndHoldAnew && state.holding.len() == 1)
            {
                state.release_held();
            }
        }
        state.board.touched.push(self.slot);
        state.transmit(now);
        let mut now = self.look_at_clock();
        // A sender that never waits must still hear its acknowledgements.
        if self.state.has_backlog() || now - self.state.last_round > ROUND_INTERVAL {
            self.send_backlog();
            now = self.look_at_clock();
        }
        if is_long {
            self.state.attendance.on_backlog(now);
        }
        self.state.attendance.on_sent(now);
    }

    fn send_backlog(&mut self) {
        let batches =
            if self.state.attendance.background.is_some() { BATCHES_PER_SEND } else { usize::MAX };
        for _ in 0..batches {
            let now = self.look_at_clock();
            if !self.state.round(now) || !self.state.has_backlog() {
                return;
            }
            MutexGuard::bump(&mut self.state);
        }
        let now = self.look_at_clock();
        self.state.attendance.on_backlog(now);
    }

    fn try_once(
        &mut self,
        waker: Option<&Waker>,
        topic: Topic,
        is_met: impl Condition,
    ) -> io::Result<bool> {
        let now = self.look_at_clock();
        self.state.release_held();
        self.state.round(now);
        if is_met(self.slot()) {
            return Ok(true);
        }
        self.check_links()?;
        if let Some(waker) = waker {
            self.slot().waiters.add(topic, waker, is_met);
        }
        Ok(false)
    }

    fn block(
        &mut self,
        timeout: Option<Nanos>,
        topic: Topic,
        is_met: impl Condition,
    ) -> io::Result<bool> {
        let mut now = self.look_at_clock();
        let deadline = timeout.map_or(Time::NEVER, |timeout| now + timeout);
        let (mut spinner, mut frames, mut was_spinning) =
            (self.slot().spinner, self.slot().frames, true);
        spinner.begin(now);
        self.state.release_held();
        let outcome = loop {
            let is_busy = self.state.round(now);
            let is_drained = self.slot().frames.wrapping_sub(frames) < FEW_FRAMES;
            if self.slot().frames != frames
                || (is_busy && self.state.board.touched.contains(self.slot))
            {
                frames = self.slot().frames;
                spinner.on_progress(now);
            }
            if is_met(self.slot()) {
                break Ok(true);
            }
            if now >= deadline || self.state.fault.is_some() || self.slot().is_closed() {
                let is_closed = self.slot().is_closed();
                break self
                    .check_links()
                    .and_then(|()| if is_closed { Err(Error::Closed.into()) } else { Ok(false) });
            }
            if self.slot().engine.is_amid_bulk() && is_drained && spinner.may_nap(now) {
                self.nap(now, deadline);
            } else if spinner.should_spin(now) {
                was_spinning = true;
                self.state.attendance.on_duty = false;
                self.state.attendance.on_busy(now);
                self.driver.cover(&mut self.state, now);
                MutexGuard::unlocked_fair(&mut self.state, || {
                    if !is_busy {
                        spinner.pause(now)
                    }
                });
            } else if self.state.attendance.needs_sleeper(now, std::mem::take(&mut was_spinning)) {
                self.sleep_on_links(deadline, topic, is_met.clone());
            } else {
                self.park(now, deadline, topic, is_met.clone());
            }
            now = self.look_at_clock();
        };
        self.slot().spinner = spinner;
        outcome
    }

    fn nap(&mut self, now: Time, deadline: Time) {
        let until = (now + NAP).min(deadline).min(self.state.deadline());
        self.state.attendance.on_duty = false;
        self.driver.cover(&mut self.state, now);
        MutexGuard::unlocked(&mut self.state, || thread::sleep((until - now).into()));
    }

    fn sleep_on_links(&mut self, deadline: Time, topic: Topic, is_met: impl Condition) {
        let (driver, slot) = (self.driver, self.slot);
        let waker = Waker::from(Arc::clone(&driver.bell));
        self.slot().waiters.add(topic, &waker, is_met);
        let has_rung = driver.sleep_on_links(
            &mut self.state,
            driver.bell.as_fd(),
            deadline,
            |state, until| {
                (state.attendance.sleeper_until, state.attendance.on_duty) = (Some(until), false);
            },
        );
        if has_rung {
            driver.bell.silence();
        }
        self.state.attendance.sleeper_until = None;
        self.state.board.slots[slot].waiters.remove(topic, &waker);
    }

    fn park(&mut self, now: Time, deadline: Time, topic: Topic, is_met: impl Condition) {
        let me = thread::current();
        let waker = UNPARKER.try_with(Waker::clone).unwrap_or_else(|_| unparker());
        self.slot().waiters.add(topic, &waker, is_met);
        self.state.attendance.parked.push(me.clone());
        self.driver.cover(&mut self.state, now);
        MutexGuard::unlocked(&mut self.state, || match deadline {
            Time::NEVER => thread::park(),
            deadline => thread::park_timeout((deadline - now).into()),
        });
        self.state.attendance.parked.retain(|parked| parked.id() != me.id());
        self.slot().waiters.remove(topic, &waker);
    }
}

impl Drop for Call<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(now) = self.now {
            self.driver.cover(&mut self.state, now);
        }
    }
}
