//! The demo's figures, and its table.

use std::fmt;

use serde::Serialize;

use crate::output::Table;
use crate::units::Rate;

/// What a row measures with `rcp-bench`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Figure {
    pub(super) name: &'static str,
    /// The subcommand, and the field of its result.
    pub(super) action: &'static str,
    pub(super) field: &'static str,
    pub(super) spins: bool,
    pub(super) unit: Unit,
}

pub(super) const ROUND_TRIP: Figure =
    Figure::new("64 B round trip, median", "lat", "/rtt_us/p50", Unit::Micros);
pub(super) const SPINNING_ROUND_TRIP: Figure =
    Figure { name: "the same, both ends spinning", spins: true, ..ROUND_TRIP };
pub(super) const TAIL_ROUND_TRIP: Figure =
    Figure::new("64 B round trip, 99th percentile", "lat", "/rtt_us/p99", Unit::Micros);
pub(super) const MESSAGE_RATE: Figure =
    Figure::new("64 B messages", "rate", "/messages_per_second", Unit::PerSecond);
pub(super) const BANDWIDTH: Figure = Figure::new("bandwidth", "bw", "/gbps", Unit::Gbps);
pub(super) const FANOUT: Figure =
    Figure::new("bandwidth to each", "mcast", "/results/0/gbps_each", Unit::Gbps);

impl Figure {
    const fn new(
        name: &'static str,
        action: &'static str,
        field: &'static str,
        unit: Unit,
    ) -> Self {
        Self { name, action, field, spins: false, unit }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Unit {
    Micros,
    Seconds,
    PerSecond,
    Gbps,
}

impl Unit {
    fn show(self, value: f64) -> String {
        match self {
            Self::Micros => format!("{value:.1} us"),
            Self::Seconds => format!("{value:.2} s"),
            Self::PerSecond => format!("{:.2} M/s", value / 1e6),
            Self::Gbps => Rate(value * 1e9).to_string(),
        }
    }
}

#[derive(Serialize)]
pub(super) struct Row {
    network: String,
    measure: &'static str,
    rcp: f64,
    tcp: f64,
    /// How many times better RCP is. Below 1, TCP wins.
    advantage: f64,
    #[serde(skip)]
    unit: Unit,
}

impl Row {
    pub(super) fn new(
        network: &str,
        measure: &'static str,
        unit: Unit,
        rcp: f64,
        tcp: f64,
    ) -> Self {
        let advantage = match unit {
            Unit::Micros | Unit::Seconds => tcp / rcp,
            Unit::PerSecond | Unit::Gbps => rcp / tcp,
        };
        Self { network: network.into(), measure, rcp, tcp, advantage, unit }
    }
}

#[derive(Serialize)]
pub(super) struct Report {
    pub(super) caption: String,
    pub(super) rows: Vec<Row>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new(["", "RCP", "TCP", "RCP's speed"]);
        for rows in self.rows.chunk_by(|a, b| a.network == b.network) {
            table.row([&rows[0].network]);
            for &Row { measure, rcp, tcp, advantage, unit, .. } in rows {
                let [rcp, tcp] = [rcp, tcp].map(|value| unit.show(value));
                table.row([format!("  {measure}"), rcp, tcp, format!("{advantage:.1}x")]);
            }
        }
        write!(f, "{table}\n\n{}", self.caption)
    }
}
