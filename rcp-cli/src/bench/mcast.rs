//! `rcp-bench mcast`: one sender, and the same messages to many receivers.

use std::time::{Duration, Instant};
use std::{fmt, iter};

use anyhow::{Result, ensure};
use clap::Args;
use rcp_sys::{GroupSender, Slow};
use serde::Serialize;

use super::client::control::Control;
use super::client::{self, Connector};
use super::duplex::{Arrival, RecvHalf, SendHalf, raw};
use super::flood::Flood;
use super::histogram::{Percentiles, Samples};
use super::latency::WARM_UP_SHARE;
use super::options::{Comparison, parse_message_size};
use super::payload::Payloads;
use super::protocol::{Order, Path, Run, Work, ip_of};
use super::report::Throughput;
use super::transport::Transport;
use crate::addresses::Addresses;
use crate::command::Misuse;
use crate::output::Table;
use crate::units::{Rate, parse_positive_time};

const PING_BYTES: usize = 64;
const JOIN_TIMEOUT: Duration = Duration::from_secs(10);

/// Measure one sender to many: an RCP group, one TCP stream each, or bare multicast frames
#[derive(Args, Debug)]
pub(super) struct MulticastArgs {
    /// The receivers, each a server: HOST:PORT, or a list such as node[1-8]:7000
    #[arg(required = true, value_parser = Addresses::parse)]
    servers: Vec<Addresses>,

    /// The size of the messages for throughput; those for round trips have 64 bytes
    #[arg(short, long, default_value = "1MiB", value_parser = parse_message_size)]
    size: usize,

    /// How long to measure each figure
    #[arg(short, long, default_value = "2s", value_parser = parse_positive_time)]
    time: Duration,

    #[command(flatten)]
    common: Comparison,
}

#[derive(Debug, Serialize)]
struct Fanout {
    /// What one receiver got, on average.
    gbps_each: f64,
    /// Of all the receivers together.
    #[serde(flatten)]
    throughput: Throughput,
    /// Bare frames have none.
    round_trips: Option<RoundTrips>,
}

/// From one send to all, until a receiver's echo is back.
#[derive(Debug, Serialize)]
struct RoundTrips {
    receivers: Vec<Echoes>,
    /// Until the last echo is back, whoever sent it.
    last: Echoes,
}

#[derive(Debug, Serialize)]
struct Echoes {
    name: String,
    rtt_us: Percentiles,
    samples: u64,
}

#[derive(Debug, Serialize)]
struct Report {
    results: Vec<Fanout>,
}

/// Runs with every server, and where each one's echoes come in.
struct Runs {
    flood: Flood,
    echoes: Vec<Box<dyn RecvHalf>>,
}

impl MulticastArgs {
    pub(super) fn run(self) -> Result<()> {
        let Self { servers, size, time, common } = self;
        common.only_over(&[Transport::Rcp, Transport::Tcp, Transport::Raw])?;
        ensure!(size > 0, Misuse("--size must be at least 1".into()));
        let trial = Trial { servers: Addresses::flatten(servers), size, time };
        common.output.print(&Report { results: common.each(|connector| trial.measure(connector))? })
    }
}

/// What is measured over each transport.
struct Trial {
    servers: Vec<String>,
    size: usize,
    time: Duration,
}

impl Trial {
    fn measure(&self, connector: &Connector) -> Result<Fanout> {
        let throughput =
            self.connect_all(connector, Work::Sink, self.size)?.flood.run(self.time)?;
        let round_trips = connector.transport.is_reliable().then(|| self.round_trips(connector));
        let gbps_each = throughput.gbps / self.servers.len() as f64;
        Ok(Fanout { gbps_each, throughput, round_trips: round_trips.transpose()? })
    }

    fn connect_all(&self, connector: &Connector, work: Work, size: usize) -> Result<Runs> {
        let sources = vec![Payloads::new(size)];
        if connector.transport == Transport::Tcp {
            let connect = |server: &String| connector.connect(server, work, size, Order::Sequence);
            let (flood, echoes) = Flood::over(self.servers.iter().map(connect), sources)?;
            return Ok(Runs { flood, echoes });
        }
        let controls = self.servers.iter().map(|server| Control::open(&connector.config, server));
        let controls = controls.collect::<Result<Vec<_>>>()?;
        let mut conditions = connector.conditions(&controls[0], size);
        let mut start_all = |path: Path, order| {
            let run = Run { path, work, size, order };
            controls.iter().try_for_each(|it| it.start(run.clone(), &mut conditions).map(drop))
        };
        let tx: Box<dyn SendHalf> = if connector.transport == Transport::Raw {
            let socket = &controls[0].socket;
            let (frames, tag) = (raw::Socket::open(socket)?, socket.local_addr()?.port());
            start_all(Path::Raw { client: frames.mac(), tag }, Order::Pieces)?;
            frames.duplex(raw::MULTICAST, tag, work, connector.waiting).tx
        } else {
            let name = format!("rcp-bench-{:016x}", fastrand::u64(..));
            let group = GroupSender::bind_with(name.as_str(), Slow::Wait, &connector.config)?;
            group.set_nodelay(work == Work::Echo)?;
            start_all(Path::Group { name }, Order::Sequence)?;
            // Between IP addresses there may be a router, which carries no multicast.
            for ip in controls.iter().filter_map(|control| ip_of(control.server)) {
                group.invite(&ip.ip().to_string())?;
            }
            group.wait_for_count(controls.len(), JOIN_TIMEOUT)?;
            Box::new(group)
        };
        let echoes = controls.iter().map(|control| Box::new(control.clone()) as _).collect();
        Ok(Runs { flood: Flood { conditions, controls, senders: vec![tx], sources }, echoes })
    }

    /// Echoes are read one after another, so only the first and the last are timed exactly. Each
    /// round therefore starts with a different receiver.
    fn round_trips(&self, connector: &Connector) -> Result<RoundTrips> {
        let Runs { mut flood, mut echoes } = self.connect_all(connector, Work::Echo, PING_BYTES)?;
        let mut payloads = Payloads::new(PING_BYTES);
        let mut each: Vec<_> = iter::repeat_with(Samples::new).take(echoes.len()).collect();
        let mut last = Samples::new();
        let warm = Instant::now() + self.time.mul_f64(WARM_UP_SHARE);
        for first in (0..echoes.len()).cycle() {
            let (payload, sent) = (payloads.next(), Instant::now());
            if sent > warm + self.time && each[first].len() > 0 {
                break;
            }
            flood.senders.iter_mut().try_for_each(|tx| tx.send(&payload))?;
            await_echo(&mut *echoes[first], &payload)?;
            let first_time = sent.elapsed();
            for other in (0..echoes.len()).filter(|&other| other != first) {
                await_echo(&mut *echoes[other], &payload)?;
            }
            if sent >= warm {
                last.record(sent.elapsed());
                each[first].record(first_time);
            }
        }
        client::finish(connector.transport, &mut flood.senders, &flood.controls)?;

        let summary = |name: &str, samples: &Samples| Echoes {
            name: name.to_owned(),
            rtt_us: samples.percentiles(),
            samples: samples.len(),
        };
        let receivers =
            self.servers.iter().zip(&each).map(|(name, samples)| summary(name, samples));
        Ok(RoundTrips { receivers: receivers.collect(), last: summary("the last", &last) })
    }
}

fn await_echo(rx: &mut dyn RecvHalf, payload: &[u8]) -> Result<()> {
    let arrival = rx.receive(&mut |echo| {
        ensure!(echo == payload, "a message came back damaged or out of order");
        Ok(())
    })?;
    ensure!(arrival == Arrival::Data, "a receiver hung up");
    Ok(())
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sections = self.results.iter().map(|Fanout { gbps_each, throughput, round_trips }| {
            let (conditions, rate) = (&throughput.conditions, Rate(gbps_each * 1e9));
            let summary = format!("{conditions}\n{rate} confirmed by each receiver");
            let Some(RoundTrips { receivers, last }) = round_trips else { return summary };
            let mut table = Table::new(["64 B round trip to", "p50, us", "p99, us", "samples"]);
            for Echoes { name, rtt_us, samples } in receivers.iter().chain([last]) {
                let [p50, p99] = [rtt_us.p50, rtt_us.p99].map(|time| format!("{time:.1}"));
                table.row([name.clone(), p50, p99, samples.to_string()]);
            }
            format!("{summary}\n{table}")
        });
        f.write_str(&sections.collect::<Vec<_>>().join("\n\n"))
    }
}
