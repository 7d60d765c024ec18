//! `rcp-bench ping-pong`: round trips with both ends in one thread, to count instructions on.
//!
//! A veth pair delivers a frame during the send, so no call has to wait or to poll in vain.
//! `bench/harness/callgrind.py` finds [`answer`] and [`poll_empty`] by their names.

use std::fs::File;
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use nix::sched::{CloneFlags, setns};
use rcp_sys::RcpSocket;

use crate::settings::Settings;

const MESSAGE: [u8; 64] = [7; 64];

/// Bounce a message between two network namespaces from one thread, for a profiler
#[derive(Args, Debug)]
pub(super) struct PingPongArgs {
    /// The other end's network namespace, such as /run/netns/h1
    namespace: PathBuf,

    /// How many round trips to make
    #[arg(long, default_value_t = 1000)]
    count: u32,

    #[command(flatten)]
    settings: Settings,
}

impl PingPongArgs {
    pub(super) fn run(self) -> Result<()> {
        let config = self.settings.config();
        let near = RcpSocket::bind_with(":0", &config)?;
        File::open(&self.namespace)
            .and_then(|namespace| Ok(setns(namespace, CloneFlags::CLONE_NEWNET)?))
            .with_context(|| format!("cannot enter {}", self.namespace.display()))?;
        let far = RcpSocket::bind_with(":0", &config)?;

        let ends = [&far, &near];
        ends.iter().try_for_each(|end| end.set_nonblocking(true))?;
        near.send_to(&MESSAGE, far.local_addr()?)?;
        // The handshake takes a few turns of each end.
        let mut empty_turns = 0..1000;
        let mut answers = 0;
        for end in ends.into_iter().cycle() {
            if !answer(end)? {
                empty_turns.next().context("no message comes; is there a veth pair between?")?;
                continue;
            }
            answers += 1;
            if answers >= 2 * u64::from(self.count) {
                break;
            }
            // The first does what the answer has put off, and the second shows what a poll costs.
            ensure!(poll_empty(end) && poll_empty(end), "a message came out of turn");
        }
        // Closing would wait for an acknowledgement that this thread has to send itself.
        ends.iter().try_for_each(|end| Ok(end.set_linger(Some(Default::default()))?))
    }
}

/// Sends back the next message. Returns false if none has come.
#[inline(never)]
fn answer(socket: &RcpSocket) -> Result<bool> {
    let mut message = [0; MESSAGE.len()];
    let (len, from) = match socket.recv_from(&mut message) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
        received => received?,
    };
    socket.send_to(&message[..len], from)?;
    Ok(true)
}

/// Returns whether there was nothing to receive.
#[inline(never)]
fn poll_empty(socket: &RcpSocket) -> bool {
    socket.recv_from(&mut []).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}
