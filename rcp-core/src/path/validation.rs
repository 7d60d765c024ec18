//! Path validation, as in section 8.2 of RFC 9000. Nothing but challenges and responses goes to an
//! address until the peer has shown that it receives there.

use std::collections::VecDeque;

use crate::wire::Token;
use crate::{Host, LinkId, Nanos, Time, unguessable};

const MIN_PAUSE: Nanos = Nanos::from_millis(2);
/// The longest pause between tries of a path that has worked, and of one that never has.
const MAX_PAUSE_AFTER_FAILURE: Nanos = Nanos::from_millis(250);
const MAX_PAUSE_UNPROVED: Nanos = Nanos::from_secs(2);
/// How many challenges can be answered, and how many frames can wait to leave.
const CAPACITY: usize = 32;
/// So many tries go to the likeliest address alone.
const TRIES_BEFORE_SEARCH: u32 = 2;

/// Whether a path works.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Validity {
    Unproved,
    Valid,
    /// It has fallen silent while another path has not.
    Failed,
}

/// A frame that waits to leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Due {
    Challenge,
    Response(Token),
}

#[derive(Debug)]
struct Challenge {
    token: Token,
    to: Host,
    at: Time,
}

#[derive(Debug, Default)]
pub(super) struct Validation {
    due: VecDeque<(Host, Due)>,
    unanswered: VecDeque<Challenge>,
    tries: u32,
    retry_at: Time,
}

impl Validation {
    pub fn retry_at(&self) -> Time {
        self.retry_at
    }

    /// Whether the likeliest address has been tried often enough to try the others.
    pub fn should_search(&self) -> bool {
        self.tries >= TRIES_BEFORE_SEARCH
    }

    /// Challenges these addresses, unless it is too soon. The pauses double from `round_trip`.
    pub fn try_hosts(
        &mut self,
        now: Time,
        hosts: impl IntoIterator<Item = Host>,
        (validity, round_trip): (Validity, Nanos),
    ) {
        if now < self.retry_at {
            return;
        }
        let longest = match validity {
            Validity::Unproved => MAX_PAUSE_UNPROVED,
            Validity::Valid | Validity::Failed => MAX_PAUSE_AFTER_FAILURE,
        };
        let pause = round_trip.max(MIN_PAUSE) * (1 << self.tries.min(16));
        (self.retry_at, self.tries) = (now + pause.min(longest), self.tries.saturating_add(1));
        hosts.into_iter().for_each(|host| self.queue(host, Due::Challenge));
    }

    /// Something has changed, so the next try need not wait.
    pub fn reset_pause(&mut self) {
        (self.tries, self.retry_at) = (0, Time(0));
    }

    /// The peer has been heard from an address that is not proved, which is challenged in turn.
    pub fn on_heard_from(&mut self, now: Time, host: Host) {
        let is_recent = |it: &Challenge| it.to == host && now - it.at < MIN_PAUSE;
        // A long path must be able to answer the first challenges before later ones displace them.
        let earlier = self
            .unanswered
            .iter()
            .filter(|it| it.to == host && now - it.at < MAX_PAUSE_AFTER_FAILURE);
        if earlier.count() < CAPACITY / 4 && !self.unanswered.iter().any(is_recent) {
            self.queue(host, Due::Challenge);
        }
    }

    pub fn on_challenge(&mut self, from: Host, token: Token) {
        self.queue(from, Due::Response(token));
    }

    /// The address that a response has proved, and the round trip there.
    pub fn on_response(&mut self, now: Time, token: Token) -> Option<(Host, Nanos)> {
        let &Challenge { to, at, .. } = self.unanswered.iter().find(|it| it.token == token)?;
        self.unanswered = VecDeque::new();
        self.due.retain(|(_, due)| *due != Due::Challenge);
        self.reset_pause();
        Some((to, now - at))
    }

    /// The links that frames wait for.
    pub fn links(&self) -> impl Iterator<Item = LinkId> {
        self.due.iter().map(|(host, _)| host.link)
    }

    pub fn pop_due(&mut self, link: LinkId) -> Option<(Host, Due)> {
        self.due.remove(self.due.iter().position(|(host, _)| host.link == link)?)
    }

    /// The token for a challenge that leaves now. Each has its own, so that its response proves one
    /// address and times one round trip.
    pub fn new_token(&mut self, now: Time, to: Host) -> Token {
        if self.unanswered.len() == CAPACITY {
            self.unanswered.pop_front();
        }
        let token = unguessable().to_be_bytes();
        self.unanswered.push_back(Challenge { token, to, at: now });
        token
    }

    fn queue(&mut self, to: Host, due: Due) {
        if self.due.len() < CAPACITY && !self.due.contains(&(to, due)) {
            self.due.push_back((to, due));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{addr, micros};

    #[test]
    fn a_response_proves_only_the_address_that_its_token_went_to() {
        let mut validation = Validation::default();
        let [first, second] = [1, 2].map(|node| validation.new_token(micros(0), addr(node).host));
        assert_eq!(validation.on_response(micros(9), [0; 8]), None);
        let proved = validation.on_response(micros(9), second);
        assert_eq!(proved, Some((addr(2).host, Nanos::from_micros(9))));
        assert_eq!(validation.on_response(micros(10), first), None, "the first answer wins");
    }

    #[test]
    fn an_address_that_never_answers_gets_few_frames() {
        let (mut validation, host, mut challenges) = (Validation::default(), addr(1).host, 0);
        for now in (0..10_000_000).step_by(100).map(micros) {
            validation.try_hosts(now, [host], (Validity::Unproved, Nanos::ZERO));
            while let Some((to, _)) = validation.pop_due(host.link) {
                validation.new_token(now, to);
                challenges += 1;
            }
        }
        assert_eq!(challenges, 14);
    }
}
