//! Telling `rcp-ctl stat` what the driver is doing.

use std::io::{self, BufWriter, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt};

use crate::diagnosis::{self, LinkStatus};
use crate::unix_server::UnixServer;

/// A client that reads nothing for this long makes way for the next.
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);

/// `status` is `None` once there is nothing left to tell.
pub(super) fn serve(
    status: impl Fn() -> Option<LinkStatus> + Send + 'static,
) -> io::Result<UnixServer> {
    UnixServer::start("rcp-stat", diagnosis::listen()?, move |client| _ = answer(client, &status))
}

fn answer(client: &UnixStream, status: impl Fn() -> Option<LinkStatus>) -> io::Result<()> {
    let user = getsockopt(client, sockopt::PeerCredentials)?.uid();
    if !diagnosis::may_see(user, nix::unistd::geteuid().as_raw()) {
        return Ok(());
    }
    let Some(status) = status() else { return Ok(()) };
    client.set_write_timeout(Some(WRITE_TIMEOUT))?;
    let mut out = BufWriter::new(client);
    serde_json::to_writer(&mut out, &status)?;
    out.flush()
}
