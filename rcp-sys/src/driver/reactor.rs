//! Having an asynchronous runtime watch the links, for a server that sleeps between requests.
//!
//! Otherwise each request wakes the background thread, which then wakes the task. But a runtime may
//! be blocked or end at any time. So it has the links only while requests keep coming, with the
//! takeover timer behind it.

use std::task::Waker;

use super::deferred::Waiter;
use super::platform;
use super::shared_worker::{Locked, SharedWorker};

/// After this many iterations in a row, the runtime's other tasks get their turn.
const ITERATIONS_PER_POLL: usize = 4;

/// What the task that watches the links is to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Next {
    Wait,
    Yield,
    End,
}

/// Stands for one task's time as the watcher.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Term(u64);

/// A task finds what it wants without polling. If it has slept for that, a request has come.
#[inline]
pub(super) fn on_task_served(locked: &mut Locked<'_>) {
    if locked.tasks.slept_at_frame.is_some_and(|it| it < locked.worker.links().frames_received()) {
        let last_sent = locked.worker.last_sent();
        locked.policy.on_task_woken(platform::now(), last_sent);
    }
}

/// A task goes to sleep. Its thread starts a watcher on its runtime, if that would pay.
#[inline]
pub(super) fn on_task_waiting(locked: &mut Locked<'_>) {
    if locked.policy.wants_reactor() {
        let starter = locked.tasks.reactor_starter.clone().map(Waiter::Task);
        locked.deferred.wakes.extend(starter);
    }
}

/// Waking `starter` is to spawn a task that calls [`begin`], and then [`poll`] as it is told.
pub(super) fn offer(shared: &SharedWorker, starter: impl FnOnce() -> Waker) {
    shared.lock().tasks.reactor_starter.get_or_insert_with(starter);
}

pub(super) fn begin(shared: &SharedWorker) -> Term {
    let mut locked = shared.lock();
    end(&mut locked);
    locked.policy.on_reactor_started();
    locked.worker.links_mut().watch();
    Term(locked.tasks.reactor_terms)
}

/// A link may be readable.
pub(super) fn poll(shared: &SharedWorker, term: Term) -> Next {
    let mut locked = shared.lock();
    if term != Term(locked.tasks.reactor_terms) {
        return Next::End;
    }
    if locked.policy.reactor_slack().is_none() {
        end(&mut locked);
        locked.step(|policy, _| policy.on_idle());
        return Next::End;
    }
    let now = platform::now();
    locked.worker.links_mut().on_woken(now, true);
    let has_more = (0..ITERATIONS_PER_POLL).all(|_| locked.worker.progress(now));
    locked.step(|policy, deadlines| policy.on_reactor_polled(now, deadlines));
    if has_more { Next::Yield } else { Next::Wait }
}

/// Ends the watcher's term, if there is one. It finds that out when it next polls.
pub(super) fn end(locked: &mut Locked<'_>) {
    if locked.policy.on_reactor_ended() {
        locked.tasks.reactor_terms += 1;
        locked.worker.links_mut().unwatch();
    }
}
