//! Watching a worker's links from Tokio's reactor, while the driver wants that.
//!
//! The reactor wakes no task of ours: the waker itself polls the worker. So the application's task
//! is scheduled as soon as one that waits for a kernel socket, however long the run queue is.

use std::future::poll_fn;
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{self, Handle};
use tokio::task::coop::unconstrained;

use crate::driver::{Driver, Event, Reactor, Starter};

type Registration = AsyncFd<Arc<OwnedFd>>;

/// Lets the driver give its links to the runtimes of its tasks.
pub(super) fn offer(driver: &Arc<Driver>) {
    // A runtime without `enable_io` tells that only by a panic, which must be caught, and only once.
    if cfg!(panic = "unwind") {
        driver.offer_reactor(|| -> Starter {
            let (driver, has_panicked) = (Arc::downgrade(driver), AtomicBool::new(false));
            Arc::new(move || {
                let driver = driver.upgrade().filter(|_| !has_panicked.load(Relaxed))?;
                let started = catch_unwind(AssertUnwindSafe(|| Watch::start(&driver)));
                Some(Arc::new(started.inspect_err(|_| has_panicked.store(true, Relaxed)).ok()??))
            })
        });
    }
}

/// The links, registered with one runtime. The driver owns it, so the runtime keeps no link open.
struct Watch {
    runtime: runtime::Id,
    _links: Vec<Arc<Registration>>,
}

impl Watch {
    fn start(driver: &Arc<Driver>) -> Option<Self> {
        let runtime = Handle::try_current().ok()?.id();
        let register = |(link, event)| {
            #[allow(deprecated, reason = "it is sound for a descriptor that it owns")]
            let link = Arc::new(AsyncFd::with_interest(link, Interest::READABLE).ok()?);
            let waker =
                LinkWaker { driver: Arc::downgrade(driver), link: Arc::downgrade(&link), event };
            await_next_edge(&link, &Arc::new(waker).into()).then_some(link)
        };
        Some(Self {
            runtime,
            _links: driver.reactor_sources().map(register).collect::<Option<_>>()?,
        })
    }
}

impl Reactor for Watch {
    fn is_current(&self) -> bool {
        Handle::try_current().is_ok_and(|runtime| runtime.id() == self.runtime)
    }
}

struct LinkWaker {
    driver: Weak<Driver>,
    link: Weak<Registration>,
    event: Event,
}

impl Wake for LinkWaker {
    fn wake(self: Arc<Self>) {
        if let Some((driver, link)) = self.driver.upgrade().zip(self.link.upgrade()) {
            let event = self.event;
            let goes_on = await_next_edge(&link, &self.into());
            driver.on_reactor_event(if goes_on { event } else { Event::End });
        }
    }
}

/// Has `waker` woken when more comes on the link. Returns false if the runtime will not do that.
fn await_next_edge(link: &Registration, waker: &Waker) -> bool {
    let clear = poll_fn(|context| link.poll_read_ready(context).map_ok(|mut it| it.clear_ready()));
    let (mut clear, mut context) = (pin!(unconstrained(clear)), Context::from_waker(waker));
    // Only a poll that finds the link not ready leaves the waker.
    (0..2).any(|_| matches!(clear.as_mut().poll(&mut context), Poll::Pending))
}
