//! Sharing a [`Worker`] among a program's threads, tasks and descriptors.
//!
//! Whichever thread is in a call polls the worker, so that a frame is found by the thread that
//! wants it. A background thread takes over when none is.
//!
//! | File | Job |
//! |---|---|
//! | `policy`, `sleeps`, `spin` | Decide who polls and who sleeps, and whether to spin. They are pure state machines |
//! | `call` | One call by the application |
//! | `blocking`, `task`, `readiness` | How a thread, a task and a descriptor wait |
//! | `background` | The thread that takes over |
//! | `reactor`, `reactor_choice` | An asynchronous runtime that watches the links for its tasks, and which one does |
//! | `shared_worker`, `state`, `lock`, `flood` | The lock, and what is behind it |
//! | `waiters`, `deferred` | Whom the worker's events wake, once the lock is released |
//! | `exit`, `exit_handler` | Delivering what is left when the process exits |
//! | `platform` | The system's part, which the model check replaces |

mod background;
mod blocking;
mod call;
mod deferred;
mod exit;
mod exit_handler;
mod flood;
mod lock;
mod mode;
mod platform;
mod policy;
mod reactor;
#[cfg_attr(not(feature = "tokio"), expect(dead_code))]
mod reactor_choice;
mod readiness;
mod shared_worker;
mod sleeps;
mod spin;
mod state;
mod status;
mod task;
#[cfg(test)]
mod tests;
mod waiters;

use std::io;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread::{self, JoinHandle};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use rcp_core::names::Identity;
use rcp_core::{MachineConfig, Multicast, Nanos, Port};

pub(crate) use self::call::{Call, Length};
pub(crate) use self::mode::{WaitError, WaitMode};
#[cfg(feature = "tokio")]
pub(crate) use self::reactor::Event;
#[cfg(feature = "tokio")]
pub(crate) use self::reactor_choice::{Reactor, Starter};
pub(crate) use self::readiness::{Direction, Signal};
use self::shared_worker::SharedWorker;
#[cfg(feature = "tokio")]
pub(crate) use self::waiters::TaskId;
use crate::config::Choices;
use crate::diagnosis::{EndpointStatus, LinkStatus};
use crate::link::{LinkSettings, Openers, Reach};
use crate::node_name::spellings;
use crate::os::exit::{ExitStatus, at_exit};
use crate::os::fork::{Generation, PerProcess};
use crate::threads::spawn_without_signals;
use crate::unix_server::UnixServer;
use crate::wait::WaitSettings;
use crate::worker::{Links, NewPort, PortId, Protocol, Source, Worker};
use crate::{Error, LinkKind, open_files};

/// Opening and closing a link takes milliseconds, so it stays this long for the next socket.
const IDLE_TIMEOUT: Nanos = Nanos::from_millis(250);

/// A forked child starts with none, and so never finds this lock held by a thread that it lacks.
static DRIVERS: PerProcess<Mutex<Vec<Weak<Driver>>>> = PerProcess::new();

/// One worker of this process, with its threads.
pub(crate) struct Driver {
    settings: LinkSettings,
    /// Which of the interface's workers it is.
    number: usize,
    generation: Generation,
    openers: Openers,
    shared: SharedWorker,
    threads: Mutex<Threads>,
}

#[derive(Default)]
struct Threads {
    background: Option<JoinHandle<()>>,
    status: Option<UnixServer>,
}

impl Driver {
    /// The driver that these settings ask for, opened if need be.
    pub fn find(choices: &Choices, reach: Reach) -> io::Result<Arc<Self>> {
        Self::find_or_open(choices, reach).map_err(open_files::explain)
    }

    fn find_or_open(choices: &Choices, reach: Reach) -> io::Result<Arc<Self>> {
        let (mut settings, number) = (LinkSettings::locate(choices, reach)?, choices.worker);
        // Dropped after the list's lock, since the last reference may run destructors.
        let open: Vec<Arc<Self>>;
        let mut drivers = DRIVERS.get().lock().unwrap_or_else(PoisonError::into_inner);
        drivers.retain(|driver| driver.strong_count() > 0);
        open = drivers.iter().filter_map(Weak::upgrade).collect();
        let serves = |driver: &&Arc<Self>| {
            driver.number == number
                && driver.settings.is(&settings)
                && !driver.shared.have_links_failed()
        };
        if let Some(driver) = open.iter().find(serves) {
            return Ok(Arc::clone(driver));
        }
        at_exit(deliver_at_exit);
        let (links, description) = settings.open_links()?;
        let openers = Openers::of(&links);
        let shared = SharedWorker::new(Worker::new(Links::new(links, description)))?;
        let (generation, threads) = (Generation::current(), Mutex::default());
        let driver = Arc::new(Self { settings, number, generation, openers, shared, threads });
        drivers.push(Arc::downgrade(&driver));
        Ok(driver)
    }

    #[inline]
    pub fn settings(&self) -> &LinkSettings {
        &self.settings
    }

    /// What must be polled to do the background thread's job. It keeps no link open.
    pub fn epoll(&self) -> io::Result<Epoll> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for descriptor in self.shared.wakeups().descriptors() {
            epoll.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        }
        Ok(epoll)
    }

    #[inline(always)]
    pub fn call<'a>(&'a self, source: Source, wait: &'a WaitSettings) -> io::Result<Call<'a>> {
        self.check_process()?;
        Ok(Call::new(self.shared.lock(), source, wait))
    }

    /// The same for a send that may block, and so may be made to wait for its turn.
    #[inline(always)]
    pub fn call_to_send<'a>(
        &'a self,
        source: Source,
        wait: &'a WaitSettings,
    ) -> io::Result<Call<'a>> {
        self.check_process()?;
        Ok(Call::new(self.shared.lock_to_send(), source, wait))
    }

    #[cfg(feature = "tokio")]
    pub fn offer_reactor(&self, starter: impl FnOnce() -> Starter) {
        self.shared.lock().tasks.reactor.offer(starter);
    }

    /// What a reactor must watch, and what to report when each becomes readable.
    #[cfg(feature = "tokio")]
    pub fn reactor_sources(&self) -> impl Iterator<Item = (Arc<std::os::fd::OwnedFd>, Event)> {
        let events = [Event::SameHost].into_iter().chain(std::iter::repeat(Event::Network));
        self.shared.wakeups().links().iter().cloned().zip(events)
    }

    #[cfg(feature = "tokio")]
    pub fn on_reactor_event(&self, event: Event) {
        if self.check_process().is_ok() {
            reactor::on_event(&mut self.shared.lock(), event);
        }
    }

    /// Fails in a forked child, where the lock may belong to a thread that no longer exists.
    #[inline]
    pub fn check_process(&self) -> Result<(), Error> {
        if self.generation.is_inherited() { Err(Error::Forked) } else { Ok(()) }
    }

    /// Opens a port, or any free one for zero, and joins `set`, for what `make` builds.
    pub fn bind(
        self: &Arc<Self>,
        port: u16,
        set: Option<Multicast>,
        choices: &Choices,
        make: impl FnOnce(MachineConfig<'_>) -> Protocol,
    ) -> io::Result<PortId> {
        let (number, sockets) = self.openers.open_port(port)?;
        let set = set.map(|set| self.openers.join(set).map(|opened| (set, opened))).transpose()?;
        let (settings, seed) = (choices.protocol.clone(), rcp_core::unguessable());
        let identity = self.identity(number, choices);
        let port = NewPort { number, sockets, set, identity, settings, seed };
        let mut locked = self.shared.lock();
        locked.peer_timeout = locked.peer_timeout.max(port.settings.peer_timeout);
        let id = locked.worker.bind(port, make)?;
        drop(locked);
        if choices.background {
            self.start_background().inspect_err(|_| self.release(id))?;
        }
        Ok(id)
    }

    /// Moves the streams of a closed listener to any free port, and closes the one that they had.
    pub fn vacate(&self, id: PortId, choices: &Choices) -> io::Result<()> {
        let (number, sockets) = self.openers.open_port(0)?;
        let identity = self.identity(number, choices);
        let mut call = self.call(Source { port: id, stream: None }, &choices.wait)?;
        let unused = call.worker().renumber(id, number, sockets, identity);
        call.transmit();
        drop(call);
        unused.map(drop)
    }

    fn identity(&self, number: Port, choices: &Choices) -> Identity {
        let (key, addressing) = (choices.protocol.key.clone(), self.settings.addressing());
        Identity::new(spellings(&choices.name), number, key, addressing)
    }

    /// The application has done with a port. It closes when its protocol has finished, or at once
    /// if no background thread would see to that.
    pub fn release(&self, id: PortId) {
        if self.generation.is_inherited() {
            return;
        }
        let mut locked = self.shared.lock();
        if !locked.policy.has_background() {
            locked.worker.unbind(id);
        }
        locked.worker.release(id);
        if locked.worker.has_ports() {
            return;
        }
        locked.step(|policy, _| policy.wake_background());
        if self.idle_timeout() == Nanos::ZERO {
            background::end_epoch(&mut locked);
            let background = self.threads().background.take();
            drop(locked);
            // The thread keeps the link open. A destructor that it runs may be the caller, though.
            if let Some(other) = background.filter(|it| it.thread().id() != thread::current().id())
            {
                _ = other.join();
            }
        }
    }

    /// Starts the background thread, unless it runs. A port must be bound, or it would soon end.
    pub fn start_background(self: &Arc<Self>) -> io::Result<()> {
        let Some(epoch) = background::begin_epoch(&mut self.shared.lock()) else { return Ok(()) };
        self.spawn(epoch)
            .map_err(open_files::explain)
            .inspect_err(|_| background::end_epoch(&mut self.shared.lock()))
    }

    fn spawn(self: &Arc<Self>, epoch: u64) -> io::Result<()> {
        let mut threads = self.threads();
        if threads.status.is_none() {
            // Not a strong reference, so that a stalled client keeps no link open.
            let driver = Arc::downgrade(self);
            threads.status = Some(status::serve(move || Some(driver.upgrade()?.status()))?);
        }
        let driver = Arc::clone(self);
        let run = move || background::run(&driver.shared, epoch, driver.idle_timeout());
        threads.background = Some(spawn_without_signals("rcp", run)?);
        Ok(())
    }

    /// An XDP link is closed at once, since no other process can have it meanwhile.
    fn idle_timeout(&self) -> Nanos {
        if self.settings.link() == Some(LinkKind::Xdp) { Nanos::ZERO } else { IDLE_TIMEOUT }
    }

    fn threads(&self) -> std::sync::MutexGuard<'_, Threads> {
        self.threads.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// It holds the lock only to copy one port's figures at a time.
    fn status(&self) -> LinkStatus {
        let mut locked = self.shared.lock();
        let (mut status, ports) = (locked.worker.status(), locked.worker.bound_ports());
        drop(locked);
        for id in ports {
            let locked = self.shared.lock();
            let Some(port) = locked.worker.bound_port(id) else { continue };
            let (number, it) = (port.number(), port.protocol());
            let (kind, counters, flows) = (it.kind(), it.counters(), (it.flows(), it.paths()));
            drop(locked);
            status.endpoints.push(EndpointStatus::new(
                &self.settings,
                number,
                kind,
                counters,
                flows,
            ));
        }
        status
    }
}

fn deliver_at_exit(status: ExitStatus) {
    let drivers = DRIVERS.get().lock().unwrap_or_else(PoisonError::into_inner).clone();
    exit_handler::run(drivers.iter().filter_map(Weak::upgrade).collect(), status);
}

impl AsRef<SharedWorker> for Driver {
    fn as_ref(&self) -> &SharedWorker {
        &self.shared
    }
}

impl std::fmt::Debug for Driver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.settings.fmt(f)
    }
}
