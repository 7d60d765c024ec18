//! A worker that threads share, and the only ways in which they take and release its lock.

use std::cell::Cell;
use std::io;
use std::mem::{self, ManuallyDrop};
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use rcp_core::Time;

use super::deferred::Deferred;
use super::flood::FloodGate;
use super::lock::Lock;
use super::platform::{self, MutexGuard, Wakeups, thread_local};
use super::policy::{Actions, Deadlines, Policy};
use super::state::State;
use crate::worker::{Job, Worker};

thread_local! {
    /// Kept, so that waking allocates nothing.
    static SPARE: Cell<Deferred> = Cell::default();
}

pub(super) struct SharedWorker {
    state: Lock<State>,
    flood_gate: FloodGate,
    wakeups: Wakeups,
}

impl SharedWorker {
    pub fn new(worker: Worker) -> io::Result<Self> {
        let wakeups = Wakeups::new(worker.links().descriptors()?)?;
        Ok(Self { state: Lock::new(State::new(worker)), flood_gate: FloodGate::default(), wakeups })
    }

    #[inline(always)]
    pub fn lock(&self) -> Locked<'_> {
        self.lock_or(|| self.state.lock())
    }

    /// The same for the background thread, for which nobody makes way: while a caller keeps the
    /// lock, there is nothing for it to do.
    pub fn lock_in_background(&self) -> Locked<'_> {
        let mut locked = self.lock_or(|| self.state.lock_when_free());
        locked.is_background = true;
        locked
    }

    /// The same for a send that may block.
    #[inline(always)]
    pub fn lock_to_send(&self) -> Locked<'_> {
        let is_corked = |state: &MutexGuard<'_, State>| state.worker.corked_since().is_some();
        self.lock_or(|| self.flood_gate.pass(|| self.state.lock(), is_corked))
    }

    #[inline(always)]
    fn lock_or<'a>(&'a self, wait: impl FnOnce() -> MutexGuard<'a, State>) -> Locked<'a> {
        let state = self.state.try_lock();
        let has_waited = state.is_none();
        Locked {
            shared: self,
            state: ManuallyDrop::new(Some(state.unwrap_or_else(wait))),
            has_waited,
            is_background: false,
        }
    }

    /// It runs no deferred work, so the caller may hold other locks.
    pub fn have_links_failed(&self) -> bool {
        self.state.lock().worker.links().have_failed()
    }

    pub fn wakeups(&self) -> &Wakeups {
        &self.wakeups
    }
}

/// The lock, held. Dropping it dispatches the worker's events, and then runs the deferred work.
pub(super) struct Locked<'a> {
    shared: &'a SharedWorker,
    /// `drop` leaves `None`. Saying so keeps the code for that out of every call.
    state: ManuallyDrop<Option<MutexGuard<'a, State>>>,
    has_waited: bool,
    is_background: bool,
}

impl<'a> Locked<'a> {
    pub fn wakeups(&self) -> &'a Wakeups {
        &self.shared.wakeups
    }

    /// Tells the policy what this thread does, and carries out its answer.
    #[inline(always)]
    pub fn step(&mut self, step: impl FnOnce(&mut Policy, Deadlines) -> Actions) {
        let deadlines = self.deadlines();
        let Actions { timer, wake } = step(&mut self.policy, deadlines);
        if let Some(at) = timer {
            self.shared.wakeups.set_timer(at);
        }
        if let Some(whom) = wake {
            self.wake(whom);
        }
    }

    /// Whether another thread had the lock when this one came.
    pub fn has_waited(&self) -> bool {
        self.has_waited
    }

    /// Whether another thread is waiting for the lock.
    #[inline]
    pub fn is_wanted(&self) -> bool {
        self.shared.state.is_wanted()
    }

    /// Dispatches the worker's events, and returns whether any work has been deferred.
    #[inline]
    pub fn has_deferred(&mut self) -> bool {
        self.dispatch();
        !self.deferred.is_empty()
    }

    /// Runs the deferred work and then `work` without the lock. Both may be the application's
    /// code, which may call a socket and wait. So the thread must have no role in the policy.
    pub fn unlocked<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.hand_over();
        // The callers' destructors need the lock, also if `work` panics.
        let result = catch_unwind(AssertUnwindSafe(work));
        self.relock();
        result.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// The same for a thread in a call, which first gives up its role as if the call had returned.
    pub fn leave_for<T>(&mut self, now: Time, work: impl FnOnce() -> T) -> T {
        self.step(|policy, deadlines| policy.on_return(now, deadlines));
        self.unlocked(work)
    }

    /// Lets go of the lock for `wait`, in a role that the policy knows of. There must be no events
    /// or deferred work but the policy's, which [`Locked::has_deferred`] makes sure of.
    #[inline]
    pub fn wait<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        self.unlock_without_dispatch();
        self.make_way();
        let result = wait();
        self.relock();
        result
    }

    /// The same for a thread that polls, and will go on by about `until`.
    #[inline]
    pub fn pause(&mut self, now: Time, until: Time, pause: impl FnOnce()) {
        self.step(|policy, deadlines| policy.on_pause(now, until, deadlines));
        self.wait(pause);
        self.policy.on_resume();
    }

    /// Lets other threads in between two iterations, if any is waiting, and runs the deferred work.
    #[inline]
    pub fn yield_lock(&mut self, now: Time) {
        if self.has_deferred() {
            self.leave_for(now, || ());
        } else if self.is_wanted() {
            self.pause(now, now, || ());
        }
        self.shared.state.on_batch();
    }

    /// Sleeps on the links, which must be watched. Returns the time, and whether one woke it.
    pub fn sleep_on_links(&mut self, sleep: impl FnOnce(&Wakeups) -> bool) -> (Time, bool) {
        let wakeups = self.wakeups();
        let was_readable = self.wait(|| sleep(wakeups));
        let now = platform::now();
        self.worker.links_mut().on_woken(now, was_readable);
        (now, was_readable)
    }

    /// Lets go of the lock, and hands it to a thread that has had to wait for this one.
    #[inline(always)]
    pub fn hand_over(&mut self) {
        self.unlock();
        self.make_way();
    }

    #[inline]
    fn relock(&mut self) {
        let lock = &self.shared.state;
        *self.state = Some(if self.is_background { lock.lock_when_free() } else { lock.lock() });
        self.shared.state.on_batch();
    }

    #[inline]
    fn make_way(&self) {
        if self.is_wanted() {
            self.shared.state.make_way();
        }
    }

    #[inline(always)]
    fn unlock(&mut self) {
        if self.state.as_ref().is_some_and(|state| state.has_news()) {
            self.dispatch_and_unlock();
        }
        *self.state = None;
    }

    #[inline(never)]
    fn dispatch_and_unlock(&mut self) {
        self.dispatch();
        self.unlock_without_dispatch();
    }

    #[inline]
    fn unlock_without_dispatch(&mut self) {
        if let Some(state) = self.state.take().filter(|state| !state.deferred.is_empty()) {
            self.unlock_and_run(state);
        }
    }

    #[inline(never)]
    fn unlock_and_run(&self, mut state: MutexGuard<'_, State>) {
        // A socket may be dropped after the thread's own variables have been.
        let spare = SPARE.try_with(Cell::take).unwrap_or_default();
        let mut deferred = mem::replace(&mut state.deferred, spare);
        state.threads_in_jobs += usize::from(deferred.jobs.iter().any(Job::has_result));
        drop(state);
        let results = deferred.run_own(&self.shared.wakeups);
        if !results.is_empty() {
            let (mut locked, now) = (self.shared.lock(), platform::now());
            locked.threads_in_jobs -= 1;
            results.into_iter().for_each(|it| locked.worker.complete(now, it));
            locked.step(|policy, deadlines| policy.on_job_result(now, deadlines));
            if !locked.worker.has_ports() {
                // So that it can end.
                locked.step(|policy, _| policy.wake_background());
            }
        }
        deferred.run_application_code();
        _ = SPARE.try_with(|spare| spare.set(deferred));
    }
}

impl Deref for Locked<'_> {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        self.state.as_ref().expect("the lock is held")
    }
}

impl DerefMut for Locked<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State {
        self.state.as_mut().expect("the lock is held")
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.unlock();
    }
}
