//! How sessions begin, and how a new one takes the place of an old one.

use zerocopy::TryFromBytes;

use super::{Endpoint, Peer, PeerId};
use crate::crypto::Secret;
use crate::handshake::{Agreement, Caller, Dial, Offer, Reply, refusal, terms};
use crate::session::Session;
use crate::wire::{Hello, Refusal, Service, SessionId, Verdict, Welcome};
use crate::{Addr, Cause, DropReason, Frame, SendError};

/// The most connections that wait to be accepted.
const MAX_BACKLOG: usize = 1024;

impl Endpoint {
    /// Adds a peer and starts to dial it.
    pub(super) fn call(&mut self, addr: Addr) -> Result<PeerId, SendError> {
        let limit = self.commons.settings.max_peers;
        if self.peers.len() >= limit {
            return Err(SendError::TooManyPeers { limit });
        }
        let id = self.add_peer(addr);
        self.dial(id);
        Ok(id)
    }

    pub(super) fn on_hello(&mut self, from: Addr, frame: &Frame<'_>) -> Result<(), DropReason> {
        if let Some(offer) = self.half_open.made_to(from, frame) {
            self.send_stateless(from, offer.welcome.clone());
            return Ok(());
        }
        let caller = Caller::read(frame, self.commons.settings.key.as_ref()).map_err(|reason| {
            self.refuse(from, frame, reason);
            if reason == Refusal::OtherVersion {
                DropReason::OtherVersion
            } else {
                DropReason::NotAuthentic
            }
        })?;
        let (hello, link) = (caller.hello, from.host.link.index());
        if !self.links[link].is_own(hello.dialled) || !from.host.matches(hello.source) {
            return Err(DropReason::Misdirected);
        }
        // A welcome is the proof that the dialler's earlier session is gone, so it must be true.
        if self.by_session.contains_key(&SessionId(hello.previous.get())) {
            return Err(DropReason::Duplicate);
        }
        if let Some(id) =
            self.dialler_of(frame.session()).filter(|id| self.peers[id.0].addr == from)
        {
            self.talk_to_self(id, hello);
            return Ok(());
        }
        if frame.is_keyed() && !self.half_open.may_agree_on_key(self.now) {
            return Err(DropReason::NoRoom);
        }
        let verdict = self.verdict(from, hello.service);
        let terms = terms(self.fresh_id(), &self.commons.settings, &self.links[link]);
        let (welcome, agreement) = caller.answer(&Welcome { terms, verdict });
        self.send_stateless(from, welcome.clone());
        if verdict == Verdict::Accepted {
            self.half_open.insert(Offer {
                peer: from,
                agreement,
                hello: frame.body.into(),
                welcome,
            });
        }
        Ok(())
    }

    pub(super) fn on_welcome(&mut self, frame: &Frame<'_>) -> Result<(), DropReason> {
        frame.check_version()?;
        let (id, key) = (self.dialler_of(frame.session()), self.commons.settings.key.as_ref());
        let (id, dial) = id
            .and_then(|id| Some((id, self.peers[id.0].dial.as_mut()?)))
            .ok_or(DropReason::UnknownSession)?;
        let reply = dial.on_welcome(frame, key)?;
        self.on_reply(id, reply);
        Ok(())
    }

    pub(super) fn on_refusal(&mut self, from: Addr, frame: &Frame<'_>) -> Result<(), DropReason> {
        let reason = Refusal::try_read_from_bytes(frame.body).map_err(|_| DropReason::Malformed)?;
        let keyed = self.commons.settings.key.is_some();
        if let Some(id) = self.dialler_of(frame.session())
            && let Some(dial) = &mut self.peers[id.0].dial
        {
            let reply = dial.on_refusal(reason, keyed);
            self.on_reply(id, reply);
            return Ok(());
        }
        let id = *self.by_addr.get(&from).ok_or(DropReason::UnknownSession)?;
        let peer = &self.peers[id.0];
        match peer.session.as_ref().filter(|session| session.ids().1 == frame.session()) {
            None => return Err(DropReason::UnknownSession),
            Some(session) if session.is_closing() => self.end(id, Cause::Closed),
            // Only a handshake can prove the claim, and only a silent peer makes it worth one.
            Some(session) if session.is_overdue() && peer.dial.is_none() => self.dial(id),
            Some(_) => {}
        }
        Ok(())
    }

    /// Makes a session of the offer that this frame takes up.
    pub(super) fn take_up_offer(
        &mut self,
        from: Addr,
        frame: &Frame<'_>,
    ) -> Result<PeerId, DropReason> {
        let Some(offer) = self.half_open.get(frame.session()) else {
            self.refuse(from, frame, Refusal::UnknownSession);
            return Err(DropReason::UnknownSession);
        };
        let addr = offer.peer;
        let mut session = self.new_session(addr, offer.agreement.clone());
        session.open(frame, &mut self.plaintext)?;
        if self.verdict(addr, self.service) != Verdict::Accepted {
            return Err(DropReason::NoRoom);
        }
        let id = match self.by_addr.get(&addr).copied() {
            None => self.add_peer(addr),
            Some(old) => {
                // When both ends have dialled at once, the call with the greater id goes through.
                let ours = self.peers[old.0].session.as_ref().filter(|ours| !ours.is_confirmed());
                if ours.is_some_and(|ours| ours.ids().0 > session.ids().1) {
                    return Err(DropReason::Duplicate);
                }
                self.succeed(old)
            }
        };
        if self.service != Service::Messages {
            self.peers[id.0].connection.is_owned = true;
            self.backlog.push_back(id);
        }
        self.begin(id, session);
        Ok(id)
    }

    pub(super) fn refuse(&mut self, from: Addr, frame: &Frame<'_>, reason: Refusal) {
        self.send_stateless(from, refusal(frame, reason));
    }

    fn on_reply(&mut self, id: PeerId, reply: Reply) {
        let peer = &self.peers[id.0];
        let is_bound_to_old = self.service != Service::Messages
            && peer.session.as_ref().is_some_and(Session::is_confirmed);
        match reply {
            Reply::NotNow => {}
            _ if is_bound_to_old => self.end(id, Cause::Restarted),
            Reply::Declined(cause) => self.end(id, cause),
            Reply::Accepted(agreement) => {
                let session = self.new_session(peer.addr, agreement);
                let id = self.succeed(id);
                self.begin(id, session);
            }
        }
    }

    /// Our own hello has come back: the port is sending to itself. One session plays both ends.
    fn talk_to_self(&mut self, id: PeerId, hello: Hello) {
        let secret = self.commons.settings.key.as_ref().map(|_| Secret::random());
        let local = SessionId(hello.terms.session.get());
        let agreement =
            Agreement { local, peer: hello.terms, sending: secret.clone(), receiving: secret };
        let is_allowed = self.service == Service::Messages;
        self.on_reply(
            id,
            if is_allowed {
                Reply::Accepted(agreement)
            } else {
                Reply::Declined(Cause::OtherService)
            },
        );
    }

    /// The peer to which a new session with the address of `old` belongs. That is `old` itself
    /// until a session of its own has been confirmed, since nothing has been sent before then.
    fn succeed(&mut self, old: PeerId) -> PeerId {
        let peer = &mut self.peers[old.0];
        if !peer.session.as_ref().is_some_and(Session::is_confirmed) {
            self.hang_up(old);
            return old;
        }
        let addr = peer.addr;
        let carried =
            (self.service == Service::Messages).then(|| peer.outbox.carry_over()).flatten();
        self.end(old, Cause::Restarted);
        let id = self.add_peer(addr);
        self.peers[id.0].is_leaving = self.is_closed;
        if let Some(outbox) = carried {
            self.peers[id.0].outbox = outbox;
            self.peers[id.0].outbox.hasten(crate::SendMode::Now);
            self.unflushed.push(id);
        }
        id
    }

    fn begin(&mut self, id: PeerId, session: Session) {
        let peer = &mut self.peers[id.0];
        tracing::debug!(port = %self.port, peer = ?peer.addr, "session begins");
        let limit = session.peer_max_message();
        self.by_session.insert(session.ids().0, id);
        peer.session = Some(session);
        if peer.outbox.longest_chunk() > limit {
            self.give_up_outbox(id, Cause::TooLong { limit });
        }
        self.wake(id);
    }

    fn dial(&mut self, id: PeerId) {
        let own_id = self.fresh_id();
        let (peer, settings) = (&mut self.peers[id.0], &self.commons.settings);
        let link = &self.links[peer.addr.host.link.index()];
        let hello = Hello {
            terms: terms(own_id, settings, link),
            service: self.service,
            previous: peer.session.as_ref().map_or(0, |session| session.ids().1.0).into(),
            dialled: peer.addr.host.bytes,
            source: link.sole_address(),
        };
        peer.dial = Some(Box::new(Dial::new((self.port, peer.addr), hello, settings)));
        self.by_session.insert(own_id, id);
        self.wake(id);
    }

    fn verdict(&self, from: Addr, service: Service) -> Verdict {
        let replaces = usize::from(
            self.by_addr.get(&from).is_some_and(|id| self.peers[id.0].would_make_way()),
        );
        if service != self.service || !self.takes_calls {
            Verdict::OtherService
        } else if self.peers.len() - replaces >= self.commons.settings.max_peers
            || self.backlog.len() >= MAX_BACKLOG
        {
            Verdict::Busy
        } else {
            Verdict::Accepted
        }
    }

    fn add_peer(&mut self, addr: Addr) -> PeerId {
        let id = PeerId(self.peers.insert(Peer::new(addr)));
        self.by_addr.insert(addr, id);
        id
    }

    fn new_session(&self, addr: Addr, agreement: Agreement) -> Session {
        let link = &self.links[addr.host.link.index()];
        Session::new(
            self.now,
            (self.port, addr),
            agreement,
            link,
            self.commons.settings.peer_timeout,
        )
    }

    fn dialler_of(&self, dial_id: SessionId) -> Option<PeerId> {
        let id = *self.by_session.get(&dial_id)?;
        self.peers[id.0].dial.as_ref().is_some_and(|dial| dial.id() == dial_id).then_some(id)
    }

    fn fresh_id(&mut self) -> SessionId {
        loop {
            let id = SessionId(self.rng.u32(1..));
            if !self.by_session.contains_key(&id) && self.half_open.get(id).is_none() {
                return id;
            }
        }
    }
}
