//! The runs of RCP messages, which all share the server's one socket and thread.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use indexmap::IndexMap;
use rcp_sys::{RcpAddr, RcpSocket};

use super::verifier::Verifier;
use crate::bench::payload;
use crate::bench::protocol::{Receipt, Reply, Run, Work, end_marker, send_control};

const MAX_RUNS: usize = 100_000;
/// How often quiet clients are asked whether they live.
pub(super) const PROBE_INTERVAL: Duration = Duration::from_secs(1);

struct MessageRun {
    verifier: Verifier,
    /// The count of messages when the runs were last looked over.
    seen: u64,
}

pub(super) struct MessageRuns {
    runs: IndexMap<RcpAddr, MessageRun, foldhash::fast::RandomState>,
    /// The place of the latest sender, which saves a look-up for most messages.
    latest: usize,
    probed: Instant,
}

impl MessageRuns {
    pub(super) fn new() -> Self {
        Self { runs: IndexMap::default(), latest: 0, probed: Instant::now() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    pub(super) fn start(&mut self, client: RcpAddr, run: &Run) -> Result<()> {
        ensure!(self.runs.len() < MAX_RUNS, "{MAX_RUNS} runs are under way: try again later");
        self.runs.insert(client, MessageRun { verifier: Verifier::new(run)?, seen: 0 });
        Ok(())
    }

    pub(super) fn end(&mut self, client: RcpAddr) {
        self.runs.swap_remove(&client);
    }

    /// Serves one measured message. Returns the receipt if it ends the run.
    #[inline]
    pub(super) fn serve(
        &mut self,
        socket: &RcpSocket,
        client: RcpAddr,
        message: &[u8],
    ) -> Result<Option<Receipt>> {
        // After a failure the run is gone and the client has been told, so the rest is ignored.
        let Some(verifier) = self.verifier_of(client) else { return Ok(None) };
        if message.len() == end_marker(verifier.size).len() {
            return verifier.receipt().map(Some);
        }
        if verifier.work == Work::Echo {
            socket.send_to(message, client)?;
        }
        verifier.add(message).map(|()| None)
    }

    /// Checks a long message that was sent for round trips to overtake.
    pub(super) fn check_bulk(message: &[u8]) -> Result<Option<Receipt>> {
        ensure!(payload::is_whole(message), "a long message is damaged");
        Ok(None)
    }

    #[inline]
    fn verifier_of(&mut self, client: RcpAddr) -> Option<&mut Verifier> {
        if self.runs.get_index(self.latest).is_none_or(|(latest, _)| *latest != client) {
            self.latest = self.runs.get_index_of(&client)?;
        }
        Some(&mut self.runs[self.latest].verifier)
    }

    /// Probes the clients that have gone quiet, and forgets those that an earlier probe missed.
    pub(super) fn forget_vanished(&mut self, socket: &RcpSocket) {
        if self.probed.elapsed() < PROBE_INTERVAL {
            return;
        }
        self.probed = Instant::now();
        self.runs.retain(|&client, run| {
            let is_quiet = run.seen == run.verifier.messages();
            run.seen = run.verifier.messages();
            if is_quiet && let Err(error) = send_control(socket, client, &Reply::Probe) {
                tracing::info!("a client has vanished: {error}");
                return false;
            }
            true
        });
    }
}
