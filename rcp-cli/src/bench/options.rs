//! The flags that several measurements share.

use std::fmt::Display;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::{Args, ValueEnum};
use rcp_sys::{Config, Wait};
use serde::Serialize;

use super::client::Connector;
use super::duplex::Waiting;
use super::protocol::LONGEST_MESSAGE;
use super::transport::Transport;
use crate::command::Misuse;
use crate::output::{self, printable};
use crate::settings::Settings;
use crate::units::{Size, parse_positive_time, parse_size};

/// Each peer takes a port.
pub(super) const MAX_PEERS: i64 = 16_000;

#[derive(Args, Debug)]
#[command(about = None, long_about = None)]
pub(super) struct Output {
    /// Print the result as one JSON object
    #[arg(long)]
    pub(super) json: bool,
}

impl Output {
    pub(super) fn print(&self, report: &(impl Serialize + Display)) -> Result<()> {
        if self.json { output::json(true, report) } else { output::line(report) }
    }
}

/// How a client reaches its servers, over any transport.
#[derive(Args, Debug)]
#[command(about = None, long_about = None)]
pub(super) struct ConnectOptions {
    /// Poll without sleeping; give the server --spin too
    #[arg(long)]
    spin: bool,

    #[command(flatten)]
    settings: Settings,
}

impl ConnectOptions {
    pub(super) fn connector(&self, transport: Transport) -> Connector {
        let waiting = if self.spin { Waiting::Spin } else { Waiting::Default };
        let config = config(&self.settings, waiting);
        Connector { config, transport, congestion: None, waiting }
    }
}

/// The flags of a timed measurement over one transport.
#[derive(Args, Debug)]
#[command(about = None, long_about = None)]
pub(super) struct Measurement {
    /// How long to measure
    #[arg(short, long, default_value = "2s", value_parser = parse_positive_time)]
    pub(super) time: Duration,

    /// What carries the messages
    #[arg(long, value_enum, default_value_t = Transport::Rcp)]
    transport: Transport,

    /// TCP's congestion control, such as cubic or bbr [default: the system's]
    #[arg(long, value_name = "NAME")]
    congestion: Option<String>,

    #[command(flatten)]
    pub(super) output: Output,

    #[command(flatten)]
    connect: ConnectOptions,
}

impl Measurement {
    pub(super) fn connector(&self) -> Result<Connector> {
        if self.congestion.is_some() {
            self.only_over(&[Transport::Tcp], "--congestion")?;
        }
        Ok(Connector {
            congestion: self.congestion.clone(),
            ..self.connect.connector(self.transport)
        })
    }

    /// Refuses any transport but those that `feature` works over.
    pub(super) fn only_over(&self, allowed: &[Transport], feature: &str) -> Result<()> {
        require(self.transport, allowed, feature)
    }
}

/// The flags of a measurement over several transports in turn.
#[derive(Args, Debug)]
#[command(about = None, long_about = None)]
pub(super) struct Comparison {
    /// The transports to compare [default: rcp, and tcp where it works]
    #[arg(long, value_enum, value_delimiter = ',')]
    transport: Vec<Transport>,

    #[command(flatten)]
    pub(super) output: Output,

    #[command(flatten)]
    connect: ConnectOptions,
}

impl Comparison {
    pub(super) fn only_over(&self, allowed: &[Transport]) -> Result<()> {
        self.transport.iter().try_for_each(|&chosen| require(chosen, allowed, "this command"))
    }

    /// Measures over each transport. There is at least one result.
    pub(super) fn each<T>(&self, measure: impl Fn(&Connector) -> Result<T>) -> Result<Vec<T>> {
        let over = |&transport| measure(&self.connect.connector(transport));
        if !self.transport.is_empty() {
            return self.transport.iter().map(over).collect();
        }
        let mut results = vec![over(&Transport::Rcp)?];
        // Hosts that run RCP need have no IP address.
        match over(&Transport::Tcp) {
            Ok(result) => results.push(result),
            Err(error) => output::note(printable(&format!("TCP is left out: {error:#}"))),
        }
        Ok(results)
    }
}

fn require(chosen: Transport, allowed: &[Transport], feature: &str) -> Result<()> {
    if !allowed.contains(&chosen) {
        let values = allowed.iter().filter_map(Transport::to_possible_value);
        let names: Vec<_> = values.map(|value| value.get_name().to_owned()).collect();
        bail!(Misuse(format!("{feature} needs --transport {}", names.join(" or "))));
    }
    Ok(())
}

/// The library's defaults, except that the longest message of any run fits.
pub(super) fn config(settings: &Settings, waiting: Waiting) -> Config {
    let config = settings.config().max_message(LONGEST_MESSAGE);
    if waiting == Waiting::Spin { config.wait(Wait::Spin) } else { config }
}

pub(super) fn parse_message_size(text: &str) -> Result<usize, String> {
    let size = usize::try_from(parse_size(text)?).ok().filter(|&size| size <= LONGEST_MESSAGE);
    size.ok_or_else(|| format!("the longest message is {}", Size(LONGEST_MESSAGE as u64)))
}
