//! Hearing from members, and prompting those that have not been heard from.

use zerocopy::{FromBytes, IntoBytes};

use super::Sender;
use super::member::Member;
use super::prompts::Poll;
use super::repairs::Need;
use crate::group::wire::{Gap, Poke, Report};
use crate::wire::{Ack, take};
use crate::{DropReason, Nanos, PeerId, Time};

impl Sender {
    /// The report has `waited` here before it was read.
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
        let end = self.history.end();
        let member = self.roster.get_mut(peer).ok_or(DropReason::UnknownSession)?;
        if !member.on_report(now, report, gaps, (end, self.outlet.next_frame())) {
            return Err(DropReason::Duplicate);
        }
        self.is_surveyed = false;
        if member.seems_deaf() {
            self.prompts.on_deaf_member(now);
        }
        // From a former pacer too: the frames in flight name it, so only it will answer them.
        if let Some(ack) = ack {
            self.outlet.on_ack(now, member.id, &ack, waited)?;
        }
        // A pacer that lacks nothing, and has not heard the probes, will never open the window.
        if self.survey.pacer == Some(peer)
            && member.next == end
            && self.outlet.flight().probe().is_long_overdue()
        {
            self.outlet.forget_flight();
        }
        if !gaps.is_empty() {
            self.plan_repairs(now, peer, gaps);
            if !self.prompts.is_polling() {
                self.restart_polls(now);
            }
        }
        Ok(())
    }

    pub(super) fn restart_polls(&mut self, now: Time) {
        self.prompts.restart(now, self.roster.len(), self.outlet.flight().round_trip());
    }

    /// The pacer's answer is overdue.
    pub(super) fn probe_pacer(&mut self) {
        self.prompts.request(Poll::ThoseWithGaps);
        // Another member must take over from a pacer that is dead, and a deaf one must say so.
        if self.outlet.flight().probe().is_long_overdue() {
            let pacer = self.survey.pacer;
            self.prompts.request(Poll::Everyone);
            self.poke(|member| Some(member.peer) == pacer);
        }
        self.is_surveyed = false;
    }

    pub(super) fn poll_if_due(&mut self, now: Time) {
        // While data waits only for the link or the window, members will report in their turns.
        if self.is_flowing() {
            self.prompts.stop_polling();
        }
        let Some(earlier_polls) = self.prompts.fire_poll(now) else { return };
        self.is_surveyed = false;
        let (end, allowance) = (self.history.end(), self.outlet.unreported_allowance());
        let (is_flushing, is_blocked) = (self.flush.is_waiting(), self.blocked_since.is_some());
        // A poll does not reach a member that is deaf to multicast, nor move one that has no gap.
        let has_poked = self.poke(|member| match member.forwarding {
            None if earlier_polls == 0 => false,
            None if member.has_gaps => true,
            _ => {
                (is_flushing && member.next < end) || (is_blocked && member.gate(allowance) <= end)
            }
        });
        if !has_poked {
            self.prompts.on_nobody_awaited(earlier_polls);
        }
    }

    pub(super) fn audit_if_due(&mut self, now: Time) {
        let end = self.history.end();
        let is_anyone_behind = self.survey.floor < end;
        let Some(silence) = self.prompts.take_audit(now, self.roster.len(), is_anyone_behind)
        else {
            return;
        };
        self.poke(|member| {
            member.next < end && (now - member.last_report >= silence || member.seems_deaf())
        });
        if !is_anyone_behind && self.queue.bytes() == 0 {
            self.history.forget_all();
        }
    }

    /// Asks the chosen members for a report, each over its session. Returns whether there are any.
    pub(super) fn poke(&mut self, is_chosen: impl Fn(&Member) -> bool) -> bool {
        let (frame, mut has_poked) = (self.outlet.next_frame().wire().into(), false);
        for member in self.roster.members().filter(|member| is_chosen(member)) {
            let end = member.forwarding.map_or(self.history.end(), |forwarding| forwarding.next);
            let poke = Poke { segment: end.wire().into(), frame };
            self.endpoint.send_datagram(member.peer, poke.as_bytes());
            has_poked = true;
        }
        has_poked
    }

    fn plan_repairs(&mut self, now: Time, peer: PeerId, gaps: &[Gap]) {
        let Some(member) = self.roster.get(peer).filter(|member| member.forwarding.is_none())
        else {
            return;
        };
        let (end, horizon) = (self.history.end(), member.horizon);
        let may_wait =
            self.open_block.is_worth_waiting_for(now, self.is_flowing(), self.flush.is_waiting());
        // One block's repairs are enough to find out whether a member is deaf.
        for gap in gaps.iter().take(if member.seems_deaf() { 1 } else { gaps.len() }) {
            let block = end.expand(gap.block.get()).block();
            let missing = gap.missing.get() & block.columns_below(end);
            if missing == 0 || block < member.next.block() || (block == end.block() && may_wait) {
                continue;
            }
            let can_use_parity = block >= member.start && self.history.has_whole(block);
            let parity_rows = gap.parity_rows;
            self.repairs.plan(Need { block, missing, parity_rows, horizon, can_use_parity });
        }
    }

    fn is_flowing(&self) -> bool {
        self.queue.is_ready() && self.blocked_since.is_none()
    }
}
