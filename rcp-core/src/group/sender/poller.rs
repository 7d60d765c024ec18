//! Asking for the reports that would not come by themselves.
//!
//! Members report as frames arrive, so they fall silent when the data stops. Multicast polls then
//! follow the last frame to reveal a lost tail, like PGM's heartbeat SPMs and NORM's flush command.
//! A far slower status check, by unicast, finds the members that those polls do not reach.

use super::flow::Poll;
use super::member::Member;
use super::membership::Membership;
use super::transmitter::Transmitter;
use crate::group::backoff::Backoff;
use crate::group::sessions::Sessions;
use crate::{Nanos, Time};

/// How soon after the last frame a poll follows.
const FIRST_POLL: Nanos = Nanos::from_micros(100);
/// What one member's answer adds to that.
const TIME_PER_ANSWER: Nanos = Nanos::from_micros(2);
const MAX_POLL_INTERVAL: Nanos = Nanos::from_millis(100);
/// A sender that is not waiting for any member stops after this many polls.
const IDLE_POLLS: u32 = 2;
const CHECK_INTERVAL: Nanos = Nanos::from_millis(50);
const CHECK_INTERVAL_PER_MEMBER: Nanos = Nanos::from_millis(1);
/// A member that gets no multicast never reports unasked, so it is checked this often until it is
/// served by unicast.
const CUT_OFF_CHECK_INTERVAL: Nanos = Nanos::from_millis(5);

#[derive(Debug)]
pub(super) struct Poller {
    polls: Backoff,
    /// The multicast poll that is to leave at the next chance.
    pending: Option<Poll>,
    next_check: Time,
}

impl Poller {
    pub const IDLE: Self = Self { polls: Backoff::STOPPED, pending: None, next_check: Time::NEVER };

    pub fn deadline(&self) -> Time {
        self.polls.deadline().min(self.next_check)
    }

    /// Has a multicast poll sent at the next chance.
    pub fn request(&mut self, poll: Poll) {
        self.pending = self.pending.max(Some(poll));
    }

    pub fn take_pending(&mut self) -> Option<Poll> {
        self.pending.take()
    }

    /// Data has been sent, or the sender has begun to wait for something.
    pub fn restart(&mut self, now: Time, members: usize, round_trip: Nanos) {
        let interval = FIRST_POLL + TIME_PER_ANSWER * members as u64;
        self.polls = Backoff::new(now + interval, interval * 2 + round_trip);
        self.next_check = self.next_check.min(now + check_interval(members));
    }

    /// Takes in a member's report. Returns whether the polls have stopped and must be restarted.
    pub fn on_report(&mut self, now: Time, member: &Member) -> bool {
        if member.seems_cut_off() {
            self.next_check = self.next_check.min(now + CUT_OFF_CHECK_INTERVAL);
        }
        member.has_gaps() && self.polls.deadline() == Time::NEVER
    }

    /// The acker's acknowledgement is overdue.
    pub fn probe_acker(
        &mut self,
        membership: &mut Membership,
        transmitter: &Transmitter,
        sessions: &mut Sessions,
    ) {
        self.request(Poll::ThoseWithGaps);
        // If it is dead, another member must take over. If it gets no multicast, it must say so.
        if transmitter.flow().flight().probe().is_long_overdue() {
            let acker = transmitter.summary().acker;
            self.request(Poll::Everyone);
            membership.poll_each(transmitter, sessions, |member| Some(member.peer()) == acker);
        }
        membership.invalidate_summary();
    }

    pub fn poll_if_due(
        &mut self,
        now: Time,
        membership: &mut Membership,
        transmitter: &Transmitter,
        sessions: &mut Sessions,
    ) {
        // While data waits only for the link or the window, members will report in their slots.
        if transmitter.is_sending() {
            self.polls = Backoff::STOPPED;
        }
        let Some(earlier_polls) = self.polls.fire(now, MAX_POLL_INTERVAL) else { return };
        self.request(Poll::ThoseWithGaps);
        membership.invalidate_summary();

        let end = transmitter.history().end();
        let allowance =
            transmitter.flow().unreported_allowance(transmitter.summary().report_interval);
        let holds_up_sender = |member: &Member| {
            (transmitter.flush().is_waiting() && member.next() < end)
                || (transmitter.blocked_since().is_some() && member.send_limit(allowance) <= end)
        };
        // The multicast poll may not reach a member, and one with no gap does not answer it.
        let is_awaiting = membership.poll_each(transmitter, sessions, |member| {
            if member.is_unicast() {
                holds_up_sender(member)
            } else {
                earlier_polls > 0 && (member.has_gaps() || holds_up_sender(member))
            }
        });
        if !is_awaiting && earlier_polls + 1 >= IDLE_POLLS {
            self.polls = Backoff::STOPPED;
        }
    }

    /// Polls the members that are behind and have been silent. This repeats while any is behind.
    pub fn check_if_due(
        &mut self,
        now: Time,
        membership: &Membership,
        transmitter: &mut Transmitter,
        sessions: &mut Sessions,
    ) {
        if now < self.next_check {
            return;
        }
        let (end, interval) =
            (transmitter.history().end(), check_interval(membership.roster().len()));
        let is_anyone_behind = transmitter.summary().acked_end < end;
        self.next_check = if is_anyone_behind { now + interval } else { Time::NEVER };
        membership.poll_each(transmitter, sessions, |member| {
            let is_silent = now - member.last_report() >= interval / 2;
            member.next() < end && (is_silent || member.seems_cut_off())
        });
        transmitter.shrink_if_idle();
    }
}

fn check_interval(members: usize) -> Nanos {
    CHECK_INTERVAL + CHECK_INTERVAL_PER_MEMBER * members as u64
}
