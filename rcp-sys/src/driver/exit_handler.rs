//! What the exiting thread does: it has every worker [deliver](exit::deliver), and waits for that.

use std::sync::{Arc, mpsc};
use std::thread;

use rcp_core::Nanos;

use super::shared_worker::SharedWorker;
use super::{exit, platform};
use crate::os::exit::ExitStatus;
use crate::threads::spawn_without_signals;

/// The longest that an exit waits, however well the peers go on taking data.
const LONGEST_EXIT: Nanos = Nanos::from_secs(60);
/// A program that fails or is interrupted should get its last words out, and not finish its bulk.
const LONGEST_FAILED_EXIT: Nanos = Nanos::from_secs(1);
/// The lock is kept this much longer, by when the process has mostly gone. It is not kept for ever,
/// since a later exit handler may call a socket, or join a thread that does.
const GRACE: Nanos = Nanos::from_millis(250);

/// Each worker gets a thread, since they may be each other's peers. That also bounds the wait if
/// the exiting thread itself has a lock, as in a signal handler.
pub(super) fn run<W>(workers: Vec<Arc<W>>, status: ExitStatus)
where
    W: AsRef<SharedWorker> + Send + Sync + 'static,
{
    let longest = if status == ExitStatus::Success { LONGEST_EXIT } else { LONGEST_FAILED_EXIT };
    let (deadline, (done, results)) = (platform::now() + longest, mpsc::channel());
    for worker in workers {
        let done = done.clone();
        _ = spawn_without_signals("rcp-exit", move || {
            let locked = exit::deliver((*worker).as_ref(), status, deadline);
            _ = done.send(locked.worker.bound_ports().len());
            drop(done);
            thread::sleep(GRACE.into());
        });
    }
    drop(done);
    let next = || results.recv_timeout((deadline + GRACE - platform::now()).into()).ok();
    let unfinished: usize = std::iter::from_fn(next).sum();
    if unfinished > 0 {
        // A subscriber may need thread-local variables, which this thread no longer has.
        let warn = move || tracing::warn!("{unfinished} socket(s) were cut off by the exit");
        _ = spawn_without_signals("rcp-exit", warn).map(|thread| thread.join());
    }
}
