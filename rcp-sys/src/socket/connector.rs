//! The port and the session that a process's streams to one listener share.
//!
//! The first `connect` reads the settings, looks the name up and binds the port. Further ones with
//! the same address and settings only add a stream. The port closes when its session ends.

use std::io;
use std::sync::{Arc, OnceLock, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;
use rcp_core::{Addr, Cause, Role};

use super::binding::{Binding, Service};
use crate::addr::OwnedAddr;
use crate::config::Environment;
use crate::namespace::Namespace;
use crate::os::fork::PerProcess;
use crate::{Config, Error, LinkKind, RcpStream};

/// How often a `connect` starts again on finding that its session is over.
const REPEATS: usize = 2;

/// Each address has one for each choice of settings.
static CONNECTORS: PerProcess<Mutex<HashMap<OwnedAddr, Vec<Arc<Connector>>>>> = PerProcess::new();

pub(crate) struct Connector {
    addr: OwnedAddr,
    config: Config,
    surroundings: (Namespace, Environment),
    /// The port and the listener once they are known, or `None` if that has failed.
    route: OnceLock<Option<(Weak<Binding>, Addr)>>,
    /// Tasks that connect at once take turns, so that only the first needs a thread.
    #[cfg(feature = "tokio")]
    turn: tokio::sync::Mutex<()>,
}

impl Connector {
    /// Starts to open a stream if there is a session for it, which takes no waiting.
    /// Otherwise returns what will [bind](Self::bind) a port for one.
    pub fn open_shared(addr: &OwnedAddr, config: &Config) -> Result<RcpStream, Arc<Self>> {
        let surroundings = (Namespace::current(), Environment::current());
        loop {
            let mut all = CONNECTORS.get().lock();
            let fits = |it: &&Arc<Self>| it.config == *config && it.surroundings == surroundings;
            let Some(found) = all.get(addr).into_iter().flatten().find(fits).cloned() else {
                let new = Arc::new(Self::new(addr.clone(), config.clone(), surroundings));
                all.entry(addr.clone()).or_default().push(Arc::clone(&new));
                return Err(new);
            };
            drop(all);
            if found.route.get().is_none() {
                return Err(found);
            }
            match found.open() {
                Some(stream) => return Ok(stream),
                None => found.forget(),
            }
        }
    }

    /// Binds a port and starts to open a stream from it. That reads files, and may ask for a name.
    pub fn bind(self: &Arc<Self>) -> io::Result<RcpStream> {
        if let Some(stream) = self.open() {
            return Ok(stream);
        }
        self.try_bind().inspect_err(|_| {
            if self.route.set(None).is_ok() {
                self.forget();
            }
        })
    }

    /// The same for a task.
    #[cfg(feature = "tokio")]
    pub async fn bind_in_pool(self: Arc<Self>) -> io::Result<RcpStream> {
        // After a failure each tries for itself, and need not wait for the others.
        let _turn = Some(self.turn.lock().await).filter(|_| self.route.get().is_none());
        if let Some(stream) = self.open() {
            return Ok(stream);
        }
        let connector = Arc::clone(&self);
        tokio::task::spawn_blocking(move || connector.bind()).await?
    }

    /// Whether a `connect` that has failed like this, after so many repeats, should start again:
    /// the session was an old one, and the listener has ended it or restarted.
    pub fn should_repeat(error: &io::Error, repeats: usize) -> bool {
        let Some(Error::Peer { cause, .. }) = Error::of(error) else { return false };
        repeats < REPEATS && matches!(cause, Cause::Restarted | Cause::Closed)
    }

    fn new(addr: OwnedAddr, config: Config, surroundings: (Namespace, Environment)) -> Self {
        Self {
            addr,
            config,
            surroundings,
            route: OnceLock::new(),
            #[cfg(feature = "tokio")]
            turn: tokio::sync::Mutex::new(()),
        }
    }

    /// Starts to open a stream, if the port has been bound and has not closed.
    fn open(&self) -> Option<RcpStream> {
        let (binding, peer) = self.route.get()?.as_ref()?;
        let binding = binding.upgrade()?;
        let mut call = binding.call().ok()?;
        if call.check_links().is_err() {
            // Nothing else would end the session, since no timers run any more.
            call.protocol().streams_mut().abandon();
            return None;
        }
        let now = call.read_clock();
        let id = call.protocol().streams_mut().connect(now, *peer).ok()?;
        call.transmit();
        drop(call);
        Some(RcpStream::on(binding, id, *peer))
    }

    fn try_bind(self: &Arc<Self>) -> io::Result<RcpStream> {
        let addr = self.addr.written();
        let binding = Binding::towards(addr, Service::Streams(Role::Connector), &self.config)?;
        let peer = binding.route(addr).inspect_err(|_| binding.close())?;
        // An xdp link must be free for other processes as soon as this one has done with it.
        let lingers =
            binding.choices.background && binding.settings().link() != Some(LinkKind::Xdp);
        let mut call = binding.call()?;
        if self.route.set(Some((Arc::downgrade(&binding), peer))).is_err() {
            // Another thread has been quicker.
            drop(call);
            if let Some(stream) = self.open() {
                binding.close();
                return Ok(stream);
            }
            call = binding.call()?;
        }
        if !binding.choices.waits_for_listener {
            let port = call.port();
            call.worker().heed_refusals(port);
        }
        let now = call.read_clock();
        let endpoint = call.protocol().streams_mut();
        let opened = endpoint.connect(now, peer);
        if !lingers {
            endpoint.stop_lingering();
        }
        let _binding = lingers.then(|| Arc::clone(&binding));
        endpoint.close_with_sessions(Box::new(Keeper { connector: Arc::clone(self), _binding }));
        call.transmit();
        let id = opened.map_err(|error| binding.refusal(&mut call, error, 0))?;
        drop(call);
        Ok(RcpStream::on(binding, id, peer))
    }

    /// No later `connect` finds it.
    fn forget(&self) {
        let mut all = CONNECTORS.get().lock();
        let Some(alike) = all.get_mut(&self.addr) else { return };
        alike.retain(|other| !std::ptr::eq(&**other, self));
        if alike.is_empty() {
            all.remove(&self.addr);
        }
    }
}

/// Lasts as long as the session does, and keeps its port bound while it has no stream.
struct Keeper {
    connector: Arc<Connector>,
    _binding: Option<Arc<Binding>>,
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.connector.forget();
    }
}
