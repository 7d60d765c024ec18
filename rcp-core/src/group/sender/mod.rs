//! The sending end of a group.
//!
//! This file has the application's calls and the event loop. `membership`, `feedback` and
//! `transmit` route between the mechanisms, each of which has a file of its own.

mod announcer;
mod feedback;
mod flush;
mod history;
mod member;
mod membership;
mod open_block;
mod outlet;
mod policy;
mod prompts;
mod queue;
mod repairs;
mod roster;
mod transmit;

use std::mem;
use std::num::NonZeroU64;

use self::announcer::Announcer;
use self::flush::Flush;
use self::history::History;
pub use self::member::MemberStats;
use self::membership::Survey;
use self::open_block::OpenBlock;
use self::outlet::Outlet;
pub use self::policy::Slow;
use self::prompts::Prompts;
use self::queue::Queue;
use self::repairs::Repairs;
use self::roster::Roster;
pub use self::roster::{Change, Event};
use super::GroupName;
use crate::query::{Question, Topic};
use crate::sequence::FrameNumber;
use crate::wire::Service;
use crate::{
    Addr, Batch, Channel, Counters, Endpoint, FlowStats, Frame, Host, MachineConfig, SendMode,
};
use crate::{Limit, LinkId, LinkProfile, Machine, Message, Pool, SendError, Time, Work};

/// A group takes another message, of any length, while less than this waits to be sent.
const QUEUE_BYTES: usize = 2 << 20;
/// Members are told apart by 16 bits.
const MAX_MEMBERS: usize = 16_384;

/// The protocol of one sender to one group.
#[derive(Debug)]
pub struct Sender {
    /// Has the session with each member.
    endpoint: Endpoint,
    topic: Topic,
    slow: Slow,
    counters: Counters,
    is_closing: bool,

    announcer: Announcer,
    roster: Roster,
    survey: Survey,
    is_surveyed: bool,
    prompts: Prompts,
    /// Room for the report that is being read.
    note: Vec<u8>,

    queue: Queue,
    /// Since when segments have waited for members to make room.
    blocked_since: Option<Time>,
    outlet: Outlet,
    history: History,
    open_block: OpenBlock,
    repairs: Repairs,
    flush: Flush,
}

impl Sender {
    /// A sender, whose port must also hear `name.senders`.
    pub fn new(name: GroupName, slow: Slow, mut config: MachineConfig<'_>) -> Self {
        config.settings.max_peers = config.settings.max_peers.min(MAX_MEMBERS);
        let audience = (config.multicast_hosts)(name.members);
        let host = *audience.last().expect("a driver has a link");
        let outlet = Outlet::new(Addr { host, port: name.members.port }, &config);
        let frame_size = config.links[host.link.index()].usual_frame;
        Self {
            topic: name.topic,
            slow,
            counters: Counters::default(),
            is_closing: false,
            announcer: Announcer::new(name, audience),
            roster: Roster::default(),
            survey: Survey::of_nobody(frame_size, config.settings.max_message),
            is_surveyed: false,
            prompts: Prompts::NONE,
            note: Vec::new(),
            queue: Queue::new(outlet.fragment_room(frame_size)),
            blocked_since: None,
            outlet,
            history: History::default(),
            open_block: OpenBlock::default(),
            repairs: Repairs::default(),
            flush: Flush::default(),
            endpoint: Endpoint::for_service(Service::Group, true, config),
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
        mode: SendMode,
    ) -> Result<(u64, Work), SendError> {
        self.check_send(message.len())?;
        let index = self.queue.next_message();
        self.counters.count_sent(message.len());
        self.endpoint.keep_spare_buffers();
        if self.roster.is_empty() {
            self.counters.messages_unheard += 1;
            self.queue.skip();
            self.flush.confirm(index + 1);
            return Ok((index, Work::Transmit));
        }
        let has_joined =
            self.queue.push(channel, message, mode == SendMode::Cork, self.endpoint.pool());
        Ok((index, if has_joined { Work::None } else { Work::Transmit }))
    }

    /// Asks the members to confirm everything queued. Returns a mark for [`Sender::is_flushed`].
    pub fn start_flush(&mut self) -> u64 {
        self.queue.release();
        let mark = self.queue.next_message();
        self.flush.start(mark);
        mark
    }

    /// Whether every present member has the messages before the mark.
    pub fn is_flushed(&self, mark: u64) -> bool {
        self.flush.has_passed(mark)
    }

    /// The members that were dropped or died without everything, since this was last asked.
    /// Those that a close has left behind stay so.
    pub fn take_casualties(&mut self) -> Vec<String> {
        if self.endpoint.is_closed() {
            self.roster.casualties().to_vec()
        } else {
            self.roster.take_casualties()
        }
    }

    /// The names of the members that have not confirmed everything.
    pub fn laggards(&self) -> impl Iterator<Item = &str> {
        self.roster
            .members()
            .filter(|member| self.is_behind(member))
            .map(|member| member.name.as_str())
    }

    /// The members' names.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.roster.members().map(|member| member.name.as_str())
    }

    /// The members.
    pub fn members(&self) -> impl Iterator<Item = MemberStats> {
        let accepted = self.history.total_bytes() + self.queue.bytes() as u64;
        self.roster.members().map(move |member| MemberStats {
            name: member.name.clone(),
            addr: member.addr,
            lag_bytes: accepted - member.bytes_read(&self.history),
            loss: member.loss,
            by_unicast: member.forwarding.is_some(),
        })
    }

    /// Whether [`Sender::poll_event`] has something.
    pub fn has_event(&self) -> bool {
        self.roster.has_event()
    }

    /// The oldest change that the application has not seen.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.roster.pop_event()
    }

    /// Drops a member and tells it. A flush does not count it as a failure.
    pub fn evict(&mut self, addr: Addr) {
        let member = self.roster.members().find(|member| member.addr == addr);
        if let Some(peer) = member.map(|member| member.peer) {
            self.dismiss(peer);
        }
    }

    /// Makes the sender known to a host that multicast may not reach, now and from time to time.
    pub fn invite(&mut self, host: Host) {
        if host.link == self.data_link() && !self.is_closing {
            self.announcer.invite(host);
        }
    }

    /// Caps the rate of multicast frames, in bits per second on the wire.
    pub fn set_max_rate(&mut self, bits_per_second: Option<NonZeroU64>) {
        self.outlet.set_max_rate(bits_per_second);
    }

    /// Takes no more messages or members, and closes once every member has everything.
    pub fn close_when_flushed(&mut self) {
        self.start_flush();
        self.is_closing = true;
    }

    /// Ends the group. Members that have everything see nothing; the others get an error.
    pub fn close(&mut self) {
        self.is_closing = true;
        self.announcer.stop();
        self.disband();
        self.endpoint.close();
        self.endpoint.for_each_peer(Endpoint::release);
    }

    /// Whether [`Sender::close`] or [`Sender::close_when_flushed`] has been called.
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

    /// The multicast flow, and then the session with each member, with its loss of multicast frames.
    pub fn flows(&self) -> impl Iterator<Item = FlowStats> {
        let (flight, next_frame) = (self.outlet.flight(), self.outlet.next_frame());
        let limit = if !self.queue.is_ready() {
            Limit::Application
        } else if self.blocked_since.is_some() {
            Limit::Credit
        } else if self.outlet.waits_for_window() {
            Limit::Window
        } else {
            Limit::Link
        };
        let unconfirmed = self.history.total_bytes() - self.history.bytes_before(self.survey.floor);
        let group = FlowStats {
            addr: self.outlet.destination(),
            window_frames: flight.window(),
            round_trip: flight.round_trip(),
            loss: flight.loss_share(),
            frame_size: self.survey.frame_size,
            frames_sent: next_frame - FrameNumber::FIRST,
            frames_resent: self.endpoint.counters().frames_resent,
            queued_bytes: self.queue.bytes() + unconfirmed as usize,
            limit,
        };
        let members = self.roster.members().filter_map(|member| {
            let flow = self.endpoint.flow(member.peer)?;
            // Nothing is lost to a member that multicast does not serve, unless its session loses it.
            Some(FlowStats { loss: member.forwarding.map_or(member.loss, |_| flow.loss), ..flow })
        });
        [group].into_iter().chain(members)
    }

    /// The link on which data is multicast.
    fn data_link(&self) -> LinkId {
        self.outlet.destination().host.link
    }
}

impl Machine for Sender {
    fn handle_frame(&mut self, now: Time, host: Host, frame: &Frame<'_>) {
        if let Some(question) = Question::asked_by(frame) {
            if !self.is_closing {
                let from = Addr { host, port: frame.source() };
                self.announcer.on_question(question, from, &mut self.endpoint);
            }
            return;
        }
        let (mut note, mut reporter) = (mem::take(&mut self.note), None);
        self.endpoint.handle_frame_with(now, host, frame, |peer, bytes| {
            bytes.clone_into(&mut note);
            reporter = Some(peer);
        });
        if let Some(peer) = reporter
            && let Err(reason) = self.on_report(now, peer, frame.waited, &note)
        {
            self.endpoint.counters_mut().drops.count(reason);
        }
        self.note = note;
    }

    fn handle_timeout(&mut self, now: Time) {
        self.endpoint.handle_timeout(now);
        if self.outlet.on_timeout(now) {
            self.probe_pacer();
        }
        self.poll_if_due(now);
        self.audit_if_due(now);
        self.announcer.on_timeout(now, &mut self.endpoint);
    }

    fn handle_links(&mut self, links: &[LinkProfile]) {
        self.endpoint.handle_links(links);
        self.is_surveyed = false;
    }

    fn uncork(&mut self) {
        self.queue.release();
    }

    fn poll_transmit(&mut self, now: Time, batches: &mut [Batch]) -> bool {
        self.read_letters(now);
        if !self.is_surveyed {
            self.survey(now);
        }
        if self.is_closing && !self.endpoint.is_closed() && !self.flush.is_waiting() {
            self.close();
            self.survey(now);
        }
        // Sessions go first, so that data cannot starve them, and last for what the data leads to.
        self.endpoint.poll_transmit(now, batches);
        let more = self.transmit(now, &mut batches[self.data_link().index()]);
        // With nobody to wait for, only the bytes sent tell when a member is too far behind.
        self.is_surveyed &= !self.survey.waits_for_nobody() || self.roster.is_empty();
        self.endpoint.poll_transmit(now, batches) | more
    }

    /// Only a poll works out what the reports that have come call for.
    fn is_quiet(&self, _: Time) -> bool {
        false
    }

    fn deadline(&self) -> Time {
        let own = self.announcer.deadline().min(self.prompts.deadline());
        own.min(self.outlet.deadline()).min(self.endpoint.deadline())
    }

    fn is_finished(&self) -> bool {
        self.endpoint.is_finished()
    }
}
