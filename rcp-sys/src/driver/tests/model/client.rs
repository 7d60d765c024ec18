//! A thread of the application, which makes requests and goes away in between.

use std::cell::Cell;
use std::sync::Arc;
use std::task::{Wake, Waker};

use rcp_core::{Channel, Nanos, SendMode, Time};
use shuttle::rand::{Rng, thread_rng};

use super::call::{Call, Length};
use super::mode::WaitMode;
use super::peer::{self, Stamped};
use super::platform::{CABLE, Flag, thread};
use super::reactor::{self, Event};
use super::reactor_choice::Reactor;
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
    /// A task whose runtime watches the links while it waits, and is blocked in between.
    TaskWithReactor,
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

shuttle::thread_local! {
    static HAS_REACTOR: Cell<bool> = Cell::new(false);
}

struct OwnReactor;

impl Reactor for OwnReactor {
    fn is_current(&self) -> bool {
        HAS_REACTOR.with(Cell::get)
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
        if self.style == Style::Descriptor {
            self.call().attach_descriptor(Arc::<Flag>::clone(&self.flag));
        }
        if self.style == Style::TaskWithReactor {
            self.start_reactor();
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

    fn start_reactor(&self) {
        let start = || {
            HAS_REACTOR.with(|it| it.set(true));
            Some(Arc::new(OwnReactor) as _)
        };
        self.shared.lock().tasks.reactor.offer(|| Arc::new(start));
        let waker = Waker::from(Arc::clone(&self.flag));
        while !HAS_REACTOR.with(Cell::get) {
            assert!(self.try_receive(&WaitMode::Task(&waker)).is_none());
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
        let mode = match self.style {
            Style::Blocking(_) => WaitMode::block(None),
            Style::Task | Style::TaskWithReactor => WaitMode::Task(&waker),
            Style::Descriptor => WaitMode::Try,
        };
        let reply = world::receiving(|| {
            loop {
                match self.try_receive(&mode) {
                    Some(reply) => break reply,
                    None => self.wait_outside(),
                }
            }
        });
        let left_for = world::idle() - reply.idle.max(began);
        assert!(left_for <= QUICK_TAKEOVER, "{:?} was left waiting for {left_for:?}", self.style);
    }

    fn wait_outside(&self) {
        while !self.flag.is_raised() {
            let has_event = || self.style == Style::TaskWithReactor && CABLE.near.is_readable();
            world::block_until(|| world::unless(self.flag.is_raised() || has_event(), Time::NEVER));
            if has_event() {
                reactor::on_event(&mut self.shared.lock(), Event::Network);
            }
        }
        if self.style != Style::Descriptor {
            self.flag.lower();
        }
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
