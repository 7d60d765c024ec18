//! A port's handshakes, as initiator and as responder, and its other frames outside any session.

use std::collections::VecDeque;

use zerocopy::TryFromBytes;

use crate::crypto::Secret;
use crate::handshake::{
    Agreement, HalfOpen, Identities, IncomingHello, Initiator, Offer, Output, Reply,
};
use crate::handshake::{digest_of, parameters, refusal};
use crate::query::Topic;
use crate::session::Session;
use crate::table::{Client, Entry, Lifetime, SessionTable};
use crate::wire::{
    Address, AddressList, Addresses, Hello, Parameters, Refusal, Service, SessionId, Verdict,
    Welcome,
};
use crate::{
    Addr, Batch, Cause, DropReason, Frame, Host, Job, JobOutput, LinkId, LinkProfile,
    MachineConfig, Medium, Time,
};
use crate::{PeerId, Port, SendError, Settings};

/// The most frames that wait to go out on behalf of no session.
const MAX_STATELESS_FRAMES: usize = 2048;
/// Room for so many is kept after a burst.
const USUAL_STATELESS_FRAMES: usize = 16;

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
    /// Tells this endpoint from others that have had its address.
    instance: u64,
    rng: fastrand::Rng,
    identities: Identities,
    half_open: HalfOpen,
    /// The hellos whose welcomes are being written.
    answering: Vec<(Addr, Topic)>,
    address_changes: u32,
    /// An initiator has one at most, and the responder's come at a limited rate.
    jobs: VecDeque<Job>,
    stateless_frames: VecDeque<(Addr, Vec<u8>)>,
}

impl Handshaker {
    pub fn new(role: Role, MachineConfig { port, settings, seed, .. }: MachineConfig<'_>) -> Self {
        Self {
            port,
            role,
            settings,
            instance: fastrand::Rng::with_seed(seed).fork().u64(..),
            identities: Identities::default(),
            rng: fastrand::Rng::with_seed(seed),
            half_open: HalfOpen::default(),
            answering: Vec::new(),
            address_changes: 0,
            jobs: VecDeque::new(),
            stateless_frames: VecDeque::new(),
        }
    }

    #[inline]
    pub fn port(&self) -> Port {
        self.port
    }

    pub fn set_port(&mut self, port: Port) {
        self.port = port;
    }

    #[inline]
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn instance(&self) -> u64 {
        self.instance
    }

    /// The address that the peer at `addr` already has here, or else will get.
    pub fn identify<C: Client>(&mut self, addr: Addr, table: &SessionTable<C>) -> Addr {
        self.identities.identify(addr, table)
    }

    /// The hellos and welcomes that are under way tell of addresses that this end no longer has.
    pub fn on_addresses_changed<C: Client>(&mut self, table: &mut SessionTable<C>) {
        self.address_changes = self.address_changes.wrapping_add(1);
        table.for_each(|table, id| self.write_hello(id, table));
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.half_open.deadline()
    }

    pub fn on_timeout(&mut self, now: Time) {
        self.half_open.expire(now);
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
        if !frame.is_broadcast() {
            self.send_stateless(from, refusal(frame, reason));
        }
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
        if self.stateless_frames.is_empty() {
            self.stateless_frames.shrink_to(USUAL_STATELESS_FRAMES);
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
            table.reclaim_places(self.settings.peer_timeout);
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
        check_may_open(from, table)?;
        let digest = digest_of(frame);
        if self.answering.contains(&(from, digest)) {
            return Err(DropReason::Duplicate);
        }
        if let Some(offer) = self.half_open.made_to(from, frame.session(), digest) {
            // A repeat that was here before the last welcome left does not mean that this was lost.
            if table.now() - frame.waited < offer.welcomed_at {
                return Err(DropReason::Duplicate);
            }
            offer.welcomed_at = table.now();
            let welcome = offer.welcome.clone();
            self.send_stateless(from, welcome);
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
        let hello = incoming.hello();
        if !is_for_this_host(from.host, frame, &hello, table.links()) {
            return Err(DropReason::Misdirected);
        }
        // A welcome is the proof that the initiator's earlier session is gone, so it must be true.
        if table.entries().find_by_local_id(SessionId(hello.previous.get())).is_some() {
            return Err(DropReason::Duplicate);
        }
        if let Some(entry) = initiating(table, frame.session()).filter(|it| it.addr() == from) {
            self.on_own_hello((entry.id(), from.host), hello, table);
            return Ok(());
        }
        if frame.is_keyed() && !self.half_open.may_agree_on_key(table.now()) {
            return Err(DropReason::NoRoom);
        }
        let source = Addr { host: from.host.canonical(table.links()), ..from };
        let addresses = Addresses::from(&hello.addresses);
        let others = addresses.iter().filter_map(|it| it.known_as(table.links()));
        let mut names = [source].into_iter().chain(others.map(|host| Addr { host, ..from }));
        let name = names.find(|addr| table.client().accepts(*addr)).unwrap_or(source);
        let verdict = self.verdict(name, hello.service, table);
        if verdict == Verdict::Busy {
            table.reclaim_places(self.settings.peer_timeout);
        }
        let parameters = self.parameters(from.host.link, table);
        let addresses = AddressList::of(table.links());
        let (is_further, address_changes) = (hello.is_further, self.address_changes);
        self.answering.push((from, digest));
        let job = Job::new(move || {
            let (welcome, agreement) = incoming.answer(&Welcome { parameters, addresses, verdict });
            Output::WelcomeWritten(
                verdict,
                Offer {
                    peer: from,
                    is_further,
                    agreement,
                    hello: digest,
                    welcome,
                    welcomed_at: Time(0),
                    address_changes,
                },
            )
        });
        self.submit(job, table);
        Ok(())
    }

    pub fn on_welcome<C: Client>(
        &mut self,
        from: Addr,
        frame: &Frame<'_>,
        table: &mut SessionTable<C>,
    ) -> Result<(), DropReason> {
        frame.check_version()?;
        check_may_open(from, table)?;
        let alike = table.links()[from.host.link.index()].medium.links(table.links()).collect();
        let (_, initiator) =
            wake_initiator(table, frame.session()).ok_or(DropReason::UnknownSession)?;
        // Without a key nothing else tells the welcome to an earlier hello, whose session would have
        // its first path in another medium than this end's.
        if !initiator.may_have_left_by(alike) {
            return Err(DropReason::Duplicate);
        }
        if frame.is_keyed() != self.settings.key.is_some() {
            return Err(DropReason::NotAuthentic);
        }
        let job = initiator.read_welcome(from.host, frame.body).ok_or(DropReason::NoRoom)?;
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
        let entry = table.entries().find_by_peer_id(from.port, frame.session());
        let entry = entry.ok_or(DropReason::UnknownSession)?;
        let (id, session) = (entry.id(), entry.session().ok_or(DropReason::UnknownSession)?);
        if session.is_closing() {
            table.end(id, Cause::Closed);
        } else if session.is_overdue() && entry.initiator().is_none() {
            // Only a handshake can prove the claim, and only a silent peer makes it worth one.
            table.verify(id, self.new_initiator(entry.addr(), frame.session(), table));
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
        check_may_open(from, table)?;
        let Some(offer) = self.half_open.get(frame.session()) else {
            self.refuse(from, frame, Refusal::UnknownSession);
            return Err(DropReason::UnknownSession);
        };
        let mut session = self.new_session(offer.peer, &offer.agreement, table);
        session.open(from.host, frame, table.links(), &mut Vec::new())?;
        let addr = self.identities.of_initiator(offer, &session, table);
        if self.verdict(addr, C::SERVICE, table) != Verdict::Accepted {
            return Err(DropReason::NoRoom);
        }
        // In a simultaneous open, the session whose initiator has the greater id goes through.
        let prevails = |ours: &Session| !ours.is_confirmed() && ours.local_id() > session.peer_id();
        let ours = table.entries().find(&addr).filter(|it| it.session().is_some_and(prevails));
        if let Some(id) = ours.map(Entry::id) {
            let (now, medium) = (table.now(), table.links()[from.host.link.index()].medium);
            if let Some(ours) = table.wake_session(id) {
                ours.on_peer_seen_at(now, from.host, medium);
            }
            return Err(DropReason::Duplicate);
        }
        if offer.address_changes != self.address_changes {
            session.on_addresses_changed(table.now(), table.links());
        }
        Ok(table.establish(addr, session, Role::Listener))
    }

    /// A session with this peer is confirmed, so no half-open one may displace it.
    pub fn on_confirmed(&mut self, from: Addr, session: &Session) {
        self.half_open.withdraw(from, session.aliases(), session.peer_instance());
    }

    pub fn on_job<C: Client>(&mut self, output: JobOutput, table: &mut SessionTable<C>) {
        match output.into_inner() {
            Output::HelloWritten { id, exchange, frame } => {
                if let Some((_, initiator)) = wake_initiator(table, id) {
                    initiator.on_hello_written(exchange, frame);
                }
            }
            Output::WelcomeRead { id, from, exchange, welcome } => {
                let Some((id, initiator)) = wake_initiator(table, id) else { return };
                match initiator.on_welcome_read(from, exchange, welcome) {
                    Some(reply) => self.on_reply(id, reply, table),
                    None => table.counters_mut().drops.count(DropReason::NotAuthentic),
                }
            }
            Output::WelcomeWritten(verdict, offer) => {
                self.on_welcome_written(verdict, offer, table)
            }
        }
    }

    fn on_welcome_written<C: Client>(
        &mut self,
        verdict: Verdict,
        offer: Offer,
        table: &SessionTable<C>,
    ) {
        self.answering.retain(|it| *it != (offer.peer, offer.hello));
        self.answering.shrink_to(2 * self.answering.len());
        // Its id was unused when the job began, and may have been drawn again since.
        if self.is_in_use(offer.agreement.local, table) {
            return;
        }
        self.send_stateless(offer.peer, offer.welcome.clone());
        if verdict == Verdict::Accepted {
            self.half_open.insert(table.now(), Offer { welcomed_at: table.now(), ..offer });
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
        let links = table.links().to_vec();
        if let Some(initiator) = table.wake_initiator(id) {
            let job = initiator.write_hello(self.settings.key.clone(), &links);
            self.submit(job, table);
        }
    }

    fn on_reply<C: Client>(&mut self, id: PeerId, reply: Reply, table: &mut SessionTable<C>) {
        let Some(entry) = table.entries().get(id) else { return };
        let (addr, is_bound_to_old) =
            (entry.addr(), C::LIFETIME == Lifetime::Explicit && entry.is_confirmed());
        match reply {
            Reply::TryAgain => self.write_hello(id, table),
            _ if is_bound_to_old => table.end(id, Cause::Restarted),
            Reply::Declined(cause) => table.end(id, cause),
            Reply::Accepted(host, agreement) => {
                let mut session = self.new_session(Addr { host, ..addr }, &agreement, table);
                if let Some(initiator) = entry.initiator() {
                    session.assume_slowness(table.now() - initiator.last_sent());
                }
                table.establish(addr, session, Role::Connector);
            }
        }
    }

    /// The port is sending to itself. One session plays both ends, if no client has to hold each.
    fn on_own_hello<C: Client>(
        &mut self,
        (id, host): (PeerId, Host),
        hello: Hello,
        table: &mut SessionTable<C>,
    ) {
        let secret = self.settings.key.as_ref().map(|_| Secret::random());
        let (local, peer) = (SessionId(hello.parameters.session.get()), hello.parameters);
        let reply = match C::LIFETIME {
            Lifetime::Implicit => Reply::Accepted(
                host,
                Agreement {
                    called: None,
                    local,
                    peer,
                    peer_addresses: Addresses::from(&hello.addresses),
                    sending: secret.clone(),
                    receiving: secret,
                },
            ),
            Lifetime::Explicit => Reply::Declined(Cause::OtherService),
        };
        self.on_reply(id, reply, table);
    }

    fn verdict<C: Client>(&self, from: Addr, service: Service, table: &SessionTable<C>) -> Verdict {
        let old = table.entries().find(&from);
        let replaces = old.is_some_and(|old| old.session().is_none() || !old.is_referenced());
        let is_full = table.entries().len() - usize::from(replaces) >= self.settings.max_peers;
        let is_listening = self.role == Role::Listener && !table.is_closed();
        if service != C::SERVICE || !is_listening || !table.client().accepts(from) {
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
        let hello = Hello {
            parameters: self.parameters(to.host.link, table),
            addresses: AddressList::of(table.links()),
            service: C::SERVICE,
            previous: previous.0.into(),
            destination: Address::new(table.links()[to.host.link.index()].medium, to.host),
            is_further: table.entries().find_by_alias(&to).is_some_and(|it| it.addr() != to),
        };
        Initiator::new((self.port, to), hello, table.links(), self.settings.peer_timeout)
    }

    /// `addr` is where its first path leads.
    fn new_session<C: Client>(
        &self,
        addr: Addr,
        agreed: &Agreement,
        table: &SessionTable<C>,
    ) -> Session {
        Session::new(
            table.now(),
            (self.port, addr),
            agreed,
            table.links(),
            self.settings.peer_timeout,
        )
    }

    /// What this end offers for a new session on a link.
    fn parameters<C: Client>(&mut self, link: LinkId, table: &SessionTable<C>) -> Parameters {
        parameters(
            self.unused_id(table),
            self.instance,
            &self.settings,
            &table.links()[link.index()],
        )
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

fn check_may_open<C: Client>(from: Addr, table: &SessionTable<C>) -> Result<(), DropReason> {
    let link = &table.links()[from.host.link.index()];
    if link.opens_sessions { Ok(()) } else { Err(DropReason::Misdirected) }
}

/// Whether a hello names this host, and has not been passed on by a third.
fn is_for_this_host(from: Host, frame: &Frame<'_>, hello: &Hello, links: &[LinkProfile]) -> bool {
    let is_named = links.iter().any(|link| link.has_address(hello.destination.bytes));
    match links[from.link.index()].medium {
        Medium::Memory => true,
        Medium::Ethernet => is_named && Addresses::from(&hello.addresses).has(from, links),
        // Translation may have changed either address.
        Medium::Ip => is_named || (hello.destination.is_on(Medium::Ip) && !frame.is_broadcast()),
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
