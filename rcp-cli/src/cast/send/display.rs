//! What the sender shows while a transfer runs.

use std::collections::HashSet;

use parking_lot::MutexGuard;

use super::roster::State;
use super::shared::{Board, Phase};
use crate::cast::progress::Progress;

const NAMES_SHOWN: usize = 5;

pub struct Display {
    progress: Progress,
    /// The seats whose failure has been shown.
    failed: HashSet<usize>,
    has_started: bool,
}

impl Display {
    pub fn new() -> Self {
        Self { progress: Progress::new(), failed: HashSet::new(), has_started: false }
    }

    /// Lets go of the board before it writes, since a terminal may block.
    pub fn update(&mut self, board: MutexGuard<Board>) {
        let seats = board.roster.seats();
        let names = |state: State| {
            abridged(seats.iter().filter(|it| it.state == state).map(|it| &*it.name))
        };
        let (absent, planning) = (names(State::Absent), names(State::Planning));
        let is_gathering = board.phase == Phase::Gathering;

        let goes_on = board.roster.busy() > 0;
        let mut notes = Vec::new();
        for (at, seat) in seats.iter().enumerate() {
            if let State::Failed(reason) = &seat.state
                && goes_on
                && self.failed.insert(at)
            {
                notes.push(format!("going on without {}: {reason}", seat.name));
            }
        }
        if !is_gathering && !std::mem::replace(&mut self.has_started, true) {
            notes.extend(absent.iter().map(|absent| format!("starting without {absent}")));
        }
        let slowest = board.roster.slowest().map(|(name, received, wanted)| {
            let remark = if Some(received) == wanted { "syncing" } else { "slowest" };
            (received, wanted, format!("{remark}: {name}"))
        });
        drop(board);

        notes.iter().for_each(|note| self.progress.note(note));
        match (slowest.filter(|_| !is_gathering), absent.filter(|_| is_gathering), planning) {
            (Some((received, wanted, remark)), _, _) => {
                self.progress.moving(received, wanted, &remark)
            }
            (_, Some(absent), _) => self.progress.waiting(&format!("waiting for {absent}")),
            (_, _, Some(planning)) => {
                self.progress.waiting(&format!("comparing files on {planning}"))
            }
            _ => {}
        }
    }
}

/// The first few names and a count of the others, unless there are none.
pub fn abridged<'a>(mut names: impl Iterator<Item = &'a str>) -> Option<String> {
    let shown = names.by_ref().take(NAMES_SHOWN).collect::<Vec<_>>().join(", ");
    match names.count() {
        0 => Some(shown).filter(|shown| !shown.is_empty()),
        others => Some(format!("{shown} and {others} more")),
    }
}
