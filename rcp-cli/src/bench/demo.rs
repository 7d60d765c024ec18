//! `rcp-bench demo`: the headline figures, with no set-up and no privilege.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, fmt, fs};

use anyhow::{Context, Result, bail};
use clap::Args;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use rcp_sys::lab::{self, Direction, Host, Ip, Lab};
use rcp_sys::{Key, LinkKind};
use serde::Serialize;
use serde_json::Value;

use super::file_copy::{self, FileCopy};
use super::options::Output;
use super::server::LISTENING;
use crate::command::Misuse;
use crate::output::{self, Table};
use crate::settings::Settings;
use crate::units::{Rate, parse_positive_time};

const LOSS: f64 = 0.01;
const RECEIVERS: usize = 8;
const UPLINK: lab::Rate = lab::Rate { bits_per_second: 1_000_000_000, queue_bytes: 512 << 10 };

/// Show RCP beside TCP on a private virtual network, without root
#[derive(Args, Debug)]
pub(super) struct DemoArgs {
    /// How long to measure each figure
    #[arg(short, long, default_value = "1s", value_parser = parse_positive_time)]
    time: Duration,

    #[command(flatten)]
    output: Output,

    #[command(flatten)]
    settings: Settings,
}

/// What a row measures.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Figure {
    RoundTrip,
    SpinningRoundTrip,
    TailRoundTrip,
    MessageRate,
    Bandwidth,
    Fanout,
}

impl Figure {
    /// The row's name, the command that measures it, and the field of its result.
    fn recipe(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::RoundTrip => ("64 B round trip, median", "lat", "/rtt_us/p50"),
            Self::SpinningRoundTrip => ("the same, both ends spinning", "lat", "/rtt_us/p50"),
            Self::TailRoundTrip => ("64 B round trip, 99th percentile", "lat", "/rtt_us/p99"),
            Self::MessageRate => ("64 B messages", "rate", "/messages_per_second"),
            Self::Bandwidth => ("bandwidth", "bw", "/gbps"),
            Self::Fanout => ("bandwidth to each", "mcast", "/results/0/gbps_each"),
        }
    }

    fn show(self, value: f64) -> String {
        match self {
            Self::MessageRate => format!("{:.2} M/s", value / 1e6),
            Self::Bandwidth | Self::Fanout => Rate(value * 1e9).to_string(),
            _ => format!("{value:.1} us"),
        }
    }
}

#[derive(Serialize)]
struct Row {
    network: String,
    measure: &'static str,
    rcp: f64,
    tcp: f64,
    /// How many times better RCP is. Below 1, TCP wins.
    advantage: f64,
    /// Both figures, with their unit.
    #[serde(skip)]
    shown: [String; 2],
}

#[derive(Serialize)]
struct Report {
    caption: String,
    rows: Vec<Row>,
}

/// Where a row is measured. The first host is the client; with no hosts, both ends run here.
struct Network<'a> {
    name: String,
    hosts: &'a [Host],
    link: Option<LinkKind>,
}

impl Network<'_> {
    fn address_of(&self, host: Option<&Host>) -> String {
        match (host, self.link) {
            (None, _) => "localhost".into(),
            (Some(host), Some(LinkKind::Udp)) => host.ipv4().to_string(),
            (Some(host), _) => host.name().into(),
        }
    }
}

struct Demo {
    time: Duration,
    settings: Settings,
    /// One for the client and one for the servers, if there are two.
    cores: Vec<usize>,
    /// The system's congestion control for TCP.
    congestion: String,
    rows: Vec<Row>,
}

impl DemoArgs {
    pub(super) fn run(self) -> Result<()> {
        let Self { time, output, mut settings } = self;
        if settings.interface.is_some() || settings.name.is_some() {
            bail!(Misuse("the demo makes its own hosts: leave out --interface and --name".into()));
        }
        let entered = lab::enter();
        let folder = tempfile::tempdir().context("cannot make a folder for a throwaway key")?;
        if !settings.open && settings.key.is_none() {
            Key::generate().write_new(settings.key.insert(folder.path().join("key")))?;
        }
        let secrecy = if settings.open { "Neither is" } else { "Only RCP is" };
        let allowed = sched_getaffinity(Pid::from_raw(0))?;
        let cores = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true));
        let cores = cores.take(2).collect();
        let congestion = fs::read_to_string("/proc/sys/net/ipv4/tcp_congestion_control");
        let congestion = congestion.as_deref().map_or("the system's choice", str::trim).to_owned();
        let mut demo = Demo { time, settings, cores, congestion, rows: Vec::new() };

        let place = match entered {
            Ok(()) => {
                demo.across_virtual_links()?;
                "These figures come from virtual links inside this machine, not from a network card."
            }
            Err(forbidden @ lab::Error::Forbidden(_)) => {
                output::note(format_args!("Measuring on one host only, because {forbidden}."));
                demo.on_one_host()?;
                "These figures come from one host: RCP through shared memory, TCP through loopback."
            }
            Err(error) => return Err(error.into()),
        };
        let controller = match demo.congestion.as_str() {
            "cubic" => "cubic".to_owned(),
            other => format!("{other}, or for bandwidth cubic where that is faster"),
        };
        let caption = format!(
            "{place}\nTCP has TCP_NODELAY and one write for each message. It uses {controller}.\n\
             {secrecy} encrypted. Below 1x, TCP is the faster."
        );
        output.print(&Report { caption, rows: demo.rows })
    }
}

impl Demo {
    fn across_virtual_links(&mut self) -> Result<()> {
        use Figure::*;
        let link = self.settings.link;

        let lab = Lab::pair().ip(Ip::V4).wire().build()?;
        let cable = Network { name: "one cable, no offloads".into(), hosts: lab.hosts(), link };
        self.compare(&cable, &[RoundTrip, SpinningRoundTrip, MessageRate, Bandwidth])?;

        let lab = Lab::pair().ip(Ip::V4).build()?;
        let name = "the same with offloads, RCP on UDP".into();
        let offloaded = Network { name, hosts: lab.hosts(), link: Some(LinkKind::Udp) };
        self.compare(&offloaded, &[MessageRate, Bandwidth])?;

        let lab = Lab::switch(2).ip(Ip::V4).wire().build()?;
        lab.hosts().iter().try_for_each(|host| host.set_loss(Direction::ToHost, LOSS))?;
        let name = format!("a switch that loses {}% each way", LOSS * 100.0);
        let lossy = Network { name, hosts: lab.hosts(), link };
        self.compare(&lossy, &[TailRoundTrip, MessageRate, Bandwidth])?;

        let lab = Lab::switch(1 + RECEIVERS).ip(Ip::V4).wire().build()?;
        lab[0].limit(Direction::FromHost, UPLINK)?;
        let uplink = Rate(UPLINK.bits_per_second as f64);
        let name = format!("one sender at {uplink}, {RECEIVERS} receivers");
        let rack = Network { name, hosts: lab.hosts(), link };
        self.compare(&rack, &[Fanout])?;
        self.compare_file_copies(rack)
    }

    fn compare_file_copies(&mut self, network: Network<'_>) -> Result<()> {
        pin(&self.cores)?;
        let copy = FileCopy::new(network.hosts)?;
        let (rcp, tcp) = (copy.by_cast(&self.settings)?, copy.by_tcp()?);
        let (network, measure) = (network.name, file_copy::DESCRIPTION);
        let show = |seconds| format!("{seconds:.2} s");
        let shown = [rcp, tcp].map(show);
        self.rows.push(Row { network, measure, rcp, tcp, advantage: tcp / rcp, shown });
        Ok(())
    }

    fn on_one_host(&mut self) -> Result<()> {
        let here = Network { name: "one host".into(), hosts: &[], link: None };
        self.compare(&here, &[Figure::RoundTrip, Figure::MessageRate, Figure::Bandwidth])
    }

    fn compare(&mut self, network: &Network<'_>, figures: &[Figure]) -> Result<()> {
        output::note(format_args!("Measuring: {}", network.name));
        for &figure in figures {
            // Two ends that spin on one core only wait for each other.
            if figure == Figure::SpinningRoundTrip && self.cores.len() < 2 {
                continue;
            }
            let rcp = self.measure(network, figure, &["--transport=rcp"])?;
            let mut tcp = self.measure(network, figure, &["--transport=tcp"])?;
            // BBR is the better under loss, but its pacing holds TCP back on a clean link.
            if figure == Figure::Bandwidth && self.congestion != "cubic" {
                let cubic =
                    self.measure(network, figure, &["--transport=tcp", "--congestion=cubic"]);
                tcp = cubic.map_or(tcp, |cubic| cubic.max(tcp));
            }
            let (measure, command, _) = figure.recipe();
            let advantage = if command == "lat" { tcp / rcp } else { rcp / tcp };
            let network = network.name.clone();
            let shown = [rcp, tcp].map(|value| figure.show(value));
            self.rows.push(Row { network, measure, rcp, tcp, advantage, shown });
        }
        Ok(())
    }

    fn measure(&self, network: &Network<'_>, figure: Figure, flags: &[&str]) -> Result<f64> {
        let (name, action, field) = figure.recipe();
        let spin = (figure == Figure::SpinningRoundTrip).then_some("--spin");
        let serve = |host| {
            let mut command = self.command(network, host, "server")?;
            command.args(spin).args(host.is_none().then_some("--localhost"));
            Server::start(command, &network.address_of(host))
        };

        pin(self.cores.last())?;
        let servers = match network.hosts {
            [] => vec![serve(None)?],
            [_client, others @ ..] => others.iter().map(Some).map(serve).collect::<Result<_>>()?,
        };
        pin(self.cores.first())?;
        let mut client = self.command(network, network.hosts.first(), action)?;
        client.args(servers.iter().map(|server| &server.address)).args(spin);
        client.args(flags).args(["--json", &format!("--time={:?}", self.time)]);

        let result: Value = serde_json::from_slice(&client.output()?.stdout).unwrap_or_default();
        result.pointer(field).and_then(Value::as_f64).with_context(|| {
            let cause = result["error"].as_str().unwrap_or("the client crashed");
            format!("cannot measure {name} with {}: {cause}", flags[0])
        })
    }

    fn command(&self, network: &Network<'_>, host: Option<&Host>, action: &str) -> Result<Command> {
        let program = env::current_exe()?;
        let mut command =
            host.map_or_else(|| Command::new(&program), |host| host.command(&program));
        // The user's settings are for another network.
        let variables = env::vars_os().map(|(name, _)| name);
        for name in variables.filter(|name| name.as_encoded_bytes().starts_with(b"RCP_")) {
            command.env_remove(name);
        }
        let settings = Settings { link: network.link, ..self.settings.clone() };
        command.arg(action).args(settings.to_args());
        Ok(command)
    }
}

/// Keeps this thread, and the processes that it starts from now on, on these cores.
fn pin<'a>(cores: impl IntoIterator<Item = &'a usize>) -> nix::Result<()> {
    let mut only = CpuSet::new();
    cores.into_iter().try_for_each(|&core| only.set(core))?;
    sched_setaffinity(Pid::from_raw(0), &only)
}

/// A server's process, which ends when this is dropped.
struct Server {
    process: Child,
    address: String,
}

impl Server {
    fn start(mut command: Command, host: &str) -> Result<Self> {
        // It exits by itself too, in case the demo is killed.
        command.args(["--port=0", "--idle-exit=10s"]).stderr(Stdio::piped());
        let mut server = Self { process: command.spawn()?, address: String::new() };
        let log = server.process.stderr.take().expect("standard error is a pipe");
        let mut last_line = String::new();
        for line in BufReader::new(log).lines() {
            last_line = line?;
            if let Some((_, port)) =
                last_line.strip_prefix(LISTENING).and_then(|at| at.rsplit_once(':'))
            {
                server.address = format!("{host}:{port}");
                return Ok(server);
            }
        }
        bail!("the server did not start: {last_line}")
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // These fail only if it has ended already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new(["", "RCP", "TCP", "RCP's speed"]);
        for rows in self.rows.chunk_by(|a, b| a.network == b.network) {
            table.row([&rows[0].network]);
            for Row { measure, advantage, shown, .. } in rows {
                let [rcp, tcp] = shown.clone();
                table.row([format!("  {measure}"), rcp, tcp, format!("{advantage:.1}x")]);
            }
        }
        write!(f, "{table}\n\n{}", self.caption)
    }
}
