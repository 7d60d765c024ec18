//! Threads, tasks and descriptors that wait for something at one port.

use std::any::Any;
use std::task::Waker;

use foldhash::HashMap;
use rcp_core::PeerId;

use super::Slot;

const MAX_SPARE_CHECKS: usize = 16;

/// One stream of a port, or with `None` the port as a whole.
pub(crate) type Subject = Option<PeerId>;

/// What somebody waits for. The thread that does a round checks it, so nobody is woken in vain.
pub(crate) trait Condition: Fn(&Slot) -> bool + Clone + Send + 'static {}

impl<F: Fn(&Slot) -> bool + Clone + Send + 'static> Condition for F {}

/// A [`Condition`] of any type, which can be found out again.
trait Check: Any + Send {
    fn is_met(&self, slot: &Slot) -> bool;
}

impl<C: Condition> Check for C {
    fn is_met(&self, slot: &Slot) -> bool {
        self(slot)
    }
}

struct Waiter {
    waker: Waker,
    check: Box<dyn Check>,
}

#[derive(Default)]
pub(super) struct Waiters {
    by_subject: HashMap<Subject, Vec<Waiter>>,
    /// The memory of those who are done, so that going to sleep allocates nothing.
    spare_lists: Vec<Vec<Waiter>>,
    spare_checks: Vec<Box<dyn Check>>,
}

impl Waiters {
    pub fn is_empty(&self) -> bool {
        self.by_subject.is_empty()
    }

    /// Wakes `waker` once, when the condition is met.
    pub fn add(&mut self, subject: Subject, waker: &Waker, is_met: impl Condition) {
        let spare_list = || self.spare_lists.pop().unwrap_or_default();
        let waiters = self.by_subject.entry(subject).or_insert_with(spare_list);
        match waiters.iter_mut().find(|waiter| waiter.waker.will_wake(waker)) {
            // A task that waits for several things is woken by anything, and sorts them out itself.
            Some(waiter) => waiter.check = Box::new(|_: &Slot| true),
            None => {
                let check = boxed(is_met, &mut self.spare_checks);
                waiters.push(Waiter { waker: waker.clone(), check });
            }
        }
    }

    pub fn remove(&mut self, subject: Subject, waker: &Waker) {
        self.retire(subject, |waiter| waiter.waker.will_wake(waker));
    }

    pub fn forget(&mut self, subject: Subject) {
        self.by_subject.remove(&subject);
    }

    pub fn wake_satisfied(&mut self, subject: Subject, slot: &Slot) {
        self.retire(subject, |waiter| {
            let is_met = waiter.check.is_met(slot);
            if is_met {
                waiter.waker.wake_by_ref();
            }
            is_met
        });
    }

    pub fn wake_all(&mut self) {
        let all = self.by_subject.drain().flat_map(|(_, waiters)| waiters);
        all.for_each(|waiter| waiter.waker.wake());
    }

    fn retire(&mut self, subject: Subject, is_done: impl FnMut(&mut Waiter) -> bool) {
        let Some(waiters) = self.by_subject.get_mut(&subject) else { return };
        for waiter in waiters.extract_if(.., is_done) {
            if self.spare_checks.len() == MAX_SPARE_CHECKS {
                self.spare_checks.remove(0);
            }
            self.spare_checks.push(waiter.check);
        }
        if waiters.is_empty() {
            self.spare_lists.extend(self.by_subject.remove(&subject));
        }
    }
}

/// Puts `condition` in the place of a spare one of its type, if there is one.
fn boxed<C: Condition>(condition: C, spares: &mut Vec<Box<dyn Check>>) -> Box<dyn Check> {
    let fitting = spares.iter().rposition(|spare| (&**spare as &dyn Any).is::<C>());
    match fitting.map(|index| (spares.remove(index) as Box<dyn Any>).downcast::<C>()) {
        Some(Ok(mut place)) => {
            *place = condition;
            place
        }
        _ => Box::new(condition),
    }
}
