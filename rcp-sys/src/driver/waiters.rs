//! Threads, tasks and descriptors that wait for something at one port.

use std::task::Waker;

use foldhash::HashMap;
use rcp_core::PeerId;

use super::Slot;

/// One stream of a port, or with `None` the port as a whole.
pub(crate) type Topic = Option<PeerId>;

/// What somebody waits for. The thread that does a round checks it, so nobody is woken in vain.
pub(crate) trait Condition: Fn(&Slot) -> bool + Clone + Send + 'static {}

impl<F: Fn(&Slot) -> bool + Clone + Send + 'static> Condition for F {}

struct Waiter {
    waker: Waker,
    is_met: Box<dyn Fn(&Slot) -> bool + Send>,
}

#[derive(Default)]
pub(super) struct Waiters(HashMap<Topic, Vec<Waiter>>);

impl Waiters {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Wakes `waker` once, when the condition is met.
    pub fn add(&mut self, topic: Topic, waker: &Waker, is_met: impl Condition) {
        let waiters = self.0.entry(topic).or_default();
        match waiters.iter_mut().find(|waiter| waiter.waker.will_wake(waker)) {
            // A task that waits for several things is woken by anything, and sorts them out itself.
            Some(waiter) => waiter.is_met = Box::new(|_| true),
            None => waiters.push(Waiter { waker: waker.clone(), is_met: Box::new(is_met) }),
        }
    }

    pub fn remove(&mut self, topic: Topic, waker: &Waker) {
        self.retain(topic, |waiter| !waiter.waker.will_wake(waker));
    }

    pub fn forget(&mut self, topic: Topic) {
        self.0.remove(&topic);
    }

    pub fn wake_satisfied(&mut self, topic: Topic, slot: &Slot) {
        self.retain(topic, |waiter| {
            let is_met = (waiter.is_met)(slot);
            if is_met {
                waiter.waker.wake_by_ref();
            }
            !is_met
        });
    }

    pub fn wake_all(&mut self) {
        self.0.drain().flat_map(|(_, waiters)| waiters).for_each(|waiter| waiter.waker.wake());
    }

    fn retain(&mut self, topic: Topic, keep: impl FnMut(&Waiter) -> bool) {
        if let Some(waiters) = self.0.get_mut(&topic) {
            waiters.retain(keep);
            if waiters.is_empty() {
                self.0.remove(&topic);
            }
        }
    }
}
