//! Runs mixed traffic among many hosts under faults, and checks the delivery promise.

use std::process::ExitCode;

use clap::Parser;
use rcp_sys::lab;
use rcp_tests::soak::Soak;

/// Runs mixed traffic among hosts of a private lab, with kills, stops, restarts, loss and damage.
/// Fails if anything acknowledged is lost, anything is repeated or altered, or memory grows.
#[derive(Parser)]
struct Arguments {
    /// How many hosts take part
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u8).range(2..=lab::MAX_HOSTS as i64))]
    hosts: u8,
    /// How many lasting streams the hosts keep open between them
    #[arg(long, default_value_t = 10_000)]
    streams: u16,
    /// Run everything on one core, beside this many threads that never sleep
    #[arg(long, default_value_t = 0)]
    hogs: u8,
    /// How long to run; memory is judged in runs of 2 minutes or more
    #[arg(long, default_value = "10m")]
    time: humantime::Duration,
    /// Seeds the traffic and the faults
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

fn main() -> anyhow::Result<ExitCode> {
    let Arguments { hosts, streams, hogs, time, seed } = Arguments::parse();
    lab::enter()?;
    eprintln!("soaking {hosts} hosts for {time} with seed {seed}");
    let (hosts, streams, hogs) = (hosts.into(), streams.into(), hogs.into());
    let report = Soak { hosts, streams, hogs, duration: time.into(), seed }.run()?;
    println!("{report}");
    Ok(if report.violations.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
