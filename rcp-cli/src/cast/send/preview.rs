//! What `--dry-run` shows.

use anyhow::Result;
use serde_json::json;

use super::pipe::Pipe;
use super::report::{NodeResult, Report};
use super::scan::{Scan, Unreadable};
use crate::cast::manifest::Kind;
use crate::cast::pieces::Layout;
use crate::command::Status;
use crate::output::{self, printable};
use crate::units::Size;

/// What would be sent, and to whom.
#[derive(Default)]
pub struct Preview<'a> {
    paths: Vec<String>,
    total_bytes: u64,
    summary: String,
    hosts: &'a [String],
    unreadable: Vec<Unreadable>,
}

impl<'a> Preview<'a> {
    pub fn of_pipe(pipe: &Pipe, hosts: &'a [String]) -> Self {
        Self { summary: printable(&pipe.shown()), hosts, ..Self::default() }
    }

    pub fn of_files(Scan { manifest, unreadable, .. }: &Scan, hosts: &'a [String]) -> Result<Self> {
        let total_bytes = Layout::of(manifest)?.total_bytes();
        let paths = manifest.iter().map(|(id, entry)| {
            let slash = if entry.kind == Kind::Folder { "/" } else { "" };
            format!("{}{slash}", manifest.path(id).display())
        });
        let summary = format!("up to {}", Size(total_bytes));
        Ok(Self {
            paths: paths.collect(),
            total_bytes,
            summary,
            hosts,
            unreadable: unreadable.clone(),
        })
    }

    /// `answers` are those of the nodes, if they were asked what they would delete.
    pub fn print(&self, answers: Option<&Report>, json: bool) -> Result<Status> {
        let Self { paths, total_bytes, summary, hosts, unreadable } = self;
        let status = match answers {
            Some(report) => report.status(unreadable),
            None if unreadable.is_empty() => Status::Success,
            None => Status::Partial,
        };
        if json {
            let mut object = json!({
                "paths": paths, "total_bytes": total_bytes, "hosts": hosts, "unreadable": unreadable
            });
            if let Some(report) = answers {
                object["receivers"] = report.receivers.iter().map(answer_as_json).collect();
                object["error"] = json!(report.error);
            }
            return output::json(status == Status::Success, &object).map(|()| status);
        }
        paths.iter().try_for_each(|path| output::line(printable(path)))?;
        answers.iter().flat_map(|report| &report.receivers).try_for_each(print_answer)?;
        let to = if hosts.is_empty() { String::new() } else { format!(" to {}", hosts.join(",")) };
        output::line(format_args!("would send {summary}{to}")).map(|()| status)
    }
}

fn answer_as_json(node: &NodeResult) -> serde_json::Value {
    let mut object = json!(node);
    object["would_delete"] = json!(node.doomed.paths());
    object["would_delete_count"] = json!(node.doomed.count());
    object
}

fn print_answer(node: &NodeResult) -> Result<()> {
    let say = |text: &str| output::line(printable(&format!("{}: {text}", node.name)));
    if let Some(error) = &node.error {
        return say(&format!("FAILED: {error}"));
    }
    let (paths, count) = (node.doomed.paths(), node.doomed.count());
    paths.iter().try_for_each(|path| say(&format!("would delete {path}")))?;
    match count.saturating_sub(paths.len()) {
        0 if count == 0 => say("would delete nothing")?,
        0 => {}
        others => say(&format!("would delete {others} more"))?,
    }
    node.remarks.iter().try_for_each(|remark| say(remark))
}
