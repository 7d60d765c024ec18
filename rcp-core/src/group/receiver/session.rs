//! A member's session with one sender, and the state of its membership.

use std::mem;

use super::deliveries::{Consumed, Deliveries, Interruption, Serial};
use super::flow::{Limits, ReceiveFlow};
use crate::group::sessions::Sessions;
use crate::group::wire::ControlMessage;
use crate::query::Origin;
use crate::{Addr, Cause, DropReason, Frame, PeerId, Pool, Time};

#[derive(Debug)]
enum State {
    Joining,
    Receiving(Serial, Box<ReceiveFlow>),
    Dropped,
    Ended,
}

#[derive(Debug)]
pub(super) struct MemberSession {
    peer: PeerId,
    sender: Addr,
    origin: Origin,
    state: State,
}

impl MemberSession {
    /// Connects to a sender, and asks to join.
    pub fn new(
        (sender, origin): (Addr, Origin),
        join: ControlMessage<'_>,
        sessions: &mut Sessions,
    ) -> Option<Self> {
        let peer = sessions.endpoint_mut().connect(sender).ok()?;
        join.send(sessions, peer);
        Some(Self { peer, sender, origin, state: State::Joining })
    }

    pub fn peer(&self) -> PeerId {
        self.peer
    }

    pub fn sender(&self) -> Addr {
        self.sender
    }

    /// Whether an answer is from its sender, which may be heard on several links.
    pub fn is_with(&self, from: Addr, origin: Origin) -> bool {
        self.sender == from || self.origin.is_same_as(origin)
    }

    #[inline]
    pub fn flow(&self) -> Option<&ReceiveFlow> {
        if let State::Receiving(_, flow) = &self.state { Some(flow) } else { None }
    }

    #[inline]
    pub fn flow_mut(&mut self) -> Option<&mut ReceiveFlow> {
        if let State::Receiving(_, flow) = &mut self.state { Some(flow) } else { None }
    }

    /// Asks again, if the sender has dropped this member.
    pub fn rejoin(&mut self, join: ControlMessage<'_>, sessions: &mut Sessions) {
        if let State::Dropped = self.state {
            self.state = State::Joining;
            join.send(sessions, self.peer);
        }
    }

    /// Returns whether reading the chunk has freed enough credit for a report.
    #[inline]
    pub fn on_consumed(&mut self, chunk: Consumed) -> bool {
        match &mut self.state {
            State::Receiving(serial, flow) if *serial == chunk.flow => flow.on_consumed(chunk.len),
            _ => false,
        }
    }

    #[inline]
    pub fn on_group_frame(
        &mut self,
        now: Time,
        frame: &Frame<'_>,
        scratch: &mut Vec<u8>,
        sessions: &mut Sessions,
        deliveries: &mut Deliveries,
    ) -> Result<(), DropReason> {
        let State::Receiving(serial, flow) = &mut self.state else {
            return Err(DropReason::UnknownSession);
        };
        let mut sink = deliveries.sink(*serial, self.sender, sessions.table().pool());
        let handled = flow.on_frame(now, frame, scratch, &mut sink);
        drop(sink);
        if handled == Err(DropReason::Violation) {
            self.abort(sessions, deliveries);
        }
        handled
    }

    pub fn read_control_messages(
        &mut self,
        now: Time,
        sessions: &mut Sessions,
        deliveries: &mut Deliveries,
    ) {
        let (pool, limits) = (sessions.table().pool().clone(), Limits::of(sessions));
        while let Some(read) = sessions.pop_control(self.peer, |bytes| {
            self.on_control_message(now, ControlMessage::parse(bytes)?, limits, &pool, deliveries)
        }) {
            if read.is_err() {
                self.abort(sessions, deliveries);
            }
        }
    }

    /// The session has ended. That is an error unless the sender has ended the flow first.
    pub fn end(&mut self, cause: Cause, deliveries: &mut Deliveries, pool: &Pool) {
        if let State::Receiving(..) = self.state {
            deliveries.end_flow(Some(Interruption::Lost(self.sender, cause)));
        }
        self.enter(State::Ended, pool);
    }

    fn on_control_message(
        &mut self,
        now: Time,
        message: ControlMessage<'_>,
        limits: Limits,
        pool: &Pool,
        deliveries: &mut Deliveries,
    ) -> Result<(), DropReason> {
        match (message, &mut self.state) {
            (ControlMessage::Start(start), State::Joining) => {
                let flow = Box::new(ReceiveFlow::new(start, limits)?);
                self.state = State::Receiving(deliveries.begin_flow(), flow);
            }
            (ControlMessage::Segment(number, segment), State::Receiving(serial, flow)) => {
                let mut sink = deliveries.sink(*serial, self.sender, pool);
                flow.on_unicast_segment(now, number, segment, &mut sink)?;
            }
            (ControlMessage::Dropped, State::Receiving(..)) => {
                self.enter(State::Dropped, pool);
                deliveries.end_flow(Some(Interruption::Dropped(self.sender)));
            }
            (ControlMessage::End, State::Receiving(..)) => {
                self.enter(State::Ended, pool);
                deliveries.end_flow(None);
            }
            _ => return Err(DropReason::Violation),
        }
        Ok(())
    }

    /// A flow that ends may hold much of a long message, which is freed outside the driver's lock.
    fn enter(&mut self, state: State, pool: &Pool) {
        pool.deferrer().discard(mem::replace(&mut self.state, state));
    }

    /// The sender has broken the protocol.
    fn abort(&mut self, sessions: &mut Sessions, deliveries: &mut Deliveries) {
        self.end(Cause::Violation, deliveries, sessions.table().pool());
        sessions.reset(self.peer);
    }
}
