//! What makes a socket's descriptor readable, for `poll` and `epoll`.
//!
//! That is something to receive, or a *notice* that a call which failed with `WouldBlock` is worth
//! repeating. Only that same call withdraws its notice, so a send to one peer never hides the
//! news about another.

use std::sync::Arc;

use foldhash::HashMap;
use rcp_core::{Nanos, Time};

use super::platform::Flag;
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

#[derive(Debug, Default)]
pub(super) struct Readiness {
    /// Made only when the application asks for the descriptor.
    flag: Option<Arc<Flag>>,
    has_input: bool,
    /// What the failed calls wait for.
    pending: Vec<Interest>,
    notices: HashMap<Interest, Age>,
    failed_calls: u32,
    last_sweep: Time,
}

impl Readiness {
    /// Whether there is anything to keep up to date.
    pub fn is_in_use(&self) -> bool {
        self.flag.is_some() || !self.pending.is_empty() || !self.notices.is_empty()
    }

    pub fn has_descriptor(&self) -> bool {
        self.flag.is_some()
    }

    pub fn attach(&mut self, flag: Arc<Flag>) {
        if self.is_raised() {
            flag.raise();
        }
        self.flag = Some(flag);
    }

    /// A call has failed with `WouldBlock`, and is to be given notice of `interest`.
    pub fn request_notice(&mut self, interest: &Interest) {
        self.withdraw(interest);
        self.pending.push(interest.clone());
    }

    /// The call that waited for `interest` has been repeated.
    pub fn withdraw(&mut self, interest: &Interest) {
        self.pending.retain(|pending| pending != interest);
        self.change(|this| _ = this.notices.remove(interest));
    }

    /// A flush has been repeated, which stands for every wait for an acknowledgement.
    pub fn withdraw_flushes(&mut self) {
        let is_kept = |it: &Interest| !matches!(it, Interest::Settled(_) | Interest::Flushed(_));
        self.change(|this| this.notices.retain(|interest, _| is_kept(interest)));
    }

    /// Any call has failed with `WouldBlock`.
    pub fn on_failed_call(&mut self, now: Time) {
        self.failed_calls = self.failed_calls.saturating_add(1);
        if self.failed_calls >= LAPSE_CALLS && now - self.last_sweep >= LAPSE_TIME {
            (self.failed_calls, self.last_sweep) = (0, now);
            self.change(|this| {
                this.notices.retain(|_, age| std::mem::replace(age, Age::Stale) == Age::Fresh);
            });
        }
    }

    /// Brings the descriptor up to date with its source.
    pub fn update(&mut self, is_ready: impl Fn(&Interest) -> bool) {
        let has_input = self.flag.is_some() && is_ready(&Interest::Readable);
        let mut has_news = has_input && !self.has_input;
        for interest in self.pending.extract_if(.., |interest| is_ready(interest)) {
            self.notices.insert(interest, Age::Fresh);
            has_news = true;
        }
        self.change(|this| this.has_input = has_input);
        // Also if it is raised already, for the sake of an edge-triggered `epoll`.
        if let Some(flag) = self.flag.as_ref().filter(|_| has_news) {
            flag.raise();
        }
    }

    fn is_raised(&self) -> bool {
        self.has_input || !self.notices.is_empty()
    }

    /// Lowers the flag if `change` takes away the last reason for it.
    fn change(&mut self, change: impl FnOnce(&mut Self)) {
        let was_raised = self.is_raised();
        change(self);
        if let Some(flag) = self.flag.as_ref().filter(|_| was_raised && !self.is_raised()) {
            flag.lower();
        }
    }
}
