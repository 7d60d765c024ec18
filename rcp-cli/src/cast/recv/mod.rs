//! `rcp-cast recv`: waits for a sender, and takes its transfer.

mod call;
mod compare;
mod destination;
mod device;
mod exit;
mod gaps;
mod intake;
mod network;
mod stdout;
mod store;
mod tree;
mod watch;

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io::{self, BufRead, ErrorKind};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::unistd::gethostname;
use rcp_sys::{Config, GroupReceiver, RcpAddr};
use tracing::debug;

use self::call::{Call, Offer};
use self::destination::Destination;
use self::exit::Exit;
use self::intake::{Intake, Stored};
use self::network::{Attachment, is_outage};
use super::args::RecvArgs;
use super::note;
use super::protocol::{Hello, Notice, Request, TransferId, VERSION, group_name};
use crate::command::Status;
use crate::units::Size;

/// How long the sender is given to hear the result.
const FAREWELL: Duration = Duration::from_secs(2);
/// A sender goes on announcing a transfer while it serves other nodes.
const REMEMBERED_TRANSFERS: usize = 256;
/// How often a waiting service looks whether its network has come or changed.
const NETWORK_POLL: Duration = Duration::from_secs(1);

pub fn run(args: RecvArgs) -> Result<Status> {
    let destination = Destination::new(&args)?;
    let mut config = args.settings.config();
    let exit = Arc::new(Exit::new(&args));
    super::on_interrupt({
        let exit = Arc::clone(&exit);
        move || exit.now("interrupted")
    })?;
    if args.pushed_as.is_some() {
        config = config.key(serve_push(Arc::clone(&exit))?);
    }
    let mut receiver = Receiver {
        destination,
        config,
        group: args.meeting.group(),
        pushed_as: args.pushed_as,
        expected: args.expect,
        is_service: args.keep_running,
        exit,
        seen: VecDeque::new(),
        attachment: None,
    };

    let mut status = None;
    while let Some(result) = receiver.take_one(args.max_wait)? {
        match result {
            _ if !args.keep_running => return result.map(|()| Status::Success),
            Ok(()) => status = status.or(Some(Status::Success)),
            Err(error) => {
                note(format_args!("rcp-cast: {error:#}"));
                status = Some(Status::Failure);
            }
        }
    }
    let name = receiver.name()?;
    let expected = receiver.expected.as_ref();
    let transfer = expected.map(|name| format!(" with a transfer called '{}'", name.display()));
    status.with_context(|| {
        format!(
            "no sender in group '{}'{} asked for '{name}' within {}; check that both ends have the \
             same --group, key, link and network",
            receiver.group,
            transfer.unwrap_or_default(),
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

fn has_passed(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| Instant::now() >= deadline)
}

struct Receiver {
    destination: Destination,
    config: Config,
    group: String,
    pushed_as: Option<String>,
    expected: Option<OsString>,
    is_service: bool,
    exit: Arc<Exit>,
    seen: VecDeque<TransferId>,
    /// That of a service when it last joined its group.
    attachment: Option<Attachment>,
}

impl Receiver {
    /// The result of the next transfer, or `None` if none began within `max_wait`.
    fn take_one(&mut self, max_wait: Option<Duration>) -> Result<Option<Result<()>>> {
        let deadline = max_wait.map(|wait| Instant::now() + wait);
        let mut reported = String::new();
        loop {
            match self.listen(deadline) {
                Ok(None) if !has_passed(deadline) => {}
                Err(error) if self.is_service && is_outage(&error) && !has_passed(deadline) => {
                    if reported != error.to_string() {
                        reported = error.to_string();
                        note(format_args!("waiting for the network: {reported}"));
                    }
                    self.attachment = None;
                    thread::sleep(NETWORK_POLL);
                }
                result => return result,
            }
        }
    }

    fn name(&self) -> io::Result<String> {
        self.pushed_as.clone().map_or_else(|| self.config.chosen_name(), Ok)
    }

    /// Joins the group until a transfer comes, `deadline` passes, or a service's network changes.
    fn listen(&mut self, deadline: Option<Instant>) -> Result<Option<Result<()>>> {
        let attachment = self.is_service.then(|| Attachment::now(&self.config));
        if self.attachment != attachment {
            // A transfer that the change cut off may still be going on.
            self.seen.clear();
            self.attachment = attachment;
        }
        let name = self.name()?;
        // Joining anew makes the senders that were kept waiting announce themselves again.
        let group = GroupReceiver::join_with(group_name(&self.group), &self.config)?;
        if self.seen.is_empty() {
            note(format_args!("{name} is waiting in group '{}'", self.group));
        }
        while let Some((sender, notice)) = self.next_notice(&group, deadline)? {
            let hello = Hello {
                version: VERSION,
                transfer: notice.transfer,
                member_port: group.local_addr()?.port(),
                name: name.clone(),
                destination: self.destination.fingerprint(),
                overwrites_device: matches!(self.destination, Destination::Device(..)),
            };
            let expected = self.expected.as_deref();
            match Call::place(sender.with_port(notice.port), hello, expected, &self.config) {
                Ok((call, offer)) => {
                    let intake = Intake::new(&call, group, sender, notice);
                    return Ok(Some(self.take(&name, &call, intake, offer)));
                }
                Err(error) => note(format_args!("still waiting: {error:#}")),
            }
        }
        if let Some(mismatch) = group.mismatch() {
            note(mismatch);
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
            let poll = self.is_service.then_some(NETWORK_POLL);
            group.set_read_timeout(left.into_iter().chain(poll).min())?;
            let (message, origin) = match group.recv_bytes() {
                Ok(received) => received,
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock) => {
                    if self
                        .attachment
                        .as_ref()
                        .is_some_and(|it| *it != Attachment::now(&self.config))
                    {
                        return Ok(None);
                    }
                    continue;
                }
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

    /// Takes the transfer, and tells the sender how it went.
    fn take(&self, name: &str, call: &Call, intake: Intake, offer: Offer) -> Result<()> {
        let node = format!("{name} on {}", gethostname()?.to_string_lossy());
        *self.exit.line.lock() = Some(call.line());
        let half_written = &self.exit.half_written;
        let store = || match offer {
            Offer::Files(encoded) => {
                self.destination.take_files(call, intake, encoded, &node, half_written)
            }
            Offer::Pipe(end) => self.destination.take_pipe(intake, end, half_written),
        };
        let result = match self.destination {
            // Its reader may have stopped. A disk comes back, and a service must outlive a sender.
            Destination::Stdout => self.exit.watching(call, store),
            Destination::Folder(..) | Destination::Device(..) => store(),
        };
        let result = result.map_err(|error| self.exit.explain(error));
        let last = match &result {
            Ok(stored) => Request::Done(stored.remarks.clone()),
            Err(error) => Request::Failed(format!("{error:#}")),
        };
        // From here on the result stands, and an interruption has to wait for it.
        let mut line = self.exit.line.lock();
        call.end(&last, Instant::now() + FAREWELL);
        *line = None;
        let Stored { bytes, remarks } = result?;
        remarks.iter().for_each(note);
        let shown = self.destination.shown().display();
        note(format_args!("received {} into {shown}", Size(bytes)));
        Ok(())
    }
}
