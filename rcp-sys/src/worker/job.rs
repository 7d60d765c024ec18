//! Work that a worker leaves to its owner, because it is slow or may run the application's code.

use rcp_core::{DeferQueue, JobOutput};

use super::port::{BoundPort, PortId};
use crate::link::{Log, Opened};

pub(crate) enum Job {
    KeyAgreement(PortId, Box<rcp_core::Job>),
    /// The destructors and the logging that the machines have left.
    Deferred(DeferQueue),
    Log(Log),
    /// Closing a port's sockets.
    Close(PortId, [Option<Opened>; 2]),
    /// Closing the sockets for a set that had been joined already.
    Discard(Opened),
    /// Freeing a port, whose machine leaves what it still held to the queue.
    Free(Box<BoundPort>, DeferQueue),
}

/// What a job hands back to its worker.
pub(crate) enum JobResult {
    Agreed(PortId, Box<JobOutput>),
    Closed(PortId),
}

impl Job {
    /// Whether it may run the application's code, which may in turn wait for any other job.
    pub fn calls_application(&self) -> bool {
        matches!(self, Self::Deferred(_) | Self::Log(_) | Self::Free(..))
    }

    /// Whether [`Job::run`] returns something.
    pub fn has_result(&self) -> bool {
        matches!(self, Self::KeyAgreement(..) | Self::Close(..))
    }

    /// The caller must hold no lock.
    pub fn run(self) -> Option<JobResult> {
        match self {
            Self::KeyAgreement(id, job) => return Some(JobResult::Agreed(id, job.run().into())),
            Self::Deferred(queue) => queue.run(),
            Self::Log(log) => log.emit(),
            Self::Close(id, sockets) => {
                drop(sockets);
                return Some(JobResult::Closed(id));
            }
            Self::Discard(sockets) => drop(sockets),
            Self::Free(port, queue) => {
                drop(port);
                queue.run();
            }
        }
        None
    }
}
