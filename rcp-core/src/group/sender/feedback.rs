//! Hearing from members, and prompting those that have not been heard from.

use zerocopy::{FromBytes, IntoBytes};

use super::repairs::Need;
use super::{Sender, new_flight};
use crate::group::backoff::Backoff;
use crate::group::wire::{Gap, GroupHead, Poke, Report};
use crate::wire::{Ack, take};
use crate::{DropReason, Nanos, PeerId, Time};

/// How soon after the last frame a poll follows, so that members notice if it was lost.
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
/// A gap in the open block waits this long at most for the block's end, where parity can mend it.
const BLOCK_PATIENCE: Nanos = Nanos::from_millis(25);
/// A stream that fills blocks faster than this is worth waiting for even when its queue is empty.
const BUSY_BLOCK: Nanos = Nanos::from_millis(1);

impl Sender {
    pub(super) fn on_report(
        &mut self,
        now: Time,
        peer: PeerId,
        waited: Nanos,
        mut note: &[u8],
    ) -> Result<(), DropReason> {
        let report: &Report = take(&mut note)?;
        let ack =
            (report.flags & Report::HAS_ACK != 0).then(|| Ack::parse(&mut note)).transpose()?;
        let gaps = <[Gap]>::ref_from_bytes(note).map_err(|_| DropReason::Malformed)?;
        let (end, frame, may_wait) =
            (self.history.end(), self.sealer.next_number(), self.block_is_worth_waiting_for(now));
        let member = self.members.get_mut(&peer).ok_or(DropReason::UnknownSession)?;
        if !member.on_report(now, report, !gaps.is_empty(), (end, frame)) {
            return Err(DropReason::Duplicate);
        }
        self.is_surveyed = false;
        if member.seems_deaf() {
            self.audit_at = self.audit_at.min(now + AUDIT_OF_THE_DEAF);
        }
        if let Some(ack) = ack.filter(|_| self.survey.pacer == Some(peer)) {
            self.flight.on_ack(now, &ack, waited, frame, drop)?;
            while self.flight.pop_lost(now, frame).is_some() {}
        }
        // A pacer that lacks nothing, and has not heard the probes, will never open the window.
        if self.survey.pacer == Some(peer)
            && member.next == end
            && self.flight.probe().is_long_overdue()
        {
            self.flight = new_flight(self.endpoint.settings());
        }
        // One block's repairs are enough to find out whether a member is deaf.
        let most_gaps = if member.seems_deaf() { 1 } else { gaps.len() };
        for gap in gaps.iter().take(most_gaps).filter(|_| member.forwarding.is_none()) {
            let block = end.expand(gap.block.get()).block();
            if block < member.next.block() || (block == end.block() && may_wait) {
                continue;
            }
            let can_use_parity = block >= member.start && self.history.parity_len(block).is_some();
            let (missing, parity_rows, horizon) =
                (gap.missing.get() & block.columns_below(end), gap.parity_rows, member.horizon);
            if missing != 0 {
                self.repairs.plan(Need { block, missing, parity_rows, horizon, can_use_parity });
            }
        }
        if !gaps.is_empty() && self.polls.deadline() == Time::NEVER {
            self.restart_polls(now);
        }
        Ok(())
    }

    /// Data has been sent, or something is now awaited.
    pub(super) fn restart_polls(&mut self, now: Time) {
        let pause = FIRST_POLL + TIME_PER_ANSWER * self.members.len() as u64;
        self.polls = Backoff::new(now + pause, pause * 2 + self.flight.round_trip());
        self.audit_at = self.audit_at.min(now + self.audit_interval());
    }

    pub(super) fn prompt_members(&mut self, now: Time) {
        let (end, interval) = (self.history.end(), self.survey.report_interval);
        if self.flight.wants_probe(now) {
            self.poll_due.get_or_insert(GroupHead::POLL);
            // Another member must take over from a pacer that is dead, and a deaf one must say so.
            if self.flight.probe().is_long_overdue() {
                let pacer = self.pacer_id;
                self.poll_due = Some(GroupHead::ROLL_CALL);
                self.poke(|member| member.id == pacer);
            }
            self.is_surveyed = false;
        }
        // While data waits only for the link or the window, members will report in their turns.
        if self.is_flowing() {
            self.polls = Backoff::STOPPED;
        }
        if let Some(earlier_polls) = self.polls.fire(now, SLOWEST_POLL) {
            let (is_flushing, is_blocked) =
                (self.awaited > self.confirmed, self.blocked_since != Time::NEVER);
            self.poll_due.get_or_insert(GroupHead::POLL);
            self.is_surveyed = false;
            // A poll does not reach a member that is deaf to multicast, nor move one that has no gap.
            let poked = self.poke(|member| match member.forwarding {
                None if earlier_polls == 0 => false,
                None if member.has_gaps => true,
                _ => {
                    (is_flushing && member.next < end)
                        || (is_blocked && member.gate(interval) <= end)
                }
            });
            if earlier_polls + 1 >= IDLE_POLLS && poked == 0 {
                self.polls = Backoff::STOPPED;
            }
        }
        if self.audit_at <= now {
            let audit_interval = self.audit_interval();
            self.poke(|member| {
                let is_silent = now - member.last_report >= audit_interval / 2;
                member.next < end && (is_silent || member.seems_deaf())
            });
            self.audit_at =
                if self.survey.floor < end { now + audit_interval } else { Time::NEVER };
            if self.survey.floor == end && self.queue.bytes() == 0 {
                self.history.forget_all();
            }
        }
    }

    /// Asks the chosen members for a report, each over its session. Returns how many there are.
    pub(super) fn poke(&mut self, is_chosen: impl Fn(&super::member::Member) -> bool) -> usize {
        let mut poked = 0;
        for (peer, member) in self.members.iter().filter(|(_, member)| is_chosen(member)) {
            let segment =
                member.forwarding.map_or(self.history.end(), |forwarding| forwarding.next);
            let poke = Poke {
                segment: segment.wire().into(),
                frame: self.sealer.next_number().wire().into(),
            };
            self.endpoint.send_note(*peer, poke.as_bytes());
            poked += 1;
        }
        poked
    }

    fn is_flowing(&self) -> bool {
        self.queue.is_ready() && self.blocked_since == Time::NEVER
    }

    fn block_is_worth_waiting_for(&self, now: Time) -> bool {
        let was_busy = self.last_block_took < BUSY_BLOCK && self.awaited <= self.confirmed;
        now - self.block_opened
            < if self.is_flowing() {
                BLOCK_PATIENCE
            } else if was_busy {
                BUSY_BLOCK
            } else {
                Nanos::ZERO
            }
    }

    fn audit_interval(&self) -> Nanos {
        AUDIT + AUDIT_PER_MEMBER * self.members.len() as u64
    }
}
