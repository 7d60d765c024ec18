//! The results that several measurements share, and that servers send to clients.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::transport::Transport;
use crate::units::{Rate, Size};

/// One figure for each end of a run.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(super) struct Ends<T> {
    pub(super) client: T,
    pub(super) server: T,
}

/// What was measured, and how.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Conditions {
    pub(super) transport: Transport,
    /// TCP's congestion control.
    pub(super) congestion: Option<String>,
    /// The link under RCP.
    pub(super) link: Option<String>,
    pub(super) size: usize,
    pub(super) spin: Ends<bool>,
}

impl Conditions {
    /// All but the size, in words.
    pub(super) fn setup(&self) -> String {
        let link = self.link.as_ref().map_or(String::new(), |link| format!(" over {link}"));
        let congestion = self.congestion.as_ref().map_or(String::new(), |it| format!(" with {it}"));
        let waiting = match (self.spin.client, self.spin.server) {
            (true, true) => "both ends spin",
            (true, false) => "only the client spins",
            (false, true) => "only the server spins",
            (false, false) => "default waiting",
        };
        format!("{}{link}{congestion}, {waiting}", self.transport)
    }
}

impl fmt::Display for Conditions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, messages of {}", self.setup(), Size(self.size as u64))
    }
}

impl fmt::Display for Ends<f64> {
    /// Shows the cores that each end kept busy.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [client, server] = [self.client, self.server].map(|cores| cores * 100.0);
        write!(f, "client {client:.0}% of a core, server {server:.0}%")
    }
}

impl Ends<f64> {
    /// Turns the cores kept busy into microseconds for each of so many events a second.
    pub(super) fn micros_each(self, per_second: f64) -> Self {
        Self { client: self.client * 1e6 / per_second, server: self.server * 1e6 / per_second }
    }
}

/// The result of a flood.
#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Throughput {
    #[serde(flatten)]
    pub(super) conditions: Conditions,
    pub(super) gbps: f64,
    /// The payload that the receivers confirmed.
    pub(super) bytes: u64,
    pub(super) messages_per_second: f64,
    pub(super) messages: u64,
    /// More than `bytes` if an unreliable transport lost some.
    pub(super) sent_bytes: u64,
    pub(super) seconds: f64,
    pub(super) frames: Option<u64>,
    pub(super) retransmitted_frames: Option<u64>,
    pub(super) cpu_cores: Ends<f64>,
    pub(super) cpu_us_per_message: Ends<f64>,
}

impl fmt::Display for Throughput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { messages_per_second, messages, seconds, .. } = self;
        writeln!(f, "{}", self.conditions)?;
        writeln!(f, "throughput  {}, {messages_per_second:.0} messages/s", Rate(self.gbps * 1e9))?;
        write!(f, "received    {} in {messages} messages, in {seconds:.2} s", Size(self.bytes))?;
        if !self.conditions.transport.is_reliable() {
            write!(f, ", of {} sent", Size(self.sent_bytes))?;
        }
        if let (Some(frames), Some(resent)) = (self.frames, self.retransmitted_frames) {
            write!(f, "\nframes      {frames} sent, {resent} of them again")?;
        }
        write!(f, "\nCPU         {}", self.cpu_cores)
    }
}
