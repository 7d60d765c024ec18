//! A sender's dealings with its members over their sessions: joins, departures and reports, and
//! the [`Summary`] of those that tells the [`Transmitter`] how far it may go.

use zerocopy::{FromBytes, IntoBytes};

use super::link_choice::Reach;
use super::member::Member;
use super::policy::Slow;
use super::roster::{Change, Event, Roster};
use super::summary::Summary;
use super::transmitter::Transmitter;
use crate::defer::Deferrer;
use crate::group::limits::FRAMES_PER_REPORT;
use crate::group::sessions::Sessions;
use crate::group::wire::{ControlMessage, Gap, Report, UnicastPoll};
use crate::query::Topic;
use crate::wire::{Ack, take};
use crate::{Cause, DropReason, LinkId, Medium, Nanos, PeerId, Time};

const MIN_REPORT_INTERVAL: u64 = 32;
/// A dropping sender waits no longer than this for credit, even if all its members are slow.
const MAX_STALL: Nanos = Nanos::from_millis(500);
/// How much may wait in the session of a member that is served by unicast.
const UNICAST_QUEUE_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub(super) struct Membership {
    topic: Topic,
    slow: Slow,
    roster: Roster,
    is_closed: bool,
    /// The summary costs a pass over all members, so it is made once for a batch of reports.
    is_summary_stale: bool,
}

impl Membership {
    pub fn new(topic: Topic, slow: Slow, deferrer: Deferrer) -> Self {
        Self {
            topic,
            slow,
            roster: Roster::new(deferrer),
            is_closed: false,
            is_summary_stale: true,
        }
    }

    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    pub fn pop_event(&mut self) -> Option<Event> {
        self.roster.pop_event()
    }

    pub fn take_casualties(&mut self) -> Vec<String> {
        self.roster.take_casualties()
    }

    /// Refuses joins from now on.
    pub fn close(&mut self) {
        self.is_closed = true;
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub fn invalidate_summary(&mut self) {
        self.is_summary_stale = true;
    }

    /// Acts on the joins, closes and failures in the members' sessions.
    pub fn handle_session_events(
        &mut self,
        now: Time,
        transmitter: &mut Transmitter,
        sessions: &mut Sessions,
    ) {
        while let Some(peer) = sessions.table_mut().poll_changed() {
            let topic = self.topic;
            let joiner = |bytes: &[u8]| match ControlMessage::parse(bytes) {
                Ok(ControlMessage::Join(wanted, name)) if *wanted == topic => Some(name.to_owned()),
                _ => None,
            };
            while let Some(name) = sessions.pop_control(peer, joiner) {
                match name.filter(|_| self.roster.get(peer).is_none() && !self.is_closed) {
                    Some(name) => self.add(now, peer, name, transmitter, sessions),
                    None => sessions.reset(peer),
                }
            }
            if let Err(cause) = sessions.table().is_open(peer) {
                if cause == Cause::Closed {
                    self.roster.remove(peer, Change::Left);
                } else if let Some(member) = self.roster.remove(peer, Change::Died) {
                    self.on_lost(&member, transmitter);
                }
                sessions.table_mut().release(peer);
            }
            self.is_summary_stale = true;
        }
    }

    /// Takes in a report that has `waited` on this host, and returns the member that sent it.
    pub fn on_report(
        &mut self,
        now: Time,
        peer: PeerId,
        waited: Nanos,
        mut datagram: &[u8],
        transmitter: &mut Transmitter,
    ) -> Result<&Member, DropReason> {
        let report: &Report = take(&mut datagram)?;
        let has_ack = report.flags & Report::HAS_ACK != 0;
        let ack = has_ack.then(|| Ack::parse(&mut datagram)).transpose()?;
        let gaps = <[Gap]>::ref_from_bytes(datagram).map_err(|_| DropReason::Malformed)?;
        let (end, is_acker) =
            (transmitter.history().end(), transmitter.summary().acker == Some(peer));
        let member = self.roster.get_mut(peer).ok_or(DropReason::UnknownSession)?;
        if !member.on_report(now, report, gaps, (end, transmitter.flow().next_frame())) {
            return Err(DropReason::Duplicate);
        }
        member.confirm_messages(transmitter.history());
        let flow = transmitter.flow_mut();
        self.is_summary_stale = true;
        // A former acker's count too: the frames in flight name it, so only it acknowledges them.
        if let Some(ack) = ack {
            flow.on_ack(now, member.id(), &ack, waited)?;
        }
        // An acker that lacks nothing, and has not received the probes, will never open the window.
        if is_acker && member.next() == end && flow.flight().probe().is_long_overdue() {
            flow.reset_flight();
        }
        transmitter.on_gaps(now, member, gaps);
        Ok(member)
    }

    /// Applies the slow-member policy and gives the transmitter a new summary, if one is due.
    pub fn update(&mut self, now: Time, transmitter: &mut Transmitter, sessions: &mut Sessions) {
        if !self.is_summary_stale {
            return;
        }
        let acker_loss = transmitter.flow().flight().loss_share();
        self.slow.reassign(&mut self.roster, now, transmitter.history().end(), acker_loss);
        self.drop_laggards(now, transmitter, sessions);
        let summary = self.summarize(transmitter, sessions);
        let acker_id = summary.acker.and_then(|peer| self.roster.get(peer)).map_or(0, Member::id);
        transmitter.flow_mut().set_reporting(acker_id, summary.report_interval);
        transmitter.set_summary(summary);
        if self.roster.is_empty() {
            transmitter.discard_all();
        }
        // If no member is waited for, members fall behind without reporting, merely as data is sent.
        self.is_summary_stale = summary.send_limit.is_none() && !self.roster.is_empty();
    }

    /// Multicast has moved to this link. Each member that it may reach there is given a new try.
    pub fn on_link_changed(&mut self, link: LinkId, sessions: &Sessions) {
        for member in self.roster.members_mut() {
            if sessions.shares_medium(member.peer(), link) {
                member.stop_unicast();
            } else if !member.is_unicast() {
                member.start_unicast(None);
            }
        }
        self.is_summary_stale = true;
    }

    /// Drops a member, and tells it.
    pub fn drop_member(&mut self, peer: PeerId, sessions: &mut Sessions) -> Option<Member> {
        ControlMessage::Dropped.send(sessions, peer);
        self.is_summary_stale = true;
        self.roster.remove(peer, Change::Dropped)
    }

    /// Removes every member, and tells those that have everything that no more will come.
    pub fn remove_all(&mut self, transmitter: &Transmitter, sessions: &mut Sessions) {
        for member in self.roster.remove_all() {
            if transmitter.is_confirmed_by(&member) {
                ControlMessage::End.send(sessions, member.peer());
            } else {
                self.roster.add_casualty(&member);
            }
        }
        self.is_summary_stale = true;
    }

    /// Asks each chosen member for a report, by unicast. Returns whether any was chosen.
    pub fn poll_each(
        &self,
        transmitter: &Transmitter,
        sessions: &mut Sessions,
        is_chosen: impl Fn(&Member) -> bool,
    ) -> bool {
        let (frame, mut has_polled) = (transmitter.flow().next_frame().wire().into(), false);
        for member in self.roster.members().filter(|member| is_chosen(member)) {
            let end = member.unicast_end().unwrap_or(transmitter.history().end());
            let poll = UnicastPoll { segment: end.wire().into(), frame };
            sessions.send_datagram(member.peer(), poll.as_bytes());
            has_polled = true;
        }
        has_polled
    }

    /// Queues segments in the sessions of the members that multicast does not serve.
    pub fn send_unicast(&mut self, transmitter: &Transmitter, sessions: &mut Sessions) {
        if !transmitter.summary().has_unicast_members {
            return;
        }
        for member in self.roster.members_mut() {
            let peer = member.peer();
            member.send_unicast(|number| {
                let has_room = sessions.queued_to(peer) < UNICAST_QUEUE_BYTES;
                let Some(segment) = transmitter.history().get(number).filter(|_| has_room) else {
                    return false;
                };
                let head = segment.head.to_bytes();
                let message = ControlMessage::Segment(number.wire(), &head);
                message.send_with(&segment.payload, sessions, peer);
                true
            });
        }
    }

    fn add(
        &mut self,
        now: Time,
        peer: PeerId,
        name: String,
        transmitter: &mut Transmitter,
        sessions: &mut Sessions,
    ) {
        let max_message = sessions.session_limits(peer).map_or(usize::MAX, |(_, limit)| limit);
        let start = transmitter.start_for(self.roster.new_id(), max_message);
        ControlMessage::Start(&start).send(sessions, peer);
        sessions.try_longer_frames(peer);
        let mut member = Member::new(now, peer, name, sessions.addr_of(peer), &start);
        if !sessions.shares_medium(peer, transmitter.link()) {
            member.start_unicast(None);
        }
        self.roster.add(member);
    }

    /// A member that dies or is dropped fails the next flush, unless it had everything.
    fn on_lost(&mut self, member: &Member, transmitter: &Transmitter) {
        if !transmitter.is_confirmed_by(member) {
            self.roster.add_casualty(member);
        }
    }

    fn drop_laggards(&mut self, now: Time, transmitter: &mut Transmitter, sessions: &mut Sessions) {
        if self.slow == Slow::Wait {
            return;
        }
        if transmitter.blocked_since().is_some_and(|since| now - since >= MAX_STALL) {
            let end = transmitter.history().end();
            self.roster.members_mut().for_each(|member| member.on_group_stalled(end));
            transmitter.restart_blocked_timer(now);
        }
        // A member's last report is up to an interval old, and that is not its fault.
        let Summary { report_interval, frame_size, .. } = *transmitter.summary();
        let unreported = u64::from(report_interval) * frame_size as u64;
        for peer in self.slow.laggards(&self.roster, transmitter.history(), unreported) {
            if let Some(member) = self.drop_member(peer, sessions) {
                self.on_lost(&member, transmitter);
            }
        }
    }

    fn summarize(&self, transmitter: &Transmitter, sessions: &Sessions) -> Summary {
        let flow = transmitter.flow();
        let acker = self.slow.choose_acker(&self.roster, transmitter.summary().acker, flow);
        let report_interval = (self.roster.len() as u64 * FRAMES_PER_REPORT)
            .clamp(MIN_REPORT_INTERVAL, u16::MAX.into()) as u16;
        let (choice, links) = (transmitter.link_choice(), sessions.endpoint().links());
        let mut summary = Summary {
            acked_end: transmitter.history().end(),
            send_limit: self.slow.send_limit(&self.roster, flow, report_interval),
            acker: acker.map(Member::peer),
            report_interval,
            frame_size: choice
                .links()
                .map(|link| links[link.index()].max_frame)
                .fold(usize::MAX, usize::min),
            max_message: sessions.endpoint().settings().max_message,
            has_unicast_members: false,
            reach: Reach { all_hear_udp: true, some_lack_raw: false },
        };
        for member in self.roster.members() {
            summary.acked_end = summary.acked_end.min(member.next());
            summary.has_unicast_members |= member.is_unicast();
            if links[member.addr().host.link.index()].medium != Medium::Memory {
                summary.reach.all_hear_udp &= member.hears_udp();
                summary.reach.some_lack_raw |=
                    !sessions.shares_medium(member.peer(), choice.usual().link);
            }
            if let Some((frame_size, max_message)) = sessions.session_limits(member.peer()) {
                summary.frame_size = summary.frame_size.min(frame_size);
                summary.max_message = summary.max_message.min(max_message);
            }
        }
        summary
    }
}
