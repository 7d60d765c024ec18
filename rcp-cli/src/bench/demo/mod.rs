//! `rcp-bench demo`: the headline figures, with no set-up and no privilege.

mod file_copy;
mod process;
mod table;

use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail};
use clap::Args;
use rcp_sys::lab::{self, Direction, Host, Ip, Lab};
use rcp_sys::{Key, LinkKind};
use serde_json::Value;

use self::file_copy::FileCopy;
use self::process::{Server, allowed_cores, pin};
use self::table::{
    BANDWIDTH, FANOUT, Figure, MESSAGE_RATE, ROUND_TRIP, Report, Row, SPINNING_ROUND_TRIP,
    TAIL_ROUND_TRIP, Unit,
};
use super::options::Output;
use crate::command::Misuse;
use crate::output;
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
        let entered = lab::enter_without_processes();
        let folder = tempfile::tempdir().context("cannot make a folder for a throwaway key")?;
        if !settings.open && settings.key.is_none() {
            Key::generate().write_new(settings.key.insert(folder.path().join("key")))?;
        }
        let secrecy = if settings.open { "Neither is" } else { "Only RCP is" };
        let cores = allowed_cores()?.take(2).collect();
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
            other => format!("{other}, or for bandwidth to one host cubic if that is faster"),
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
        let link = self.settings.link;

        let lab = Lab::pair().ip(Ip::V4).wire().build()?;
        let cable = Network { name: "one cable, no offloads".into(), hosts: lab.hosts(), link };
        self.compare(&cable, &[ROUND_TRIP, SPINNING_ROUND_TRIP, MESSAGE_RATE, BANDWIDTH])?;

        let lab = Lab::pair().ip(Ip::V4).build()?;
        let name = "the same with offloads, RCP on UDP".into();
        let offloaded = Network { name, hosts: lab.hosts(), link: Some(LinkKind::Udp) };
        self.compare(&offloaded, &[MESSAGE_RATE, BANDWIDTH])?;

        let lab = Lab::switch(2).ip(Ip::V4).wire().build()?;
        lab.hosts().iter().try_for_each(|host| host.set_loss(Direction::ToHost, LOSS))?;
        let name = format!("a switch that loses {}% each way", LOSS * 100.0);
        let lossy = Network { name, hosts: lab.hosts(), link };
        self.compare(&lossy, &[TAIL_ROUND_TRIP, MESSAGE_RATE, BANDWIDTH])?;

        let lab = Lab::switch(1 + RECEIVERS).ip(Ip::V4).wire().build()?;
        lab[0].limit(Direction::FromHost, UPLINK)?;
        let uplink = Rate(UPLINK.bits_per_second as f64);
        let name = format!("one sender at {uplink}, {RECEIVERS} receivers");
        let rack = Network { name, hosts: lab.hosts(), link };
        self.compare(&rack, &[FANOUT])?;
        self.compare_file_copies(rack)
    }

    fn compare_file_copies(&mut self, network: Network<'_>) -> Result<()> {
        pin(&self.cores)?;
        let copy = FileCopy::new(network.hosts)?;
        let (rcp, tcp) = (copy.by_cast(&self.settings)?, copy.by_tcp()?);
        self.rows.push(Row::new(&network.name, file_copy::DESCRIPTION, Unit::Seconds, rcp, tcp));
        Ok(())
    }

    fn on_one_host(&mut self) -> Result<()> {
        let here = Network { name: "one host".into(), hosts: &[], link: None };
        self.compare(&here, &[ROUND_TRIP, MESSAGE_RATE, BANDWIDTH])
    }

    fn compare(&mut self, network: &Network<'_>, figures: &[Figure]) -> Result<()> {
        output::note(format_args!("Measuring: {}", network.name));
        for &figure in figures {
            // Two ends that spin on one core only wait for each other.
            if figure.spins && self.cores.len() < 2 {
                continue;
            }
            let rcp = self.measure(network, figure, &["--transport=rcp"])?;
            let mut tcp = self.measure(network, figure, &["--transport=tcp"])?;
            // BBR is the better under loss, but its pacing holds TCP back on a clean link.
            if figure == BANDWIDTH && self.congestion != "cubic" {
                let cubic =
                    self.measure(network, figure, &["--transport=tcp", "--congestion=cubic"]);
                tcp = cubic.map_or(tcp, |cubic| cubic.max(tcp));
            }
            self.rows.push(Row::new(&network.name, figure.name, figure.unit, rcp, tcp));
        }
        Ok(())
    }

    fn measure(&self, network: &Network<'_>, figure: Figure, flags: &[&str]) -> Result<f64> {
        let Figure { name, action, field, spins, .. } = figure;
        let spin = spins.then_some("--spin");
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
