//! `rcp-bench sweep`: latency and bandwidth at every size.

mod model;

use std::time::Duration;
use std::{fmt, iter};

use anyhow::{Result, ensure};
use clap::Args;
use serde::Serialize;

use self::model::{Model, half_bandwidth_bytes};
use super::client::Connector;
use super::files::Files;
use super::flood::Flood;
use super::latency::{self, Plan};
use super::options::{Comparison, parse_message_size};
use super::plot::{Line, Panel, Plot};
use super::report::Conditions;
use super::transport::Transport;
use crate::command::Misuse;
use crate::output::{self, Table};
use crate::units::{Rate, Size, parse_positive_time, parse_size};

const SIZE_FACTOR: usize = 4;

/// Measure latency and bandwidth at every size, and fit T(n) = L + n/W
#[derive(Args, Debug)]
pub(super) struct SweepArgs {
    /// The server: HOST:PORT
    server: String,

    /// The largest size; the others go up from 1 byte in steps of four
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = parse_message_size)]
    max_size: usize,

    /// How long to measure each figure
    #[arg(short, long, default_value = "200ms", value_parser = parse_positive_time)]
    time: Duration,

    /// A node's operations a second, such as 50G: tells how many to do for each word sent
    #[arg(long, value_name = "RATE", value_parser = parse_compute_rate)]
    compute_rate: Option<f64>,

    /// A program's operations for each word sent: tells its computing over its communication
    #[arg(long, value_name = "COUNT", requires = "compute_rate")]
    operations_per_word: Option<u64>,

    #[command(flatten)]
    files: Files,

    #[command(flatten)]
    common: Comparison,
}

fn parse_compute_rate(text: &str) -> Result<f64, &'static str> {
    let count = parse_size(text.trim_end_matches("/s").trim_end_matches("flop")).ok();
    let count = count.filter(|&count| count > 0).map(|count| count as f64);
    count.ok_or("write a rate above zero, like 1000M or 50Gflop/s")
}

#[derive(Debug, Serialize)]
struct Point {
    transport: Transport,
    size: usize,
    rtt_p50_us: f64,
    rtt_p99_us: f64,
    round_trips: u64,
    gbps: f64,
    messages: u64,
    /// For each message of the bandwidth run.
    client_cpu_us: f64,
    server_cpu_us: f64,
}

#[derive(Debug, Serialize)]
struct Curve {
    transport: Transport,
    /// The link or the congestion control, and who spins, in words.
    setup: String,
    points: Vec<Point>,
    model: Option<Model>,
    half_bandwidth_bytes: Option<f64>,
    break_even_bytes: Option<f64>,
    balance_operations_per_word: Option<f64>,
    compute_over_communication: Option<f64>,
}

#[derive(Debug, Serialize)]
struct Sweep {
    curves: Vec<Curve>,
}

impl SweepArgs {
    pub(super) fn run(self) -> Result<()> {
        self.common.only_over(&Transport::RELIABLE)?;
        ensure!(self.max_size > 0, Misuse("--max-size must be at least 1".into()));
        self.files.check()?;
        let sweep = Sweep { curves: self.common.each(|connector| self.curve(connector))? };
        self.files.save(sweep.points(), &sweep.plot())?;
        self.common.output.print(&sweep)
    }

    fn curve(&self, connector: &Connector) -> Result<Curve> {
        output::note(format_args!("Measuring {} ...", connector.transport));
        let steps = iter::successors(Some(1), |size: &usize| size.checked_mul(SIZE_FACTOR));
        let sizes = steps.take_while(|&size| size < self.max_size).chain([self.max_size]);
        let measured = sizes.map(|size| self.point(connector, size));
        let (points, conditions): (Vec<_>, Vec<_>) = measured.collect::<Result<_>>()?;

        let model = Model::fit(&by_size(&points, |point| point.rtt_p50_us / 2.0));
        let computing = model.zip(self.compute_rate);
        let program = computing.zip(self.operations_per_word);
        Ok(Curve {
            transport: connector.transport,
            setup: conditions[0].setup(),
            model,
            half_bandwidth_bytes: half_bandwidth_bytes(&by_size(&points, |point| point.gbps)),
            break_even_bytes: model.map(Model::break_even_bytes),
            balance_operations_per_word: computing.map(|(model, rate)| model.balance(rate)),
            compute_over_communication: program
                .map(|((model, rate), operations)| model.compute_ratio(rate, operations as f64)),
            points,
        })
    }

    fn point(&self, connector: &Connector, size: usize) -> Result<(Point, Conditions)> {
        let plan = Plan { size, time: self.time, ..Plan::default() };
        let latency = latency::measure(connector, &self.server, plan)?;
        let flood = Flood::connect(connector, &[&self.server], size, 1)?.run(self.time)?;
        let point = Point {
            transport: connector.transport,
            size,
            rtt_p50_us: latency.rtt_us.p50,
            rtt_p99_us: latency.rtt_us.p99,
            round_trips: latency.samples,
            gbps: flood.gbps,
            messages: flood.messages,
            client_cpu_us: flood.cpu_us_per_message.client,
            server_cpu_us: flood.cpu_us_per_message.server,
        };
        Ok((point, flood.conditions))
    }
}

impl Point {
    fn cpu_us(&self) -> f64 {
        self.client_cpu_us + self.server_cpu_us
    }
}

fn by_size(points: &[Point], figure: fn(&Point) -> f64) -> Vec<(f64, f64)> {
    points.iter().map(|point| (point.size as f64, figure(point))).collect()
}

impl Sweep {
    fn points(&self) -> impl Iterator<Item = &Point> {
        self.curves.iter().flat_map(|curve| &curve.points)
    }

    fn plot(&self) -> Plot {
        let panel = |y_label, figure| {
            let line = |curve: &Curve| Line {
                name: curve.transport.to_string(),
                points: by_size(&curve.points, figure),
            };
            Panel { y_label, lines: self.curves.iter().map(line).collect() }
        };
        Plot {
            x_label: "message size",
            x_format: |&bytes| Size(bytes.round() as u64).to_string(),
            logarithmic: true,
            panels: vec![
                panel("median round trip, us", |point| point.rtt_p50_us),
                panel("bandwidth, Gb/s", |point| point.gbps),
                panel("CPU per message, us", Point::cpu_us),
            ],
        }
    }

    fn measurements(&self) -> Table {
        let columns = self.curves.iter().flat_map(|curve| {
            ["round trip", "bandwidth", "CPU/msg"].map(|name| format!("{} {name}", curve.transport))
        });
        let mut table = Table::new(iter::once("size".to_owned()).chain(columns));
        for (row, Point { size, .. }) in self.curves[0].points.iter().enumerate() {
            let cells = self.curves.iter().flat_map(|curve| {
                let point = &curve.points[row];
                [
                    format!("{:.1} us", point.rtt_p50_us),
                    Rate(point.gbps * 1e9).to_string(),
                    format!("{:.2} us", point.cpu_us()),
                ]
            });
            table.row(iter::once(Size(*size as u64).to_string()).chain(cells));
        }
        table
    }

    fn conclusions(&self) -> Table {
        let names = self.curves.iter().map(|curve| curve.transport.to_string());
        let mut table = Table::new(iter::once("T(n) = L + n/W".to_owned()).chain(names));
        let mut row = |name: &str, cell: fn(&Curve) -> Option<String>| {
            if self.curves.iter().any(|curve| cell(curve).is_some()) {
                let cells = self.curves.iter().map(|curve| cell(curve).unwrap_or("-".into()));
                table.row(iter::once(name.to_owned()).chain(cells));
            }
        };
        row("L, one way", |it| Some(format!("{:.2} us", it.model?.latency_us)));
        row("W", |it| Some(Rate(it.model?.bytes_per_second * 8.0).to_string()));
        row("break-even length, L x W", |it| Some(Size(it.break_even_bytes? as u64).to_string()));
        row("half-bandwidth size, back to back", |it| {
            Some(Size(it.half_bandwidth_bytes? as u64).to_string())
        });
        row("operations per word to break even", |it| {
            Some(format!("{:.0}", it.balance_operations_per_word?))
        });
        row("computing over communication", |it| {
            Some(format!("{:.2}", it.compute_over_communication?))
        });
        table
    }
}

impl fmt::Display for Sweep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.curves.iter().try_for_each(|curve| writeln!(f, "{}", curve.setup))?;
        writeln!(f, "\n{}", self.measurements())?;
        writeln!(f, "Round trips are medians. CPU time is of both ends together.\n")?;
        write!(f, "{}", self.conclusions())?;
        for Curve { transport, .. } in self.curves.iter().filter(|curve| curve.model.is_none()) {
            write!(f, "\nFor {transport} no line fits: try a larger --max-size or --time.")?;
        }
        Ok(())
    }
}
