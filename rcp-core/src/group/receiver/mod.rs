//! The receiving end of a group: it finds the senders, and receives a multicast flow from each.

mod assembly;
mod credit;
mod deliveries;
mod discovery;
mod flow;
mod reordering;
mod report_timer;
mod session;
mod window;

use std::mem;

use zerocopy::FromBytes;

use self::deliveries::Deliveries;
pub use self::deliveries::{Interruption, Next, Origin};
use self::discovery::Discovery;
use self::flow::ReceiveFlow;
use self::session::MemberSession;
use super::name::GroupName;
use super::wire::{ControlMessage, UnicastPoll};
use crate::group::sessions::Sessions;
use crate::limits::MAX_RECEIVE_QUEUE_FRAMES;
use crate::query::{self, Question, Topic};
use crate::wire::Kind;
use crate::{
    Addr, Batch, Body, Cause, Counters, DropReason, FlowStats, Job, JobOutput, MachineConfig, Role,
};
use crate::{Frame, Hint, Host, LinkProfile, Machine, Medium, PathStats, PeerId, Pool, Time, Work};

/// The most senders that a member follows at a time.
const MAX_SENDERS: usize = 256;

/// The protocol of one member of one group.
#[derive(Debug)]
pub struct Receiver {
    /// Has the session with each sender.
    unicast: Sessions,
    topic: Topic,
    own_name: String,
    discovery: Discovery,
    sessions: Vec<MemberSession>,
    deliveries: Deliveries,
    /// Set by a close: the sessions that are to end once their last reports have left.
    leaving: Option<Vec<PeerId>>,
    /// What was wrong with the last sender that could not be followed.
    mismatch: Option<(Addr, Hint)>,
    counters: Counters,
    plaintext: Vec<u8>,
}

impl Receiver {
    /// A member called `own_name`, whose port must also hear `name.members`.
    pub fn new(name: GroupName, own_name: &str, config: MachineConfig<'_>) -> Self {
        Self {
            discovery: Discovery::new(name, &config),
            unicast: Sessions::new(Role::Connector, config),
            topic: name.topic(),
            own_name: own_name.into(),
            sessions: Vec::new(),
            deliveries: Deliveries::default(),
            leaving: None,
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

    /// Skips the interruption that is next.
    pub fn skip_interruption(&mut self) {
        self.deliveries.skip_interruption();
    }

    /// Hands the message that is next to `take`.
    #[inline]
    pub fn receive<T>(&mut self, take: impl FnOnce(Body<'_>, Origin) -> T) -> Option<(T, Work)> {
        let (taken, consumed) = self.deliveries.pop(|body, origin| {
            self.counters.count_received(body.len());
            take(body, origin)
        })?;
        let Some(chunk) = consumed else { return Some((taken, Work::None)) };
        self.unicast.table_mut().on_pool_used();
        let is_report_due = self.sessions.iter_mut().any(|session| session.on_consumed(chunk));
        Some((taken, if is_report_due { Work::Transmit } else { Work::None }))
    }

    /// Asks the senders that have dropped this member to take it back.
    pub fn rejoin(&mut self) {
        for session in &mut self.sessions {
            session.rejoin(ControlMessage::Join(&self.topic, &self.own_name), &mut self.unicast);
        }
    }

    /// The senders whose messages this member gets.
    pub fn senders(&self) -> impl Iterator<Item = Addr> {
        self.sessions.iter().filter(|session| session.flow().is_some()).map(MemberSession::sender)
    }

    /// The last sender that was heard and could not be followed, and why.
    pub fn mismatch(&self) -> Option<(Addr, Hint)> {
        self.mismatch
    }

    /// Leaves the group, after a last report of what has come. What has not been read is lost.
    pub fn close(&mut self) {
        self.discovery.stop();
        self.report(self.unicast.table().now(), Time::NEVER);
        let (deliveries, sessions) =
            (mem::take(&mut self.deliveries), mem::take(&mut self.sessions));
        self.leaving.get_or_insert_default().extend(sessions.iter().map(MemberSession::peer));
        self.unicast.table_mut().close();
        self.pool().deferrer().discard((deliveries, sessions));
    }

    /// Whether [`Receiver::close`] has been called.
    pub fn is_closed(&self) -> bool {
        self.unicast.table().is_closed()
    }

    /// The running totals of the member and its sessions.
    pub fn counters(&self) -> Counters {
        self.counters.with_frames_of(self.unicast.table().counters())
    }

    /// The length of the messages that have begun to arrive, from senders that are not waiting for
    /// this member's acknowledgements. A driver may let the frames of these gather for a moment.
    pub fn unhurried_bytes(&self) -> u64 {
        self.receive_flows().map(ReceiveFlow::unhurried_bytes).sum()
    }

    /// The pool that received messages are kept in.
    pub fn pool(&self) -> &Pool {
        self.unicast.table().pool()
    }

    /// The session with each sender, with the loss of its multicast frames.
    pub fn flows(&self) -> impl Iterator<Item = FlowStats> {
        self.sessions.iter().filter_map(|session| {
            let stats = self.unicast.table().flow(session.peer())?;
            Some(FlowStats { loss: session.flow().map_or(stats.loss, ReceiveFlow::loss), ..stats })
        })
    }

    fn receive_flows(&self) -> impl Iterator<Item = &ReceiveFlow> {
        self.sessions.iter().filter_map(MemberSession::flow)
    }

    /// Makes the reports that are due by `due`.
    #[inline]
    fn report(&mut self, now: Time, due: Time) {
        for session in &mut self.sessions {
            let peer = session.peer();
            if let Some(flow) = session.flow_mut().filter(|flow| flow.report_due() <= due) {
                flow.report(now, |report| self.unicast.send_datagram(peer, report));
            }
        }
    }

    #[inline]
    fn on_group_frame(&mut self, now: Time, frame: &Frame<'_>) -> Result<(), DropReason> {
        frame.check_version()?;
        let has_its_flow = |session: &&mut MemberSession| {
            session.flow().is_some_and(|flow| flow.id() == frame.session())
        };
        let session =
            self.sessions.iter_mut().find(has_its_flow).ok_or(DropReason::UnknownSession)?;
        session.on_group_frame(
            now,
            frame,
            &mut self.plaintext,
            &mut self.unicast,
            &mut self.deliveries,
        )
    }

    /// A sender that announces itself is queried. Only its answer to that query opens a session,
    /// because an announcement could be a replay.
    fn on_answer(
        &mut self,
        now: Time,
        from: Addr,
        question: Question,
        frame: &Frame<'_>,
    ) -> Result<(), DropReason> {
        if question.topic != self.topic || self.is_closed() {
            return Err(DropReason::Misdirected);
        }
        let verified =
            query::verify(frame, from.host, self.unicast.endpoint().settings().key.as_ref());
        let origin = verified.map_err(|hint| {
            self.mismatch = Some((from, hint));
            DropReason::NotAuthentic
        })?;
        if let Some(session) =
            self.sessions.iter_mut().find(|session| session.is_with(from, origin))
        {
            let suits = frame.is_shared()
                && origin.interface == 0
                && suits_udp(self.unicast.endpoint().links(), from.host);
            session
                .flow_mut()
                .filter(|_| suits)
                .into_iter()
                .for_each(|flow| flow.on_heard_by_udp(now));
            return Ok(());
        }
        if self.sessions.len() >= MAX_SENDERS || !self.deliveries.has_room_for_a_flow() {
            return Err(DropReason::NoRoom);
        }
        if question == self.discovery.question() {
            let join = ControlMessage::Join(&self.topic, &self.own_name);
            self.sessions.push(
                MemberSession::new((from, origin), join, &mut self.unicast)
                    .ok_or(DropReason::NoRoom)?,
            );
            self.discovery.on_found(now);
        } else {
            self.discovery.ask(now, (from, origin), &mut self.unicast);
        }
        Ok(())
    }

    fn on_session_frame(&mut self, now: Time, host: Host, frame: &Frame<'_>) {
        self.unicast.handle_frame(now, host, frame, |peer, datagram| {
            let flow = self
                .sessions
                .iter_mut()
                .find(|session| session.peer() == peer)
                .and_then(MemberSession::flow_mut);
            if let (Some(flow), Ok(poll)) = (flow, UnicastPoll::ref_from_bytes(datagram)) {
                flow.on_unicast_poll(now, poll);
            }
        });
        // At once, since the very next frame may need the key that a start message brings.
        self.read_control_messages(now);
    }

    /// Acts on what has happened in the senders' sessions.
    fn read_control_messages(&mut self, now: Time) {
        while let Some(peer) = self.unicast.table_mut().poll_changed() {
            let Some(place) = self.sessions.iter().position(|session| session.peer() == peer)
            else {
                continue;
            };
            self.sessions[place].read_control_messages(
                now,
                &mut self.unicast,
                &mut self.deliveries,
            );
            let Err(cause) = self.unicast.table().is_open(peer) else { continue };
            let mut session = self.sessions.swap_remove(place);
            session.end(cause, &mut self.deliveries, self.unicast.table().pool());
            if let Cause::Unreachable(Some(hint)) = cause {
                self.mismatch = Some((session.sender(), hint));
            }
            self.unicast.table_mut().release(peer);
            self.discovery.on_session_ended();
        }
    }
}

/// Whether a frame has come by UDP, on a link with room for a window if raw frames could serve instead.
fn suits_udp(links: &[LinkProfile], from: Host) -> bool {
    let (link, has_raw) = (&links[from.link.index()], Medium::Ethernet.first_link(links).is_some());
    link.medium == Medium::Ip && (link.receive_frames >= MAX_RECEIVE_QUEUE_FRAMES || !has_raw)
}

impl Machine for Receiver {
    #[inline]
    fn handle_frame(&mut self, now: Time, host: Host, frame: &Frame<'_>) {
        let handled = if frame.kind == Kind::Group {
            self.on_group_frame(now, frame)
        } else if let Some(question) = Question::answered_by(frame) {
            self.on_answer(now, Addr { host, port: frame.source() }, question, frame)
        } else {
            return self.on_session_frame(now, host, frame);
        };
        let counters = self.unicast.table_mut().counters_mut();
        counters.frames_received += 1;
        if let Err(reason) = handled {
            counters.drops.count(reason);
        }
    }

    fn handle_timeout(&mut self, now: Time) {
        self.unicast.endpoint_mut().handle_timeout(now);
        self.read_control_messages(now);
        self.sessions
            .iter_mut()
            .filter_map(MemberSession::flow_mut)
            .for_each(|flow| flow.on_timeout(now));
        self.discovery.on_timeout(now, self.sessions.len(), &mut self.unicast);
    }

    fn handle_links(&mut self, links: &[LinkProfile]) {
        self.unicast.endpoint_mut().handle_links(links);
    }

    fn handle_job(&mut self, now: Time, output: JobOutput) {
        self.unicast.endpoint_mut().handle_job(now, output);
        self.read_control_messages(now);
    }

    fn poll_job(&mut self) -> Option<Job> {
        self.unicast.endpoint_mut().poll_job()
    }

    fn catch_up(&mut self) {
        self.unicast.table_mut().catch_up();
    }

    fn uncork(&mut self) {}

    fn poll_transmit(&mut self, now: Time, batches: &mut [Batch]) -> bool {
        self.report(now, now);
        let has_more = self.unicast.poll_transmit(now, batches);
        let Some(leaving) = self.leaving.take_if(|_| !has_more) else { return has_more };
        leaving.into_iter().for_each(|peer| self.unicast.reset(peer));
        self.unicast.close();
        self.unicast.poll_transmit(now, batches)
    }

    fn is_quiet(&self, now: Time) -> bool {
        self.receive_flows().all(|flow| flow.report_due() > now)
            && self.leaving.is_none()
            && self.unicast.endpoint().is_quiet(now)
    }

    fn deadline(&self) -> Time {
        let reports = self.receive_flows().map(ReceiveFlow::deadline);
        reports.fold(self.unicast.endpoint().deadline().min(self.discovery.deadline()), Time::min)
    }

    fn is_finished(&self) -> bool {
        self.unicast.endpoint().is_finished()
    }

    fn identify(&mut self, addr: Addr) -> Addr {
        self.unicast.endpoint_mut().identify(addr)
    }

    fn paths(&self) -> Vec<(Addr, PathStats)> {
        self.unicast.endpoint().paths()
    }
}
