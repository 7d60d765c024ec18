//! Running the protocol: one driver for each interface that a process uses.
//!
//! Whichever thread is in a call does the work, a [`round`](State::round) at a time, so a frame
//! is found by the thread that wants it. `attendance` has the rules for who watches the links
//! when several threads wait, or none does.

mod attendance;
mod background;
mod bell;
mod cadence;
mod call;
mod echoes;
mod engine;
mod holding;
mod inquiries;
mod links;
mod patience;
mod ports;
mod site;
mod slot;
mod spin;
mod state;
mod status;
mod switchboard;
mod tasks;
mod waiters;
mod waiting;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use parking_lot::Mutex;
use rcp_core::Time;

pub(crate) use self::bell::Bell;
pub(crate) use self::call::Call;
pub(crate) use self::engine::Engine;
use self::links::Links;
pub(crate) use self::patience::Patience;
pub(crate) use self::ports::open_port;
pub(crate) use self::site::{NOT_OWN, Reach, Site};
pub(crate) use self::slot::{Slot, SlotId};
use self::state::State;
pub(crate) use self::waiters::{Condition, Subject};
use crate::clock;
use crate::config::Choices;
use crate::os::fork::Generation;

static DRIVERS: Mutex<Vec<Weak<Driver>>> = Mutex::new(Vec::new());

pub(crate) struct Driver {
    site: Site,
    generation: Generation,
    state: Mutex<State>,
    /// How many calls wait for the lock, for the background thread to make way.
    knocking: AtomicUsize,
    /// The links' descriptors, to sleep on without the lock.
    link_descriptors: Vec<OwnedFd>,
    /// Wakes the application thread that sleeps on the links.
    bell: Arc<Bell>,
    /// Wakes the background thread.
    alarm: TimerFd,
}

impl Driver {
    /// The process's driver for the links that these settings ask for, opened if need be.
    pub fn shared(choices: &Choices, reach: Reach) -> io::Result<Arc<Self>> {
        let (site, generation) = (Site::locate(choices, reach)?, Generation::current());
        let mut drivers = DRIVERS.lock();
        drivers.retain(|driver| driver.strong_count() > 0);
        let serves = |driver: &Arc<Self>| {
            driver.generation == generation
                && driver.site.is(&site)
                && !driver.state.lock().links.have_failed()
        };
        if let Some(driver) = drivers.iter().filter_map(Weak::upgrade).find(serves) {
            return Ok(driver);
        }
        let (links, description) = site.open_links()?;
        let driver = Arc::new(Self {
            link_descriptors: links
                .iter()
                .map(|link| link.descriptor().try_clone_to_owned())
                .collect::<Result<_, _>>()?,
            state: Mutex::new(State::new(Links::new(links, description))),
            knocking: AtomicUsize::new(0),
            bell: Bell::new()?,
            alarm: TimerFd::new(
                ClockId::CLOCK_MONOTONIC,
                TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK,
            )?,
            site,
            generation,
        });
        drivers.push(Arc::downgrade(&driver));
        Ok(driver)
    }

    pub fn site(&self) -> &Site {
        &self.site
    }

    /// What a thread would have to watch to do the background thread's job.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.link_descriptors.iter().map(AsFd::as_fd).chain([self.alarm.as_fd()])
    }

    /// Also silences the alarm, if it has gone off.
    fn set_alarm(&self, at: Time) {
        let set = match at {
            Time::NEVER => self.alarm.unset(),
            // Zero would mean never.
            at => {
                let at = Expiration::OneShot(clock::timespec(at.max(Time(1)) - Time(0)));
                self.alarm.set(at, TimerSetTimeFlags::TFD_TIMER_ABSTIME)
            }
        };
        set.expect("the timer and the time are valid");
    }

    /// Sleeps until `own` or, if asked, a link is readable. Returns whether each of the two is.
    fn sleep(&self, own: BorrowedFd<'_>, on_links: bool, until: Time) -> (bool, bool) {
        let links = if on_links { &self.link_descriptors[..] } else { &[] };
        let descriptor = |index: usize| {
            index.checked_sub(1).and_then(|link| links.get(link)).map_or(own, AsFd::as_fd)
        };
        let mut polled = [0, 1, 2].map(|index| PollFd::new(descriptor(index), PollFlags::POLLIN));
        let polled = &mut polled[..=links.len()];
        // A signal only ends the sleep early, which every caller allows for.
        _ = ppoll(
            polled,
            (until != Time::NEVER).then(|| clock::timespec(until - clock::now())),
            None,
        );
        let is_ready = |polled: &PollFd<'_>| polled.any() == Some(true);
        (is_ready(&polled[0]), polled[1..].iter().any(is_ready))
    }
}

impl std::fmt::Debug for Driver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.site.fmt(f)
    }
}
