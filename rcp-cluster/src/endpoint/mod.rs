//! Tagged messages, put, get and atomics on raw memory, with a queue of completions.
//!
//! The application's calls drive an endpoint. While it makes none, a thread does, so that its peers'
//! operations complete while it computes.

mod credit;
mod engine;
mod matcher;
mod one_sided;
mod operations;
mod peers;
mod regions;
mod types;
mod wire;

use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::{Condvar, Mutex, MutexGuard};
use rcp_sys::{Config, RcpSocket};

pub use self::engine::{Atomic, Engine};
pub use self::matcher::Unexpected;
pub use self::regions::{Access, Region, Regions};
use self::types::EndpointId;
pub use self::types::{
    Completion, Envelope, Label, Location, Name, Notice, Pattern, PeerId, Space, Until,
};
pub use self::wire::MAX_INLINE_BYTES;
use crate::Result;
pub use crate::memory::{Source, Target};

/// The most bytes that one atomic operation covers.
pub const MAX_ATOMIC_BYTES: usize = 16 << 10;

/// The thread takes over once the application has not polled for this long.
const TAKEOVER: Duration = Duration::from_millis(1);
/// A send's failure wakes nobody, so no wait is longer.
const LONGEST_WAIT: Duration = Duration::from_millis(50);
/// Nor does room in the socket.
const WAIT_FOR_ROOM: Duration = Duration::from_micros(200);
/// By then the goodbyes have arrived, and only answers to peers that have gone can be left.
const LINGER: Duration = Duration::from_millis(50);

/// One socket's worth of peers and operations. `C` is the context that tells operations apart.
///
/// Dropping it delivers what was sent eagerly, and says goodbye. Peers take any other end for a death.
pub struct Endpoint<C: Send + 'static> {
    shared: Arc<Shared<C>>,
    name: Name,
    thread: Option<JoinHandle<()>>,
}

struct Shared<C> {
    socket: Arc<RcpSocket>,
    state: Mutex<State<C>>,
    /// Wakes the threads that wait behind the leader.
    progressed: Condvar,
}

struct State<C> {
    engine: Engine<C>,
    /// Whether one of the application's threads waits on the socket. Nobody else may then read it,
    /// or that thread could sleep through its own completion.
    has_leader: bool,
    /// Whether the application has polled since the thread last looked.
    has_polled: bool,
    is_closed: bool,
}

impl<C: Send + 'static> Endpoint<C> {
    /// Binds `address`, such as `:0`. Its peers can use the memory in `regions`.
    pub fn bind(address: &str, config: &Config, regions: Arc<Regions>) -> Result<Self> {
        let socket = Arc::new(RcpSocket::bind_with(address, config)?);
        socket.watch_peers()?;
        let mut id = EndpointId([0; 8]);
        getrandom::fill(&mut id.0).map_err(io::Error::other)?;
        let name = Name::new(id, &socket.advertised_addr()?.to_string());
        let engine = Engine::new(Arc::clone(&socket), regions, id);
        let state = State { engine, has_leader: false, has_polled: false, is_closed: false };
        let shared =
            Arc::new(Shared { socket, state: Mutex::new(state), progressed: Condvar::new() });
        let thread = thread::Builder::new().name("rcp-progress".into()).spawn({
            let shared = Arc::clone(&shared);
            move || shared.stand_in()
        })?;
        Ok(Self { shared, name, thread: Some(thread) })
    }

    /// What its peers must [`insert`](Engine::insert).
    pub fn name(&self) -> Name {
        self.name
    }

    /// Gives this thread the endpoint's operations.
    #[inline]
    pub fn lock(&self) -> Guard<'_, C> {
        Guard { shared: &self.shared, state: self.shared.state.lock() }
    }
}

impl<C: Send + 'static> Drop for Endpoint<C> {
    fn drop(&mut self) {
        let (mut guard, mut told) = (self.lock(), HashMap::default());
        while !guard.leave(&mut told) {
            guard.wait(WAIT_FOR_ROOM);
        }
        guard.state.is_closed = true;
        drop(guard);
        _ = self.shared.socket.set_linger(Some(LINGER)).and_then(|()| self.shared.socket.close());
        self.thread.take().map(JoinHandle::join);
    }
}

impl<C> Shared<C> {
    /// The body of the thread.
    fn stand_in(&self) {
        let mut state = self.state.lock();
        while !state.is_closed && !state.engine.is_broken() {
            if std::mem::take(&mut state.has_polled) || state.has_leader {
                MutexGuard::unlocked(&mut state, || thread::sleep(TAKEOVER));
                continue;
            }
            if !state.engine.poll(&self.socket) {
                state.engine.look_for_losses();
            }
            self.progressed.notify_all();
            self.await_message(&mut state, LONGEST_WAIT);
        }
    }

    fn await_message(&self, state: &mut MutexGuard<'_, State<C>>, timeout: Duration) {
        let limit = if state.engine.is_waiting_for_room() { WAIT_FOR_ROOM } else { LONGEST_WAIT };
        // The next poll meets any error again.
        MutexGuard::unlocked(state, || _ = self.socket.wait_readable(Some(timeout.min(limit))));
    }
}

/// An endpoint that is locked.
pub struct Guard<'a, C> {
    shared: &'a Shared<C>,
    state: MutexGuard<'a, State<C>>,
}

impl<C> Guard<'_, C> {
    /// Takes what has come, without waiting.
    #[inline]
    pub fn progress(&mut self) {
        self.state.has_polled = true;
        if !self.state.has_leader {
            self.state.engine.poll(&self.shared.socket);
        }
    }

    /// Lets go of the lock until something has come, or for at most `timeout`, and makes progress.
    /// It may return with nothing new.
    #[inline]
    pub fn wait(&mut self, timeout: Duration) {
        let Self { shared, state } = self;
        if state.has_leader {
            shared.progressed.wait_for(state, timeout.min(LONGEST_WAIT));
            return;
        }
        state.has_leader = true;
        shared.await_message(state, timeout);
        (state.has_leader, state.has_polled) = (false, true);
        if !state.engine.poll(&shared.socket) {
            state.engine.look_for_losses();
        }
        shared.progressed.notify_all();
    }
}

impl<C> Deref for Guard<'_, C> {
    type Target = Engine<C>;

    #[inline]
    fn deref(&self) -> &Engine<C> {
        &self.state.engine
    }
}

impl<C> DerefMut for Guard<'_, C> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Engine<C> {
        &mut self.state.engine
    }
}
