//! A group's frames: repairs first, then new segments, then a poll.

use super::Sender;
use super::outlet::Content;
use super::prompts::Poll;
use super::repairs::Repair;
use crate::group::wire::Letter;
use crate::{Batch, Time};

/// How much may wait in the session of a member that is served through it.
const FORWARDING_QUEUE_BYTES: usize = 1 << 20;
/// How many segments are cut in one go when no member needs them multicast.
const SEGMENTS_PER_TURN: usize = 256;

impl Sender {
    /// Returns whether there is more to do than one turn allows.
    pub(super) fn transmit(&mut self, now: Time, batch: &mut Batch) -> bool {
        let before = (self.history.end(), self.outlet.next_frame());
        let mut turns = 0..SEGMENTS_PER_TURN;
        while !batch.is_full() && turns.next().is_some() && self.send_next(now, batch) {}
        let end = self.history.end();
        let is_blocked = self.queue.is_ready() && !self.survey.has_room_for(end);
        if (end, self.outlet.next_frame()) != before || (is_blocked && self.blocked_since.is_none())
        {
            self.restart_polls(now);
        }
        self.blocked_since = is_blocked.then(|| self.blocked_since.unwrap_or(now));

        if self.survey.any_forwarded {
            self.forward();
        }
        if !self.queue.is_ready() && self.flush.take_roll_call() {
            self.prompts.request(Poll::Everyone);
            self.restart_polls(now);
            self.poke(|member| member.forwarding.is_some() && member.next < end);
        }
        if !batch.is_full()
            && let Some(poll) = self.prompts.take_poll()
            && self.survey.pacer.is_some()
        {
            self.multicast(now, Content::Poll(poll), batch);
        }
        batch.is_full() || turns.is_empty()
    }

    #[inline]
    fn send_next(&mut self, now: Time, batch: &mut Batch) -> bool {
        let has_segment = self.queue.is_ready() && self.survey.has_room_for(self.history.end());
        if !self.outlet.may_send(now, has_segment || self.repairs.is_due()) {
            return false;
        }
        if self.repairs.is_due() {
            self.send_repair(now, batch);
        } else {
            self.send_segment(now, batch);
        }
        true
    }

    fn send_repair(&mut self, now: Time, batch: &mut Batch) {
        let content = match self.repairs.pop(self.outlet.next_frame()) {
            Some(Repair::Resend(segment)) => Content::Data(segment),
            Some(Repair::Parity { block, row }) => Content::Parity { block, row },
            None => return,
        };
        let is_sent = self.multicast(now, content, batch);
        self.endpoint.counters_mut().frames_resent += u64::from(is_sent);
    }

    #[inline]
    fn send_segment(&mut self, now: Time, batch: &mut Batch) {
        let Some(segment) = self.queue.cut() else { return };
        let (number, len) = (self.history.end(), segment.payload.len());
        self.history.push(segment);
        if self.history.end().block() > number {
            self.open_block.on_filled(now);
        }
        if self.survey.pacer.is_none() {
            // Every member is served through its session.
            return self.outlet.charge_rate(now, len);
        }
        let content =
            if self.queue.is_ready() { Content::Data(number) } else { Content::LastData(number) };
        self.multicast(now, content, batch);
    }

    #[inline]
    fn multicast(&mut self, now: Time, content: Content, batch: &mut Batch) -> bool {
        let is_sent = self.outlet.send(now, content, &self.history, batch);
        self.endpoint.counters_mut().frames_sent += u64::from(is_sent);
        is_sent
    }

    /// Passes segments to the sessions of the members that multicast does not serve.
    fn forward(&mut self) {
        for member in self.roster.members_mut() {
            let Some(forwarding) = &mut member.forwarding else { continue };
            forwarding.next = forwarding.next.max(member.next);
            while forwarding.next < member.limit
                && self.endpoint.queued_to(member.peer) < FORWARDING_QUEUE_BYTES
                && let Some(segment) = self.history.get(forwarding.next)
            {
                Letter::Segment(forwarding.next.wire(), &segment.head.to_bytes()).send_with(
                    &segment.payload,
                    &mut self.endpoint,
                    member.peer,
                );
                forwarding.next = forwarding.next + 1;
            }
        }
    }
}
