//! How a thread waits: it polls, and in between it spins, sleeps on the links, or parks.

use std::cell::Cell;

use rcp_core::{Nanos, Time};

use super::deferred::Waiter;
use super::mode::{Timeout, WaitError};
use super::platform::{self, thread, thread_local};
use super::shared_worker::Locked;
use super::sleeps::WokenBy;
use super::spin::{Pause, Spinner};
use crate::wait::WaitSettings;
use crate::worker::{Interest, Source};

/// A waiter that coalesces does so whenever it has found fewer frames than this.
const FEW_FRAMES: u64 = 16;
/// How often the application is asked whether to interrupt a wait.
const INTERRUPT_INTERVAL: Nanos = Nanos::from_millis(50);
/// A destructor may wait on the background thread, which then cannot answer the takeover timer.
const LONGEST_PARK_IN_BACKGROUND: Nanos = Nanos::from_millis(1);

thread_local! {
    static SPINNER: Cell<Spinner> = const { Cell::new(Spinner::new()) };
    pub(super) static IS_BACKGROUND: Cell<bool> = const { Cell::new(false) };
}

/// Blocks until `on` is ready for `interest`. `now` is kept up to date.
#[inline]
pub(super) fn wait(
    locked: &mut Locked<'_>,
    (on, interest): (Source, &Interest),
    (timeout, settings): (&Timeout, &WaitSettings),
    now: &mut Time,
) -> Result<(), WaitError> {
    let mut spinner = SPINNER.with(Cell::get);
    spinner.begin(*now);
    let check_at = settings.interrupt.as_ref().map_or(Time::NEVER, |_| *now + INTERRUPT_INTERVAL);
    let mut wait = BlockingWait {
        frames_seen: locked.worker.port(on.port).arrivals().frames(),
        locked,
        on,
        interest,
        settings,
        spinner,
        now: *now,
        deadline: timeout.deadline(*now),
        check_at,
        is_watching: false,
        has_led: false,
    };
    let result = wait.run();
    SPINNER.with(|spinner| spinner.set(wait.spinner));
    *now = wait.now;
    result
}

struct BlockingWait<'a, 'lock> {
    locked: &'a mut Locked<'lock>,
    on: Source,
    interest: &'a Interest,
    settings: &'a WaitSettings,
    spinner: Spinner,
    now: Time,
    deadline: Time,
    /// When to ask whether the wait is to be interrupted.
    check_at: Time,
    frames_seen: u64,
    /// Whether the links will make their descriptors readable.
    is_watching: bool,
    /// Whether it has been the leader, asleep or polling for others, since it last spun.
    has_led: bool,
}

impl BlockingWait<'_, '_> {
    #[inline]
    fn run(&mut self) -> Result<(), WaitError> {
        let wait = self.settings.wait;
        loop {
            let spins = self.spinner.should_spin(wait, self.now);
            if spins {
                self.stop_watching();
            } else if !std::mem::replace(&mut self.is_watching, true) {
                self.locked.worker.links_mut().watch();
            }
            let (has_moved, frames) = self.poll();
            if self.locked.worker.is_ready(self.on, self.interest) {
                return Ok(());
            }
            self.check_limits()?;

            if self.locked.has_deferred() || self.now >= self.check_at {
                self.run_application_code()?;
            } else if let Some(until) = self.coalesce_until(frames) {
                self.coalesce(until);
            } else if spins {
                self.spin(has_moved);
            } else if !self.locked.policy.needs_sleeper(self.now, self.has_led) {
                self.park();
            } else if has_moved {
                // More may be left to do, which no descriptor would tell of.
                self.has_led = true;
                self.locked.yield_lock(self.now);
            } else {
                self.sleep();
                continue;
            }
            self.now = platform::now();
        }
    }

    /// Returns whether any frame came or went, and how many have come for this port.
    #[inline]
    fn poll(&mut self) -> (bool, u64) {
        let is_eager = self.spinner.is_eager(self.settings.wait, self.now);
        let has_moved = self.locked.poll_for(self.now, self.on, self.interest, is_eager);
        let arrivals = self.locked.worker.port(self.on.port).arrivals();
        let frames =
            arrivals.frames() - std::mem::replace(&mut self.frames_seen, arrivals.frames());
        if frames > 0 {
            self.spinner.on_frames(self.now, frames, arrivals.latest());
        } else if has_moved && self.locked.worker.has_backlog_at(self.on.port) {
            self.spinner.on_sent(self.now);
        }
        (has_moved, frames)
    }

    #[inline]
    fn check_limits(&self) -> Result<(), WaitError> {
        self.locked.worker.check_open(self.on.port).map_err(WaitError::Dead)?;
        if self.now >= self.deadline { Err(WaitError::TimedOut) } else { Ok(()) }
    }

    /// Runs the deferred work, and asks whether to interrupt the wait if that is due.
    #[inline(never)]
    fn run_application_code(&mut self) -> Result<(), WaitError> {
        let now = self.now;
        let check = self.settings.interrupt.as_ref().filter(|_| now >= self.check_at);
        if check.is_some() {
            self.check_at = now + INTERRUPT_INTERVAL;
        }
        let is_interrupted =
            self.locked.leave_for(now, || check.is_some_and(|check| check.is_due()));
        if is_interrupted { Err(WaitError::Interrupted) } else { Ok(()) }
    }

    #[inline]
    fn coalesce_until(&self, frames: u64) -> Option<Time> {
        let delay = self.locked.worker.port(self.on.port).coalescing_delay(self.now)?;
        (frames < FEW_FRAMES && self.spinner.may_coalesce(self.settings.wait, self.now)).then(
            || {
                (self.now + delay)
                    .min(self.limit())
                    .min(self.locked.worker.deadline())
                    .max(self.now)
            },
        )
    }

    fn coalesce(&mut self, until: Time) {
        let now = self.now;
        self.stop_watching();
        self.has_led = false;
        self.locked.pause(now, until, || thread::sleep((until - now).into()));
    }

    /// Lets go of the lock between two polls.
    #[inline]
    fn spin(&mut self, has_moved: bool) {
        let (now, spinner) = (self.now, &mut self.spinner);
        self.has_led = false;
        self.locked.pause(now, now, || {
            if !has_moved {
                pause(spinner, now);
            }
        });
    }

    /// Sleeps on the links' descriptors, as the poller for all.
    fn sleep(&mut self) {
        let (now, limit, mut until) = (self.now, self.limit(), Time::NEVER);
        let registration = self.locked.waiters.add_thread(self.on, self.interest, Waiter::Sleeper);
        self.locked.step(|policy, deadlines| {
            let actions;
            (until, actions) = policy.on_sleep(now, limit, deadlines);
            actions
        });
        let was_readable;
        (self.now, was_readable) = self.locked.sleep_on_links(|it| it.wait_as_sleeper(until));
        let by = if was_readable { WokenBy::Link } else { WokenBy::Other };
        self.locked.policy.on_woken(self.now, by);
        self.locked.waiters.remove_thread(self.on, registration);
        self.has_led = true;
    }

    /// Sleeps until the poller finds what this thread waits for, or needs a successor.
    fn park(&mut self) {
        let (now, mut until) = (self.now, self.limit());
        if IS_BACKGROUND.with(Cell::get) {
            until = until.min(now + LONGEST_PARK_IN_BACKGROUND);
        }
        self.stop_watching();
        let waiter = Waiter::Follower(thread::current());
        let registration = self.locked.waiters.add_thread(self.on, self.interest, waiter);
        self.locked.step(|policy, deadlines| policy.on_park(now, deadlines));
        self.locked.wait(|| match until {
            Time::NEVER => thread::park(),
            _ => thread::park_timeout((until - now).into()),
        });
        self.locked.policy.on_unparked();
        self.locked.waiters.remove_thread(self.on, registration);
    }

    /// When the call itself needs the thread to be awake.
    fn limit(&self) -> Time {
        self.deadline.min(self.check_at)
    }

    #[inline]
    fn stop_watching(&mut self) {
        if std::mem::take(&mut self.is_watching) {
            self.locked.worker.links_mut().unwatch();
        }
    }
}

impl Drop for BlockingWait<'_, '_> {
    #[inline]
    fn drop(&mut self) {
        self.stop_watching();
    }
}

/// What a spinner does between two polls, without the lock.
#[inline]
pub(super) fn pause(spinner: &mut Spinner, now: Time) {
    match spinner.pause(now) {
        Pause::None => {}
        Pause::Until(until) => {
            while platform::now() < until {
                std::hint::spin_loop();
            }
        }
        Pause::Yield => {
            thread::yield_now();
            spinner.on_yielded(now, platform::now());
        }
    }
}
