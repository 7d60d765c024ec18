//! The unicast protocol behind one port: a session table, and the handshakes that fill it.
//!
//! Messages, streams and groups each wrap an [`Endpoint`], as the [`Client`] of its table.

mod handshaker;

use self::handshaker::Handshaker;
pub use self::handshaker::Role;
use crate::table::{Client, FrameEvent, SessionTable};
use crate::wire::{Kind, Refusal};
use crate::{Addr, Batch, DropReason, Frame, Host, Job, JobOutput, LinkProfile, Machine};
use crate::{MachineConfig, PathStats, PeerId, Port, SendError, SendMode, Settings, Time};

#[derive(Debug)]
pub(crate) struct Endpoint<C: Client> {
    table: SessionTable<C>,
    handshaker: Handshaker,
    /// Where frames are decrypted, so that a forgery overwrites nothing.
    plaintext: Vec<u8>,
}

impl<C: Client> Endpoint<C> {
    pub fn new(client: C, role: Role, config: MachineConfig<'_>) -> Self {
        Self {
            table: SessionTable::new(client, &config),
            handshaker: Handshaker::new(role, config),
            plaintext: Vec::new(),
        }
    }

    #[inline]
    pub fn table(&self) -> &SessionTable<C> {
        &self.table
    }

    #[inline]
    pub fn table_mut(&mut self) -> &mut SessionTable<C> {
        &mut self.table
    }

    pub fn port(&self) -> Port {
        self.handshaker.port()
    }

    #[inline]
    pub fn settings(&self) -> &Settings {
        self.handshaker.settings()
    }

    pub fn links(&self) -> &[LinkProfile] {
        self.table.links()
    }

    /// Tells this endpoint from others, whichever link it is heard on.
    pub fn instance(&self) -> u64 {
        self.handshaker.instance()
    }

    /// Starts to open a session, in place of any that it has with this address.
    pub fn connect(&mut self, to: Addr) -> Result<PeerId, SendError> {
        self.handshaker.connect(to, &mut self.table)
    }

    /// If a handshake with this address is under way, seeks the peer on every link at once.
    pub fn broadcast_hello(&mut self, to: Addr) {
        let Some(id) = self.table.entries().find(&to).map(|entry| entry.id()) else { return };
        let links = self.links().to_vec();
        if let Some(initiator) = self.table.wake_initiator(id) {
            initiator.broadcast(&links);
            // It needs turns at further links now.
            self.table.wake_initiator(id);
        }
    }

    /// Gives every session another port at this end, and has them tell their peers.
    pub fn move_to(&mut self, port: Port) {
        self.handshaker.set_port(port);
        self.table.for_each(|table, id| _ = table.wake_session(id).map(|it| it.move_to(port)));
    }

    /// Sends a frame that belongs to no session, once.
    pub fn send_stateless(&mut self, to: Addr, frame: Vec<u8>) {
        self.handshaker.send_stateless(to, frame);
    }

    /// Like [`Machine::handle_frame`], for a client that exchanges datagrams.
    #[inline(always)]
    pub fn handle_frame_with(
        &mut self,
        now: Time,
        host: Host,
        frame: &Frame<'_>,
        on_datagram: impl FnMut(PeerId, &[u8]),
    ) {
        let from = Addr { host, port: frame.source() };
        let is_for_port = !frame.is_shared() && frame.destination() == self.port();
        self.table.set_time(now);
        self.table.counters_mut().frames_received += 1;
        let handled = match frame.kind {
            Kind::Session if is_for_port => self.on_session_frame(from, frame, on_datagram),
            Kind::Hello if is_for_port => self.handshaker.on_hello(from, frame, &mut self.table),
            Kind::Welcome if is_for_port => {
                self.handshaker.on_welcome(from, frame, &mut self.table)
            }
            Kind::Refusal if is_for_port => {
                self.handshaker.on_refusal(from, frame, &mut self.table)
            }
            _ => Err(DropReason::Misdirected),
        };
        if let Err(reason) = handled {
            self.table.counters_mut().drops.count(reason);
        }
    }

    #[inline(always)]
    fn on_session_frame(
        &mut self,
        from: Addr,
        frame: &Frame<'_>,
        mut on_datagram: impl FnMut(PeerId, &[u8]),
    ) -> Result<(), DropReason> {
        frame.check_version()?;
        let id = match self.table.entries().find_by_local_id(frame.session()) {
            Some(entry) => entry.id(),
            None => self.handshaker.accept(from, frame, &mut self.table)?,
        };
        self.table.on_frame(id, from.host, frame, &mut self.plaintext, |event| match event {
            FrameEvent::Confirmed(session) => self.handshaker.on_confirmed(from, session),
            FrameEvent::Datagram(id, bytes) => on_datagram(id, bytes),
            FrameEvent::Closed => self.handshaker.refuse(from, frame, Refusal::UnknownSession),
        })
    }
}

impl<C: Client> Machine for Endpoint<C> {
    #[inline]
    fn handle_frame(&mut self, now: Time, host: Host, frame: &Frame<'_>) {
        self.handle_frame_with(now, host, frame, |_, _| {});
    }

    fn handle_timeout(&mut self, now: Time) {
        self.table.set_time(now);
        self.table.on_timeout();
        self.handshaker.on_timeout(now);
    }

    fn handle_links(&mut self, links: &[LinkProfile]) {
        if self.table.set_links(links) {
            self.handshaker.on_addresses_changed(&mut self.table);
        }
    }

    fn handle_job(&mut self, now: Time, output: JobOutput) {
        self.table.set_time(now);
        self.handshaker.on_job(output, &mut self.table);
    }

    #[inline]
    fn uncork(&mut self) {
        self.table.uncork(SendMode::Now);
    }

    #[inline(always)]
    fn poll_transmit(&mut self, now: Time, batches: &mut [Batch]) -> bool {
        self.table.set_time(now);
        if self.handshaker.has_frames() {
            self.table.counters_mut().frames_sent += self.handshaker.transmit(batches);
        }
        self.table.transmit(batches) || self.handshaker.has_frames()
    }

    #[inline]
    fn poll_job(&mut self) -> Option<Job> {
        self.handshaker.poll_job()
    }

    #[inline]
    fn catch_up(&mut self) {
        self.table.catch_up();
    }

    #[inline]
    fn is_quiet(&self, now: Time) -> bool {
        self.handshaker.is_quiet() && self.table.is_quiet(now)
    }

    #[inline]
    fn deadline(&self) -> Time {
        self.table.deadline().min(self.handshaker.deadline())
    }

    #[inline]
    fn is_finished(&self) -> bool {
        self.table.is_closed() && self.table.entries().len() == 0 && !self.handshaker.has_frames()
    }

    fn identify(&mut self, addr: Addr) -> Addr {
        self.handshaker.identify(addr, &self.table)
    }

    fn paths(&self) -> Vec<(Addr, PathStats)> {
        self.table.paths().collect()
    }
}
