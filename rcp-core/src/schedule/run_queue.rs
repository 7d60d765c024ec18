//! A first-in, first-out queue that holds each key at most once.

use std::mem;

/// Where a key stands.
#[derive(Clone, Copy, Debug)]
enum Place<K> {
    Absent,
    Last,
    Before(K),
}

/// Keys in the order in which they came: a list that is linked through a table of all keys.
#[derive(Debug)]
pub struct RunQueue<K> {
    places: Vec<Place<K>>,
    /// The first and the last.
    ends: Option<(K, K)>,
    len: usize,
}

impl<K> Default for RunQueue<K> {
    fn default() -> Self {
        Self { places: Vec::new(), ends: None, len: 0 }
    }
}

impl<K: Copy + Into<usize>> RunQueue<K> {
    /// Whether no key waits.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// How many wait.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether `key` waits.
    #[inline]
    pub fn contains(&self, key: K) -> bool {
        matches!(self.places.get(key.into()), Some(Place::Last | Place::Before(_)))
    }

    /// The key that has waited longest.
    #[inline]
    pub fn front(&self) -> Option<K> {
        self.ends.map(|(first, _)| first)
    }

    /// Puts `key` at the back, unless it waits already.
    #[inline]
    pub fn push(&mut self, key: K) {
        match self.places.get_mut(key.into()) {
            Some(Place::Last | Place::Before(_)) => return,
            Some(place) => *place = Place::Last,
            None => self.add_place(key),
        }
        self.len += 1;
        match &mut self.ends {
            Some((_, last)) => self.places[mem::replace(last, key).into()] = Place::Before(key),
            empty => *empty = Some((key, key)),
        }
    }

    /// Takes the key at the front.
    #[inline]
    pub fn pop(&mut self) -> Option<K> {
        let (first, _) = self.ends.as_mut()?;
        let key = *first;
        match mem::replace(&mut self.places[key.into()], Place::Absent) {
            Place::Before(next) => *first = next,
            Place::Absent | Place::Last => self.ends = None,
        }
        self.len -= 1;
        Some(key)
    }

    #[cold]
    fn add_place(&mut self, key: K) {
        self.places.resize(key.into(), Place::Absent);
        self.places.push(Place::Last);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn keys_leave_in_the_order_in_which_they_first_came() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut queue, mut model) = (RunQueue::<usize>::default(), VecDeque::new());
        for _ in 0..10_000 {
            let key = rng.usize(..12);
            assert_eq!(queue.contains(key), model.contains(&key));
            if rng.bool() {
                assert_eq!(queue.pop(), model.pop_front());
            } else {
                queue.push(key);
                model.extend((!model.contains(&key)).then_some(key));
            }
            assert_eq!(queue.len(), model.len());
            assert_eq!(queue.front(), model.front().copied());
        }
    }
}
