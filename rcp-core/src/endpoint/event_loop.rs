//! Frames and time in, frames out.

use std::mem;

use super::{Commons, Endpoint, PeerId};
use crate::session::Upkeep;
use crate::wire::{Kind, Record, Refusal, Service};
use crate::{Addr, Batch, Cause, DropReason, Frame, Host, LinkProfile, Machine, SendMode, Time};

impl Machine for Endpoint {
    #[inline]
    fn handle_frame(&mut self, now: Time, host: Host, frame: &Frame<'_>) {
        self.handle_frame_with(now, host, frame, |_, _| {});
    }

    fn handle_timeout(&mut self, now: Time) {
        self.now = now;
        while let Some(id) = self.timers.pop_expired(now) {
            self.on_peer_timeout(id);
        }
        if self.commons.admissions.deadline() <= now {
            self.revoke_stalled();
        }
        if self.trimming.fire(now) {
            self.commons.pool.trim();
            self.inbox.shrink();
        }
    }

    fn handle_links(&mut self, links: &[LinkProfile]) {
        self.links = links.to_vec();
    }

    #[inline]
    fn uncork(&mut self) {
        self.hasten_held(SendMode::Now);
    }

    fn poll_transmit(&mut self, now: Time, batches: &mut [Batch]) -> bool {
        self.now = now;
        if self.commons.admissions.has_changed() {
            self.admit_waiting();
        }
        while let Some((to, frame)) = self.stateless_frames.front()
            && batches[to.host.link.index()].push(self.port, *to, frame)
        {
            self.commons.counters.frames_sent += 1;
            self.stateless_frames.pop_front();
        }
        let mut more = !self.stateless_frames.is_empty();
        for (link, batch) in batches.iter_mut().enumerate() {
            while !batch.is_full()
                && let Some(id) = self.ready[link].pop()
            {
                // The id may have passed to a peer on another link, which is queued there.
                let is_here =
                    self.peers.get(id.0).is_some_and(|peer| peer.addr.host.link.index() == link);
                if is_here && self.transmit(id, batch) {
                    self.ready[link].push(id);
                }
            }
            more |= !self.ready[link].is_empty();
        }
        self.trimming.start(now);
        more
    }

    #[inline]
    fn is_quiet(&self, now: Time) -> bool {
        let is_quiet = |id: PeerId| self.peers.get(id.0).is_none_or(|peer| peer.is_quiet(now));
        self.stateless_frames.is_empty()
            && !self.commons.admissions.has_changed()
            && self.ready.iter().all(|ready| ready.iter().all(is_quiet))
    }

    #[inline]
    fn deadline(&self) -> Time {
        self.timers.earliest().min(self.commons.admissions.deadline()).min(self.trimming.deadline())
    }

    fn is_finished(&self) -> bool {
        self.is_closed && self.peers.is_empty() && self.stateless_frames.is_empty()
    }
}

impl Endpoint {
    /// Like [`Machine::handle_frame`], for a layer above that exchanges notes.
    #[inline]
    pub(crate) fn handle_frame_with(
        &mut self,
        now: Time,
        host: Host,
        frame: &Frame<'_>,
        on_note: impl FnOnce(PeerId, &[u8]),
    ) {
        self.now = now;
        self.commons.counters.frames_received += 1;
        let from = Addr { host, port: frame.source() };
        let handled = match frame.kind {
            _ if frame.is_shared() || frame.destination() != self.port => {
                Err(DropReason::Misdirected)
            }
            Kind::Session => self.on_session_frame(from, frame, on_note),
            Kind::Hello => self.on_hello(from, frame),
            Kind::Welcome => self.on_welcome(frame),
            Kind::Refusal => self.on_refusal(from, frame),
            Kind::Query | Kind::Answer | Kind::Group | Kind::Echo | Kind::EchoReply => {
                Err(DropReason::Misdirected)
            }
        };
        if let Err(reason) = handled {
            self.commons.counters.drops.count(reason);
        }
    }

    #[inline]
    fn on_session_frame(
        &mut self,
        from: Addr,
        frame: &Frame<'_>,
        on_note: impl FnOnce(PeerId, &[u8]),
    ) -> Result<(), DropReason> {
        frame.check_version()?;
        let id = match self.by_session.get(&frame.session()) {
            Some(id) => *id,
            None => self.take_up_offer(from, frame)?,
        };
        let peer = &mut self.peers[id.0];
        let session = peer.session.as_mut().filter(|session| session.ids().0 == frame.session());
        let session = session.ok_or(DropReason::UnknownSession)?;
        let opened = session.open(frame, &mut self.plaintext)?;
        if !session.is_confirmed() {
            self.half_open.withdraw(peer.addr);
        }
        let inbox = (self.service == Service::Messages).then_some(&mut self.inbox);
        let handled = peer.on_frame(self.now, id, &opened, inbox, &mut self.commons);
        match (handled, opened.record) {
            (Err(DropReason::Violation), _) => self.abort(id, Cause::Violation),
            (_, Some(Record::Close(_))) => {
                self.refuse(from, frame, Refusal::UnknownSession);
                self.end(id, Cause::Closed);
            }
            (_, record) => {
                if let (Ok(()), Some(Record::Note(note))) = (handled, record) {
                    on_note(id, note);
                }
                // The peer has the session, so a claim that it did not was false.
                if handled.is_ok()
                    && let Some(dial) = peer.dial.take()
                {
                    self.by_session.remove(&dial.id());
                }
                if peer.is_leaving || peer.connection.has_stopped_reading {
                    self.discard_unread(id);
                }
                self.wake(id);
                self.publish(id);
            }
        }
        handled
    }

    /// Returns whether the peer has more to send than the batch had room for.
    #[inline]
    fn transmit(&mut self, id: PeerId, batch: &mut Batch) -> bool {
        let Some(peer) = self.peers.get_mut(id.0).map(Box::as_mut) else { return false };
        let Commons { credit, counters, .. } = &mut self.commons;
        let (now, frames_before) = (self.now, batch.len());
        let (mut deadline, needs_peer) = (Time::NEVER, peer.is_needed(self.service));
        if let Some(dial) = &mut peer.dial {
            dial.transmit(now, batch);
            deadline = dial.deadline();
        }
        if let Some(session) = &mut peer.session {
            if peer.is_leaving && peer.outbox.is_empty() && !session.is_closing() {
                session.close(now, peer.reassembly.watermarks());
            }
            session.transmit(
                now,
                &mut peer.outbox,
                || peer.grant.advertise(credit),
                batch,
                counters,
            );
            deadline = deadline.min(session.deadline(needs_peer));
        }
        counters.frames_sent += (batch.len() - frames_before) as u64;
        let unacked = peer.outbox.unacked_bytes();
        self.queued_bytes =
            self.queued_bytes + unacked - mem::replace(&mut peer.counted_bytes, unacked);
        // A peer that waits for the link is looked at when its turn comes, and needs no timer.
        self.timers.set(id, if batch.is_full() { Time::NEVER } else { deadline });
        batch.is_full()
    }

    fn on_peer_timeout(&mut self, id: PeerId) {
        let Some(peer) = self.peers.get_mut(id.0).map(Box::as_mut) else { return };
        let needs_peer = peer.is_needed(self.service);
        let upkeep =
            match (peer.dial.as_mut().map(|dial| dial.on_timeout(self.now)), &mut peer.session) {
                (Some(Err(cause)), _) => Upkeep::End(cause),
                (_, Some(session)) => session.on_timeout(self.now, needs_peer, &mut peer.outbox),
                (_, None) => Upkeep::Nothing,
            };
        match upkeep {
            Upkeep::End(cause) => return self.end(id, cause),
            Upkeep::Tidy => {
                peer.shrink();
                self.trimming.on_moved();
            }
            Upkeep::Nothing => {}
        }
        self.wake(id);
    }
}
