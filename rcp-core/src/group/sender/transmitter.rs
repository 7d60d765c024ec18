//! A group's data path: messages are cut into segments, multicast, and repaired until every member
//! has them. It knows the members only by their gaps and the [`Summary`] of their reports.

use super::flow::{Content, Poll, SendFlow};
use super::flush::Flush;
use super::history::History;
use super::link_choice::{BULK_BYTES, Demand, LinkChoice};
use super::member::Member;
use super::open_block::OpenBlock;
use super::queue::Queue;
use super::repairs::{Repair, RepairRequest, Repairs};
use super::summary::Summary;
use crate::group::block::InBlock;
use crate::group::wire::{Gap, Start};
use crate::sequence::FrameNumber;
use crate::{Addr, Batch, Channel, Counters, FlowStats, Limit, LinkId, MachineConfig, SendMode};
use crate::{Host, Message, Pool, Port, Time, Work};

/// Bounds the work of one call when every member is served by unicast, so that no batch fills.
const MAX_SEGMENTS_PER_CALL: usize = 256;

/// What a call of [`Transmitter::transmit`] has done.
#[derive(Clone, Copy, Debug)]
pub(super) struct Transmitted {
    /// Something was sent, or the sender has begun to wait for credit.
    pub awaits_reports: bool,
    /// The call has stopped at its bound.
    pub has_more: bool,
}

#[derive(Debug)]
pub(super) struct Transmitter {
    summary: Summary,
    link_choice: LinkChoice,
    queue: Queue,
    /// Since when segments have waited for credit.
    blocked_since: Option<Time>,
    flow: SendFlow,
    history: History,
    open_block: OpenBlock,
    repairs: Repairs,
    flush: Flush,
}

impl Transmitter {
    pub fn new(link_choice: LinkChoice, port: Port, config: &MachineConfig<'_>) -> Self {
        let flow = SendFlow::new(Addr { host: link_choice.usual(), port }, config);
        let frame_size = link_choice
            .links()
            .map(|link| config.links[link.index()].usual_frame)
            .fold(usize::MAX, usize::min);
        Self {
            summary: Summary::empty(frame_size, config.settings.max_message),
            link_choice,
            queue: Queue::new(flow.fragment_room(frame_size)),
            blocked_since: None,
            flow,
            history: History::default(),
            open_block: OpenBlock::default(),
            repairs: Repairs::default(),
            flush: Flush::default(),
        }
    }

    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    pub fn flow(&self) -> &SendFlow {
        &self.flow
    }

    pub fn flow_mut(&mut self) -> &mut SendFlow {
        &mut self.flow
    }

    pub fn history(&self) -> &History {
        &self.history
    }

    pub fn flush(&self) -> &Flush {
        &self.flush
    }

    /// The link on which data is multicast.
    pub fn link(&self) -> LinkId {
        self.flow.destination().host.link
    }

    pub fn link_choice(&self) -> &LinkChoice {
        &self.link_choice
    }

    /// Moves to the link that suits the members and the demand. Returns whether that is another.
    pub fn choose_link(&mut self) -> bool {
        let current = self.flow.destination().host;
        let chosen = self.link_choice.choose(current, self.demand(), self.summary.reach);
        self.flow.set_destination(chosen);
        chosen != current
    }

    /// See [`LinkChoice::trial`].
    pub fn link_trial(&mut self, now: Time) -> Option<Host> {
        self.link_choice.trial(now, self.demand(), self.summary.reach)
    }

    fn demand(&self) -> Demand {
        match self.queue.bytes() {
            BULK_BYTES.. => Demand::Bulk,
            0 if self.summary.acked_end >= self.history.end() => Demand::None,
            _ => Demand::Light,
        }
    }

    /// How much has been accepted and not sent yet.
    pub fn queued_bytes(&self) -> usize {
        self.queue.bytes()
    }

    /// Since when segments have waited for credit.
    pub fn blocked_since(&self) -> Option<Time> {
        self.blocked_since
    }

    /// Whether more segments follow as soon as the window and the link allow.
    pub fn is_sending(&self) -> bool {
        self.queue.is_ready() && self.blocked_since.is_none()
    }

    /// Whether the member has confirmed everything that was accepted.
    pub fn is_confirmed_by(&self, member: &Member) -> bool {
        member.next() >= self.history.end() && self.queue.bytes() == 0
    }

    /// Queues a message, and returns its index.
    #[inline]
    pub fn push(
        &mut self,
        channel: Channel,
        message: &Message<'_>,
        mode: SendMode,
        pool: &Pool,
    ) -> (u64, Work) {
        let index = self.queue.next_message();
        let has_joined = self.queue.push(channel, message, mode, pool);
        (index, if has_joined { Work::None } else { Work::Transmit })
    }

    /// Counts a message that goes to nobody, and returns its index.
    pub fn skip_message(&mut self) -> u64 {
        let index = self.queue.next_message();
        self.queue.skip();
        self.flush.confirm(index + 1);
        index
    }

    pub fn uncork(&mut self) {
        self.queue.uncork();
    }

    /// Returns the index of the first message that the flush does not wait for.
    pub fn start_flush(&mut self) -> u64 {
        self.queue.uncork();
        let mark = self.queue.next_message();
        self.flush.start(mark);
        mark
    }

    /// Whether the last segment of a flush has just left. The caller then polls every member.
    pub fn take_flush_poll(&mut self) -> bool {
        !self.queue.is_ready() && self.flush.take_poll()
    }

    /// Where a new member with this id begins, which takes no message longer than `max_message`.
    pub fn start_for(&mut self, member: u16, max_message: usize) -> Start {
        // A former member may not know yet that it was dropped. A gap that is never repaired keeps
        // it from reading on past the messages that went to nobody.
        if self.queue.take_has_discarded() {
            self.history.leave_gap();
        }
        self.flow.start_for(member, self.history.end(), self.queue.first_for_joiner(max_message))
    }

    /// The members that have kept the group waiting are no longer waited for.
    pub fn restart_blocked_timer(&mut self, now: Time) {
        self.blocked_since = Some(now);
    }

    /// Adopts a new summary, and frees what every member has.
    pub fn set_summary(&mut self, summary: Summary) {
        if summary.acker.is_none() && self.summary.acker.is_some() {
            self.flow.reset_flight();
            self.repairs = Repairs::default();
        }
        self.summary = summary;
        self.queue.set_fragment_room(self.flow.fragment_room(summary.frame_size));
        if let Some(last) = self.history.get(summary.acked_end - 1) {
            self.flush.confirm(last.completes);
        }
        self.history.forget_below(summary.acked_end);
        self.repairs.forget_below(summary.acked_end);
    }

    /// The group has no members, so nothing need be sent or kept.
    pub fn discard_all(&mut self) {
        self.queue.clear();
        self.history.forget_all();
        self.flush.confirm(self.queue.next_message());
    }

    /// Frees the segments that were kept for parity, if the group has come to rest.
    pub fn shrink_if_idle(&mut self) {
        if self.summary.acked_end >= self.history.end() && self.queue.bytes() == 0 {
            self.history.forget_all();
        }
    }

    /// Plans repairs for the gaps that a member has reported.
    pub fn on_gaps(&mut self, now: Time, member: &Member, gaps: &[Gap]) {
        if member.is_unicast() {
            return;
        }
        let (end, frame_end) = (self.history.end(), member.frame_end());
        let awaits_parity = self.should_wait_for_parity(now);
        // One block's repairs are enough to find out whether multicast reaches a member.
        for gap in gaps.iter().take(if member.seems_cut_off() { 1 } else { gaps.len() }) {
            let block = end.expand(gap.block.get()).block();
            let missing = gap.missing.get() & block.columns_below(end);
            let is_stale = missing == 0 || block < member.next().block();
            if is_stale || (block == end.block() && awaits_parity) {
                continue;
            }
            let can_use_parity = block >= member.start() && self.history.has_whole(block);
            let parity_rows = gap.parity_rows;
            self.repairs.plan(RepairRequest {
                block,
                missing,
                parity_rows,
                frame_end,
                can_use_parity,
            });
        }
    }

    /// Sends repairs first, and then new segments.
    pub fn transmit(
        &mut self,
        now: Time,
        batch: &mut Batch,
        counters: &mut Counters,
    ) -> Transmitted {
        let progress = |this: &Self| (this.history.end(), this.flow.next_frame());
        let (before, mut budget) = (progress(self), 0..MAX_SEGMENTS_PER_CALL);
        while !batch.is_full() && budget.next().is_some() && self.send_next(now, batch, counters) {}

        let is_blocked = self.queue.is_ready() && !self.summary.has_credit_for(self.history.end());
        let is_newly_blocked = is_blocked && self.blocked_since.is_none();
        self.blocked_since = is_blocked.then(|| self.blocked_since.unwrap_or(now));
        Transmitted {
            awaits_reports: progress(self) != before || is_newly_blocked,
            has_more: budget.is_empty(),
        }
    }

    pub fn send_poll(&mut self, now: Time, poll: Poll, batch: &mut Batch, counters: &mut Counters) {
        if self.summary.acker.is_some() {
            self.multicast(now, Content::Poll(poll), batch, counters);
        }
    }

    pub fn stats(&self, counters: &Counters) -> FlowStats {
        let limit = if !self.queue.is_ready() {
            Limit::Application
        } else if self.blocked_since.is_some() {
            Limit::Credit
        } else if self.flow.waits_for_window() {
            Limit::Window
        } else {
            Limit::Link
        };
        let (flight, acked) =
            (self.flow.flight(), self.history.bytes_before(self.summary.acked_end));
        FlowStats {
            addr: self.flow.destination(),
            window_frames: flight.window(),
            round_trip: flight.round_trip(),
            loss: flight.loss_share(),
            frame_size: self.summary.frame_size,
            frames_sent: self.flow.next_frame() - FrameNumber::FIRST,
            frames_resent: counters.frames_resent,
            queued_bytes: self.queue.bytes() + (self.history.total_bytes() - acked) as usize,
            limit,
        }
    }

    /// Whether a gap in the block that is being filled should wait until parity can repair it.
    fn should_wait_for_parity(&self, now: Time) -> bool {
        if self.is_sending() {
            now < self.open_block.wait_while_sending()
        } else {
            !self.flush.is_waiting() && now < self.open_block.wait_while_paused()
        }
    }

    /// Returns whether there was something that could be sent.
    #[inline]
    fn send_next(&mut self, now: Time, batch: &mut Batch, counters: &mut Counters) -> bool {
        let has_segment = self.queue.is_ready() && self.summary.has_credit_for(self.history.end());
        if !has_segment && !self.repairs.is_due() {
            self.flow.on_idle();
            return false;
        }
        if !self.flow.may_send(now) {
            return false;
        }
        if self.repairs.is_due() {
            self.send_repair(now, batch, counters);
        } else {
            self.send_segment(now, batch, counters);
        }
        true
    }

    fn send_repair(&mut self, now: Time, batch: &mut Batch, counters: &mut Counters) {
        let content = match self.repairs.pop(self.flow.next_frame()) {
            Some(Repair::Resend(segment)) => Content::Data(segment),
            Some(Repair::Parity { block, row }) => Content::Parity { block, row },
            None => return,
        };
        let is_sent = self.multicast(now, content, batch, counters);
        counters.frames_resent += u64::from(is_sent);
    }

    #[inline]
    fn send_segment(&mut self, now: Time, batch: &mut Batch, counters: &mut Counters) {
        let Some(segment) = self.queue.cut() else { return };
        let (number, len) = (self.history.end(), segment.payload.len());
        self.history.push(segment);
        if self.history.end().block() > number {
            self.open_block.on_filled(now);
        }
        if self.summary.acker.is_none() {
            // Every member gets the segment by unicast, but the rate cap still applies.
            return self.flow.charge_rate(now, len);
        }
        let content = if self.queue.is_ready() {
            Content::Data(number)
        } else {
            self.open_block.on_pause(now);
            Content::LastData(number)
        };
        self.multicast(now, content, batch, counters);
    }

    #[inline]
    fn multicast(
        &mut self,
        now: Time,
        content: Content,
        batch: &mut Batch,
        counters: &mut Counters,
    ) -> bool {
        let is_sent = self.flow.send(now, content, &self.history, batch);
        counters.frames_sent += u64::from(is_sent);
        is_sent
    }
}
