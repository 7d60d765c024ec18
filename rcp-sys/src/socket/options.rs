//! What the application sets on an open socket, from any thread.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use rcp_core::Nanos;

use crate::Error;

/// As in `std::net`, zero is refused.
pub(super) fn check_timeout(timeout: Option<Duration>) -> Result<(), Error> {
    if timeout == Some(Duration::ZERO) {
        let expected = "a longer one, or use `set_nonblocking`";
        return Err(Error::BadSetting { setting: "a timeout", value: "0s".into(), expected });
    }
    Ok(())
}

/// An optional length of time that any thread may change.
#[derive(Debug, Default)]
pub(crate) struct Timeout(AtomicU64);

impl Timeout {
    pub fn set(&self, timeout: Option<Duration>) {
        self.0
            .store(timeout.map_or(0, |timeout| Nanos::from(timeout).0.saturating_add(1)), Relaxed);
    }

    pub fn set_nonzero(&self, timeout: Option<Duration>) -> io::Result<()> {
        check_timeout(timeout)?;
        self.set(timeout);
        Ok(())
    }

    #[inline]
    pub fn get(&self) -> Option<Nanos> {
        self.0.load(Relaxed).checked_sub(1).map(Nanos)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Options {
    pub read_timeout: Timeout,
    pub write_timeout: Timeout,
    pub linger: Timeout,
    nonblocking: AtomicBool,
    nodelay: AtomicBool,
}

impl Options {
    pub fn set_nonblocking(&self, nonblocking: bool) {
        self.nonblocking.store(nonblocking, Relaxed);
    }

    #[inline]
    pub fn nonblocking(&self) -> bool {
        self.nonblocking.load(Relaxed)
    }

    pub fn set_nodelay(&self, nodelay: bool) {
        self.nodelay.store(nodelay, Relaxed);
    }

    pub fn nodelay(&self) -> bool {
        self.nodelay.load(Relaxed)
    }
}
