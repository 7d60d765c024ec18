//! Functions that run as processes of their own, so that a test can stop and kill them.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, ExitStatus, Stdio};
use std::sync::Arc;
use std::{env, fs};

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::pipe::Pipe;
use super::sandbox::{FUNCTION, this_program};
use crate::os::lab::{Call, HostNamespaces};

/// A function that runs as a process on a host, from [`Host::process`](super::Host::process).
/// Dropping this kills it.
#[derive(Debug)]
pub struct Process {
    child: Child,
    pipe: Pipe,
}

impl Process {
    pub(super) fn start(host: Arc<HostNamespaces>, call: &Call) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = this_program(FUNCTION, env::args_os().skip(1));
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        host.host(&mut command);
        let mut process = Self { child: command.spawn()?, pipe: Pipe::new(ours) };
        drop(command);
        process.send(call)?;
        Ok(process)
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends a value to the function's [`Pipe`].
    pub fn send(&mut self, value: &impl Serialize) -> io::Result<()> {
        self.pipe.send(value)
    }

    /// Waits for the function's next value. Fails with `UnexpectedEof` if the process has ended.
    pub fn recv<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        self.pipe.recv()
    }

    /// A second end of the same connection, so that another thread can do all the receiving.
    pub fn another_pipe(&self) -> io::Result<Pipe> {
        self.pipe.try_clone()
    }

    /// Freezes the process with `SIGSTOP`, and returns when all its threads stand still.
    pub fn stop(&self) -> io::Result<()> {
        kill(self.pid(), Signal::SIGSTOP)?;
        let stopped_or_dead = WaitPidFlag::WSTOPPED | WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT;
        waitid(Id::Pid(self.pid()), stopped_or_dead)?;
        Ok(())
    }

    /// Undoes [`Self::stop`].
    pub fn resume(&self) -> io::Result<()> {
        Ok(kill(self.pid(), Signal::SIGCONT)?)
    }

    /// Ends the process with `SIGKILL`, and returns when it is gone and its ports are free.
    pub fn kill(&mut self) -> io::Result<()> {
        self.child.kill()?;
        self.child.wait().map(drop)
    }

    /// Waits for the function to end. The status is a success unless it panicked or was killed.
    pub fn wait(&mut self) -> io::Result<ExitStatus> {
        self.child.wait()
    }

    /// How much memory the process occupies.
    pub fn resident_bytes(&self) -> io::Result<u64> {
        resident_bytes(self.id())
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.id() as i32)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.kill();
    }
}

/// How much memory the process with this id occupies.
pub fn resident_bytes(id: u32) -> io::Result<u64> {
    let status = fs::read_to_string(format!("/proc/{id}/status"))?;
    let field = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
    let kibibytes: Option<u64> = field.and_then(|number| number.trim().parse().ok());
    Ok(kibibytes.ok_or_else(|| io::Error::other(format!("process {id} has ended")))? * 1024)
}
