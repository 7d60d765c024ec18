//! A mutex whose holder can hand it to a waiting thread.
//!
//! A thread in bulk takes the lock again the moment that it has let go, so a plain mutex would keep
//! others out for milliseconds. A fair one would cost a context switch for each short message.
//! Here the first waiter stays awake, and the holder [makes way](Lock::make_way) after each batch.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{PoisonError, TryLockError};

use rcp_core::Nanos;

use super::platform::{self, AtomicUsize, Mutex, MutexGuard, thread};

/// Either side gives up waiting for the other after this many yields, about two batches' time.
const MAX_YIELDS: usize = 200;
/// Before that, a waiter keeps its core for this long if the holder runs on another. A yield could
/// give the core to a thread that does not soon give it back.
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
        let turn = self.turn.load(Relaxed);
        for _ in 0..MAX_YIELDS {
            if turn.is_multiple_of(2) || self.turn.load(Relaxed) != turn {
                return;
            }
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
        let guard = self.spin().or_else(|| self.yield_for_it());
        let guard =
            guard.unwrap_or_else(|| self.value.lock().unwrap_or_else(PoisonError::into_inner));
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

    fn yield_for_it(&self) -> Option<MutexGuard<'_, T>> {
        (0..MAX_YIELDS).find_map(|_| {
            thread::yield_now();
            self.try_lock()
        })
    }
}
