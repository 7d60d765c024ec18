//! One incarnation of a peer, from the end of the handshake on: its liveness, its path, what is
//! queued for it and what has come from it.
//!
//! The session chooses what each frame carries, and the [`Path`] when a frame may leave.

mod idle_timer;
mod liveness;
mod resources;
mod signals;

use std::mem;

pub(crate) use self::idle_timer::IdleTimer;
pub(crate) use self::liveness::Keepalive;
use self::liveness::{IdleAction, Liveness};
pub(crate) use self::resources::Resources;
use self::signals::Signals;
use crate::handshake::Agreement;
use crate::limits::{ACK_DELAY, MIN_MESSAGE_LIMIT};
use crate::path::{Contents, Load, Opened, Path, Ping};
use crate::receive::{Charge, CreditBudget, CreditUpdate, Inbox, Progress, Reassembly, Request};
use crate::send::{Next, Outbox, SendCredit};
use crate::wire::{Ack, Control, Flags, HEADER_LEN, Record, SessionId, Writer};
use crate::{Addr, Batch, Cause, DropReason, FlowStats, Frame, Limit, LinkProfile, Nanos};
use crate::{Pool, Port, SendMode, Time};

/// For how long a close is repeated, so that the acknowledgement it carries gets through.
const CLOSE_TIMEOUT: Nanos = Nanos::from_millis(500);

/// What a timeout has led to.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum TimeoutOutcome {
    Continues,
    /// The session has been quiet for a while, and has given back its spare memory.
    Shrunk,
    Ended(Cause),
}

#[derive(Debug)]
pub(crate) struct Session {
    local_id: SessionId,
    peer_id: SessionId,
    peer_max_message: usize,
    liveness: Liveness,
    path: Path,
    outbox: Outbox,
    credit: SendCredit,
    signals: Signals,
    wants_size_probe: bool,
    reassembly: Reassembly,
}

impl Session {
    pub fn new(
        now: Time,
        route: (Port, Addr),
        agreed: Agreement,
        link: &LinkProfile,
        peer_timeout: Nanos,
    ) -> Self {
        Self {
            local_id: agreed.local,
            peer_id: SessionId(agreed.peer.session.get()),
            peer_max_message: (agreed.peer.max_message.get() as usize).max(MIN_MESSAGE_LIMIT),
            liveness: Liveness::new(now, peer_timeout),
            path: Path::new(route, agreed, link, peer_timeout),
            outbox: Outbox::default(),
            credit: SendCredit::default(),
            signals: Signals::default(),
            wants_size_probe: false,
            reassembly: Reassembly::default(),
        }
    }

    /// The id on the frames for this end.
    #[inline]
    pub fn local_id(&self) -> SessionId {
        self.local_id
    }

    /// The id on the frames for the peer.
    pub fn peer_id(&self) -> SessionId {
        self.peer_id
    }

    #[inline]
    pub fn peer_max_message(&self) -> usize {
        self.peer_max_message
    }

    #[inline]
    pub fn path(&self) -> &Path {
        &self.path
    }

    #[inline]
    pub fn outbox(&self) -> &Outbox {
        &self.outbox
    }

    #[inline]
    pub fn outbox_mut(&mut self) -> &mut Outbox {
        &mut self.outbox
    }

    pub fn reassembly_mut(&mut self) -> &mut Reassembly {
        &mut self.reassembly
    }

    /// Whether the peer has shown that it has the session too.
    #[inline]
    pub fn is_confirmed(&self) -> bool {
        self.liveness.has_heard()
    }

    #[inline]
    pub fn is_closing(&self) -> bool {
        self.signals.closing_until().is_some()
    }

    /// `link_limit` is what holds data back if the window does not: the link, or credit.
    pub fn stats(&self, link_limit: Limit) -> FlowStats {
        let limit = if !self.outbox.has_unsent() {
            Limit::Application
        } else if !self.is_confirmed() || self.path.is_window_limited() {
            Limit::Window
        } else {
            link_limit
        };
        self.path.stats(self.outbox.unacked_bytes(), limit)
    }

    /// Verifies and parses a frame. It changes nothing that the peer could notice.
    #[inline(always)]
    pub fn open<'a>(
        &mut self,
        frame: &Frame<'a>,
        scratch: &'a mut Vec<u8>,
    ) -> Result<Opened<'a>, DropReason> {
        self.path.open(frame, scratch)
    }

    /// Acts on an opened frame, and moves the chunks that are now whole and in order to the inbox.
    /// `place` stands for the session in the rendezvous queue.
    #[inline(always)]
    pub fn on_frame<S: Copy>(
        &mut self,
        now: Time,
        place: usize,
        frame: &Opened<'_>,
        resources: &mut Resources,
        inbox: (&mut Inbox<S>, S),
    ) -> Result<(), DropReason> {
        if self.is_closing() {
            return Err(DropReason::UnknownSession);
        }
        if let Some(ack) = &frame.ack {
            // The application may answer at once, and no data waits for the acknowledgement.
            let may_defer = frame.has_whole_chunk() && !self.outbox.has_unsent();
            if !(may_defer && self.path.defer_ack(now, ack, frame.waited)) {
                self.on_ack(now, ack, frame.waited)?;
            }
            if self.credit.raise(ack.limit) {
                self.liveness.on_activity(now);
            }
        }
        if frame.flags.has(Flags::BLOCKED) {
            self.reassembly.credit_mut().on_sender_low();
            if matches!(frame.record, Some(Record::Ping)) {
                self.reassembly.credit_mut().on_sender_blocked();
            }
        }
        let ack_delay = match &frame.record {
            Some(Record::Fragment(head, bytes)) => {
                self.reassembly.on_fragment(now, head, bytes, &resources.pool, inbox)?;
                self.liveness.on_activity(now);
                Some(if frame.flags.has(Flags::ACK_NOW) { Nanos::ZERO } else { ACK_DELAY })
            }
            Some(Record::Control(control)) => {
                self.on_control(place, *control, resources)?;
                Some(Nanos::ZERO)
            }
            Some(Record::Ping) => Some(Nanos::ZERO),
            Some(Record::Close(watermarks)) => {
                watermarks.iter().for_each(|mark| self.outbox.on_watermark(*mark));
                None
            }
            Some(Record::Datagram(_)) | None => None,
        };
        // Only now does the frame count as received, since its record has been kept.
        self.liveness.on_heard(now, frame.waited_at_most);
        self.path.received_mut().record(now - frame.waited, frame.number);
        if let Some(delay) = ack_delay {
            self.path.received_mut().owe_ack(now, frame.number, delay);
        }
        Ok(())
    }

    /// A chunk has been read or thrown away. Returns whether the peer must be told of new credit.
    #[inline]
    pub fn on_consumed(&mut self, now: Time, charge: Charge) -> bool {
        match self.reassembly.on_consumed(charge) {
            CreditUpdate::None => return false,
            CreditUpdate::Soon => self.path.received_mut().ack_by(now + ACK_DELAY),
            CreditUpdate::Reliably => self.signals.request_ping(Ping::Credit),
        }
        true
    }

    /// Makes room for a chunk that the peer has requested to send, and tells it.
    pub fn clear_to_send(&mut self, now: Time, request: &Request, pool: &Pool) {
        if let Some(attempt) = self.reassembly.clear_to_send(now, request, pool) {
            self.signals.push_control(Control::ClearToSend(attempt));
        }
    }

    /// Takes that room back if the peer does not use it, and tells it.
    pub fn revoke_if_stalled(&mut self, now: Time, pool: &Pool) -> Progress {
        let tell_peer = |next| self.signals.push_control(Control::Revoke(next));
        self.reassembly.revoke_if_stalled(now, pool, tell_peer)
    }

    /// Sends these bytes once, in place of any datagram that has not left yet.
    pub fn send_datagram(&mut self, datagram: &[u8]) {
        self.signals.set_datagram(datagram);
    }

    /// Tries a longer frame, though there is no data to fill one.
    pub fn try_longer_frames(&mut self) {
        self.wants_size_probe = true;
    }

    /// From now on the session sends only its close. A peer that is long silent gets it once.
    pub fn close(&mut self, now: Time) {
        if !self.is_closing() {
            let until = if self.liveness.is_fresh(now) { now + CLOSE_TIMEOUT } else { now };
            self.signals.close(until, self.reassembly.watermarks());
        }
    }

    /// Does the bookkeeping that the path has put off.
    #[inline]
    pub fn catch_up(&mut self) {
        self.path.catch_up(|extent| self.outbox.on_acked(extent));
    }

    #[inline]
    pub fn deadline(&self, keepalive: Keepalive) -> Time {
        match self.signals.closing_until() {
            Some(until) => until.min(self.path.probe().deadline()),
            None if self.path.is_idle() => {
                self.path.deadline().min(self.liveness.next(keepalive).0)
            }
            None => self.path.deadline(),
        }
    }

    pub fn on_timeout(&mut self, now: Time, keepalive: Keepalive) -> TimeoutOutcome {
        if self.path.wants_probe(now) {
            self.signals.request_ping(Ping::Probe);
        }
        match self.signals.closing_until() {
            _ if self.path.probe().has_timed_out() => return TimeoutOutcome::Ended(Cause::Silent),
            Some(until) if now < until => return TimeoutOutcome::Continues,
            Some(_) => return TimeoutOutcome::Ended(Cause::Abandoned),
            None => self.requeue_lost(now),
        }
        match self.liveness.next(keepalive) {
            (at, _) if now < at || !self.path.is_idle() => {}
            (_, IdleAction::Ping) => self.signals.request_ping(Ping::Probe),
            (_, IdleAction::Forget) => return TimeoutOutcome::Ended(Cause::Silent),
            (_, IdleAction::Shrink) => {
                self.shrink();
                return TimeoutOutcome::Shrunk;
            }
        }
        TimeoutOutcome::Continues
    }

    /// Whether [`Session::transmit`] would find nothing to do.
    #[inline]
    pub fn is_quiet(&self, now: Time) -> bool {
        !self.has_data() && !self.owes_frame(now) && self.is_confirmed() && !self.wants_size_probe
    }

    /// Sends the one short message that waits, if that is all there is to do, and returns whether
    /// it has. The frame is the one that [`Self::transmit`] would send, but it needs no choosing,
    /// and its bookkeeping is left to [`Self::catch_up`], which must be next.
    #[inline(always)]
    pub fn send_lone(&mut self, now: Time, budget: &mut CreditBudget, batch: &mut Batch) -> bool {
        let is_plain =
            self.signals.is_empty() && !self.wants_size_probe && self.liveness.is_fresh(now);
        if !self.outbox.has_unsent() || !is_plain || !self.path.may_send_data(now) {
            return false;
        }
        let frame_limit = self.path.frame_limit(batch);
        let room = self.path.fragment_room(frame_limit);
        let mut out = Writer::body(batch.space());
        let ack_flag = if self.path.received().owes_ack() {
            self.write_ack(now, budget, &mut out)
        } else {
            Flags::NONE
        };
        let ack_now = self.path.needs_immediate_ack() || self.outbox.mode() == SendMode::AckNow;
        self.outbox.fit_bundles_to(room);
        // A full frame is left to `transmit`, which may follow it with a size probe.
        let room = room - (out.position() - HEADER_LEN) - 1;
        let Some((extent, head, bytes)) = self.outbox.take_lone(room, &mut self.credit) else {
            return false;
        };
        head.write(&mut out);
        let flags = ack_flag | Flags::ACK_NOW.when(ack_now) | self.credit.flag();
        self.path.send_lone(now, out.position(), flags, (extent, bytes), batch);
        self.liveness.on_sent(now, Some(Load::Data(extent)));
        true
    }

    /// Adds frames until there are no more or the batch is full.
    pub fn transmit(&mut self, now: Time, budget: &mut CreditBudget, batch: &mut Batch) {
        // Until the peer has shown that it has the session, it gets only pings.
        let needs_proof = !self.may_carry_data(now) && (!self.is_confirmed() || self.has_data());
        if needs_proof && self.path.is_idle() {
            self.signals.request_ping(Ping::Probe);
        }
        while !batch.is_full() {
            if self.is_quiet(now) {
                return self.path.on_no_data();
            }
            if !self.write_frame(now, budget, batch) {
                if !self.credit.announce_blocked() {
                    break;
                }
                self.signals.request_ping(Ping::Credit);
            }
        }
        if !batch.is_full() && self.may_carry_data(now) && mem::take(&mut self.wants_size_probe) {
            self.probe_frame_size(now, batch);
        }
    }

    #[inline]
    fn may_carry_data(&self, now: Time) -> bool {
        self.liveness.is_fresh(now) && !self.is_closing()
    }

    #[inline]
    fn has_data(&self) -> bool {
        self.outbox.has_unsent() || self.signals.has_controls()
    }

    /// Whether a frame must leave, whatever the window says.
    #[inline]
    fn owes_frame(&self, now: Time) -> bool {
        self.signals.has_ping()
            || self.signals.has_datagram()
            || self.path.received().ack_due() <= now
    }

    #[inline(never)]
    fn on_ack(&mut self, now: Time, ack: &Ack<'_>, waited: Nanos) -> Result<(), DropReason> {
        self.path.on_ack(now, ack, waited, |extent| self.outbox.on_acked(extent))?;
        self.requeue_lost(now);
        Ok(())
    }

    #[inline(never)]
    fn on_control(
        &mut self,
        place: usize,
        control: Control,
        resources: &mut Resources,
    ) -> Result<(), DropReason> {
        match control {
            Control::RequestToSend(attempt, len) => {
                resources.rendezvous.check(len)?;
                self.signals.check_room_for_control()?;
                if let Some(chunk) = self.reassembly.on_request(attempt, len)? {
                    let channel = attempt.chunk.channel();
                    resources.rendezvous.enqueue(Request { peer: place, channel, chunk, len });
                }
            }
            Control::ClearToSend(attempt) => self.outbox.on_cleared(attempt),
            Control::Revoke(next) => self.outbox.on_revoked(next),
            Control::Release(total) => self.reassembly.credit_mut().on_release(total)?,
        }
        Ok(())
    }

    #[inline]
    fn requeue_lost(&mut self, now: Time) {
        self.path.detect_losses(now, |load| match load {
            Load::Data(extent) | Load::ResentData(extent) => self.outbox.on_lost(extent),
            Load::Control(control) => self.signals.push_control(control),
            Load::Ping(Ping::Credit) => self.signals.request_ping(Ping::Credit),
            Load::Ping(Ping::Probe) => {}
        });
    }

    fn shrink(&mut self) {
        self.liveness.on_shrunk();
        self.path.shrink();
        self.signals.shrink();
        self.outbox.shrink();
        self.reassembly.shrink();
        if self.outbox.is_empty() && self.credit.has_surplus() {
            self.signals.push_control(Control::Release(self.credit.release_surplus()));
        }
    }

    /// Returns whether there was a frame to write.
    #[inline]
    fn write_frame(&mut self, now: Time, budget: &mut CreditBudget, batch: &mut Batch) -> bool {
        self.path.on_no_data();
        let may_send_data =
            self.has_data() && self.may_carry_data(now) && self.path.may_send_data(now);
        let is_owed = self.owes_frame(now);
        if !may_send_data && !is_owed {
            return false;
        }

        let frame_limit = self.path.frame_limit(batch);
        let mut out = Writer::body(batch.space());
        // A ping always carries an acknowledgement, and a datagram leaves no room for one.
        let owes_ack = self.path.received().owes_ack() && !self.signals.has_datagram();
        let has_ack = (owes_ack || self.signals.has_ping()) && self.is_confirmed();
        let ack_flag = if has_ack { self.write_ack(now, budget, &mut out) } else { Flags::NONE };
        let mut contents = if self.signals.has_ping() || self.signals.has_datagram() {
            let flags = Flags::BLOCKED.when(self.signals.has_ping() && self.credit.is_blocked());
            Contents { flags, ..self.signals.write_urgent(&mut out) }
        } else {
            let room = self.path.fragment_room(frame_limit);
            match may_send_data.then(|| self.next_load(room, out.position() - HEADER_LEN)).flatten()
            {
                Some(Load::Control(control)) => {
                    Record::Control(control).write(&mut out);
                    Contents::of(Load::Control(control))
                }
                Some(load @ (Load::Data(extent) | Load::ResentData(extent))) => {
                    let (head, payload) =
                        self.outbox.fragment(&extent).expect("it has just been chosen");
                    head.write(&mut out);
                    let ack_now =
                        self.path.needs_immediate_ack() || self.outbox.wants_immediate_ack();
                    let flags = Flags::ACK_NOW.when(ack_now) | self.credit.flag();
                    Contents { flags, payload, load: Some(load) }
                }
                _ if is_owed => Contents::NONE,
                _ => return false,
            }
        };
        contents.flags = contents.flags | ack_flag;

        let load = contents.load;
        let frame_len = self.path.send(now, out.position(), contents, batch);
        self.liveness.on_sent(now, load);
        if frame_len == frame_limit && !batch.is_full() {
            self.probe_frame_size(now, batch);
            if load.and_then(Load::extent).is_some() {
                self.write_run(now, batch);
            }
        }
        true
    }

    /// Returns the flag which says that the frame has an acknowledgement.
    #[inline(always)]
    fn write_ack(&mut self, now: Time, budget: &mut CreditBudget, out: &mut Writer<'_>) -> Flags {
        let limit = self.reassembly.credit_mut().advertise(budget);
        self.path.received().write_ack(now, limit, out);
        Flags::HAS_ACK
    }

    /// The next control record or data, if flow control allows any. A fragment has `room` bytes
    /// in a full frame, less the `ack_len` that this one has used.
    #[inline]
    fn next_load(&mut self, room: usize, ack_len: usize) -> Option<Load> {
        self.outbox.fit_bundles_to(room);
        if let Some(control) = self.signals.pop_control() {
            return Some(Load::Control(control));
        }
        Some(match self.outbox.next((room - ack_len) as u32, &mut self.credit)? {
            Next::New(extent) => Load::Data(extent),
            Next::Resent(extent) => Load::ResentData(extent),
            Next::Request(request) => Load::Control(request),
        })
    }

    /// Follows a full fragment with more of its chunk. These frames differ only in their bytes, so
    /// one decision serves for all.
    #[inline(never)]
    fn write_run(&mut self, now: Time, batch: &mut Batch) {
        let room = self.path.fragment_room(self.path.frame_size()) as u32;
        let Some(run) = self.outbox.next_run(room, self.path.run_limit(now, batch)) else { return };
        let fragment = self.outbox.fragment(&run).expect("it has just been chosen");
        self.path.send_run(now, self.credit.flag(), run, fragment, batch);
    }

    fn probe_frame_size(&mut self, now: Time, batch: &mut Batch) {
        if let Some(head_end) = self.path.write_size_probe(now, batch) {
            let ping = Load::Ping(Ping::Probe);
            self.path.send(now, head_end, Contents::of(ping), batch);
            self.liveness.on_sent(now, Some(ping));
        }
    }
}
