//! `rcp-bench`: RCP measured beside TCP, UDP and bare frames, by the same code.

mod client;
mod contention;
mod demo;
mod duplex;
mod files;
mod flood;
mod histogram;
mod idle;
mod latency;
mod mcast;
mod options;
mod pattern;
mod payload;
mod ping_pong;
mod plot;
mod protocol;
mod report;
mod server;
mod sweep;
mod transport;
mod usage;
mod window;

use std::time::Duration;

use anyhow::Result;
use clap::{Args, Parser, Subcommand, value_parser};

use self::flood::Flood;
use self::options::{MAX_PEERS, Measurement, parse_message_size};
use self::transport::Transport;
use crate::cast;
use crate::command::Status;
use crate::units::parse_positive_time;

/// A server takes a longer silence on an unreliable transport for the client's death.
const SLOWEST_PACE: Duration = Duration::from_secs(1);

/// Measure RCP beside TCP, UDP and bare Ethernet frames
///
/// Start `rcp-bench server` on one host, and measure from another. Every figure counts only what
/// the receiver has checked and confirmed.
#[derive(Debug, Parser)]
#[command(name = "rcp-bench", version)]
pub struct Cli {
    #[command(subcommand)]
    action: Action,
}

#[derive(Debug, Subcommand)]
enum Action {
    Demo(demo::DemoArgs),
    Server(server::ServerArgs),
    /// Measure the round trip: a message there, and the same message back
    Lat(LatencyArgs),
    /// Measure the bandwidth of long messages
    #[command(mut_arg("size", |size| size.default_value("1MiB")))]
    Bw(FloodArgs),
    /// Measure the rate of short messages
    Rate(FloodArgs),
    Mcast(mcast::MulticastArgs),
    Sweep(sweep::SweepArgs),
    Pattern(pattern::PatternArgs),
    Window(window::WindowArgs),
    Idle(idle::IdleArgs),
    Contention(contention::ContentionArgs),
    #[command(hide = true)]
    PingPong(ping_pong::PingPongArgs),
    /// `rcp-cast`, for the demo: `cargo run` builds only the one program that it runs
    #[command(hide = true)]
    Cast(cast::Cli),
}

/// Runs the command.
pub fn run(cli: Cli) -> Result<Status> {
    match cli.action {
        Action::Demo(demo) => demo.run(),
        Action::Server(server) => server.run(),
        Action::Lat(latency) => latency.run(),
        Action::Bw(flood) | Action::Rate(flood) => flood.run(),
        Action::Mcast(multicast) => multicast.run(),
        Action::Sweep(sweep) => sweep.run(),
        Action::Pattern(pattern) => pattern.run(),
        Action::Window(window) => window.run(),
        Action::Idle(idle) => idle.run(),
        Action::Contention(contention) => contention.run(),
        Action::PingPong(ping_pong) => ping_pong.run(),
        Action::Cast(cli) => return cast::run(cli),
    }?;
    Ok(Status::Success)
}

#[derive(Args, Debug)]
struct LatencyArgs {
    /// The server: HOST:PORT
    server: String,

    /// The size of each message
    #[arg(short, long, default_value = "64", value_parser = parse_message_size)]
    size: usize,

    /// Send one message in this time, up to 1s, instead of back to back
    #[arg(long, value_name = "TIME", value_parser = parse_pace)]
    pace: Option<Duration>,

    /// Keep another channel of the socket busy with messages of this size
    #[arg(long, value_name = "SIZE", value_parser = parse_message_size)]
    beside: Option<usize>,

    #[command(flatten)]
    common: Measurement,
}

impl LatencyArgs {
    fn run(self) -> Result<()> {
        let Self { server, size, pace, beside, common } = self;
        if beside.is_some() {
            common.only_over(&[Transport::Rcp], "--beside")?;
        }
        let plan = latency::Plan { size, time: common.time, pace, beside };
        common.output.print(&latency::measure(&common.connector()?, &server, plan)?)
    }
}

fn parse_pace(text: &str) -> Result<Duration, String> {
    let pace = Some(parse_positive_time(text)?).filter(|&pace| pace <= SLOWEST_PACE);
    pace.ok_or_else(|| format!("the slowest pace is {SLOWEST_PACE:?}"))
}

#[derive(Args, Debug)]
struct FloodArgs {
    /// The server: HOST:PORT
    server: String,

    /// The size of each message
    #[arg(short, long, default_value = "64", value_parser = parse_message_size)]
    size: usize,

    /// Send from this many sockets in turn, each a peer of the server
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..=MAX_PEERS))]
    peers: u16,

    /// Send from this many threads, which share the sockets
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..=1024))]
    threads: u16,

    #[command(flatten)]
    common: Measurement,
}

impl FloodArgs {
    fn run(self) -> Result<()> {
        let Self { server, size, peers, threads, common } = self;
        if threads > 1 {
            common.only_over(&[Transport::Rcp], "--threads")?;
        }
        crate::open_files::allow_many_files()?;
        let servers = vec![server; peers.into()];
        let flood = Flood::connect(&common.connector()?, &servers, size, threads.into())?;
        common.output.print(&flood.run(common.time)?)
    }
}
