//! The sending end of a group.
//!
//! [`Sender`] has the application's calls and the event loop, and three parts: the [`Transmitter`]
//! moves the data, [`Membership`] deals with each member, and the [`Poller`] asks for reports.

mod announcer;
mod flow;
mod flush;
mod history;
mod link_choice;
mod member;
mod membership;
mod open_block;
mod policy;
mod poller;
mod queue;
mod repairs;
mod roster;
mod summary;
mod transmitter;

use std::num::NonZeroU64;

use self::announcer::Announcer;
use self::flow::Poll;
use self::link_choice::LinkChoice;
use self::member::Member;
pub use self::member::MemberStats;
use self::membership::Membership;
pub use self::policy::Slow;
use self::poller::Poller;
pub use self::roster::{Change, Event};
use self::transmitter::Transmitter;
use super::name::GroupName;
use crate::group::sessions::Sessions;
use crate::query::Question;
use crate::{
    Addr, Batch, Channel, Counters, FlowStats, Frame, Host, Job, JobOutput, MachineConfig, Role,
    SendMode,
};
use crate::{LinkProfile, Machine, Medium, Message, PathStats, Pool, SendError, Time, Work};

/// A group takes another message, of any length, while less than this waits to be sent.
const QUEUE_BYTES: usize = 2 << 20;
/// Members are told apart by 16 bits.
const MAX_MEMBERS: usize = 16_384;

/// The protocol of one sender to one group.
#[derive(Debug)]
pub struct Sender {
    /// Has the session with each member.
    sessions: Sessions,
    counters: Counters,
    announcer: Announcer,
    membership: Membership,
    transmitter: Transmitter,
    poller: Poller,
    /// The buffer for the report that is being read.
    report: Vec<u8>,
}

impl Sender {
    /// A sender, whose port must also hear `name.senders`.
    pub fn new(name: GroupName, slow: Slow, mut config: MachineConfig<'_>) -> Self {
        config.settings.max_peers = config.settings.max_peers.min(MAX_MEMBERS);
        let audience = (config.multicast_hosts)(name.members);
        let link_choice = LinkChoice::new(&audience, config.links);
        Self {
            counters: Counters::default(),
            announcer: Announcer::new(name, audience),
            membership: Membership::new(name.topic(), slow, config.defer_queue.deferrer()),
            transmitter: Transmitter::new(link_choice, name.members.port, &config),
            poller: Poller::IDLE,
            report: Vec::new(),
            sessions: Sessions::new(Role::Listener, config),
        }
    }

    /// Whether [`Sender::send`] would do something other than fail with [`SendError::Full`].
    pub fn has_room(&self) -> bool {
        self.is_closed() || self.transmitter.queued_bytes() < QUEUE_BYTES
    }

    /// Checks a message of `len` bytes as [`Sender::send`] would.
    #[inline]
    pub fn check_send(&self, len: usize) -> Result<(), SendError> {
        match self.transmitter.summary().max_message {
            _ if self.is_closed() => Err(SendError::Closed),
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
        message: &Message<'_>,
        mode: SendMode,
    ) -> Result<(u64, Work), SendError> {
        self.check_send(message.len())?;
        self.counters.count_sent(message.len());
        self.sessions.table_mut().on_pool_used();
        if self.membership.roster().is_empty() {
            self.counters.messages_unheard += 1;
            return Ok((self.transmitter.skip_message(), Work::Transmit));
        }
        Ok(self.transmitter.push(channel, message, mode, self.sessions.table().pool()))
    }

    /// Asks the members to confirm everything queued. Returns a mark for [`Sender::is_flushed`].
    pub fn start_flush(&mut self) -> u64 {
        self.transmitter.start_flush()
    }

    /// Whether every present member has the messages before the mark.
    pub fn is_flushed(&self, mark: u64) -> bool {
        self.transmitter.flush().has_passed(mark)
    }

    /// The members that were dropped or died without everything, since this was last asked.
    /// After a close the list is kept, so that every caller sees it.
    pub fn take_casualties(&mut self) -> Vec<String> {
        if self.sessions.table().is_closed() {
            self.membership.roster().casualties().to_vec()
        } else {
            self.membership.take_casualties()
        }
    }

    /// The names of the members that have not confirmed everything.
    pub fn laggards(&self) -> impl Iterator<Item = &str> {
        let members = self.membership.roster().members();
        members.filter(|member| !self.transmitter.is_confirmed_by(member)).map(Member::name)
    }

    /// How many members have confirmed the message with this index. Those that have left or been
    /// dropped since still count, and those that have died do not.
    pub fn confirmations(&self, index: u64) -> usize {
        self.membership.roster().confirmations(index)
    }

    /// The names of the members that have yet to confirm it, and still may.
    pub fn lacking(&self, index: u64) -> impl Iterator<Item = &str> {
        let members = self.membership.roster().members();
        members.filter(move |member| member.lacks(index)).map(Member::name)
    }

    /// Whether `count` members have confirmed it, or never will.
    pub fn is_quorum_decided(&self, index: u64, count: usize) -> bool {
        let missing = count.saturating_sub(self.confirmations(index));
        missing == 0 || self.lacking(index).count() < missing
    }

    /// The members' names.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.membership.roster().members().map(Member::name)
    }

    /// The members.
    pub fn members(&self) -> impl Iterator<Item = MemberStats> {
        let accepted =
            self.transmitter.history().total_bytes() + self.transmitter.queued_bytes() as u64;
        self.membership.roster().members().map(move |member| MemberStats {
            name: member.name().to_owned(),
            addr: member.addr(),
            messages: member.messages(),
            lag_bytes: accepted - member.bytes_read(self.transmitter.history()),
            loss: member.loss(),
            by_unicast: member.is_unicast(),
        })
    }

    /// Whether [`Sender::poll_event`] has something.
    pub fn has_event(&self) -> bool {
        self.membership.roster().has_event()
    }

    /// The oldest change that the application has not seen.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.membership.pop_event()
    }

    /// Drops a member and tells it. A flush does not count it as a failure.
    pub fn evict(&mut self, addr: Addr) {
        let member = self.membership.roster().members().find(|member| member.addr() == addr);
        if let Some(peer) = member.map(Member::peer) {
            self.membership.drop_member(peer, &mut self.sessions);
        }
    }

    /// Makes the sender known to a host that multicast may not reach, now and from time to time.
    pub fn invite(&mut self, host: Host) {
        let links = self.sessions.endpoint().links();
        let medium = links[host.link.index()].medium;
        if medium != Medium::Memory && !self.is_closed() {
            medium.links(links).for_each(|link| self.announcer.invite(Host { link, ..host }));
        }
    }

    /// Caps the rate of multicast frames, in bits per second on the wire.
    pub fn set_max_rate(&mut self, bits_per_second: Option<NonZeroU64>) {
        self.transmitter.flow_mut().set_max_rate(bits_per_second);
    }

    /// Takes no more messages or members, and closes once every member has everything.
    pub fn close_when_flushed(&mut self) {
        self.start_flush();
        self.membership.close();
    }

    /// Ends the group. Members that have everything see nothing; the others get an error.
    pub fn close(&mut self) {
        self.membership.close();
        self.announcer.stop();
        self.membership.remove_all(&self.transmitter, &mut self.sessions);
        self.sessions.close();
    }

    /// Whether [`Sender::close`] or [`Sender::close_when_flushed`] has been called.
    pub fn is_closed(&self) -> bool {
        self.membership.is_closed()
    }

    /// Stops waiting for the members to hear of the close.
    pub fn abandon(&mut self) {
        self.sessions.table_mut().abandon();
    }

    /// The running totals of the group and its sessions.
    pub fn counters(&self) -> Counters {
        self.counters.with_frames_of(self.sessions.table().counters())
    }

    /// The pool from which to copy a long message before sending it.
    pub fn pool(&self) -> &Pool {
        self.sessions.table().pool()
    }

    /// The multicast flow, and then the session with each member, with its loss of multicast frames.
    pub fn flows(&self) -> impl Iterator<Item = FlowStats> {
        let members = self.membership.roster().members().filter_map(|member| {
            let stats = self.sessions.table().flow(member.peer())?;
            // A member that is served by unicast loses only what its session loses.
            let loss = if member.is_unicast() { stats.loss } else { member.loss() };
            Some(FlowStats { loss, ..stats })
        });
        [self.transmitter.stats(&self.sessions.table().counters())].into_iter().chain(members)
    }

    fn restart_polls(&mut self, now: Time) {
        let round_trip = self.transmitter.flow().flight().round_trip();
        self.poller.restart(now, self.membership.roster().len(), round_trip);
    }

    fn update_membership(&mut self, now: Time) {
        let former_acker = self.transmitter.summary().acker;
        self.membership.update(now, &mut self.transmitter, &mut self.sessions);
        // The probe that is outstanding names the former acker, so the new one needs its own.
        if self.transmitter.summary().acker != former_acker
            && self.transmitter.flow().flight().probe().has_fired()
        {
            self.poller.request(Poll::ThoseWithGaps);
        }
    }

    /// Sends data and then a poll. Returns whether there is more to send than one call allows.
    fn transmit(&mut self, now: Time, batch: &mut Batch) -> bool {
        let sent = self.transmitter.transmit(now, batch, self.sessions.table_mut().counters_mut());
        self.membership.send_unicast(&self.transmitter, &mut self.sessions);
        let is_flush_poll_due = self.transmitter.take_flush_poll();
        if is_flush_poll_due {
            let end = self.transmitter.history().end();
            self.poller.request(Poll::Everyone);
            self.membership.poll_each(&self.transmitter, &mut self.sessions, |member| {
                member.is_unicast() && member.next() < end
            });
        }
        if sent.awaits_reports || is_flush_poll_due {
            self.restart_polls(now);
        }
        if !batch.is_full()
            && let Some(poll) = self.poller.take_pending()
        {
            self.transmitter.send_poll(now, poll, batch, self.sessions.table_mut().counters_mut());
        }
        batch.is_full() || sent.has_more
    }
}

impl Machine for Sender {
    fn handle_frame(&mut self, now: Time, host: Host, frame: &Frame<'_>) {
        if let Some(question) = Question::asked_by(frame) {
            if !self.is_closed() {
                let from = Addr { host, port: frame.source() };
                self.announcer.on_question(question, from, &mut self.sessions);
            }
            return;
        }
        let mut reporter = None;
        self.sessions.handle_frame(now, host, frame, |peer, datagram| {
            datagram.clone_into(&mut self.report);
            reporter = Some(peer);
        });
        let Some(peer) = reporter else { return };
        match self.membership.on_report(
            now,
            peer,
            frame.waited,
            &self.report,
            &mut self.transmitter,
        ) {
            Ok(member) if self.poller.on_report(now, member) => self.restart_polls(now),
            Ok(_) => {}
            Err(reason) => self.sessions.table_mut().counters_mut().drops.count(reason),
        }
    }

    fn handle_timeout(&mut self, now: Time) {
        let Self { sessions, announcer, membership, transmitter, poller, .. } = self;
        sessions.endpoint_mut().handle_timeout(now);
        if transmitter.flow_mut().on_timeout(now) {
            poller.probe_acker(membership, transmitter, sessions);
        }
        poller.poll_if_due(now, membership, transmitter, sessions);
        poller.check_if_due(now, membership, transmitter, sessions);
        announcer.on_timeout(now, sessions);
    }

    fn handle_links(&mut self, links: &[LinkProfile]) {
        self.sessions.endpoint_mut().handle_links(links);
        self.membership.invalidate_summary();
    }

    fn handle_job(&mut self, now: Time, output: JobOutput) {
        self.sessions.endpoint_mut().handle_job(now, output);
    }

    fn poll_job(&mut self) -> Option<Job> {
        self.sessions.endpoint_mut().poll_job()
    }

    fn catch_up(&mut self) {
        self.sessions.table_mut().catch_up();
    }

    fn uncork(&mut self) {
        self.transmitter.uncork();
    }

    fn poll_transmit(&mut self, now: Time, batches: &mut [Batch]) -> bool {
        self.membership.handle_session_events(now, &mut self.transmitter, &mut self.sessions);
        self.update_membership(now);
        if self.is_closed()
            && !self.sessions.table().is_closed()
            && !self.transmitter.flush().is_waiting()
        {
            self.close();
            self.update_membership(now);
        }
        if self.transmitter.choose_link() {
            self.membership.on_link_changed(self.transmitter.link(), &self.sessions);
            self.update_membership(now);
        }
        if let Some(host) = self.transmitter.link_trial(now) {
            self.announcer.announce(host, &mut self.sessions);
        }
        // The sessions go first, so that data cannot starve them, and again last, to send the
        // unicast segments and polls that `transmit` has queued.
        self.sessions.poll_transmit(now, batches);
        let has_more = self.transmit(now, &mut batches[self.transmitter.link().index()]);
        self.sessions.poll_transmit(now, batches) | has_more
    }

    /// Never, because reports are acted on only in [`Machine::poll_transmit`].
    fn is_quiet(&self, _: Time) -> bool {
        false
    }

    fn deadline(&self) -> Time {
        let own = self.announcer.deadline().min(self.poller.deadline());
        own.min(self.transmitter.flow().deadline()).min(self.sessions.endpoint().deadline())
    }

    fn is_finished(&self) -> bool {
        self.sessions.endpoint().is_finished()
    }

    fn identify(&mut self, addr: Addr) -> Addr {
        self.sessions.endpoint_mut().identify(addr)
    }

    fn paths(&self) -> Vec<(Addr, PathStats)> {
        self.sessions.endpoint().paths()
    }
}
