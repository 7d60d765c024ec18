//! What every socket and stream has: its port, its options and its descriptor.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rcp_core::SendMode;

use super::beacon::{Beacon, Reason};
use super::binding::Binding;
use super::options::Options;
use crate::driver::{Call, Patience, Slot, Subject};
use crate::{Error, PeerStats};

#[derive(Debug)]
pub(crate) struct Handle {
    pub binding: Arc<Binding>,
    pub subject: Subject,
    pub options: Options,
    /// Whether a receive would not wait.
    is_readable: fn(&Slot, Subject) -> bool,
    beacon: Beacon,
    /// Tasks wait for it outside any call, and dropping it must not wait.
    is_async: AtomicBool,
}

impl Handle {
    pub fn new(
        binding: Arc<Binding>,
        subject: Subject,
        is_readable: fn(&Slot, Subject) -> bool,
    ) -> Self {
        Self {
            binding,
            subject,
            options: Options::default(),
            is_readable,
            beacon: Beacon::new(),
            is_async: AtomicBool::new(false),
        }
    }

    #[inline]
    pub fn call(&self) -> Result<Call<'_>, Error> {
        self.binding.call()
    }

    #[inline]
    pub fn read_patience(&self) -> Patience<'_> {
        if self.options.nonblocking() {
            Patience::Try(None)
        } else {
            Patience::Block(self.options.read_timeout.get())
        }
    }

    #[inline]
    pub fn write_patience(&self) -> Patience<'_> {
        if self.options.nonblocking() {
            self.beacon.set(Reason::Retry, false);
            Patience::Try(Some(self.beacon.switch(Reason::Retry)))
        } else {
            Patience::Block(self.options.write_timeout.get())
        }
    }

    pub fn linger_patience(&self) -> Patience<'_> {
        Patience::Block(self.options.linger.get())
    }

    #[cfg(feature = "tokio")]
    pub fn make_async(&self) {
        self.is_async.store(true, Relaxed);
        if let Ok(mut call) = self.call() {
            call.depend(true);
        }
    }

    /// How long a drop waits for delivery. What it does not wait for, the background finishes.
    pub fn drop_patience(&self) -> Patience<'_> {
        if self.is_async.load(Relaxed) { Patience::Try(None) } else { self.linger_patience() }
    }

    /// How soon a message should leave. Only a short one is ever held.
    #[inline]
    pub fn haste(&self, call: &mut Call<'_>, is_short: bool) -> SendMode {
        if is_short && self.binding.choices.background && !self.options.nodelay() {
            call.haste()
        } else {
            SendMode::Now
        }
    }

    /// Waits until there is something to receive, and has `take` receive it.
    #[inline]
    pub fn receive<T>(
        &self,
        patience: Patience<'_>,
        take: impl FnOnce(&mut Call<'_>) -> io::Result<T>,
    ) -> io::Result<T> {
        let (is_readable, subject) = (self.is_readable, self.subject);
        let mut call = self.call()?;
        call.uncork();
        let is_polled = self.beacon.descriptor().is_some();
        if is_polled {
            // What this call takes need not light the lamp.
            call.stop_notifying(subject, self.beacon.switch(Reason::Readable));
        }
        let taken = call
            .wait(patience, subject, move |slot| is_readable(slot, subject))
            .and_then(|()| take(&mut call));
        if is_polled {
            self.update_beacon(&mut call);
            if taken.is_err() {
                call.summon_background();
            }
        }
        taken
    }

    pub fn descriptor(&self) -> io::Result<BorrowedFd<'_>> {
        let mut call = self.call()?;
        if self.beacon.descriptor().is_none() {
            self.beacon.open((!self.binding.choices.background).then_some(&self.binding.driver))?;
            if self.beacon.covers_links() {
                call.watch_links(true);
            }
            call.depend(true);
            call.drive();
            self.update_beacon(&mut call);
        }
        Ok(self.beacon.descriptor().expect("it has just been made"))
    }

    pub fn peers(&self) -> Vec<PeerStats> {
        let flows = self.call().map(|mut call| match self.subject {
            Some(stream) => call.slot().engine.endpoint().flow(stream).into_iter().collect(),
            None => call.slot().engine.flows(),
        });
        flows
            .unwrap_or_default()
            .into_iter()
            .map(|flow| PeerStats::new(flow, self.binding.site()))
            .collect()
    }

    fn update_beacon(&self, call: &mut Call<'_>) {
        let (is_readable, subject) = (self.is_readable, self.subject);
        let is_lit = is_readable(call.slot(), subject) || call.check_links().is_err();
        self.beacon.set(Reason::Readable, is_lit);
        if !is_lit {
            call.notify(subject, self.beacon.switch(Reason::Readable), move |slot| {
                is_readable(slot, subject)
            });
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if let (true, Ok(mut call)) = (self.is_async.load(Relaxed), self.call()) {
            call.depend(false);
        }
        if let (Some(_), Ok(mut call)) = (self.beacon.descriptor(), self.call()) {
            call.depend(false);
            if self.beacon.covers_links() {
                call.watch_links(false);
            }
        }
    }
}
