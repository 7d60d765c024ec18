//! The processes that the demo starts, and the cores that they run on.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use anyhow::{Result, bail};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use crate::bench::server::LISTENING;

/// The cores that this thread may run on.
pub(super) fn allowed_cores() -> nix::Result<impl Iterator<Item = usize>> {
    let allowed = sched_getaffinity(Pid::from_raw(0))?;
    Ok((0..CpuSet::count()).filter(move |&core| allowed.is_set(core) == Ok(true)))
}

/// Keeps this thread, and the processes that it starts from now on, on these cores.
pub(super) fn pin<'a>(cores: impl IntoIterator<Item = &'a usize>) -> nix::Result<()> {
    let mut only = CpuSet::new();
    cores.into_iter().try_for_each(|&core| only.set(core))?;
    sched_setaffinity(Pid::from_raw(0), &only)
}

/// A server's process, which ends when this is dropped.
pub(super) struct Server {
    process: Child,
    pub(super) address: String,
}

impl Server {
    pub(super) fn start(mut command: Command, host: &str) -> Result<Self> {
        // It exits by itself too, in case the demo is killed.
        command.args(["--port=0", "--idle-exit=10s"]).stderr(Stdio::piped());
        let mut server = Self { process: command.spawn()?, address: String::new() };
        let log = server.process.stderr.take().expect("standard error is a pipe");
        let mut last_line = String::new();
        for line in BufReader::new(log).lines() {
            last_line = line?;
            if let Some((_, port)) =
                last_line.strip_prefix(LISTENING).and_then(|at| at.rsplit_once(':'))
            {
                server.address = format!("{host}:{port}");
                return Ok(server);
            }
        }
        bail!("the server did not start: {last_line}")
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // These fail only if it has ended already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
