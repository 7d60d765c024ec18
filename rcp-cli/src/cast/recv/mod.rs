//! `rcp-cast recv`: waits for a sender, and takes its transfer.

mod call;
mod compare;
mod device;
mod intake;
mod stdout;
mod store;
mod tree;

use std::collections::VecDeque;
use std::io::{self, BufRead, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fs, process};

use anyhow::{Context, Error, Result, anyhow, bail};
use nix::unistd::gethostname;
use parking_lot::Mutex;
use rcp_sys::{Config, GroupReceiver, RcpAddr};
use tracing::debug;

use self::call::{Call, Offer};
use self::compare::Comparison;
use self::device::Device;
use self::intake::Intake;
use self::stdout::Stdout;
use self::tree::Tree;
use super::args::{Privileges, RecvArgs};
use super::line::Line;
use super::manifest::{Content, Manifest};
use super::pieces::Layout;
use super::protocol::{Hello, Notice, Request, TransferId, VERSION, group_name};
use crate::command::{Misuse, Status};
use crate::output::{self, printable};
use crate::units::Size;

/// How long the sender is given to hear the result.
const FAREWELL: Duration = Duration::from_secs(2);
const HASTY_FAREWELL: Duration = Duration::from_millis(300);
/// A sender goes on announcing a transfer while it serves other nodes.
const REMEMBERED_TRANSFERS: usize = 256;

pub fn run(args: RecvArgs) -> Result<Status> {
    let destination = Destination::new(&args)?;
    let mut config = args.settings.config();
    let exit = Arc::new(Exit {
        device: args.device.clone(),
        is_service: args.keep_running,
        ..Exit::default()
    });
    super::on_interrupt({
        let exit = Arc::clone(&exit);
        move || exit.now("interrupted")
    })?;
    if args.pushed_as.is_some() {
        config = config.key(serve_push(Arc::clone(&exit))?);
    }
    let host = gethostname()?.to_string_lossy().into_owned();
    let name = args.pushed_as.clone().map_or_else(|| config.chosen_name(), Ok)?;
    let group = args.meeting.group();
    let mut receiver =
        Receiver { destination, config, group, host, name, exit, seen: VecDeque::new() };

    let mut status = None;
    while let Some(result) = receiver.take_one(args.max_wait)? {
        match result {
            _ if !args.keep_running => return result.map(|()| Status::Success),
            Ok(()) => status = status.or(Some(Status::Success)),
            Err(error) => {
                output::note(printable(&format!("rcp-cast: {error:#}")));
                status = Some(Status::Failure);
            }
        }
    }
    status.with_context(|| {
        format!(
            "no sender in group '{}' asked for '{}' within {}; check that both ends have the \
             same --group, key, link and network",
            receiver.group,
            receiver.name,
            humantime::format_duration(args.max_wait.unwrap_or_default())
        )
    })
}

/// Reads the key that `push` sends, and arranges to end when `push` does.
fn serve_push(exit: Arc<Exit>) -> Result<rcp_sys::Key> {
    let mut text = zeroize::Zeroizing::new(String::new());
    io::stdin().lock().read_line(&mut text)?;
    let key =
        text.parse().context("no key came on standard input; is the remote shell run with -n?")?;
    super::spawn("push", move || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        exit.now("rcp-cast push has ended");
    })?;
    Ok(key)
}

enum Destination {
    Folder(PathBuf, Privileges),
    Device(PathBuf),
    Stdout,
}

impl Destination {
    /// Finds the mistakes that need no sender to show.
    fn new(args: &RecvArgs) -> Result<Self> {
        let Some(dir) = &args.dir else {
            let device = args.device.clone().unwrap_or_default();
            return Device::check_path(&device).map(|()| Self::Device(device));
        };
        if dir == Path::new("-") {
            if args.keep_running {
                bail!(Misuse(
                    "--keep-running would run transfers together on standard output".into()
                ));
            }
            return Ok(Self::Stdout);
        }
        if args.privileges.owners && !nix::unistd::Uid::effective().is_root() {
            bail!("only root can keep owners; leave out --owners, or run the receiver as root");
        }
        if dir.exists() && !dir.is_dir() {
            bail!(
                "{} is not a folder; to overwrite a device or image, use --device",
                dir.display()
            );
        }
        fs::create_dir_all(dir).with_context(|| format!("cannot create {}", dir.display()))?;
        Ok(Self::Folder(std::path::absolute(dir)?.components().collect(), args.privileges))
    }

    fn shown(&self) -> &Path {
        match self {
            Self::Folder(path, _) | Self::Device(path) => path,
            Self::Stdout => Path::new("standard output"),
        }
    }
}

/// What is needed to end the process from another thread. What is on disk needs no care: it is
/// always fit to resume from.
#[derive(Default)]
struct Exit {
    line: Mutex<Option<Arc<Line>>>,
    device: Option<PathBuf>,
    half_written: AtomicBool,
    is_service: bool,
}

impl Exit {
    fn now(&self, reason: &str) {
        // Holding the lock keeps the main thread from reporting the broken line as well.
        let line = self.line.lock();
        if self.is_service && line.is_none() {
            process::exit(Status::Success as i32);
        }
        let reason = self.explain(anyhow!("{reason}")).to_string();
        if let Some(line) = &*line {
            let deadline = Instant::now() + HASTY_FAREWELL;
            line.say_last(&Request::Failed(reason.clone()), deadline);
            line.hang_up(deadline);
        }
        output::note(printable(&format!("rcp-cast: {reason}")));
        process::exit(Status::Failure as i32);
    }

    fn explain(&self, error: Error) -> Error {
        match self.device.as_ref().filter(|_| self.half_written.load(Ordering::SeqCst)) {
            Some(device) => anyhow!("{error:#}; {} is partly overwritten", device.display()),
            None => error,
        }
    }
}

struct Receiver {
    destination: Destination,
    config: Config,
    group: String,
    host: String,
    name: String,
    exit: Arc<Exit>,
    seen: VecDeque<TransferId>,
}

impl Receiver {
    /// The result of the next transfer, or `None` if none began within `max_wait`.
    fn take_one(&mut self, max_wait: Option<Duration>) -> Result<Option<Result<()>>> {
        let deadline = max_wait.map(|wait| Instant::now() + wait);
        // Joining anew makes the senders that were kept waiting announce themselves again.
        let group = GroupReceiver::join_with(group_name(&self.group), &self.config)?;
        if self.seen.is_empty() {
            output::note(printable(&format!("{} is waiting in group '{}'", self.name, self.group)));
        }
        while let Some((sender, notice)) = self.next_notice(&group, deadline)? {
            let hello = Hello {
                version: VERSION,
                transfer: notice.transfer,
                member_port: group.local_addr()?.port(),
                name: self.name.clone(),
                destination: self.fingerprint(),
                overwrites_device: matches!(self.destination, Destination::Device(_)),
            };
            match Call::place(sender.with_port(notice.port), hello, &self.config) {
                Ok((call, offer)) => {
                    let intake = Intake::new(&call, group, sender, notice);
                    return Ok(Some(self.take(&call, intake, offer)));
                }
                Err(error) => output::note(printable(&format!("still waiting: {error:#}"))),
            }
        }
        if let Some(mismatch) = group.mismatch() {
            output::note(printable(&mismatch.to_string()));
        }
        Ok(None)
    }

    fn next_notice(
        &mut self,
        group: &GroupReceiver,
        deadline: Option<Instant>,
    ) -> Result<Option<(RcpAddr, Notice)>> {
        loop {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left == Some(Duration::ZERO) {
                return Ok(None);
            }
            group.set_read_timeout(left)?;
            let (message, origin) = match group.recv_bytes() {
                Ok(received) => received,
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock) => continue,
                Err(error) if intake::lost_sender(&error).is_some() => {
                    debug!("while waiting: {error}");
                    continue;
                }
                Err(error) => return Err(error.into()),
            };
            if let Some(notice) = Notice::decode(&message)
                && !self.seen.contains(&notice.transfer)
            {
                self.seen.truncate(REMEMBERED_TRANSFERS);
                self.seen.push_front(notice.transfer);
                return Ok(Some((origin.sender, notice)));
            }
        }
    }

    fn fingerprint(&self) -> [u8; 32] {
        // Two receivers' standard outputs are never the same place.
        let process = matches!(self.destination, Destination::Stdout).then(process::id);
        blake3::hash(format!("{:?} {process:?}", self.destination.shown()).as_bytes()).into()
    }

    /// Takes the transfer, and tells the sender how it went.
    fn take(&self, call: &Call, intake: Intake, offer: Offer) -> Result<()> {
        *self.exit.line.lock() = Some(call.line());
        let result = match offer {
            Offer::Files(encoded) => self.take_files(call, intake, encoded),
            Offer::Pipe => self.take_pipe(intake),
        };
        let result = result.map_err(|error| self.exit.explain(error));
        let last = match &result {
            Ok((_, remarks)) => Request::Done(remarks.clone()),
            Err(error) => Request::Failed(format!("{error:#}")),
        };
        // From here on the result stands, and an interruption has to wait for it.
        let mut line = self.exit.line.lock();
        call.end(&last, Instant::now() + FAREWELL);
        *line = None;
        let (bytes, remarks) = result?;
        remarks.iter().for_each(output::note);
        let shown = self.destination.shown().display();
        output::note(printable(&format!("received {} into {shown}", Size(bytes))));
        Ok(())
    }

    fn take_files(
        &self,
        call: &Call,
        intake: Intake,
        encoded: Vec<u8>,
    ) -> Result<(u64, Vec<String>)> {
        let manifest = Manifest::decode(&encoded).context("the sender's manifest is refused")?;
        drop(encoded);
        let layout = Layout::of(&manifest)?;
        let comparison = Comparison { layout: &layout, judge: call };
        match &self.destination {
            Destination::Folder(dir, privileges) => {
                let node = format!("{} on {}", self.name, self.host);
                let (mut tree, lacking) =
                    Tree::plan(dir, &node, &manifest, *privileges, comparison)?;
                intake.files(&layout, lacking, &mut tree)
            }
            Destination::Device(path) => {
                let image = self.only_file(&manifest)?;
                let mut device = Device::open(path, Some(image), &self.exit.half_written)?;
                intake.files(&layout, device.lacking(comparison)?, &mut device)
            }
            Destination::Stdout => {
                let mut stdout = Stdout::open(self.only_file(&manifest)?.size)?;
                intake.files(&layout, !layout.no_pieces(), &mut stdout)
            }
        }
    }

    fn take_pipe(&self, intake: Intake) -> Result<(u64, Vec<String>)> {
        match &self.destination {
            Destination::Folder(..) => {
                bail!("a pipe has no name to store it under; receive it with - or --device")
            }
            Destination::Device(path) => {
                intake.pipe(&mut Device::open(path, None, &self.exit.half_written)?)
            }
            Destination::Stdout => intake.pipe(&mut Stdout::open(0)?),
        }
    }

    fn only_file<'a>(&self, manifest: &'a Manifest) -> Result<&'a Content> {
        let shown = self.destination.shown().display();
        manifest
            .only_file()
            .with_context(|| format!("{shown} takes one file, not several or a tree"))
    }
}
