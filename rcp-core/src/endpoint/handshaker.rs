//! A port's handshakes, as initiator and as responder, and its other frames outside any session.

use std::collections::VecDeque;

use zerocopy::TryFromBytes;

use crate::crypto::Secret;
use crate::handshake::{Agreement, HalfOpen, IncomingHello, Initiator, Offer, Output, Reply};
use crate::handshake::{parameters, refusal};
use crate::session::Session;
use crate::table::{Client, Entry, Lifetime, SessionTable};
use crate::wire::{Hello, Refusal, Service, SessionId, Verdict, Welcome};
use crate::{Addr, Batch, Cause, DropReason, Frame, Job, JobOutput, LinkProfile, MachineConfig};
use crate::{PeerId, Port, SendError, Settings, Time};

/// The most frames that wait to go out on behalf of no session.
const MAX_STATELESS_FRAMES: usize = 2048;

/// Which way a port's sessions are opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It accepts sessions that peers open.
    Listener,
    /// It only opens sessions itself.
    Connector,
}

#[derive(Debug)]
pub(crate) struct Handshaker {
    port: Port,
    role: Role,
    settings: Settings,
    links: Vec<LinkProfile>,
    rng: fastrand::Rng,
    half_open: HalfOpen,
    /// An initiator has one at most, and the responder's come at a limited rate.
    jobs: VecDeque<Job>,
    stateless_frames: VecDeque<(Addr, Vec<u8>)>,
}

impl Handshaker {
    pub fn new(
        role: Role,
        MachineConfig { port, settings, links, seed, .. }: MachineConfig<'_>,
    ) -> Self {
        Self {
            port,
            role,
            settings,
            links: links.to_vec(),
            rng: fastrand::Rng::with_seed(seed),
            half_open: HalfOpen::default(),
            jobs: VecDeque::new(),
            stateless_frames: VecDeque::new(),
        }
    }

    #[inline]
    pub fn port(&self) -> Port {
        self.port
    }

    #[inline]
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn links(&self) -> &[LinkProfile] {
        &self.links
    }

    pub fn set_links(&mut self, links: &[LinkProfile]) {
        self.links = links.to_vec();
    }

    /// Whether it has neither a frame nor a job.
    #[inline]
    pub fn is_quiet(&self) -> bool {
        self.stateless_frames.is_empty() && self.jobs.is_empty()
    }

    #[inline]
    pub fn poll_job(&mut self) -> Option<Job> {
        self.jobs.pop_front()
    }

    /// Queues a frame that belongs to no session. If there is no room, it is as good as lost.
    pub fn send_stateless(&mut self, to: Addr, frame: Vec<u8>) {
        if self.stateless_frames.len() < MAX_STATELESS_FRAMES {
            self.stateless_frames.push_back((to, frame));
        }
    }

    pub fn refuse(&mut self, from: Addr, frame: &Frame<'_>, reason: Refusal) {
        self.send_stateless(from, refusal(frame, reason));
    }

    #[inline]
    pub fn has_frames(&self) -> bool {
        !self.stateless_frames.is_empty()
    }

    /// Returns how many frames it has added to the batches.
    pub fn transmit(&mut self, batches: &mut [Batch]) -> u64 {
        let waiting = self.stateless_frames.len();
        while let Some((to, frame)) = self.stateless_frames.front()
            && batches[to.host.link.index()].push(self.port, *to, frame)
        {
            self.stateless_frames.pop_front();
        }
        (waiting - self.stateless_frames.len()) as u64
    }

    /// Adds a peer to the table, and starts a handshake with it.
    pub fn connect<C: Client>(
        &mut self,
        to: Addr,
        table: &mut SessionTable<C>,
    ) -> Result<PeerId, SendError> {
        let limit = self.settings.max_peers;
        if table.entries().len() >= limit {
            return Err(SendError::TooManyPeers { limit });
        }
        let id = table.connect(to, self.new_initiator(to, SessionId::default(), table));
        self.write_hello(id, table);
        Ok(id)
    }

    pub fn on_hello<C: Client>(
        &mut self,
        from: Addr,
        frame: &Frame<'_>,
        table: &mut SessionTable<C>,
    ) -> Result<(), DropReason> {
        if let Some(offer) = self.half_open.made_to(from, frame) {
            self.send_stateless(from, offer.welcome.clone());
            return Ok(());
        }
        let incoming =
            IncomingHello::read(frame, self.settings.key.as_ref()).map_err(|reason| {
                self.refuse(from, frame, reason);
                match reason {
                    Refusal::OtherVersion => DropReason::OtherVersion,
                    _ => DropReason::NotAuthentic,
                }
            })?;
        let (hello, link) = (incoming.hello(), from.host.link.index());
        if !self.links[link].is_own(hello.destination) || !from.host.matches(hello.source) {
            return Err(DropReason::Misdirected);
        }
        // A welcome is the proof that the initiator's earlier session is gone, so it must be true.
        if table.entries().find_by_local_id(SessionId(hello.previous.get())).is_some() {
            return Err(DropReason::Duplicate);
        }
        if let Some(entry) = initiating(table, frame.session()).filter(|it| it.addr() == from) {
            self.on_own_hello(entry.id(), hello, table);
            return Ok(());
        }
        if frame.is_keyed() && !self.half_open.may_agree_on_key(table.now()) {
            return Err(DropReason::NoRoom);
        }
        let verdict = self.verdict(from, hello.service, table);
        let parameters = parameters(self.unused_id(table), &self.settings, &self.links[link]);
        let hello = frame.body.into();
        let job = Job::new(move || {
            let (welcome, agreement) = incoming.answer(&Welcome { parameters, verdict });
            Output::WelcomeWritten(verdict, Offer { peer: from, agreement, hello, welcome })
        });
        self.submit(job, table);
        Ok(())
    }

    pub fn on_welcome<C: Client>(
        &mut self,
        frame: &Frame<'_>,
        table: &mut SessionTable<C>,
    ) -> Result<(), DropReason> {
        frame.check_version()?;
        let (_, initiator) =
            wake_initiator(table, frame.session()).ok_or(DropReason::UnknownSession)?;
        if frame.is_keyed() != self.settings.key.is_some() {
            return Err(DropReason::NotAuthentic);
        }
        let job = initiator.read_welcome(frame.body).ok_or(DropReason::NoRoom)?;
        self.submit(job, table);
        Ok(())
    }

    pub fn on_refusal<C: Client>(
        &mut self,
        from: Addr,
        frame: &Frame<'_>,
        table: &mut SessionTable<C>,
    ) -> Result<(), DropReason> {
        let reason = Refusal::try_read_from_bytes(frame.body).map_err(|_| DropReason::Malformed)?;
        if let Some((id, initiator)) = wake_initiator(table, frame.session()) {
            // A refusal can be forged, so it ends only a handshake that no key protects anyway.
            if let Some(cause) =
                initiator.on_refusal(reason).filter(|_| self.settings.key.is_none())
            {
                self.on_reply(id, Reply::Declined(cause), table);
            }
            return Ok(());
        }
        table.catch_up();
        let entry = table.entries().find(&from).ok_or(DropReason::UnknownSession)?;
        let session = entry.session().filter(|session| session.peer_id() == frame.session());
        let (id, session) = (entry.id(), session.ok_or(DropReason::UnknownSession)?);
        if session.is_closing() {
            table.end(id, Cause::Closed);
        } else if session.path().probe().has_fired() && entry.initiator().is_none() {
            // Only a handshake can prove the claim, and only a silent peer makes it worth one.
            table.verify(id, self.new_initiator(from, frame.session(), table));
            self.write_hello(id, table);
        }
        Ok(())
    }

    /// Makes a session of the half-open one that this frame is the first of.
    #[cold]
    pub fn accept<C: Client>(
        &mut self,
        from: Addr,
        frame: &Frame<'_>,
        table: &mut SessionTable<C>,
    ) -> Result<PeerId, DropReason> {
        let Some(offer) = self.half_open.get(frame.session()) else {
            self.refuse(from, frame, Refusal::UnknownSession);
            return Err(DropReason::UnknownSession);
        };
        let addr = offer.peer;
        let mut session = self.new_session(table.now(), addr, offer.agreement.clone());
        session.open(frame, &mut Vec::new())?;
        if self.verdict(addr, C::SERVICE, table) != Verdict::Accepted {
            return Err(DropReason::NoRoom);
        }
        // In a simultaneous open, the session whose initiator has the greater id goes through.
        let ours = table.entries().find(&addr).and_then(Entry::session);
        if ours.is_some_and(|ours| !ours.is_confirmed() && ours.local_id() > session.peer_id()) {
            return Err(DropReason::Duplicate);
        }
        let id = table.establish(addr, session);
        table.client_mut().on_accepted(id);
        Ok(id)
    }

    /// A session with this peer is confirmed, so no half-open one may displace it.
    pub fn on_confirmed(&mut self, peer: Addr) {
        self.half_open.withdraw(peer);
    }

    pub fn on_job<C: Client>(&mut self, output: JobOutput, table: &mut SessionTable<C>) {
        match output.into_inner() {
            Output::HelloWritten { id, exchange, frame } => {
                if let Some((_, initiator)) = wake_initiator(table, id) {
                    initiator.on_hello_written(exchange, frame);
                }
            }
            Output::WelcomeRead { id, exchange, welcome } => {
                let Some((id, initiator)) = wake_initiator(table, id) else { return };
                match initiator.on_welcome_read(exchange, welcome) {
                    Some(reply) => self.on_reply(id, reply, table),
                    None => table.counters_mut().drops.count(DropReason::NotAuthentic),
                }
            }
            // Its id was unused when the job began, and may have been drawn again since.
            Output::WelcomeWritten(_, offer) if self.is_in_use(offer.agreement.local, table) => {}
            Output::WelcomeWritten(verdict, offer) => {
                self.send_stateless(offer.peer, offer.welcome.clone());
                if verdict == Verdict::Accepted {
                    self.half_open.insert(offer);
                }
            }
        }
    }

    /// Without a key there is nothing slow in a job, so it runs at once.
    fn submit<C: Client>(&mut self, job: Job, table: &mut SessionTable<C>) {
        match self.settings.key {
            Some(_) => self.jobs.push_back(job),
            None => self.on_job(job.run(), table),
        }
    }

    fn write_hello<C: Client>(&mut self, id: PeerId, table: &mut SessionTable<C>) {
        if let Some(initiator) = table.wake_initiator(id) {
            let job = initiator.write_hello(self.settings.key.clone());
            self.submit(job, table);
        }
    }

    fn on_reply<C: Client>(&mut self, id: PeerId, reply: Reply, table: &mut SessionTable<C>) {
        let Some(entry) = table.entries().get(id) else { return };
        let (addr, is_bound_to_old) =
            (entry.addr(), C::LIFETIME == Lifetime::Explicit && entry.is_confirmed());
        match reply {
            Reply::Busy => self.write_hello(id, table),
            _ if is_bound_to_old => table.end(id, Cause::Restarted),
            Reply::Declined(cause) => table.end(id, cause),
            Reply::Accepted(agreement) => {
                _ = table.establish(addr, self.new_session(table.now(), addr, agreement))
            }
        }
    }

    /// The port is sending to itself. One session plays both ends, if no client has to hold each.
    fn on_own_hello<C: Client>(&mut self, id: PeerId, hello: Hello, table: &mut SessionTable<C>) {
        let secret = self.settings.key.as_ref().map(|_| Secret::random());
        let (local, peer) = (SessionId(hello.parameters.session.get()), hello.parameters);
        let reply = match C::LIFETIME {
            Lifetime::Implicit => Reply::Accepted(Agreement {
                local,
                peer,
                sending: secret.clone(),
                receiving: secret,
            }),
            Lifetime::Explicit => Reply::Declined(Cause::OtherService),
        };
        self.on_reply(id, reply, table);
    }

    fn verdict<C: Client>(&self, from: Addr, service: Service, table: &SessionTable<C>) -> Verdict {
        let old = table.entries().find(&from);
        let replaces = old.is_some_and(|old| old.session().is_none() || !old.is_referenced());
        let is_full = table.entries().len() - usize::from(replaces) >= self.settings.max_peers;
        if service != C::SERVICE || self.role != Role::Listener || table.is_closed() {
            Verdict::OtherService
        } else if is_full || table.client().is_busy() {
            Verdict::Busy
        } else {
            Verdict::Accepted
        }
    }

    /// `previous` is the peer's id of the session that this end still holds, or zero.
    fn new_initiator<C: Client>(
        &mut self,
        to: Addr,
        previous: SessionId,
        table: &SessionTable<C>,
    ) -> Initiator {
        let (id, link) = (self.unused_id(table), &self.links[to.host.link.index()]);
        let hello = Hello {
            parameters: parameters(id, &self.settings, link),
            service: C::SERVICE,
            previous: previous.0.into(),
            destination: to.host.bytes,
            source: link.sole_address(),
        };
        Initiator::new((self.port, to), hello, self.settings.peer_timeout)
    }

    fn new_session(&self, now: Time, addr: Addr, agreement: Agreement) -> Session {
        let link = &self.links[addr.host.link.index()];
        Session::new(now, (self.port, addr), agreement, link, self.settings.peer_timeout)
    }

    fn unused_id<C: Client>(&mut self, table: &SessionTable<C>) -> SessionId {
        loop {
            let id = SessionId(self.rng.u32(1..));
            if !self.is_in_use(id, table) {
                return id;
            }
        }
    }

    fn is_in_use<C: Client>(&self, id: SessionId, table: &SessionTable<C>) -> bool {
        table.entries().find_by_local_id(id).is_some() || self.half_open.get(id).is_some()
    }
}

/// The entry whose handshake has this id.
fn initiating<C: Client>(table: &SessionTable<C>, id: SessionId) -> Option<&Entry<C::Data>> {
    let entry = table.entries().find_by_local_id(id)?;
    entry.initiator().is_some_and(|initiator| initiator.id() == id).then_some(entry)
}

fn wake_initiator<C: Client>(
    table: &mut SessionTable<C>,
    id: SessionId,
) -> Option<(PeerId, &mut Initiator)> {
    let peer = initiating(table, id)?.id();
    Some((peer, table.wake_initiator(peer)?))
}
