//! Path validation, as in section 8.2 of RFC 9000. Nothing but challenges and responses goes to an
//! address until the peer has shown that it receives there.

use std::collections::VecDeque;

use crate::flight::ProbeTimer;
use crate::wire::{LinkTerms, Record, Token};
use crate::{Host, LinkId, LinkProfile, Nanos, Time, unguessable};

const MIN_PAUSE: Nanos = Nanos::from_millis(2);
/// The longest pause between tries of a path that has worked, and of one that never has.
const MAX_PAUSE_AFTER_FAILURE: Nanos = Nanos::from_millis(250);
const MAX_PAUSE_UNPROVED: Nanos = Nanos::from_secs(2);
/// How many challenges can be answered, and how many frames can wait to leave.
const CAPACITY: usize = 32;
/// So many tries go to the likeliest address alone.
const TRIES_BEFORE_SEARCH: u32 = 2;

/// Whether a path works.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Validity {
    #[default]
    Unproved,
    Valid,
    /// It has fallen silent while another path has not.
    Failed,
}

/// Why a session's paths are challenged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    /// There is traffic that more of them could carry.
    Traffic,
    /// An answer is overdue, and the peer has not been heard on any.
    Silence,
}

/// What a response has shown.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Proof {
    pub host: Host,
    pub round_trip: Nanos,
    /// Whether what the path had learnt of the network no longer holds.
    pub is_new: bool,
}

/// A frame that waits to leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Due {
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
pub(crate) struct Validation {
    validity: Validity,
    /// Where the path led before it moved to another of the peer's addresses. It returns
    /// when it can, so that the paths do not all end at one interface.
    home: Option<Host>,
    /// Whether the peer has opened the path. If both ends had their way, it might never come to
    /// rest, so this one then follows the other.
    is_peers: bool,
    due: VecDeque<(Host, Due)>,
    unanswered: VecDeque<Challenge>,
    measured: Option<Nanos>,
    tries: u32,
    retry_at: Time,
}

impl Validation {
    /// For the path of a handshake.
    pub fn proved() -> Self {
        Self { validity: Validity::Valid, ..Self::default() }
    }

    #[inline(always)]
    pub fn validity(&self) -> Validity {
        self.validity
    }

    pub fn leave_to_peer(&mut self) {
        self.is_peers = true;
    }

    pub fn on_failed(&mut self) {
        self.validity = Validity::Failed;
    }

    /// Times one round trip to the path's own address.
    pub fn measure(&mut self, own: Host) {
        self.measured = None;
        self.queue(own, Due::Challenge);
    }

    /// The round trip of the last challenge, if one has been answered since [`Self::measure`].
    pub fn measured(&self) -> Option<Nanos> {
        self.measured
    }

    /// When the oldest challenge left that has had no response.
    pub fn unanswered_since(&self) -> Time {
        self.unanswered.front().map_or(Time::NEVER, |challenge| challenge.at)
    }

    /// When to challenge the path next, along with the session's traffic.
    pub fn next_challenge(&self) -> Time {
        let is_settled = self.validity == Validity::Valid && self.home.is_none();
        if is_settled { Time::NEVER } else { self.retry_at }
    }

    /// Chooses whom to challenge, unless it is too soon. The path leads to `own`, and `hosts` are
    /// the peer's addresses. The pauses double from `round_trip`.
    pub fn challenge(
        &mut self,
        now: Time,
        reason: Reason,
        (own, hosts): (Host, &[Host]),
        probe: &ProbeTimer,
        round_trip: Nanos,
    ) {
        let is_listed = |host: Host| hosts.iter().any(|it| it.bytes == host.bytes);
        self.home = self.home.filter(|home| is_listed(*home));
        if now < self.retry_at {
            return;
        }
        // Another address is worth trying only if this one will not do, or nothing works any more.
        let (may_move, asks_own) = match (self.validity, reason) {
            (Validity::Unproved, _) | (Validity::Failed, Reason::Silence) => (true, true),
            (Validity::Failed, Reason::Traffic) => (!is_listed(own), true),
            // Its probes would do, unless an answer has to keep it from moving.
            (Validity::Valid, Reason::Silence) => (true, !probe.has_fired() || hosts.len() > 1),
            (Validity::Valid, Reason::Traffic) => (false, false),
        };
        let searches = may_move && self.tries >= TRIES_BEFORE_SEARCH;
        let others = hosts.iter().copied().filter(|host| searches && *host != own);
        for host in self.home.into_iter().chain(asks_own.then_some(own)).chain(others) {
            self.queue(host, Due::Challenge);
        }
        let longest = match self.validity {
            Validity::Unproved => MAX_PAUSE_UNPROVED,
            Validity::Valid | Validity::Failed => MAX_PAUSE_AFTER_FAILURE,
        };
        let pause = round_trip.max(MIN_PAUSE) * (1 << self.tries.min(16));
        (self.retry_at, self.tries) = (now + pause.min(longest), self.tries.saturating_add(1));
    }

    /// Something has changed, so the next try need not wait.
    pub fn reset_pause(&mut self) {
        (self.tries, self.retry_at) = (0, Time(0));
    }

    /// The peer has been heard from an address that is not proved, which is challenged in turn.
    /// The end that has opened a valid path asks its `own` address too, and the first answer wins.
    pub fn on_heard_from(&mut self, now: Time, host: Host, own: Host) {
        let is_recent = |it: &Challenge| it.to == host && now - it.at < MIN_PAUSE;
        // A long path must be able to answer the first challenges before later ones displace them.
        let earlier = self
            .unanswered
            .iter()
            .filter(|it| it.to == host && now - it.at < MAX_PAUSE_AFTER_FAILURE);
        if earlier.count() < CAPACITY / 4 && !self.unanswered.iter().any(is_recent) {
            if self.validity == Validity::Valid && !self.is_peers {
                self.queue(own, Due::Challenge);
            }
            self.queue(host, Due::Challenge);
        }
    }

    pub fn on_challenge(&mut self, from: Host, token: Token) {
        self.queue(from, Due::Response(token));
    }

    /// What a response proves, if anything, about the path that leads to `own`.
    pub fn on_response(&mut self, now: Time, token: Token, own: Host) -> Option<Proof> {
        let &Challenge { to: host, at, .. } =
            self.unanswered.iter().find(|it| it.token == token)?;
        self.unanswered = VecDeque::new();
        self.due.retain(|(_, due)| *due != Due::Challenge);
        self.reset_pause();
        // A new port is a translator's doing, and leaves the network as it was.
        let is_new =
            self.validity != Validity::Valid || own != Host { link_port: own.link_port, ..host };
        if is_new && !self.is_peers {
            let home = self.home.or((self.validity != Validity::Unproved).then_some(own));
            self.home = home.filter(|home| (home.link, home.bytes) != (host.link, host.bytes));
        }
        (self.validity, self.measured) = (Validity::Valid, Some(now - at));
        Some(Proof { host, round_trip: now - at, is_new })
    }

    /// The links that frames wait for.
    pub fn links(&self) -> impl Iterator<Item = LinkId> {
        self.due.iter().map(|(host, _)| host.link)
    }

    /// The next record that waits for this link, and where it goes.
    pub fn pop_record(
        &mut self,
        now: Time,
        link: LinkId,
        profile: &LinkProfile,
    ) -> Option<(Host, Record<'static>)> {
        let (to, due) = self.due.remove(self.due.iter().position(|(to, _)| to.link == link)?)?;
        let record = match due {
            Due::Challenge => Record::Challenge(self.new_token(now, to)),
            Due::Response(token) => Record::Response(token, LinkTerms::of(profile)),
        };
        Some((to, record))
    }

    /// The token for a challenge that leaves now. Each has its own, so that its response proves one
    /// address and times one round trip.
    fn new_token(&mut self, now: Time, to: Host) -> Token {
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
    use crate::testing::{addr, batch, micros};

    #[test]
    fn a_response_proves_only_the_address_that_its_token_went_to() {
        let mut validation = Validation::default();
        let [first, second] = [1, 2].map(|node| validation.new_token(micros(0), addr(node).host));
        let mut proved = |token| validation.on_response(micros(9), token, addr(1).host);
        assert_eq!(proved([0; 8]), None);
        let round_trip = Nanos::from_micros(9);
        assert_eq!(proved(second), Some(Proof { host: addr(2).host, round_trip, is_new: true }));
        assert_eq!(proved(first), None, "the first answer wins");
    }

    #[test]
    fn an_address_that_never_answers_gets_few_frames() {
        let (mut validation, host, mut challenges) = (Validation::default(), addr(1).host, 0);
        let (probe, batch) = (ProbeTimer::new(Nanos::from_secs(10)), batch());
        for now in (0..10_000_000).step_by(100).map(micros) {
            validation.challenge(now, Reason::Traffic, (host, &[host]), &probe, Nanos::ZERO);
            while validation.pop_record(now, host.link, batch.profile()).is_some() {
                challenges += 1;
            }
        }
        assert_eq!(challenges, 14);
    }
}
