//! How an asynchronous task waits. It spins by asking to be polled again, which leaves its thread
//! to the other tasks.

use std::io;
use std::task::Waker;

use rcp_core::{Nanos, Time};

use super::attendance::STILL_BUSY;
use super::spin::Spinner;
use super::{Call, Condition, Subject};

/// A spinning task keeps its thread this long at a time, since it sees nothing in between.
const TURN: Nanos = Nanos::from_micros(2);

#[derive(Debug, Default)]
pub(super) struct Tasks {
    have_waited: bool,
    /// The one task that spins, and when it last did. It does the rounds for all.
    spinning: Option<(Waker, Time)>,
}

impl Tasks {
    /// Tasks do their own spinning, and need the core as soon as the background thread wakes them.
    pub fn have_waited(&self) -> bool {
        self.have_waited
    }

    pub fn stop_spinning(&mut self, task: &Waker) {
        self.spinning.take_if(|(spinner, _)| spinner.will_wake(task));
    }

    fn is_any_spinning(&self, now: Time) -> bool {
        self.spinning.as_ref().is_some_and(|(_, last)| now - *last < STILL_BUSY)
    }

    /// Returns false if another task spins.
    fn claim_spinning(&mut self, task: &Waker, now: Time) -> bool {
        match &mut self.spinning {
            Some((spinner, last)) if spinner.will_wake(task) => *last = now,
            Some((_, last)) if now - *last < STILL_BUSY => return false,
            vacant => *vacant = Some((task.clone(), now)),
        }
        true
    }
}

impl Call<'_> {
    /// Returns whether the condition is met. If not, the task will be woken.
    #[inline(never)]
    pub(super) fn poll_task(
        &mut self,
        task: &Waker,
        subject: Subject,
        is_met: impl Condition,
    ) -> io::Result<bool> {
        let (mut now, mut spinner) = (self.look_at_clock(), self.slot().spinner);
        spinner.await_answer(self.state.holding.last_sent());
        self.state.tasks.have_waited = true;
        self.state.uncork();

        let turn_ends = now + TURN;
        let is_busy = loop {
            let is_busy = self.state.round_for(&spinner, now, self.slot, &is_met);
            let keeps_turn = now < turn_ends && spinner.is_eager() && !self.driver.is_knocked_at();
            if is_busy || !keeps_turn || !self.may_spin(task, &spinner, now) {
                break is_busy;
            }
            now = self.look_at_clock();
        };
        if is_busy {
            spinner.on_progress(now);
        }

        let is_ready = is_met(self.slot());
        if is_ready {
            self.state.tasks.stop_spinning(task);
        } else {
            self.check_open()?;
            if self.may_spin(task, &spinner, now) {
                self.spin_once(&mut spinner, now, now, is_busy);
                task.wake_by_ref();
            } else {
                spinner.on_task_asleep();
                self.put_to_sleep(task, now, subject, is_met);
            }
        }
        self.slot().spinner = spinner;
        Ok(is_ready)
    }

    fn may_spin(&mut self, task: &Waker, spinner: &Spinner, now: Time) -> bool {
        spinner.should_spin(now) && self.state.tasks.claim_spinning(task, now)
    }

    fn put_to_sleep(&mut self, task: &Waker, now: Time, subject: Subject, is_met: impl Condition) {
        self.state.tasks.stop_spinning(task);
        self.notify(subject, task, is_met);
        if !self.state.tasks.is_any_spinning(now) {
            self.summon_background();
        }
    }
}
