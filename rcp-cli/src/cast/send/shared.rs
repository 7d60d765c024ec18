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
use crate::cast::line::Line;
use crate::cast::pieces::PieceSet;
use crate::cast::protocol::{Notice, TransferId, VERSION};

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
    /// Where receivers call.
    pub port: u16,
    pub max_rate: Option<u64>,
    pub board: Mutex<Board>,
    /// Whether the listed names have been looked up.
    pub has_invited: Once,
    /// Wakes the main thread.
    pub news: Condvar,
    /// Wakes the receivers' threads.
    pub next_phase: Condvar,
}

/// Everything that changes.
pub struct Board {
    pub phase: Phase,
    pub roster: Roster,
    /// By seat, the receivers that have not hung up.
    pub connected: HashMap<usize, Connection>,
    /// The pieces that some receiver has asked for.
    pub wanted: PieceSet,
    pub multicast_bytes: u64,
    pub catch_up_bytes: u64,
    /// When `--max-rate` allows the next batch of catching up.
    pub next_catch_up: Instant,
    /// Why the whole transfer must end.
    pub fault: Option<String>,
    pub has_news: bool,
}

impl Board {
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
    pub line: Arc<Line>,
    /// Its address in the group.
    pub member: RcpAddr,
    pub overwrites_device: bool,
}

impl Shared {
    pub fn board(&self) -> MutexGuard<'_, Board> {
        self.board.lock()
    }

    /// Changes the board in a way that the main thread should see at once.
    pub fn post<T>(&self, change: impl FnOnce(&mut Board) -> T) -> T {
        let mut board = self.board();
        board.has_news = true;
        self.news.notify_one();
        change(&mut board)
    }

    /// The board, as soon as something is posted or `patience` is up.
    pub fn await_news(&self, patience: Duration) -> MutexGuard<'_, Board> {
        let mut board = self.board();
        self.news.wait_while_for(&mut board, |board| !board.has_news, patience);
        board.has_news = false;
        board
    }

    /// Ends the whole transfer, for the first reason given.
    pub fn fail(&self, reason: String) {
        self.post(|board| _ = board.fault.get_or_insert(reason));
    }

    /// Runs `work` on a thread of its own. If it fails, so does the whole transfer.
    pub fn spawn(
        self: &Arc<Self>,
        name: &str,
        work: impl FnOnce(&Arc<Self>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let shared = Arc::clone(self);
        crate::cast::spawn(name, move || {
            if let Err(error) = work(&shared) {
                shared.fail(format!("{error:#}"));
            }
        })
    }

    /// Whether `phase` has been reached, after waiting at most `patience` for it.
    pub fn await_phase(&self, phase: Phase, patience: Duration) -> bool {
        let is_early = |board: &mut Board| board.phase < phase;
        !self.next_phase.wait_while_for(&mut self.board(), is_early, patience).timed_out()
    }

    /// Tells the group where to call, and whether the pass is over.
    pub fn announce(&self) -> Result<()> {
        let pass_is_over = self.board().phase == Phase::CatchingUp;
        let notice =
            Notice { version: VERSION, transfer: self.transfer, port: self.port, pass_is_over };
        self.group.send(&notice.encode()?[..])?;
        Ok(())
    }

    /// Counts a batch for a single receiver, and holds it back as `--max-rate` demands.
    pub fn pace_catch_up(&self, bytes: u64) {
        let mut board = self.board();
        board.catch_up_bytes += bytes;
        let Some(bits_per_second) = self.max_rate else { return };
        let turn = board.next_catch_up.max(Instant::now());
        board.next_catch_up =
            turn + Duration::from_secs_f64(8.0 * bytes as f64 / bits_per_second as f64);
        drop(board);
        thread::sleep(turn.saturating_duration_since(Instant::now()));
    }
}
