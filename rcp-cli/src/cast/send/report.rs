//! The result of a transfer, for people and for programs.

use anyhow::Result;
use serde::Serialize;

use super::display::abridged;
use super::roster::Slot;
use super::scan::Unreadable;
use crate::cast::doomed::Doomed;
use crate::command::Status;
use crate::output::{self, note_escaped, printable};
use crate::units::{Rate, Size};

#[derive(Debug, Serialize)]
pub struct Report {
    pub receivers: Vec<NodeResult>,
    /// The data that was sent, each byte counted once.
    pub bytes: u64,
    /// All the data, with what every receiver had already. Holes do not count.
    pub total_bytes: u64,
    /// What was sent to single receivers, because they missed it.
    pub catch_up_bytes: u64,
    /// What the sender has put on the network: every copy, as compressed, without headers and repairs.
    pub sent_bytes: u64,
    pub travel: Option<Travel>,
    pub seconds: f64,
    /// Why the whole transfer ended early.
    pub error: Option<String>,
}

/// How the pass has reached the nodes.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Travel {
    Multicast,
    Unicast,
    MulticastAndUnicast,
    Relay,
    RelayAndMulticast,
}

impl Travel {
    fn words(self) -> &'static str {
        match self {
            Self::Multicast => "by multicast",
            Self::Unicast => "by unicast",
            Self::MulticastAndUnicast => "by multicast, and by unicast to some",
            Self::Relay => "from node to node",
            Self::RelayAndMulticast => "from node to node, and by multicast within racks",
        }
    }
}

#[derive(Debug, Serialize)]
pub struct NodeResult {
    pub name: String,
    pub ok: bool,
    pub error: Option<String>,
    pub remarks: Vec<String>,
    #[serde(skip)]
    pub doomed: Doomed,
}

impl NodeResult {
    pub fn success(slot: &Slot, remarks: Vec<String>) -> Self {
        Self {
            name: slot.name.clone(),
            ok: true,
            error: None,
            remarks,
            doomed: slot.doomed.clone(),
        }
    }

    pub fn failure(name: &str, error: String) -> Self {
        let (remarks, doomed) = Default::default();
        Self { name: name.to_owned(), ok: false, error: Some(error), remarks, doomed }
    }
}

impl Report {
    fn served(&self) -> usize {
        self.receivers.iter().filter(|node| node.ok).count()
    }

    pub fn status(&self, unreadable: &[Unreadable]) -> Status {
        match self.served() {
            0 => Status::Failure,
            served if served < self.receivers.len() || !unreadable.is_empty() => Status::Partial,
            _ => Status::Success,
        }
    }

    pub fn print(&self, unreadable: &[Unreadable], json: bool) -> Result<Status> {
        #[derive(Serialize)]
        struct Object<'a> {
            #[serde(flatten)]
            report: &'a Report,
            unreadable: &'a [Unreadable],
        }
        let (served, status) = (self.served(), self.status(unreadable));
        if json {
            output::json(status == Status::Success, &Object { report: self, unreadable })?;
        } else if unreadable.is_empty() {
            output::line(self.text(served))?;
        } else {
            let count = unreadable.len();
            output::line(format_args!("{}; left out {count} unreadable", self.text(served)))?;
        }
        if let Some(error) = &self.error {
            note_escaped(format_args!("rcp-cast: {error}"));
        } else if served < self.receivers.len() {
            let lacking = self.receivers.iter().filter(|node| !node.ok).map(|node| &*node.name);
            let names = abridged(lacking).unwrap_or_default();
            note_escaped(format_args!("rcp-cast: the data did not reach {names}"));
        }
        Ok(status)
    }

    fn text(&self, served: usize) -> String {
        let names: Vec<_> = self.receivers.iter().map(|node| printable(&node.name)).collect();
        let width = names.iter().map(|name| name.chars().count()).max().unwrap_or(0);
        let mut text = String::new();
        for (node, name) in self.receivers.iter().zip(names) {
            let result = match &node.error {
                Some(error) => format!("FAILED: {error}"),
                None if node.remarks.is_empty() => "ok".to_owned(),
                None => format!("ok ({})", node.remarks.join("; ")),
            };
            text += &format!("{name:width$}  {}\n", printable(&result));
        }
        let travel = self.travel.map(|it| {
            format!("; it went {}, and {} left this host", it.words(), Size(self.sent_bytes))
        });
        text + &format!(
            "{served} of {} nodes have the data; sent {} of {} in {:.2} s ({}){}",
            self.receivers.len(),
            Size(self.bytes),
            Size(self.total_bytes),
            self.seconds,
            Rate(8.0 * self.bytes as f64 / self.seconds),
            travel.unwrap_or_default()
        )
    }
}
