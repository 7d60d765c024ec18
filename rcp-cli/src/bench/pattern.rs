//! `rcp-bench pattern`: servers that send to each other, all at once.

use std::fmt;

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum};
use rcp_sys::Config;
use serde::Serialize;

use super::client::control::{Control, TIMEOUT};
use super::options::{Measurement, parse_message_size};
use super::protocol::{FloodRequest, Reply, Request};
use super::report::Throughput;
use super::transport::Transport;
use crate::addresses::Addresses;
use crate::command::Misuse;
use crate::output::{Table, printable};
use crate::units::{Rate, Size};

/// Have several servers send to each other, all at once
#[derive(Args, Debug)]
pub(super) struct PatternArgs {
    /// Who sends to whom
    pattern: Pattern,

    /// The servers, as they reach each other: HOST:PORT, or a list such as node[1-8]:7000
    #[arg(required = true, value_parser = Addresses::parse)]
    servers: Vec<Addresses>,

    /// The size of each message
    #[arg(short, long, default_value = "64KiB", value_parser = parse_message_size)]
    size: usize,

    #[command(flatten)]
    common: Measurement,
}

#[derive(Clone, Copy, Debug, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
enum Pattern {
    /// Each to the next, along a line
    Pipeline,
    /// Each to the next, around a ring
    Shift,
    /// Each to both of its neighbours in a ring
    Exchange,
    /// All to the first
    Incast,
    /// Each to every other
    AllToAll,
}

impl Pattern {
    /// The places of the hosts that `sender` sends to. It starts after its own, so that the
    /// senders do not all begin with the same receiver.
    fn receivers(self, sender: usize, hosts: usize) -> Vec<usize> {
        let others = (1..hosts).map(|step| (step, (sender + step) % hosts));
        let is_receiver = |&(step, host): &(usize, usize)| match self {
            Self::Pipeline => host == sender + 1,
            Self::Shift => step == 1,
            Self::Exchange => step == 1 || step == hosts - 1,
            Self::Incast => host == 0,
            Self::AllToAll => true,
        };
        others.filter(is_receiver).map(|(_, host)| host).collect()
    }
}

#[derive(Debug, Serialize)]
struct Sender {
    name: String,
    receivers: Vec<String>,
    #[serde(flatten)]
    throughput: Throughput,
}

#[derive(Debug, Serialize)]
struct Traffic {
    pattern: Pattern,
    /// All that was confirmed, over the time that the slowest sender took.
    gbps: f64,
    bytes: u64,
    /// 1 if all senders were equally fast, and 1/n if one of n had everything.
    jain_index: f64,
    senders: Vec<Sender>,
}

impl PatternArgs {
    pub(super) fn run(self) -> Result<()> {
        let Self { pattern, servers, size, common } = self;
        common.only_over(&Transport::RELIABLE, "a pattern")?;
        let connector = common.connector()?;
        let (time, transport) = (common.time, connector.transport);
        let request = FloodRequest {
            receivers: Vec::new(),
            size,
            time,
            transport,
            congestion: connector.congestion,
        };
        request.check()?;

        let servers = Addresses::flatten(servers);
        let controls = reach_all(&connector.config, &servers)?;
        let mut requests = Vec::new();
        for (place, (name, control)) in servers.iter().zip(controls).enumerate() {
            let places = pattern.receivers(place, servers.len());
            let receivers: Vec<_> =
                places.into_iter().map(|place| servers[place].clone()).collect();
            if !receivers.is_empty() {
                requests.push((name, control, receivers));
            }
        }
        for (_, control, receivers) in &requests {
            control.request(&Request::Flood(FloodRequest {
                receivers: receivers.clone(),
                ..request.clone()
            }))?;
        }
        let senders = requests.into_iter().map(|(name, control, receivers)| {
            let Reply::Flooded(throughput) = control.reply(time + TIMEOUT)? else {
                bail!(control.unexpected());
            };
            Ok(Sender { name: name.clone(), receivers, throughput })
        });
        common.output.print(&Traffic::new(pattern, senders.collect::<Result<_>>()?))
    }
}

/// Everyone is reached before anyone starts, so that they start together.
fn reach_all(config: &Config, servers: &[String]) -> Result<Vec<Control>> {
    let most = FloodRequest::MAX_RECEIVERS;
    let miscounted = Misuse(format!("a pattern takes 2 to {most} servers"));
    ensure!((2..=most).contains(&servers.len()), miscounted);

    let controls = servers.iter().map(|server| Control::open(config, server));
    let controls = controls.collect::<Result<Vec<_>>>()?;
    let local = controls.iter().filter(|control| control.server.is_local()).count();
    let mixed = Misuse("each server would take localhost for itself: use this host's name".into());
    ensure!(local == 0 || local == controls.len(), mixed);

    controls.iter().try_for_each(|control| control.request(&Request::Probe))?;
    Ok(controls)
}

impl Traffic {
    fn new(pattern: Pattern, senders: Vec<Sender>) -> Self {
        let results = || senders.iter().map(|sender| &sender.throughput);
        let bytes = results().map(|result| result.bytes).fold(0, u64::saturating_add);
        let seconds = results().map(|result| result.seconds).fold(0.0, f64::max);
        let jain_index = jain_index(&results().map(|result| result.gbps).collect::<Vec<_>>());
        Self { pattern, gbps: bytes as f64 * 8e-9 / seconds, bytes, jain_index, senders }
    }
}

fn jain_index(rates: &[f64]) -> f64 {
    let squares: f64 = rates.iter().map(|rate| rate * rate).sum();
    rates.iter().sum::<f64>().powi(2) / (rates.len() as f64 * squares)
}

impl fmt::Display for Traffic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new(["sender", "receivers", "confirmed", "throughput", "resent"]);
        for Sender { name, receivers, throughput } in &self.senders {
            let frames = throughput.retransmitted_frames.zip(throughput.frames);
            let percent = frames.map(|(resent, sent)| resent as f64 * 100.0 / sent as f64);
            table.row([
                name.clone(),
                receivers.len().to_string(),
                Size(throughput.bytes).to_string(),
                Rate(throughput.gbps * 1e9).to_string(),
                percent.map_or("-".into(), |percent| format!("{percent:.2}%")),
            ]);
        }
        // This text comes from a server.
        writeln!(f, "{}", printable(&self.senders[0].throughput.conditions.to_string()))?;
        let (rate, fairness) = (Rate(self.gbps * 1e9), self.jain_index);
        write!(f, "{table}\nin all {rate}, with a Jain index of {fairness:.3}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flows(pattern: Pattern, hosts: usize) -> Vec<Vec<usize>> {
        (0..hosts).map(|sender| pattern.receivers(sender, hosts)).collect()
    }

    #[test]
    fn each_pattern_has_its_flows() {
        assert_eq!(flows(Pattern::Pipeline, 3), [vec![1], vec![2], vec![]]);
        assert_eq!(flows(Pattern::Shift, 3), [[1], [2], [0]]);
        assert_eq!(flows(Pattern::Exchange, 4), [[1, 3], [2, 0], [3, 1], [0, 2]]);
        assert_eq!(flows(Pattern::Exchange, 2), [[1], [0]]);
        assert_eq!(flows(Pattern::Incast, 3), [vec![], vec![0], vec![0]]);
        assert_eq!(flows(Pattern::AllToAll, 3), [[1, 2], [2, 0], [0, 1]]);
    }

    #[test]
    fn fairness_runs_from_one_share_to_one() {
        assert_eq!(jain_index(&[3.0; 4]), 1.0);
        assert_eq!(jain_index(&[8.0, 0.0, 0.0, 0.0]), 0.25);
    }
}
