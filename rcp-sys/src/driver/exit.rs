//! Delivering what a worker's sockets have accepted, when the process exits.
//!
//! The kernel does that for TCP after it has ended the program's threads. Here they still run, and
//! would see their sockets close and report that. So one thread does all of it without ever letting
//! go of the lock, and runs none of the application's code.

use rcp_core::{Nanos, Time};

use super::platform::{self, thread};
use super::shared_worker::{Locked, SharedWorker};
use crate::os::exit::ExitStatus;
use crate::worker::{Job, Worker};

/// How often it looks whether the peers still take data.
const CHECK_INTERVAL: Nanos = Nanos::from_millis(50);

/// Closes every port, and drives the worker until they have finished, or no peer has taken anything
/// for the peer timeout, or `deadline` passes. The ports that are still bound then are unfinished.
pub(super) fn deliver(shared: &SharedWorker, status: ExitStatus, deadline: Time) -> Locked<'_> {
    let mut locked = shared.lock();
    // A thread that is agreeing on a key needs the lock to hand that back.
    while locked.threads_in_jobs > 0 {
        locked.unlocked(thread::yield_now);
    }
    let mut now = platform::now();
    locked.worker.uncork();
    for id in locked.worker.bound_ports() {
        locked.worker.protocol(id).close_at_exit(status);
        locked.worker.transmit(now, id);
    }

    locked.worker.links_mut().watch();
    let (mut queued, mut stalls_at, mut check_at) = (0, now + locked.peer_timeout, now);
    while now < deadline.min(stalls_at) && !locked.worker.links().have_failed() {
        let has_moved = locked.worker.progress(now) | run_own_jobs(&mut locked);
        if now >= check_at {
            check_at = now + CHECK_INTERVAL;
            let before = std::mem::replace(&mut queued, queued_bytes(&locked.worker));
            stalls_at = if queued == before { stalls_at } else { now + locked.peer_timeout };
        }
        if !has_moved {
            if locked.worker.bound_ports().is_empty() {
                break;
            }
            let until = check_at.min(locked.worker.deadline());
            let was_readable = shared.wakeups().wait_as_sleeper(until);
            locked.worker.links_mut().on_woken(platform::now(), was_readable);
        }
        now = platform::now();
    }
    locked.worker.links_mut().unwatch();
    locked
}

/// Runs the jobs that the worker waits for, and returns whether there were any.
fn run_own_jobs(locked: &mut Locked<'_>) -> bool {
    let (state, mut jobs) = (&mut **locked, Vec::new());
    state.worker.take_jobs(&mut jobs);
    // The worker offers its queue anew for as long as that has not been run.
    jobs.retain(|job| !matches!(job, Job::Deferred(_)));
    state.deferred.jobs.extend(jobs.extract_if(.., |job| job.calls_application()));
    let has_run = !jobs.is_empty();
    for result in jobs.into_iter().filter_map(Job::run) {
        state.worker.complete(platform::now(), result);
    }
    has_run
}

fn queued_bytes(worker: &Worker) -> usize {
    let flows = worker.bound_ports().into_iter().flat_map(|id| worker.port(id).protocol().flows());
    flows.map(|flow| flow.queued_bytes).sum()
}
