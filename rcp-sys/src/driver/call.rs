//! One call by the application. It holds the lock, and moves the worker on for what it has done.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use rcp_core::{Message, Nanos, SendError, SendMode, Time, Work};

use super::mode::{WaitError, WaitMode};
use super::platform;
use super::readiness::{Readiness, Signal};
use super::shared_worker::Locked;
#[cfg(feature = "tokio")]
use super::waiters::TaskId;
use super::{blocking, task};
use crate::wait::WaitSettings;
use crate::worker::{Interest, PortId, Protocol, Source, Worker};

/// A long send returns after this long, and leaves the rest to later calls or the background.
const LONGEST_SEND: Nanos = Nanos::from_micros(500);
/// Calls that need not read the clock do so now and then, to see whether an iteration is due.
const CALLS_PER_CLOCK_READ: u32 = 32;

/// Whether a message shares frames with others, or takes several of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Length {
    Short,
    Long,
}

impl Length {
    #[inline]
    pub fn of(message: &Message<'_>) -> Self {
        if message.is_bundled() { Self::Short } else { Self::Long }
    }
}

pub(crate) struct Call<'a> {
    locked: Locked<'a>,
    source: Source,
    settings: &'a WaitSettings,
    /// The latest reading of the clock. A call that has taken none has left the worker as it was.
    now: Option<Time>,
}

impl<'a> Call<'a> {
    #[inline(always)]
    pub(super) fn new(locked: Locked<'a>, source: Source, settings: &'a WaitSettings) -> Self {
        Self { locked, source, settings, now: None }
    }

    /// A change that calls for frames must be followed by [`Call::transmit`] or the like.
    #[inline]
    pub fn protocol(&mut self) -> &mut Protocol {
        self.locked.worker.protocol(self.source.port)
    }

    pub fn port(&self) -> PortId {
        self.source.port
    }

    #[inline]
    pub fn worker(&mut self) -> &mut Worker {
        &mut self.locked.worker
    }

    #[inline]
    pub fn check_links(&self) -> io::Result<()> {
        self.locked.worker.links().check()
    }

    #[inline]
    pub fn read_clock(&mut self) -> Time {
        *self.now.insert(platform::now())
    }

    // Waiting.

    #[inline(always)]
    pub fn is_ready(&self, interest: &Interest) -> bool {
        self.locked.worker.is_ready(self.source, interest)
    }

    /// Waits until the call's source is ready for `interest`, in the way that `mode` allows.
    #[inline(always)]
    pub fn wait(&mut self, mode: &WaitMode<'_>, interest: &Interest) -> Result<(), WaitError> {
        if !self.is_ready(interest) {
            return self.wait_until_ready(mode, interest);
        }
        if let WaitMode::Task(_) = mode {
            task::on_served(&mut self.locked, self.source);
        }
        Ok(())
    }

    #[inline(never)]
    fn wait_until_ready(
        &mut self,
        mode: &WaitMode<'_>,
        interest: &Interest,
    ) -> Result<(), WaitError> {
        let now = self.now.insert(platform::now());
        let (locked, target) = (&mut self.locked, (self.source, interest));
        locked.worker.uncork();
        match mode {
            WaitMode::Block(limit) => blocking::wait(locked, target, (limit, self.settings), now),
            WaitMode::Task(task) => task::wait(locked, target, (task, self.settings.wait), now),
            WaitMode::Try | WaitMode::TryWithNotice => self.try_once(mode, interest),
        }
    }

    fn try_once(&mut self, mode: &WaitMode<'_>, interest: &Interest) -> Result<(), WaitError> {
        let now = self.now();
        // A call that has waited for the thread that polls need not take over its work as well.
        if !(self.locked.has_waited() && self.locked.policy.is_busy(now)) {
            self.locked.poll_for(now, self.source, interest, false);
        }
        if self.is_ready(interest) {
            return Ok(());
        }
        self.locked.worker.check_open(self.source.port).map_err(WaitError::Dead)?;
        if let WaitMode::TryWithNotice = mode {
            self.locked.waiters.change_readiness(self.source, |it| it.request_notice(interest));
        }
        self.change_readiness(|readiness| readiness.on_failed_call(now));
        Err(WaitError::WouldBlock)
    }

    /// One of a task's calls has been cancelled, and must leave no waker behind.
    #[cfg(feature = "tokio")]
    pub fn cancel(&mut self, task: TaskId) {
        let state = &mut *self.locked;
        state.waiters.remove_task(self.source, task, &mut state.deferred.wakes);
    }

    // Sending and receiving.

    /// How a short message should be sent, if the socket allows corking.
    #[inline]
    pub fn send_mode(&mut self) -> SendMode {
        let should_cork = self.locked.worker.should_cork(|| *self.now.insert(platform::now()));
        if should_cork { SendMode::Cork } else { SendMode::Now }
    }

    /// The message to queue. A long borrowed one is first copied into `copy` without the lock, so
    /// that the worker goes on meanwhile, unless `check` finds that it would be refused anyway.
    #[inline(always)]
    pub fn copy_ahead<'m, 'b>(
        &mut self,
        message: &'m Message<'b>,
        copy: &'m mut Option<Message<'b>>,
        check: impl FnOnce(&mut Protocol) -> Result<(), SendError>,
    ) -> Result<&'m Message<'b>, SendError> {
        if copy.is_none() && message.is_worth_copying_ahead() {
            check(self.protocol())?;
            *copy = Some(self.copy(message).into());
        }
        Ok(copy.as_ref().unwrap_or(message))
    }

    fn copy(&mut self, message: &Message<'_>) -> Bytes {
        let (now, pool) = (self.read_clock(), self.protocol().pool().clone());
        let copy = self.locked.leave_for(now, || message.to_bytes(&pool));
        self.read_clock();
        copy
    }

    /// Waits until there is something to receive, and has `take` receive it.
    #[inline(always)]
    pub fn receive<T>(
        &mut self,
        mode: &WaitMode<'_>,
        take: impl FnOnce(&mut Self) -> io::Result<T>,
    ) -> io::Result<T> {
        self.receive_when(mode, &Interest::Readable, take)
    }

    /// The same, where `interest` says what counts as something.
    #[inline(always)]
    pub fn receive_when<T>(
        &mut self,
        mode: &WaitMode<'_>,
        interest: &Interest,
        take: impl FnOnce(&mut Self) -> io::Result<T>,
    ) -> io::Result<T> {
        self.uncork();
        let waited = self.wait(mode, interest);
        let has_descriptor =
            self.locked.policy.has_descriptors() && self.locked.waiters.has_descriptor(self.source);
        if has_descriptor {
            self.note_end_of_input();
        }
        let taken = match waited {
            Ok(()) => take(self),
            Err(error) => Err(error.into()),
        };
        if has_descriptor {
            self.locked.notify(self.source);
            if taken.is_err() {
                self.on_idle();
            }
        }
        taken
    }

    /// Follows up the queueing of a message.
    #[inline]
    pub fn after_send(&mut self, work: Work, mode: SendMode, length: Length) {
        if work != Work::None {
            self.send_queued(work, mode, length);
        }
    }

    /// Follows up the taking of a message.
    #[inline(always)]
    pub fn after_receive(&mut self, work: Work, length: Length) {
        self.locked.quick_calls = self.locked.quick_calls.wrapping_add(1);
        let is_time =
            length == Length::Long || self.locked.quick_calls.is_multiple_of(CALLS_PER_CLOCK_READ);
        if work != Work::None {
            self.transmit();
        } else if self.now.is_none() && is_time {
            self.progress_if_due();
        }
    }

    /// Sends what has been corked.
    #[inline(always)]
    pub fn uncork(&mut self) {
        if self.locked.worker.uncork() {
            self.finish_iteration();
        }
    }

    #[inline(never)]
    fn finish_iteration(&mut self) {
        let now = self.read_clock();
        self.locked.worker.finish_iteration(now);
    }

    /// Acts on whatever the call has changed in its protocol.
    pub fn transmit(&mut self) {
        let now = self.read_clock();
        self.locked.worker.transmit(now, self.source.port);
        self.run_owed_iterations(Length::Short);
    }

    fn send_queued(&mut self, work: Work, mode: SendMode, length: Length) {
        let (now, port) = (self.now(), self.source.port);
        if mode == SendMode::Cork {
            self.locked.policy.on_backlog(now);
            self.locked.worker.on_corked(now, port, work);
        }
        if work == Work::KeepCorked {
            return;
        }
        self.locked.worker.transmit(now, port);
        self.read_clock();
        self.run_owed_iterations(length);
        let now = self.now();
        self.locked.worker.on_sent(now);
    }

    /// Does the iterations that the call owes. After a long message that is a good many, while
    /// frames wait to leave. A short one does not pay for the long one that it has overtaken.
    #[inline]
    fn run_owed_iterations(&mut self, length: Length) {
        let mut now = self.now();
        let until = match length {
            // Nobody else would send them.
            _ if !self.locked.policy.has_background() => Time::NEVER,
            Length::Long => now + LONGEST_SEND,
            Length::Short => now,
        };
        // Every call keeps the background thread away, so every call must listen now and then.
        let mut is_owed = self.locked.worker.is_progress_due(now);
        while is_owed || (self.locked.worker.has_backlog() && now < until) {
            self.locked.yield_lock(now);
            now = self.read_clock();
            let has_moved = self.locked.worker.progress(now);
            (is_owed, now) = (false, self.read_clock());
            if !has_moved {
                break;
            }
        }
        if length == Length::Long || self.locked.worker.has_backlog() {
            self.locked.policy.on_backlog(now);
        }
    }

    #[inline(never)]
    fn progress_if_due(&mut self) {
        let now = self.read_clock();
        if self.locked.worker.is_progress_due(now) {
            self.locked.policy.on_busy(now);
            self.locked.worker.progress(now);
        }
    }

    /// Makes sure that the worker is polled, should this be the last call for a long time.
    #[inline(never)]
    fn hand_over_polling(&mut self, now: Time) {
        if self.locked.must_listen(now) {
            self.locked.worker.progress(now);
        }
        // This thread may have been woken ahead of others that wait for the same.
        self.locked.notify(self.source);
        if self.locked.has_waited() {
            self.locked.worker.on_contention(now, self.source.port);
        }
        self.locked.step(|policy, deadlines| policy.on_return(now, deadlines));
        self.locked.hand_over();
    }

    #[inline]
    fn now(&mut self) -> Time {
        *self.now.get_or_insert_with(platform::now)
    }

    // Descriptors, which wait outside any call.

    /// The application is about to wait outside any call, so nobody will be back by themselves.
    fn on_idle(&mut self) {
        self.locked.step(|policy, _| policy.on_idle());
    }

    /// From now on `signal` shows whether the call's source needs a call.
    pub fn attach_descriptor(&mut self, signal: Arc<dyn Signal>) {
        let room = self.source.stream.map(|_| Interest::Writable);
        self.locked.waiters.change_readiness(self.source, |it| it.attach(signal, room));
        self.locked.notify(self.source);
        self.locked.policy.add_descriptor();
        self.on_idle();
    }

    pub fn detach_descriptor(&mut self) {
        self.locked.policy.remove_descriptor();
    }

    /// From now on only input makes the source's descriptor readable.
    #[cfg(feature = "mio")]
    pub fn separate_directions(&mut self) {
        self.change_readiness(Readiness::separate_directions);
    }

    /// A receive is about to take what is next, which may be the end of its stream.
    #[inline(never)]
    fn note_end_of_input(&mut self) {
        if let Some(id) = self.source.stream
            && let Ok(Some([])) = self.protocol().streams().peek(id)
        {
            self.change_readiness(Readiness::on_end_of_input);
        }
    }

    /// The call that may have been given notice of `interest` has been made.
    #[inline(always)]
    pub fn withdraw_notice(&mut self, interest: impl FnOnce() -> Interest) {
        if !self.locked.waiters.is_empty() {
            self.change_readiness(|readiness| readiness.withdraw(&interest()));
        }
    }

    pub fn withdraw_flush_notices(&mut self) {
        self.change_readiness(Readiness::withdraw_flushes);
    }

    /// The application has dropped the call's source.
    pub fn forget_source(&mut self) {
        let state = &mut *self.locked;
        state.waiters.forget(self.source, &mut state.deferred.wakes);
    }

    #[inline]
    fn change_readiness(&mut self, change: impl FnOnce(&mut Readiness)) {
        self.locked.waiters.change_readiness_if_used(self.source, change);
    }
}

impl Drop for Call<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(now) = self.now {
            self.hand_over_polling(now);
        }
    }
}
