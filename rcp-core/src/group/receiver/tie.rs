//! A member's session with one sender, and how it stands with that sender.

use std::mem;

use super::deliveries::{Consumed, Deliveries, Interruption, Serial};
use super::feed::{Feed, Terms};
use crate::group::wire::Letter;
use crate::{Addr, Cause, DropReason, Endpoint, Frame, PeerId, Pool, Time};

#[derive(Debug)]
enum Standing {
    Asking,
    Fed(Serial, Box<Feed>),
    Dropped,
    Ended,
}

#[derive(Debug)]
pub(super) struct Tie {
    peer: PeerId,
    sender: Addr,
    standing: Standing,
}

impl Tie {
    /// Dials a sender, and asks it to be let in.
    pub fn new(sender: Addr, join: Letter<'_>, endpoint: &mut Endpoint) -> Option<Self> {
        let peer = endpoint.connect(sender).ok()?;
        join.send(endpoint, peer);
        Some(Self { peer, sender, standing: Standing::Asking })
    }

    pub fn peer(&self) -> PeerId {
        self.peer
    }

    pub fn sender(&self) -> Addr {
        self.sender
    }

    #[inline]
    pub fn feed(&self) -> Option<&Feed> {
        if let Standing::Fed(_, feed) = &self.standing { Some(feed) } else { None }
    }

    #[inline]
    pub fn feed_mut(&mut self) -> Option<&mut Feed> {
        if let Standing::Fed(_, feed) = &mut self.standing { Some(feed) } else { None }
    }

    /// Asks again, if the sender has dropped this member.
    pub fn rejoin(&mut self, join: Letter<'_>, endpoint: &mut Endpoint) {
        if let Standing::Dropped = self.standing {
            self.standing = Standing::Asking;
            join.send(endpoint, self.peer);
        }
    }

    /// Returns whether the chunk was of the present feed, and reading it calls for a report.
    #[inline]
    pub fn on_consumed(&mut self, chunk: Consumed) -> bool {
        match &mut self.standing {
            Standing::Fed(serial, feed) if *serial == chunk.feed => feed.on_consumed(chunk.len),
            _ => false,
        }
    }

    #[inline]
    pub fn on_group_frame(
        &mut self,
        now: Time,
        frame: &Frame<'_>,
        scratch: &mut Vec<u8>,
        endpoint: &mut Endpoint,
        deliveries: &mut Deliveries,
    ) -> Result<(), DropReason> {
        let Standing::Fed(serial, feed) = &mut self.standing else {
            return Err(DropReason::UnknownSession);
        };
        let mut sink = deliveries.sink(*serial, self.sender, endpoint.pool());
        let handled = feed.on_frame(now, frame, scratch, &mut sink);
        drop(sink);
        if handled == Err(DropReason::Violation) {
            self.break_off(endpoint, deliveries);
        }
        handled
    }

    /// Returns whether one of them has begun a feed.
    pub fn read_letters(
        &mut self,
        now: Time,
        endpoint: &mut Endpoint,
        deliveries: &mut Deliveries,
    ) -> bool {
        let (pool, terms) = (endpoint.pool().clone(), Terms::of(endpoint));
        let was_fed = self.feed().is_some();
        while let Some((read, _)) = endpoint.pop_from(self.peer, |bytes| {
            self.on_letter(now, Letter::parse(bytes)?, terms, &pool, deliveries)
        }) {
            if read.is_err() {
                self.break_off(endpoint, deliveries);
            }
        }
        !was_fed && self.feed().is_some()
    }

    /// Nothing more will come, which is an error if more was to.
    pub fn end(&mut self, cause: Cause, deliveries: &mut Deliveries) {
        if let Standing::Fed(..) = mem::replace(&mut self.standing, Standing::Ended) {
            deliveries.end_feed(Some(Interruption::Lost(self.sender, cause)));
        }
    }

    fn on_letter(
        &mut self,
        now: Time,
        letter: Letter<'_>,
        terms: Terms,
        pool: &Pool,
        deliveries: &mut Deliveries,
    ) -> Result<(), DropReason> {
        match (letter, &mut self.standing) {
            (Letter::Start(start), Standing::Asking) => {
                let feed = Box::new(Feed::new(start, terms)?);
                self.standing = Standing::Fed(deliveries.begin_feed(), feed);
            }
            (Letter::Segment(number, segment), Standing::Fed(serial, feed)) => {
                let mut sink = deliveries.sink(*serial, self.sender, pool);
                feed.on_forwarded(now, number, segment, &mut sink)?;
            }
            (Letter::Dropped, Standing::Fed(..)) => {
                self.standing = Standing::Dropped;
                deliveries.end_feed(Some(Interruption::Dropped(self.sender)));
            }
            (Letter::End, Standing::Fed(..)) => {
                self.standing = Standing::Ended;
                deliveries.end_feed(None);
            }
            _ => return Err(DropReason::Violation),
        }
        Ok(())
    }

    /// The sender has broken the protocol.
    fn break_off(&mut self, endpoint: &mut Endpoint, deliveries: &mut Deliveries) {
        self.end(Cause::Violation, deliveries);
        endpoint.reset(self.peer);
    }
}
