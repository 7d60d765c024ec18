//! `rcp-cast send`, and the sending half of `push`.

pub(super) mod chain;
mod compression;
mod display;
mod extended;
mod fingerprints;
mod generated;
mod links;
mod pass;
mod pipe;
mod preview;
mod report;
mod roster;
mod scan;
pub(super) mod scanner;
mod sender;
mod serve;
mod shared;
pub(super) mod source;
mod wanted;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use humantime::format_duration;

use self::pipe::Pipe;
use self::preview::Preview;
pub use self::report::Report;
pub use self::roster::Recipients;
use self::scan::Scan;
pub use self::sender::Sender;
pub use self::shared::{Gathering, Payload};
use self::source::Source;
use super::args::{Selection, SendArgs, SendOptions};
use crate::command::{Misuse, Status};

pub fn run(args: SendArgs) -> Result<Status> {
    if args.selection.delete && args.to.is_none() && args.receivers.is_none() {
        bail!(Misuse("only the nodes know what --delete would remove; name them with --to".into()));
    }
    let recipients =
        args.to.as_ref().map_or(Recipients::Any(args.receivers.unwrap_or(1)), Recipients::of);
    let job = Job {
        paths: &args.paths,
        selection: &args.selection,
        recipients: &recipients,
        options: args.sending,
        is_dry_run: args.dry_run,
    };
    job.run(|payload| {
        let (group, config) = (args.group.name(), args.settings.config());
        let sender =
            Sender::open(payload, recipients.clone(), &group, None, args.sending, &config)?;
        Ok(sender.run(&format!(
            "did not come within {}; is `rcp-cast recv` running there, in group '{group}', with \
             the same key, link and network?",
            format_duration(args.sending.max_wait)
        )))
    })
}

/// What `send` or `push` has been told to do.
pub struct Job<'a> {
    pub paths: &'a [PathBuf],
    pub selection: &'a Selection,
    pub recipients: &'a Recipients,
    pub options: SendOptions,
    pub is_dry_run: bool,
}

impl Job<'_> {
    /// Does all that can be done, and can fail, without the network. Then it calls `transfer` if
    /// the nodes are needed, and prints the result.
    pub fn run(&self, transfer: impl FnOnce(Payload) -> Result<Report>) -> Result<Status> {
        let (needed, expected) = (self.options.min_receivers, self.recipients.size());
        if needed > expected && !self.is_dry_run {
            bail!(Misuse(format!("--min-receivers is {needed}, but only {expected} are expected")));
        }
        let (hosts, json) = (self.recipients.names(), self.options.json);
        let Some(mut scan) = scan(self.paths, self.selection)? else {
            let pipe = Pipe::new(self.selection)?;
            return match self.is_dry_run {
                true => Preview::of_pipe(&pipe, hosts).print(None, json),
                false => transfer(Payload::Pipe(pipe))?.print(&[], json),
            };
        };
        let send = |scan| transfer(Payload::Files(Box::new(Source::new(scan)?)));
        if !self.is_dry_run {
            let unreadable = std::mem::take(&mut scan.unreadable);
            return send(scan)?.print(&unreadable, json);
        }
        let preview = Preview::of_files(&scan, hosts)?;
        let Some(deletion) = &mut scan.manifest.deletion else { return preview.print(None, json) };
        deletion.is_dry_run = true;
        preview.print(Some(&send(scan)?), json)
    }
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
        2.. if selection.contents => "--contents takes one folder, and there are several paths",
        _ if is_pipe && (selection.contents || selection.delete) => {
            "--contents and --delete are for folders, not for standard input (-)"
        }
        _ if is_pipe => return Ok(None),
        _ if selection.size.is_some() => "--size is for standard input (-) or --exec",
        _ => return scanner::scan(paths, selection).map(Some),
    };
    bail!(Misuse(mistake.into()))
}
