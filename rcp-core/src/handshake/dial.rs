//! The dialler's side: say hello until somebody answers or the time is up.

use super::exchange::{Agreement, Exchange};
use crate::flight::ProbeTimer;
use crate::wire::{Frame, Hello, Kind, Refusal, SessionId, Verdict, Welcome};
use crate::{Addr, Batch, Cause, ClusterKey, DropReason, Hint, Nanos, Port, Settings, Time};

/// The first pause between hellos. It covers the responder's key agreement.
const PATIENCE: Nanos = Nanos::from_millis(1);

/// What an answer to a hello means.
#[derive(Debug)]
pub(crate) enum Reply {
    Accepted(Agreement),
    Declined(Cause),
    /// The dial goes on.
    NotNow,
}

#[derive(Debug)]
pub(crate) struct Dial {
    route: (Port, Addr),
    hello: Hello,
    exchange: Exchange,
    frame: Vec<u8>,
    is_due: bool,
    timer: ProbeTimer,
    hint: Option<Hint>,
}

impl Dial {
    pub fn new(route: (Port, Addr), hello: Hello, settings: &Settings) -> Self {
        let (exchange, frame) = start(route, &hello, settings.key.as_ref());
        Self {
            route,
            hello,
            exchange,
            frame,
            is_due: true,
            timer: ProbeTimer::new(settings.peer_timeout),
            hint: None,
        }
    }

    pub fn id(&self) -> SessionId {
        SessionId(self.hello.terms.session.get())
    }

    pub fn transmit(&mut self, now: Time, batch: &mut Batch) {
        if self.is_due && batch.push(self.route.0, self.route.1, &self.frame) {
            self.is_due = false;
            self.timer.start(now, PATIENCE);
        }
    }

    pub fn deadline(&self) -> Time {
        self.timer.deadline()
    }

    pub fn on_timeout(&mut self, now: Time) -> Result<(), Cause> {
        self.is_due |= self.timer.fire(now);
        if self.timer.has_timed_out() { Err(Cause::Unreachable(self.hint)) } else { Ok(()) }
    }

    pub fn on_welcome(
        &mut self,
        frame: &Frame<'_>,
        key: Option<&ClusterKey>,
    ) -> Result<Reply, DropReason> {
        let welcome: Welcome = self.exchange.read(frame).ok_or(DropReason::NotAuthentic)?;
        Ok(match welcome.verdict {
            Verdict::Accepted => Reply::Accepted(self.exchange.agree(self.id(), welcome.terms)),
            Verdict::OtherService => Reply::Declined(Cause::OtherService),
            Verdict::Busy => {
                self.hint = Some(Hint::Busy);
                (self.exchange, self.frame) = start(self.route, &self.hello, key);
                Reply::NotNow
            }
        })
    }

    /// A refusal can be forged, so it ends only a dial that has no key to protect it anyway.
    /// For a keyed dial it is kept, to explain the silence if that lasts.
    pub fn on_refusal(&mut self, refusal: Refusal, keyed: bool) -> Reply {
        self.hint = Some(match refusal {
            Refusal::UnknownSession => return Reply::NotNow,
            Refusal::OtherVersion => Hint::OtherVersion,
            Refusal::OtherKey => Hint::OtherKey,
            Refusal::NeedsKey => Hint::NeedsKey,
            Refusal::HasNoKey => Hint::HasNoKey,
        });
        if keyed { Reply::NotNow } else { Reply::Declined(Cause::Unreachable(self.hint)) }
    }
}

fn start((from, to): (Port, Addr), hello: &Hello, key: Option<&ClusterKey>) -> (Exchange, Vec<u8>) {
    let mut exchange =
        Exchange::as_dialler(key, SessionId(hello.terms.session.get()), from, to.port);
    let frame = exchange.write(Kind::Hello, hello);
    (exchange, frame)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::handshake::{Caller, terms};
    use crate::testing::{addr, batch};
    use crate::wire::{Flags, Header, Service, plain_frame};

    fn dial(key: Option<&ClusterKey>) -> Dial {
        let settings = Settings::new(key.cloned());
        let terms = terms(SessionId(7), &settings, batch().profile());
        let hello = Hello {
            terms,
            service: Service::Messages,
            previous: 0.into(),
            dialled: [2; 16],
            source: [1; 16],
        };
        Dial::new((Port(1), addr(2)), hello, &settings)
    }

    #[test]
    fn a_forged_welcome_does_not_spoil_the_real_one() {
        let key = ClusterKey::generate();
        let mut dial = dial(Some(&key));
        let caller = Caller::read(&Frame::parse(&dial.frame).unwrap(), Some(&key)).unwrap();
        let (welcome, offered) =
            caller.answer(&Welcome { terms: dial.hello.terms, verdict: Verdict::Accepted });
        assert!(welcome.len() <= dial.frame.len(), "an answer amplifies nothing");

        let header = Header::new(Kind::Welcome, Flags::KEYED, Port(2), Port(1), SessionId(7));
        let forged = plain_frame(header, &[9; 63]);
        assert!(dial.on_welcome(&Frame::parse(&forged).unwrap(), Some(&key)).is_err());
        let Ok(Reply::Accepted(agreed)) =
            dial.on_welcome(&Frame::parse(&welcome).unwrap(), Some(&key))
        else {
            panic!("the real welcome was refused");
        };
        assert_eq!((&agreed.sending, &agreed.receiving), (&offered.receiving, &offered.sending));
        assert_ne!(agreed.sending, agreed.receiving);
    }

    #[test]
    fn each_mismatch_of_keys_has_its_own_refusal() {
        let (one, other) = (ClusterKey::generate(), ClusterKey::generate());
        let refusal = |dialler, responder| {
            Caller::read(&Frame::parse(&dial(dialler).frame).unwrap(), responder).err()
        };
        assert_eq!(refusal(Some(&one), Some(&other)), Some(Refusal::OtherKey));
        assert_eq!(refusal(None, Some(&one)), Some(Refusal::NeedsKey));
        assert_eq!(refusal(Some(&one), None), Some(Refusal::HasNoKey));
        assert_eq!(refusal(None, None), None);
    }

    #[test]
    fn a_hello_is_bound_to_its_ports() {
        let key = ClusterKey::generate();
        let genuine = dial(Some(&key)).frame;
        let header = Header::new(Kind::Hello, Flags::KEYED, Port(1), Port(3), SessionId(7));
        let redirected = plain_frame(header, Frame::parse(&genuine).unwrap().body);
        assert!(Caller::read(&Frame::parse(&redirected).unwrap(), Some(&key)).is_err());
    }
}
