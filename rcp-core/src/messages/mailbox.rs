//! The session table's client for messages: what waits for the application, and what it must be
//! told before it sends.

use super::connection::Connection;
use super::departures::{Departure, Departures};
use super::events::Events;
use super::failures::Failures;
use super::holdup::Holdup;
use super::peer::{Peer, Source, instance_of};
use super::set_aside::SetAside;
use crate::receive::Inbox;
use crate::send::Completion;
use crate::session::Session;
use crate::table::{Client, Entries, Entry, Lifetime};
use crate::wire::Service;
use crate::{Addr, Cause, Failure, PeerId, Role, Time};

#[derive(Debug, Default)]
pub(super) struct Mailbox {
    /// From all peers, in the order of arrival.
    pub inbox: Inbox<Source>,
    pub set_aside: SetAside,
    pub failures: Failures,
    pub events: Events,
    pub holdup: Holdup,
    pub connection: Option<Connection>,
    /// Where the chunks of ignored peers go, until the table has discarded them.
    unwanted: Inbox<Source>,
    departures: Departures,
    is_closed: bool,
}

impl Mailbox {
    pub fn close(&mut self) {
        self.is_closed = true;
    }

    /// The application has read a message of this entry's.
    #[inline(always)]
    pub fn on_read(&mut self, now: Time, id: PeerId, entries: &Entries<Peer>) {
        self.holdup.on_read(id);
        if let Some(entry) = entries.get(id) {
            entry.data().on_read();
            if !entry.data().is_cleared() {
                self.on_read_from_new_or_gone(now, entry, entries);
            }
        }
    }

    /// What the application must be told before it may send to `to`, which has this entry.
    #[cold]
    pub fn clear(
        &mut self,
        now: Time,
        to: Addr,
        entry: Option<&Entry<Peer>>,
    ) -> Result<(), Failure> {
        // Each of these may be about the same end of a session, which is told once.
        let ended = self.connection_to(to).and_then(Connection::take_unreported);
        let too_late = self.check_reply(now, to, entry);
        if let Some(failure) = self.failures.take_for(to).or(ended).or(too_late) {
            return Err(failure);
        }
        let Some(entry) = entry else { return self.failures.take_if_full().map_or(Ok(()), Err) };
        self.departures.remove(to);
        entry.data().set_cleared(true);
        Ok(())
    }

    pub fn take_failure(&mut self, now: Time) -> Option<Failure> {
        let blocking = self.failures.take_blocking().inspect(|it| self.on_told(now, it.peer));
        blocking.or_else(|| self.failures.take_unblocked())
    }

    /// The application has given a peer up, and needs no further word of it.
    pub fn forget(&mut self, peer: Addr) {
        self.failures.take_for(peer);
        self.departures.remove(peer);
        self.connection_to(peer).map(Connection::take_unreported);
    }

    /// This end is about to close the entry's session.
    pub fn on_dismissed(&mut self, entry: &mut Entry<Peer>) {
        self.events.on_ended(entry, Cause::Abandoned);
        entry.set_watched(false);
        if let Some(connection) = self.connection_to(entry.addr()) {
            connection.on_ended(entry.id(), Cause::Abandoned);
        }
    }

    /// The application has been told of the end of a session, and sends there at its own wish.
    pub fn on_told(&mut self, now: Time, peer: Addr) {
        self.connection_to(peer).map(Connection::take_unreported);
        if let Some(departure) = self.departures.get_mut(now, peer) {
            departure.unreported = None;
        }
    }

    /// This end has begun to open a session.
    pub fn on_connecting(&mut self, now: Time, entry: &mut Entry<Peer>) {
        if let Some(&mut Departure { id, instance, .. }) =
            self.departures.get_mut(now, entry.addr())
        {
            *entry.data_mut() = Peer::of_former_client(instance);
            self.departures.remove(entry.addr());
            if self.holdup.is_serving(id) {
                self.holdup.on_read(entry.id());
            }
        }
        self.connection_to(entry.addr()).map(Connection::on_new_session);
    }

    /// Makes an entry follow what the application has asked for: events, or one peer alone.
    pub fn apply_to(&mut self, entry: &mut Entry<Peer>) {
        let is_ignored = !self.accepts(entry.addr());
        entry.data_mut().set_ignored(is_ignored);
        if entry.is_draining() || entry.ending().is_some() {
            return;
        }
        entry.set_watched(!is_ignored && (self.events.is_on() || self.connection.is_some()));
        if entry.session().is_some() {
            self.events.on_connected(entry);
        }
    }

    /// Whether what goes to this peer is a reply that keeps other peers' messages from being read.
    pub fn holds_up_others(&self, entry: &Entry<Peer>) -> bool {
        self.holdup.is_serving(entry.id())
            && entry.data().as_client().is_some()
            && self.inbox.chunk_count() > self.readable_chunks(entry)
    }

    /// How many of the inbox's chunks are this entry's.
    pub fn readable_chunks(&self, entry: &Entry<Peer>) -> usize {
        entry.unread_chunks() - self.set_aside.chunks_of(entry.id())
    }

    fn connection_to(&mut self, peer: Addr) -> Option<&mut Connection> {
        self.connection.as_mut().filter(|connection| connection.peer() == peer)
    }

    #[cold]
    fn on_read_from_new_or_gone(
        &mut self,
        now: Time,
        entry: &Entry<Peer>,
        entries: &Entries<Peer>,
    ) {
        let (addr, peer) = (entry.addr(), entry.data());
        if let Some(instance) = peer.instance() {
            self.failures.on_heard(addr, instance);
        }
        self.departures.remove(addr);
        if let Some(cause) = entry.ending() {
            self.on_departed(now, entry, cause);
            entries.find(&addr).inspect(|successor| successor.data().set_cleared(false));
        } else {
            let has_news = self.connection_to(addr).is_some_and(|it| it.has_failed());
            peer.set_cleared(!has_news && !self.failures.blocks(addr));
        }
    }

    fn on_departed(&mut self, now: Time, entry: &Entry<Peer>, cause: Cause) {
        let (id, peer) = (entry.id(), entry.data());
        // A session that nobody watched has most likely been forgotten for being idle.
        let may_live = cause == Cause::Silent && !entry.is_watched() && entry.loss().is_none();
        if let Some(instance) = peer.as_client()
            && (peer.awaits_reply() || (self.holdup.is_serving(id) && !may_live))
        {
            let unreported = Some(cause).filter(|_| peer.awaits_reply() && !may_live);
            self.departures.insert(entry.addr(), Departure { id, instance, unreported, at: now });
        }
    }

    /// Why a send would be a reply to a client that has gone, if it would.
    fn check_reply(&mut self, now: Time, to: Addr, entry: Option<&Entry<Peer>>) -> Option<Failure> {
        let departure = self.departures.get_mut(now, to)?;
        let unreported = departure.unreported.take();
        let cause = match entry.filter(|entry| entry.session().is_some()) {
            Some(entry) if entry.data().instance() == Some(departure.instance) => None,
            // It has a message of its own for the application, and until that is read, it would
            // take any other for the answer.
            Some(entry) if entry.data().has_called() || entry.unread_chunks() > 0 => {
                Some(Cause::Restarted)
            }
            _ => unreported,
        };
        cause.map(|cause| Failure { peer: to, cause, in_doubt: false })
    }
}

impl Client for Mailbox {
    type Data = Peer;
    type Source = Source;

    const SERVICE: Service = Service::Messages;
    const LIFETIME: Lifetime = Lifetime::Implicit;
    const ALLOWS_RENDEZVOUS: bool = true;

    fn accepts(&self, addr: Addr) -> bool {
        self.connection.as_ref().is_none_or(|connection| connection.peer() == addr)
    }

    fn on_established(&mut self, entry: &mut Entry<Peer>, role: Role) {
        if let Some(instance) = entry.session().map(instance_of) {
            entry.data_mut().on_established(instance, role == Role::Listener);
        }
        self.connection_to(entry.addr()).map(Connection::on_new_session);
        self.apply_to(entry);
    }

    /// Replies do not pass to a client's successor. Those that the application has sent knowing
    /// the client to be gone are for whoever answers, unless one comes with a request of its own.
    fn may_inherit(old: &Entry<Peer>, new: &Session, role: Role) -> bool {
        old.data().as_client().is_none_or(|client| client == instance_of(new))
            || (old.session().is_none() && role == Role::Connector)
    }

    #[inline]
    fn inbox<'a>(&'a mut self, peer: &'a mut Peer) -> &'a mut Inbox<Source> {
        if peer.is_ignored() { &mut self.unwanted } else { &mut self.inbox }
    }

    #[inline]
    fn source(id: PeerId, addr: Addr) -> Source {
        (id, addr)
    }

    fn sender((from, _): Source, _: PeerId) -> PeerId {
        from
    }

    #[inline]
    fn is_reading(&self, entry: &Entry<Peer>) -> bool {
        !self.is_closed && !entry.data().is_ignored()
    }

    fn on_failure(&mut self, entry: &Entry<Peer>, completion: Completion) {
        self.failures.add(entry.addr(), entry.data(), completion);
        entry.data().set_cleared(false);
    }

    fn on_ended(&mut self, now: Time, entry: &mut Entry<Peer>, cause: Cause) {
        entry.data().set_cleared(false);
        self.events.on_ended(entry, cause);
        // If it is draining and no longer watched, the application has ended it and needs no telling.
        if !entry.is_draining() || entry.is_watched() {
            self.on_departed(now, entry, cause);
            if let Some(connection) = self.connection_to(entry.addr()) {
                connection.on_ended(entry.id(), cause);
            }
        }
    }

    fn shrink(&mut self, now: Time) {
        self.inbox.shrink();
        self.unwanted.shrink();
        self.events.shrink();
        self.departures.shrink(now);
    }
}
