//! A queue in which nobody stands twice.

use std::collections::VecDeque;

/// Keys in the order of their turns.
#[derive(Debug)]
pub struct Turns<K> {
    order: VecDeque<K>,
    is_queued: Vec<bool>,
}

impl<K> Default for Turns<K> {
    fn default() -> Self {
        Self { order: VecDeque::new(), is_queued: Vec::new() }
    }
}

impl<K: Copy + Into<usize>> Turns<K> {
    /// Whether nobody waits.
    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }

    /// How many wait.
    pub fn len(&self) -> usize {
        self.order.len()
    }

    /// Whether `key` waits.
    #[inline]
    pub fn contains(&self, key: K) -> bool {
        self.is_queued.get(key.into()) == Some(&true)
    }

    /// Puts `key` at the back, unless it waits already.
    #[inline]
    pub fn push(&mut self, key: K) {
        if !self.contains(key) {
            if self.is_queued.len() <= key.into() {
                self.is_queued.resize(key.into() + 1, false);
            }
            self.is_queued[key.into()] = true;
            self.order.push_back(key);
        }
    }

    /// Takes the key whose turn it is.
    #[inline]
    pub fn pop(&mut self) -> Option<K> {
        self.order.pop_front().inspect(|key| self.is_queued[(*key).into()] = false)
    }
}
