//! The threads, tasks and descriptors that wait, by the source that they wait on.
//!
//! The thread that polls checks each one's [`Interest`], so that nobody is woken in vain.

use std::task::Waker;

use foldhash::HashMap;

use super::deferred::Waiter;
use super::platform::thread::Thread;
use super::readiness::Readiness;
use crate::worker::{Interest, Source};

/// Tells a task from the others without running any of its code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TaskId(usize);

impl TaskId {
    pub fn of(task: &Waker) -> Self {
        Self(task.data().addr())
    }
}

/// Stands for a thread's place in the table, which it gives up itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Registration(u64);

struct WaitingThread {
    registration: Registration,
    interest: Interest,
    /// `None` once it has been woken.
    waiter: Option<Waiter>,
}

#[derive(Default)]
struct Queue {
    /// Those with the same interest stand together, in the order of their coming.
    threads: Vec<WaitingThread>,
    tasks: Vec<(Interest, Waker)>,
    readiness: Readiness,
}

impl Queue {
    fn is_in_use(&self) -> bool {
        !self.threads.is_empty() || !self.tasks.is_empty() || self.readiness.is_in_use()
    }

    fn wake(&mut self, is_ready: impl Fn(&Interest) -> bool, wakes: &mut Vec<Waiter>) {
        // One message satisfies one thread. If more are left, the next is woken when it leaves.
        for alike in self.threads.chunk_by_mut(|a, b| a.interest == b.interest) {
            let WaitingThread { interest, waiter, .. } = &mut alike[0];
            wakes.extend(waiter.take_if(|_| is_ready(interest)));
        }
        // A task may be cancelled before it has taken its turn, so all are woken.
        let tasks = self.tasks.extract_if(.., |(interest, _)| is_ready(interest));
        wakes.extend(tasks.map(|(_, task)| Waiter::Task(task)));
        self.readiness.update(is_ready);
    }
}

#[derive(Default)]
pub(super) struct Waiters {
    /// A queue stays as long as its source, so that going to sleep allocates nothing.
    queues: HashMap<Source, Queue>,
    queues_in_use: usize,
    tasks: usize,
    followers: Vec<(Registration, Thread)>,
    registrations: u64,
}

impl Waiters {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queues_in_use == 0
    }

    pub fn has_any(&self, on: Source) -> bool {
        self.queues.get(&on).is_some_and(Queue::is_in_use)
    }

    pub fn add_thread(&mut self, on: Source, interest: &Interest, waiter: Waiter) -> Registration {
        self.registrations += 1;
        let registration = Registration(self.registrations);
        if let Waiter::Follower(thread) = &waiter {
            self.followers.push((registration, thread.clone()));
        }
        self.change(on, |Queue { threads, .. }| {
            let alike = threads.iter().rposition(|other| other.interest == *interest);
            let (interest, waiter) = (interest.clone(), Some(waiter));
            let place = alike.map_or(threads.len(), |last| last + 1);
            threads.insert(place, WaitingThread { registration, interest, waiter });
        });
        registration
    }

    pub fn remove_thread(&mut self, on: Source, registration: Registration) {
        self.followers.retain(|(other, _)| *other != registration);
        self.change(on, |queue| queue.threads.retain(|it| it.registration != registration));
    }

    /// The thread that has been parked for longest.
    pub fn first_follower(&self) -> Option<Waiter> {
        self.followers.first().map(|(_, thread)| Waiter::Follower(thread.clone()))
    }

    pub fn has_tasks(&self) -> bool {
        self.tasks > 0
    }

    pub fn has_task(&self, on: Source, interest: &Interest, task: &Waker) -> bool {
        let mut tasks = self.queues.get(&on).into_iter().flat_map(|queue| &queue.tasks);
        tasks.any(|(other, waker)| other == interest && waker.will_wake(task))
    }

    pub fn add_task(&mut self, on: Source, interest: &Interest, task: Waker) {
        self.change(on, |Queue { tasks, .. }| {
            // Most of the streams that a server keeps have one task.
            tasks.reserve_exact(usize::from(tasks.capacity() == 0));
            tasks.push((interest.clone(), task));
        });
    }

    /// One of a task's calls is cancelled. It is woken, so that its other calls register anew.
    #[cfg(feature = "tokio")]
    pub fn remove_task(&mut self, on: Source, task: TaskId, wakes: &mut Vec<Waiter>) {
        self.change(on, |queue| {
            let removed = queue.tasks.extract_if(.., |(_, waker)| TaskId::of(waker) == task);
            wakes.extend(removed.map(|(_, waker)| Waiter::Task(waker)));
        });
    }

    #[inline]
    pub fn has_descriptor(&self, of: Source) -> bool {
        !self.is_empty() && self.queues.get(&of).is_some_and(|it| it.readiness.has_descriptor())
    }

    /// Changes what makes a source's descriptor readable.
    pub fn change_readiness(&mut self, of: Source, change: impl FnOnce(&mut Readiness)) {
        self.change(of, |queue| change(&mut queue.readiness));
    }

    /// The same, where there is nothing to do unless the source has a descriptor or notices.
    #[inline]
    pub fn change_readiness_if_used(&mut self, of: Source, change: impl FnOnce(&mut Readiness)) {
        if !self.is_empty() && self.queues.get(&of).is_some_and(|it| it.readiness.is_in_use()) {
            self.change_readiness(of, change);
        }
    }

    /// Adds those who wait on a source, and need wait no longer, to `wakes`.
    pub fn wake(
        &mut self,
        on: Source,
        is_ready: impl Fn(&Interest) -> bool,
        wakes: &mut Vec<Waiter>,
    ) {
        if self.has_any(on) {
            self.change(on, |queue| queue.wake(is_ready, wakes));
        }
    }

    pub fn sources(&self) -> Vec<Source> {
        self.queues.keys().copied().collect()
    }

    /// The application has dropped a source.
    pub fn forget(&mut self, source: Source, wakes: &mut Vec<Waiter>) {
        let Some(queue) = self.queues.remove(&source) else { return };
        self.queues_in_use -= usize::from(queue.is_in_use());
        self.tasks -= queue.tasks.len();
        wakes.extend(queue.tasks.into_iter().map(|(_, task)| Waiter::Task(task)));
    }

    fn change(&mut self, source: Source, change: impl FnOnce(&mut Queue)) {
        let queue = self.queues.entry(source).or_default();
        self.queues_in_use -= usize::from(queue.is_in_use());
        self.tasks -= queue.tasks.len();
        change(queue);
        self.tasks += queue.tasks.len();
        self.queues_in_use += usize::from(queue.is_in_use());
    }
}
