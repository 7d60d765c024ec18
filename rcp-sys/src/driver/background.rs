//! The thread that polls while the application is away.

use rcp_core::{Nanos, Time};

use super::platform::{self, thread};
use super::shared_worker::{Locked, SharedWorker};
use super::spin::Spinner;
use super::{blocking, reactor};
use crate::Wait;

/// Runs until the worker has had no port for `idle_timeout`, or a link fails, or `epoch` is over.
pub(super) fn run(shared: &SharedWorker, epoch: u64, idle_timeout: Nanos) {
    blocking::IS_BACKGROUND.with(|is_background| is_background.set(true));
    let mut locked = shared.lock_in_background();
    let (mut spinner, mut leave_at) = (Spinner::new(), Time::NEVER);
    while locked.background_epoch == epoch {
        let now = platform::now();
        leave_at =
            if locked.worker.has_ports() { Time::NEVER } else { leave_at.min(now + idle_timeout) };
        if now >= leave_at || locked.worker.links().have_failed() {
            return end_epoch(&mut locked);
        }

        if locked.has_deferred() {
            locked.unlocked(|| ());
        } else if locked.policy.is_timer_due(now) {
            take_over(&mut locked, now);
        } else if !locked.policy.is_background_polling() {
            locked.wait(|| shared.wakeups().wait_for_timer(leave_at));
        } else if spinner.should_spin(Wait::Adaptive, now) && !locked.tasks.has_any_waited {
            // Tasks do their own spinning, and need the core as soon as they are woken.
            let has_moved = poll(&mut locked, &mut spinner, now);
            locked.unlocked(|| (!has_moved).then(|| blocking::pause(&mut spinner, now)));
        } else {
            poll_and_sleep(&mut locked, &mut spinner, now, leave_at);
        }
    }
}

/// Begins a new thread's epoch, unless there is a thread.
pub(super) fn begin_epoch(locked: &mut Locked<'_>) -> Option<u64> {
    (!locked.policy.has_background()).then(|| {
        locked.policy.on_background_started();
        locked.background_epoch
    })
}

/// Ends the thread's epoch. It returns when it next looks.
pub(super) fn end_epoch(locked: &mut Locked<'_>) {
    locked.background_epoch += 1;
    locked.policy.on_background_ended();
}

fn take_over(locked: &mut Locked<'_>, now: Time) {
    locked.worker.uncork();
    let has_moved = !locked.policy.is_caller_paused(now) && locked.worker.progress(now);
    locked.step(|policy, deadlines| policy.on_timer(now, deadlines));
    // Perhaps the application is away only because this thread has just taken its core.
    if has_moved && locked.policy.is_background_polling() {
        locked.unlocked(thread::yield_now);
    }
}

fn poll(locked: &mut Locked<'_>, spinner: &mut Spinner, now: Time) -> bool {
    let frames_before = locked.worker.links().frames_received();
    let has_moved = locked.worker.progress(now);
    if has_moved {
        spinner.on_any_frames(now, locked.worker.links().frames_received() - frames_before, now);
    }
    has_moved
}

fn poll_and_sleep(locked: &mut Locked<'_>, spinner: &mut Spinner, now: Time, leave_at: Time) {
    locked.worker.links_mut().watch();
    let has_moved = poll(locked, spinner, now);
    if has_moved || locked.worker.links().have_failed() || locked.has_deferred() {
        locked.unlocked(|| ());
    } else {
        let until = leave_at.min(locked.worker.deadline());
        locked.policy.on_background_sleep(until);
        if let (now, true) = locked.sleep_on_links(|wakeups| wakeups.wait_as_background(until)) {
            reactor::on_background_woken(locked, now);
        }
    }
    locked.worker.links_mut().unwatch();
}
