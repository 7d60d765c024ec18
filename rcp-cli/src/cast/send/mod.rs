//! `rcp-cast send`, and the sending half of `push`.

mod chain;
mod compression;
mod display;
mod exclude;
mod extended;
mod fingerprints;
mod generated;
mod links;
mod pass;
mod pipe;
mod report;
mod roster;
mod scan;
pub(super) mod scanner;
mod sender;
mod serve;
mod shared;
pub(super) mod source;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use humantime::format_duration;
use serde_json::json;

use self::pipe::Pipe;
pub use self::roster::Recipients;
use self::scan::Scan;
pub use self::sender::Sender;
pub use self::shared::Payload;
use self::source::Source;
use super::args::{Selection, SendArgs, SendOptions};
use super::manifest::Kind;
use super::pieces::Layout;
use crate::command::{Misuse, Status};
use crate::host_list::HostList;
use crate::output::{self, printable};
use crate::units::Size;

pub fn run(args: SendArgs) -> Result<Status> {
    if args.dry_run {
        return dry_run(&args.paths, &args.selection, args.to.as_ref(), args.sending);
    }
    let recipients =
        args.to.as_ref().map_or(Recipients::Any(args.receivers.unwrap_or(1)), Recipients::of);
    let payload = prepare(&args.paths, &args.selection, &recipients, args.sending)?;
    let group = args.group.name();
    let sender = Sender::open(payload, recipients, &group, args.sending, &args.settings.config())?;
    let absence = format!(
        "did not come within {}; is `rcp-cast recv` running there, in group '{group}', with the \
         same key, link and network?",
        format_duration(args.sending.max_wait)
    );
    sender.run(&absence).print(args.sending.json)
}

/// Does all that can be done, and can fail, before the network is used.
pub fn prepare(
    paths: &[PathBuf],
    selection: &Selection,
    recipients: &Recipients,
    options: SendOptions,
) -> Result<Payload> {
    let (needed, expected) = (options.min_receivers, recipients.size());
    if needed > expected {
        bail!(Misuse(format!("--min-receivers is {needed}, but only {expected} are expected")));
    }
    Ok(match scan(paths, selection)? {
        Some(scan) => Payload::Files(Box::new(Source::new(scan)?)),
        None => Payload::Pipe(Pipe::new(selection)?),
    })
}

/// Whether a pipe is sent, and not files.
pub fn is_pipe(paths: &[PathBuf], selection: &Selection) -> bool {
    selection.exec.is_some() || paths.iter().any(|path| path == Path::new("-"))
}

/// `None` stands for a pipe.
fn scan(paths: &[PathBuf], selection: &Selection) -> Result<Option<Scan>> {
    let is_pipe = is_pipe(paths, selection);
    let mistake = match paths.len() {
        1.. if selection.exec.is_some() => "--exec takes the place of PATH; give only one of them",
        0 if !is_pipe => "there is nothing to send; give a PATH, or --exec",
        2.. if is_pipe => "standard input (-) cannot be sent with other paths",
        2.. if selection.rename.is_some() => "--as names one source, and there are several",
        _ if is_pipe => return Ok(None),
        _ if selection.size.is_some() => "--size is for standard input (-) or --exec",
        _ => return scanner::scan(paths, selection).map(Some),
    };
    bail!(Misuse(mistake.into()))
}

/// Lists what would be sent, and to whom.
pub fn dry_run(
    paths: &[PathBuf],
    selection: &Selection,
    hosts: Option<&HostList>,
    options: SendOptions,
) -> Result<Status> {
    let manifest = scan(paths, selection)?.map(|scan| scan.manifest).unwrap_or_default();
    let total_bytes = Layout::of(&manifest)?.total_bytes();
    let hosts: Vec<_> = hosts.iter().flat_map(|hosts| hosts.names()).collect();
    let listing = manifest.iter().map(|(id, entry)| {
        let slash = if entry.kind == Kind::Folder { "/" } else { "" };
        format!("{}{slash}", manifest.path(id).display())
    });
    if options.json {
        let paths: Vec<_> = listing.collect();
        output::json(true, &json!({ "paths": paths, "total_bytes": total_bytes, "hosts": hosts }))?;
        return Ok(Status::Success);
    }
    for path in listing {
        output::line(printable(&path))?;
    }
    let what = match manifest.iter().len() {
        0 => printable(&Pipe::new(selection)?.shown()),
        _ => format!("up to {}", Size(total_bytes)),
    };
    let to = if hosts.is_empty() { String::new() } else { format!(" to {}", hosts.join(",")) };
    output::line(format_args!("would send {what}{to}"))?;
    Ok(Status::Success)
}
