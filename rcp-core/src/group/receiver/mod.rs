//! The receiving end of a group: it finds the senders, and takes a feed from each.

mod assembly;
mod feed;
mod reporting;
mod window;

use std::collections::VecDeque;
use std::mem;

use zerocopy::FromBytes;

use self::feed::{Feed, Sink};
use super::GroupName;
use super::backoff::Backoff;
use super::wire::{Letter, Poke};
use crate::query::{self, Question, Target};
use crate::receive::{Inbox, Parcel};
use crate::sequence::MessageIndex;
use crate::wire::{Kind, Service};
use crate::{
    Addr, Batch, Body, Cause, Counters, DropReason, Endpoint, FlowStats, Frame, Hint, Host,
    LinkProfile,
};
use crate::{Foundation, Machine, Nanos, PeerId, Pool, Time, Work};

/// The most senders that a member follows at a time.
const MAX_SENDERS: usize = 256;
/// A member follows no new sender while this many ended feeds have left something unread.
const MAX_UNREAD_ENDINGS: usize = 256;
const FIRST_QUERY_PAUSE: Nanos = Nanos::from_millis(2);
/// Senders make themselves known, so asking on is only for a member that cannot hear them.
const SLOWEST_QUERY_ALONE: Nanos = Nanos::from_secs(1);
const SLOWEST_QUERY: Nanos = Nanos::from_secs(8);

/// Where a message comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    /// The sender's own port.
    pub sender: Addr,
    /// How many messages it had sent before this one.
    pub index: u64,
}

/// Why a sender's messages stop here, before their end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interruption {
    /// It has dropped this member, which may rejoin.
    Dropped(Addr),
    /// Its session has ended.
    Lost(Addr, Cause),
}

/// What a member's application is to see next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// A message of this length.
    Message(usize),
    /// An error.
    Interruption(Interruption),
}

#[derive(Debug)]
enum Standing {
    Asking,
    Fed(Box<Feed>),
    Dropped,
    Ended,
}

/// The session with one sender.
#[derive(Debug)]
struct Tie {
    peer: PeerId,
    addr: Addr,
    standing: Standing,
    /// Tells this feed's parcels from those of earlier ones.
    serial: u64,
}

/// The parcels of all feeds, and the interruptions between them.
#[derive(Debug, Default)]
struct Deliveries {
    inbox: Inbox<(u64, Origin)>,
    pushed: u64,
    popped: u64,
    /// Each comes after that many parcels; `None` is a feed that ended well.
    endings: VecDeque<(u64, Option<Interruption>)>,
}

/// The protocol of one member of one group.
#[derive(Debug)]
pub struct Receiver {
    endpoint: Endpoint,
    name: GroupName,
    own_name: String,
    /// The address of the senders' set on each link.
    senders: Vec<Host>,
    queries: Backoff,
    /// Only an answer with this nonce starts a session, so a replayed one starts nothing.
    nonce: u64,
    ties: Vec<Tie>,
    last_serial: u64,
    deliveries: Deliveries,
    /// What was wrong with the last sender that could not be followed.
    mismatch: Option<(Addr, Hint)>,
    counters: Counters,
    plaintext: Vec<u8>,
}

impl Deliveries {
    fn sink<'a>(
        &'a mut self,
        serial: u64,
        sender: Addr,
        pool: &'a Pool,
    ) -> Sink<'a, impl FnMut(MessageIndex, Parcel)> {
        let deliver = move |index: MessageIndex, parcel| {
            self.pushed += 1;
            self.inbox.push((serial, Origin { sender, index: index.count() }), parcel);
        };
        Sink { pool, deliver }
    }

    fn end(&mut self, interruption: Option<Interruption>) {
        self.endings.push_back((self.pushed, interruption));
        self.tidy();
    }

    #[inline]
    fn tidy(&mut self) {
        while self
            .endings
            .front()
            .is_some_and(|ending| ending.0 <= self.popped && ending.1.is_none())
        {
            self.endings.pop_front();
        }
    }
}

impl Receiver {
    /// A member called `own_name`, whose port must also hear `name.members`.
    pub fn new(name: GroupName, own_name: &str, foundation: Foundation<'_>) -> Self {
        let (senders, seed) = ((foundation.multicast_hosts)(name.senders), foundation.seed);
        Self {
            endpoint: Endpoint::for_service(Service::Group, false, foundation),
            name,
            own_name: own_name.into(),
            senders,
            queries: Backoff::new(Time(0), FIRST_QUERY_PAUSE),
            nonce: fastrand::Rng::with_seed(!seed).u64(1..u64::MAX / 2),
            ties: Vec::new(),
            last_serial: 0,
            deliveries: Deliveries::default(),
            mismatch: None,
            counters: Counters::default(),
            plaintext: Vec::new(),
        }
    }

    /// What is next, if anything.
    #[inline]
    pub fn peek(&self) -> Option<Next> {
        match self.deliveries.endings.front() {
            Some(&(after, Some(interruption))) if after <= self.deliveries.popped => {
                Some(Next::Interruption(interruption))
            }
            _ => self.deliveries.inbox.peek().map(|message| Next::Message(message.len())),
        }
    }

    /// Passes the interruption that is next.
    pub fn skip_interruption(&mut self) {
        if let Some(Next::Interruption(_)) = self.peek() {
            self.deliveries.endings.pop_front();
            self.deliveries.tidy();
        }
    }

    /// Hands the message that is next to `take`.
    #[inline]
    pub fn receive<T>(&mut self, take: impl FnOnce(Body<'_>, Origin) -> T) -> Option<(T, Work)> {
        let (taken, finished) = self.deliveries.inbox.pop(|(_, origin), _, body| {
            self.counters.messages_received += 1;
            self.counters.bytes_received += body.len() as u64;
            origin.index += 1;
            take(body, Origin { index: origin.index - 1, ..*origin })
        })?;
        let Some(((serial, _), receipt)) = finished else { return Some((taken, Work::None)) };
        self.deliveries.popped += 1;
        self.deliveries.tidy();
        self.endpoint.keep_spare_buffers();
        let is_report_due = self
            .ties
            .iter_mut()
            .filter(|tie| tie.serial == serial)
            .any(|tie| tie.feed().is_some_and(|feed| feed.on_consumed(receipt.len)));
        Some((taken, if is_report_due { Work::Transmit } else { Work::None }))
    }

    /// Asks the senders that have dropped this member to take it back.
    pub fn rejoin(&mut self) {
        for tie in self.ties.iter_mut().filter(|tie| matches!(tie.standing, Standing::Dropped)) {
            tie.standing = Standing::Asking;
            Letter::Join(&self.name.topic, &self.own_name)
                .write(&[], |parts| self.endpoint.send_letter(tie.peer, parts));
        }
    }

    /// The senders whose messages this member gets.
    pub fn senders(&self) -> impl Iterator<Item = Addr> {
        self.ties.iter().filter(|tie| matches!(tie.standing, Standing::Fed(_))).map(|tie| tie.addr)
    }

    /// The last sender that was heard and could not be followed, and why.
    pub fn mismatch(&self) -> Option<(Addr, Hint)> {
        self.mismatch
    }

    /// Leaves the group. What has not been read is lost.
    pub fn close(&mut self) {
        (self.queries, self.deliveries) = (Backoff::STOPPED, Deliveries::default());
        self.endpoint.close();
        for tie in self.ties.drain(..) {
            self.endpoint.reset(tie.peer);
            self.endpoint.release(tie.peer);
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
        let partial = |tie: &Tie| match &tie.standing {
            Standing::Fed(feed) => feed.unhurried_bytes(),
            _ => 0,
        };
        self.ties.iter().map(partial).sum()
    }

    /// The pool that received messages are kept in.
    pub fn pool(&self) -> &Pool {
        self.endpoint.pool()
    }

    /// The session with each sender.
    pub fn flows(&self) -> impl Iterator<Item = FlowStats> {
        self.endpoint.flows()
    }

    #[inline]
    fn on_group_frame(&mut self, now: Time, frame: &Frame<'_>) -> Result<(), DropReason> {
        frame.check_version()?;
        let is_its_feed = |tie: &&mut Tie| matches!(&tie.standing, Standing::Fed(feed) if feed.id == frame.session());
        let tie = self.ties.iter_mut().find(is_its_feed).ok_or(DropReason::UnknownSession)?;
        let mut sink = self.deliveries.sink(tie.serial, tie.addr, self.endpoint.pool());
        let handled = tie
            .feed()
            .map_or(Ok(()), |feed| feed.on_frame(now, frame, &mut self.plaintext, &mut sink));
        drop(sink);
        if handled == Err(DropReason::Violation) {
            tie.break_off(&mut self.endpoint, &mut self.deliveries);
        }
        handled
    }

    /// An announcement is met with a question, and the answer to that with a session.
    fn on_answer(
        &mut self,
        from: Addr,
        question: Question,
        frame: &Frame<'_>,
    ) -> Result<(), DropReason> {
        if question.topic != self.name.topic || self.is_closed() {
            return Err(DropReason::Misdirected);
        }
        if self.ties.iter().any(|tie| tie.addr == from) {
            return Ok(());
        }
        if let Err(hint) = query::verify(frame, from.host, self.endpoint.settings().key.as_ref()) {
            self.mismatch = Some((from, hint));
            return Err(DropReason::NotAuthentic);
        }
        if self.ties.len() >= MAX_SENDERS || self.deliveries.endings.len() >= MAX_UNREAD_ENDINGS {
            return Err(DropReason::NoRoom);
        }
        if question != self.question() {
            self.ask(from, Target::Owned(from.port));
            return Ok(());
        }
        let peer = self.endpoint.connect(from).map_err(|_| DropReason::NoRoom)?;
        self.ties.push(Tie { peer, addr: from, standing: Standing::Asking, serial: 0 });
        Letter::Join(&self.name.topic, &self.own_name)
            .write(&[], |parts| self.endpoint.send_letter(peer, parts));
        Ok(())
    }

    fn question(&self) -> Question {
        Question { topic: self.name.topic, nonce: self.nonce.to_be_bytes() }
    }

    fn ask(&mut self, to: Addr, target: Target) {
        let query = self.question().query(self.endpoint.port(), target);
        self.endpoint.send_loose(to, query);
    }

    fn read_letters(&mut self, now: Time, peer: PeerId) {
        let Some(place) = self.ties.iter().position(|tie| tie.peer == peer) else { return };
        let (tie, pool, settings) =
            (&mut self.ties[place], self.endpoint.pool().clone(), self.endpoint.settings().clone());
        let max_frame = self.endpoint.links().last().map_or(usize::MAX, |link| link.max_frame);
        let mut read = |bytes: &[u8], tie: &mut Tie, deliveries: &mut Deliveries| {
            match (Letter::parse(bytes)?, &mut tie.standing) {
                (Letter::Start(start), Standing::Asking) => {
                    self.last_serial += 1;
                    tie.serial = self.last_serial;
                    self.queries = Backoff::new(now + SLOWEST_QUERY_ALONE, SLOWEST_QUERY_ALONE);
                    tie.standing = Standing::Fed(Box::new(Feed::new(start, &settings, max_frame)?));
                }
                (Letter::Segment(number, segment), Standing::Fed(feed)) => {
                    feed.on_forwarded(
                        now,
                        number,
                        segment,
                        &mut deliveries.sink(tie.serial, tie.addr, &pool),
                    )?;
                }
                (Letter::Dropped, Standing::Fed(_)) => {
                    tie.standing = Standing::Dropped;
                    deliveries.end(Some(Interruption::Dropped(tie.addr)));
                }
                (Letter::End, Standing::Fed(_)) => {
                    tie.standing = Standing::Ended;
                    deliveries.end(None);
                }
                _ => return Err(DropReason::Violation),
            }
            Ok(())
        };
        while let Some((read, _)) =
            self.endpoint.pop_from(peer, |bytes| read(bytes, tie, &mut self.deliveries))
        {
            if read.is_err() {
                tie.break_off(&mut self.endpoint, &mut self.deliveries);
            }
        }
        let Err(cause) = self.endpoint.is_open(peer) else { return };
        match (self.ties.swap_remove(place), cause) {
            (Tie { standing: Standing::Fed(_), addr, .. }, _) => {
                self.deliveries.end(Some(Interruption::Lost(addr, cause)))
            }
            (Tie { addr, .. }, Cause::Unreachable(Some(hint))) => {
                self.mismatch = Some((addr, hint))
            }
            _ => {}
        }
        self.endpoint.release(peer);
        self.nonce += 1;
    }
}

impl Tie {
    #[inline]
    fn feed(&mut self) -> Option<&mut Feed> {
        if let Standing::Fed(feed) = &mut self.standing { Some(feed) } else { None }
    }

    /// The sender has broken the protocol.
    fn break_off(&mut self, endpoint: &mut Endpoint, deliveries: &mut Deliveries) {
        if let Standing::Fed(_) = mem::replace(&mut self.standing, Standing::Ended) {
            deliveries.end(Some(Interruption::Lost(self.addr, Cause::Violation)));
        }
        endpoint.reset(self.peer);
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
            self.endpoint.handle_frame_with(now, host, frame, |peer, note| {
                let feed = self.ties.iter_mut().find(|tie| tie.peer == peer).and_then(Tie::feed);
                if let (Some(feed), Ok(poke)) = (feed, Poke::ref_from_bytes(note)) {
                    feed.on_poke(now, poke);
                }
            });
            // At once, since the very next frame may need the key that a letter brings.
            while let Some(peer) = self.endpoint.poll_news() {
                self.read_letters(now, peer);
            }
            return;
        };
        let counters = self.endpoint.counters_mut();
        counters.frames_received += 1;
        if let Err(reason) = handled {
            counters.drops.count(reason);
        }
    }

    fn handle_timeout(&mut self, now: Time) {
        self.endpoint.handle_timeout(now);
        while let Some(peer) = self.endpoint.poll_news() {
            self.read_letters(now, peer);
        }
        if self
            .queries
            .fire(now, if self.ties.is_empty() { SLOWEST_QUERY_ALONE } else { SLOWEST_QUERY })
            .is_some()
        {
            for host in self.senders.clone() {
                self.ask(
                    Addr { host, port: self.name.senders.port },
                    Target::Shared(self.name.senders.port),
                );
            }
        }
    }

    fn handle_links(&mut self, links: &[LinkProfile]) {
        self.endpoint.handle_links(links);
    }

    fn release_held(&mut self) {}

    fn poll_transmit(&mut self, now: Time, batches: &mut [Batch]) -> bool {
        for tie in &mut self.ties {
            let peer = tie.peer;
            if let Some(feed) = tie.feed().filter(|feed| feed.report_due() <= now) {
                feed.report(now, |note| self.endpoint.send_note(peer, note));
            }
        }
        self.endpoint.poll_transmit(now, batches)
    }

    fn deadline(&self) -> Time {
        let reports = self.ties.iter().map(|tie| {
            if let Standing::Fed(feed) = &tie.standing { feed.report_due() } else { Time::NEVER }
        });
        reports.fold(self.endpoint.deadline().min(self.queries.deadline()), Time::min)
    }

    fn is_finished(&self) -> bool {
        self.endpoint.is_finished()
    }
}
