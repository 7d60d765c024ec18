//! What the sender's threads share.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::sync::{Arc, Once, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::{Condvar, Mutex, MutexGuard};
use rcp_sys::{GroupSender, Member, RcpAddr, RcpListener};

use super::chain::{Chain, Reach};
use super::pipe::Pipe;
use super::roster::Roster;
use super::source::Source;
use super::wanted::Wanted;
use crate::addresses::host_of;
use crate::cast::control::{ControlStream, OpenStreams};
use crate::cast::protocol::{Notice, TransferId, VERSION};
use crate::cast::threads;

/// What is sent.
pub enum Payload {
    Files(Box<Source>),
    Pipe(Pipe),
}

impl Payload {
    /// What `recv --expect` goes by.
    pub fn name(&self) -> Option<&OsStr> {
        match self {
            Self::Files(source) => source.name(),
            Self::Pipe(pipe) => pipe.name.as_deref(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Gathering,
    /// The pass is going out to the group.
    Casting,
    /// Receivers fetch what they missed.
    CatchingUp,
}

pub struct Shared {
    pub transfer: TransferId,
    pub payload: Payload,
    pub group: GroupSender,
    pub streams: OpenStreams,
    /// Set at the start, if the receivers relay the pass.
    pub chain: OnceLock<Chain>,
    /// What receivers connect to, and its port.
    pub listener: RcpListener,
    pub port: u16,
    /// The port that every host is to listen at, if firewalls leave only one.
    pub held_port: Option<u16>,
    pub max_rate: Option<u64>,
    pub state: Mutex<TransferState>,
    /// Whether the listed names have been looked up.
    pub has_invited: Once,
    /// Wakes the main thread.
    pub changed: Condvar,
    /// Wakes the receivers' threads.
    pub next_phase: Condvar,
}

/// Everything that changes.
pub struct TransferState {
    pub phase: Phase,
    pub roster: Roster,
    /// The receivers that are still connected, by slot.
    pub connected: HashMap<usize, Connection>,
    pub wanted: Wanted,
    /// The data that has gone into the pass, and to single receivers.
    pub pass_bytes: u64,
    pub catch_up_bytes: u64,
    /// The same as it was encoded: every copy that the group was given, and what was fetched.
    pub group_bytes: u64,
    pub fetched_bytes: u64,
    /// The longest frame that the group has used.
    pub frame_size: usize,
    pub audience: Audience,
    /// When `--max-rate` allows the next batch that does not go to the group.
    pub next_paced: Instant,
    /// Why the whole transfer must end.
    pub fault: Option<String>,
    pub has_changed: bool,
}

impl TransferState {
    /// What to add to the failure of a receiver that could not report it itself.
    pub fn device_warning(&self, payload: &Payload, overwrites_device: bool) -> &'static str {
        let has_begun = match payload {
            // A receiver zeroes an image's holes without being sent anything.
            Payload::Files(_) => self.phase > Phase::Gathering,
            Payload::Pipe(_) => self.pass_bytes > 0,
        };
        if overwrites_device && has_begun { "; its device may be partly overwritten" } else { "" }
    }
}

/// The group's members on other hosts, as they have lately been.
#[derive(Clone, Copy, Debug, Default)]
pub struct Audience {
    /// Whether multicast has reached any.
    pub by_multicast: bool,
    pub by_unicast: usize,
}

impl Audience {
    pub fn update(&mut self, reaches: impl Iterator<Item = Reach>) {
        self.by_unicast = 0;
        for reach in reaches {
            self.by_multicast |= reach == Reach::Multicast;
            self.by_unicast += usize::from(reach == Reach::Unicast);
        }
    }

    /// How many copies of each batch the group puts on the network.
    pub fn copies(&self) -> usize {
        usize::from(self.by_multicast) + self.by_unicast
    }
}

#[derive(Clone)]
pub struct Connection {
    pub control: Arc<ControlStream>,
    /// Its address in the group, or else that of its control stream.
    pub member: RcpAddr,
    pub is_in_group: bool,
    pub overwrites_device: bool,
}

impl Shared {
    pub fn state(&self) -> MutexGuard<'_, TransferState> {
        self.state.lock()
    }

    /// Changes the state, and wakes the main thread.
    pub fn update<T>(&self, change: impl FnOnce(&mut TransferState) -> T) -> T {
        let mut state = self.state();
        state.has_changed = true;
        self.changed.notify_one();
        change(&mut state)
    }

    /// Locks the state after its next [`update`](Self::update), or after `timeout`.
    pub fn await_change(&self, timeout: Duration) -> MutexGuard<'_, TransferState> {
        let mut state = self.state();
        self.changed.wait_while_for(&mut state, |state| !state.has_changed, timeout);
        state.has_changed = false;
        state
    }

    /// Ends the whole transfer, for the first reason given.
    pub fn fail(&self, reason: String) {
        self.update(|state| _ = state.fault.get_or_insert(reason));
    }

    /// Runs `work` on a thread of its own. If it fails, so does the whole transfer.
    pub fn spawn(
        self: &Arc<Self>,
        name: &str,
        work: impl FnOnce(&Arc<Self>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let shared = Arc::clone(self);
        threads::spawn(name, move || {
            if let Err(error) = work(&shared) {
                shared.fail(format!("{error:#}"));
            }
        })
    }

    /// Whether `phase` has been reached, after waiting at most `timeout` for it.
    pub fn await_phase(&self, phase: Phase, timeout: Duration) -> bool {
        let is_early = |state: &mut TransferState| state.phase < phase;
        !self.next_phase.wait_while_for(&mut self.state(), is_early, timeout).timed_out()
    }

    /// Tells the group the port to connect to, and whether the pass is over.
    pub fn announce(&self) -> Result<()> {
        self.group.send(&self.notice().encode()?[..])?;
        Ok(())
    }

    pub fn notice(&self) -> Notice {
        let pass_is_over = self.state().phase == Phase::CatchingUp;
        Notice { version: VERSION, transfer: self.transfer, port: self.port, pass_is_over }
    }

    /// How the group reaches each of its members.
    pub fn reaches(&self) -> HashMap<RcpAddr, Reach> {
        let reach = |member: &Member| match member.by_unicast {
            false => Reach::Multicast,
            true => self.unicast_reach(member.addr),
        };
        self.group.members().iter().map(|member| (member.addr, reach(member))).collect()
    }

    /// How a receiver is reached if multicast does not reach it.
    pub fn unicast_reach(&self, addr: RcpAddr) -> Reach {
        let is_own = self.group.local_addr().is_ok_and(|own| host_of(own) == host_of(addr));
        if is_own || addr.is_local() { Reach::Local } else { Reach::Unicast }
    }

    /// Holds a batch that does not go to the group back, as `--max-rate` demands.
    pub fn pace(&self, len: usize) {
        let Some(bits_per_second) = self.max_rate else { return };
        let mut state = self.state();
        let turn = state.next_paced.max(Instant::now());
        state.next_paced =
            turn + Duration::from_secs_f64(8.0 * len as f64 / bits_per_second as f64);
        drop(state);
        thread::sleep(turn.saturating_duration_since(Instant::now()));
    }
}

/// Lets any thread tell the sender how the start of the receivers goes.
pub struct Gathering {
    pub(super) shared: Arc<Shared>,
    pub(super) max_wait: Duration,
}

impl Gathering {
    /// This slot's receiver will never connect.
    pub fn give_up_on(&self, slot: usize, reason: String) {
        self.shared.update(|state| state.roster.give_up_on(slot, reason));
    }

    /// No receiver can be started.
    pub fn fail(&self, reason: String) {
        self.shared.fail(reason);
    }

    /// `--max-wait` counts from now.
    pub fn wait_anew(&self) {
        self.shared.state().roster.wait_until(Instant::now() + self.max_wait);
    }
}
