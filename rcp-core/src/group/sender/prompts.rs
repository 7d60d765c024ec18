//! When a sender asks for reports that would not come by themselves.
//!
//! Polls follow the last frame, so that members notice if it was lost. The audit is far slower,
//! and finds the members that polls do not reach.

use crate::group::backoff::Backoff;
use crate::{Nanos, Time};

/// How soon after the last frame a poll follows.
const FIRST_POLL: Nanos = Nanos::from_micros(100);
/// What one member's answer adds to that.
const TIME_PER_ANSWER: Nanos = Nanos::from_micros(2);
const SLOWEST_POLL: Nanos = Nanos::from_millis(100);
/// A quiet sender that is not waiting for anything polls this often, and leaves the rest to the audit.
const IDLE_POLLS: u32 = 2;
/// Members that have been silent for this long are asked how far they are.
const AUDIT: Nanos = Nanos::from_millis(50);
const AUDIT_PER_MEMBER: Nanos = Nanos::from_millis(1);
/// A member that hears nothing takes no turns, so it is asked this often until that is certain.
const AUDIT_OF_THE_DEAF: Nanos = Nanos::from_millis(5);

/// Who is to answer a poll. The later includes the earlier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Poll {
    ThoseWithGaps,
    Everyone,
}

#[derive(Debug)]
pub(super) struct Prompts {
    polls: Backoff,
    unsent: Option<Poll>,
    audit_at: Time,
}

impl Prompts {
    pub const NONE: Self = Self { polls: Backoff::STOPPED, unsent: None, audit_at: Time::NEVER };

    pub fn deadline(&self) -> Time {
        self.polls.deadline().min(self.audit_at)
    }

    /// Has a poll sent at the next chance.
    pub fn request(&mut self, poll: Poll) {
        self.unsent = self.unsent.max(Some(poll));
    }

    pub fn take_poll(&mut self) -> Option<Poll> {
        self.unsent.take()
    }

    /// Data has been sent, or something is now awaited.
    pub fn restart(&mut self, now: Time, members: usize, round_trip: Nanos) {
        let pause = FIRST_POLL + TIME_PER_ANSWER * members as u64;
        self.polls = Backoff::new(now + pause, pause * 2 + round_trip);
        self.audit_at = self.audit_at.min(now + audit_interval(members));
    }

    pub fn is_polling(&self) -> bool {
        self.polls.deadline() != Time::NEVER
    }

    pub fn stop_polling(&mut self) {
        self.polls = Backoff::STOPPED;
    }

    /// Requests a poll if it is time, and then returns how many have gone before it.
    pub fn fire_poll(&mut self, now: Time) -> Option<u32> {
        self.polls.fire(now, SLOWEST_POLL).inspect(|_| self.request(Poll::ThoseWithGaps))
    }

    /// The poll that has just fired, after that many others, is not waiting for any member.
    pub fn on_nobody_awaited(&mut self, earlier_polls: u32) {
        if earlier_polls + 1 >= IDLE_POLLS {
            self.stop_polling();
        }
    }

    pub fn on_deaf_member(&mut self, now: Time) {
        self.audit_at = self.audit_at.min(now + AUDIT_OF_THE_DEAF);
    }

    /// If an audit is due, how long a member may have been silent without being asked.
    /// Another follows while anyone `is_behind`.
    pub fn take_audit(&mut self, now: Time, members: usize, is_behind: bool) -> Option<Nanos> {
        let interval = (self.audit_at <= now).then(|| audit_interval(members))?;
        self.audit_at = if is_behind { now + interval } else { Time::NEVER };
        Some(interval / 2)
    }
}

fn audit_interval(members: usize) -> Nanos {
    AUDIT + AUDIT_PER_MEMBER * members as u64
}
