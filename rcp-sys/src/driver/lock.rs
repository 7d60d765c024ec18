//! A mutex whose holder can hand it to a waiting thread.
//!
//! A thread in bulk takes the lock again the moment that it has let go, so a plain mutex would keep
//! others out for milliseconds. A fair one would cost a context switch for each short message.
//! Here the first waiter stays awake, and the holder [makes way](Lock::make_way) after each batch.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{PoisonError, TryLockError};

use super::platform::{AtomicUsize, Mutex, MutexGuard, thread};

/// Either side gives up waiting for the other after this many yields, about two batches' time.
const MAX_YIELDS: usize = 200;

pub(super) struct Lock<T> {
    value: Mutex<T>,
    /// Held by the first waiter. The others sleep on it.
    queue: Mutex<()>,
    /// Odd while there is a first waiter, and different for each.
    turn: AtomicUsize,
}

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self { value: Mutex::new(value), queue: Mutex::new(()), turn: AtomicUsize::new(0) }
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.try_lock().unwrap_or_else(|| self.wait())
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

    #[inline]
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
        let guard = (0..MAX_YIELDS).find_map(|_| {
            self.try_lock().or_else(|| {
                thread::yield_now();
                None
            })
        });
        let guard =
            guard.unwrap_or_else(|| self.value.lock().unwrap_or_else(PoisonError::into_inner));
        self.turn.fetch_add(1, Relaxed);
        guard
    }
}
