//! What a member receives from one sender.

use super::assembly::Assembly;
use super::reordering::Reordering;
use super::reporting::{Clock, Reporting};
use super::room::Room;
use super::window::{Window, columns};
use crate::crypto::{Opener, Secret};
use crate::group::wire::{Gap, GroupHead, Poke, Report, Start};
use crate::group::{BLOCK, MAX_SEGMENT_LEN};
use crate::receive::{ACK_DELAY, Chunk, ReceivedFrames};
use crate::sequence::{FrameNumber, MessageIndex, SegmentNumber};
use crate::wire::{
    Flags, FragmentHead, HEADER_LEN, MAX_DATAGRAM_LEN, Record, SessionId, Writer, take,
};
use crate::{Channel, DropReason, Endpoint, Frame, Nanos, Pool, Time};

/// While frames flow, the pacer answers by their count and not by the clock, on any link's speed.
const FLOWING_ACK_DELAY: Nanos = Nanos::from_millis(5);
/// No counter gets near this, so a start beyond it is false.
const LARGEST_START: u64 = 1 << 62;

/// Where whole chunks go.
pub(super) struct Sink<'a, F> {
    pub pool: &'a Pool,
    pub deliver: F,
}

/// What a member brings to each of its feeds.
#[derive(Clone, Copy, Debug)]
pub(super) struct Terms {
    is_keyed: bool,
    max_message: usize,
    max_frame: usize,
}

impl Terms {
    pub fn of(endpoint: &Endpoint) -> Self {
        Self {
            is_keyed: endpoint.settings().key.is_some(),
            max_message: endpoint.settings().max_message,
            max_frame: endpoint.links().last().map_or(usize::MAX, |link| link.max_frame),
        }
    }
}

#[derive(Debug)]
pub(super) struct Feed {
    pub id: SessionId,
    member: u16,
    opener: Opener,
    arrivals: ReceivedFrames,
    /// Frames below this have either arrived or been lost.
    horizon: FrameNumber,
    room: Room,
    window: Window,
    assembly: Assembly,
    reporting: Reporting,
    reordering: Reordering,
    /// More frames follow the last one at once, and will show whether the newest gaps are losses.
    is_flowing: bool,
    is_pacer: bool,
    /// The sender has asked for an answer at once, and may soon again until this frame.
    hurried_until: FrameNumber,
    /// One past the highest segment that is known to have been sent, and that has come by multicast.
    end: SegmentNumber,
    heard: SegmentNumber,
}

impl Feed {
    pub fn new(start: &Start, terms: Terms) -> Result<Self, DropReason> {
        let (frame, segment) = (FrameNumber(start.frame.get()), SegmentNumber(start.segment.get()));
        if !(FrameNumber::FIRST.0..LARGEST_START).contains(&frame.0)
            || !(SegmentNumber::FIRST.0..LARGEST_START).contains(&segment.0)
            || start.message.get() >= LARGEST_START
        {
            return Err(DropReason::Violation);
        }
        Ok(Self {
            id: SessionId(start.feed.get()),
            member: start.member.get(),
            opener: Opener::starting_at(frame, terms.is_keyed.then(|| Secret::new(start.secret))),
            arrivals: ReceivedFrames::new(frame),
            horizon: frame,
            room: Room::new(segment, terms.max_frame),
            window: Window::new(segment),
            assembly: Assembly::new(MessageIndex::of(start.message.get()), terms.max_message),
            reporting: Reporting::new(start.member.get()),
            reordering: Reordering::NONE,
            is_flowing: false,
            is_pacer: false,
            hurried_until: frame,
            end: segment,
            heard: segment,
        })
    }

    /// The recent share of multicast frames that were lost.
    pub fn loss(&self) -> f64 {
        self.reporting.loss()
    }

    /// The pacer has none while the sender's window waits for its answers.
    pub fn unhurried_bytes(&self) -> u64 {
        if self.is_pacer && self.horizon < self.hurried_until {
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
        let is_data = !matches!(head.kind, GroupHead::POLL | GroupHead::ROLL_CALL);
        self.arrivals.record(now - frame.waited, number);
        self.reporting.on_frame(head.report_interval.get(), (number + 1) - self.horizon);
        self.room.set_report_interval(head.report_interval.get());
        self.reordering.on_frame(number, self.horizon);
        if number >= self.horizon {
            self.horizon = number + 1;
            self.is_flowing = matches!(head.kind, GroupHead::DATA | GroupHead::PARITY);
        }
        self.is_pacer = head.pacer == self.member;
        if ack_now {
            self.hurried_until = number + BLOCK;
        }
        if self.is_pacer && (is_data || ack_now) {
            let more_will_come = matches!(head.kind, GroupHead::DATA | GroupHead::PARITY);
            let delay = if more_will_come { FLOWING_ACK_DELAY } else { ACK_DELAY };
            self.arrivals.owe_ack(now, number, if ack_now { Nanos::ZERO } else { delay });
        } else if !self.is_pacer {
            self.reporting.on_count(now, Clock::Frames, number.0);
        }
        match head.kind {
            GroupHead::DATA | GroupHead::LAST_DATA => {
                self.heard = self.heard.max(segment + 1);
                self.on_segment(segment, body, sink)?;
                if head.kind == GroupHead::LAST_DATA && self.has_gap() {
                    self.reporting.on_lone_gap(now);
                }
            }
            GroupHead::PARITY if segment == segment.block() => {
                let row = *take(&mut body)?;
                self.end = self.end.max(segment + BLOCK);
                if segment < self.room.limit() && body.len() <= MAX_SEGMENT_LEN + size_of::<u16>() {
                    let mended = self.window.add_parity(segment, row, body)?;
                    self.pass_on(segment, mended, sink)?;
                }
            }
            GroupHead::POLL | GroupHead::ROLL_CALL => {
                self.end = self.end.max(segment);
                if head.kind == GroupHead::ROLL_CALL || self.has_gap() {
                    self.reporting.on_poll(now);
                }
            }
            _ => return Err(DropReason::Malformed),
        }
        Ok(())
    }

    /// A segment has come over the session.
    pub fn on_forwarded(
        &mut self,
        now: Time,
        wire_number: u32,
        bytes: &[u8],
        sink: &mut Sink<'_, impl FnMut(MessageIndex, Chunk)>,
    ) -> Result<(), DropReason> {
        let (segment, had_gap) = (self.end.expand(wire_number), self.has_gap());
        self.reporting.on_count(now, Clock::Forwarded, segment.0);
        self.on_segment(segment, bytes, sink)?;
        // A poke can overtake the segments that it asks about, so its answer is completed now.
        if had_gap && !self.has_gap() {
            self.reporting.by(now);
        }
        Ok(())
    }

    pub fn on_poke(&mut self, now: Time, poke: &Poke) {
        let horizon = self.horizon.expand(poke.frame.get());
        self.reporting.on_missed(horizon - self.horizon);
        self.is_flowing = false;
        self.horizon = self.horizon.max(horizon);
        self.end = self.end.max(self.end.expand(poke.segment.get()));
        self.reporting.by(now);
    }

    /// The application has read a chunk. Returns whether that calls for a report.
    #[inline]
    pub fn on_consumed(&mut self, len: u32) -> bool {
        self.room.on_consumed(len);
        let is_due = self.room.is_worth_reporting(self.window.next(), self.end);
        if is_due {
            self.reporting.by(Time(0));
        }
        is_due
    }

    pub fn report_due(&self) -> Time {
        self.reporting.due().min(self.arrivals.ack_due())
    }

    pub fn report(&mut self, now: Time, send: impl FnOnce(&[u8])) {
        self.room.raise_limit(self.window.next());
        let has_ack = self.is_pacer;
        let mut buffer = [0; HEADER_LEN + MAX_DATAGRAM_LEN];
        let mut out = Writer::body(&mut buffer);
        out.put(&Report {
            member: self.member.into(),
            flags: (u8::from(has_ack) * Report::HAS_ACK)
                | (u8::from(self.reporting.hears_nothing()) * Report::HEARS_NOTHING),
            next: self.window.next().wire().into(),
            limit: self.room.limit().wire().into(),
            heard: self.heard.wire().into(),
            horizon: self.horizon.wire().into(),
            loss: ((self.reporting.on_report(now) * f64::from(u16::MAX)) as u16).into(),
            unread_bytes: u32::try_from(self.room.overdue_bytes()).unwrap_or(u32::MAX).into(),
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
        self.end.min(self.room.limit())
    }

    #[inline]
    fn on_segment(
        &mut self,
        number: SegmentNumber,
        bytes: &[u8],
        sink: &mut Sink<'_, impl FnMut(MessageIndex, Chunk)>,
    ) -> Result<(), DropReason> {
        self.end = self.end.max(number + 1);
        if !self.room.takes(number, self.window.next()) {
            return Err(DropReason::NoRoom);
        }
        if bytes.len() > MAX_SEGMENT_LEN {
            return Err(DropReason::Violation);
        }
        let news = self.window.add_segment(number, bytes)?;
        self.pass_on(number.block(), news, sink)
    }

    /// Assembles the new segments of a block that are unordered, and then whatever is next in order.
    #[inline]
    fn pass_on(
        &mut self,
        block: SegmentNumber,
        news: u64,
        sink: &mut Sink<'_, impl FnMut(MessageIndex, Chunk)>,
    ) -> Result<(), DropReason> {
        for column in columns(news) {
            self.assemble(block + column.into(), true, sink)?;
        }
        while self.assemble(self.window.next(), false, sink)? {
            self.window.advance();
        }
        Ok(())
    }

    /// Assembles a segment if it is of the given order. Returns whether it has come at all.
    #[inline]
    fn assemble(
        &mut self,
        number: SegmentNumber,
        unordered: bool,
        sink: &mut Sink<'_, impl FnMut(MessageIndex, Chunk)>,
    ) -> Result<bool, DropReason> {
        let Some(segment) = self.window.get(number) else { return Ok(false) };
        let (head, bytes) = fragment_in(segment)?;
        if (head.channel == Channel::UNORDERED) == unordered
            && let Some((index, chunk)) =
                self.assembly.add(&head, bytes, self.room.window_bytes(), sink.pool)?
        {
            self.room.on_delivered(head.len);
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
