//! The thread that keeps the protocol going while the application is away.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::{io, thread};

use nix::sys::signal::{SigSet, SigmaskHow};
use parking_lot::MutexGuard;
use rcp_core::{Nanos, Time};

use super::Driver;

use super::spin::Spinner;
use super::state::State;
use super::status::StatusDesk;
use crate::{LinkKind, Wait, clock};

/// Opening and closing a link takes milliseconds, so it stays this long for the next socket.
const LINGER: Nanos = Nanos::from_millis(250);

/// A thread inherits the mask, and ours must not take the signals that the application waits for.
pub(super) fn spawn_without_signals(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<thread::JoinHandle<()>> {
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let started = thread::Builder::new().name(name.into()).spawn(work);
    mask.thread_set_mask()?;
    started
}

impl Driver {
    pub(super) fn start_background(self: &Arc<Self>, state: &mut State) -> io::Result<()> {
        if state.attendance.background.is_some() {
            return Ok(());
        }
        if state.status_desk.is_none() {
            state.status_desk = Some(StatusDesk::open(self)?);
        }
        let driver = Arc::clone(self);
        state.attendance.background =
            Some(spawn_without_signals("rcp", move || driver.run_background())?);
        Ok(())
    }

    /// The last port has gone. An XDP link is closed at once, since no other process can have it.
    pub(super) fn on_deserted(&self, mut state: MutexGuard<'_, State>) {
        self.summon(&mut state.attendance);
        if let Some(thread) =
            state.attendance.background.take_if(|_| self.site.link == Some(LinkKind::Xdp))
        {
            drop(state);
            _ = thread.join();
        }
    }

    fn run_background(&self) {
        let mut state = self.state.lock();
        let (mut spinner, mut leave_at) = (Spinner::new(Wait::Adaptive), Time::NEVER);
        let me = thread::current().id();
        while state.attendance.background.as_ref().is_some_and(|thread| thread.thread().id() == me)
        {
            let now = clock::now();
            leave_at =
                if state.board.slots.is_empty() { leave_at.min(now + LINGER) } else { Time::NEVER };
            if now >= leave_at || state.fault.is_some() {
                (state.attendance.background, state.attendance.on_duty) = (None, false);
                break;
            }
            if state.attendance.alarm_at <= now {
                self.answer_alarm(&mut state, now);
            }
            if !state.attendance.on_duty {
                MutexGuard::unlocked(&mut state, || {
                    self.sleep(self.alarm.as_fd(), false, leave_at)
                });
            } else if state.round(now) {
                spinner.on_progress(now);
                self.make_way(&mut state);
            } else if spinner.should_spin(now) && !state.attendance.has_tasks {
                MutexGuard::unlocked(&mut state, || spinner.pause(now));
            } else {
                self.sleep_on_links(&mut state, self.alarm.as_fd(), leave_at, |state, _| {
                    // The last port may have finished in that very round.
                    if state.board.slots.is_empty() && leave_at == Time::NEVER {
                        self.summon(&mut state.attendance);
                    }
                });
            }
        }
    }

    fn answer_alarm(&self, state: &mut MutexGuard<'_, State>, now: Time) {
        state.attendance.alarm_at = Time::NEVER;
        self.set_alarm(Time::NEVER);
        state.release_held();
        if state.attendance.spinners > 0 {
            return;
        }
        state.attendance.on_absent();
        let has_worked = state.round(now);
        let (deadline, attendance) = (state.deadline(), &mut state.attendance);
        match (attendance.sleeper_until, attendance.parked.first()) {
            (Some(until), _) if deadline < until => self.bell.ring(),
            (Some(_), _) => {}
            // A thread that waits anyway watches better: what comes for it needs no second wake-up.
            (None, Some(parked)) => parked.unpark(),
            (None, None) => {}
        }
        attendance.on_duty = attendance.sleeper_until.is_none();
        // Perhaps the application is away only because this thread has just taken its core.
        if attendance.on_duty && has_worked {
            MutexGuard::unlocked_fair(state, thread::yield_now);
        }
    }

    /// Sleeps until a frame comes, a timer is due, `own` is readable or it is `until`.
    /// `before` runs just ahead of that, with the time to wake. Returns whether `own` is readable.
    pub(super) fn sleep_on_links(
        &self,
        state: &mut MutexGuard<'_, State>,
        own: std::os::fd::BorrowedFd<'_>,
        until: Time,
        before: impl FnOnce(&mut State, Time),
    ) -> bool {
        state.watch(true);
        let mut own_is_ready = false;
        // A frame that came before the links were watched would wake nobody.
        if !state.round(clock::now()) {
            let until = until.min(state.deadline());
            before(state, until);
            let link_is_ready;
            (own_is_ready, link_is_ready) =
                MutexGuard::unlocked(state, || self.sleep(own, true, until));
            state.chores_wanted |= link_is_ready;
        }
        state.watch(false);
        own_is_ready
    }
}
