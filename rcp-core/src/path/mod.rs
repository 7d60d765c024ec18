//! One way to a peer: its frame numbers and nonces, acknowledgements, round trip, loss detection,
//! congestion window and frame size.
//!
//! A path does not choose what its frames carry. It tells its session which [`Load`]s have arrived
//! and which are lost, and a lost one could go again on any path.

mod contents;
mod load;
mod received;
mod validation;

use std::mem;

pub(crate) use self::contents::{Contents, Opened};
pub(crate) use self::load::{Load, Ping};
pub(crate) use self::received::ReceivedFrames;
pub(crate) use self::validation::Reason;
use self::validation::{Proof, Validation, Validity};
use crate::crypto::{Opener, Payload, Sealer};
use crate::flight::{AckProfile, Flight, FrameSizer, ProbeTimer, SentFrame};
use crate::handshake::Agreement;
use crate::send::Extent;
use crate::sequence::FrameNumber;
use crate::wire::{Ack, Flags, FragmentHead, HEADER_LEN, Header, Kind, LinkTerms, PathId, Record};
use crate::wire::{SessionId, Token, Writer};
use crate::{Addr, Batch, DropReason, Frame, Host, LinkId, LinkProfile, Medium, Nanos, PathStats};
use crate::{PathUse, Port, Time};

/// At MTU 1500 this is about 15 Gb/s.
const FAST_FRAME_INTERVAL: Nanos = Nanos(800);

#[derive(Debug)]
struct Sent {
    frame_len: u16,
    load: Load,
}

impl SentFrame for Sent {
    fn loss_signals_congestion(&self) -> bool {
        !matches!(self.load, Load::Ping(_) | Load::Addresses)
    }

    fn is_probe(&self) -> bool {
        matches!(self.load, Load::Ping(Ping::Probe))
    }
}

/// An acknowledgement of all that was in flight, which has yet to be processed.
#[derive(Debug)]
struct DeferredAck {
    at: Time,
    waited: Nanos,
    ack: Ack<'static>,
    next: FrameNumber,
}

/// A frame that has left, and is to be entered among those in flight.
#[derive(Debug)]
struct Departure {
    at: Time,
    lead: Nanos,
    number: FrameNumber,
    sent: Sent,
}

#[derive(Debug)]
pub(crate) struct Path {
    id: PathId,
    route: (Port, Addr),
    medium: Medium,
    /// Whether runs of frames go this way.
    carries_bulk: bool,
    /// It leaves whatever the window says.
    ping: Option<Ping>,
    /// What all its frames' headers have in common.
    header: Header,
    sealer: Sealer,
    opener: Opener,
    received: ReceivedFrames,
    flight: Flight<Sent>,
    sizer: FrameSizer,
    paced_until: Time,
    frames_resent: u64,
    /// The last frame sent, if it has new data and left when nothing else was in flight.
    lone_frame: Option<FrameNumber>,
    deferred_ack: Option<DeferredAck>,
    deferred_departure: Option<Departure>,
    validation: Validation,
    /// When the first of the probes that are now unanswered fell due.
    overdue_since: Time,
    peer_timeout: Nanos,
    peer_ack_delay: Nanos,
}

impl Path {
    /// The path of the handshake, which has proved it.
    pub fn first(
        route: (Port, Addr),
        Agreement { peer, sending, receiving, .. }: &Agreement,
        link: &LinkProfile,
        peer_timeout: Nanos,
    ) -> Self {
        let peer_id = SessionId(peer.session.get());
        let header = Header::new(Kind::Session, Flags::NONE, route.0, route.1.port, peer_id);
        let ciphers = (Sealer::new(sending.clone()), Opener::new(receiving.clone()));
        let times = (peer_timeout, Nanos::from_micros(peer.ack_delay_micros.get().into()));
        let mut path = Self::new(PathId::FIRST, route, header, ciphers, link, times);
        path.validation = Validation::proved();
        path.start(link, peer.link);
        path
    }

    /// A further path of the same session, on which the peer may be at `host`. No two may be kept
    /// for one id.
    pub fn further(&self, id: PathId, host: Host, link: &LinkProfile) -> Self {
        let route = (self.route.0, Addr { host, ..self.route.1 });
        let ciphers = (self.sealer.for_path(id), self.opener.for_path(id));
        let times = (self.peer_timeout, self.peer_ack_delay);
        Self::new(id, route, self.header.on_path(id), ciphers, link, times)
    }

    fn new(
        id: PathId,
        route: (Port, Addr),
        header: Header,
        (sealer, opener): (Sealer, Opener),
        link: &LinkProfile,
        (peer_timeout, peer_ack_delay): (Nanos, Nanos),
    ) -> Self {
        Self {
            id,
            route,
            medium: link.medium,
            carries_bulk: false,
            ping: None,
            header,
            sealer,
            opener,
            received: ReceivedFrames::new(FrameNumber::FIRST).in_batches_of(link.batch_frames),
            flight: Flight::new(AckProfile::of_session(0, peer_ack_delay), peer_timeout),
            sizer: FrameSizer::new(link.usual_frame, link.max_frame),
            paced_until: Time::NEVER,
            frames_resent: 0,
            lone_frame: None,
            deferred_ack: None,
            deferred_departure: None,
            validation: Validation::default(),
            overdue_since: Time::NEVER,
            peer_timeout,
            peer_ack_delay,
        }
    }

    #[inline]
    pub fn id(&self) -> PathId {
        self.id
    }

    /// Where its frames go.
    #[inline]
    pub fn host(&self) -> Host {
        self.route.1.host
    }

    #[inline]
    pub fn link(&self) -> LinkId {
        self.host().link
    }

    pub fn medium(&self) -> Medium {
        self.medium
    }

    #[inline]
    pub fn is_valid(&self) -> bool {
        self.validation.validity() == Validity::Valid
    }

    /// Whether it is valid, and leads to this host.
    #[inline(always)]
    pub fn is_valid_to(&self, host: Host) -> bool {
        self.is_valid() && self.host() == host
    }

    #[inline]
    pub fn carries_bulk(&self) -> bool {
        self.carries_bulk
    }

    /// Says whether it carries bulk, and how many paths share one flow's part of a congested link.
    pub fn set_bulk(&mut self, carries_bulk: bool, bulk_paths: usize) {
        self.carries_bulk = carries_bulk;
        self.flight.couple(if carries_bulk { bulk_paths } else { 1 });
    }

    /// This end's and the peer's.
    pub fn ports(&self) -> (Port, Port) {
        (self.route.0, self.route.1.port)
    }

    pub fn set_ports(&mut self, own: Port, peer: Port) {
        (self.route.0, self.route.1.port) = (own, peer);
        self.header = self.header.with_ports(own, peer);
    }

    pub fn request_ping(&mut self, ping: Ping) {
        self.ping = self.ping.max(Some(ping));
    }

    #[inline]
    pub fn has_ping(&self) -> bool {
        self.ping.is_some()
    }

    pub fn take_ping(&mut self) -> Option<Ping> {
        self.ping.take()
    }

    /// Whether a frame must leave, whatever the window says.
    #[inline]
    pub fn owes_frame(&self, now: Time) -> bool {
        (self.has_ping() || self.received.ack_due() <= now) && self.is_valid()
    }

    pub fn frame_size(&self) -> usize {
        self.sizer.current()
    }

    /// How many bytes the path may hold.
    #[inline]
    pub fn capacity_bytes(&self) -> usize {
        self.flight.path_frames() as usize * self.sizer.current()
    }

    pub fn frames_resent(&self) -> u64 {
        self.frames_resent
    }

    /// Whether no frame waits for its acknowledgement.
    pub fn is_idle(&self) -> bool {
        self.flight.is_empty()
    }

    pub fn round_trip(&self) -> Nanos {
        self.flight.round_trip()
    }

    pub fn probe(&self) -> &ProbeTimer {
        self.flight.probe()
    }

    pub fn probe_mut(&mut self) -> &mut ProbeTimer {
        self.flight.probe_mut()
    }

    /// Whether the window or its pacing holds data back.
    pub fn is_window_limited(&self) -> bool {
        self.flight.is_full() || self.paced_until != Time::NEVER
    }

    pub fn frames_sent(&self) -> u64 {
        self.sealer.next_number() - FrameNumber::FIRST
    }

    pub fn stats(&self, is_lead: bool) -> PathStats {
        let usage = match (self.validation.validity(), is_lead, self.carries_bulk) {
            (Validity::Unproved, ..) => PathUse::Unproved,
            (Validity::Failed, ..) => PathUse::Failed,
            (Validity::Valid, true, true) => PathUse::All,
            (Validity::Valid, true, false) => PathUse::Short,
            (Validity::Valid, false, true) => PathUse::Bulk,
            (Validity::Valid, false, false) => PathUse::Standby,
        };
        PathStats {
            addr: self.route.1,
            usage,
            window_frames: self.flight.window(),
            round_trip: self.flight.round_trip(),
            loss: self.flight.loss_share(),
            frame_size: self.sizer.current(),
            frames_sent: self.frames_sent(),
            frames_received: self.received.count(),
        }
    }

    /// Verifies and parses a frame. It changes nothing that the peer could notice.
    #[inline(always)]
    pub fn open<'a>(
        &self,
        frame: &Frame<'a>,
        scratch: &'a mut Vec<u8>,
    ) -> Result<Opened<'a>, DropReason> {
        let (number, flags) = (self.received.check(frame.header.number.get())?, frame.header.flags);
        let mut body = self.opener.open(frame, number, scratch)?;
        let ack = flags.has(Flags::HAS_ACK).then(|| Ack::parse(&mut body)).transpose()?;
        let Frame { waited, waited_at_most, .. } = *frame;
        let record = Record::parse(body)?;
        Ok(Opened { path: self.id, number, waited, waited_at_most, flags, ack, record })
    }

    /// The frames that have come from the peer, and the acknowledgement that is owed for them.
    #[inline]
    pub fn received(&self) -> &ReceivedFrames {
        &self.received
    }

    #[inline]
    pub fn received_mut(&mut self) -> &mut ReceivedFrames {
        &mut self.received
    }

    /// Hands the data that has newly arrived to `on_acked`. The acknowledgement has `waited` here.
    #[inline]
    pub fn on_ack(
        &mut self,
        now: Time,
        ack: &Ack<'_>,
        waited: Nanos,
        on_acked: impl FnMut(&Extent),
    ) -> Result<(), DropReason> {
        self.process_ack(now, ack, waited, self.sealer.next_number(), on_acked)
    }

    /// Keeps an acknowledgement for [`Self::catch_up`] and returns true, if it leaves nothing in
    /// flight. Its effect on the next frame is then known without processing it: nothing is lost,
    /// and the window is open.
    #[inline(always)]
    pub fn defer_ack(&mut self, now: Time, ack: &Ack<'_>, waited: Nanos) -> bool {
        let next = self.sealer.next_number();
        let largest = next.expand(ack.largest);
        let covers = |lone: FrameNumber| lone <= largest && largest - lone < ack.run.into();
        let leaves_nothing =
            largest < next && (self.lone_frame.is_some_and(covers) || self.is_idle());
        let Some(ack) = ack.without_gaps().filter(|_| leaves_nothing) else { return false };
        self.deferred_ack = Some(DeferredAck { at: now, waited, ack, next });
        true
    }

    /// Does the bookkeeping that [`Self::defer_ack`] and then [`Self::send_lone`] have put off.
    #[inline]
    pub fn catch_up(&mut self, on_acked: impl FnMut(&Extent)) {
        if let Some(DeferredAck { at, waited, ack, next }) = self.deferred_ack.take() {
            let processed = self.process_ack(at, &ack, waited, next, on_acked);
            debug_assert!(processed.is_ok() && self.is_idle());
        }
        if let Some(departure) = self.deferred_departure.take() {
            self.record(departure);
        }
    }

    /// Hands the load of each frame that is now judged lost to `on_lost`.
    #[inline]
    pub fn detect_losses(&mut self, now: Time, mut on_lost: impl FnMut(Load)) {
        let mut longest_data = 0;
        while let Some(Sent { frame_len, load }) =
            self.flight.pop_lost(now, self.sealer.next_number())
        {
            if load.extent().is_some() {
                longest_data = longest_data.max(frame_len);
            }
            on_lost(load);
        }
        self.sizer.on_lost(longest_data.into());
    }

    /// Requests a ping if the probe timeout has expired, and returns whether it has.
    pub fn probe_if_overdue(&mut self, now: Time) -> bool {
        let (was_overdue, has_expired) = (self.probe().has_fired(), self.flight.wants_probe(now));
        if has_expired {
            self.request_ping(Ping::Probe);
            if !was_overdue {
                self.overdue_since = now;
            }
        }
        has_expired
    }

    /// Expects an answer as if the ping had left, which a link that pushes back may keep it from.
    pub fn keep_probing(&mut self, now: Time) {
        self.flight.start_probe_timer(now);
    }

    /// Whether probes have gone unanswered here while the peer has been heard on `other`.
    pub fn has_failed_beside(&self, other: &Self) -> bool {
        other.id != self.id
            && other.is_valid()
            && self.probe().is_unanswered_twice()
            && other.received.last_arrival() > self.overdue_since
    }

    /// Stops using the path until it is proved again, and hands what it was to deliver to `on_lost`.
    pub fn fail(&mut self, on_lost: impl FnMut(Load)) {
        self.abandon_flight(on_lost);
        self.validation.on_failed();
    }

    /// When a loss may be detected, or a probe, an acknowledgement or a paced frame is due.
    #[inline]
    pub fn deadline(&self) -> Time {
        let flight = if self.is_idle() { Time::NEVER } else { self.flight.deadline() };
        let ack = if self.is_valid() { self.received.ack_due() } else { Time::NEVER };
        flight.min(ack).min(self.paced_until)
    }

    pub fn validation(&self) -> &Validation {
        &self.validation
    }

    pub fn validation_mut(&mut self) -> &mut Validation {
        &mut self.validation
    }

    /// Asks whether the path works, unless it is too soon. `hosts` are the peer's addresses.
    pub fn challenge(&mut self, now: Time, reason: Reason, hosts: &[Host], round_trip: Nanos) {
        self.validation.challenge(
            now,
            reason,
            (self.host(), hosts),
            self.flight.probe(),
            round_trip,
        );
    }

    /// Takes the address that a response proves, if any. What is lost by that goes to `on_lost`.
    pub fn on_response(
        &mut self,
        now: Time,
        (token, terms): (Token, LinkTerms),
        links: &[LinkProfile],
        on_lost: impl FnMut(Load),
    ) {
        let Some(Proof { host, round_trip, is_new }) =
            self.validation.on_response(now, token, self.host())
        else {
            return;
        };
        if is_new {
            self.abandon_flight(on_lost);
            self.start(&links[host.link.index()], terms);
            self.flight.assume_round_trip(round_trip);
        } else if !self.is_idle() {
            self.request_ping(Ping::Probe);
        }
        self.route.1.host = host;
    }

    /// Sends the challenges and responses that wait for this link.
    pub fn transmit_validation(&mut self, now: Time, link: LinkId, batch: &mut Batch) {
        while !batch.is_full()
            && let Some((host, record)) = self.validation.pop_record(now, link, batch.profile())
        {
            let mut out = Writer::body(batch.space());
            record.write(&mut out);
            let route = (self.route.0, Addr { host, ..self.route.1 });
            self.sealer.seal(self.header, out.position(), Payload::NONE, route, batch);
        }
    }

    /// Whether the window lets data leave. If it is only too early, that sets the deadline.
    #[inline]
    pub fn may_send_data(&mut self, now: Time) -> bool {
        let at = self.flight.next_send_time();
        self.paced_until = if at <= now { Time::NEVER } else { at };
        at <= now
    }

    /// No data waits, so pacing needs no deadline.
    #[inline]
    pub fn on_no_data(&mut self) {
        self.paced_until = Time::NEVER;
    }

    /// Whether the window needs the next frame to be acknowledged at once.
    #[inline]
    pub fn needs_immediate_ack(&self) -> bool {
        self.deferred_ack.is_none() && self.flight.needs_immediate_ack()
    }

    /// The length of a full frame in this batch.
    #[inline]
    pub fn frame_limit(&mut self, batch: &Batch) -> usize {
        self.sizer.within(batch.profile().max_frame)
    }

    /// How many bytes a fragment has in a frame of this length that has no acknowledgement.
    #[inline]
    pub fn fragment_room(&self, frame_len: usize) -> usize {
        frame_len - HEADER_LEN - FragmentHead::WIRE_LEN - self.sealer.trailer_len()
    }

    /// Seals the frame that fills the batch's space up to `head_end`, and returns its length.
    #[inline]
    pub fn send(
        &mut self,
        now: Time,
        head_end: usize,
        contents: Contents<'_>,
        batch: &mut Batch,
    ) -> usize {
        let Contents { flags, payload, load } = contents;
        let frame_len = self.seal(head_end, flags, payload, batch);
        if let Some(load) = load {
            self.frames_resent += u64::from(matches!(load, Load::ResentData(_)));
            self.record(self.departure(now, frame_len, load, batch));
        }
        frame_len
    }

    /// The same for new data, but leaves the bookkeeping to [`Self::catch_up`], which must be next.
    #[inline(always)]
    pub fn send_lone(
        &mut self,
        now: Time,
        head_end: usize,
        flags: Flags,
        (extent, bytes): (Extent, &[u8]),
        batch: &mut Batch,
    ) {
        let frame_len = self.seal(head_end, flags, Payload::Borrowed(bytes), batch);
        self.deferred_departure = Some(self.departure(now, frame_len, Load::Data(extent), batch));
    }

    /// How many frames may follow the last one at once.
    pub fn run_limit(&self, now: Time, batch: &Batch) -> u32 {
        self.flight.burst_allowance(now).min(batch.room() as u64) as u32
    }

    /// Whether the link sends a run as one, and is so fast that system calls cost more than bytes.
    pub fn gains_by_long_runs(&self) -> bool {
        self.medium == Medium::Ip && self.flight.frame_interval() < FAST_FRAME_INTERVAL
    }

    /// Sends a run of full frames of one chunk, whose first fragment has `head`.
    #[inline]
    pub fn send_run(
        &mut self,
        now: Time,
        flags: Flags,
        run: Extent,
        (head, payload): (FragmentHead, Payload<'_>),
        batch: &mut Batch,
    ) {
        let (first, frame_len) = (self.sealer.next_number(), self.sizer.current());
        let (room, header) = (self.fragment_room(frame_len), self.header.with_flags(flags));
        let extents = run.pieces(room as u32);
        self.sealer.seal_run(header, extents.len(), self.route, batch, |index, out| {
            let start = index * room;
            FragmentHead { offset: head.offset + start as u32, ..head }.write(out);
            payload.part(start..start + room)
        });
        let sent = |extent| Sent { frame_len: frame_len as u16, load: Load::Data(extent) };
        self.flight.on_run_sent(now, batch, first, extents.map(sent));
        self.lone_frame = None;
    }

    /// If a longer frame should be tried now, writes a padded ping and returns where its body ends.
    #[inline]
    pub fn write_size_probe(&mut self, now: Time, batch: &mut Batch) -> Option<usize> {
        let size = self.sizer.next_trial(now, batch.profile().max_frame)?;
        let head_end = size - self.sealer.trailer_len();
        let mut out = Writer::body(batch.space());
        Record::Ping.write(&mut out);
        out.reserve(head_end - out.position()).fill(0);
        Some(head_end)
    }

    pub fn shrink(&mut self) {
        self.flight.shrink();
    }

    /// The path is proved, and the peer has offered these terms on it.
    fn start(&mut self, link: &LinkProfile, terms: LinkTerms) {
        let max_frame = link.max_frame.min(terms.max_frame.get().into());
        self.sizer = FrameSizer::new(link.usual_frame, max_frame);
        self.flight = self.new_flight(terms.window_frames.get().into());
        self.carries_bulk = true;
    }

    fn abandon_flight(&mut self, on_lost: impl FnMut(Load)) {
        let fresh = self.new_flight(0);
        let flight = mem::replace(&mut self.flight, fresh);
        let loads = flight.into_outstanding().map(|sent| sent.load);
        loads.chain(self.ping.take().map(Load::Ping)).for_each(on_lost);
        (self.paced_until, self.lone_frame) = (Time::NEVER, None);
    }

    fn new_flight(&self, peer_queue_frames: u32) -> Flight<Sent> {
        Flight::new(
            AckProfile::of_session(peer_queue_frames, self.peer_ack_delay),
            self.peer_timeout,
        )
    }

    #[inline(always)]
    fn seal(
        &mut self,
        head_end: usize,
        flags: Flags,
        payload: Payload<'_>,
        batch: &mut Batch,
    ) -> usize {
        if flags.has(Flags::HAS_ACK) {
            self.received.on_ack_sent();
        }
        self.sealer.seal(self.header.with_flags(flags), head_end, payload, self.route, batch)
    }

    /// Describes the frame that has just been sealed.
    #[inline(always)]
    fn departure(&self, now: Time, frame_len: usize, load: Load, batch: &Batch) -> Departure {
        let (number, sent) =
            (self.sealer.next_number() - 1, Sent { frame_len: frame_len as u16, load });
        Departure { at: now, lead: batch.lead_time(0), number, sent }
    }

    #[inline]
    fn record(&mut self, Departure { at, lead, number, sent }: Departure) {
        let is_lone = self.is_idle() && matches!(sent.load, Load::Data(_));
        self.lone_frame = is_lone.then_some(number);
        self.flight.on_sent(at, lead, number, sent);
    }

    #[inline]
    fn process_ack(
        &mut self,
        now: Time,
        ack: &Ack<'_>,
        waited: Nanos,
        next: FrameNumber,
        mut on_acked: impl FnMut(&Extent),
    ) -> Result<(), DropReason> {
        // Extents that lie in a row are reported as one.
        let mut run: Option<Extent> = None;
        self.flight.on_ack(now, ack, waited, next, |sent| {
            self.sizer.on_arrived(sent.frame_len.into());
            if let Some(extent) = sent.load.extent()
                && !run.as_mut().is_some_and(|run| run.merge(&extent))
                && let Some(ended) = run.replace(extent)
            {
                on_acked(&ended);
            }
        })?;
        run.iter().for_each(on_acked);
        Ok(())
    }
}
