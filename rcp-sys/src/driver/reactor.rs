//! Having an asynchronous runtime watch the links while its tasks sleep.
//!
//! Otherwise each frame wakes the background thread, which then wakes the task. The runtime counts
//! as one more caller. It may be blocked or left at any time, so the takeover timer stands behind it.

use std::sync::Arc;

use rcp_core::Time;

use super::platform;
use super::reactor_choice::Reactor;
use super::shared_worker::Locked;

/// After this many iterations in a row the runtime's tasks get their turn.
const ITERATIONS_PER_POLL: usize = 4;

/// What a reactor has seen. It is told only of new frames, as by an edge-triggered `epoll`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    Network,
    /// That link wakes nobody again until it has been maintained.
    SameHost,
    /// Its runtime shuts down.
    End,
}

/// Whether the calling task may leave the links to its runtime.
pub(super) fn is_polling(locked: &Locked<'_>, now: Time) -> bool {
    locked.tasks.reactor.is_current()
        && !locked.worker.has_backlog()
        && !locked.policy.would_postpone_takeover(now, locked.deadlines())
}

/// A task goes to sleep while no other spins, so somebody must watch the links.
pub(super) fn on_tasks_asleep(locked: &mut Locked<'_>, now: Time) {
    if locked.tasks.reactor.is_current() {
        locked.tasks.reactor.on_watched_sleep();
        return locked.step(|policy, deadlines| policy.on_reactor_waiting(now, deadlines));
    }
    locked.step(|policy, _| policy.on_idle());
    if let Some(start) = locked.tasks.reactor.on_unwatched_sleep()
        && let Some(reactor) = locked.unlocked(|| start())
    {
        replace(locked, Some(reactor));
        on_event(locked, Event::Network);
    }
}

#[inline]
pub(super) fn on_spin_paid(locked: &mut Locked<'_>) {
    if locked.tasks.reactor.on_frames() {
        replace(locked, None);
    }
}

/// Frames have woken the background thread. If the reactor is likely to come for them, they are left
/// to it until the next takeover. A task that another thread wakes jumps its runtime's queue, and
/// merges batches that the peer could otherwise work on meanwhile.
pub(super) fn on_background_woken(locked: &mut Locked<'_>, now: Time) {
    if locked.policy.is_background_polling() && locked.tasks.reactor.take_has_run() {
        locked.step(|policy, deadlines| policy.on_reactor_waiting(now, deadlines));
        locked.step(|policy, deadlines| policy.on_return(now, deadlines));
    }
}

pub(super) fn on_event(locked: &mut Locked<'_>, event: Event) {
    if event == Event::End || locked.tasks.reactor.on_frames() {
        replace(locked, None);
        return locked.step(|policy, _| policy.on_idle());
    }
    locked.tasks.reactor.on_event();
    let now = platform::now();
    let has_more = (0..ITERATIONS_PER_POLL).all(|iteration| {
        if iteration == 0 || event == Event::SameHost {
            locked.worker.links_mut().on_woken(now, true);
        }
        locked.worker.progress(now)
    });
    if has_more {
        // No further event need come for the frames that are left.
        locked.policy.on_backlog(now);
        locked.step(|policy, _| policy.on_idle());
    } else {
        locked.step(|policy, deadlines| policy.on_reactor_waiting(now, deadlines));
    }
    locked.dispatch();
    locked.step(|policy, deadlines| policy.on_return(now, deadlines));
}

#[cold]
fn replace(locked: &mut Locked<'_>, reactor: Option<Arc<dyn Reactor>>) {
    locked.policy.set_reactor(reactor.is_some());
    if reactor.is_some() {
        locked.worker.links_mut().watch();
    }
    if let Some(old) = locked.tasks.reactor.replace(reactor) {
        locked.worker.links_mut().unwatch();
        // It may be the last to hold its runtime, and so the application's callbacks.
        locked.unlocked(|| drop(old));
    }
}
