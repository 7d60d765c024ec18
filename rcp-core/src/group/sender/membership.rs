//! Letting members in and out, and working out from all their reports how far the sender may go.

use super::member::Member;
use super::prompts::Poll;
use super::repairs::Repairs;
use super::{Change, Sender, Slow};
use crate::group::FRAMES_PER_REPORT;
use crate::group::wire::Letter;
use crate::sequence::SegmentNumber;
use crate::{Cause, Nanos, PeerId, Time};

const MIN_REPORT_INTERVAL: u64 = 32;
/// A dropping sender waits no longer than this for readers, even if it has no others.
const STANDSTILL: Nanos = Nanos::from_millis(500);

/// What follows from all the members' reports together.
#[derive(Clone, Copy, Debug)]
pub(super) struct Survey {
    /// Everyone has the segments below this.
    pub floor: SegmentNumber,
    /// Segments from this one on must wait.
    gate: Option<SegmentNumber>,
    pub pacer: Option<PeerId>,
    pub report_interval: u16,
    pub frame_size: usize,
    pub max_message: usize,
    pub any_forwarded: bool,
}

impl Survey {
    pub fn of_nobody(frame_size: usize, max_message: usize) -> Self {
        Self {
            floor: SegmentNumber::FIRST,
            gate: None,
            pacer: None,
            report_interval: 1,
            frame_size,
            max_message,
            any_forwarded: false,
        }
    }

    #[inline]
    pub fn has_room_for(&self, segment: SegmentNumber) -> bool {
        self.gate.is_none_or(|gate| segment < gate)
    }

    pub fn waits_for_nobody(&self) -> bool {
        self.gate.is_none()
    }
}

impl Sender {
    /// Acts on what has happened in the members' sessions.
    pub(super) fn read_letters(&mut self, now: Time) {
        while self.endpoint.accept().is_some() {}
        while let Some(peer) = self.endpoint.poll_changed() {
            if !self.endpoint.is_owned(peer) {
                continue;
            }
            let topic = self.topic;
            let joiner = |bytes: &[u8]| match Letter::parse(bytes) {
                Ok(Letter::Join(wanted, name)) if *wanted == topic => Some(name.to_owned()),
                _ => None,
            };
            while let Some((name, _)) = self.endpoint.pop_from(peer, joiner) {
                match name.filter(|_| self.roster.get(peer).is_none() && !self.is_closing) {
                    Some(name) => self.admit(now, peer, name),
                    None => self.endpoint.reset(peer),
                }
            }
            if let Err(cause) = self.endpoint.is_open(peer) {
                if cause == Cause::Closed {
                    self.roster.remove(peer, Change::Left);
                } else if let Some(member) = self.roster.remove(peer, Change::Died) {
                    self.count_if_behind(member);
                }
                self.endpoint.release(peer);
            }
            self.is_surveyed = false;
        }
    }

    pub(super) fn survey(&mut self, now: Time) {
        let pacer_loss = self.outlet.flight().loss_share();
        self.slow.reassign(&mut self.roster, now, self.history.end(), pacer_loss);
        self.drop_laggards(now);
        let report_interval = (self.roster.len() as u64 * FRAMES_PER_REPORT)
            .clamp(MIN_REPORT_INTERVAL, u16::MAX.into()) as u16;
        let pacer = self.slow.choose_pacer(&self.roster, self.survey.pacer, &self.outlet);
        self.outlet.set_reporting(pacer.map_or(0, |member| member.id), report_interval);
        let mut survey = Survey {
            floor: self.history.end(),
            gate: self.slow.gate(&self.roster, &self.outlet),
            pacer: pacer.map(|member| member.peer),
            report_interval,
            frame_size: self.endpoint.links()[self.data_link().index()].max_frame,
            max_message: self.endpoint.settings().max_message,
            any_forwarded: false,
        };
        for member in self.roster.members() {
            survey.floor = survey.floor.min(member.next);
            survey.any_forwarded |= member.forwarding.is_some();
            if let Some((frame_size, max_message)) = self.endpoint.session_limits(member.peer) {
                survey.frame_size = survey.frame_size.min(frame_size);
                survey.max_message = survey.max_message.min(max_message);
            }
        }
        self.adopt(survey);
    }

    /// Drops a member, and tells it.
    pub(super) fn dismiss(&mut self, peer: PeerId) -> Option<Member> {
        Letter::Dropped.send(&mut self.endpoint, peer);
        self.is_surveyed = false;
        self.roster.remove(peer, Change::Dropped)
    }

    /// Tells the members that have everything that no more will come.
    pub(super) fn disband(&mut self) {
        for member in self.roster.disband() {
            if self.is_behind(&member) {
                self.roster.add_casualty(member);
            } else {
                Letter::End.send(&mut self.endpoint, member.peer);
            }
        }
        self.is_surveyed = false;
    }

    pub(super) fn is_behind(&self, member: &Member) -> bool {
        member.next < self.history.end() || self.queue.bytes() > 0
    }

    fn count_if_behind(&mut self, lost: Member) {
        if self.is_behind(&lost) {
            self.roster.add_casualty(lost);
        }
    }

    fn admit(&mut self, now: Time, peer: PeerId, name: String) {
        // A former member may not know yet that it is one, and must not read on past what it missed.
        if self.queue.take_has_discarded() {
            self.history.leave_gap();
        }
        let (id, addr) = (self.roster.new_id(), self.endpoint.addr_of(peer));
        let max_message = self.endpoint.session_limits(peer).map_or(usize::MAX, |(_, limit)| limit);
        let first_message = self.queue.first_for_joiner(max_message);
        let start = self.outlet.start_for(id, self.history.end(), first_message);
        Letter::Start(&start).send(&mut self.endpoint, peer);
        self.endpoint.try_longer_frames(peer);
        let mut member = Member::new(now, peer, name, addr, &start);
        if addr.host.link != self.data_link() {
            member.start_forwarding(None);
        }
        self.roster.add(member);
    }

    fn drop_laggards(&mut self, now: Time) {
        if self.slow == Slow::Wait {
            return;
        }
        if self.blocked_since.is_some_and(|since| now - since >= STANDSTILL) {
            for member in self.roster.members_mut() {
                member.is_passed_over |= member.limit <= self.history.end();
            }
            self.blocked_since = Some(now);
        }
        // A member's last report is up to an interval old, and that is not its fault.
        let unreported = u64::from(self.survey.report_interval) * self.survey.frame_size as u64;
        for peer in self.slow.laggards(&self.roster, &self.history, unreported) {
            if let Some(member) = self.dismiss(peer) {
                self.count_if_behind(member);
            }
        }
    }

    /// Goes by a new survey, and lets go of what everyone has.
    fn adopt(&mut self, survey: Survey) {
        if survey.pacer != self.survey.pacer {
            if survey.pacer.is_none() {
                self.outlet.forget_flight();
                self.repairs = Repairs::default();
            } else if self.outlet.flight().probe().has_fired() {
                self.prompts.request(Poll::ThoseWithGaps);
            }
        }
        (self.survey, self.is_surveyed) = (survey, true);
        self.queue.set_fragment_room(self.outlet.fragment_room(survey.frame_size));
        if self.roster.is_empty() {
            self.queue.clear();
            self.history.forget_all();
            self.flush.confirm(self.queue.next_message());
        } else if let Some(last) = self.history.get(survey.floor - 1) {
            self.flush.confirm(last.completes);
        }
        self.history.forget_below(survey.floor);
        self.repairs.forget_below(survey.floor);
    }
}
