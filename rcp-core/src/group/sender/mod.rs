//! The sending end of a group.

mod feedback;
mod history;
mod member;
mod queue;
mod repairs;
mod roster;
mod transmit;

use std::collections::VecDeque;
use std::mem;
use std::num::NonZeroU64;

use self::history::History;
pub use self::member::MemberStats;
use self::queue::Queue;
use self::repairs::Repairs;
use self::roster::{Members, Survey, read_so_far};
use super::GroupName;
use super::backoff::Backoff;
use super::wire::{GroupHead, Letter};
use crate::crypto::{Sealer, Secret};
use crate::flight::{Cargo, Flight, Pacer};
use crate::query::{Question, Target};
use crate::receive::ACK_DELAY;
use crate::sequence::{FrameNumber, SegmentNumber};
use crate::wire::{Service, SessionId};
use crate::{
    Addr, Batch, Channel, Counters, Endpoint, FlowStats, Frame, Haste, Host, Limit, LinkProfile,
    MAX_WINDOW_FRAMES,
};
use crate::{Foundation, Machine, Message, Nanos, Pool, SendError, Settings, Time, Work};

/// A group takes another message, of any length, while less than this waits to be sent.
const QUEUE_BYTES: usize = 2 << 20;
const FIRST_ANNOUNCEMENT_PAUSE: Nanos = Nanos::from_millis(2);
const SLOWEST_ANNOUNCEMENT: Nanos = Nanos::from_secs(1);
/// Members are told apart by 16 bits.
const MAX_MEMBERS: usize = 16_384;

/// What a group does about a member that cannot keep up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slow {
    /// Everyone goes at its pace, for as long as it lives.
    Wait,
    /// The group goes at the pace of its median member. One that has read this many bytes
    /// less than that is dropped, and told. The sender keeps up to as much in memory.
    Drop(u64),
}

/// What has happened to a member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// It gets every message from now on.
    Joined,
    /// It has closed its receiver.
    Left,
    /// It was too slow, or was evicted, and has been told.
    Dropped,
    /// It has stopped answering.
    Died,
    /// Multicast does not reach it well enough, so it gets a copy of its own.
    ServedByUnicast,
}

/// A change in a group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// The member's name.
    pub name: String,
    /// Its own port.
    pub addr: Addr,
    /// What has happened.
    pub change: Change,
}

#[derive(Debug)]
struct GroupFrame {
    is_data: bool,
}

impl Cargo for GroupFrame {
    fn loss_counts(&self) -> bool {
        self.is_data
    }
}

/// The protocol of one sender to one group.
#[derive(Debug)]
pub struct Sender {
    endpoint: Endpoint,
    name: GroupName,
    slow: Slow,
    /// Where the data is multicast.
    destination: Addr,
    /// Where the sender makes itself known: the members' set on each link, and invited hosts.
    audience: Vec<Host>,
    announcements: Backoff,
    feed: SessionId,
    secret: Option<Secret>,
    sealer: Sealer,
    counters: Counters,
    note: Vec<u8>,
    is_closing: bool,

    members: Members,
    last_member_id: u16,
    survey: Survey,
    is_surveyed: bool,
    events: VecDeque<Event>,
    /// Those who were lost, since the last flush, before they had everything.
    casualties: Vec<String>,

    queue: Queue,
    history: History,
    repairs: Repairs,
    /// Every member has the messages below this, and a flush waits for those below that.
    confirmed: u64,
    awaited: u64,

    flight: Flight<GroupFrame>,
    pacer_id: u16,
    last_prompt: FrameNumber,
    max_rate: Option<NonZeroU64>,
    rate_cap: Pacer,
    paced_until: Time,
    /// Since when segments have waited for members to make room.
    blocked_since: Time,
    block_opened: Time,
    last_block_took: Nanos,
    polls: Backoff,
    poll_due: Option<u8>,
    is_roll_call_due: bool,
    audit_at: Time,
}

impl Sender {
    /// A sender, whose port must also hear `name.senders`.
    pub fn new(name: GroupName, slow: Slow, mut foundation: Foundation<'_>) -> Self {
        let members = (foundation.multicast_hosts)(name.members);
        let (settings, links, seed) = (&mut foundation.settings, foundation.links, foundation.seed);
        settings.max_peers = settings.max_peers.min(MAX_MEMBERS);
        let (host, secret) =
            (members[members.len() - 1], settings.key.as_ref().map(|_| Secret::random()));
        let frame_size = links[host.link.index()].usual_frame;
        let (first, max_message) = (SegmentNumber::FIRST, settings.max_message);
        Self {
            flight: new_flight(settings),
            endpoint: Endpoint::for_service(Service::Group, true, foundation),
            name,
            slow,
            destination: Addr { host, port: name.members.port },
            audience: members,
            announcements: Backoff::new(Time(0), FIRST_ANNOUNCEMENT_PAUSE),
            feed: SessionId(fastrand::Rng::with_seed(!seed).u32(1..)),
            sealer: Sealer::new(secret.clone()),
            secret,
            counters: Counters::default(),
            note: Vec::new(),
            is_closing: false,
            members: Members::new(),
            last_member_id: 0,
            survey: Survey {
                floor: first,
                gate: first,
                pacer: None,
                report_interval: 1,
                frame_size,
                max_message,
                any_forwarded: false,
            },
            is_surveyed: false,
            events: VecDeque::new(),
            casualties: Vec::new(),
            queue: Queue::new(frame_size),
            history: History::default(),
            repairs: Repairs::default(),
            confirmed: 0,
            awaited: 0,
            pacer_id: 0,
            last_prompt: FrameNumber(0),
            max_rate: None,
            rate_cap: Pacer::default(),
            paced_until: Time::NEVER,
            blocked_since: Time::NEVER,
            block_opened: Time(0),
            last_block_took: Nanos(u64::MAX),
            polls: Backoff::STOPPED,
            poll_due: None,
            is_roll_call_due: false,
            audit_at: Time::NEVER,
        }
    }

    /// Whether [`Sender::send`] would do something other than fail with [`SendError::Full`].
    pub fn has_room(&self) -> bool {
        self.is_closing || self.queue.bytes() < QUEUE_BYTES
    }

    /// Checks a message of `len` bytes as [`Sender::send`] would.
    #[inline]
    pub fn check_send(&self, len: usize) -> Result<(), SendError> {
        match self.survey.max_message {
            _ if self.is_closing => Err(SendError::Closed),
            limit if len > limit => Err(SendError::TooLong { limit }),
            _ if !self.has_room() => Err(SendError::Full),
            _ => Ok(()),
        }
    }

    /// Queues a message on the default or the unordered channel, and returns its index.
    #[inline]
    pub fn send(
        &mut self,
        channel: Channel,
        message: Message<'_>,
        haste: Haste,
    ) -> Result<(u64, Work), SendError> {
        self.check_send(message.len())?;
        let index = self.queue.next_message();
        self.counters.messages_sent += 1;
        self.counters.bytes_sent += message.len() as u64;
        self.endpoint.keep_spare_buffers();
        if self.members.is_empty() {
            self.counters.messages_unheard += 1;
            self.queue.skip();
            self.confirmed = index + 1;
            return Ok((index, Work::Transmit));
        }
        let has_joined =
            self.queue.push(channel, message, haste == Haste::Hold, self.endpoint.pool());
        Ok((index, if has_joined { Work::None } else { Work::Transmit }))
    }

    /// Asks the members to confirm everything queued. Returns a mark for [`Sender::is_flushed`].
    pub fn start_flush(&mut self) -> u64 {
        self.queue.release();
        let mark = self.queue.next_message();
        self.is_roll_call_due |= mark > self.confirmed.max(self.awaited);
        self.awaited = mark;
        mark
    }

    /// Whether every present member has the messages before the mark.
    pub fn is_flushed(&self, mark: u64) -> bool {
        self.confirmed >= mark
    }

    /// The members that were dropped or died without everything, since this was last asked.
    /// Those that a close has left behind stay so.
    pub fn take_casualties(&mut self) -> Vec<String> {
        if self.endpoint.is_closed() {
            self.casualties.clone()
        } else {
            mem::take(&mut self.casualties)
        }
    }

    /// The names of the members that have not confirmed everything.
    pub fn laggards(&self) -> impl Iterator<Item = &str> {
        self.members
            .values()
            .filter(|member| self.is_behind(member))
            .map(|member| member.name.as_str())
    }

    /// The members' names.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.members.values().map(|member| member.name.as_str())
    }

    /// The members.
    pub fn members(&self) -> impl Iterator<Item = MemberStats> {
        let accepted = self.history.bytes_before(self.history.end()) + self.queue.bytes() as u64;
        self.members.values().map(move |member| MemberStats {
            name: member.name.clone(),
            addr: member.addr,
            lag_bytes: accepted - read_so_far(member, &self.history),
            loss: member.loss,
            by_unicast: member.forwarding.is_some(),
        })
    }

    /// Whether [`Sender::poll_event`] has something.
    pub fn has_event(&self) -> bool {
        !self.events.is_empty()
    }

    /// The oldest change that the application has not seen.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Drops a member and tells it. A flush does not count it as a failure.
    pub fn evict(&mut self, addr: Addr) {
        let Some((&peer, _)) = self.members.iter().find(|(_, member)| member.addr == addr) else {
            return;
        };
        Letter::Dropped.write(&[], |parts| self.endpoint.send_letter(peer, parts));
        let casualties = self.casualties.len();
        self.remove(peer, Change::Dropped);
        self.casualties.truncate(casualties);
    }

    /// Makes the sender known to a host that multicast may not reach, now and from time to time.
    pub fn invite(&mut self, host: Host) {
        if host.link == self.destination.host.link && !self.audience.contains(&host) {
            self.audience.push(host);
            self.announcements = Backoff::new(Time(0), FIRST_ANNOUNCEMENT_PAUSE);
        }
    }

    /// Caps the rate of multicast frames, in bits per second on the wire.
    pub fn set_max_rate(&mut self, bits_per_second: Option<NonZeroU64>) {
        (self.max_rate, self.rate_cap) = (bits_per_second, Pacer::default());
    }

    /// Takes no more messages or members, and closes once every member has everything.
    pub fn close_when_flushed(&mut self) {
        self.start_flush();
        self.is_closing = true;
    }

    /// Ends the group. Members that have everything see nothing; the others get an error.
    pub fn close(&mut self) {
        self.is_closing = true;
        self.announcements = Backoff::STOPPED;
        for (peer, member) in mem::take(&mut self.members) {
            if !self.is_behind(&member) {
                Letter::End.write(&[], |parts| self.endpoint.send_letter(peer, parts));
            } else {
                self.casualties.push(member.name);
            }
        }
        self.is_surveyed = false;
        self.endpoint.close();
        self.endpoint.for_each_peer(Endpoint::release);
    }

    /// Whether [`Sender::close`] has been called.
    pub fn is_closed(&self) -> bool {
        self.is_closing
    }

    /// Stops waiting for the members to hear of the close.
    pub fn abandon(&mut self) {
        self.endpoint.abandon();
    }

    /// The running totals of the group and its sessions.
    pub fn counters(&self) -> Counters {
        self.counters.with_frames_of(self.endpoint.counters())
    }

    /// The pool from which to copy a long message before sending it.
    pub fn pool(&self) -> &Pool {
        self.endpoint.pool()
    }

    /// The multicast flow, and then the session with each member.
    pub fn flows(&self) -> impl Iterator<Item = FlowStats> {
        let limit = match self.flight.opens_at(self.sealer.next_number()) {
            _ if !self.queue.is_ready() => Limit::Application,
            _ if self.blocked_since != Time::NEVER => Limit::Credit,
            Time::NEVER => Limit::Window,
            _ => Limit::Link,
        };
        let unconfirmed = self.history.bytes_before(self.history.end())
            - self.history.bytes_before(self.survey.floor);
        let group = FlowStats {
            addr: self.destination,
            window_frames: self.flight.window(),
            round_trip: self.flight.round_trip(),
            loss: self.flight.loss_share(),
            frame_size: self.survey.frame_size,
            frames_sent: self.sealer.next_number() - FrameNumber::FIRST,
            frames_resent: self.endpoint.counters().frames_resent,
            queued_bytes: self.queue.bytes() + unconfirmed as usize,
            limit,
        };
        [group].into_iter().chain(self.endpoint.flows())
    }

    fn multicast_link(&self) -> &LinkProfile {
        &self.endpoint.links()[self.destination.host.link.index()]
    }

    /// Goes by a new survey, and lets go of what everyone has.
    fn adopt(&mut self, survey: Survey) {
        if survey.pacer.is_none() && self.survey.pacer.is_some() {
            (self.flight, self.repairs) =
                (new_flight(self.endpoint.settings()), Repairs::default());
        }
        if survey.pacer != self.survey.pacer && self.flight.probe().has_fired() {
            self.poll_due.get_or_insert(GroupHead::POLL);
        }
        self.pacer_id = survey.pacer.map_or(0, |peer| self.members[&peer].id);
        self.survey = survey;
        self.queue.fit_packs_to(self.slice_room());
        if self.members.is_empty() {
            self.queue.clear();
            self.history.forget_all();
            self.confirmed = self.queue.next_message();
        } else if let Some(last) = self.history.get(survey.floor - 1) {
            self.confirmed = self.confirmed.max(last.completes);
        }
        self.history.forget_below(survey.floor);
        self.repairs.forget_below(survey.floor);
    }

    fn answer(&mut self, question: Question, to: Addr, target: Target) {
        let (link, key) =
            (&self.endpoint.links()[to.host.link.index()], self.endpoint.settings().key.as_ref());
        let frame = question.answer(self.endpoint.port(), target, link, key);
        self.endpoint.send_loose(to, frame);
    }
}

fn new_flight(settings: &Settings) -> Flight<GroupFrame> {
    Flight::new(MAX_WINDOW_FRAMES, ACK_DELAY, settings.peer_timeout)
}

impl Machine for Sender {
    fn handle_frame(&mut self, now: Time, host: Host, frame: &Frame<'_>) {
        if let Some(question) = Question::asked_by(frame) {
            if question.topic == self.name.topic && !self.is_closing {
                self.answer(
                    question,
                    Addr { host, port: frame.source() },
                    Target::Owned(frame.source()),
                );
            }
            return;
        }
        let (mut note, mut reporter) = (mem::take(&mut self.note), None);
        self.endpoint.handle_frame_with(now, host, frame, |peer, bytes| {
            bytes.clone_into(&mut note);
            reporter = Some(peer);
        });
        if let Some(Err(reason)) =
            reporter.map(|peer| self.on_report(now, peer, frame.waited, &note))
        {
            self.endpoint.counters_mut().drops.count(reason);
        }
        self.note = note;
    }

    fn handle_timeout(&mut self, now: Time) {
        self.endpoint.handle_timeout(now);
        while self.flight.pop_lost(now, self.sealer.next_number()).is_some() {}
        self.paced_until = Time::NEVER;
        self.prompt_members(now);
        if self.announcements.fire(now, SLOWEST_ANNOUNCEMENT).is_some() {
            let (question, port) =
                (Question { topic: self.name.topic, nonce: [0; 8] }, self.name.members.port);
            for host in self.audience.clone() {
                self.answer(question, Addr { host, port }, Target::Shared(port));
            }
        }
    }

    fn handle_links(&mut self, links: &[LinkProfile]) {
        self.endpoint.handle_links(links);
        self.is_surveyed = false;
    }

    fn release_held(&mut self) {
        self.queue.release();
    }

    fn poll_transmit(&mut self, now: Time, batches: &mut [Batch]) -> bool {
        self.read_letters(now);
        if !self.is_surveyed {
            self.survey(now);
        }
        if self.is_closing && !self.endpoint.is_closed() && self.is_flushed(self.awaited) {
            self.close();
            self.survey(now);
        }
        // Sessions go first, so that data cannot starve them, and last for what the data leads to.
        self.endpoint.poll_transmit(now, batches);
        let more = self.transmit(now, &mut batches[self.destination.host.link.index()]);
        // With nobody to wait for, only the bytes sent tell when a member is too far behind.
        self.is_surveyed &= self.survey.gate.0 != u64::MAX || self.members.is_empty();
        self.endpoint.poll_transmit(now, batches) | more
    }

    fn deadline(&self) -> Time {
        let own =
            [self.announcements.deadline(), self.polls.deadline(), self.audit_at, self.paced_until];
        own.into_iter().fold(self.endpoint.deadline().min(self.flight.deadline()), Time::min)
    }

    fn is_finished(&self) -> bool {
        self.endpoint.is_finished()
    }
}
