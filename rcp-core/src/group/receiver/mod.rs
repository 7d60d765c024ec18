//! The receiving end of a group: it finds the senders, and takes a feed from each.

mod assembly;
mod deliveries;
mod feed;
mod reordering;
mod reporting;
mod room;
mod search;
mod tie;
mod window;

use zerocopy::FromBytes;

use self::deliveries::Deliveries;
pub use self::deliveries::{Interruption, Next, Origin};
use self::feed::Feed;
use self::search::Search;
use self::tie::Tie;
use super::GroupName;
use super::wire::{Letter, Poke};
use crate::query::{self, Question, Topic};
use crate::wire::{Kind, Service};
use crate::{Addr, Batch, Body, Cause, Counters, DropReason, Endpoint, FlowStats, MachineConfig};
use crate::{Frame, Hint, Host, LinkProfile, Machine, Pool, Time, Work};

/// The most senders that a member follows at a time.
const MAX_SENDERS: usize = 256;

/// The protocol of one member of one group.
#[derive(Debug)]
pub struct Receiver {
    /// Has the session with each sender.
    endpoint: Endpoint,
    topic: Topic,
    own_name: String,
    search: Search,
    ties: Vec<Tie>,
    deliveries: Deliveries,
    /// What was wrong with the last sender that could not be followed.
    mismatch: Option<(Addr, Hint)>,
    counters: Counters,
    plaintext: Vec<u8>,
}

impl Receiver {
    /// A member called `own_name`, whose port must also hear `name.members`.
    pub fn new(name: GroupName, own_name: &str, config: MachineConfig<'_>) -> Self {
        Self {
            search: Search::new(name, &config),
            endpoint: Endpoint::for_service(Service::Group, false, config),
            topic: name.topic,
            own_name: own_name.into(),
            ties: Vec::new(),
            deliveries: Deliveries::default(),
            mismatch: None,
            counters: Counters::default(),
            plaintext: Vec::new(),
        }
    }

    /// What is next, if anything.
    #[inline]
    pub fn peek(&self) -> Option<Next> {
        self.deliveries.peek()
    }

    /// Passes the interruption that is next.
    pub fn skip_interruption(&mut self) {
        self.deliveries.skip_interruption();
    }

    /// Hands the message that is next to `take`.
    #[inline]
    pub fn receive<T>(&mut self, take: impl FnOnce(Body<'_>, Origin) -> T) -> Option<(T, Work)> {
        let (taken, consumed) = self.deliveries.pop(|body, origin| {
            self.counters.messages_received += 1;
            self.counters.bytes_received += body.len() as u64;
            take(body, origin)
        })?;
        let Some(chunk) = consumed else { return Some((taken, Work::None)) };
        self.endpoint.keep_spare_buffers();
        let is_report_due = self.ties.iter_mut().any(|tie| tie.on_consumed(chunk));
        Some((taken, if is_report_due { Work::Transmit } else { Work::None }))
    }

    /// Asks the senders that have dropped this member to take it back.
    pub fn rejoin(&mut self) {
        for tie in &mut self.ties {
            tie.rejoin(Letter::Join(&self.topic, &self.own_name), &mut self.endpoint);
        }
    }

    /// The senders whose messages this member gets.
    pub fn senders(&self) -> impl Iterator<Item = Addr> {
        self.ties.iter().filter(|tie| tie.feed().is_some()).map(Tie::sender)
    }

    /// The last sender that was heard and could not be followed, and why.
    pub fn mismatch(&self) -> Option<(Addr, Hint)> {
        self.mismatch
    }

    /// Leaves the group. What has not been read is lost.
    pub fn close(&mut self) {
        self.search.stop();
        self.deliveries = Deliveries::default();
        self.endpoint.close();
        for tie in self.ties.drain(..) {
            self.endpoint.reset(tie.peer());
            self.endpoint.release(tie.peer());
        }
    }

    /// Whether [`Receiver::close`] has been called.
    pub fn is_closed(&self) -> bool {
        self.endpoint.is_closed()
    }

    /// The running totals of the member and its sessions.
    pub fn counters(&self) -> Counters {
        self.counters.with_frames_of(self.endpoint.counters())
    }

    /// The length of the messages that have begun to arrive, from senders that go by the
    /// answers of another member. Their frames lose nothing by waiting a moment.
    pub fn unhurried_bytes(&self) -> u64 {
        self.feeds().map(Feed::unhurried_bytes).sum()
    }

    /// The pool that received messages are kept in.
    pub fn pool(&self) -> &Pool {
        self.endpoint.pool()
    }

    /// The session with each sender, with the loss of its multicast frames.
    pub fn flows(&self) -> impl Iterator<Item = FlowStats> {
        self.ties.iter().filter_map(|tie| {
            let flow = self.endpoint.flow(tie.peer())?;
            Some(FlowStats { loss: tie.feed().map_or(flow.loss, Feed::loss), ..flow })
        })
    }

    fn feeds(&self) -> impl Iterator<Item = &Feed> {
        self.ties.iter().filter_map(Tie::feed)
    }

    #[inline]
    fn on_group_frame(&mut self, now: Time, frame: &Frame<'_>) -> Result<(), DropReason> {
        frame.check_version()?;
        let has_its_feed =
            |tie: &&mut Tie| tie.feed().is_some_and(|feed| feed.id == frame.session());
        let tie = self.ties.iter_mut().find(has_its_feed).ok_or(DropReason::UnknownSession)?;
        tie.on_group_frame(
            now,
            frame,
            &mut self.plaintext,
            &mut self.endpoint,
            &mut self.deliveries,
        )
    }

    /// An announcement is met with a question, and the answer to that with a session.
    fn on_answer(
        &mut self,
        from: Addr,
        question: Question,
        frame: &Frame<'_>,
    ) -> Result<(), DropReason> {
        if question.topic != self.topic || self.is_closed() {
            return Err(DropReason::Misdirected);
        }
        if self.ties.iter().any(|tie| tie.sender() == from) {
            return Ok(());
        }
        if let Err(hint) = query::verify(frame, from.host, self.endpoint.settings().key.as_ref()) {
            self.mismatch = Some((from, hint));
            return Err(DropReason::NotAuthentic);
        }
        if self.ties.len() >= MAX_SENDERS || !self.deliveries.has_room_for_a_feed() {
            return Err(DropReason::NoRoom);
        }
        if question == self.search.question() {
            let join = Letter::Join(&self.topic, &self.own_name);
            self.ties.push(Tie::new(from, join, &mut self.endpoint).ok_or(DropReason::NoRoom)?);
        } else {
            self.search.ask(from, &mut self.endpoint);
        }
        Ok(())
    }

    fn on_session_frame(&mut self, now: Time, host: Host, frame: &Frame<'_>) {
        self.endpoint.handle_frame_with(now, host, frame, |peer, note| {
            let feed = self.ties.iter_mut().find(|tie| tie.peer() == peer).and_then(Tie::feed_mut);
            if let (Some(feed), Ok(poke)) = (feed, Poke::ref_from_bytes(note)) {
                feed.on_poke(now, poke);
            }
        });
        // At once, since the very next frame may need the key that a letter brings.
        self.read_letters(now);
    }

    /// Acts on what has happened in the senders' sessions.
    fn read_letters(&mut self, now: Time) {
        while let Some(peer) = self.endpoint.poll_changed() {
            let Some(place) = self.ties.iter().position(|tie| tie.peer() == peer) else { continue };
            if self.ties[place].read_letters(now, &mut self.endpoint, &mut self.deliveries) {
                self.search.on_admitted(now);
            }
            let Err(cause) = self.endpoint.is_open(peer) else { continue };
            let mut tie = self.ties.swap_remove(place);
            tie.end(cause, &mut self.deliveries);
            if let Cause::Unreachable(Some(hint)) = cause {
                self.mismatch = Some((tie.sender(), hint));
            }
            self.endpoint.release(peer);
            self.search.on_session_ended();
        }
    }
}

impl Machine for Receiver {
    #[inline]
    fn handle_frame(&mut self, now: Time, host: Host, frame: &Frame<'_>) {
        let handled = if frame.kind == Kind::Group {
            self.on_group_frame(now, frame)
        } else if let Some(question) = Question::answered_by(frame) {
            self.on_answer(Addr { host, port: frame.source() }, question, frame)
        } else {
            return self.on_session_frame(now, host, frame);
        };
        let counters = self.endpoint.counters_mut();
        counters.frames_received += 1;
        if let Err(reason) = handled {
            counters.drops.count(reason);
        }
    }

    fn handle_timeout(&mut self, now: Time) {
        self.endpoint.handle_timeout(now);
        self.read_letters(now);
        self.search.on_timeout(now, self.ties.is_empty(), &mut self.endpoint);
    }

    fn handle_links(&mut self, links: &[LinkProfile]) {
        self.endpoint.handle_links(links);
    }

    fn uncork(&mut self) {}

    fn poll_transmit(&mut self, now: Time, batches: &mut [Batch]) -> bool {
        for tie in &mut self.ties {
            let peer = tie.peer();
            if let Some(feed) = tie.feed_mut().filter(|feed| feed.report_due() <= now) {
                feed.report(now, |note| self.endpoint.send_datagram(peer, note));
            }
        }
        self.endpoint.poll_transmit(now, batches)
    }

    fn is_quiet(&self, now: Time) -> bool {
        self.feeds().all(|feed| feed.report_due() > now) && self.endpoint.is_quiet(now)
    }

    fn deadline(&self) -> Time {
        let reports = self.feeds().map(Feed::report_due);
        reports.fold(self.endpoint.deadline().min(self.search.deadline()), Time::min)
    }

    fn is_finished(&self) -> bool {
        self.endpoint.is_finished()
    }
}
