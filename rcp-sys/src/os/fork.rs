//! Noticing a `fork` without a system call on every send, and without a lock that the child could
//! find held by a thread that it lacks.

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process in which something was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Generation(u32);

impl Generation {
    pub(crate) fn current() -> Self {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        // Threads that race here each add the handler, which does no harm.
        static IS_WATCHING: AtomicBool = AtomicBool::new(false);
        if !IS_WATCHING.load(Ordering::Acquire) {
            // SAFETY: the handler only adds to an atomic, which is async-signal-safe.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
            IS_WATCHING.store(true, Ordering::Release);
        }
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether this process is a forked copy of that one.
    #[inline]
    pub(crate) fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}

/// A static value that a forked child makes anew. The parent's copy is left untouched.
pub(crate) struct PerProcess<T>(AtomicPtr<(Generation, T)>, PhantomData<T>);

impl<T: Default + Send + Sync> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    pub(crate) fn get(&'static self) -> &'static T {
        loop {
            let old = self.0.load(Ordering::Acquire);
            // SAFETY: the pointer is null or comes from a box that has been leaked.
            match unsafe { old.as_ref() } {
                Some((generation, value)) if !generation.is_inherited() => return value,
                _ => {
                    let new = Box::leak(Box::new((Generation::current(), T::default())));
                    // The loser of a race leaks one empty value.
                    _ = self.0.compare_exchange(old, new, Ordering::Release, Ordering::Relaxed);
                }
            }
        }
    }
}
