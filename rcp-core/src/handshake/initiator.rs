//! The initiator's side: repeat a hello until somebody answers or the time is up.
//!
//! If the peer's address does not answer, the hello is broadcast on every link, since the peer may
//! have another interface or medium that works.

use super::exchange::{Agreement, Exchange};
use super::job::{Job, Output};
use crate::addr::LinkSet;
use crate::flight::ProbeTimer;
use crate::link::is_multihomed;
use crate::wire::{
    AddressList, Flags, Hello, Kind, LinkTerms, Refusal, SessionId, Verdict, Welcome, with_flags,
};
use crate::{
    Addr, Batch, Cause, ClusterKey, Hint, Host, LinkId, LinkProfile, Medium, Nanos, Port, Time,
};

/// The first pause between hellos. It covers the responder's key agreement.
const FIRST_TIMEOUT: Nanos = Nanos::from_millis(1);
/// With one interface a silent peer is most likely just busy, so the pauses grow fourfold, by this
/// doubling beside the timer's own.
const MAX_DOUBLINGS: u32 = 4;
/// The pause before the first broadcast: with several interfaces, to an IP address that raw frames
/// may reach instead, and to a MAC address, where only another interface of the peer's could answer.
const FIRST_BROADCAST_PAUSE_MULTIHOMED: Nanos = Nanos::from_millis(15);
const FIRST_BROADCAST_PAUSE_IP: Nanos = Nanos::from_millis(120);
const FIRST_BROADCAST_PAUSE: Nanos = Nanos::from_millis(500);
const LONGEST_BROADCAST_PAUSE: Nanos = Nanos::from_secs(1);
/// Every host gets each broadcast, so a job whose ports all wait for each other must send few.
const PORT_BROADCAST_GAP: Nanos = Nanos::from_millis(20);

/// What a welcome means.
#[derive(Debug)]
pub(crate) enum Reply {
    /// The session's first path leads to this host.
    Accepted(Host, Agreement),
    Declined(Cause),
    /// The initiator must write a new hello.
    TryAgain,
}

#[derive(Debug)]
pub(crate) struct Initiator {
    route: (Port, Addr),
    /// Where the hello goes: the peer's address, or one that has answered a broadcast.
    target: Host,
    hello: Hello,
    /// `None` while a job has it.
    exchange: Option<Exchange>,
    /// `None` until a job has written it.
    frame: Option<Vec<u8>>,
    /// The links on which it is to be sent to the target, and broadcast.
    due: LinkSet,
    broadcast_due: LinkSet,
    /// Whether this hello has gone anywhere but to the target.
    has_gone_elsewhere: bool,
    broadcast_at: Time,
    broadcast_pause: Nanos,
    timer: ProbeTimer,
    doublings: u32,
    last_sent: Time,
    hint: Option<Hint>,
}

impl Initiator {
    /// It sends nothing until the job of [`Self::write_hello`] is done.
    pub fn new(
        route: (Port, Addr),
        hello: Hello,
        links: &[LinkProfile],
        peer_timeout: Nanos,
    ) -> Self {
        let broadcast_pause = match links[route.1.host.link.index()].medium {
            _ if is_multihomed(links) => FIRST_BROADCAST_PAUSE_MULTIHOMED,
            Medium::Ip => FIRST_BROADCAST_PAUSE_IP,
            Medium::Ethernet | Medium::Memory => FIRST_BROADCAST_PAUSE,
        };
        Self {
            route,
            target: route.1.host,
            hello,
            exchange: None,
            frame: None,
            due: LinkSet::of(route.1.host.link),
            broadcast_due: LinkSet::default(),
            has_gone_elsewhere: false,
            broadcast_at: Time::NEVER,
            broadcast_pause,
            timer: ProbeTimer::new(peer_timeout),
            doublings: 0,
            last_sent: Time::NEVER,
            hint: None,
        }
    }

    /// The links that it may have frames for.
    #[inline]
    pub fn links(&self) -> LinkSet {
        LinkSet::of(self.target.link).with(self.due).with(self.broadcast_due)
    }

    /// This end's id for the session that it opens.
    pub fn id(&self) -> SessionId {
        SessionId(self.hello.parameters.session.get())
    }

    /// Starts a new exchange, with a new ephemeral key.
    pub fn write_hello(&mut self, key: Option<ClusterKey>, links: &[LinkProfile]) -> Job {
        (self.exchange, self.frame, self.has_gone_elsewhere) = (None, None, false);
        self.hello.addresses = AddressList::of(links);
        self.hello.parameters.link = LinkTerms::of(&links[self.target.link.index()]);
        let (id, (from, to), hello) = (self.id(), self.route, self.hello);
        Job::new(move || {
            let mut exchange = Exchange::as_initiator(key.as_ref(), id, from, to.port);
            let frame = exchange.write(Kind::Hello, &hello);
            Output::HelloWritten { id, exchange, frame }
        })
    }

    pub fn on_hello_written(&mut self, exchange: Exchange, frame: Vec<u8>) {
        (self.exchange, self.frame) = (Some(exchange), Some(frame));
    }

    /// Whether the present hello may have gone out on one of these links.
    pub fn may_have_left_by(&self, links: LinkSet) -> bool {
        self.has_gone_elsewhere || links.contains(self.target.link)
    }

    /// Checks the body of a welcome, unless another is being checked.
    pub fn read_welcome(&mut self, from: Host, body: &[u8]) -> Option<Job> {
        let (id, mut exchange, body) = (self.id(), self.exchange.take()?, body.to_vec());
        Some(Job::new(move || {
            let welcome = exchange.read::<Welcome>(&body);
            let welcome = welcome
                .map(|it| (it.verdict, exchange.agree(None, id, (it.parameters, &it.addresses))));
            Output::WelcomeRead { id, from, exchange, welcome }
        }))
    }

    /// Returns `None` if the welcome was not genuine, which leaves the exchange as it was.
    pub fn on_welcome_read(
        &mut self,
        from: Host,
        exchange: Exchange,
        welcome: Option<(Verdict, Agreement)>,
    ) -> Option<Reply> {
        self.exchange = Some(exchange);
        Some(match welcome? {
            (Verdict::Accepted, agreed) if !self.has_gone_elsewhere => {
                Reply::Accepted(self.target, agreed)
            }
            (Verdict::Accepted, agreed) if self.is_named(from) => Reply::Accepted(from, agreed),
            // Any source can be claimed, so a hello that goes there alone must prove it.
            (Verdict::Accepted, _) => {
                (self.target, self.due) = (from, LinkSet::of(from.link));
                self.broadcast_due = LinkSet::default();
                Reply::TryAgain
            }
            (Verdict::OtherService, _) => Reply::Declined(Cause::OtherService),
            (Verdict::Busy, _) => {
                self.hint = Some(Hint::Busy);
                Reply::TryAgain
            }
        })
    }

    /// Keeps a refusal, to explain the silence if that lasts. Returns the cause that it suggests.
    pub fn on_refusal(&mut self, refusal: Refusal) -> Option<Cause> {
        self.hint = Some(match refusal {
            Refusal::UnknownSession => return None,
            Refusal::OtherVersion => Hint::OtherVersion,
            Refusal::OtherKey => Hint::OtherKey,
            Refusal::NeedsKey => Hint::NeedsKey,
            Refusal::HasNoKey => Hint::HasNoKey,
        });
        Some(Cause::Unreachable(self.hint))
    }

    pub fn transmit(&mut self, now: Time, link: LinkId, batch: &mut Batch) {
        let (Some(frame), (from, to)) = (&self.frame, self.route) else { return };
        if self.due.contains(link)
            && batch.push(from, Addr { host: Host { link, ..self.target }, ..to }, frame)
        {
            self.due = self.due.without(link);
            self.has_gone_elsewhere |= link != self.target.link;
            self.last_sent = now;
            self.timer.start(now, FIRST_TIMEOUT * (1 << self.doublings));
            self.broadcast_at = self.broadcast_at.min(now + self.broadcast_pause);
        }
        if self.broadcast_due.contains(link) && !batch.is_full() {
            self.broadcast_due = self.broadcast_due.without(link);
            if let Some(host) = batch.profile().everyone {
                batch.push(from, Addr { host, ..to }, &with_flags(frame, Flags::BROADCAST));
                self.has_gone_elsewhere = true;
            }
        }
    }

    /// When the hello last left.
    pub fn last_sent(&self) -> Time {
        self.last_sent
    }

    /// Has the hello broadcast at once.
    pub fn broadcast(&mut self, links: &[LinkProfile]) {
        let open = LinkId::with(links).filter(|(_, link)| link.opens_sessions);
        self.broadcast_due = open.map(|(id, _)| id).collect();
    }

    pub fn deadline(&self) -> Time {
        self.timer.deadline()
    }

    /// `next_broadcast` is when the port may broadcast again, for whichever peer.
    pub fn on_timeout(
        &mut self,
        now: Time,
        links: &[LinkProfile],
        next_broadcast: &mut Time,
    ) -> Result<(), Cause> {
        if self.timer.fire(now) {
            self.doublings = MAX_DOUBLINGS.min(self.doublings + u32::from(!is_multihomed(links)));
            self.plan_repeat(now, links, next_broadcast);
        }
        if self.timer.has_timed_out() { Err(Cause::Unreachable(self.hint)) } else { Ok(()) }
    }

    fn plan_repeat(&mut self, now: Time, links: &[LinkProfile], next_broadcast: &mut Time) {
        let medium = links[self.target.link.index()].medium;
        // A peer that has given a hint is where it was looked for.
        if now >= self.broadcast_at.max(*next_broadcast)
            && medium != Medium::Memory
            && self.hint.is_none()
        {
            *next_broadcast = now + PORT_BROADCAST_GAP;
            self.broadcast_pause = (self.broadcast_pause * 4).min(LONGEST_BROADCAST_PAUSE);
            self.broadcast_at = now + self.broadcast_pause;
            self.broadcast(links);
            self.target = self.route.1.host;
        }
        // An address does not say which of this end's interfaces leads to it.
        self.due = match self.target == self.route.1.host {
            true => links[self.target.link.index()].medium.links(links).collect(),
            false => LinkSet::of(self.target.link),
        };
    }

    /// Whether this is the address that the application has given, on any link.
    fn is_named(&self, host: Host) -> bool {
        let named = self.route.1.host;
        host.bytes == named.bytes && (named.link_port == 0 || host.link_port == named.link_port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;
    use crate::handshake::{IncomingHello, parameters};
    use crate::testing::{addr, batch};
    use crate::wire::{Address, Frame, Header, Service, plain_frame};

    /// An initiator, and its hello.
    fn initiate(key: Option<&ClusterKey>) -> (Initiator, Vec<u8>) {
        let (settings, links) = (Settings::new(key.cloned()), [batch().profile().clone()]);
        let hello = Hello {
            parameters: parameters(SessionId(7), 0, &settings, &links[0]),
            addresses: AddressList::of(&links),
            service: Service::Messages,
            previous: 0.into(),
            destination: Address::new(Medium::Ethernet, addr(2).host),
            is_further: false,
        };
        let mut initiator =
            Initiator::new((Port(1), addr(2)), hello, &links, settings.peer_timeout);
        let output = initiator.write_hello(settings.key, &links).run().into_inner();
        let Output::HelloWritten { exchange, frame, .. } = output else { panic!("{output:?}") };
        initiator.on_hello_written(exchange, frame.clone());
        (initiator, frame)
    }

    fn read(initiator: &mut Initiator, body: &[u8]) -> Option<Reply> {
        let output = initiator.read_welcome(addr(2).host, body).unwrap().run().into_inner();
        let Output::WelcomeRead { from, exchange, welcome, .. } = output else {
            panic!("{output:?}")
        };
        initiator.on_welcome_read(from, exchange, welcome)
    }

    #[test]
    fn a_forged_welcome_does_not_spoil_the_real_one() {
        let key = ClusterKey::generate();
        let (mut initiator, hello) = initiate(Some(&key));
        let incoming = IncomingHello::read(&Frame::parse(&hello).unwrap(), Some(&key)).unwrap();
        let Hello { parameters, addresses, .. } = initiator.hello;
        let (welcome, offered) =
            incoming.answer(&Welcome { parameters, addresses, verdict: Verdict::Accepted });
        assert!(welcome.len() <= hello.len(), "an answer amplifies nothing");

        assert!(read(&mut initiator, &[9; 63]).is_none());
        let Some(Reply::Accepted(_, agreed)) =
            read(&mut initiator, Frame::parse(&welcome).unwrap().body)
        else {
            panic!("the real welcome was refused");
        };
        assert_eq!((&agreed.sending, &agreed.receiving), (&offered.receiving, &offered.sending));
        assert_ne!(agreed.sending, agreed.receiving);
    }

    #[test]
    fn each_mismatch_of_keys_has_its_own_refusal() {
        let (one, other) = (ClusterKey::generate(), ClusterKey::generate());
        let refusal = |initiator, responder| {
            IncomingHello::read(&Frame::parse(&initiate(initiator).1).unwrap(), responder).err()
        };
        assert_eq!(refusal(Some(&one), Some(&other)), Some(Refusal::OtherKey));
        assert_eq!(refusal(None, Some(&one)), Some(Refusal::NeedsKey));
        assert_eq!(refusal(Some(&one), None), Some(Refusal::HasNoKey));
        assert_eq!(refusal(None, None), None);
    }

    #[test]
    fn a_hello_is_bound_to_its_ports() {
        let key = ClusterKey::generate();
        let (_, genuine) = initiate(Some(&key));
        let header = Header::new(Kind::Hello, Flags::KEYED, Port(1), Port(3), SessionId(7));
        let redirected = plain_frame(header, Frame::parse(&genuine).unwrap().body);
        assert!(IncomingHello::read(&Frame::parse(&redirected).unwrap(), Some(&key)).is_err());
    }
}
