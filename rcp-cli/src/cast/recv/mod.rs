//! `rcp-cast recv`: waits for a sender, and takes its transfer.

mod compare;
mod delta;
mod destination;
mod device;
mod download;
mod exit;
pub(super) mod gaps;
mod network;
mod pushed;
mod relay;
mod stdout;
pub(super) mod store;
mod tree;
mod upstream;
mod watch;

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, anyhow};
use nix::unistd::gethostname;
use rcp_sys::{Config, GroupReceiver, RcpAddr};
use tracing::debug;

use self::destination::{Destination, Outcome};
use self::download::{Download, Stored};
use self::exit::Exit;
use self::network::{NetworkState, is_outage};
use self::upstream::{Offer, Upstream};
use super::args::RecvArgs;
use super::protocol::{
    Hello, Invitation, Notice, Request, TransferId, VERSION, group_name, unreachable_remedy,
};
use crate::cast::threads;
use crate::command::Status;
use crate::output::note_escaped;
use crate::units::Size;

/// How long to wait for the sender to receive the result.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// A sender goes on announcing a transfer while it serves other nodes.
const REMEMBERED_TRANSFERS: usize = 256;
/// How long a receiver that `push` has started waits in the group, before it calls the sender.
const GROUP_TIMEOUT: Duration = Duration::from_secs(2);
/// How often a waiting service looks whether its network has come or changed.
const NETWORK_POLL: Duration = Duration::from_secs(1);

pub fn run(args: RecvArgs) -> Result<Status> {
    if let Some(dir) = &args.pushed_in {
        env::set_current_dir(dir).with_context(|| format!("cannot enter {}", dir.display()))?;
    }
    let destination = Destination::new(&args)?;
    let mut config = args.settings.config();
    let exit = Arc::new(Exit::new(&args));
    threads::on_interrupt({
        let exit = Arc::clone(&exit);
        move || exit.now("interrupted")
    })?;
    let mut invitation = None;
    if args.pushed_as.is_some() {
        let (key, invited) = pushed::serve(Arc::clone(&exit))?;
        (config, invitation) = (config.key(key), Some(invited));
    }
    let mut receiver = Receiver {
        destination,
        config,
        group: args.group.name(),
        pushed_as: args.pushed_as,
        expected: args.expect,
        is_service: args.keep_running,
        exit,
        seen: VecDeque::new(),
        network: None,
    };
    if let Some(invitation) = invitation {
        return receiver.take_pushed(&invitation).map(status_of);
    }

    let mut status = None;
    while let Some(result) = receiver.take_one(args.max_wait)? {
        match result {
            Ok(Outcome::DryRun) => {}
            _ if !args.keep_running => return result.map(status_of),
            Ok(Outcome::Incomplete) if status != Some(Status::Failure) => {
                status = Some(Status::Partial);
            }
            Ok(_) => status = status.or(Some(Status::Success)),
            Err(error) => {
                note_escaped(format_args!("rcp-cast: {error:#}"));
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

fn status_of(outcome: Outcome) -> Status {
    match outcome {
        Outcome::Complete | Outcome::DryRun => Status::Success,
        Outcome::Incomplete => Status::Partial,
    }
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
    /// With `--keep-running`, the state of the network when the group was last joined.
    network: Option<NetworkState>,
}

impl Receiver {
    /// The result of the next transfer, or `None` if none began within `max_wait`.
    fn take_one(&mut self, max_wait: Option<Duration>) -> Result<Option<Result<Outcome>>> {
        let deadline = max_wait.map(|wait| Instant::now() + wait);
        let mut reported = String::new();
        loop {
            match self.listen(deadline) {
                Ok(None) if !has_passed(deadline) => {}
                Err(error) if self.is_service && is_outage(&error) && !has_passed(deadline) => {
                    if reported != error.to_string() {
                        reported = error.to_string();
                        note_escaped(format_args!("waiting for the network: {reported}"));
                    }
                    self.network = None;
                    thread::sleep(NETWORK_POLL);
                }
                result => return result,
            }
        }
    }

    /// Takes the transfer of `push`, in the group if that can be had, since it may bring multicast.
    fn take_pushed(&mut self, invitation: &Invitation) -> Result<Outcome> {
        let Invitation { notice, address, held_port } = invitation;
        let in_group = |this: &mut Self| match held_port {
            Some(_) => Ok(None),
            None => this.listen(Some(Instant::now() + GROUP_TIMEOUT)),
        };
        if let Some(result) = in_group(self)? {
            return result;
        }
        match self.answer(address.parse()?, *notice, &mut None) {
            Ok(result) => result,
            Err(error) if error.is::<io::Error>() => in_group(self)?
                .unwrap_or_else(|| Err(anyhow!("{error:#}; {}", unreachable_remedy(*held_port)))),
            Err(error) => Err(error),
        }
    }

    fn name(&self) -> io::Result<String> {
        self.pushed_as.clone().map_or_else(|| self.config.chosen_name(), Ok)
    }

    /// Joins the group until a transfer comes, `deadline` passes, or a service's network changes.
    fn listen(&mut self, deadline: Option<Instant>) -> Result<Option<Result<Outcome>>> {
        let network = self.is_service.then(|| NetworkState::now(&self.config));
        if self.network != network {
            // A transfer that the change cut off may still be going on.
            self.seen.clear();
            self.network = network;
        }
        let name = self.name()?;
        // Joining anew makes the senders that were kept waiting announce themselves again.
        let group = GroupReceiver::join_with(group_name(&self.group), &self.config)?;
        if self.seen.is_empty() {
            note_escaped(format_args!("{name} is waiting in group '{}'", self.group));
        }
        let (mut is_new, mut group) = (true, Some(group));
        while let Some(member) = &group {
            let Some((sender, notice)) = self.next_notice(member, deadline, is_new)? else {
                member.mismatch().inspect(|mismatch| note_escaped(mismatch));
                break;
            };
            is_new = false;
            match self.answer(sender, notice, &mut group) {
                Ok(result) => return Ok(Some(result)),
                Err(error) => note_escaped(format_args!("still waiting: {error:#}")),
            }
        }
        Ok(None)
    }

    /// Asks a sender for its transfer. Once admitted, it takes the group, and returns the result.
    fn answer(
        &self,
        sender: RcpAddr,
        notice: Notice,
        group: &mut Option<GroupReceiver>,
    ) -> Result<Result<Outcome>> {
        let name = self.name()?;
        let member = group.as_ref().map(GroupReceiver::local_addr).transpose()?;
        let hello = Hello {
            version: VERSION,
            transfer: notice.transfer,
            member_port: member.map_or(0, |member| member.port()),
            name: name.clone(),
            destination: self.destination.fingerprint(),
            overwrites_device: matches!(self.destination, Destination::Device(..)),
        };
        let (listener, expected) = (sender.with_port(notice.port), self.expected.as_deref());
        let (upstream, offer) = Upstream::connect(listener, hello, expected, &self.config)?;
        let download = Download::new(&upstream, group.take(), sender, notice);
        Ok(self.take(&name, &upstream, download, offer))
    }

    /// A member that `is_new` and is dropped has been taken for its former self, and joins again.
    fn next_notice(
        &mut self,
        group: &GroupReceiver,
        deadline: Option<Instant>,
        is_new: bool,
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
                        .network
                        .as_ref()
                        .is_some_and(|it| *it != NetworkState::now(&self.config))
                    {
                        return Ok(None);
                    }
                    continue;
                }
                Err(error) if download::lost_sender(&error).is_some() => {
                    debug!("while waiting: {error}");
                    if is_new {
                        group.rejoin()?;
                    }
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
    fn take(
        &self,
        name: &str,
        upstream: &Upstream,
        download: Download,
        offer: Offer,
    ) -> Result<Outcome> {
        let node = format!("{name} on {}", gethostname()?.to_string_lossy());
        *self.exit.control.lock() = Some(upstream.control());
        let half_written = &self.exit.half_written;
        let store = || match offer {
            Offer::Files(encoded) => {
                self.destination.take_files(upstream, download, encoded, &node, half_written)
            }
            Offer::Pipe(end) => {
                Ok((self.destination.take_pipe(download, end, half_written)?, Outcome::Complete))
            }
        };
        let result = match self.destination {
            // A write to a pipe can block for ever, so a thread exits if the sender goes. Writes to
            // a disk end by themselves, and a service must outlive its sender.
            Destination::Stdout => self.exit.watching(upstream, store),
            Destination::Folder { .. } | Destination::Device(..) => store(),
        };
        let result = result.map_err(|error| self.exit.explain(error));
        let last = match &result {
            Ok((stored, _)) => Request::Done(stored.remarks.clone()),
            Err(error) => Request::Failed(format!("{error:#}")),
        };
        // From here on the result stands, and an interruption has to wait for it.
        let mut control = self.exit.control.lock();
        upstream.end(&last, Instant::now() + CLOSE_TIMEOUT);
        *control = None;
        let (Stored { bytes, remarks }, outcome) = result?;
        remarks.iter().for_each(note_escaped);
        let shown = self.destination.shown().display();
        note_escaped(match outcome {
            Outcome::DryRun => format!("told a dry run what it would delete in {shown}"),
            _ => format!("received {} into {shown}", Size(bytes)),
        });
        Ok(outcome)
    }
}
