//! One deadline for each key, in a heap that knows where each key is.

use crate::Time;

const ABSENT: usize = usize::MAX;

/// Keys in the order of their deadlines.
#[derive(Debug)]
pub struct Timers<K> {
    heap: Vec<(Time, K)>,
    places: Vec<usize>,
}

impl<K> Default for Timers<K> {
    fn default() -> Self {
        Self { heap: Vec::new(), places: Vec::new() }
    }
}

impl<K: Copy + Into<usize>> Timers<K> {
    /// The first deadline of all.
    #[inline]
    pub fn earliest(&self) -> Time {
        self.heap.first().map_or(Time::NEVER, |(at, _)| *at)
    }

    /// Moves the key's deadline to `at`.
    #[inline]
    pub fn set(&mut self, key: K, at: Time) {
        let place = match self.places.get(key.into()) {
            None | Some(&ABSENT) => self.add(key),
            Some(place) => *place,
        };
        self.heap[place].0 = at;
        if self.heap.len() > 1 {
            self.restore_order(place);
        }
    }

    /// A key whose deadline has passed. It has none until it is set again.
    #[inline]
    pub fn pop_expired(&mut self, now: Time) -> Option<K> {
        let &(_, key) = self.heap.first().filter(|(at, _)| *at <= now)?;
        self.set(key, Time::NEVER);
        Some(key)
    }

    #[cold]
    fn add(&mut self, key: K) -> usize {
        self.places.resize(self.places.len().max(key.into() + 1), ABSENT);
        self.places[key.into()] = self.heap.len();
        self.heap.push((Time::NEVER, key));
        self.heap.len() - 1
    }

    #[inline(never)]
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
            self.places.swap(self.heap[place].1.into(), self.heap[other].1.into());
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
        let (mut timers, mut model) = (Timers::<usize>::default(), [Time::NEVER; 40]);
        for _ in 0..10_000 {
            let (key, at) = (rng.usize(..model.len()), Time(rng.u64(..1000)));
            timers.set(key, at);
            model[key] = at;
            if let Some(expired) = timers.pop_expired(Time(200)) {
                assert!(std::mem::replace(&mut model[expired], Time::NEVER) <= Time(200));
            }
            assert_eq!(Some(timers.earliest()), model.into_iter().min());
        }
    }
}
