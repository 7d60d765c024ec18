//! Completion queues and counters: where the ends of operations are kept.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use rcp_cluster::Error;

use crate::abi::fi_cq_tagged_entry;

/// A wait looks this often whether another thread has signalled it, or whether another endpoint has work.
const WAIT_SLICE: Duration = Duration::from_millis(1);

/// An endpoint, as its queues and counters see it.
pub trait Producer: Send + Sync {
    /// Delivers its completions, and makes progress if it had none.
    fn poll(&self);

    /// Delivers them. If `is_enough` is still false, it makes progress for at most `timeout`.
    fn wait(&self, timeout: Duration, is_enough: &dyn Fn() -> bool);
}

#[derive(Default)]
pub struct Producers(RwLock<Vec<Weak<dyn Producer>>>);

impl Producers {
    pub fn add(&self, producer: Weak<dyn Producer>) {
        let mut all = self.0.write();
        all.retain(|it| it.strong_count() > 0 && !Weak::ptr_eq(it, &producer));
        all.push(producer);
    }

    #[inline]
    pub fn poll(&self) {
        self.0.read().iter().filter_map(Weak::upgrade).for_each(|it| it.poll());
    }

    /// Returns whether `is_enough` has become true in time.
    pub fn wait(&self, timeout: Option<Duration>, is_enough: &dyn Fn() -> bool) -> bool {
        let began = Instant::now();
        self.poll();
        while !is_enough() && timeout.is_none_or(|timeout| began.elapsed() < timeout) {
            let all: Vec<Arc<dyn Producer>> =
                self.0.read().iter().filter_map(Weak::upgrade).collect();
            all.iter().for_each(|it| it.wait(WAIT_SLICE / all.len() as u32, is_enough));
            if all.is_empty() {
                thread::sleep(WAIT_SLICE);
            }
        }
        is_enough()
    }
}

pub struct Entry {
    pub fields: fi_cq_tagged_entry,
    pub error: Option<Box<Error>>,
}

#[derive(Default)]
pub struct Queue {
    /// The shorter formats are the first so many bytes of the tagged one.
    pub entry_bytes: usize,
    pub entries: Mutex<VecDeque<Entry>>,
    pub is_signalled: AtomicBool,
    /// The text of the last error that was read, with a zero at its end.
    pub last_error: Mutex<Vec<u8>>,
    pub producers: Producers,
}

#[derive(Default)]
pub struct Counter {
    pub successes: AtomicU64,
    pub errors: AtomicU64,
    pub producers: Producers,
}

impl Counter {
    pub fn count(&self, has_succeeded: bool) {
        if has_succeeded { &self.successes } else { &self.errors }.fetch_add(1, SeqCst);
    }
}
