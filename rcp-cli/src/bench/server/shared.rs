//! The server's socket and settings, and replying to clients.

use anyhow::Result;
use rcp_sys::{Config, RcpAddr, RcpSocket};

use crate::bench::duplex::Waiting;
use crate::bench::protocol::{Endpoint, Reply, send_control};
use crate::output::printable;

/// What the server's threads share.
pub(super) struct Shared {
    pub(super) socket: RcpSocket,
    pub(super) config: Config,
    pub(super) waiting: Waiting,
}

impl Shared {
    pub(super) fn announce(&self, client: RcpAddr, endpoint: Endpoint) {
        self.reply(client, Ok(Reply::Ready { endpoint, spins: self.waiting == Waiting::Spin }));
    }

    pub(super) fn reply(&self, client: RcpAddr, outcome: Result<Reply>) {
        let reply = outcome.unwrap_or_else(|error| {
            let cause = format!("{error:#}");
            tracing::info!("the run of {client} failed: {}", printable(&cause));
            Reply::Failed(cause)
        });
        // The first error may be about an earlier client that had the same address.
        let send = || send_control(&self.socket, client, &reply);
        if let Err(error) = send().or_else(|_| send()) {
            tracing::info!("cannot reply: {error}");
        }
    }
}
