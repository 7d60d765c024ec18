//! The task that watches a worker's links from Tokio's reactor, while the driver wants that.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;
use tokio::task::yield_now;

use crate::driver::{Driver, Next};

/// Lets the driver start that task.
pub(super) fn offer(driver: &Arc<Driver>) {
    // A runtime without `enable_io` tells that only by a panic, which must end no more than the task.
    if cfg!(panic = "unwind") {
        let starter =
            || Starter { driver: Arc::downgrade(driver), is_stuck: AtomicBool::new(false) };
        driver.offer_reactor(|| Waker::from(Arc::new(starter())));
    }
}

struct Starter {
    /// Neither this nor the task keeps a link open, since a runtime may never poll it again.
    driver: Weak<Driver>,
    /// Set from a start until its task has got going, so that one which fails is not repeated.
    is_stuck: AtomicBool,
}

impl Wake for Starter {
    fn wake(self: Arc<Self>) {
        if let Ok(runtime) = Handle::try_current()
            && !self.is_stuck.swap(true, Relaxed)
        {
            runtime.spawn(async move { self.watch().await });
        }
    }
}

impl Starter {
    async fn watch(&self) -> io::Result<()> {
        let Some(driver) = self.driver.upgrade() else { return Ok(()) };
        let links: OwnedFd = driver.epoll()?.0;
        #[allow(deprecated, reason = "it is sound for a descriptor that it owns")]
        let links = AsyncFd::with_interest(links, Interest::READABLE)?;
        let term = driver.begin_reactor();
        drop(driver);
        self.is_stuck.store(false, Relaxed);
        loop {
            match self.driver.upgrade().map_or(Next::End, |driver| driver.poll_in_reactor(term)) {
                Next::Wait => links.readable().await?.clear_ready(),
                Next::Yield => yield_now().await,
                Next::End => return Ok(()),
            }
        }
    }
}
