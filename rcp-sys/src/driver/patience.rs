//! How long a call may wait. Each operation is written once, and is told this.

use std::io;
use std::task::Waker;

use rcp_core::Nanos;

use crate::clock;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Patience<'a> {
    /// For this long, or for ever.
    Block(Option<Nanos>),
    /// Not at all. The waker, if any, is woken when it is worth calling again.
    Try(Option<&'a Waker>),
    /// The same, for an asynchronous task.
    #[cfg_attr(not(feature = "tokio"), expect(dead_code))]
    Task(&'a Waker),
}

impl<'a> Patience<'a> {
    /// RunQueue a condition that is not met yet into `WouldBlock`, unless the time to wait is over.
    pub fn postpone(self, is_met: bool) -> io::Result<bool> {
        if is_met || matches!(self, Self::Block(_)) {
            Ok(is_met)
        } else {
            Err(io::ErrorKind::WouldBlock.into())
        }
    }

    /// Spreads this patience over several waits: each call gives what is left.
    pub fn in_all(self) -> impl Fn() -> Self + use<'a> {
        let start = clock::now();
        move || match self {
            Self::Block(Some(timeout)) => Self::Block(Some(timeout - (clock::now() - start))),
            unlimited_or_none => unlimited_or_none,
        }
    }
}
