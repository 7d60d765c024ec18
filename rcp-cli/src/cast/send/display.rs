//! What the sender shows while a transfer runs.

use std::collections::HashSet;

use parking_lot::MutexGuard;

use super::roster::ReceiverState;
use super::shared::{Phase, TransferState};
use crate::cast::progress::Progress;

const NAMES_SHOWN: usize = 5;

pub struct Display {
    progress: Progress,
    /// The slots whose failure has been shown.
    failed: HashSet<usize>,
    has_started: bool,
}

impl Display {
    pub fn new() -> Self {
        Self { progress: Progress::new(), failed: HashSet::new(), has_started: false }
    }

    /// Releases the lock before it writes, since a terminal may block.
    pub fn update(&mut self, state: MutexGuard<TransferState>) {
        let slots = state.roster.slots();
        let names = |state: ReceiverState| {
            abridged(slots.iter().filter(|it| it.state == state).map(|it| &*it.name))
        };
        let (absent, planning) = (names(ReceiverState::Absent), names(ReceiverState::Planning));
        let is_gathering = state.phase == Phase::Gathering;

        let goes_on = state.roster.busy() > 0;
        let mut notes = Vec::new();
        for (at, slot) in slots.iter().enumerate() {
            if let ReceiverState::Failed(reason) = &slot.state
                && goes_on
                && self.failed.insert(at)
            {
                notes.push(format!("going on without {}: {reason}", slot.name));
            }
        }
        if !is_gathering && !std::mem::replace(&mut self.has_started, true) {
            notes.extend(absent.iter().map(|absent| format!("starting without {absent}")));
        }
        let slowest = state.roster.slowest().map(|(name, received, wanted)| {
            let remark = if Some(received) == wanted { "syncing" } else { "slowest" };
            (received, wanted, format!("{remark}: {name}"))
        });
        drop(state);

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
