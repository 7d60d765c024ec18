//! Work that machines leave for their driver to do once it has released its lock.

use std::collections::VecDeque;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::Mutex;

enum Task {
    Drop(Bytes),
    Call(Box<dyn FnOnce() + Send>),
}

#[derive(Default)]
struct Tasks {
    queue: Mutex<VecDeque<Task>>,
    /// Lets the driver see that the queue is empty without locking it.
    are_pending: AtomicBool,
}

/// What must not run under a driver's lock: dropping an application's [`Bytes`], whose destructor
/// may be the application's code; logging, which calls its subscriber; and freeing much memory.
///
/// A driver makes one for all its machines and batches, and keeps it for as long as any of them
/// is used. Clones share the queue.
#[derive(Clone, Default)]
pub struct DeferQueue(Arc<Tasks>);

impl DeferQueue {
    /// Whether [`DeferQueue::run`] has anything to do. It costs one load.
    #[inline]
    pub fn is_pending(&self) -> bool {
        self.0.are_pending.load(Relaxed)
    }

    /// Does all that has been deferred. This runs the application's code, which may use the
    /// driver again, so the caller must hold no lock.
    #[inline]
    pub fn run(&self) {
        while self.is_pending() {
            self.run_next();
        }
    }

    pub(crate) fn deferrer(&self) -> Deferrer {
        Deferrer(Arc::downgrade(&self.0))
    }

    fn run_next(&self) {
        let mut queue = self.0.queue.lock();
        let task = queue.pop_front();
        if queue.is_empty() {
            self.0.are_pending.store(false, Relaxed);
        }
        drop(queue);
        match task {
            Some(Task::Drop(bytes)) => drop(bytes),
            Some(Task::Call(call)) => call(),
            None => {}
        }
    }
}

impl fmt::Debug for DeferQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeferQueue").field("is_pending", &self.is_pending()).finish()
    }
}

/// A machine's end of a [`DeferQueue`]. Once the driver has dropped that, tasks run at once.
#[derive(Clone, Debug, Default)]
pub(crate) struct Deferrer(Weak<Tasks>);

impl Deferrer {
    pub fn call(&self, call: impl FnOnce() + Send + 'static) {
        self.push(Task::Call(Box::new(call)));
    }

    /// Frees something that may be large.
    pub fn discard(&self, value: impl Send + 'static) {
        self.call(move || drop(value));
    }

    /// The same memory, under a handle that a machine may clone, slice and drop freely: when the
    /// last part of it goes, the application's own handle moves to the queue.
    pub fn guard(&self, bytes: &Bytes) -> Bytes {
        Bytes::from_owner(Guard { bytes: bytes.clone(), deferrer: self.clone() })
    }

    fn push(&self, task: Task) {
        match (self.0.upgrade(), task) {
            (Some(tasks), task) => {
                let mut queue = tasks.queue.lock();
                queue.push_back(task);
                tasks.are_pending.store(true, Relaxed);
            }
            (None, Task::Call(call)) => call(),
            (None, Task::Drop(_)) => {}
        }
    }
}

struct Guard {
    bytes: Bytes,
    deferrer: Deferrer,
}

impl AsRef<[u8]> for Guard {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.deferrer.push(Task::Drop(std::mem::take(&mut self.bytes)));
    }
}
