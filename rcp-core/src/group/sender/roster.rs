//! Who is in the group, and how far the sender may go for their sake.

use std::collections::BTreeMap;

use super::history::History;
use super::member::Member;
use super::{Change, Event, Sender, Slow};
use crate::group::FRAMES_PER_REPORT;
use crate::group::wire::{Letter, Start};
use crate::sequence::SegmentNumber;
use crate::{Cause, Nanos, PeerId, Time};

const MIN_REPORT_INTERVAL: u64 = 32;
/// A dropping sender waits no longer than this for readers, even if it has no others.
const STANDSTILL: Nanos = Nanos::from_millis(500);
/// A dropping sender does not multicast repairs for a member that loses this much more than most.
const RUINOUS_LOSS: f64 = 0.25;
/// The pacer changes only for a member whose strain differs from its own by this much.
const STRAIN_MARGIN: f64 = 0.02;
/// The oldest events and casualties are forgotten past this many.
const MAX_UNSEEN: usize = 4096;

pub(super) type Members = BTreeMap<PeerId, Member>;

/// What follows from all the members' reports together.
#[derive(Clone, Copy, Debug)]
pub(super) struct Survey {
    /// Everyone has the segments below this.
    pub floor: SegmentNumber,
    /// Segments from this one on must wait.
    pub gate: SegmentNumber,
    pub pacer: Option<PeerId>,
    pub report_interval: u16,
    pub frame_size: usize,
    pub max_message: usize,
    pub any_forwarded: bool,
}

impl Sender {
    /// Acts on what has happened in the members' sessions.
    pub(super) fn read_letters(&mut self, now: Time) {
        while self.endpoint.accept().is_some() {}
        while let Some(peer) = self.endpoint.poll_news() {
            if !self.endpoint.is_held(peer) {
                continue;
            }
            let topic = self.name.topic;
            let joiner = |bytes: &[u8]| match Letter::parse(bytes) {
                Ok(Letter::Join(wanted, name)) if *wanted == topic => Some(name.to_owned()),
                _ => None,
            };
            while let Some((name, _)) = self.endpoint.pop_from(peer, joiner) {
                match name {
                    Some(name) if !self.members.contains_key(&peer) && !self.is_closing => {
                        self.admit(now, peer, &name)
                    }
                    _ => self.endpoint.reset(peer),
                }
            }
            if let Err(cause) = self.endpoint.is_open(peer) {
                self.remove(peer, if cause == Cause::Closed { Change::Left } else { Change::Died });
                self.endpoint.release(peer);
            }
            self.is_surveyed = false;
        }
    }

    pub(super) fn survey(&mut self, now: Time) {
        self.is_surveyed = true;
        self.reassign(now);
        if let Slow::Drop(max_lag) = self.slow {
            self.drop_laggards(now, max_lag);
        }
        let (end, members) = (self.history.end(), &self.members);
        let report_interval = (members.len() as u64 * FRAMES_PER_REPORT)
            .clamp(MIN_REPORT_INTERVAL, u16::MAX.into()) as u16;
        let gates = members
            .values()
            .filter(|member| !member.is_passed_over)
            .map(|member| member.gate(report_interval));
        let sessions = || members.keys().filter_map(|peer| self.endpoint.session_limits(*peer));
        let frame_size =
            sessions().map(|(frame, _)| frame).fold(self.multicast_link().max_frame, usize::min);
        let survey = Survey {
            floor: members.values().map(|member| member.next).fold(end, Ord::min),
            gate: self.slow.deciding(gates, Ord::cmp).unwrap_or(SegmentNumber(u64::MAX)),
            pacer: self.choose_pacer(),
            report_interval,
            frame_size,
            max_message: sessions()
                .map(|(_, message)| message)
                .fold(self.endpoint.settings().max_message, usize::min),
            any_forwarded: members.values().any(|member| member.forwarding.is_some()),
        };
        self.adopt(survey);
    }

    pub(super) fn remove(&mut self, peer: PeerId, change: Change) {
        let Some(member) = self.members.remove(&peer) else { return };
        self.is_surveyed = false;
        if change != Change::Left && self.is_behind(&member) && self.casualties.len() < MAX_UNSEEN {
            self.casualties.push(member.name.clone());
        }
        self.announce(&member, change);
    }

    pub(super) fn is_behind(&self, member: &Member) -> bool {
        member.next < self.history.end() || self.queue.bytes() > 0
    }

    fn admit(&mut self, now: Time, peer: PeerId, name: &str) {
        let id = loop {
            self.last_member_id = self.last_member_id.wrapping_add(1).max(1);
            if self.members.values().all(|member| member.id != self.last_member_id) {
                break self.last_member_id;
            }
        };
        let (segment, frame) = (self.history.end(), self.sealer.next_number());
        let start = Start {
            member: id.into(),
            feed: self.feed.0.into(),
            frame: frame.0.into(),
            segment: segment.0.into(),
            message: self.queue.first_uncut().into(),
            secret: self.secret.as_ref().map_or([0; 32], |secret| *secret.expose()),
        };
        Letter::Start(&start).write(&[], |parts| self.endpoint.send_letter(peer, parts));
        self.endpoint.try_longer_frames(peer);
        let mut member = Member::new(now, id, name, self.endpoint.addr_of(peer), (segment, frame));
        if member.addr.host.link != self.destination.host.link {
            member.start_forwarding(SegmentNumber(u64::MAX / 2));
        }
        self.announce(&member, Change::Joined);
        self.members.insert(peer, member);
    }

    /// Moves members between multicast and their own sessions.
    fn reassign(&mut self, now: Time) {
        let usual_loss = self
            .slow
            .deciding(self.members.values().map(|member| member.loss), |a, b| b.total_cmp(a));
        let mut moved = Vec::new();
        for (peer, member) in &mut self.members {
            let is_ruinous = usual_loss.is_some_and(|usual| member.loss > usual + RUINOUS_LOSS);
            if member.forwarding.is_none() && (is_ruinous || member.is_beyond_multicast(now)) {
                member.start_forwarding(self.history.end());
                moved.push(*peer);
            } else if member.hears_multicast_again() {
                member.stop_forwarding();
            }
        }
        for peer in moved {
            let Member { name, addr, .. } = &self.members[&peer];
            self.push_event(Event {
                name: name.clone(),
                addr: *addr,
                change: Change::ServedByUnicast,
            });
        }
    }

    fn drop_laggards(&mut self, now: Time, max_lag: u64) {
        let end = self.history.end();
        if now - self.blocked_since >= STANDSTILL {
            self.members
                .values_mut()
                .for_each(|member| member.is_passed_over |= member.limit <= end);
            self.blocked_since = now;
        }
        let keeping_up = self.members.values().filter(|member| !member.is_passed_over);
        let usual = self
            .slow
            .deciding(keeping_up.map(|member| read_so_far(member, &self.history)), Ord::cmp);
        // A member's last report is up to an interval old, and that is not its fault.
        let unreported = u64::from(self.survey.report_interval) * self.survey.frame_size as u64;
        let least = usual
            .unwrap_or(self.history.bytes_before(end))
            .saturating_sub(max_lag.saturating_add(unreported));
        let laggards =
            self.members.iter().filter(|(_, member)| read_so_far(member, &self.history) < least);
        for peer in laggards.map(|(peer, _)| *peer).collect::<Vec<_>>() {
            Letter::Dropped.write(&[], |parts| self.endpoint.send_letter(peer, parts));
            self.remove(peer, Change::Dropped);
        }
    }

    fn choose_pacer(&self) -> Option<PeerId> {
        let by_multicast = || self.members.iter().filter(|(_, member)| member.forwarding.is_none());
        let all_seem_deaf = by_multicast().all(|(_, member)| member.seems_deaf());
        let hearing = || by_multicast().filter(|(_, member)| all_seem_deaf || !member.seems_deaf());
        let strain = |member: &Member| member.strain(self.flight.window());
        let current = hearing().find(|(peer, _)| Some(**peer) == self.survey.pacer);
        let chosen = if self.flight.probe().is_long_overdue() {
            // A pacer that has gone quiet must not stop the clock for the others.
            hearing().max_by_key(|(_, member)| member.horizon)
        } else {
            let deciding =
                self.slow.deciding(hearing(), |(_, a), (_, b)| strain(b).total_cmp(&strain(a)))?;
            current
                .filter(|(_, member)| (strain(member) - strain(deciding.1)).abs() < STRAIN_MARGIN)
                .or(Some(deciding))
        };
        chosen.map(|(peer, _)| *peer)
    }

    fn announce(&mut self, member: &Member, change: Change) {
        self.push_event(Event { name: member.name.clone(), addr: member.addr, change });
    }

    fn push_event(&mut self, event: Event) {
        tracing::debug!(?event, "group membership");
        if self.events.len() == MAX_UNSEEN {
            self.events.pop_front();
        }
        self.events.push_back(event);
    }
}

/// How many bytes of the group's the member's application has read.
pub(super) fn read_so_far(member: &Member, history: &History) -> u64 {
    history.bytes_before(member.next).saturating_sub(member.unread_bytes)
}

impl Slow {
    /// The value that the group goes by, of values that `order` sorts from the worst to the best:
    /// the worst when waiting, and the median when dropping.
    fn deciding<T>(
        self,
        values: impl Iterator<Item = T>,
        order: impl Fn(&T, &T) -> std::cmp::Ordering,
    ) -> Option<T> {
        if self == Self::Wait {
            return values.min_by(order);
        }
        let mut values: Vec<_> = values.collect();
        let middle = values.len() / 2;
        values.get(middle)?;
        values.select_nth_unstable_by(middle, order);
        Some(values.swap_remove(middle))
    }
}
