//! How an asynchronous task waits. It spins by asking to be polled again, which leaves its thread
//! to the other tasks. When it sleeps, its runtime's reactor or the background thread polls for it.

use std::task::Waker;

use rcp_core::{Nanos, Time};

use super::mode::WaitError;
use super::platform;
use super::shared_worker::Locked;
use super::state::Tasks;
use super::waiters::TaskId;
use super::{blocking, reactor};
use crate::Wait;
use crate::worker::{Interest, Source};

/// A spinning task keeps its thread this long at a time, since it sees nothing in between.
const TIME_SLICE: Nanos = Nanos::from_micros(2);
/// But only if it is polled again this soon. Otherwise its thread has other work, such as the
/// tasks that pass a request along, and a slice between each two of them would add up.
const IDLE_RUNTIME: Nanos = Nanos(500);
/// If it takes this long, the frames are left to the runtime's reactor, which takes them in batches.
const BUSY_RUNTIME: Nanos = Nanos::from_micros(40);
/// A task that has not spun for this long has been cancelled, or has moved on.
const SPIN_TIMEOUT: Nanos = Nanos::from_micros(100);

/// Polls for a moment. If that is not enough, the task will be woken. `now` is kept up to date.
#[inline(never)]
pub(super) fn wait(
    locked: &mut Locked<'_>,
    (on, interest): (Source, &Interest),
    (task, wait): (&Waker, Wait),
    now: &mut Time,
) -> Result<(), WaitError> {
    let (id, mut spinner) = (TaskId::of(task), locked.tasks.spinner);
    let last_sent = locked.worker.last_sent();
    // A task's wait has no clear beginning, so it counts from the send that may be answered.
    spinner.begin(last_sent);
    locked.tasks.has_any_waited = true;

    let slice_ends = *now + time_slice(&mut locked.tasks, *now, last_sent);
    let is_worth_polling = spinner.should_spin(wait, *now) && locked.tasks.poll_gap < BUSY_RUNTIME;
    let polls = is_worth_polling || !reactor::is_polling(locked, *now);
    let frames_before = locked.worker.links().frames_received();
    let (has_moved, spins) = loop {
        let is_eager = spinner.is_eager(wait, *now);
        let has_moved = polls && locked.poll_for(*now, on, interest, is_eager);
        if has_moved {
            let frames = locked.worker.links().frames_received() - frames_before;
            spinner.on_any_frames(*now, frames, *now);
        }
        let spins = spinner.should_spin(wait, *now) && claim_spinning(&mut locked.tasks, id, *now);
        if has_moved || !spins || !is_eager || *now >= slice_ends || locked.is_wanted() {
            break (has_moved, spins);
        }
        *now = platform::now();
    };
    locked.tasks.spinner = spinner;
    if has_moved && spins {
        reactor::on_spin_paid(locked);
    }

    let (now, is_ready) = (*now, locked.worker.is_ready(on, interest));
    if is_ready || !spins {
        locked.tasks.spinning.take_if(|(spinning, _)| *spinning == id);
    }
    if is_ready {
        return Ok(());
    }
    locked.worker.check_open(on.port).map_err(WaitError::Dead)?;
    if spins {
        locked.step(|policy, deadlines| policy.on_task_spinning(now, deadlines));
        locked.unlocked(|| {
            if !has_moved {
                blocking::pause(&mut spinner, now);
            }
            task.wake_by_ref();
        });
        locked.tasks.spinner = spinner;
    } else {
        sleep(locked, on, interest, task, now);
    }
    Err(WaitError::WouldBlock)
}

/// A task has found what it wanted without polling. If it slept for that, it shows how long it took.
#[inline(always)]
pub(super) fn on_served(locked: &mut Locked<'_>, on: Source) {
    if let Some(frames_before) = locked.tasks.slept_at_frame {
        on_served_after_sleep(locked, on, frames_before);
    }
}

#[inline(never)]
fn on_served_after_sleep(locked: &mut Locked<'_>, on: Source, frames_before: u64) {
    let frames = locked.worker.links().frames_received() - frames_before;
    let arrived = locked.worker.port(on.port).arrivals().latest();
    let (now, last_sent) = (platform::now(), locked.worker.last_sent());
    locked.tasks.slept_at_frame = None;
    locked.tasks.spinner.on_any_frames(now, frames, arrived);
    if frames > 0 {
        locked.policy.on_task_woken(now, last_sent);
    }
}

/// For how long the calling task may keep its thread.
fn time_slice(tasks: &mut Tasks, now: Time, last_sent: Time) -> Nanos {
    if let Some((_, last)) = tasks.spinning {
        tasks.poll_gap = now - last;
    }
    // Straight after a send the request has left, and even an idle runtime's turn may miss the answer.
    let is_idle = if now - last_sent < IDLE_RUNTIME {
        tasks.poll_gap < TIME_SLICE
    } else {
        tasks.poll_gap < IDLE_RUNTIME && tasks.spinning.is_some()
    };
    if is_idle { TIME_SLICE } else { Nanos::ZERO }
}

fn sleep(locked: &mut Locked<'_>, on: Source, interest: &Interest, task: &Waker, now: Time) {
    if !locked.waiters.has_task(on, interest, task) {
        // Even cloning a waker is the application's code.
        let task = locked.unlocked(|| task.clone());
        locked.waiters.add_task(on, interest, task);
        locked.notify(on);
    }
    locked.tasks.slept_at_frame = Some(locked.worker.links().frames_received());
    if spinning(&locked.tasks, now).is_none() {
        reactor::on_tasks_asleep(locked, now);
    }
}

fn spinning(tasks: &Tasks, now: Time) -> Option<TaskId> {
    tasks.spinning.filter(|(_, last)| now - *last < SPIN_TIMEOUT).map(|(id, _)| id)
}

/// Returns false if another task spins.
fn claim_spinning(tasks: &mut Tasks, id: TaskId, now: Time) -> bool {
    let is_free = spinning(tasks, now).is_none_or(|spinning| spinning == id);
    if is_free {
        tasks.spinning = Some((id, now));
    }
    is_free
}
