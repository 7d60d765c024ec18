//! Finds the UDP source ports that routers hash onto routes of their own (ECMP).
//!
//! No host can see such routes beyond its first hop, and further paths through one bottleneck gain
//! only what they take from other flows. So bulk takes a further port only if challenges from it pass
//! by the queues that the ports in use stand in, which is the idea of shared bottleneck detection
//! (RFC 8382).

use std::collections::VecDeque;

use crate::path::Path;
use crate::wire::PathId;
use crate::{Host, LinkProfile, Nanos, Time};

/// With so many source ports, two routes are both found 99 times in 100, and of four, 3.6 are.
pub(super) const ROUTED_LANES: u16 = 8;
/// The pause between rounds of challenges doubles while they find nothing. It is four round trips
/// at least.
const PAUSES: (Nanos, Nanos) = (Nanos::from_millis(10), Nanos::from_secs(1));
/// A lesser difference in delay may be the hosts' own.
const LEAST_QUEUE: Nanos = Nanos::from_micros(50);
/// A path must be the faster in so many rounds in a row.
const WINS_NEEDED: u32 = 3;
/// Routes change, so after so many rounds a path has to win its place again.
const TERM_ROUNDS: u32 = 64;

#[derive(Debug)]
pub(super) struct Spread {
    /// The paths that carry bulk beside the first to their address, oldest first.
    further: VecDeque<PathId>,
    /// Those that have been the faster in each of the last `wins` rounds.
    contenders: Vec<PathId>,
    wins: u32,
    rounds_in_term: u32,
    least_round_trip: Nanos,
    has_seen_queue: bool,
    pause: Nanos,
    next_round: Time,
}

impl Spread {
    pub fn new(now: Time, round_trip: Nanos) -> Self {
        Self {
            further: VecDeque::new(),
            contenders: Vec::new(),
            wins: 0,
            rounds_in_term: 0,
            least_round_trip: round_trip,
            has_seen_queue: false,
            pause: PAUSES.0,
            next_round: now + PAUSES.0,
        }
    }

    #[inline]
    pub fn is_round_due(&self, now: Time) -> bool {
        self.next_round <= now
    }

    /// Whether bulk has met a queue. Until then, other routes could add nothing.
    pub fn wants_lanes(&self) -> bool {
        self.has_seen_queue
    }

    pub fn uses(&self, path: PathId) -> bool {
        self.further.contains(&path)
    }

    /// Ends a round, in which these unused paths were [faster](passes_by) than all in use.
    /// `round_trip` is that of bulk.
    pub fn on_round(&mut self, now: Time, round_trip: Nanos, mut faster: Vec<PathId>) {
        self.least_round_trip = self.least_round_trip.min(round_trip);
        self.has_seen_queue |= is_faster(self.least_round_trip, round_trip);
        faster.retain(|path| self.wins == 0 || self.contenders.contains(path));
        self.wins = if faster.is_empty() { 0 } else { self.wins + 1 };
        self.contenders = faster;
        self.rounds_in_term += 1;
        self.pause = if self.wins > 0 { PAUSES.0 } else { (self.pause * 2).min(PAUSES.1) };
        if self.wins == WINS_NEEDED {
            // The others may lead onto the same route as this one.
            self.further.extend(self.contenders.first());
            (self.wins, self.rounds_in_term) = (0, 0);
        } else if self.rounds_in_term >= TERM_ROUNDS && self.further.pop_front().is_some() {
            (self.pause, self.rounds_in_term) = (PAUSES.0, 0);
        }
        self.next_round = now + self.pause.max(round_trip * 4);
    }
}

/// Whether routers may hash further source ports onto other routes than this path's.
/// A bond has those ports anyway.
pub(super) fn may_spread(path: &Path, links: &[LinkProfile]) -> bool {
    let link = &links[path.link().index()];
    path.is_valid() && link.lanes == 1 && link.routes_to(path.host())
}

/// Whether only their UDP ports differ.
pub(super) fn is_same_way(first: Host, second: Host) -> bool {
    (first.link, first.bytes) == (second.link, second.bytes)
}

/// Whether a path's last challenge has been faster than those of all the `used` ones on its way.
pub(super) fn passes_by<'a>(path: &Path, used: impl Iterator<Item = &'a Path>) -> bool {
    let rivals = used.filter(|it| is_same_way(it.host(), path.host()));
    let mut pairs = rivals.map(|it| path.validation().measured().zip(it.validation().measured()));
    pairs.all(|pair| pair.is_some_and(|(own, other)| is_faster(own, other)))
}

/// Whether a round trip lacks a queue that the other has.
fn is_faster(round_trip: Nanos, other: Nanos) -> bool {
    other - round_trip > LEAST_QUEUE.max(other / 8)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(rounds: impl IntoIterator<Item = &'static [u8]>) -> Vec<u8> {
        let mut spread = Spread::new(Time(0), Nanos::ZERO);
        for faster in rounds {
            spread.on_round(Time(0), Nanos::ZERO, faster.iter().copied().map(PathId).collect());
        }
        (0..10).filter(|id| spread.uses(PathId(*id))).collect()
    }

    #[test]
    fn one_path_at_a_time_is_taken_on_lasting_evidence_and_for_a_term() {
        assert_eq!(after([&[2, 4][..], &[4, 6], &[2, 6], &[2]]), [0; 0]);
        let wins = [&[2, 4, 6][..], &[4, 6], &[2, 4, 6]];
        assert_eq!(after(wins), [4]);
        assert_eq!(after(wins.into_iter().chain([&[][..]; TERM_ROUNDS as usize])), [0; 0]);
    }
}
