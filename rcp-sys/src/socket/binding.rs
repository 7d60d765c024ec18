//! A bound port, which a listener shares with its streams.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use rcp_core::{
    Addr, Cause, Failure, MachineConfig, MessageEndpoint, Multicast, Port, Role, SendError,
    StreamEndpoint, StreamId,
};

use super::address_book::AddressBook;
use super::handover;
use super::resolve::find_node;
use crate::addr::{Named, Node, Written, bad_address};
use crate::config::Choices;
use crate::driver::{Call, Driver};
use crate::link::{LOCAL, LinkSettings, NOT_OWN, Reach};
use crate::unix_server::UnixServer;
use crate::worker::{PortId, Protocol, Source};
use crate::{Config, Counters, Error, LinkInfo, RcpAddr, open_files};

/// What a unicast port is for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Service {
    Messages,
    Streams(Role),
}

#[derive(Debug)]
pub(crate) struct Binding {
    pub driver: Arc<Driver>,
    port: PortId,
    pub local_addr: RcpAddr,
    pub choices: Choices,
    address_book: Mutex<AddressBook>,
    /// Waits for a socket that wants the port, from when its listener has closed.
    offer: Mutex<Option<UnixServer>>,
}

impl Binding {
    /// Binds the address that the application gave.
    pub fn at(addr: Written<'_>, service: Service, config: &Config) -> io::Result<Arc<Self>> {
        let ((host, port), choices) = (addr.parse()?, config.settle()?);
        let reach = match host {
            Named::Node(node) if choices.takes_calls_over_ip() => node.ip().map(Reach::At),
            _ => None,
        };
        let driver = Driver::find(&choices, reach.unwrap_or(reach_of(host)))?;
        let is_own = match host {
            Named::Any | Named::Node(Node::Local(_)) => true,
            Named::Node(node) => driver.settings().is_own(node),
            Named::Name(name) => crate::answers_to(&choices.name, name),
        };
        if !is_own {
            return Err(bad_address(addr, NOT_OWN).into());
        }
        match Self::unicast(Arc::clone(&driver), port, service, choices.clone()) {
            Err(error) if Error::of(&error) == Some(&Error::PortInUse(port)) => {
                handover::request(port);
                Self::unicast(driver, port, service, choices)
            }
            bound => bound,
        }
    }

    /// Binds any port from which `peer` can be reached.
    pub fn towards(peer: Written<'_>, service: Service, config: &Config) -> io::Result<Arc<Self>> {
        let ((host, _), choices) = (peer.parse()?, config.settle()?);
        Self::unicast(Driver::find(&choices, reach_of(host))?, 0, service, choices)
    }

    pub fn new(
        driver: Arc<Driver>,
        port: u16,
        set: Option<Multicast>,
        choices: Choices,
        make: impl FnOnce(MachineConfig<'_>) -> Protocol,
    ) -> io::Result<Arc<Self>> {
        let id = driver.bind(port, set, &choices, make)?;
        let mut call = driver.call(Source { port: id, stream: None }, &choices.wait)?;
        call.transmit();
        let port = call.worker().port(id).number().0;
        drop(call);
        let (local_addr, address_book) =
            (RcpAddr::on(driver.settings().own, port), Mutex::default());
        tracing::debug!(%local_addr, "bound");
        Ok(Arc::new(Self {
            driver,
            port: id,
            local_addr,
            choices,
            address_book,
            offer: Mutex::default(),
        }))
    }

    pub fn call(&self) -> io::Result<Call<'_>> {
        self.driver.call(self.source(None), &self.choices.wait)
    }

    /// One of its streams, or the port as a whole.
    pub fn source(&self, stream: Option<StreamId>) -> Source {
        Source { port: self.port, stream }
    }

    /// Closes the port without waiting for its protocol, after one last batch of frames.
    pub fn unbind(&self, call: &mut Call<'_>) {
        call.transmit();
        call.worker().unbind(self.port);
    }

    /// The same for a port that takes no more streams, if it has none left. Only the goodbyes to
    /// idle sessions could be unsent, and those can be lost.
    pub fn unbind_if_unused(&self, call: &mut Call<'_>) {
        let endpoint = call.protocol().streams();
        if endpoint.is_closed() && !endpoint.has_streams() {
            self.unbind(call);
        } else {
            call.transmit();
        }
    }

    /// Its listener has closed, so any other socket may have the port.
    pub fn offer_port(self: &Arc<Self>) {
        let offer = handover::offer(self);
        // A drop that does not wait leaves the streams' last bytes to the background thread.
        if offer.is_some()
            && let Ok(mut call) = self.call()
        {
            call.protocol().streams_mut().close_with_sessions(Box::new(Arc::clone(self)));
        }
        *self.offer.lock() = offer;
    }

    /// Moves the streams to another port.
    pub fn vacate(&self) {
        if let Err(error) = self.driver.vacate(self.port, &self.choices) {
            return tracing::warn!("a closed listener keeps {}: {error}", self.local_addr);
        }
        self.offer.lock().take();
    }

    /// Closes a port that has never been used.
    pub fn close(&self) {
        if let Ok(mut call) = self.call() {
            self.unbind(&mut call);
        }
    }

    #[inline]
    pub fn settings(&self) -> &LinkSettings {
        self.driver.settings()
    }

    /// Finds a peer. Only the first use of a name may wait.
    #[inline]
    pub fn resolve(&self, peer: Written<'_>) -> io::Result<RcpAddr> {
        self.resolve_at_once(peer).map_or_else(|| self.look_up(peer), Ok)
    }

    #[inline(always)]
    pub fn route(&self, peer: Written<'_>) -> io::Result<Addr> {
        let to = match peer {
            Written::Resolved(addr) => addr,
            _ => self.resolve(peer)?,
        };
        self.settings().route(to)
    }

    /// Finds a peer if that takes no waiting.
    #[inline]
    pub fn resolve_at_once(&self, peer: Written<'_>) -> Option<RcpAddr> {
        match peer {
            Written::Resolved(addr) => Some(addr),
            // In a forked child its lock may belong to a thread that no longer exists.
            _ => self.driver.check_process().ok().and_then(|()| self.address_book.lock().get(peer)),
        }
    }

    #[cold]
    fn look_up(&self, written: Written<'_>) -> io::Result<RcpAddr> {
        self.driver.check_process()?;
        let (host, port) = written.parse()?;
        let node = match (self.settings().look_up(host, written, &self.choices)?, host) {
            (Some(node), _) => node,
            (None, Named::Name(name)) => {
                find_node(|| self.call(), (self.settings(), &self.choices), name, Port(port))?
            }
            (None, _) => unreachable!("only a name can be unknown"),
        };
        let addr = self.identify(RcpAddr::on(node, port))?;
        self.address_book.lock().insert(written, addr);
        Ok(addr)
    }

    /// A peer keeps one address, though it may have several.
    fn identify(&self, addr: RcpAddr) -> io::Result<RcpAddr> {
        let Ok(routed) = self.settings().route(addr) else { return Ok(addr) };
        let known = self.call()?.worker().protocol(self.port).machine().identify(routed);
        Ok(if known == routed { addr } else { self.settings().show(known) })
    }

    pub fn counters(&self) -> Counters {
        self.call().map(|mut call| call.worker().counters(self.port)).unwrap_or_default()
    }

    pub fn link_info(&self) -> LinkInfo {
        let report = self.call().map(|mut call| {
            let links = call.worker().links_mut();
            (links.description().into(), links.counters())
        });
        let (description, counters) = report.unwrap_or_default();
        let interface = self.settings().interfaces.first().map(|interface| interface.name.clone());
        LinkInfo { description, kind: self.settings().link(), interface, counters }
    }

    /// Reports the failure, if there is one.
    pub fn check(&self, call: &mut Call<'_>, failure: Option<Failure>) -> io::Result<()> {
        failure.map_or(Ok(()), |failure| Err(self.report(call, failure)))
    }

    #[cold]
    pub fn report(
        &self,
        call: &mut Call<'_>,
        Failure { peer, cause, in_doubt }: Failure,
    ) -> io::Error {
        // Reaching a peer on this host takes descriptors.
        if (peer.host.link, cause) == (LOCAL, Cause::Unreachable(None))
            && let Some(shortage) = open_files::shortage()
        {
            return shortage.into();
        }
        let addr = self.settings().show(peer);
        let mut book = self.address_book.lock();
        let given = book.text_of(addr).map(|text| text.escape_debug().to_string());
        if matches!(cause, Cause::Unreachable(_) | Cause::Silent) {
            book.forget(addr.node());
            call.worker().forget_host(peer.host);
        }
        Error::Peer { addr, name: given.unwrap_or_else(|| addr.to_string()), cause, in_doubt }
            .into()
    }

    #[cold]
    pub fn refusal(&self, call: &mut Call<'_>, error: SendError, len: usize) -> io::Error {
        match error {
            SendError::TooLong { limit } => Error::TooLong { len, limit }.into(),
            SendError::Failed(failure) => self.report(call, failure),
            SendError::Full => io::ErrorKind::WouldBlock.into(),
            SendError::Backlog(to) => Error::Backlog { client: self.settings().show(to) }.into(),
            SendError::TooManyPeers { limit } => Error::TooManyPeers(limit).into(),
            SendError::Closed => Error::Closed.into(),
        }
    }

    fn unicast(
        driver: Arc<Driver>,
        port: u16,
        service: Service,
        choices: Choices,
    ) -> io::Result<Arc<Self>> {
        Self::new(driver, port, None, choices, |config| match service {
            Service::Messages => Protocol::Messages(MessageEndpoint::new(config)),
            Service::Streams(role) => Protocol::Streams(StreamEndpoint::new(role, config)),
        })
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        self.driver.release(self.port);
    }
}

fn reach_of(host: Named<'_>) -> Reach {
    if matches!(host, Named::Node(Node::Local(_))) { Reach::Localhost } else { Reach::Network }
}
