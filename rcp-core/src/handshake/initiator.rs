//! The initiator's side: repeat a hello until somebody answers or the time is up.

use super::exchange::{Agreement, Exchange};
use super::job::{Job, Output};
use crate::flight::ProbeTimer;
use crate::wire::{Hello, Kind, Refusal, SessionId, Verdict, Welcome};
use crate::{Addr, Batch, Cause, ClusterKey, Hint, Nanos, Port, Time};

/// The first pause between hellos. It covers the responder's key agreement.
const FIRST_TIMEOUT: Nanos = Nanos::from_millis(1);

/// What a welcome means.
#[derive(Debug)]
pub(crate) enum Reply {
    Accepted(Agreement),
    Declined(Cause),
    /// The initiator must write a new hello.
    Busy,
}

#[derive(Debug)]
pub(crate) struct Initiator {
    route: (Port, Addr),
    hello: Hello,
    /// `None` while a job has it.
    exchange: Option<Exchange>,
    /// `None` until a job has written it.
    frame: Option<Vec<u8>>,
    is_due: bool,
    timer: ProbeTimer,
    hint: Option<Hint>,
}

impl Initiator {
    /// It sends nothing until the job of [`Self::write_hello`] is done.
    pub fn new(route: (Port, Addr), hello: Hello, peer_timeout: Nanos) -> Self {
        let timer = ProbeTimer::new(peer_timeout);
        Self { route, hello, exchange: None, frame: None, is_due: true, timer, hint: None }
    }

    /// This end's id for the session that it opens.
    pub fn id(&self) -> SessionId {
        SessionId(self.hello.parameters.session.get())
    }

    /// Starts a new exchange, with a new ephemeral key.
    pub fn write_hello(&mut self, key: Option<ClusterKey>) -> Job {
        (self.exchange, self.frame) = (None, None);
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

    /// Checks the body of a welcome, unless another is being checked.
    pub fn read_welcome(&mut self, body: &[u8]) -> Option<Job> {
        let (id, mut exchange, body) = (self.id(), self.exchange.take()?, body.to_vec());
        Some(Job::new(move || {
            let welcome = exchange.read::<Welcome>(&body);
            let welcome = welcome.map(|it| (it.verdict, exchange.agree(id, it.parameters)));
            Output::WelcomeRead { id, exchange, welcome }
        }))
    }

    /// Returns `None` if the welcome was not genuine, which leaves the exchange as it was.
    pub fn on_welcome_read(
        &mut self,
        exchange: Exchange,
        welcome: Option<(Verdict, Agreement)>,
    ) -> Option<Reply> {
        self.exchange = Some(exchange);
        Some(match welcome? {
            (Verdict::Accepted, agreement) => Reply::Accepted(agreement),
            (Verdict::OtherService, _) => Reply::Declined(Cause::OtherService),
            (Verdict::Busy, _) => {
                self.hint = Some(Hint::Busy);
                Reply::Busy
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

    pub fn transmit(&mut self, now: Time, batch: &mut Batch) {
        if let Some(frame) = self.frame.as_ref().filter(|_| self.is_due)
            && batch.push(self.route.0, self.route.1, frame)
        {
            self.is_due = false;
            self.timer.start(now, FIRST_TIMEOUT);
        }
    }

    pub fn deadline(&self) -> Time {
        self.timer.deadline()
    }

    pub fn on_timeout(&mut self, now: Time) -> Result<(), Cause> {
        self.is_due |= self.timer.fire(now);
        if self.timer.has_timed_out() { Err(Cause::Unreachable(self.hint)) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;
    use crate::handshake::{IncomingHello, parameters};
    use crate::testing::{addr, batch};
    use crate::wire::{Flags, Frame, Header, Service, plain_frame};

    /// An initiator, and its hello.
    fn initiate(key: Option<&ClusterKey>) -> (Initiator, Vec<u8>) {
        let settings = Settings::new(key.cloned());
        let hello = Hello {
            parameters: parameters(SessionId(7), &settings, batch().profile()),
            service: Service::Messages,
            previous: 0.into(),
            destination: [2; 16],
            source: [1; 16],
        };
        let mut initiator = Initiator::new((Port(1), addr(2)), hello, settings.peer_timeout);
        let output = initiator.write_hello(settings.key).run().into_inner();
        let Output::HelloWritten { exchange, frame, .. } = output else { panic!("{output:?}") };
        initiator.on_hello_written(exchange, frame.clone());
        (initiator, frame)
    }

    fn read(initiator: &mut Initiator, body: &[u8]) -> Option<Reply> {
        let output = initiator.read_welcome(body).unwrap().run().into_inner();
        let Output::WelcomeRead { exchange, welcome, .. } = output else { panic!("{output:?}") };
        initiator.on_welcome_read(exchange, welcome)
    }

    #[test]
    fn a_forged_welcome_does_not_spoil_the_real_one() {
        let key = ClusterKey::generate();
        let (mut initiator, hello) = initiate(Some(&key));
        let incoming = IncomingHello::read(&Frame::parse(&hello).unwrap(), Some(&key)).unwrap();
        let parameters = initiator.hello.parameters;
        let (welcome, offered) =
            incoming.answer(&Welcome { parameters, verdict: Verdict::Accepted });
        assert!(welcome.len() <= hello.len(), "an answer amplifies nothing");

        assert!(read(&mut initiator, &[9; 63]).is_none());
        let Some(Reply::Accepted(agreed)) =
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
