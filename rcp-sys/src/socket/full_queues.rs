//! Whose queue each task has found full.
//!
//! Tokio's `writable` names no peer. If it waited for a peer that another task is stuck on, that
//! peer would hold up all the others.

use std::collections::VecDeque;

use parking_lot::Mutex;
use rcp_core::Addr;
use tokio::task::{self, Id};

/// A task may end without sending again. One that is forgotten merely tries once more.
const MAX_TASKS: usize = 1024;

#[derive(Debug, Default)]
pub(crate) struct FullQueues(Mutex<VecDeque<(Option<Id>, Addr)>>);

impl FullQueues {
    /// The current task has tried to send, and has found this peer's queue full, or none.
    pub fn set(&self, full: Option<Addr>) {
        let (task, mut queues) = (task::try_id(), self.0.lock());
        queues.retain(|(other, _)| *other != task);
        queues.extend(full.map(|peer| (task, peer)));
        if queues.len() > MAX_TASKS {
            queues.pop_front();
        }
    }

    pub fn get(&self) -> Option<Addr> {
        let current = task::try_id();
        self.0.lock().iter().find(|(task, _)| *task == current).map(|(_, peer)| *peer)
    }
}
