//! `rcp-ctl stat`.

use std::collections::BTreeMap;
use std::fs;

use anyhow::Context;
use clap::Args;
use rcp_sys::diagnosis::{
    self, EndpointKind, EndpointStatus, LinkStatus, PathStatus, PeerStatus, Process,
};
use serde::Serialize;
use serde_json::json;

use crate::command::Status;
use crate::output::{self, Table, printable};
use crate::settings::Settings;
use crate::units::Size;

/// List your RCP sockets on this host with their peers, and what limits each flow
///
/// Root sees those of all users. The network flags are accepted, and change nothing.
#[derive(Args, Debug)]
pub(super) struct Stat {
    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    settings: Settings,
}

#[derive(Serialize)]
struct Entry {
    pid: u32,
    program: String,
    #[serde(flatten)]
    status: Option<LinkStatus>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

impl Stat {
    pub(super) fn run(self) -> anyhow::Result<Status> {
        let processes = diagnosis::processes().context("cannot list the sockets of this host")?;
        let mut entries: Vec<_> = processes.into_iter().map(Entry::from).collect();
        // A link stays open for a moment after its last socket.
        entries.retain(|entry| entry.status.as_ref().is_none_or(|it| !it.endpoints.is_empty()));
        if self.json {
            output::json(true, &json!({ "processes": entries }))?;
        } else if entries.is_empty() {
            output::note("You have no RCP socket in this network namespace.");
        } else {
            output::line(entries.iter().map(Entry::describe).collect::<Vec<_>>().join("\n\n"))?;
        }
        Ok(Status::Success)
    }
}

impl From<Process> for Entry {
    fn from(Process { pid, status, .. }: Process) -> Self {
        let name = fs::read(format!("/proc/{pid}/comm")).unwrap_or_else(|_| b"?".into());
        Self {
            pid,
            program: String::from_utf8_lossy(&name).trim_end().into(),
            error: status.as_ref().err().map(ToString::to_string),
            status: status.ok(),
        }
    }
}

impl Entry {
    fn describe(&self) -> String {
        let title = format!("{} ({})", self.program, self.pid);
        let Some(status) = &self.status else {
            return printable(&format!("{title}: {}", self.error.as_deref().unwrap_or_default()));
        };
        let mut drops = status.drops.clone();
        drops.insert("receive_overflows".into(), status.counters.receive_overflows);
        drops.insert("send_failures".into(), status.counters.send_failures);
        let echoes = match status.echoes_answered {
            0 => String::new(),
            count => format!("; {count} echoes answered"),
        };
        let mut lines = vec![format!("{title} on {}{}{echoes}", status.link, dropped(&drops))];
        for endpoint in &status.endpoints {
            lines.push(format!("  {}", summary(endpoint)));
            let peers = (!endpoint.peers.is_empty()).then(|| table(&endpoint.peers));
            for table in peers.into_iter().chain(path_table(&endpoint.peers)) {
                lines.extend(table.lines().map(|row| format!("    {row}")));
            }
        }
        lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
    }
}

fn summary(endpoint: &EndpointStatus) -> String {
    let kind = match endpoint.kind {
        EndpointKind::Messages => "messages",
        EndpointKind::Streams => "streams",
        EndpointKind::GroupSender => "group sender",
        EndpointKind::GroupReceiver => "group receiver",
        _ => "socket",
    };
    format!(
        "{} {kind}: sent {}, received {}, resent {} of {} frames{}",
        endpoint.address,
        Size(endpoint.bytes_sent),
        Size(endpoint.bytes_received),
        endpoint.frames_resent,
        endpoint.frames_sent,
        dropped(&endpoint.drops)
    )
}

fn dropped(drops: &BTreeMap<String, u64>) -> String {
    let counted = drops.iter().filter(|(_, count)| **count > 0);
    let counted: Vec<_> = counted.map(|(reason, count)| format!("{reason} {count}")).collect();
    if counted.is_empty() { String::new() } else { format!("; dropped: {}", counted.join(", ")) }
}

fn table(peers: &[PeerStatus]) -> String {
    let mut table = Table::new([
        "peer", "window", "rtt us", "frame", "loss", "sent", "resent", "queued", "limit",
    ]);
    for peer in peers {
        table.row([
            peer.address.clone(),
            peer.window_frames.to_string(),
            format!("{:.1}", peer.rtt_us),
            peer.frame_size.to_string(),
            format!("{:.1}%", peer.loss * 100.0),
            peer.frames_sent.to_string(),
            peer.frames_resent.to_string(),
            Size(peer.queued_bytes as u64).to_string(),
            peer.limit.clone(),
        ]);
    }
    table.to_string()
}

/// The paths of the peers that have several, each with its share of the frames both ways.
fn path_table(peers: &[PeerStatus]) -> Option<String> {
    let mut table =
        Table::new(["peer", "path", "to", "use", "share", "window", "rtt us", "frame", "loss"]);
    let frames = |path: &PathStatus| (path.frames_sent + path.frames_received) as f64;
    let mut peers = peers.iter().filter(|peer| peer.paths.len() > 1).peekable();
    peers.peek()?;
    for peer in peers {
        let total = peer.paths.iter().map(frames).sum::<f64>().max(1.0);
        for path in &peer.paths {
            table.row([
                peer.address.clone(),
                path.link.clone(),
                path.address.clone(),
                path.usage.clone(),
                format!("{:.1}%", frames(path) / total * 100.0),
                path.window_frames.to_string(),
                format!("{:.1}", path.rtt_us),
                path.frame_size.to_string(),
                format!("{:.1}%", path.loss * 100.0),
            ]);
        }
    }
    Some(table.to_string())
}
