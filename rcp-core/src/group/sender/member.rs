//! What a sender knows about one member.

use std::mem;

use super::history::History;
use crate::group::FIRST_ALLOWANCE;
use crate::group::wire::{Gap, Report, Start};
use crate::sequence::{FrameNumber, SegmentNumber};
use crate::{Addr, Nanos, PeerId, Time};

/// A member that answers, but gets no further for this long and over this many round trips,
/// cannot hear multicast or its long frames.
const STALL: Nanos = Nanos::from_millis(40);
const FRUITLESS_ROUND_TRIPS: u32 = 8;
/// Multicast serves a member again once it has heard this many segments with little more loss
/// than the pacer.
const SEGMENTS_TO_RETURN: u64 = 512;
const LOSS_TO_RETURN: f64 = 0.05;

/// A member as an observer sees it.
#[derive(Clone, Debug, PartialEq)]
pub struct MemberStats {
    /// The name that it gave.
    pub name: String,
    /// Its own port.
    pub addr: Addr,
    /// How much of what was accepted its application had yet to read, as of its last report.
    pub lag_bytes: u64,
    /// The recent share of multicast frames that it lost.
    pub loss: f64,
    /// Whether it gets the data over its session.
    pub by_unicast: bool,
}

/// The sending of segments over a member's session.
#[derive(Clone, Copy, Debug)]
pub(super) struct Forwarding {
    pub next: SegmentNumber,
    /// Where the group was when it began; none for a member that multicast can never reach.
    since: Option<SegmentNumber>,
}

#[derive(Debug)]
pub(super) struct Member {
    pub peer: PeerId,
    pub id: u16,
    pub name: String,
    pub addr: Addr,
    /// The first segment that is meant for it.
    pub start: SegmentNumber,
    // As in its last `Report`.
    pub next: SegmentNumber,
    pub limit: SegmentNumber,
    pub horizon: FrameNumber,
    pub loss: f64,
    unread_bytes: u64,
    pub has_gaps: bool,
    /// How many rows it holds for its first gap.
    parity_rows: u8,
    pub last_report: Time,
    pub forwarding: Option<Forwarding>,
    /// It has kept a dropping sender waiting, which no longer does.
    pub is_passed_over: bool,
    heard: SegmentNumber,
    hears_nothing: bool,
    /// The highest segment that had been sent when it last reported, less what was on its way.
    reached: SegmentNumber,
    /// How many frames are on their way to it when it reports, smoothed.
    backlog: f64,
    last_progress: Time,
    /// Round trips since then in which it had gaps, and the frame that ends the present one.
    fruitless: u32,
    round_trip_ends: FrameNumber,
}

impl Member {
    pub fn new(now: Time, peer: PeerId, name: String, addr: Addr, letter: &Start) -> Self {
        let (start, frame) = (SegmentNumber(letter.segment.get()), FrameNumber(letter.frame.get()));
        Self {
            peer,
            id: letter.member.get(),
            name,
            addr,
            start,
            next: start,
            limit: start + FIRST_ALLOWANCE,
            horizon: frame,
            loss: 0.0,
            unread_bytes: 0,
            has_gaps: false,
            parity_rows: 0,
            last_report: now,
            forwarding: None,
            is_passed_over: false,
            heard: start,
            hears_nothing: false,
            reached: start,
            backlog: 0.0,
            last_progress: now,
            fruitless: 0,
            round_trip_ends: frame,
        }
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
        let (next, horizon) = (end.expand(report.next.get()), frame.expand(report.horizon.get()));
        if report.member != self.id
            || !(self.next..=end).contains(&next)
            || !(self.horizon..=frame).contains(&horizon)
        {
            return false;
        }
        let (has_gaps, rows) = (!gaps.is_empty(), gaps.first().map_or(0, |gap| gap.parity_rows));
        // On a slow link a block's rows take long to come, and `next` moves only with the last.
        let has_more_rows = rows > mem::replace(&mut self.parity_rows, rows);
        if next > self.next || has_more_rows || !has_gaps || !self.has_gaps {
            (self.last_progress, self.fruitless, self.round_trip_ends) = (now, 0, frame);
        } else if horizon > self.round_trip_ends {
            (self.fruitless, self.round_trip_ends) = (self.fruitless + 1, frame);
        }
        let limit = end.expand(report.limit.get());
        self.is_passed_over &= limit <= end;
        (self.next, self.horizon, self.limit) = (next, horizon, self.limit.max(limit));
        self.hears_nothing = report.flags & Report::HEARS_NOTHING != 0;
        (self.heard, self.reached) =
            (end.expand(report.heard.get()), end - (frame - horizon).min(end - next));
        self.loss = f64::from(report.loss.get()) / f64::from(u16::MAX);
        self.backlog += ((frame - horizon) as f64 - self.backlog) / 8.0;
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
    pub fn gate(&self, allowance: u64) -> SegmentNumber {
        match self.forwarding {
            Some(_) => self.limit,
            None => self.limit.min(self.reached + allowance),
        }
    }

    /// How hard the present rate is on it: its loss, and the queue before it in twentieths of a window.
    pub fn strain(&self, window: u32) -> f64 {
        self.loss + self.backlog / f64::from(window) / 20.0
    }

    pub fn seems_deaf(&self) -> bool {
        self.has_gaps && self.hears_nothing && self.forwarding.is_none()
    }

    pub fn is_beyond_multicast(&self, now: Time) -> bool {
        self.fruitless >= FRUITLESS_ROUND_TRIPS && now - self.last_progress >= STALL
    }

    pub fn hears_multicast_again(&self, pacer_loss: f64) -> bool {
        let since = self.forwarding.and_then(|forwarding| forwarding.since);
        self.loss < pacer_loss + LOSS_TO_RETURN
            && since
                .is_some_and(|since| self.next > since && self.heard - since >= SEGMENTS_TO_RETURN)
    }

    pub fn start_forwarding(&mut self, since: Option<SegmentNumber>) {
        self.forwarding = Some(Forwarding { next: self.next, since });
    }

    pub fn stop_forwarding(&mut self) {
        (self.forwarding, self.fruitless) = (None, 0);
    }
}
