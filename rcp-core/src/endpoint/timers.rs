//! One deadline for each peer, in a heap that knows where each peer is.

use super::PeerId;
use crate::Time;

const ABSENT: usize = usize::MAX;

#[derive(Debug, Default)]
pub(crate) struct Timers {
    heap: Vec<(Time, PeerId)>,
    places: Vec<usize>,
}

impl Timers {
    #[inline]
    pub fn earliest(&self) -> Time {
        self.heap.first().map_or(Time::NEVER, |(at, _)| *at)
    }

    /// Moves the peer's deadline to `at`.
    #[inline]
    pub fn set(&mut self, peer: PeerId, at: Time) {
        if self.places.len() <= peer.0 {
            self.places.resize(peer.0 + 1, ABSENT);
        }
        if self.places[peer.0] == ABSENT {
            self.places[peer.0] = self.heap.len();
            self.heap.push((at, peer));
        }
        let place = self.places[peer.0];
        self.heap[place].0 = at;
        self.restore_order(place);
    }

    /// A peer whose deadline has passed. It has none until it is set again.
    pub fn pop_expired(&mut self, now: Time) -> Option<PeerId> {
        let &(_, peer) = self.heap.first().filter(|(at, _)| *at <= now)?;
        self.set(peer, Time::NEVER);
        Some(peer)
    }

    #[inline]
    fn restore_order(&mut self, mut place: usize) {
        loop {
            let (parent, left) = (place.saturating_sub(1) / 2, 2 * place + 1);
            let child =
                (left..self.heap.len().min(left + 2)).min_by_key(|child| self.heap[*child].0);
            let other = match child {
                _ if self.heap[place].0 < self.heap[parent].0 => parent,
                Some(child) if self.heap[child].0 < self.heap[place].0 => child,
                _ => return,
            };
            self.heap.swap(place, other);
            self.places.swap(self.heap[place].1.0, self.heap[other].1.0);
            place = other;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_earliest_deadline_is_always_on_top() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut timers, mut model) = (Timers::default(), [Time::NEVER; 40]);
        for _ in 0..10_000 {
            let (peer, at) = (rng.usize(..model.len()), Time(rng.u64(..1000)));
            timers.set(PeerId(peer), at);
            model[peer] = at;
            if let Some(expired) = timers.pop_expired(Time(200)) {
                assert!(std::mem::replace(&mut model[expired.0], Time::NEVER) <= Time(200));
            }
            assert_eq!(Some(timers.earliest()), model.into_iter().min());
        }
    }
}
