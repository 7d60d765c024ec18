//! How a call may wait. Each operation is written once, and is told this.

use std::cell::Cell;
use std::io;
use std::task::Waker;

use rcp_core::{Nanos, Time};

use crate::Error;

#[derive(Debug)]
pub(crate) enum WaitMode<'a> {
    Block(Timeout),
    /// Poll once, and fail if that is not enough.
    Try,
    /// The same, and have the socket's descriptor give notice when it is worth calling again.
    TryWithNotice,
    /// The same, and wake this task.
    #[cfg_attr(not(feature = "tokio"), expect(dead_code))]
    Task(&'a Waker),
}

impl WaitMode<'_> {
    /// Blocks for this long, or for ever.
    #[inline]
    pub fn block(timeout: Option<Nanos>) -> Self {
        Self::Block(Timeout(Cell::new(timeout.map_or(Limit::At(Time::NEVER), Limit::After))))
    }
}

/// One limit for all the waits of a call. It runs from the first, so that a call which need not
/// wait need not read the clock.
#[derive(Debug)]
pub(crate) struct Timeout(Cell<Limit>);

#[derive(Clone, Copy, Debug)]
enum Limit {
    After(Nanos),
    At(Time),
}

impl Timeout {
    #[inline]
    pub(super) fn deadline(&self, now: Time) -> Time {
        let deadline = match self.0.get() {
            Limit::After(length) => now + length,
            Limit::At(deadline) => deadline,
        };
        self.0.set(Limit::At(deadline));
        deadline
    }
}

/// Why a wait has ended without what it was for.
#[derive(Debug)]
pub(crate) enum WaitError {
    WouldBlock,
    TimedOut,
    Interrupted,
    /// The port is closed, or a link has failed.
    Dead(io::Error),
}

impl From<WaitError> for io::Error {
    fn from(error: WaitError) -> Self {
        match error {
            WaitError::WouldBlock => io::ErrorKind::WouldBlock.into(),
            WaitError::TimedOut => Error::Timeout.into(),
            WaitError::Interrupted => Error::Interrupted.into(),
            WaitError::Dead(error) => error,
        }
    }
}
