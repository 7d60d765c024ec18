//! What a sender knows about one member.

use std::mem;
use std::ops::Range;

use super::history::History;
use crate::group::limits::INITIAL_CREDIT;
use crate::group::wire::{Gap, Report, Start};
use crate::sequence::{FrameNumber, SegmentNumber};
use crate::{Addr, Nanos, PeerId, Time};

/// A member that answers, but gets no further for this long and over this many round trips,
/// cannot hear multicast or its long frames.
const STALL: Nanos = Nanos::from_millis(40);
const STALL_ROUND_TRIPS: u32 = 8;
/// Multicast serves a member again once it has heard this many segments with little more loss
/// than the acker.
const SEGMENTS_TO_RETURN: u64 = 512;
const LOSS_TO_RETURN: f64 = 0.05;

/// A member as an observer sees it.
#[derive(Clone, Debug, PartialEq)]
pub struct MemberStats {
    /// The name that it gave.
    pub name: String,
    /// Its own port.
    pub addr: Addr,
    /// The indexes of the messages that it has confirmed, from its first on.
    pub messages: Range<u64>,
    /// How much of what was accepted its application had yet to read, as of its last report.
    pub lag_bytes: u64,
    /// The recent share of multicast frames that it lost.
    pub loss: f64,
    /// Whether it gets the data over its session.
    pub by_unicast: bool,
}

/// The sending of segments over a member's session.
#[derive(Clone, Copy, Debug)]
struct UnicastFallback {
    next: SegmentNumber,
    /// Where the group was when it began; none for a member that multicast can never reach.
    since: Option<SegmentNumber>,
}

#[derive(Debug)]
pub(super) struct Member {
    peer: PeerId,
    id: u16,
    name: String,
    addr: Addr,
    /// The first segment that is meant for it.
    start: SegmentNumber,
    /// The indexes of the messages that it has confirmed.
    messages: Range<u64>,
    // As in its last `Report`.
    next: SegmentNumber,
    limit: SegmentNumber,
    frame_end: FrameNumber,
    loss: f64,
    unread_bytes: u64,
    has_gaps: bool,
    /// How many rows it holds for its first gap.
    parity_rows: u8,
    last_report: Time,
    unicast: Option<UnicastFallback>,
    /// It has kept a dropping sender waiting for too long, so that sender now ignores its credit.
    has_stalled_group: bool,
    multicast_end: SegmentNumber,
    lacks_multicast: bool,
    hears_udp: bool,
    /// Multicast has failed it before, so its word on UDP no longer counts.
    has_fallen_back: bool,
    /// The highest segment that had been sent when it last reported, less what was on its way.
    reached: SegmentNumber,
    /// How many frames are on their way to it when it reports, smoothed.
    backlog: f64,
    last_progress: Time,
    /// The round trips since `last_progress` in which it had gaps.
    stalled_round_trips: u32,
    /// The present round trip ends when it reports a frame past this one.
    round_trip_ends: FrameNumber,
}

impl Member {
    pub fn new(now: Time, peer: PeerId, name: String, addr: Addr, first: &Start) -> Self {
        let (start, frame) = (SegmentNumber(first.segment.get()), FrameNumber(first.frame.get()));
        Self {
            peer,
            id: first.member.get(),
            name,
            addr,
            start,
            messages: first.message.get()..first.message.get(),
            next: start,
            limit: start + INITIAL_CREDIT,
            frame_end: frame,
            loss: 0.0,
            unread_bytes: 0,
            has_gaps: false,
            parity_rows: 0,
            last_report: now,
            unicast: None,
            has_stalled_group: false,
            multicast_end: start,
            lacks_multicast: false,
            hears_udp: false,
            has_fallen_back: false,
            reached: start,
            backlog: 0.0,
            last_progress: now,
            stalled_round_trips: 0,
            round_trip_ends: frame,
        }
    }

    pub fn peer(&self) -> PeerId {
        self.peer
    }

    pub fn id(&self) -> u16 {
        self.id
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn addr(&self) -> Addr {
        self.addr
    }

    pub fn start(&self) -> SegmentNumber {
        self.start
    }

    pub fn messages(&self) -> Range<u64> {
        self.messages.clone()
    }

    /// Whether the message with this index is meant for it, and it has yet to confirm that.
    pub fn lacks(&self, index: u64) -> bool {
        index >= self.messages.end
    }

    /// Works out from its last report which messages it has.
    pub fn confirm_messages(&mut self, history: &History) {
        if let Some(last) = history.get(self.next - 1) {
            self.messages.end = self.messages.end.max(last.completes);
        }
    }

    /// It has every segment below this.
    pub fn next(&self) -> SegmentNumber {
        self.next
    }

    pub fn frame_end(&self) -> FrameNumber {
        self.frame_end
    }

    pub fn loss(&self) -> f64 {
        self.loss
    }

    pub fn has_gaps(&self) -> bool {
        self.has_gaps
    }

    pub fn last_report(&self) -> Time {
        self.last_report
    }

    pub fn has_stalled_group(&self) -> bool {
        self.has_stalled_group
    }

    pub fn is_unicast(&self) -> bool {
        self.unicast.is_some()
    }

    /// The first segment that has not been sent to it by unicast, if it is served that way.
    pub fn unicast_end(&self) -> Option<SegmentNumber> {
        self.unicast.map(|unicast| unicast.next)
    }

    /// Offers `send` the segments that it is owed by unicast and has credit for, until one is refused.
    pub fn send_unicast(&mut self, mut send: impl FnMut(SegmentNumber) -> bool) {
        let Some(unicast) = &mut self.unicast else { return };
        unicast.next = unicast.next.max(self.next);
        while unicast.next < self.limit && send(unicast.next) {
            unicast.next = unicast.next + 1;
        }
    }

    /// The group has waited too long for credit to send segment `end`.
    pub fn on_group_stalled(&mut self, end: SegmentNumber) {
        self.has_stalled_group |= self.limit <= end;
    }

    /// Takes in a report, unless it is impossible or older than the last.
    /// `end` and `frame` are the first segment and frame that have not been sent.
    pub fn on_report(
        &mut self,
        now: Time,
        report: &Report,
        gaps: &[Gap],
        (end, frame): (SegmentNumber, FrameNumber),
    ) -> bool {
        let (next, frame_end) =
            (end.expand(report.next.get()), frame.expand(report.frame_end.get()));
        if report.member != self.id
            || !(self.next..=end).contains(&next)
            || !(self.frame_end..=frame).contains(&frame_end)
        {
            return false;
        }
        let (has_gaps, rows) = (!gaps.is_empty(), gaps.first().map_or(0, |gap| gap.parity_rows));
        // On a slow link a block's rows take long to come, and `next` moves only with the last.
        let has_more_rows = rows > mem::replace(&mut self.parity_rows, rows);
        if next > self.next || has_more_rows || !has_gaps || !self.has_gaps {
            (self.last_progress, self.stalled_round_trips, self.round_trip_ends) = (now, 0, frame);
        } else if frame_end > self.round_trip_ends {
            (self.stalled_round_trips, self.round_trip_ends) =
                (self.stalled_round_trips + 1, frame);
        }
        let limit = end.expand(report.limit.get());
        self.has_stalled_group &= limit <= end;
        (self.next, self.frame_end, self.limit) = (next, frame_end, self.limit.max(limit));
        self.lacks_multicast = report.flags & Report::NO_MULTICAST != 0;
        self.hears_udp |= report.flags & Report::HEARS_UDP != 0;
        (self.multicast_end, self.reached) =
            (end.expand(report.multicast_end.get()), end - (frame - frame_end).min(end - next));
        self.loss = f64::from(report.loss.get()) / f64::from(u16::MAX);
        self.backlog += ((frame - frame_end) as f64 - self.backlog) / 8.0;
        (self.unread_bytes, self.has_gaps, self.last_report) =
            (report.unread_bytes.get().into(), has_gaps, now);
        true
    }

    /// How many bytes of the group's its application has read.
    pub fn bytes_read(&self, history: &History) -> u64 {
        history.bytes_before(self.next).saturating_sub(self.unread_bytes)
    }

    /// The first segment that would overfill its memory or its link's queue.
    /// `allowance` is how many may be sent beyond those that had reached it when it last reported.
    pub fn send_limit(&self, allowance: u64) -> SegmentNumber {
        match self.unicast {
            Some(_) => self.limit,
            None => self.limit.min(self.reached + allowance),
        }
    }

    /// How badly it copes with the present rate: its loss, plus 1/20 for each window of frames that
    /// is queued on the way to it. PGMCC ranks members by a model of TCP's throughput instead.
    pub fn congestion_score(&self, window: u32) -> f64 {
        self.loss + self.backlog / f64::from(window) / 20.0
    }

    /// Whether it misses data and reports that no multicast reaches it.
    pub fn seems_cut_off(&self) -> bool {
        self.has_gaps && self.lacks_multicast && self.unicast.is_none()
    }

    pub fn hears_udp(&self) -> bool {
        self.hears_udp && !self.has_fallen_back
    }

    /// Whether multicast has failed to bring it any further for a long time.
    pub fn needs_unicast(&self, now: Time) -> bool {
        self.stalled_round_trips >= STALL_ROUND_TRIPS && now - self.last_progress >= STALL
    }

    pub fn can_return_to_multicast(&self, acker_loss: f64) -> bool {
        let since = self.unicast.and_then(|unicast| unicast.since);
        self.loss < acker_loss + LOSS_TO_RETURN
            && since.is_some_and(|since| {
                self.next > since && self.multicast_end - since >= SEGMENTS_TO_RETURN
            })
    }

    /// `since` is the next new segment, or none if the member is on another link.
    pub fn start_unicast(&mut self, since: Option<SegmentNumber>) {
        self.unicast = Some(UnicastFallback { next: self.next, since });
        self.has_fallen_back |= since.is_some();
    }

    pub fn stop_unicast(&mut self) {
        (self.unicast, self.stalled_round_trips) = (None, 0);
    }
}
