//! A group's frames: repairs first, then new segments, then a poll.

use super::repairs::Repair;
use super::{GroupFrame, Sender};
use crate::crypto::Payload;
use crate::group::MAX_SEGMENT_LEN;
use crate::group::wire::{GroupHead, Letter, PARITY_OVERHEAD};
use crate::sequence::SegmentNumber;
use crate::wire::{Flags, HEADER_LEN, Header, Kind, SliceHead, Writer};
use crate::{Batch, Nanos, Time};

/// What a frame costs a link besides itself: the Ethernet header, check, preamble and gap.
const LINK_OVERHEAD: usize = 38;
/// How much may wait in the session of a member that is served through it.
const FORWARDING_QUEUE_BYTES: usize = 1 << 20;
/// How many segments are cut in one go when no member needs them multicast.
const SEGMENTS_PER_TURN: usize = 256;

impl Sender {
    /// Returns whether there is more to do than one turn allows.
    pub(super) fn transmit(&mut self, now: Time, batch: &mut Batch) -> bool {
        let (end, frame) = (self.history.end(), self.sealer.next_number());
        let mut turns = 0..SEGMENTS_PER_TURN;
        while !batch.is_full() && turns.next().is_some() && self.send_next(now, batch) {}
        if self.history.end() > end || self.sealer.next_number() > frame {
            self.restart_polls(now);
        }
        let is_blocked = self.queue.is_ready() && self.history.end() >= self.survey.gate;
        if is_blocked && self.blocked_since == Time::NEVER {
            self.restart_polls(now);
        }
        self.blocked_since = if is_blocked { self.blocked_since.min(now) } else { Time::NEVER };

        if self.is_roll_call_due && !self.queue.is_ready() {
            (self.is_roll_call_due, self.poll_due) = (false, Some(GroupHead::ROLL_CALL));
            self.restart_polls(now);
            self.forward();
            let end = self.history.end();
            self.poke(|member| member.forwarding.is_some() && member.next < end);
        }
        if !batch.is_full()
            && let Some(kind) = self.poll_due.take()
            && self.survey.pacer.is_some()
        {
            let head = self.head(kind, self.history.end());
            self.emit(now, head, Content::Nothing, batch);
        }
        if self.survey.any_forwarded {
            self.forward();
        }
        batch.is_full() || turns.is_empty()
    }

    /// The room for payload in a segment, such that its block's parity fits a frame too.
    pub(super) fn slice_room(&self) -> usize {
        let overhead =
            HEADER_LEN + size_of::<GroupHead>() + PARITY_OVERHEAD + self.sealer.trailer_len();
        (self.survey.frame_size - overhead).min(MAX_SEGMENT_LEN) - SliceHead::WIRE_LEN
    }

    #[inline]
    fn send_next(&mut self, now: Time, batch: &mut Batch) -> bool {
        let (segment, frame) = (self.history.end(), self.sealer.next_number());
        let has_work =
            self.repairs.is_due() || (self.queue.is_ready() && segment < self.survey.gate);
        let opens_at = if has_work {
            self.flight.opens_at(frame).max(self.rate_cap.next())
        } else {
            Time::NEVER
        };
        self.paced_until = if opens_at > now { opens_at } else { Time::NEVER };
        if opens_at > now {
            return false;
        }
        if self.repairs.is_due() {
            let (head, content) = match self.repairs.pop(frame) {
                Some(Repair::Resend(segment)) => {
                    (self.head(GroupHead::DATA, segment), Content::Segment(segment))
                }
                Some(Repair::Parity { block, row }) => {
                    (self.head(GroupHead::PARITY, block), Content::Parity(block, row))
                }
                None => return true,
            };
            self.endpoint.counters_mut().frames_resent +=
                u64::from(self.emit(now, head, content, batch));
            return true;
        }
        let Some(cut) = self.queue.cut(self.slice_room()) else { return false };
        let len = cut.payload.len();
        self.history.push(cut);
        if self.history.end() == self.history.end().block() {
            (self.last_block_took, self.block_opened) = (now - self.block_opened, now);
        }
        if self.survey.pacer.is_none() {
            self.charge_rate(now, len);
            return true;
        }
        let kind = if self.queue.is_ready() { GroupHead::DATA } else { GroupHead::LAST_DATA };
        self.emit(now, self.head(kind, segment), Content::Segment(segment), batch);
        true
    }

    #[inline]
    fn head(&self, kind: u8, segment: SegmentNumber) -> GroupHead {
        let (pacer, report_interval) = (self.pacer_id.into(), self.survey.report_interval.into());
        GroupHead { kind, pacer, report_interval, segment: segment.wire().into() }
    }

    /// Returns false if the content is gone, or too long for a link whose MTU has been lowered.
    #[inline]
    fn emit(&mut self, now: Time, head: GroupHead, content: Content, batch: &mut Batch) -> bool {
        let room = batch.profile().max_frame
            - HEADER_LEN
            - size_of::<GroupHead>()
            - self.sealer.trailer_len();
        let mut out = Writer::body(batch.space());
        out.put(&head);
        let mut payload = Payload::NONE;
        match content {
            Content::Nothing => {}
            Content::Segment(number) => {
                let fits = |segment: &&super::queue::Segment| {
                    SliceHead::WIRE_LEN + segment.payload.len() <= room
                };
                let Some(segment) = self.history.get(number).filter(fits) else { return false };
                segment.head.write(&mut out);
                payload = Payload::Shared(&segment.payload, 0..segment.payload.len());
            }
            Content::Parity(block, row) => {
                let Some(len) = self.history.parity_len(block).filter(|len| *len < room) else {
                    return false;
                };
                out.put(&row);
                self.history.write_parity(block, row, out.reserve(len));
            }
        }
        let is_data = !matches!(content, Content::Nothing);
        // A poll is answered by the pacer only if the window waits for that.
        let is_tracked = is_data || self.flight.probe().has_fired();
        let ack_now = if is_data { self.is_time_to_prompt() } else { is_tracked };
        let (from, number, head_end) =
            (self.endpoint.port(), self.sealer.next_number(), out.position());
        let flags = Flags::SHARED_PORT | Flags::ACK_NOW.when(ack_now);
        let header = Header::new(Kind::Group, flags, from, self.destination.port, self.feed);
        let len = self.sealer.seal(header, head_end, payload, (from, self.destination), batch);
        self.endpoint.counters_mut().frames_sent += 1;
        if ack_now {
            self.last_prompt = number;
        }
        if is_tracked {
            self.flight.on_sent(now, batch, number, GroupFrame { is_data });
        }
        self.charge_rate(now, len);
        true
    }

    /// Whether the next frame should ask the pacer to answer at once. Each answer lets out a burst
    /// that fills the window, so without the spacing the bursts would only ever get shorter.
    #[inline]
    fn is_time_to_prompt(&self) -> bool {
        self.flight.needs_prompt_ack()
            && self.sealer.next_number() - self.last_prompt >= u64::from(self.flight.window() / 2)
    }

    #[inline]
    fn charge_rate(&mut self, now: Time, len: usize) {
        if let Some(bits_per_second) = self.max_rate {
            self.rate_cap.on_sent(
                now,
                Nanos::from_secs(8 * (len + LINK_OVERHEAD) as u64) / bits_per_second.get(),
            );
        }
    }

    /// Passes segments to the sessions of the members that multicast does not serve.
    fn forward(&mut self) {
        for (peer, member) in &mut self.members {
            let Some(forwarding) = &mut member.forwarding else { continue };
            forwarding.next = forwarding.next.max(member.next);
            while forwarding.next < member.limit
                && self.endpoint.queued_to(*peer) < FORWARDING_QUEUE_BYTES
                && let Some(segment) = self.history.get(forwarding.next)
            {
                let head = segment.head.to_bytes();
                Letter::Segment(forwarding.next.wire(), &head)
                    .write(&segment.payload, |parts| self.endpoint.send_letter(*peer, parts));
                forwarding.next = forwarding.next + 1;
            }
        }
    }
}

#[derive(Clone, Copy)]
enum Content {
    Nothing,
    Segment(SegmentNumber),
    Parity(SegmentNumber, u8),
}
