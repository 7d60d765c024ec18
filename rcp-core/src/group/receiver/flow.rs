//! A member's end of one sender's multicast flow: frames in, messages and reports out.

use std::mem;

use super::assembly::Assembly;
use super::credit::Credit;
use super::reordering::Reordering;
use super::report_timer::{Counter, ReportTimer};
use super::window::ReceiveWindow;
use crate::crypto::{Opener, Secret};
use crate::group::block::{BLOCK, InBlock, columns};
use crate::group::limits::MAX_SEGMENT_LEN;
use crate::group::sessions::Sessions;
use crate::group::wire::{Gap, GroupHead, Report, Start, UnicastPoll};
use crate::limits::ACK_DELAY;
use crate::path::ReceivedFrames;
use crate::receive::Chunk;
use crate::sequence::{FrameNumber, MessageIndex, SegmentNumber};
use crate::wire::{
    Flags, FragmentHead, HEADER_LEN, MAX_DATAGRAM_LEN, Record, SessionId, Writer, take,
};
use crate::{Channel, DropReason, Frame, Nanos, Pool, Time};

/// While more frames are coming, the acker's delay is so long that it acknowledges by their count
/// even on a slow link.
const FLOWING_ACK_DELAY: Nanos = Nanos::from_millis(5);
/// No counter gets near this, so a start beyond it is invalid.
const LARGEST_START: u64 = 1 << 62;

/// Where whole chunks go.
pub(super) struct Sink<'a, F> {
    pub pool: &'a Pool,
    pub deliver: F,
}

/// The member's own settings, which apply to each of its flows.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    is_keyed: bool,
    max_message: usize,
    max_frame: usize,
}

impl Limits {
    pub fn of(sessions: &Sessions) -> Self {
        Self {
            is_keyed: sessions.endpoint().settings().key.is_some(),
            max_message: sessions.endpoint().settings().max_message,
            max_frame: sessions.endpoint().links().last().map_or(usize::MAX, |link| link.max_frame),
        }
    }
}

/// When a segment may be assembled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Order {
    Any,
    InSequence,
}

impl Order {
    fn of(channel: Channel) -> Self {
        if channel == Channel::UNORDERED { Self::Any } else { Self::InSequence }
    }
}

#[derive(Debug)]
pub(super) struct ReceiveFlow {
    id: SessionId,
    member: u16,
    opener: Opener,
    arrivals: ReceivedFrames,
    /// One past the highest frame that is known to have been sent.
    frame_end: FrameNumber,
    credit: Credit,
    window: ReceiveWindow,
    assembly: Assembly,
    reports: ReportTimer,
    reordering: Reordering,
    /// More frames follow the last one at once, and will show whether the newest gaps are losses.
    is_flowing: bool,
    is_acker: bool,
    /// The sender has asked for an immediate acknowledgement. Until this frame, it may well again.
    ack_requests_until: FrameNumber,
    /// One past the highest segment that is known to have been sent.
    end: SegmentNumber,
    /// One past the highest segment that has come by multicast.
    multicast_end: SegmentNumber,
    hears_udp: bool,
    /// A unicast poll that has yet to be acted on.
    poll: Option<(Time, UnicastPoll)>,
}

impl ReceiveFlow {
    pub fn new(start: &Start, limits: Limits) -> Result<Self, DropReason> {
        let (frame, segment) = (FrameNumber(start.frame.get()), SegmentNumber(start.segment.get()));
        if !(FrameNumber::FIRST.0..LARGEST_START).contains(&frame.0)
            || !(SegmentNumber::FIRST.0..LARGEST_START).contains(&segment.0)
            || start.message.get() >= LARGEST_START
        {
            return Err(DropReason::Violation);
        }
        Ok(Self {
            id: SessionId(start.flow_id.get()),
            member: start.member.get(),
            opener: Opener::new(limits.is_keyed.then(|| Secret::new(start.secret))),
            arrivals: ReceivedFrames::new(frame),
            frame_end: frame,
            credit: Credit::new(segment, limits.max_frame),
            window: ReceiveWindow::new(segment),
            assembly: Assembly::new(MessageIndex::of(start.message.get()), limits.max_message),
            reports: ReportTimer::new(start.member.get()),
            reordering: Reordering::NONE,
            is_flowing: false,
            is_acker: false,
            ack_requests_until: frame,
            end: segment,
            multicast_end: segment,
            hears_udp: false,
            poll: None,
        })
    }

    #[inline]
    pub fn id(&self) -> SessionId {
        self.id
    }

    /// The recent share of multicast frames that were lost.
    pub fn loss(&self) -> f64 {
        self.reports.loss()
    }

    /// The length of the messages that have begun to arrive, unless the sender's window is waiting
    /// for this member's acknowledgements.
    pub fn unhurried_bytes(&self) -> u64 {
        if self.is_acker && self.frame_end < self.ack_requests_until {
            0
        } else {
            self.assembly.partial_bytes()
        }
    }

    #[inline]
    pub fn on_frame(
        &mut self,
        now: Time,
        frame: &Frame<'_>,
        scratch: &mut Vec<u8>,
        sink: &mut Sink<'_, impl FnMut(MessageIndex, Chunk)>,
    ) -> Result<(), DropReason> {
        let number = self.arrivals.check(frame.header.number.get())?;
        let mut body = self.opener.open(frame, number, scratch)?;
        let head: &GroupHead = take(&mut body)?;
        let (segment, ack_now) =
            (self.end.expand(head.segment.get()), frame.header.flags.has(Flags::ACK_NOW));
        let is_data = !matches!(head.kind, GroupHead::POLL | GroupHead::POLL_ALL);
        let more_will_come = matches!(head.kind, GroupHead::DATA | GroupHead::PARITY);
        self.arrivals.record(now - frame.waited, number);
        self.reports.on_frame(head.report_interval.get(), (number + 1) - self.frame_end);
        self.credit.set_report_interval(head.report_interval.get());
        self.reordering.on_frame(number, self.frame_end);
        if number >= self.frame_end {
            self.frame_end = number + 1;
            self.is_flowing = more_will_come;
        }
        self.is_acker = head.acker == self.member;
        if ack_now {
            self.ack_requests_until = number + BLOCK;
        }
        if self.is_acker && (is_data || ack_now) {
            let delay = if more_will_come { FLOWING_ACK_DELAY } else { ACK_DELAY };
            self.arrivals.owe_ack(now, number, if ack_now { Nanos::ZERO } else { delay });
        } else if !self.is_acker {
            self.reports.on_count(now, Counter::Frames, number.0);
        }
        match head.kind {
            GroupHead::DATA | GroupHead::LAST_DATA => {
                self.multicast_end = self.multicast_end.max(segment + 1);
                self.on_segment(segment, body, sink)?;
                if head.kind == GroupHead::LAST_DATA && self.has_gap() {
                    self.reports.on_tail_gap(now);
                }
            }
            GroupHead::PARITY if segment == segment.block() => {
                let row = *take(&mut body)?;
                self.end = self.end.max(segment + BLOCK);
                if segment < self.credit.limit() && body.len() <= MAX_SEGMENT_LEN + size_of::<u16>()
                {
                    let repaired = self.window.add_parity(segment, row, body)?;
                    self.deliver(segment, repaired, sink)?;
                }
            }
            GroupHead::POLL | GroupHead::POLL_ALL => {
                self.end = self.end.max(segment);
                if head.kind == GroupHead::POLL_ALL || self.has_gap() {
                    self.reports.on_poll(now);
                }
            }
            _ => return Err(DropReason::Malformed),
        }
        Ok(())
    }

    /// A segment has come over the session.
    pub fn on_unicast_segment(
        &mut self,
        now: Time,
        wire_number: u32,
        bytes: &[u8],
        sink: &mut Sink<'_, impl FnMut(MessageIndex, Chunk)>,
    ) -> Result<(), DropReason> {
        let (segment, had_gap) = (self.end.expand(wire_number), self.has_gap());
        self.reports.on_count(now, Counter::UnicastSegments, segment.0);
        self.on_segment(segment, bytes, sink)?;
        // A unicast poll can overtake the segments that it asks about. The gap that was reported
        // then has closed, and the sender is waiting to hear so.
        if had_gap && !self.has_gap() {
            self.reports.schedule(now);
        }
        Ok(())
    }

    /// The sender has announced itself on a UDP link that would suit its data.
    pub fn on_heard_by_udp(&mut self, now: Time) {
        if !mem::replace(&mut self.hears_udp, true) {
            self.reports.on_poll(now);
        }
    }

    /// A poll may have overtaken frames that wait on another link. So it is left to the timer,
    /// which a driver runs once it has read what had come.
    pub fn on_unicast_poll(&mut self, now: Time, poll: &UnicastPoll) {
        self.poll = Some((self.poll.map_or(now, |(since, _)| since), *poll));
    }

    pub fn deadline(&self) -> Time {
        self.poll.map_or(Time::NEVER, |(since, _)| since).min(self.report_due())
    }

    pub fn on_timeout(&mut self, now: Time) {
        let Some((_, poll)) = self.poll.take() else { return };
        let frame_end = self.frame_end.expand(poll.frame.get());
        self.reports.on_missed(frame_end - self.frame_end);
        self.is_flowing = false;
        self.frame_end = self.frame_end.max(frame_end);
        self.end = self.end.max(self.end.expand(poll.segment.get()));
        self.reports.schedule(now);
    }

    /// The application has read a chunk. Returns whether that calls for a report.
    #[inline]
    pub fn on_consumed(&mut self, len: u32) -> bool {
        self.credit.on_consumed(len);
        let is_due = self.credit.is_worth_reporting(self.window.next(), self.end);
        if is_due {
            self.reports.schedule(Time(0));
        }
        is_due
    }

    pub fn report_due(&self) -> Time {
        self.reports.due().min(self.arrivals.ack_due())
    }

    pub fn report(&mut self, now: Time, send: impl FnOnce(&[u8])) {
        self.credit.raise_limit(self.window.next());
        let has_ack = self.is_acker;
        let mut buffer = [0; HEADER_LEN + MAX_DATAGRAM_LEN];
        let mut out = Writer::body(&mut buffer);
        out.put(&Report {
            member: self.member.into(),
            flags: (u8::from(has_ack) * Report::HAS_ACK)
                | (u8::from(self.reports.lacks_multicast()) * Report::NO_MULTICAST)
                | (u8::from(self.hears_udp) * Report::HEARS_UDP),
            next: self.window.next().wire().into(),
            limit: self.credit.limit().wire().into(),
            multicast_end: self.multicast_end.wire().into(),
            frame_end: self.frame_end.wire().into(),
            loss: ((self.reports.on_report(now) * f64::from(u16::MAX)) as u16).into(),
            unread_bytes: u32::try_from(self.credit.overdue_bytes()).unwrap_or(u32::MAX).into(),
        });
        if has_ack {
            self.arrivals.write_ack(now, 0, &mut out);
        }
        self.arrivals.on_ack_sent();
        let most_gaps = (HEADER_LEN + MAX_DATAGRAM_LEN - out.position()) / size_of::<Gap>();
        let unsettled = if self.is_flowing { self.reordering.distance() } else { 0 };
        let settled_end = self.wanted_end().min(self.end - unsettled);
        self.window.gaps(settled_end).take(most_gaps).for_each(|gap| out.put(&gap));
        let end = out.position();
        send(&buffer[HEADER_LEN..end]);
    }

    fn has_gap(&self) -> bool {
        self.window.next() < self.wanted_end()
    }

    /// One past the highest segment that has been sent, and that there is room for.
    fn wanted_end(&self) -> SegmentNumber {
        self.end.min(self.credit.limit())
    }

    #[inline]
    fn on_segment(
        &mut self,
        number: SegmentNumber,
        bytes: &[u8],
        sink: &mut Sink<'_, impl FnMut(MessageIndex, Chunk)>,
    ) -> Result<(), DropReason> {
        self.end = self.end.max(number + 1);
        if !self.credit.takes(number, self.window.next()) {
            return Err(DropReason::NoRoom);
        }
        if bytes.len() > MAX_SEGMENT_LEN {
            return Err(DropReason::Violation);
        }
        let new_columns = self.window.add_segment(number, bytes)?;
        self.deliver(number.block(), new_columns, sink)
    }

    /// Assembles the new segments of a block that are unordered, and then whatever is next in order.
    #[inline]
    fn deliver(
        &mut self,
        block: SegmentNumber,
        new_columns: u64,
        sink: &mut Sink<'_, impl FnMut(MessageIndex, Chunk)>,
    ) -> Result<(), DropReason> {
        for column in columns(new_columns) {
            self.assemble(block + column.into(), Order::Any, sink)?;
        }
        while self.assemble(self.window.next(), Order::InSequence, sink)? {
            self.window.advance();
        }
        Ok(())
    }

    /// Assembles a segment if it is of the given order. Returns whether it has come at all.
    #[inline]
    fn assemble(
        &mut self,
        number: SegmentNumber,
        order: Order,
        sink: &mut Sink<'_, impl FnMut(MessageIndex, Chunk)>,
    ) -> Result<bool, DropReason> {
        let Some(segment) = self.window.get(number) else { return Ok(false) };
        let (head, bytes) = fragment_in(segment)?;
        if Order::of(head.channel) == order
            && let Some((index, chunk)) =
                self.assembly.add(&head, bytes, self.credit.window_bytes(), sink.pool)?
        {
            self.credit.on_delivered(head.len);
            (sink.deliver)(index, chunk);
        }
        Ok(true)
    }
}

#[inline]
fn fragment_in(segment: &[u8]) -> Result<(FragmentHead, &[u8]), DropReason> {
    match Record::parse(segment) {
        Ok(Some(Record::Fragment(head, bytes))) => Ok((head, bytes)),
        _ => Err(DropReason::Violation),
    }
}
