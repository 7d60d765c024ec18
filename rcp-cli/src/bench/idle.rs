//! `rcp-bench idle`: what peers cost a server while they say nothing.

use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Context, Result, bail};
use clap::{Args, value_parser};
use serde::Serialize;

use super::client::control::Control;
use super::options::{MAX_PEERS, Output};
use super::protocol::{Reply, Request};
use super::usage::Usage;
use crate::open_files::allow_many_files;
use crate::output;
use crate::settings::Settings;
use crate::units::{Size, parse_positive_time};

/// Time for the last acknowledgements to pass, which are not part of being idle.
const SETTLING: Duration = Duration::from_millis(100);

/// Measure the memory and CPU time that idle peers cost a server
///
/// Use a fresh server: one that has served other runs has freed memory, and takes that first.
/// A server forgets a peer that has been silent for a minute.
#[derive(Args, Debug)]
pub(super) struct IdleArgs {
    /// The server: HOST:PORT
    server: String,

    /// How many sockets greet the server, and then say nothing
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u32).range(1..=MAX_PEERS))]
    peers: u32,

    /// How long they stay
    #[arg(short, long, default_value = "2s", value_parser = parse_positive_time)]
    time: Duration,

    #[command(flatten)]
    output: Output,

    #[command(flatten)]
    settings: Settings,
}

#[derive(Debug, Serialize)]
struct Idleness {
    peers: u32,
    seconds: f64,
    server_cpu_cores: f64,
    /// Of the whole process, with one peer.
    server_resident_bytes: u64,
    server_bytes_per_peer: u64,
}

impl IdleArgs {
    pub(super) fn run(self) -> Result<()> {
        allow_many_files()?;
        let config = self.settings.config();
        let observer = Control::open(&config, &self.server)?;
        let alone = usage(&observer, Usage::ResidentBytes)?;
        let address = observer.server.to_string();
        let greet = || -> Result<Control> {
            let peer = Control::open(&config, &address)?;
            peer.request(&Request::Probe).map(|()| peer)
        };
        let peers =
            (0..self.peers).map(|done| greet().with_context(|| format!("after {done} peers")));
        let peers = peers.collect::<Result<Vec<_>>>()?;
        let growth = usage(&observer, Usage::ResidentBytes)?.saturating_sub(alone);
        thread::sleep(SETTLING);
        output::note(format_args!("{} peers are idle", peers.len()));

        let (before, started) = (usage(&observer, Usage::CpuNanos)?, Instant::now());
        thread::sleep(self.time);
        let (after, seconds) =
            (usage(&observer, Usage::CpuNanos)?, started.elapsed().as_secs_f64());
        self.output.print(&Idleness {
            peers: self.peers,
            seconds,
            server_cpu_cores: after.saturating_sub(before) as f64 / 1e9 / seconds,
            server_resident_bytes: alone,
            server_bytes_per_peer: growth / u64::from(self.peers),
        })
    }
}

fn usage(control: &Control, what: Usage) -> Result<u64> {
    let Reply::Usage(usage) = control.ask(&Request::Usage(what))? else {
        bail!(control.unexpected())
    };
    Ok(usage)
}

impl fmt::Display for Idleness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [base, each] = [self.server_resident_bytes, self.server_bytes_per_peer].map(Size);
        writeln!(f, "{} idle peers for {:.2} s", self.peers, self.seconds)?;
        writeln!(f, "server memory  {base}, and {each} for each peer")?;
        write!(f, "server CPU     {:.3}% of a core", self.server_cpu_cores * 100.0)
    }
}
