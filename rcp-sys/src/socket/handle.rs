//! What every socket and stream has: its port, its options, its descriptor, and the loops in
//! which it sends and receives.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use rcp_core::{Nanos, SendError, SendMode, StreamId, Work};

use super::binding::Binding;
use super::descriptor::Descriptor;
use super::options::Options;
use crate::driver::{Call, Length, WaitMode};
use crate::worker::{Interest, Source};
use crate::{PeerStats, RcpAddr};

#[derive(Debug)]
pub(crate) struct Handle {
    pub binding: Arc<Binding>,
    pub options: Options,
    source: Source,
    descriptor: OnceLock<Descriptor>,
    /// Dropping it must not wait.
    is_async: AtomicBool,
}

/// What is to be sent.
#[derive(Clone, Copy)]
pub(crate) struct Outgoing<'a> {
    pub len: usize,
    pub length: Length,
    /// How soon it should leave, unless that is up to the socket.
    pub mode: Option<SendMode>,
    /// What to wait for if there is no room.
    pub room: &'a Interest,
}

impl Handle {
    /// A handle to the port as a whole, or to one of its streams.
    pub fn new(binding: Arc<Binding>, stream: Option<StreamId>) -> Self {
        let (options, descriptor, is_async) = Default::default();
        Self { source: binding.source(stream), binding, options, descriptor, is_async }
    }

    #[inline(always)]
    pub fn call(&self) -> io::Result<Call<'_>> {
        self.binding.driver.call(self.source, &self.binding.choices.wait)
    }

    #[inline(always)]
    pub fn call_to_send(&self, wait: &WaitMode<'_>) -> io::Result<Call<'_>> {
        let Binding { driver, choices, .. } = &*self.binding;
        match wait {
            WaitMode::Block(_) => driver.call_to_send(self.source, &choices.wait),
            _ => self.call(),
        }
    }

    /// The streams that share a port are each known to their peer by a port of their own.
    pub fn local_addr(&self) -> RcpAddr {
        let port = |id| Some(self.call().ok()?.protocol().streams().local_port(id).0);
        let shared = self.binding.local_addr;
        shared.with_port(self.source.stream.and_then(port).unwrap_or(shared.port()))
    }

    #[inline]
    pub fn read_mode(&self) -> WaitMode<'static> {
        if self.options.nonblocking() {
            WaitMode::Try
        } else {
            WaitMode::block(self.options.read_timeout.get())
        }
    }

    #[inline]
    pub fn write_mode(&self) -> WaitMode<'static> {
        if self.options.nonblocking() {
            WaitMode::TryWithNotice
        } else {
            WaitMode::block(self.options.write_timeout.get())
        }
    }

    pub fn close_mode(&self) -> WaitMode<'static> {
        WaitMode::block(self.options.linger.get())
    }

    /// That is what a linger of zero means to Tokio.
    pub fn aborts_on_drop(&self) -> bool {
        self.is_async.load(Relaxed) && self.options.linger.get() == Some(Nanos::ZERO)
    }

    /// How a drop waits for delivery. What it does not wait for, the background thread finishes.
    pub fn drop_mode(&self) -> WaitMode<'static> {
        let discards = self.options.linger.get() == Some(Nanos::ZERO);
        let may_block = !self.is_async.load(Relaxed) && !self.options.nonblocking();
        if may_block || discards { self.close_mode() } else { WaitMode::Try }
    }

    #[cfg(feature = "tokio")]
    pub fn make_async(&self) {
        self.is_async.store(true, Relaxed);
    }

    /// Comes before that for a socket that the application has bound, perhaps without a background
    /// thread.
    #[cfg(feature = "tokio")]
    pub fn convert_to_async(&self) -> io::Result<()> {
        self.binding.driver.check_process()?;
        self.binding.driver.start_background()
    }

    /// Undoes [`Self::make_async`]. As with Tokio's own types, the socket is left in non-blocking mode.
    #[cfg(feature = "tokio")]
    pub fn convert_to_std(&self) -> io::Result<()> {
        self.binding.driver.check_process()?;
        self.is_async.store(false, Relaxed);
        self.options.set_nonblocking(true);
        Ok(())
    }

    /// Has `queue` queue something, waiting for as long as it finds no room, and transmits.
    #[inline(always)]
    pub fn send<T>(
        &self,
        call: &mut Call<'_>,
        wait: &WaitMode<'_>,
        Outgoing { len, length, mode, room }: Outgoing<'_>,
        mut queue: impl FnMut(&mut Call<'_>, SendMode) -> Result<(T, Work), SendError>,
    ) -> io::Result<T> {
        call.check_links()?;
        let result = loop {
            let mode = mode.unwrap_or_else(|| self.send_mode(call, length));
            match queue(call, mode) {
                Ok((queued, work)) => {
                    call.after_send(work, mode, length);
                    break Ok(queued);
                }
                Err(SendError::Full) => call.wait(wait, room)?,
                Err(error) => break Err(self.binding.refusal(call, error, len)),
            }
        };
        call.withdraw_notice(|| room.clone());
        result
    }

    /// Waits until there is something to receive, and has `take` receive it.
    #[inline(always)]
    pub fn receive<T>(
        &self,
        wait: &WaitMode<'_>,
        take: impl FnOnce(&mut Call<'_>) -> io::Result<T>,
    ) -> io::Result<T> {
        self.call()?.receive(wait, take)
    }

    pub fn descriptor(&self) -> io::Result<BorrowedFd<'_>> {
        self.binding.driver.check_process()?;
        if self.descriptor.get().is_none() {
            let unattended = (!self.binding.choices.background).then_some(&*self.binding.driver);
            let (opened, mut call) = (Descriptor::open(unattended)?, self.call()?);
            // Under the lock, so that only one of two threads attaches its own.
            if self.descriptor.get().is_none() {
                self.descriptor.get_or_init(|| opened).attach(&mut call);
            }
        }
        Ok(self.descriptor.get().expect("it has just been made").as_fd())
    }

    pub fn peers(&self) -> Vec<PeerStats> {
        let flows = self.call().map(|mut call| match self.source.stream {
            Some(stream) => call.protocol().streams().flow(stream).into_iter().collect(),
            None => call.protocol().flows(),
        });
        let show = |flow| PeerStats::new(flow, self.binding.settings());
        flows.unwrap_or_default().into_iter().map(show).collect()
    }

    /// Only a short message is ever corked.
    #[inline]
    fn send_mode(&self, call: &mut Call<'_>, length: Length) -> SendMode {
        if length == Length::Short && self.binding.choices.background && !self.options.nodelay() {
            call.send_mode()
        } else {
            SendMode::Now
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let Ok(mut call) = self.call() else { return };
        if let Some(descriptor) = self.descriptor.get() {
            descriptor.detach(&mut call);
        }
        call.forget_source();
    }
}
