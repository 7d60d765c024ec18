//! Children that start in other namespaces.

use std::fs::File;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::prctl::{set_dumpable, set_pdeathsig};
use nix::sys::signal::Signal;
use nix::sys::stat::Mode;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork, getegid, geteuid, write};

const NONE: Option<&str> = None;
const INERT: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_NODEV).union(MsFlags::MS_NOEXEC);

/// Makes `command` the first process of new network, mount and process namespaces, as root.
/// It dies with the thread that starts it, and takes all that it has started along.
pub(crate) fn sandbox(command: &mut Command) {
    let id_maps = [
        (c"/proc/self/setgroups", "deny".to_owned()),
        (c"/proc/self/uid_map", format!("0 {} 1", geteuid())),
        (c"/proc/self/gid_map", format!("0 {} 1", getegid())),
    ];
    let isolate = move || {
        let private = CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWPID;
        // Real root stays real: root of a user namespace may not load XDP programs.
        if unshare(private).is_err() {
            unshare(private | CloneFlags::CLONE_NEWUSER)?;
            // A program with file capabilities does not own its maps until now that it has lost those.
            set_dumpable(true)?;
            for (path, map) in &id_maps {
                write(open(*path, OFlag::O_WRONLY, Mode::empty())?, map.as_bytes())?;
            }
        }
        mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
        set_pdeathsig(Signal::SIGKILL)?;
        // Only a child can enter the new process namespace.
        // SAFETY: this process has one thread, and both sides make only system calls.
        if let ForkResult::Parent { child } = unsafe { fork() }? {
            exit_like(child);
        }
        set_pdeathsig(Signal::SIGKILL)?;
        Ok(mount(Some("proc"), "/proc", Some("proc"), INERT, NONE)?)
    };
    // SAFETY: the closure makes system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(isolate) };
}

fn exit_like(child: Pid) -> ! {
    // `Command::spawn` returns only when every copy of its error pipe is closed.
    // SAFETY: this process uses no descriptor from here on.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    let code = loop {
        match waitpid(child, None) {
            Ok(WaitStatus::Exited(_, code)) => break code,
            Ok(WaitStatus::Signaled(_, signal, _)) => break 128 + signal as i32,
            Ok(_) | Err(Errno::EINTR) => {}
            Err(_) => break 1,
        }
    };
    // SAFETY: `_exit` is the way out of a forked process: it runs no handlers of the parent's.
    unsafe { libc::_exit(code) }
}

/// A network and a host name that threads and processes can enter.
#[derive(Debug)]
pub(crate) struct HostNamespaces {
    pub(crate) network: File,
    name: File,
}

impl HostNamespaces {
    /// Moves the calling thread into new ones.
    pub(crate) fn unshare() -> io::Result<Self> {
        unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWUTS)?;
        Ok(Self {
            network: File::open("/proc/thread-self/ns/net")?,
            name: File::open("/proc/thread-self/ns/uts")?,
        })
    }

    /// Moves the calling thread here, and shows it this network's interfaces in `/sys`.
    pub(crate) fn enter(&self) -> io::Result<()> {
        setns(&self.network, CloneFlags::CLONE_NEWNET)?;
        setns(&self.name, CloneFlags::CLONE_NEWUTS)?;
        unshare(CloneFlags::CLONE_NEWNS)?;
        match mount(Some("sysfs"), "/sys", Some("sysfs"), INERT | MsFlags::MS_RDONLY, NONE) {
            // Busy means that the thread came from this very host.
            Ok(()) | Err(Errno::EBUSY) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Makes `command` start here.
    pub(crate) fn host(self: Arc<Self>, command: &mut Command) {
        // SAFETY: `enter` makes system calls, and neither allocates nor takes a lock.
        unsafe { command.pre_exec(move || self.enter()) };
    }
}
