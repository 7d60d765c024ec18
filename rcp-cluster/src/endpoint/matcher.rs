//! Pairing messages with receives, each in the order in which they have come.

use std::collections::VecDeque;

use super::types::{Envelope, Pattern};
use super::wire::OpId;
use crate::memory::Target;

/// A message that no receive has taken yet.
#[derive(Debug)]
pub struct Unexpected {
    /// What is known about it.
    pub envelope: Envelope,
    pub(super) body: Body<Box<[u8]>>,
}

#[derive(Debug)]
pub(super) enum Body<B> {
    Eager(B),
    /// The payload is still with this send.
    Rendezvous(OpId),
}

pub(super) struct Posted<C> {
    pub pattern: Pattern,
    pub target: Target,
    pub context: C,
}

/// Both queues have one part for each space.
pub(super) struct Matcher<C> {
    posted: [VecDeque<Posted<C>>; 3],
    unexpected: [VecDeque<Unexpected>; 3],
}

impl<C> Matcher<C> {
    pub fn new() -> Self {
        Self { posted: Default::default(), unexpected: Default::default() }
    }

    pub fn post(&mut self, receive: Posted<C>) {
        self.posted[receive.pattern.space as usize].push_back(receive);
    }

    pub fn has_receives(&self) -> bool {
        self.posted.iter().any(|posted| !posted.is_empty())
    }

    pub fn take_receive(&mut self, message: &Envelope) -> Option<Posted<C>> {
        let posted = &mut self.posted[message.label.space as usize];
        posted.remove(posted.iter().position(|it| it.pattern.matches(message))?)
    }

    /// Removes all the receives that `is_meant`.
    pub fn withdraw(&mut self, mut is_meant: impl FnMut(&Posted<C>) -> bool) -> Vec<Posted<C>> {
        let mut withdrawn = Vec::new();
        for posted in &mut self.posted {
            for receive in std::mem::take(posted) {
                if is_meant(&receive) { withdrawn.push(receive) } else { posted.push_back(receive) }
            }
        }
        withdrawn
    }

    pub fn keep(&mut self, message: Unexpected) {
        self.unexpected[message.envelope.label.space as usize].push_back(message);
    }

    pub fn peek(&self, pattern: &Pattern) -> Option<Envelope> {
        let mut kept = self.unexpected[pattern.space as usize].iter().map(|it| it.envelope);
        kept.find(|envelope| pattern.matches(envelope))
    }

    pub fn take_message(&mut self, pattern: &Pattern) -> Option<Unexpected> {
        let kept = &mut self.unexpected[pattern.space as usize];
        kept.remove(kept.iter().position(|it| pattern.matches(&it.envelope))?)
    }
}
