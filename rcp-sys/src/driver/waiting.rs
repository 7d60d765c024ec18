//! How a call waits: by spinning, by sleeping on the links, parked, or not at all.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};

use parking_lot::MutexGuard;
use rcp_core::{Nanos, Time};

use super::spin::Spinner;
use super::{Call, Condition, Patience, Subject};
use crate::Error;

/// Amid a group's long message, a waiter that finds fewer frames than this lets more gather for
/// this long. A multicast frame would otherwise wake every member for itself.
const FEW_FRAMES: u64 = 16;
const NAP: Nanos = Nanos::from_micros(400);
/// The same for bulk on a slow link, whose sender may be waiting for acknowledgements.
const SHORT_NAP: Nanos = Nanos::from_micros(50);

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

impl Call<'_> {
    /// Waits until the condition is met, or returns `WouldBlock` when patience runs out.
    #[inline]
    pub fn wait(
        &mut self,
        patience: Patience<'_>,
        subject: Subject,
        is_met: impl Condition,
    ) -> io::Result<()> {
        match (self.wait_for(patience, subject, is_met)?, patience) {
            (true, _) => Ok(()),
            (false, Patience::Block(_)) => Err(Error::Timeout.into()),
            (false, _) => Err(io::ErrorKind::WouldBlock.into()),
        }
    }

    /// Like [`Call::wait`], but returns whether the condition is met.
    #[inline]
    pub fn wait_for(
        &mut self,
        patience: Patience<'_>,
        subject: Subject,
        is_met: impl Condition,
    ) -> io::Result<bool> {
        if is_met(self.slot()) {
            if matches!(patience, Patience::Task(_)) {
                self.slot().spinner.on_task_served();
            }
            return Ok(true);
        }
        match patience {
            Patience::Block(timeout) => self.block(timeout, subject, is_met),
            Patience::Try(waker) => self.try_once(waker, subject, is_met),
            Patience::Task(task) => self.poll_task(task, subject, is_met),
        }
    }

    #[inline(never)]
    fn try_once(
        &mut self,
        waker: Option<&Waker>,
        subject: Subject,
        is_met: impl Condition,
    ) -> io::Result<bool> {
        let now = self.look_at_clock();
        self.state.uncork();
        self.state.round(now);
        if is_met(self.slot()) {
            return Ok(true);
        }
        self.check_links()?;
        if let Some(waker) = waker {
            self.slot().waiters.add(subject, waker, is_met);
        }
        Ok(false)
    }

    #[inline(never)]
    fn block(
        &mut self,
        timeout: Option<Nanos>,
        subject: Subject,
        is_met: impl Condition,
    ) -> io::Result<bool> {
        let mut now = self.look_at_clock();
        let (started, deadline) = (now, timeout.map_or(Time::NEVER, |timeout| now + timeout));
        let (mut spinner, mut was_spinning) = (self.slot().spinner, true);
        spinner.count_frames(now, self.slot().frames);
        spinner.begin(now);
        self.state.uncork();
        let outcome = loop {
            let is_busy = self.state.round_for(&spinner, now, self.slot, &is_met);
            let arrived = spinner.count_frames(now, self.slot().frames);
            if arrived > 0 || (is_busy && self.state.board.touched.contains(self.slot)) {
                spinner.on_progress(now);
            }
            if is_met(self.slot()) {
                break Ok(true);
            }
            if now >= deadline || self.state.links.have_failed() || self.slot().is_closed() {
                break self.check_open().map(|()| false);
            }
            if let Some(length) = self.nap_length(now)
                && arrived < FEW_FRAMES
                && spinner.may_nap(now)
            {
                was_spinning = true;
                self.nap(now, deadline.min(now + length));
            } else if spinner.should_spin(now) {
                was_spinning = true;
                // A wait that has been long will be longer, so the alarm need not be set so often.
                self.spin_once(&mut spinner, now, now + (now - started).min(NAP), is_busy);
            } else if self.state.attendance.needs_sleeper(now, std::mem::take(&mut was_spinning)) {
                self.sleep_on_links(deadline, subject, is_met.clone());
            } else {
                self.park(now, deadline, subject, is_met.clone());
            }
            now = self.look_at_clock();
        };
        spinner.begin(now);
        self.slot().spinner = spinner;
        outcome
    }

    /// For how long to let frames gather, if bulk is coming in.
    #[inline]
    fn nap_length(&mut self, now: Time) -> Option<Nanos> {
        let slot = self.slot();
        if slot.engine.is_amid_bulk() {
            Some(NAP)
        } else {
            slot.cadence.is_slow_bulk(now).then_some(SHORT_NAP)
        }
    }

    fn nap(&mut self, now: Time, until: Time) {
        let until = until.min(self.state.deadline()).max(now);
        self.attend_unlocked(now, until, || thread::sleep((until - now).into()));
    }

    pub(super) fn spin_once(
        &mut self,
        spinner: &mut Spinner,
        now: Time,
        expected_back: Time,
        is_busy: bool,
    ) {
        let driver = self.driver;
        self.attend_unlocked(now, expected_back, || {
            if driver.is_knocked_at() {
                thread::yield_now();
            } else if !is_busy {
                spinner.pause(now);
            }
        });
    }

    /// Lets go of the lock for `pause`, and stays answerable for the links until about `until`.
    #[inline]
    fn attend_unlocked(&mut self, now: Time, until: Time, pause: impl FnOnce()) {
        self.state.attendance.on_pause(until);
        self.driver.cover_until(&mut self.state, now, until - now);

        MutexGuard::unlocked_fair(&mut self.state, pause);
        self.state.attendance.on_resume();
    }

    /// Fails if nothing can happen at this port any more.
    pub(super) fn check_open(&mut self) -> io::Result<()> {
        self.check_links()?;
        if self.slot().is_closed() { Err(Error::Closed.into()) } else { Ok(()) }
    }

    fn sleep_on_links(&mut self, deadline: Time, subject: Subject, is_met: impl Condition) {
        let (driver, slot) = (self.driver, self.slot);
        let waker = Waker::from(Arc::clone(&driver.bell));
        self.slot().waiters.add(subject, &waker, is_met);
        let has_rung = driver.sleep_on_links(
            &mut self.state,
            driver.bell.as_fd(),
            deadline,
            |state, until| state.attendance.on_sleep(until),
        );
        if has_rung {
            driver.bell.silence();
        }
        self.state.attendance.on_woken();
        self.state.board.slots[slot].waiters.remove(subject, &waker);
    }

    fn park(&mut self, now: Time, deadline: Time, subject: Subject, is_met: impl Condition) {
        let me = thread::current();
        let waker = UNPARKER.try_with(Waker::clone).unwrap_or_else(|_| unparker());
        self.slot().waiters.add(subject, &waker, is_met);
        self.state.attendance.on_park(me.clone());
        self.driver.cover(&mut self.state, now);
        MutexGuard::unlocked(&mut self.state, || match deadline {
            Time::NEVER => thread::park(),
            deadline => thread::park_timeout((deadline - now).into()),
        });
        self.state.attendance.on_unparked(me.id());
        self.slot().waiters.remove(subject, &waker);
    }
}
