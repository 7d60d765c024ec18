//! A mutex whose holder can hand it to a waiting thread.
//!
//! A thread in bulk takes the lock again the moment that it has let go, so a plain mutex would keep
//! others out for milliseconds. A fair one would cost a context switch for each short message.
//! Here the first waiter says that it waits, and the holder [makes way](Lock::make_way) after each batch.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{PoisonError, TryLockError};

use rcp_core::Nanos;

use super::platform::{self, AtomicUsize, Mutex, MutexGuard, thread};

/// The holder makes way for this long at most, which is ample for a waiter to wake. It is no count
/// of yields, since on an overloaded core each costs a time slice of every other thread.
const LONGEST_HAND_OVER: Nanos = Nanos::from_micros(200);
/// The first waiter spins for this long before it sleeps, if the holder runs on another core.
const LONGEST_SPIN: Nanos = Nanos::from_micros(60);

pub(super) struct Lock<T> {
    value: Mutex<T>,
    /// Held by the first waiter. The others sleep on it.
    queue: Mutex<()>,
    /// Odd while there is a first waiter, and different for each.
    turn: AtomicUsize,
    /// Where the lock was last held for long.
    holder_core: AtomicUsize,
}

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        let (queue, turn, holder_core) = Default::default();
        Self { value: Mutex::new(value), queue, turn, holder_core }
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.try_lock().unwrap_or_else(|| self.wait())
    }

    /// Takes the lock without asking the holder to make way.
    pub fn lock_when_free(&self) -> MutexGuard<'_, T> {
        self.value.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The calling thread has the lock, and is about to do a batch of work with it.
    #[inline]
    pub fn on_batch(&self) {
        self.holder_core.store(platform::current_core(), Relaxed);
    }

    /// Whether a thread is waiting for the lock.
    #[inline]
    pub fn is_wanted(&self) -> bool {
        self.turn.load(Relaxed) % 2 == 1
    }

    /// Lets the first waiter take the lock, which the caller has let go, and the core if need be.
    #[cold]
    pub fn make_way(&self) {
        let (turn, until) = (self.turn.load(Relaxed), platform::now() + LONGEST_HAND_OVER);
        while turn % 2 == 1 && self.turn.load(Relaxed) == turn && platform::now() < until {
            thread::yield_now();
        }
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.value.try_lock() {
            Ok(guard) => Some(guard),
            // Sockets are dropped while a panic unwinds, and must still close.
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    #[cold]
    fn wait(&self) -> MutexGuard<'_, T> {
        let _first = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        self.turn.fetch_add(1, Relaxed);
        let guard = self.spin().unwrap_or_else(|| self.lock_when_free());
        self.turn.fetch_add(1, Relaxed);
        guard
    }

    fn spin(&self) -> Option<MutexGuard<'_, T>> {
        let (core, until) = (platform::current_core(), platform::now() + LONGEST_SPIN);
        while self.holder_core.load(Relaxed) != core && platform::now() < until {
            if let Some(guard) = self.try_lock() {
                return Some(guard);
            }
            std::hint::spin_loop();
        }
        None
    }
}
