//! `rcp-ctl doctor`: checks this host, and the way to others.

mod finding;
mod hosts;
mod local;
mod no_reply;
mod paths;

use std::time::Duration;

use clap::Args;
use serde_json::json;

use self::finding::Report;
use crate::addresses::Addresses;
use crate::command::Status;
use crate::output;
use crate::settings::Settings;
use crate::units::parse_positive_time;

/// Check this host and the way to others, and say how to mend what is wrong
///
/// A host replies if any RCP program runs there, such as `rcp-bench server` or `rcp-cast recv`.
/// One that is silent is also sought on this host's other interfaces, and on the other link.
#[derive(Args, Debug)]
pub(super) struct Doctor {
    /// A name, an address, or a list such as node[1-8] or @FILE; with :PORT, the port is checked too
    #[arg(value_name = "HOST", value_parser = Addresses::parse)]
    sought: Vec<Addresses>,

    /// How long a silent host is waited for
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_positive_time)]
    wait: Duration,

    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    settings: Settings,
}

impl Doctor {
    pub(super) fn run(self) -> anyhow::Result<Status> {
        let (local, contexts) = local::examine(self.settings.config(), self.wait)?;
        let names = Addresses::flatten(self.sought);
        let hosts = if contexts.is_empty() {
            names.iter().map(|name| hosts::unexamined(name)).collect()
        } else {
            hosts::examine(contexts, &names)?
        };

        let status = match hosts.iter().filter(|host| host.ok).count() {
            well if local.ok && well == hosts.len() => Status::Success,
            1.. if local.ok => Status::Partial,
            _ => Status::Failure,
        };
        if self.json {
            let report = json!({ "checks": local.checks, "hosts": hosts });
            output::json(status == Status::Success, &report)?;
        } else {
            let reports: Vec<_> =
                [&local].into_iter().chain(&hosts).map(Report::to_string).collect();
            output::line(reports.join("\n\n"))?;
        }
        Ok(status)
    }
}
