//! Everything behind a driver's lock.

use rcp_core::{Nanos, Time};

use super::deferred::{Deferred, Waiter};
use super::policy::{Deadlines, Policy, Wake};
use super::reactor_choice::ReactorChoice;
use super::spin::Spinner;
use super::waiters::{TaskId, Waiters};
use crate::worker::{Interest, Source, Worker};

/// Looking at an empty link is much cheaper than a whole iteration, so an eager spinner does more.
const EAGER_RECEIVES: usize = 16;

/// How the asynchronous tasks wait. One of them at a time spins for all.
pub(super) struct Tasks {
    pub spinner: Spinner,
    /// The one that spins, and when it last did.
    pub spinning: Option<(TaskId, Time)>,
    /// The links' count of frames when one went to sleep, unless one has been served since.
    pub slept_at_frame: Option<u64>,
    pub has_any_waited: bool,
    /// How long it was until the one that spins was last polled again.
    pub poll_gap: Nanos,
    pub reactor: ReactorChoice,
}

pub(super) struct State {
    pub worker: Worker,
    pub policy: Policy,
    pub waiters: Waiters,
    pub tasks: Tasks,
    pub deferred: Deferred,
    /// Counts the background threads that have been told to end. One runs while this is as it began.
    pub background_epoch: u64,
    /// Counts the calls that have not read the clock.
    pub quick_calls: u32,
    /// How many threads have taken jobs whose results the worker waits for.
    pub threads_in_jobs: usize,
    /// The longest of those of the ports that have been bound.
    pub peer_timeout: Nanos,
}

impl State {
    pub fn new(worker: Worker) -> Self {
        let tasks = Tasks {
            spinner: Spinner::new(),
            spinning: None,
            slept_at_frame: None,
            has_any_waited: false,
            poll_gap: Nanos::ZERO,
            reactor: ReactorChoice::default(),
        };
        Self {
            worker,
            policy: Policy::new(),
            waiters: Waiters::default(),
            tasks,
            deferred: Deferred::default(),
            background_epoch: 0,
            quick_calls: 0,
            threads_in_jobs: 0,
            peer_timeout: Nanos::ZERO,
        }
    }

    #[inline(always)]
    pub fn deadlines(&self) -> Deadlines {
        Deadlines {
            next: self.worker.deadline(),
            corked_since: self.worker.corked_since(),
            last_sent: self.worker.last_sent(),
            has_sleeping_tasks: self.waiters.has_tasks(),
        }
    }

    /// Whether a call must poll for those who wait, before it returns.
    #[inline(always)]
    pub fn must_listen(&self, now: Time) -> bool {
        !self.waiters.is_empty() && self.policy.would_postpone_takeover(now, self.deadlines())
    }

    /// One iteration for a caller that waits for `interest`. Returns whether any frame came or went.
    ///
    /// If what it finds needs no answer, the second half is left to the next call, which mostly
    /// sends the application's own answer.
    #[inline]
    pub fn poll_for(&mut self, now: Time, on: Source, interest: &Interest, is_eager: bool) -> bool {
        let receives = if is_eager && !self.worker.has_backlog() { EAGER_RECEIVES } else { 1 };
        let frames_before = self.worker.links().frames_received();
        let has_received = (0..receives).any(|_| self.worker.receive(now));
        let can_defer = has_received
            && self.policy.allows_deferral()
            && (self.waiters.is_empty() || self.concerns_only(on, frames_before))
            && self.worker.can_defer_rest(now, on.port)
            && self.worker.is_ready(on, interest);
        can_defer || self.worker.finish_iteration(now) || has_received
    }

    /// Whether there may be more to releasing the lock than that.
    #[inline(always)]
    pub fn has_news(&self) -> bool {
        self.worker.has_events() || !self.deferred.is_empty()
    }

    /// Turns the worker's events into deferred work.
    #[inline]
    pub fn dispatch(&mut self) {
        if self.worker.has_events() {
            self.dispatch_events();
        }
    }

    /// Wakes those who wait on `source` and need wait no longer, and updates its descriptor.
    #[inline]
    pub fn notify(&mut self, source: Source) {
        let Self { worker, waiters, deferred, .. } = self;
        if !waiters.is_empty() {
            let is_ready =
                |it: &Interest| worker.is_ready(source, it) || worker.is_dead(source.port);
            waiters.wake(source, is_ready, &mut deferred.wakes);
        }
    }

    pub fn wake(&mut self, whom: Wake) {
        self.deferred.wakes.extend(match whom {
            Wake::Sleeper => Some(Waiter::Sleeper),
            Wake::Follower => self.waiters.first_follower(),
        });
    }

    /// Whether a lone frame has come, and nobody else waits on the source that it has made ready.
    fn concerns_only(&self, on: Source, frames_before: u64) -> bool {
        self.worker.links().frames_received() == frames_before + 1 && !self.waiters.has_any(on)
    }

    fn dispatch_events(&mut self) {
        while let Some(source) = self.worker.next_event() {
            self.notify(source);
        }
        if self.worker.links().have_failed() {
            self.waiters.sources().into_iter().for_each(|source| self.notify(source));
        }
        self.worker.take_jobs(&mut self.deferred.jobs);
    }
}
