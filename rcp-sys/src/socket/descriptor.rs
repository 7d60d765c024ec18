//! The descriptor that tells `poll` and `epoll` when to call a socket.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use crate::driver::{Call, Driver, Flag};
use crate::open_files;

#[derive(Debug)]
pub(super) struct Descriptor {
    flag: Arc<Flag>,
    /// The flag with the links and the timer, where no background thread watches those.
    with_links: Option<Epoll>,
}

impl Descriptor {
    /// If the application must do the background thread's job, `unattended` is the driver.
    pub fn open(unattended: Option<&Driver>) -> io::Result<Self> {
        Self::try_open(unattended).map_err(open_files::explain)
    }

    fn try_open(unattended: Option<&Driver>) -> io::Result<Self> {
        let flag = Arc::new(Flag::new()?);
        let Some(driver) = unattended else { return Ok(Self { flag, with_links: None }) };
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for descriptor in driver.descriptors().chain([flag.as_fd()]) {
            epoll.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        }
        Ok(Self { flag, with_links: Some(epoll) })
    }

    /// Makes it follow the call's source.
    pub fn attach(&self, call: &mut Call<'_>) {
        if self.with_links.is_some() {
            call.worker().links_mut().watch();
        }
        call.add_external_waiter();
        call.attach_descriptor(Arc::clone(&self.flag));
        call.transmit();
    }

    pub fn detach(&self, call: &mut Call<'_>) {
        if self.with_links.is_some() {
            call.worker().links_mut().unwatch();
        }
        call.remove_external_waiter();
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.with_links.as_ref().map_or(self.flag.as_fd(), |epoll| epoll.0.as_fd())
    }
}
