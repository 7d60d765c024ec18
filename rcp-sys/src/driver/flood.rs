//! Back-off for threads that flood one worker with short messages.
//!
//! Two that do little else but send would pass the lock, and the cache lines behind it, back and
//! forth for each message, and together be half as fast as either alone. So they take turns.

use std::cell::Cell;
use std::sync::PoisonError;

use rcp_core::{Nanos, Time};

use super::platform::{self, Mutex, thread, thread_local};

/// A thread floods if, this many times in a row, it has found the lock taken so soon after it last
/// had it, with messages being corked.
const COLLISIONS: u32 = 4;
const SOON: Nanos = Nanos::from_micros(2);
/// How long it then leaves the worker to the other.
const TURN: Nanos = Nanos::from_micros(500);

thread_local! {
    /// How many collisions in a row this thread has had, and when it got the lock after the last.
    static HISTORY: Cell<(u32, Time)> = const { Cell::new((0, Time(0))) };
}

#[derive(Default)]
pub(super) struct FloodGate(Mutex<()>);

impl FloodGate {
    /// Has `lock` take a lock that a send has found taken, after waiting for its turn if the
    /// thread floods. `is_corked` looks behind the lock.
    #[cold]
    pub fn pass<G>(&self, lock: impl FnOnce() -> G, is_corked: impl FnOnce(&G) -> bool) -> G {
        let (collisions, last) = HISTORY.with(Cell::get);
        let mut collisions = if platform::now() - last < SOON { collisions + 1 } else { 1 };
        if collisions > COLLISIONS {
            let _turn = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            thread::sleep(TURN.into());
            collisions = 0;
        }
        let guard = lock();
        let collisions = if is_corked(&guard) { collisions } else { 0 };
        HISTORY.with(|history| history.set((collisions, platform::now())));
        guard
    }
}
