//! What the sender's threads share.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::sync::{Arc, Once};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::{Condvar, Mutex, MutexGuard};
use rcp_sys::{GroupSender, RcpAddr};

use super::pipe::Pipe;
use super::roster::Roster;
use super::source::Source;
use crate::cast::control::ControlStream;
use crate::cast::pieces::PieceSet;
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
    /// The port that receivers connect to.
    pub port: u16,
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
    /// The pieces that some receiver has asked for.
    pub wanted: PieceSet,
    pub multicast_bytes: u64,
    pub catch_up_bytes: u64,
    /// When `--max-rate` allows the next batch of catching up.
    pub next_catch_up: Instant,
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
            Payload::Pipe(_) => self.multicast_bytes > 0,
        };
        if overwrites_device && has_begun { "; its device may be partly overwritten" } else { "" }
    }
}

#[derive(Clone)]
pub struct Connection {
    pub control: Arc<ControlStream>,
    /// Its address in the group.
    pub member: RcpAddr,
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
        let pass_is_over = self.state().phase == Phase::CatchingUp;
        let notice =
            Notice { version: VERSION, transfer: self.transfer, port: self.port, pass_is_over };
        self.group.send(&notice.encode()?[..])?;
        Ok(())
    }

    /// Counts a batch for a single receiver, and holds it back as `--max-rate` demands.
    pub fn pace_catch_up(&self, bytes: u64) {
        let mut state = self.state();
        state.catch_up_bytes += bytes;
        let Some(bits_per_second) = self.max_rate else { return };
        let turn = state.next_catch_up.max(Instant::now());
        state.next_catch_up =
            turn + Duration::from_secs_f64(8.0 * bytes as f64 / bits_per_second as f64);
        drop(state);
        thread::sleep(turn.saturating_duration_since(Instant::now()));
    }
}
