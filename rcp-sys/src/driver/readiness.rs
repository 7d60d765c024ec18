//! What makes a socket's descriptor readable and writable, for `poll` and `epoll`.
//!
//! It is readable while there is something to receive, and writable unless a send would wait. A
//! *notice* that a call which failed with `WouldBlock` is worth repeating makes it both. Only that
//! same call withdraws its notice, so a send to one peer never hides the news about another.

use std::fmt::Debug;
use std::sync::Arc;

use foldhash::HashMap;
use rcp_core::{Nanos, Time};

use crate::worker::Interest;

/// A program may give a send up, and its level-triggered `poll` must not return at once for ever.
/// So a notice lapses when it has outlasted both this many further failed calls and this time.
const LAPSE_CALLS: u32 = 1000;
const LAPSE_TIME: Nanos = Nanos::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Age {
    Fresh,
    /// It lapses at the next sweep.
    Stale,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Read,
    Write,
}

/// A descriptor that is ready when it is told to be. At first it is writable and not readable.
pub(crate) trait Signal: Debug + Send + Sync {
    /// It is told only of changes.
    fn set(&self, direction: Direction, is_ready: bool);
}

/// A descriptor, and what it shows.
#[derive(Debug)]
struct Attached {
    signal: Arc<dyn Signal>,
    /// By direction.
    shown: [bool; 2],
    /// What a send needs, where that is the same for every send.
    room: Option<Interest>,
    has_room: bool,
    has_input: bool,
    /// For programs that poll for reading only.
    are_notices_readable: bool,
}

impl Attached {
    /// News makes a new edge even if the descriptor is ready already, for an edge-triggered `epoll`.
    fn show(&mut self, direction: Direction, is_ready: bool, is_news: bool) {
        let was_ready = std::mem::replace(&mut self.shown[direction as usize], is_ready);
        if was_ready && (is_news || !is_ready) {
            self.signal.set(direction, false);
        }
        if is_ready && (is_news || !was_ready) {
            self.signal.set(direction, true);
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Readiness {
    /// Made only when the application asks for the descriptor.
    attached: Option<Box<Attached>>,
    /// The application has read a stream's end of file.
    has_input_ended: bool,
    /// The latest call that may be given notice has failed.
    is_blocked: bool,
    /// What the failed calls wait for.
    pending: Vec<Interest>,
    notices: HashMap<Interest, Age>,
    failed_calls: u32,
    last_sweep: Time,
}

impl Readiness {
    /// Whether there is anything to keep up to date.
    pub fn is_in_use(&self) -> bool {
        self.attached.is_some() || !self.pending.is_empty() || !self.notices.is_empty()
    }

    pub fn has_descriptor(&self) -> bool {
        self.attached.is_some()
    }

    /// An [`update`](Self::update) must follow.
    pub fn attach(&mut self, signal: Arc<dyn Signal>, room: Option<Interest>) {
        self.attached = Some(Box::new(Attached {
            signal,
            shown: [false, true],
            room,
            has_room: true,
            has_input: false,
            are_notices_readable: true,
        }));
    }

    /// From now on only input makes the descriptor readable.
    #[cfg(feature = "mio")]
    pub fn separate_directions(&mut self) {
        if let Some(attached) = &mut self.attached {
            attached.are_notices_readable = false;
        }
        self.show();
    }

    /// A program that polls for reading only must go on polling a half-closed stream for its
    /// notices. So an end of file that has been read no longer counts as input.
    pub fn on_end_of_input(&mut self) {
        self.has_input_ended = true;
    }

    /// A call has failed with `WouldBlock`, and is to be given notice of `interest`.
    pub fn request_notice(&mut self, interest: &Interest) {
        self.forget(interest);
        self.pending.push(interest.clone());
        self.is_blocked = true;
        self.show();
    }

    /// The call that waited for `interest` has been repeated.
    pub fn withdraw(&mut self, interest: &Interest) {
        self.forget(interest);
        self.is_blocked = false;
        self.show();
    }

    /// A flush has been repeated, which stands for every wait for an acknowledgement.
    pub fn withdraw_flushes(&mut self) {
        self.notices.retain(|it, _| !matches!(it, Interest::Settled(_) | Interest::Flushed(_)));
        self.show();
    }

    /// Any call has failed with `WouldBlock`.
    pub fn on_failed_call(&mut self, now: Time) {
        self.failed_calls = self.failed_calls.saturating_add(1);
        if self.failed_calls >= LAPSE_CALLS && now - self.last_sweep >= LAPSE_TIME {
            (self.failed_calls, self.last_sweep) = (0, now);
            self.notices.retain(|_, age| std::mem::replace(age, Age::Stale) == Age::Fresh);
            self.show();
        }
    }

    /// Brings the descriptor up to date with its source.
    pub fn update(&mut self, is_ready: impl Fn(&Interest) -> bool) {
        let mut has_new_notice = false;
        for interest in self.pending.extract_if(.., |interest| is_ready(interest)) {
            self.notices.insert(interest, Age::Fresh);
            (has_new_notice, self.is_blocked) = (true, false);
        }
        let Some(attached) = &mut self.attached else { return };
        let has_input = !self.has_input_ended && is_ready(&Interest::Readable);
        let had_input = std::mem::replace(&mut attached.has_input, has_input);
        attached.has_room = attached.room.as_ref().is_none_or(is_ready);
        let is_news =
            (has_input && !had_input) || (has_new_notice && attached.are_notices_readable);
        self.show_with_news([is_news, has_new_notice]);
    }

    fn forget(&mut self, interest: &Interest) {
        self.pending.retain(|pending| pending != interest);
        self.notices.remove(interest);
    }

    fn show(&mut self) {
        self.show_with_news([false; 2]);
    }

    fn show_with_news(&mut self, [to_read, to_write]: [bool; 2]) {
        let Some(attached) = &mut self.attached else { return };
        let has_notice = !self.notices.is_empty();
        let is_readable = attached.has_input || (has_notice && attached.are_notices_readable);
        attached.show(Direction::Read, is_readable, to_read);
        let is_writable = attached.has_room && (has_notice || !self.is_blocked);
        attached.show(Direction::Write, is_writable, to_write);
    }
}
