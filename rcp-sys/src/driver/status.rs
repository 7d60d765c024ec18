//! Telling `rcp-ctl stat` what the driver is doing.
//!
//! A thread of its own sleeps on the listener, so the protocol's loops never look at it. It holds
//! the lock only to copy one port's figures, and writes without it.

use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{getsockopt, sockopt};
use socket2::SockRef;

use super::background::spawn_without_signals;
use super::{Driver, SlotId};
use crate::diagnosis::{self, EndpointStatus, LinkStatus};
use crate::os::fork::Generation;

/// An asker that reads nothing for this long makes way for the next.
const WRITE_PATIENCE: Duration = Duration::from_secs(1);
/// While the process is out of descriptors, the listener stays readable.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

/// Where askers call. Dropping it ends the thread.
#[derive(Debug)]
pub(super) struct StatusDesk {
    listener: Arc<UnixListener>,
    generation: Generation,
}

impl StatusDesk {
    pub fn open(driver: &Arc<Driver>) -> io::Result<Self> {
        let listener = Arc::new(diagnosis::listen()?);
        let desk = Self { listener: Arc::clone(&listener), generation: driver.generation };
        let driver = Arc::downgrade(driver);
        spawn_without_signals("rcp-stat", move || serve(&listener, &driver))?;
        Ok(desk)
    }
}

impl Drop for StatusDesk {
    fn drop(&mut self) {
        // After a fork the listener is still the parent's.
        if !self.generation.is_inherited() {
            _ = SockRef::from(&self.listener).shutdown(std::net::Shutdown::Both);
        }
    }
}

fn serve(listener: &UnixListener, driver: &Weak<Driver>) {
    loop {
        // A blocking `accept` would keep one of the application's descriptor numbers reserved.
        let mut polled = [PollFd::new(listener.as_fd(), PollFlags::POLLIN)];
        _ = poll(&mut polled, PollTimeout::NONE);
        if polled[0].revents().is_some_and(|events| events.contains(PollFlags::POLLHUP)) {
            return;
        }
        match listener.accept() {
            Ok((asker, _)) => _ = answer(&asker, driver),
            Err(_) => thread::sleep(PAUSE_AFTER_FAILURE),
        }
    }
}

fn answer(asker: &UnixStream, driver: &Weak<Driver>) -> io::Result<()> {
    let user = getsockopt(asker, sockopt::PeerCredentials)?.uid();
    if !diagnosis::may_see(user, nix::unistd::geteuid().as_raw()) {
        return Ok(());
    }
    // The driver is let go before the write, so that a stalled asker keeps no link open.
    let Some(status) = driver.upgrade().map(|driver| driver.status()) else { return Ok(()) };
    asker.set_write_timeout(Some(WRITE_PATIENCE))?;
    let mut out = BufWriter::new(asker);
    serde_json::to_writer(&mut out, &status)?;
    out.flush()
}

impl Driver {
    fn status(&self) -> LinkStatus {
        let mut state = self.state.lock();
        let mut ports: Vec<_> = state.board.by_port.iter().map(|(port, id)| (*port, *id)).collect();
        let status = LinkStatus {
            link: state.links.description().into(),
            counters: state.links.counters(),
            drops: diagnosis::drops_by_name(&state.board.drops),
            echoes_answered: state.board.echoes.answered,
            endpoints: Vec::new(),
        };
        drop(state);
        ports.sort_unstable();
        let endpoints = ports.into_iter().filter_map(|(_, id)| self.status_of(id)).collect();
        LinkStatus { endpoints, ..status }
    }

    fn status_of(&self, id: SlotId) -> Option<EndpointStatus> {
        let state = self.state.lock();
        let slot = state.board.slots.get(id).filter(|slot| slot.is_bound)?;
        let (port, engine) = (slot.port, &slot.engine);
        let (kind, counters, flows) = (engine.kind(), engine.counters(), engine.flows());
        drop(state);
        Some(EndpointStatus::new(&self.site, port, kind, counters, flows))
    }
}
