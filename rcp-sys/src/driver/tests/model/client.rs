//! A thread of the application, which makes requests and goes away in between.

use std::sync::Arc;
use std::task::{Wake, Waker};

use rcp_core::{Channel, Nanos, SendMode, Time};
use shuttle::rand::{Rng, thread_rng};

use super::call::{Call, Length};
use super::mode::WaitMode;
use super::peer::{self, Stamped};
use super::platform::{Flag, thread};
use super::readiness::{Direction, Signal};
use super::shared_worker::SharedWorker;
use super::{Background, world};
use crate::Wait;
use crate::wait::WaitSettings;
use crate::worker::Source;
use crate::worker::testing::peer;

const ROUNDS: usize = 4;
/// How long a message may be left in the link while somebody waits for it, or be left corked.
pub const QUICK_TAKEOVER: Nanos = Nanos::from_micros(170);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    Blocking(Wait),
    Task,
    Descriptor,
}

pub struct Client<'a> {
    shared: &'a SharedWorker,
    source: Source,
    style: Style,
    background: Background,
    settings: WaitSettings,
    /// The descriptor, or what the task's waker raises.
    flag: Arc<Flag>,
}

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.raise();
    }
}

impl Signal for Flag {
    fn set(&self, direction: Direction, is_ready: bool) {
        match (direction, is_ready) {
            (Direction::Read, true) => self.raise(),
            (Direction::Read, false) => self.lower(),
            (Direction::Write, _) => {}
        }
    }
}

/// A length of time on either side of each that the policy knows.
fn any_delay() -> Nanos {
    Nanos::from_micros([0, 0, 20, 120, 400, 3000][thread_rng().gen_range(0..6)])
}

impl<'a> Client<'a> {
    pub fn new(
        shared: &'a SharedWorker,
        source: Source,
        style: Style,
        background: Background,
    ) -> Self {
        let wait = if let Style::Blocking(wait) = style { wait } else { Wait::Adaptive };
        let settings = WaitSettings { wait, interrupt: None };
        Self { shared, source, style, background, settings, flag: Arc::default() }
    }

    pub fn run(&self) {
        if !matches!(self.style, Style::Blocking(_)) {
            self.call().add_external_waiter();
        }
        if self.style == Style::Descriptor {
            self.call().attach_descriptor(Arc::<Flag>::clone(&self.flag));
        }
        // The first opens the session, for which this thread must stay.
        self.send(Nanos::ZERO, SendMode::Now);
        self.receive();
        for _ in 0..ROUNDS {
            thread::sleep(any_delay().into());
            let corks = self.background == Background::On && thread_rng().gen_bool(0.3);
            self.send(any_delay(), if corks { SendMode::Cork } else { SendMode::Now });
            thread::sleep(any_delay().into());
            self.receive();
        }
    }

    fn call(&self) -> Call<'_> {
        Call::new(self.shared.lock(), self.source, &self.settings)
    }

    fn send(&self, delay: Nanos, mode: SendMode) {
        let (mut call, request) = (self.call(), Stamped::now(delay).to_bytes());
        let messages = call.protocol().messages_mut();
        let work = messages.send(peer(peer::PORT), Channel::DEFAULT, &(&request).into(), mode);
        call.after_send(work.unwrap(), mode, Length::Short);
    }

    fn receive(&self) {
        let (began, waker) = (world::idle(), Waker::from(Arc::clone(&self.flag)));
        let reply = loop {
            let mode = match self.style {
                Style::Blocking(_) => WaitMode::block(None),
                Style::Task => WaitMode::Task(&waker),
                Style::Descriptor => WaitMode::Try,
            };
            if let Some(reply) = self.try_receive(&mode) {
                break reply;
            }
            self.flag.wait(Time::NEVER);
            if self.style == Style::Task {
                self.flag.lower();
            }
        };
        let left_for = world::idle() - reply.idle.max(began);
        assert!(left_for <= QUICK_TAKEOVER, "{:?} was left waiting for {left_for:?}", self.style);
    }

    fn try_receive(&self, mode: &WaitMode<'_>) -> Option<Stamped> {
        let mut reply = None;
        let received = self.call().receive(mode, |call| {
            let messages = call.protocol().messages_mut();
            let (stamped, work) = messages.receive(|body, _, _| Stamped::parse(&body)).unwrap();
            call.after_receive(work, Length::Short);
            reply = Some(stamped);
            Ok(())
        });
        assert!(received.is_ok() || !matches!(mode, WaitMode::Block(_)));
        reply
    }
}
