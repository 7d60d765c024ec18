//! The sessions between a group's sender and its members, which carry control messages and datagrams.

use std::io::IoSlice;

use crate::endpoint::Endpoint;
use crate::receive::Inbox;
use crate::send::Framing;
use crate::table::{Client, Entry, Lifetime, SessionTable};
use crate::wire::Service;
use crate::{Addr, Batch, Cause, Channel, Frame, Host, Machine, MachineConfig, Message, PeerId};
use crate::{LinkId, Role, SendMode, Time};

/// The session table's client, which keeps an inbox of control messages with each session.
#[derive(Debug)]
pub(super) struct ControlInboxes;

impl Client for ControlInboxes {
    type Data = Inbox<()>;
    type Source = ();

    const SERVICE: Service = Service::Group;
    const LIFETIME: Lifetime = Lifetime::Explicit;
    const ALLOWS_RENDEZVOUS: bool = false;

    #[inline]
    fn inbox<'a>(&'a mut self, inbox: &'a mut Inbox<()>) -> &'a mut Inbox<()> {
        inbox
    }

    fn source(_: PeerId, _: Addr) {}

    fn shrink_session(inbox: &mut Inbox<()>) {
        inbox.shrink();
    }

    fn is_reading(&self, entry: &Entry<Inbox<()>>) -> bool {
        !entry.is_draining()
    }
}

/// No answer of an application waits on these sessions, so they catch up at once.
#[derive(Debug)]
pub(super) struct Sessions(Endpoint<ControlInboxes>);

impl Sessions {
    pub fn new(role: Role, config: MachineConfig<'_>) -> Self {
        Self(Endpoint::new(ControlInboxes, role, config))
    }

    #[inline]
    pub fn endpoint(&self) -> &Endpoint<ControlInboxes> {
        &self.0
    }

    pub fn endpoint_mut(&mut self) -> &mut Endpoint<ControlInboxes> {
        &mut self.0
    }

    #[inline]
    pub fn table(&self) -> &SessionTable<ControlInboxes> {
        self.0.table()
    }

    #[inline]
    pub fn table_mut(&mut self) -> &mut SessionTable<ControlInboxes> {
        self.0.table_mut()
    }

    pub fn handle_frame(
        &mut self,
        now: Time,
        host: Host,
        frame: &Frame<'_>,
        on_datagram: impl FnMut(PeerId, &[u8]),
    ) {
        self.0.handle_frame_with(now, host, frame, on_datagram);
        self.0.catch_up();
    }

    pub fn poll_transmit(&mut self, now: Time, batches: &mut [Batch]) -> bool {
        let has_more = self.0.poll_transmit(now, batches);
        self.0.catch_up();
        has_more
    }

    /// The other end of a session that has not been released.
    pub fn addr_of(&self, id: PeerId) -> Addr {
        self.entry(id).expect("the session has not been released").addr()
    }

    /// How many bytes of control messages are not acknowledged yet.
    pub fn queued_to(&self, id: PeerId) -> usize {
        self.entry(id).map_or(0, Entry::unacked_bytes)
    }

    /// The longest frame and the longest message that a session takes.
    pub fn session_limits(&self, id: PeerId) -> Option<(usize, usize)> {
        let session = self.entry(id)?.session()?;
        Some((session.lead().frame_size(), session.peer_max_message()))
    }

    /// Whether multicast on this link may reach a session's peer.
    pub fn shares_medium(&self, id: PeerId, link: LinkId) -> bool {
        let medium = self.table().links()[link.index()].medium;
        self.entry(id).and_then(Entry::session).is_some_and(|session| session.peer_has(medium))
    }

    /// Queues a control message, unless the session is ending.
    pub fn send_control(&mut self, id: PeerId, parts: [&[u8]; 4]) {
        if self.entry(id).is_some_and(|entry| entry.ending().is_none() && !entry.is_draining()) {
            let message = Message::Parts(&parts.map(IoSlice::new));
            self.table_mut().queue(id, Channel::DEFAULT, &message, Framing::Bundled, SendMode::Now);
        }
    }

    /// Hands a session's next control message to `take`.
    pub fn pop_control<T>(&mut self, id: PeerId, take: impl FnOnce(&[u8]) -> T) -> Option<T> {
        let (taken, finished) = self.table_mut().data_mut(id)?.pop(|(), _, body| take(&body))?;
        if let Some(((), charge)) = finished {
            self.table_mut().on_consumed(id, charge);
        }
        Some(taken)
    }

    /// Sends a few bytes once, ahead of everything else.
    pub fn send_datagram(&mut self, id: PeerId, datagram: &[u8]) {
        if let Some(session) = self.table_mut().wake_session(id).filter(|it| !it.is_closing()) {
            session.send_datagram(datagram);
        }
    }

    pub fn try_longer_frames(&mut self, id: PeerId) {
        if let Some(session) = self.table_mut().wake_session(id) {
            session.try_longer_frames();
        }
    }

    /// Closes a session now.
    pub fn reset(&mut self, id: PeerId) {
        self.table_mut().abort(id, Cause::Abandoned);
    }

    /// Accepts no more sessions, and closes each once its control messages are acknowledged.
    pub fn close(&mut self) {
        self.table_mut().close();
        self.table_mut().for_each(SessionTable::release);
    }

    fn entry(&self, id: PeerId) -> Option<&Entry<Inbox<()>>> {
        self.table().entries().get(id)
    }
}
