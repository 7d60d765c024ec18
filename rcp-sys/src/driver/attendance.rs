//! Who watches the links.
//!
//! At every moment somebody is answerable for them: a thread that spins in a call, the one thread
//! that sleeps on their descriptors, the background thread on duty, or the alarm that will call
//! it. Other waiting threads are parked, and woken only when what they wait for has come. Calls
//! keep pushing the alarm back, so while an application is active the background thread never runs.

use std::thread::{JoinHandle, Thread, ThreadId};

use rcp_core::{Nanos, Time};

use super::Driver;
use super::state::State;
use crate::clock;

/// How long after the last call the background thread takes over.
const ABSENCE: Nanos = Nanos::from_millis(1);
/// The same while messages are held or waiting to leave, or others wait for this thread's rounds.
pub(super) const BRIEF_ABSENCE: Nanos = Nanos::from_micros(170);
/// About the longest that a thread takes over one batch of frames.
const BATCH_TIME: Nanos = Nanos::from_micros(56);
/// Setting a near alarm takes microseconds on a virtual machine. So frames that wait to leave may
/// wait longer for an application that has long kept coming back, which costs it at most this share.
const PRESENCE_PER_ABSENCE: u64 = 16;
/// A thread that was spinning or streaming this recently is expected back.
pub(super) const STILL_BUSY: Nanos = Nanos::from_micros(100);
/// An alarm that has gone off on purpose, and is not to be pushed back.
const SUMMONS: Time = Time(0);

#[derive(Debug)]
pub(super) struct Attendance {
    background: Option<JoinHandle<()>>,
    on_duty: bool,
    alarm_at: Time,
    /// When the application thread that sleeps on the links will wake by itself.
    sleeper_until: Option<Time>,
    parked: Vec<Thread>,
    /// Threads that spin in a call, and have let go of the lock for a moment.
    spinners: usize,
    /// Descriptors and tasks that the application waits on outside any call.
    dependants: usize,
    busy_until: Time,
    /// Until when frames may be waiting to leave.
    backlog_until: Time,
    /// The first call since the alarm last found the application away.
    present_since: Option<Time>,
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
            dependants: 0,
            busy_until: Time(0),
            backlog_until: Time(0),
            present_since: None,
        }
    }
}

impl Attendance {
    pub fn background(&self) -> Option<ThreadId> {
        self.background.as_ref().map(|handle| handle.thread().id())
    }

    #[inline]
    pub fn has_background(&self) -> bool {
        self.background.is_some()
    }

    pub fn appoint_background(&mut self, thread: JoinHandle<()>) {
        self.background = Some(thread);
    }

    /// The thread ends when it next looks.
    pub fn dismiss_background(&mut self) -> Option<JoinHandle<()>> {
        self.on_duty = false;
        self.background.take()
    }

    /// Whether the background thread watches the links.
    pub fn is_on_duty(&self) -> bool {
        self.on_duty
    }

    pub fn has_alarm_gone_off(&self, now: Time) -> bool {
        self.alarm_at <= now
    }

    /// Whether nobody sleeps on the links, and the alarm will call the background thread to them.
    #[inline]
    pub fn has_cover_in_reserve(&self) -> bool {
        self.has_background() && !self.on_duty && self.sleeper_until.is_none()
    }

    /// Whether a thread that must wait should sleep on the links, and not leave them to another.
    pub fn needs_sleeper(&self, now: Time, was_spinning: bool) -> bool {
        self.sleeper_until.is_none()
            && (was_spinning || now >= self.busy_until || !self.has_background())
    }

    pub fn count_dependant(&mut self, joins: bool) {
        self.dependants = if joins { self.dependants + 1 } else { self.dependants - 1 };
    }

    /// The calling thread is polling the links, and is likely to go on.
    #[inline]
    pub fn on_busy(&mut self, now: Time) {
        self.busy_until = now + STILL_BUSY;
    }

    /// A call leaves more to send than it could.
    pub fn on_backlog(&mut self, now: Time) {
        self.on_busy(now);
        self.backlog_until = now + ABSENCE;
    }

    /// A spinning thread lets go of the lock, and stays answerable until about `until`.
    #[inline]
    pub fn on_pause(&mut self, until: Time) {
        self.on_duty = false;
        self.on_busy(until);
        self.spinners += 1;
    }

    #[inline]
    pub fn on_resume(&mut self) {
        self.spinners -= 1;
    }

    pub fn on_sleep(&mut self, until: Time) {
        (self.sleeper_until, self.on_duty) = (Some(until), false);
    }

    pub fn on_woken(&mut self) {
        self.sleeper_until = None;
    }

    pub fn on_park(&mut self, thread: Thread) {
        self.parked.push(thread);
    }

    pub fn on_unparked(&mut self, thread: ThreadId) {
        self.parked.retain(|parked| parked.id() != thread);
    }

    /// How long after now the background thread must take over.
    #[inline]
    fn tolerated_absence(&mut self, now: Time, is_holding: bool) -> Nanos {
        let presence = now - *self.present_since.get_or_insert(now);
        if is_holding || !self.parked.is_empty() || self.dependants > 0 {
            BRIEF_ABSENCE
        } else if now < self.backlog_until {
            (presence / PRESENCE_PER_ABSENCE).clamp(BRIEF_ABSENCE, ABSENCE)
        } else {
            ABSENCE
        }
    }
}

/// The earliest and the latest time for the alarm, for a thread that may stay in its call for
/// `longer` and then be away for `absence`. The wider apart they are, the rarer it is set.
#[inline]
fn alarm_window(now: Time, absence: Nanos, longer: Nanos) -> (Time, Time) {
    let expected_back = (absence / 3).max(longer + BATCH_TIME);
    (now + expected_back, now + (absence + longer * 2).min(ABSENCE))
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
        let (earliest, latest) = if attendance.dependants > 0 && attendance.on_duty {
            // The application may go back to its descriptors at once, so the duty goes on.
            (Time(0), deadline)
        } else {
            attendance.on_duty = false;
            let absence = attendance.tolerated_absence(now, state.holding.is_holding());
            // A batch takes a good part of a brief absence, so the caller's time is too old for that.
            alarm_window(if absence < ABSENCE { clock::now() } else { now }, absence, longer)
        };
        let latest = latest.min(state.holding.deadline());
        let is_too_soon =
            attendance.alarm_at < earliest.min(latest) && attendance.alarm_at != SUMMONS;
        if is_too_soon || attendance.alarm_at > latest {
            attendance.alarm_at = latest;
            self.set_alarm(latest);
        }
    }

    /// Calls the background thread, unless somebody watches the links already.
    pub(super) fn summon_background(&self, attendance: &mut Attendance) {
        let is_attended = attendance.on_duty
            || attendance.sleeper_until.is_some()
            || attendance.alarm_at == SUMMONS;
        if attendance.has_background() && !is_attended {
            self.summon(attendance);
        }
    }

    pub(super) fn summon(&self, attendance: &mut Attendance) {
        attendance.alarm_at = SUMMONS;
        self.set_alarm(SUMMONS);
    }

    /// Silences the alarm. Returns false if a thread is spinning in a call, and will be back.
    pub(super) fn confirm_absence(&self, attendance: &mut Attendance) -> bool {
        attendance.alarm_at = Time::NEVER;
        self.set_alarm(Time::NEVER);
        let is_absent = attendance.spinners == 0;
        attendance.present_since.take_if(|_| is_absent);
        is_absent
    }

    /// Puts the background thread on duty, unless an application thread sleeps on the links.
    pub(super) fn take_over(&self, state: &mut State) {
        let (deadline, attendance) = (state.deadline(), &mut state.attendance);
        match (attendance.sleeper_until, attendance.parked.first()) {
            (Some(until), _) if deadline < until => self.bell.ring(),
            // A thread that waits anyway watches better: what comes for it needs no second wake-up.
            (None, Some(parked)) => parked.unpark(),
            _ => {}
        }
        attendance.on_duty = attendance.sleeper_until.is_none();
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_alarm_can_stay_as_it_is_for_a_while_and_is_never_late() {
        for absence in [BRIEF_ABSENCE, ABSENCE / 2, ABSENCE] {
            for longer in [0, 50, 400].map(Nanos::from_micros) {
                let (earliest, latest) = alarm_window(Time(0), absence, longer);
                assert!(Time(0) + longer < earliest && latest <= Time(0) + ABSENCE);
                assert!(latest - earliest >= BRIEF_ABSENCE / 2);
            }
            assert_eq!(alarm_window(Time(0), absence, Nanos::ZERO).1, Time(0) + absence);
        }
    }

    #[test]
    fn a_backlog_waits_longer_only_for_an_application_that_has_long_been_present() {
        let mut attendance = Attendance::default();
        let mut absence_at = |millis, is_holding| {
            let now = Time(0) + Nanos::from_millis(millis);
            attendance.on_backlog(now);
            attendance.tolerated_absence(now, is_holding)
        };
        assert_eq!(absence_at(100, false), BRIEF_ABSENCE);
        assert_eq!(absence_at(108, false), Nanos::from_micros(500));
        assert_eq!(absence_at(900, false), ABSENCE);
        assert_eq!(absence_at(900, true), BRIEF_ABSENCE);
    }
}
