//! Finding this host's processes. Each driver listens on an abstract Unix socket, named
//! `rcp/stat/UID/PID/RANDOM`, and writes its [`LinkStatus`] to whoever may see it.

use std::io::{self, BufReader, ErrorKind, Read};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::time::Duration;
use std::{process, thread};

use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::geteuid;
use socket2::{Domain, SockAddr, Socket, Type};

use super::LinkStatus;
use crate::link::abstract_names;

const PREFIX: &str = "rcp/stat/";
const ROOT: u32 = 0;
/// Longer than a driver waits for an earlier client that has stalled.
const READ_TIMEOUT: Duration = Duration::from_secs(3);
/// So many are asked at once, and those that are stopped share one wait.
const ASKED_AT_ONCE: usize = 64;
/// Enough for a million peers.
const MAX_STATUS_BYTES: u64 = 256 << 20;

/// A process that uses RCP. One that uses several links is listed once for each.
#[derive(Debug)]
#[non_exhaustive]
pub struct Process {
    /// Its id, or zero if it is outside the caller's PID namespace.
    pub pid: u32,
    /// What it says, or why it does not.
    pub status: io::Result<LinkStatus>,
}

/// The processes of this user, or for root of all users, in the caller's network namespace.
///
/// One that runs without the [background thread](crate::Config::background) is not listed.
pub fn processes() -> io::Result<Vec<Process>> {
    let mut found = Vec::new();
    for names in abstract_names(PREFIX)?.chunks(ASKED_AT_ONCE) {
        thread::scope(|scope| {
            let start = |name| thread::Builder::new().spawn_scoped(scope, move || ask(name));
            for asking in names.iter().map(String::as_str).map(start).collect::<Vec<_>>() {
                found.extend(asking?.join().expect("asking does not panic")?);
            }
            io::Result::Ok(())
        })?;
    }
    found.sort_by_key(|process| process.pid);
    Ok(found)
}

pub(crate) fn listen() -> io::Result<UnixListener> {
    let name = format!("{PREFIX}{}/{}/{:x}", geteuid(), process::id(), rcp_core::unguessable());
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

pub(crate) fn may_see(asker: u32, owner: u32) -> bool {
    asker == owner || asker == ROOT
}

/// `None` if the process has gone, or is another user's.
fn ask(name: &str) -> io::Result<Option<Process>> {
    let is_ours = |owner| may_see(geteuid().as_raw(), owner);
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    match socket.connect(&SockAddr::unix(format!("\0{PREFIX}{name}"))?) {
        Ok(()) => {}
        // It is not accepting and its backlog is full, so only the name tells its owner.
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            let mut numbers = name.split('/').map_while(|word| word.parse().ok());
            let pid = numbers.next().filter(|&owner| is_ours(owner)).and(numbers.next());
            return Ok(pid.map(|pid| Process { pid, status: Err(silence()) }));
        }
        Err(_) => return Ok(None),
    }
    let owner = getsockopt(&socket, sockopt::PeerCredentials)?;
    if !is_ours(owner.uid()) {
        return Ok(None);
    }
    socket.set_nonblocking(false)?;
    socket.set_read_timeout(Some(READ_TIMEOUT))?;
    let status = match serde_json::from_reader(BufReader::new(socket.take(MAX_STATUS_BYTES))) {
        Ok(status) => Ok(status),
        Err(error) if error.io_error_kind() == Some(ErrorKind::WouldBlock) => Err(silence()),
        Err(error) if error.is_eof() || error.is_io() => return Ok(None),
        Err(error) => Err(io::Error::new(
            ErrorKind::InvalidData,
            format!("its status cannot be read ({error}); use rcp-ctl of the same release"),
        )),
    };
    Ok(Some(Process { pid: owner.pid() as u32, status }))
}

fn silence() -> io::Error {
    io::Error::new(ErrorKind::TimedOut, "it does not answer; if it is stopped, continue it")
}
