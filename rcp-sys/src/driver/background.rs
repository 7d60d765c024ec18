//! The thread that keeps the protocol going while the application is away.

use std::os::fd::{AsFd, BorrowedFd};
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
        if state.attendance.has_background() {
            return Ok(());
        }
        if state.status_desk.is_none() {
            state.status_desk = Some(StatusDesk::open(self)?);
        }
        let driver = Arc::clone(self);
        state
            .attendance
            .appoint_background(spawn_without_signals("rcp", move || driver.run_background())?);
        Ok(())
    }

    /// The last port has gone. An XDP link is closed at once, since no other process can have it.
    pub(super) fn on_deserted(&self, mut state: MutexGuard<'_, State>) {
        self.summon(&mut state.attendance);
        if self.site.link == Some(LinkKind::Xdp)
            && let Some(thread) = state.attendance.dismiss_background()
        {
            drop(state);
            _ = thread.join();
        }
    }

    fn run_background(&self) {
        let mut state = self.state.lock();
        let (mut spinner, mut leave_at) = (Spinner::new(Wait::Adaptive), Time::NEVER);
        let me = thread::current().id();
        while state.attendance.background() == Some(me) {
            let now = clock::now();
            leave_at =
                if state.board.slots.is_empty() { leave_at.min(now + LINGER) } else { Time::NEVER };
            if now >= leave_at || state.links.have_failed() {
                state.attendance.dismiss_background();
                break;
            }
            if state.attendance.has_alarm_gone_off(now) {
                self.answer_alarm(&mut state, now);
            }
            if !state.attendance.is_on_duty() {
                MutexGuard::unlocked(&mut state, || {
                    self.sleep(self.alarm.as_fd(), false, leave_at)
                });
            } else if state.round(now) {
                spinner.on_progress(now);
                self.make_way(&mut state);
            } else if spinner.should_spin(now) && !state.tasks.have_waited() {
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
        state.uncork();
        if !self.confirm_absence(&mut state.attendance) {
            return;
        }
        let has_worked = state.round(now);
        self.take_over(state);
        // Perhaps the application is away only because this thread has just taken its core.
        if state.attendance.is_on_duty() && has_worked {
            MutexGuard::unlocked_fair(state, thread::yield_now);
        }
    }

    /// Sleeps until a frame comes, a timer is due, `own` is readable or it is `until`.
    /// `before` runs just ahead of that, with the time to wake. Returns whether `own` is readable.
    pub(super) fn sleep_on_links(
        &self,
        state: &mut MutexGuard<'_, State>,
        own: BorrowedFd<'_>,
        until: Time,
        before: impl FnOnce(&mut State, Time),
    ) -> bool {
        state.links.watch(true);
        let mut own_is_ready = false;
        // A frame that came before the links were watched would wake nobody.
        if !state.round(clock::now()) {
            let until = until.min(state.deadline());
            before(state, until);
            let link_is_ready;
            (own_is_ready, link_is_ready) =
                MutexGuard::unlocked(state, || self.sleep(own, true, until));
            if link_is_ready {
                state.links.on_readable();
            }
        }
        state.links.watch(false);
        own_is_ready
    }
}
