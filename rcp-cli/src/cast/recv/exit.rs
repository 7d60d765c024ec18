//! Ending a receiver at once, whatever its main thread is stuck in.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{process, thread};

use anyhow::{Context, Error, Result, anyhow};
use parking_lot::Mutex;

use super::upstream::Upstream;
use crate::cast::args::RecvArgs;
use crate::cast::control::ControlStream;
use crate::cast::protocol::Request;
use crate::cast::threads::CANNOT_SPAWN;
use crate::command::Status;
use crate::output::note_escaped;

const ABORT_TIMEOUT: Duration = Duration::from_millis(300);
const WATCH_INTERVAL: Duration = Duration::from_millis(200);

/// What is needed to end the process from another thread. What is on disk needs no care: it is
/// always fit to resume from.
pub struct Exit {
    /// The control stream of the transfer in progress.
    pub control: Mutex<Option<Arc<ControlStream>>>,
    device: Option<PathBuf>,
    pub half_written: AtomicBool,
    is_service: bool,
}

impl Exit {
    pub fn new(args: &RecvArgs) -> Self {
        Self {
            control: Mutex::new(None),
            device: args.device.clone(),
            half_written: AtomicBool::new(false),
            is_service: args.keep_running,
        }
    }

    /// Tells the sender and the user why, and exits. To stop an idle service is no failure.
    pub fn now(&self, reason: &str) -> ! {
        // Holding the lock keeps the main thread from reporting the broken stream as well.
        let control = self.control.lock();
        if self.is_service && control.is_none() {
            process::exit(Status::Success as i32);
        }
        let reason = self.explain(anyhow!("{reason}")).to_string();
        if let Some(control) = &*control {
            let deadline = Instant::now() + ABORT_TIMEOUT;
            control.send_final(&Request::Failed(reason.clone()), deadline);
            control.close(deadline);
        }
        note_escaped(format_args!("rcp-cast: {reason}"));
        process::exit(Status::Failure as i32);
    }

    /// Runs `work`, which may block for ever, and exits if the sender goes meanwhile.
    pub fn watching<T>(&self, upstream: &Upstream, work: impl FnOnce() -> Result<T>) -> Result<T> {
        thread::scope(|scope| {
            let (_working, finished) = mpsc::channel::<()>();
            let watch = move || {
                while finished.recv_timeout(WATCH_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    if let Err(error) = upstream.check() {
                        self.now(&error.to_string());
                    }
                }
            };
            let watcher = thread::Builder::new().name("watch".to_owned());
            watcher.spawn_scoped(scope, watch).context(CANNOT_SPAWN)?;
            work()
        })
    }

    /// Adds what a failure has done to a device.
    pub fn explain(&self, error: Error) -> Error {
        match self.device.as_ref().filter(|_| self.half_written.load(Ordering::SeqCst)) {
            Some(device) => anyhow!("{error:#}; {} is partly overwritten", device.display()),
            None => error,
        }
    }
}
