//! One way to a peer: its frame numbers and nonces, acknowledgements, round trip, loss detection,
//! congestion window and frame size.
//!
//! A path does not choose what its frames carry. It tells its session which [`Load`]s have arrived
//! and which are lost, and a lost one could go again on any path.

mod load;
mod received;

pub(crate) use self::load::{Load, Ping};
pub(crate) use self::received::ReceivedFrames;
use crate::crypto::{Opener, Payload, Sealer};
use crate::flight::{AckProfile, Flight, FrameSizer, ProbeTimer, SentFrame};
use crate::handshake::Agreement;
use crate::send::Extent;
use crate::sequence::FrameNumber;
use crate::wire::{Ack, Flags, FragmentHead, HEADER_LEN, Header, Kind, Record, SessionId, Writer};
use crate::{Addr, Batch, DropReason, FlowStats, Frame, Limit, LinkProfile, Nanos, Port, Time};

/// An authentic frame that has not been seen before.
#[derive(Debug)]
pub(crate) struct Opened<'a> {
    pub number: FrameNumber,
    /// Bounds on how long it has waited on this host.
    pub waited: Nanos,
    pub waited_at_most: Nanos,
    pub flags: Flags,
    pub ack: Option<Ack<'a>>,
    pub record: Option<Record<'a>>,
}

impl Opened<'_> {
    /// Whether it carries a chunk all by itself, as a short request or reply does.
    #[inline(always)]
    pub fn has_whole_chunk(&self) -> bool {
        let Some(Record::Fragment(head, bytes)) = &self.record else { return false };
        bytes.len() == head.len as usize
    }
}

/// What goes into a frame besides the bytes that have been written to the batch.
pub(crate) struct Contents<'a> {
    pub flags: Flags,
    pub payload: Payload<'a>,
    /// Set if the frame is to be acknowledged.
    pub load: Option<Load>,
}

impl Contents<'_> {
    pub const NONE: Self = Self { flags: Flags::NONE, payload: Payload::NONE, load: None };

    pub fn of(load: Load) -> Self {
        Self { load: Some(load), ..Self::NONE }
    }
}

#[derive(Debug)]
struct Sent {
    frame_len: u16,
    load: Load,
}

impl SentFrame for Sent {
    fn loss_signals_congestion(&self) -> bool {
        !matches!(self.load, Load::Ping(_))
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
    route: (Port, Addr),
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
}

impl Path {
    pub fn new(
        route: (Port, Addr),
        Agreement { peer, sending, receiving, .. }: Agreement,
        link: &LinkProfile,
        peer_timeout: Nanos,
    ) -> Self {
        let peer_ack_delay = Nanos::from_micros(peer.ack_delay_micros.get().into());
        let ack_profile = AckProfile::of_session(peer.window_frames.get().into(), peer_ack_delay);
        let max_frame = link.max_frame.min(peer.max_frame.get().into());
        let peer_id = SessionId(peer.session.get());
        Self {
            route,
            header: Header::new(Kind::Session, Flags::NONE, route.0, route.1.port, peer_id),
            sealer: Sealer::new(sending),
            opener: Opener::new(receiving),
            received: ReceivedFrames::new(FrameNumber::FIRST).in_batches_of(link.batch_frames),
            flight: Flight::new(ack_profile, peer_timeout),
            sizer: FrameSizer::new(link.usual_frame, max_frame),
            paced_until: Time::NEVER,
            frames_resent: 0,
            lone_frame: None,
            deferred_ack: None,
            deferred_departure: None,
        }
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

    pub fn probe(&self) -> &ProbeTimer {
        self.flight.probe()
    }

    /// Whether the window or its pacing holds data back.
    pub fn is_window_limited(&self) -> bool {
        self.flight.is_full() || self.paced_until != Time::NEVER
    }

    pub fn stats(&self, queued_bytes: usize, limit: Limit) -> FlowStats {
        FlowStats {
            addr: self.route.1,
            window_frames: self.flight.window(),
            round_trip: self.flight.round_trip(),
            loss: self.flight.loss_share(),
            frame_size: self.sizer.current(),
            frames_sent: self.sealer.next_number() - FrameNumber::FIRST,
            frames_resent: self.frames_resent,
            queued_bytes,
            limit,
        }
    }

    /// Verifies and parses a frame. It changes nothing that the peer could notice.
    #[inline(always)]
    pub fn open<'a>(
        &mut self,
        frame: &Frame<'a>,
        scratch: &'a mut Vec<u8>,
    ) -> Result<Opened<'a>, DropReason> {
        let (number, flags) = (self.received.check(frame.header.number.get())?, frame.header.flags);
        let mut body = self.opener.open(frame, number, scratch)?;
        let ack = flags.has(Flags::HAS_ACK).then(|| Ack::parse(&mut body)).transpose()?;
        let Frame { waited, waited_at_most, .. } = *frame;
        Ok(Opened { number, waited, waited_at_most, flags, ack, record: Record::parse(body)? })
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

    /// Whether the probe timeout has expired. The caller then sends a ping.
    pub fn wants_probe(&mut self, now: Time) -> bool {
        self.flight.wants_probe(now)
    }

    /// When a loss may be detected, or a probe, an acknowledgement or a paced frame is due.
    #[inline]
    pub fn deadline(&self) -> Time {
        let flight = if self.is_idle() { Time::NEVER } else { self.flight.deadline() };
        flight.min(self.received.ack_due()).min(self.paced_until)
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
