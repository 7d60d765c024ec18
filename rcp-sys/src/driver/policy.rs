//! The progress policy: who polls the worker, who sleeps, and when the background thread steps in.
//!
//! Waking a thread costs several round trips, so the application's threads poll for themselves,
//! in the manner of leader and followers. At every moment one [`Poller`] is responsible for the
//! links. This is a pure state machine: it is told what threads do, and answers with [`Actions`].

use rcp_core::{Nanos, Time};

use super::sleeps::{Sleeps, WokenBy};

/// How long after the last call the background thread takes over.
const TAKEOVER: Nanos = Nanos::from_millis(1);
/// The same while messages are corked, or others rely on the caller's polling.
const QUICK_TAKEOVER: Nanos = Nanos::from_micros(170);
/// A thread that polled this recently is expected to go on.
const RECENTLY: Nanos = Nanos::from_micros(100);
/// A thread that has let go of the lock for a moment, and is not back after this long, is starved.
/// Until then it may only be waiting for the end of another thread's time slice.
const LONGEST_PAUSE: Nanos = Nanos::from_millis(10);
/// A near timer takes microseconds to set on a virtual machine. So unsent frames may wait longer
/// for a caller that has long kept coming back: by this share of that time.
const STREAK_PER_TAKEOVER: u64 = 16;

/// A runtime whose tasks have been woken and have sent so many times, never this far apart, is busy.
/// It will be back, and a takeover meanwhile would upset the order in which its tasks run.
const WAKEUPS_OF_BUSY_RUNTIME: u32 = 32;
const BUSY_RUNTIME_TAKEOVER: Nanos = Nanos::from_millis(3);

/// Who is responsible for the links.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Poller {
    /// The application's calls. Each pushes the timer back, so that the background thread never
    /// runs beside an active application.
    Callers,
    /// One of the application's threads, which sleeps on the links' descriptors.
    Sleeper { until: Time },
    /// The background thread, which looks again by `until` at the latest.
    Background { until: Time },
}

/// What the worker and its waiters need from whoever polls it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Deadlines {
    /// When it needs an iteration, if no frame comes before.
    pub next: Time,
    /// When the oldest corked message was queued, and when the last send ended.
    pub corked_since: Option<Time>,
    pub last_sent: Time,
    pub has_sleeping_tasks: bool,
}

/// What the driver must do after a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub(super) struct Actions {
    /// Set the takeover timer, which wakes the background thread.
    pub timer: Option<Time>,
    pub wake: Option<Wake>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Wake {
    /// The thread that sleeps on the links, since it would oversleep a deadline.
    Sleeper,
    /// Any parked thread, so that it polls for the others.
    Follower,
}

#[derive(Clone, Debug)]
pub(super) struct Policy {
    poller: Poller,
    timer: Time,
    has_background: bool,
    /// Threads that poll in a call, and have let go of the lock for a moment.
    paused: usize,
    /// Threads that are parked until the poller finds what they wait for.
    followers: usize,
    /// Those that the application waits on outside any call.
    descriptors: usize,
    /// The application has waited outside any call, and no call has spun or slept since.
    waits_outside: bool,
    /// Until when a caller is expected to go on polling.
    busy_until: Time,
    /// The unbroken time for which calls have been leaving frames unsent.
    streak: Option<(Time, Time)>,
    sleeps: Sleeps,
    /// The same for the tasks, each sleep counting from one request to the next.
    task_sleeps: Sleeps,
    /// How many times in a row tasks have been woken as in a busy runtime, and when last.
    task_wakeups: (u32, Time),
    /// Whether an asynchronous runtime watches the links, as one of the [`Poller::Callers`].
    has_reactor: bool,
}

impl Policy {
    pub fn new() -> Self {
        Self {
            poller: Poller::Callers,
            timer: Time::NEVER,
            has_background: false,
            paused: 0,
            followers: 0,
            descriptors: 0,
            waits_outside: false,
            busy_until: Time(0),
            streak: None,
            sleeps: Sleeps::default(),
            task_sleeps: Sleeps::default(),
            task_wakeups: (0, Time(0)),
            has_reactor: false,
        }
    }

    // The application's threads.

    /// A call that has used the worker returns, and may be the last for a long time.
    #[inline(always)]
    pub fn on_return(&mut self, now: Time, deadlines: Deadlines) -> Actions {
        self.arm(now, now, deadlines)
    }

    /// Whether [`Policy::on_return`] would push the timer back. Those who wait rely on it for what
    /// has come since the last poll, so the call must poll first.
    #[inline]
    pub fn would_postpone_takeover(&self, now: Time, deadlines: Deadlines) -> bool {
        self.allows_deferral() && self.takeover_at(now, now, deadlines) > self.timer
    }

    /// A call has polled, and is likely to be followed by more.
    #[inline]
    pub fn on_busy(&mut self, now: Time) {
        self.busy_until = now + RECENTLY;
    }

    /// A call leaves more to send than it could.
    pub fn on_backlog(&mut self, now: Time) {
        self.on_busy(now);
        self.sleeps.on_irregularity();
        self.task_sleeps.on_irregularity();
        let unbroken = self.streak.filter(|(_, last)| now - *last < TAKEOVER);
        self.streak = Some((unbroken.map_or(now, |(first, _)| first), now));
    }

    /// A thread that polls lets go of the lock, and will be back by about `until`.
    #[inline]
    pub fn on_pause(&mut self, now: Time, until: Time, deadlines: Deadlines) -> Actions {
        self.paused += 1;
        self.sleeps.on_irregularity();
        self.poll_in_call(now, until, deadlines)
    }

    #[inline]
    pub fn on_resume(&mut self) {
        self.paused -= 1;
    }

    /// Whether a thread that polls is about to go on.
    pub fn is_caller_paused(&self, now: Time) -> bool {
        self.paused > 0 && now < self.busy_until + LONGEST_PAUSE
    }

    /// Whether a thread that has nothing left to do but wait should sleep on the links, and not
    /// park. One that has led already leaves them to a busy thread or a reactor, whose frames would
    /// wake it.
    pub fn needs_sleeper(&self, now: Time, has_led: bool) -> bool {
        let has_other_poller = self.is_busy(now) || self.reactor_slack().is_some();
        !matches!(self.poller, Poller::Sleeper { .. })
            && (!has_led || !has_other_poller || !self.has_background)
    }

    /// A thread is about to sleep on the links, as [`Policy::needs_sleeper`] asks. Its call must
    /// end by `limit`. Returns until when it is to sleep.
    pub fn on_sleep(&mut self, now: Time, limit: Time, deadlines: Deadlines) -> (Time, Actions) {
        self.sleeps.on_sleep(now, deadlines.last_sent);
        let (until, actions) = if self.has_background && self.sleeps.slack().is_some() {
            // The next request will come before the deadline, and if not, the timer will.
            (limit, self.arm(now, now, deadlines))
        } else if self.has_background && self.timer < now + self.sleeps.usual_length() * 2 {
            // It costs less to stop the timer than to have it go off for nothing.
            (limit.min(deadlines.next), self.set_timer(uncork_at(deadlines)))
        } else {
            (limit.min(deadlines.next), Actions::default())
        };
        (self.poller, self.waits_outside) = (Poller::Sleeper { until }, false);
        (until, actions)
    }

    /// The sleeper is awake. It polls, until it returns, pauses, parks or sleeps again.
    pub fn on_woken(&mut self, now: Time, by: WokenBy) {
        self.poller = Poller::Callers;
        self.sleeps.on_woken(now, by);
    }

    pub fn on_park(&mut self, now: Time, deadlines: Deadlines) -> Actions {
        self.followers += 1;
        self.arm(now, now, deadlines)
    }

    pub fn on_unparked(&mut self) {
        self.followers -= 1;
    }

    /// Any thread has handed the worker a job's result, and has not taken over the polling by that.
    pub fn on_job_result(&mut self, now: Time, deadlines: Deadlines) -> Actions {
        match self.poller {
            Poller::Background { until } => self.set_timer_by(missed_by(until, deadlines)),
            Poller::Callers | Poller::Sleeper { .. } => self.arm(now, now, deadlines),
        }
    }

    /// Whether a caller has polled just now, and is expected to go on.
    #[inline]
    pub fn is_busy(&self, now: Time) -> bool {
        now < self.busy_until
    }

    /// Whether the rest of an iteration may wait for the next call, since the timer backs that up.
    #[inline]
    pub fn allows_deferral(&self) -> bool {
        self.has_background && self.poller == Poller::Callers
    }

    // Descriptors and tasks.

    /// A task returns, and has asked to be polled again at once.
    #[inline]
    pub fn on_task_spinning(&mut self, now: Time, deadlines: Deadlines) -> Actions {
        self.task_sleeps.on_irregularity();
        self.poll_in_call(now, now, deadlines)
    }

    /// A frame has woken a task.
    pub fn on_task_woken(&mut self, now: Time, last_sent: Time) {
        self.task_sleeps.on_next_request(now, last_sent);
        let (count, last) = self.task_wakeups;
        let goes_on = now - last.min(last_sent) < BUSY_RUNTIME_TAKEOVER;
        self.task_wakeups = (if goes_on { count.saturating_add(1) } else { 0 }, now);
    }

    pub fn set_reactor(&mut self, has_reactor: bool) {
        self.has_reactor = has_reactor;
    }

    /// The reactor's runtime is running, and is about to wait for the links. [`Policy::on_return`]
    /// must follow.
    pub fn on_reactor_waiting(&mut self, now: Time, deadlines: Deadlines) -> Actions {
        // Only frames wake a reactor, so what is due now needs the background thread.
        if deadlines.next <= now && self.reactor_slack().is_none() && !self.is_runtime_busy(now) {
            return self.on_idle();
        }
        self.take_from_background();
        Actions::default()
    }

    #[inline]
    pub fn has_descriptors(&self) -> bool {
        self.descriptors > 0
    }

    pub fn add_descriptor(&mut self) {
        self.descriptors += 1;
    }

    pub fn remove_descriptor(&mut self) {
        self.descriptors -= 1;
    }

    /// The application is about to wait outside any call, so no caller will be back by itself.
    pub fn on_idle(&mut self) -> Actions {
        self.waits_outside = true;
        match self.poller {
            Poller::Callers if self.reactor_slack().is_none() => self.wake_background(),
            _ => Actions::default(),
        }
    }

    // The background thread.

    #[inline]
    pub fn has_background(&self) -> bool {
        self.has_background
    }

    pub fn on_background_started(&mut self) {
        self.has_background = true;
    }

    pub fn on_background_ended(&mut self) {
        self.has_background = false;
        self.take_from_background();
    }

    pub fn wake_background(&mut self) -> Actions {
        if self.has_background { self.set_timer(Time(0)) } else { Actions::default() }
    }

    pub fn is_timer_due(&self, now: Time) -> bool {
        self.timer <= now
    }

    /// The background thread has answered the timer. It polls from now on, unless
    /// one of the application's threads is at it.
    pub fn on_timer(&mut self, now: Time, deadlines: Deadlines) -> Actions {
        self.sleeps.on_irregularity();
        // Without slack, the timer goes off for every request.
        if self.reactor_slack().is_some() {
            self.task_sleeps.on_irregularity();
        }
        let mut actions = self.set_timer(Time::NEVER);
        match self.poller {
            Poller::Sleeper { .. } => actions.wake = self.wake_sleeper_if_late(deadlines),
            _ if self.is_caller_paused(now) => {
                actions = self.set_timer(self.busy_until + LONGEST_PAUSE)
            }
            _ => {
                (self.poller, self.streak) = (Poller::Background { until: Time(0) }, None);
                // A thread that waits anyway polls better: what comes for it needs no second wake-up.
                actions.wake = (self.followers > 0).then_some(Wake::Follower);
            }
        }
        actions
    }

    pub fn is_background_polling(&self) -> bool {
        matches!(self.poller, Poller::Background { .. })
    }

    /// The background thread is about to sleep on the links until `until`.
    pub fn on_background_sleep(&mut self, until: Time) {
        self.poller = Poller::Background { until };
    }

    /// How late a deadline may be, if a reactor watches the links and requests keep coming.
    #[inline]
    fn reactor_slack(&self) -> Option<Nanos> {
        self.task_sleeps.slack().filter(|_| self.has_reactor)
    }

    #[inline]
    fn is_runtime_busy(&self, now: Time) -> bool {
        let (count, last) = self.task_wakeups;
        self.has_reactor && count >= WAKEUPS_OF_BUSY_RUNTIME && now - last < BUSY_RUNTIME_TAKEOVER
    }

    #[inline]
    fn take_from_background(&mut self) {
        self.waits_outside = false;
        if self.is_background_polling() {
            self.poller = Poller::Callers;
        }
    }

    #[inline]
    fn poll_in_call(&mut self, now: Time, until: Time, deadlines: Deadlines) -> Actions {
        self.take_from_background();
        self.on_busy(until);
        self.arm(now, until, deadlines)
    }

    /// Makes sure that somebody will poll, should the calling thread not be back after `until`.
    #[inline(always)]
    fn arm(&mut self, now: Time, until: Time, deadlines: Deadlines) -> Actions {
        match self.poller {
            _ if !self.has_background => self.arm_without_background(now, deadlines),
            Poller::Sleeper { .. } => Actions {
                wake: self.wake_sleeper_if_late(deadlines),
                ..self.set_timer_by(uncork_at(deadlines))
            },
            // The application may go back to waiting outside at once, so the thread goes on.
            Poller::Background { until } if self.has_descriptors() || self.waits_outside => {
                self.set_timer_by(missed_by(until, deadlines).min(uncork_at(deadlines)))
            }
            Poller::Callers | Poller::Background { .. } => {
                self.poller = Poller::Callers;
                self.set_timer(self.takeover_at(now, until, deadlines))
            }
        }
    }

    /// The timer is then one of the descriptors that the application polls.
    #[cold]
    fn arm_without_background(&mut self, now: Time, deadlines: Deadlines) -> Actions {
        let wake = match self.poller {
            Poller::Sleeper { .. } => self.wake_sleeper_if_late(deadlines),
            _ => (self.followers > 0).then_some(Wake::Follower),
        };
        let is_stale = self.has_descriptors() && (deadlines.next < self.timer || self.timer <= now);
        let timer = is_stale.then_some(deadlines.next).inspect(|at| self.timer = *at);
        Actions { timer, wake }
    }

    /// Where the timer belongs while the callers poll.
    #[inline(always)]
    fn takeover_at(&self, now: Time, until: Time, deadlines: Deadlines) -> Time {
        let delay = self.takeover_delay(now, deadlines);
        let latest = (until + delay).min(uncork_at(deadlines));
        // Setting it takes a system call, so it stays unless it is late or about to go off.
        let earliest = (until + delay / 3).min(latest);
        let is_in_order = (earliest..=latest).contains(&self.timer) || self.timer == Time(0);
        if is_in_order { self.timer } else { latest }
    }

    #[inline]
    fn takeover_delay(&self, now: Time, deadlines: Deadlines) -> Nanos {
        match (self.reactor_slack(), self.streak) {
            _ if deadlines.corked_since.is_some() => QUICK_TAKEOVER,
            _ if self.is_runtime_busy(now) && self.followers + self.descriptors == 0 => {
                self.reactor_slack().unwrap_or_default().max(BUSY_RUNTIME_TAKEOVER)
            }
            (Some(slack), _) => slack.max(TAKEOVER),
            _ if self.followers + self.descriptors > 0 || deadlines.has_sleeping_tasks => {
                QUICK_TAKEOVER
            }
            (_, Some((first, last))) if now - last < TAKEOVER => {
                ((now - first) / STREAK_PER_TAKEOVER).clamp(QUICK_TAKEOVER, TAKEOVER)
            }
            _ => self.sleeps.slack().map_or(TAKEOVER, |slack| slack.max(TAKEOVER)),
        }
    }

    fn wake_sleeper_if_late(&mut self, deadlines: Deadlines) -> Option<Wake> {
        let Poller::Sleeper { until } = &mut self.poller else { return None };
        (deadlines.next < *until).then(|| {
            *until = Time(0);
            Wake::Sleeper
        })
    }

    fn set_timer_by(&mut self, at: Time) -> Actions {
        self.set_timer(self.timer.min(at))
    }

    fn set_timer(&mut self, at: Time) -> Actions {
        let has_changed = std::mem::replace(&mut self.timer, at) != at;
        Actions { timer: has_changed.then_some(at), wake: None }
    }
}

/// The worker's deadline, if a thread that sleeps until `until` would miss it.
fn missed_by(until: Time, deadlines: Deadlines) -> Time {
    if deadlines.next < until { deadlines.next } else { Time::NEVER }
}

/// When the background thread must send what is corked, if the application has not by then.
#[inline]
fn uncork_at(deadlines: Deadlines) -> Time {
    deadlines.corked_since.map_or(Time::NEVER, |since| since + QUICK_TAKEOVER)
}
