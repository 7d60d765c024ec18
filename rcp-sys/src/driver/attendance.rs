//! Who watches the links.
//!
//! At every moment somebody is answerable for them: a thread that spins in a call, the one thread
//! that sleeps on their descriptors, the background thread on duty, or the alarm that will call
//! it. Other waiting threads are parked, and woken only when what they wait for has come. Calls
//! keep pushing the alarm back, so while an application is active the background thread never runs.

use std::task::Waker;
use std::thread::{JoinHandle, Thread};

use rcp_core::{Nanos, Time};

use super::Driver;
use super::state::State;
use crate::clock;

/// How long after the last call the background thread takes over.
const ABSENCE: Nanos = Nanos::from_millis(1);
/// The same while messages are held or waiting to leave, or other threads are parked.
pub(super) const BRIEF_ABSENCE: Nanos = Nanos::from_micros(170);
/// Setting a near alarm takes microseconds on a virtual machine. So frames that wait to leave may
/// wait longer for an application that has long kept coming back, which costs it at most this share.
const PRESENCE_PER_ABSENCE: u64 = 16;
/// A send that follows another this closely is held for company: a frame would cost it as much.
const BACK_TO_BACK: Nanos = Nanos::from_micros(5);
/// A thread that was spinning or streaming this recently is expected back.
const STILL_BUSY: Nanos = Nanos::from_micros(100);

/// An alarm that has gone off on purpose, and is not to be pushed back.
const SUMMONS: Time = Time(0);

#[derive(Debug)]
pub(super) struct Attendance {
    pub background: Option<JoinHandle<()>>,
    pub on_duty: bool,
    pub alarm_at: Time,
    /// When the application thread that sleeps on the links will wake by itself.
    pub sleeper_until: Option<Time>,
    pub parked: Vec<Thread>,
    /// Threads that spin in a call, and have let go of the lock for a moment.
    pub spinners: usize,
    /// Tasks do their own spinning, and need the core as soon as the background thread wakes them.
    pub has_tasks: bool,
    /// The one task that spins, and when it last did.
    spinning_task: Option<(Waker, Time)>,
    /// Descriptors that the application waits on outside any call.
    pub dependants: usize,
    watchers: usize,
    busy_until: Time,
    brisk_until: Time,
    present_since: Option<Time>,
    held_since: Option<Time>,
    back_to_back_until: Time,
    pub last_sent: Time,
}

impl Default for Attendance {
    fn default() -> Self {
        Self {
            background: None,
            on_duty: false,
            alarm_at: Time::NEVER,
            sleeper_until: None,
            parked: Vec::new(),
            spinners: 0,
            has_tasks: false,
            spinning_task: None,
            dependants: 0,
            watchers: 0,
            busy_until: Time(0),
            brisk_until: Time(0),
            present_since: None,
            held_since: None,
            back_to_back_until: Time(0),
            last_sent: Time(0),
        }
    }
}

impl Attendance {
    /// Returns whether the links are watched, if that has changed.
    pub fn count_watcher(&mut self, joins: bool) -> Option<bool> {
        self.watchers = if joins { self.watchers + 1 } else { self.watchers - 1 };
        (self.watchers == usize::from(joins)).then_some(joins)
    }

    /// The calling thread is polling the links, and is likely to go on.
    #[inline]
    pub fn on_busy(&mut self, now: Time) {
        self.busy_until = now + STILL_BUSY;
    }

    /// Whether this task may spin. One is enough, since it does the rounds for all.
    pub fn claim_spinning(&mut self, task: &Waker, now: Time) -> bool {
        match &mut self.spinning_task {
            Some((spinner, last)) if spinner.will_wake(task) => *last = now,
            Some((_, last)) if now - *last < STILL_BUSY => return false,
            vacant => *vacant = Some((task.clone(), now)),
        }
        true
    }

    pub fn has_spinning_task(&self, now: Time) -> bool {
        self.spinning_task.as_ref().is_some_and(|(_, last)| now - *last < STILL_BUSY)
    }

    pub fn stop_spinning(&mut self, task: &Waker) {
        self.spinning_task.take_if(|(spinner, _)| spinner.will_wake(task));
    }

    /// A call leaves more to send than it could.
    pub fn on_backlog(&mut self, now: Time) {
        self.on_busy(now);
        self.brisk_until = now + ABSENCE;
    }

    /// Whether nobody sleeps on the links, and the alarm will call the background thread to them.
    #[inline]
    pub fn has_cover_in_reserve(&self) -> bool {
        self.background.is_some() && !self.on_duty && self.sleeper_until.is_none()
    }

    /// Whether a thread that must wait should sleep on the links, and not leave them to another.
    pub fn needs_sleeper(&self, now: Time, was_spinning: bool) -> bool {
        self.sleeper_until.is_none()
            && (was_spinning || now >= self.busy_until || self.background.is_none())
    }

    #[inline]
    pub fn is_holding(&self) -> bool {
        self.held_since.is_some()
    }

    #[inline]
    pub fn is_back_to_back(&self, now: Time) -> bool {
        now < self.back_to_back_until
    }

    #[inline]
    pub fn on_sent(&mut self, now: Time) {
        self.back_to_back_until = now + BACK_TO_BACK;
        self.last_sent = now;
    }

    /// A pack is held; `anew` says that none is from earlier. Returns whether one has waited enough.
    pub fn on_held(&mut self, now: Time, anew: bool) -> bool {
        let since = self.held_since.filter(|_| !anew).unwrap_or(now);
        self.held_since = Some(since);
        self.on_backlog(now);
        now - since >= BRIEF_ABSENCE * 2 / 3
    }

    #[inline]
    pub fn on_released(&mut self) {
        (self.held_since, self.back_to_back_until) = (None, Time(0));
    }

    /// The application has stayed away until the alarm.
    pub fn on_absent(&mut self) {
        self.present_since = None;
    }

    /// How long after now the background thread must take over.
    #[inline]
    fn tolerated_absence(&mut self, now: Time) -> Nanos {
        let presence = now - *self.present_since.get_or_insert(now);
        if self.is_holding() || !self.parked.is_empty() || self.dependants > 0 {
            BRIEF_ABSENCE
        } else if now < self.brisk_until {
            (presence / PRESENCE_PER_ABSENCE).clamp(BRIEF_ABSENCE, ABSENCE)
        } else {
            ABSENCE
        }
    }

    pub fn hold_deadline(&self) -> Time {
        self.held_since.map_or(Time::NEVER, |since| since + BRIEF_ABSENCE)
    }
}

impl Driver {
    /// Makes sure that somebody is answerable for the links, should the calling thread not be back.
    /// It sets the alarm only if that is too late, or about to go off for nothing.
    #[inline]
    pub(super) fn cover(&self, state: &mut State, now: Time) {
        self.cover_until(state, now, Nanos::ZERO);
    }

    /// The same for a thread that is still in its call, and may be for that much `longer`.
    #[inline]
    pub(super) fn cover_until(&self, state: &mut State, now: Time, longer: Nanos) {
        let deadline = state.deadline();
        let attendance = &mut state.attendance;
        if attendance.sleeper_until.take_if(|until| deadline < *until).is_some() {
            attendance.sleeper_until = Some(deadline);
            self.bell.ring();
        }
        if attendance.background.is_none() {
            return self.cover_without_background(attendance, deadline, now);
        }
        let (latest, earliest) = if attendance.dependants > 0 && attendance.on_duty {
            (deadline, Time(0))
        } else {
            attendance.on_duty = false;
            let absence = attendance.tolerated_absence(now);
            // A batch takes a good part of a brief absence, so the caller's time is too old for that.
            let now = if absence < ABSENCE { clock::now() } else { now };
            let margin = (absence / 3).max(longer + BRIEF_ABSENCE / 3);
            (now + (absence + longer * 2).min(ABSENCE), now + margin)
        };
        let latest = latest.min(attendance.hold_deadline());
        let is_summoned = attendance.alarm_at == SUMMONS;
        if attendance.alarm_at > latest
            || (attendance.alarm_at < earliest.min(latest) && !is_summoned)
        {
            attendance.alarm_at = latest;
            self.set_alarm(latest);
        }
    }

    /// Calls the background thread, unless somebody watches the links already.
    pub(super) fn summon_background(&self, attendance: &mut Attendance) {
        let is_attended = attendance.on_duty
            || attendance.sleeper_until.is_some()
            || attendance.alarm_at == SUMMONS;
        if attendance.background.is_some() && !is_attended {
            self.summon(attendance);
        }
    }

    pub(super) fn summon(&self, attendance: &mut Attendance) {
        attendance.alarm_at = SUMMONS;
        self.set_alarm(SUMMONS);
    }

    #[cold]
    fn cover_without_background(&self, attendance: &mut Attendance, deadline: Time, now: Time) {
        if attendance.sleeper_until.is_none()
            && let Some(parked) = attendance.parked.first()
        {
            parked.unpark();
        }
        // The alarm is part of the descriptors that the application polls.
        if attendance.dependants > 0
            && (deadline < attendance.alarm_at || attendance.alarm_at <= now)
        {
            attendance.alarm_at = deadline;
            self.set_alarm(deadline);
        }
    }
}
