//! `rcp-bench contention`: how long calls on a quiet socket take while another thread sends bulk.

use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Result, bail};
use clap::Args;
use serde::Serialize;

use super::client::control::Event;
use super::client::{self, Connection};
use super::flood::Flood;
use super::histogram::{Percentiles, Samples};
use super::options::{ConnectOptions, Output};
use super::payload::Payloads;
use super::protocol::{Order, Work};
use super::report::Throughput;
use super::transport::Transport;
use crate::units::parse_positive_time;

const BULK_BYTES: usize = 1 << 20;
const SHORT_BYTES: usize = 64;
/// Between calls, so that the socket is idle at each.
const PAUSE: Duration = Duration::from_micros(250);

/// Time calls on a quiet socket, while another thread sends bulk on the same interface
#[derive(Args, Debug)]
pub(super) struct ContentionArgs {
    /// The server: HOST:PORT
    server: String,

    /// How long to measure
    #[arg(short, long, default_value = "2s", value_parser = parse_positive_time)]
    time: Duration,

    #[command(flatten)]
    output: Output,

    #[command(flatten)]
    connect: ConnectOptions,
}

#[derive(Debug, Serialize)]
struct Contention {
    /// A non-blocking receive that finds nothing.
    receive_us: Percentiles,
    /// A send of 64 bytes.
    send_us: Percentiles,
    /// Of each of the two.
    samples: u64,
    bulk: Throughput,
}

impl ContentionArgs {
    pub(super) fn run(self) -> Result<()> {
        let connector = self.connect.connector(Transport::Rcp);
        let mut quiet =
            connector.connect(&self.server, Work::Sink, SHORT_BYTES, Order::Sequence)?;
        let flood = Flood::connect(&connector, &[&self.server], BULK_BYTES, 1)?;

        let (calls, bulk) = thread::scope(|scope| {
            let sender = scope.spawn(|| flood.run(self.time));
            let calls = time_calls(&mut quiet, Instant::now() + self.time);
            (calls, sender.join().expect("the sender panicked"))
        });
        let [receives, sends] = calls?;
        client::finish(Transport::Rcp, &mut [quiet.duplex.tx], &[quiet.control])?;
        self.output.print(&Contention {
            receive_us: receives.percentiles(),
            send_us: sends.percentiles(),
            samples: sends.len(),
            bulk: bulk?,
        })
    }
}

/// Receives and sends in turn until `deadline`, and returns the times of each kind of call.
fn time_calls(quiet: &mut Connection, deadline: Instant) -> Result<[Samples; 2]> {
    let Connection { control, duplex, .. } = quiet;
    let (mut receives, mut sends) = (Samples::new(), Samples::new());
    let mut payloads = Payloads::new(SHORT_BYTES);
    control.socket.set_nonblocking(true)?;
    while sends.len() == 0 || Instant::now() < deadline {
        let event = after_pause(&mut receives, || control.next(&mut |_| Ok(())))?;
        let Event::Silence = event else { bail!(control.unexpected()) };
        let payload = payloads.next();
        after_pause(&mut sends, || duplex.tx.send(&payload))?;
    }
    control.socket.set_nonblocking(false)?;
    Ok([receives, sends])
}

fn after_pause<T>(samples: &mut Samples, call: impl FnOnce() -> T) -> T {
    thread::sleep(PAUSE);
    let started = Instant::now();
    let result = call();
    samples.record(started.elapsed());
    result
}

impl fmt::Display for Contention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.bulk)?;
        writeln!(f, "receive     {}", self.receive_us)?;
        writeln!(f, "send        {}", self.send_us)?;
        write!(f, "samples     {} of each", self.samples)
    }
}
