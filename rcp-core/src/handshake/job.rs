//! The steps of a handshake that need X25519, as jobs for the driver.

use std::fmt;

use super::exchange::{Agreement, Exchange};
use super::half_open::Offer;
use crate::Host;
use crate::wire::{SessionId, Verdict};

#[derive(Debug)]
pub(crate) enum Output {
    /// For the initiator with this id.
    HelloWritten { id: SessionId, exchange: Exchange, frame: Vec<u8> },
    /// For the initiator with this id. The welcome is `None` unless it was genuine.
    WelcomeRead {
        id: SessionId,
        from: Host,
        exchange: Exchange,
        welcome: Option<(Verdict, Agreement)>,
    },
    /// For the responder.
    WelcomeWritten(Verdict, Offer),
}

/// Key agreement, which takes tens of microseconds. It needs nothing of its machine, so any
/// thread can run it without a lock.
#[must_use = "a handshake waits for it"]
pub struct Job(Box<dyn FnOnce() -> Output + Send>);

impl Job {
    pub(crate) fn new(work: impl FnOnce() -> Output + Send + 'static) -> Self {
        Self(Box::new(work))
    }

    /// Does the work. If the machine has gone meanwhile, the output can be dropped.
    pub fn run(self) -> JobOutput {
        JobOutput(self.0())
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").finish_non_exhaustive()
    }
}

/// What a [`Job`] has made, for the [machine](crate::Machine::handle_job) that it came from.
#[derive(Debug)]
#[must_use = "a handshake waits for it"]
pub struct JobOutput(Output);

impl JobOutput {
    pub(crate) fn into_inner(self) -> Output {
        self.0
    }
}
