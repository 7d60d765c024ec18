//! The latest bytes of the pass, which threads add to and read at their own places.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::{Condvar, Mutex, MutexGuard};

pub struct Log {
    /// It keeps at least this much, unless it is told that less will do.
    history: u64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each with its offset in the pass.
    parts: VecDeque<(u64, Bytes)>,
    marks: Marks,
    is_closed: bool,
    waiters: Vec<Waiter>,
}

/// A thread that is woken only for what it waits for, since wake-ups are most of a relay's work.
struct Waiter {
    is_ready: Box<dyn Fn(Marks) -> bool + Send>,
    woken: Arc<Condvar>,
}

impl State {
    fn wake(&self) {
        let ready = self.waiters.iter().filter(|it| self.is_closed || (it.is_ready)(self.marks));
        ready.for_each(|it| _ = it.woken.notify_one());
    }

    fn drop_before(&mut self, offset: u64) {
        while let Some(&(next, _)) = self.parts.get(1).filter(|(next, _)| *next <= offset) {
            self.parts.pop_front();
            self.marks.start = next;
        }
    }
}

/// Offsets in the pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marks {
    pub start: u64,
    /// How far its owner has dealt with it.
    pub consumed: u64,
    /// How far any reader has come.
    pub read: u64,
    pub end: u64,
}

impl Log {
    pub fn new(history: u64) -> Self {
        Self { history, state: Mutex::default() }
    }

    pub fn history(&self) -> u64 {
        self.history
    }

    pub fn marks(&self) -> Marks {
        self.state.lock().marks
    }

    /// Waits until `is_ready`, and returns whether it is. It is not once the log is closed.
    pub fn wait(
        &self,
        timeout: Option<Duration>,
        is_ready: impl Fn(Marks) -> bool + Copy + Send + 'static,
    ) -> bool {
        let state = self.lock_when(timeout, is_ready);
        !state.is_closed && is_ready(state.marks)
    }

    /// Adds what is new of the bytes from `offset` on. Returns false if there would be a gap.
    pub fn append(&self, offset: u64, bytes: &Bytes) -> bool {
        self.change(|state| {
            let Some(known) = state.marks.end.checked_sub(offset) else { return false };
            if known < bytes.len() as u64 {
                state.parts.push_back((state.marks.end, bytes.slice(known as usize..)));
                state.marks.end = offset + bytes.len() as u64;
            }
            state.drop_before(state.marks.end.saturating_sub(self.history));
            true
        })
    }

    /// Waits for some bytes from `offset` on. There are none if they are gone, or the log is closed.
    pub fn read(&self, offset: u64) -> Option<Bytes> {
        let mut state = self.lock_when(None, move |marks: Marks| offset < marks.end);
        let after = state.parts.partition_point(|&(start, _)| start <= offset);
        let (start, part) = state.parts.get(after.checked_sub(1)?).filter(|_| !state.is_closed)?;
        let bytes = part.slice((offset - start) as usize..);
        state.marks.read = state.marks.read.max(offset + bytes.len() as u64);
        state.wake();
        Some(bytes)
    }

    /// Lets go of what lies before `offset`, so that its memory serves again.
    pub fn keep_from(&self, offset: u64) {
        let mut state = self.state.lock();
        let offset = offset.min(state.marks.consumed);
        state.drop_before(offset);
    }

    pub fn set_consumed(&self, offset: u64) {
        self.change(|state| state.marks.consumed = offset.max(state.marks.start));
    }

    /// Forgets everything, and goes on from `offset`.
    pub fn restart(&self, offset: u64) {
        self.change(|state| {
            state.parts.clear();
            state.marks = Marks { start: offset, consumed: offset, read: offset, end: offset };
        });
    }

    /// Ends every wait.
    pub fn close(&self) {
        self.change(|state| state.is_closed = true);
    }

    pub fn is_closed(&self) -> bool {
        self.state.lock().is_closed
    }

    fn lock_when(
        &self,
        timeout: Option<Duration>,
        is_ready: impl Fn(Marks) -> bool + Copy + Send + 'static,
    ) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        let waits = |it: &mut State| !it.is_closed && !is_ready(it.marks);
        if waits(&mut state) {
            let woken = Arc::new(Condvar::new());
            state.waiters.push(Waiter { is_ready: Box::new(is_ready), woken: Arc::clone(&woken) });
            woken.wait_while_for(&mut state, waits, timeout.unwrap_or(Duration::MAX));
            state.waiters.retain(|it| !Arc::ptr_eq(&it.woken, &woken));
        }
        state
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        state.wake();
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlaps_are_joined_gaps_are_refused_and_old_bytes_go() {
        let log = Log::new(4);
        let parts = [(0, "abc"), (1, "bcde"), (6, "g"), (0, "ab"), (5, "fg")];
        let taken = parts.map(|(offset, text)| log.append(offset, &Bytes::from(text)));
        assert_eq!(taken, [true, true, false, true, true]);
        let read = [2, 3, 4, 6].map(|offset| log.read(offset));
        assert_eq!(read, [None, Some("de".into()), Some("e".into()), Some("g".into())]);
        log.close();
        assert_eq!(log.read(7), None);
    }
}
