//! The exchanges that need no session: queries for names, and the echoes of `rcp-ctl doctor`.

use foldhash::HashMap;
use rcp_core::echo::{self, Addressee, Responder};
use rcp_core::names::{Identity, LookupError, LookupId, NameServer, Request, Resolver};
use rcp_core::{Addr, Frame, Host, Multicast, Port, Time};

use super::links::Links;
use super::port::{BoundPort, PortId};
use super::ports::Ports;
use crate::link::LOCAL;
use crate::namespace;

const MAX_WAITING_ECHOES: usize = 256;

struct Echo {
    request: echo::Request,
    responder: Responder,
    from: Port,
    to: Addr,
}

pub(super) struct Discovery {
    names: NameServer,
    host_id: [u8; 8],
    resolver: Resolver,
    /// The port that has started each look-up.
    askers: HashMap<LookupId, PortId>,
    echoes: Vec<Echo>,
    /// If this grows while the asker hears nothing, frames pass one way only.
    echoes_answered: u64,
    deadline: Time,
}

impl Default for Discovery {
    fn default() -> Self {
        let (names, resolver, askers, echoes) = Default::default();
        Self {
            names,
            host_id: namespace::host_id(),
            resolver,
            askers,
            echoes,
            echoes_answered: 0,
            deadline: Time::NEVER,
        }
    }
}

impl Discovery {
    pub fn add(&mut self, identity: &Identity) {
        self.names.add(identity);
    }

    pub fn remove(&mut self, identity: &Identity) {
        self.names.remove(identity);
    }

    /// Takes a frame unless it is for a port's protocol, and returns whether it did.
    #[inline]
    pub fn claims(&mut self, host: Host, frame: &Frame<'_>, ports: &Ports) -> bool {
        if frame.is_echo() {
            self.on_echo(host, frame, ports);
        } else if frame.is_shared() && frame.destination() == Multicast::EVERYONE.port {
            if host.link != LOCAL {
                self.names.handle_frame(host, frame);
            }
            if !self.names.has_answers() {
                return true;
            }
        } else if !self.resolver.handle_frame(host, frame) {
            return false;
        }
        self.deadline = Time(0);
        true
    }

    /// When to call [`Discovery::transmit`].
    #[inline]
    pub fn deadline(&self) -> Time {
        self.deadline
    }

    /// Adds what is due to the batches, and tells `on_finished` whose look-ups have finished.
    /// A frame that does not fit is dropped, since its question will be put again.
    pub fn transmit(&mut self, now: Time, links: &mut Links, mut on_finished: impl FnMut(PortId)) {
        while let Some(answer) = self.names.poll_answer() {
            let asker = answer.destination().host;
            if let Some(source) = links.source_towards(asker) {
                answer.transmit(source, self.host_id, &mut links.batches()[asker.link.index()]);
            }
        }
        while let Some(Echo { request, responder, from, to }) = self.echoes.pop() {
            if let Addressee::HostWithoutPort(_) = request.addressee
                && !links.is_vacant(request.port)
            {
                continue;
            }
            let batch = &mut links.batches()[to.host.link.index()];
            if let Some(reply) = request.reply(&responder, (from, to.port), batch.profile()) {
                self.echoes_answered += u64::from(batch.push(from, to, &reply));
            }
        }
        if self.resolver.poll_transmit(now, links.batches()) {
            self.askers.values().for_each(|asker| on_finished(*asker));
        }
        self.deadline = self.resolver.deadline();
    }

    pub fn start_lookup(&mut self, now: Time, asker: PortId, request: &Request<'_>) -> LookupId {
        let lookup = self.resolver.start(now, request);
        self.askers.insert(lookup, asker);
        self.deadline = self.deadline.min(self.resolver.deadline());
        lookup
    }

    pub fn result(&self, lookup: LookupId) -> Option<Result<Host, LookupError>> {
        self.resolver.result(lookup)
    }

    pub fn end_lookup(&mut self, lookup: LookupId) -> Option<Result<Host, LookupError>> {
        let result = self.result(lookup);
        self.resolver.remove(lookup);
        self.askers.remove(&lookup);
        result
    }

    pub fn forget_host(&mut self, host: Host) {
        self.resolver.forget_host(host);
    }

    pub fn echoes_answered(&self) -> u64 {
        self.echoes_answered
    }

    fn on_inquiry(&mut self, request: echo::Request, to: Addr, ports: &Ports) {
        let first = self.echoes.len();
        for port in ports.starting_with(request.port).take(MAX_WAITING_ECHOES - first) {
            if port.number() == request.port {
                return;
            }
            let responder = Responder { port: Port(0), ..port.identity().responder() };
            if self.echoes[first..].iter().all(|echo| echo.responder.key != responder.key) {
                self.echoes.push(Echo { request, responder, from: Multicast::EVERYONE.port, to });
            }
        }
    }

    /// One socket replies for the worker: the one that is asked about, or else any.
    #[cold]
    fn on_echo(&mut self, host: Host, frame: &Frame<'_>, ports: &Ports) {
        let Some(request) = echo::Request::made_by(frame) else { return };
        let mut identities = ports.starting_with(request.port).map(BoundPort::identity);
        let identity = match request.addressee {
            Addressee::Host(_) => identities.next(),
            Addressee::HostWithoutPort(_) => {
                // The asker may have any of their keys, and believes no other.
                return self.on_inquiry(request, Addr { host, port: frame.source() }, ports);
            }
            // Most are for other nodes, and those must not cost a walk over every port.
            Addressee::Name(name) if !self.names.has_name(name) => None,
            Addressee::Name(name) => identities.find(|identity| identity.has_name(name)),
        };
        if let Some(identity) = identity.filter(|_| self.echoes.len() < MAX_WAITING_ECHOES) {
            let (from, to) = (frame.destination(), Addr { host, port: frame.source() });
            self.echoes.push(Echo { request, responder: identity.responder(), from, to });
        }
    }
}
