//! One incarnation of the conversation between two ports. It routes between the mechanisms.

mod liveness;
mod stats;
mod transmit;

use std::collections::VecDeque;

use self::liveness::{Chore, Liveness};
pub use self::stats::{FlowStats, Limit};
use crate::crypto::{Opener, Sealer};
use crate::flight::{AckProfile, Flight, FrameSizer, SentFrame};
use crate::handshake::Agreement;
use crate::receive::{ACK_DELAY, ReceivedFrames, Update};
use crate::send::{Allowance, Extent, Outbox};
use crate::sequence::FrameNumber;
use crate::wire::{Ack, Admission, Ask, ChunkName, Flags, Frame, Record, SessionId};
use crate::{Addr, Cause, DropReason, LinkProfile, Nanos, Port, Time};

/// For how long a close is repeated, so that the acknowledgement it carries gets through.
const CLOSE_GRACE: Nanos = Nanos::from_millis(500);
/// How many channels a close reports on. With the longest acknowledgement, they fit any frame.
const MAX_WATERMARKS: usize = 32;
/// Requests for admission are refused while this many answers wait to leave.
const MAX_CONTROLS: usize = 4096;

/// A short record that is sent until it arrives.
#[derive(Clone, Copy, Debug)]
enum Control {
    Ask(Ask),
    Admission(Admission),
    Release(u32),
}

#[derive(Clone, Copy, Debug)]
enum Load {
    Extent(Extent),
    Control(Control),
    Ping(Ping),
}

/// What a ping is for. The greater serves for the lesser too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Ping {
    /// To get an answer, which any later frame does as well.
    Probe,
    /// To tell of new credit, or of the want of it. Later frames may not, so it is repeated if lost.
    Credit,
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

#[derive(Debug)]
struct Farewell {
    until: Time,
    watermarks: Vec<ChunkName>,
}

/// An authentic frame that has not been seen before.
#[derive(Debug)]
pub(crate) struct Opened<'a> {
    number: FrameNumber,
    waited: Nanos,
    waited_at_most: Nanos,
    pub flags: Flags,
    ack: Option<Ack<'a>>,
    pub record: Option<Record<'a>>,
}

/// What a timeout asks of the session's owner.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Upkeep {
    Nothing,
    Tidy,
    End(Cause),
}

#[derive(Debug)]
pub(crate) struct Session {
    id: SessionId,
    peer_id: SessionId,
    route: (Port, Addr),
    peer_max_message: usize,
    sealer: Sealer,
    opener: Opener,
    arrivals: ReceivedFrames,
    flight: Flight<Sent>,
    sizer: FrameSizer,
    allowance: Allowance,
    liveness: Liveness,
    controls: VecDeque<Control>,
    note: Vec<u8>,
    ping_due: Option<Ping>,
    wants_longer_frames: bool,
    paced_until: Time,
    farewell: Option<Farewell>,
    frames_resent: u64,
}

impl Session {
    pub fn new(
        now: Time,
        route: (Port, Addr),
        agreed: Agreement,
        link: &LinkProfile,
        peer_timeout: Nanos,
    ) -> Self {
        let Agreement { local, peer, sending, receiving } = agreed;
        let peer_ack_delay = Nanos::from_micros(peer.ack_delay_micros.get().into());
        let ack_profile = AckProfile::of_session(peer.window_frames.get().into(), peer_ack_delay);
        Self {
            id: local,
            peer_id: SessionId(peer.session.get()),
            route,
            peer_max_message: (peer.max_message.get() as usize).max(crate::MIN_MESSAGE_LIMIT),
            sealer: Sealer::new(sending),
            opener: Opener::new(receiving),
            arrivals: ReceivedFrames::new(FrameNumber::FIRST).in_batches_of(link.batch_frames),
            flight: Flight::new(ack_profile, peer_timeout),
            sizer: FrameSizer::new(
                link.usual_frame,
                link.max_frame.min(peer.max_frame.get().into()),
            ),
            allowance: Allowance::default(),
            liveness: Liveness::new(now, peer_timeout),
            controls: VecDeque::new(),
            note: Vec::new(),
            ping_due: None,
            wants_longer_frames: false,
            paced_until: Time::NEVER,
            farewell: None,
            frames_resent: 0,
        }
    }

    /// This end's id and the peer's.
    pub fn ids(&self) -> (SessionId, SessionId) {
        (self.id, self.peer_id)
    }

    pub fn peer_max_message(&self) -> usize {
        self.peer_max_message
    }

    /// Whether the peer has shown that it has the session too.
    pub fn is_confirmed(&self) -> bool {
        self.liveness.has_heard()
    }

    pub fn is_overdue(&self) -> bool {
        self.flight.probe().has_fired()
    }

    pub fn is_closing(&self) -> bool {
        self.farewell.is_some()
    }

    /// Verifies and parses a frame. It changes nothing that the peer could notice.
    #[inline]
    pub fn open<'a>(
        &mut self,
        frame: &Frame<'a>,
        scratch: &'a mut Vec<u8>,
    ) -> Result<Opened<'a>, DropReason> {
        let (number, flags) = (self.arrivals.check(frame.header.number.get())?, frame.header.flags);
        let mut body = self.opener.open(frame, number, scratch)?;
        let ack = flags.has(Flags::HAS_ACK).then(|| Ack::parse(&mut body)).transpose()?;
        let Frame { waited, waited_at_most, .. } = *frame;
        Ok(Opened { number, waited, waited_at_most, flags, ack, record: Record::parse(body)? })
    }

    /// Acts on the frame's acknowledgement, if it has one.
    #[inline]
    pub fn on_ack(
        &mut self,
        now: Time,
        opened: &Opened<'_>,
        outbox: &mut Outbox,
    ) -> Result<(), DropReason> {
        let Some(ack) = &opened.ack else { return Ok(()) };
        // Extents that lie in a row are settled as one.
        let mut run: Option<Extent> = None;
        self.flight.on_ack(now, ack, opened.waited, self.sealer.next_number(), |sent| {
            self.sizer.on_arrived(sent.frame_len.into());
            if let Load::Extent(extent) = sent.load
                && !run.as_mut().is_some_and(|run| run.absorb(&extent))
                && let Some(ended) = run.replace(extent)
            {
                outbox.on_arrived(&ended);
            }
        })?;
        if let Some(run) = run {
            outbox.on_arrived(&run);
        }
        if self.allowance.raise(ack.limit) {
            self.liveness.on_work(now);
        }
        self.requeue_lost(now, outbox);
        Ok(())
    }

    /// The frame's record has been accepted, so the frame counts as received.
    #[inline]
    pub fn on_accepted(&mut self, now: Time, opened: &Opened<'_>) {
        self.arrivals.record(now - opened.waited, opened.number);
        self.liveness.on_heard(now, opened.waited_at_most);
        match opened.record {
            None | Some(Record::Note(_) | Record::Close(_)) => {}
            Some(Record::Fragment(..)) => {
                let delay = if opened.flags.has(Flags::ACK_NOW) { Nanos::ZERO } else { ACK_DELAY };
                self.arrivals.owe_ack(now, opened.number, delay);
                self.liveness.on_work(now);
            }
            Some(_) => self.arrivals.owe_ack(now, opened.number, Nanos::ZERO),
        }
    }

    pub fn check_room_to_answer(&self) -> Result<(), DropReason> {
        if self.controls.len() < MAX_CONTROLS { Ok(()) } else { Err(DropReason::NoRoom) }
    }

    pub fn send_admission(&mut self, admission: Admission) {
        self.controls.push_back(Control::Admission(admission));
    }

    /// Sends these bytes once, in place of any note that has not left yet.
    pub fn send_datagram(&mut self, note: &[u8]) {
        note.clone_into(&mut self.note);
    }

    /// Tries a longer frame, though there is no data to fill one.
    pub fn try_longer_frames(&mut self) {
        self.wants_longer_frames = true;
    }

    /// How many bytes the path may hold.
    #[inline]
    pub fn path_bytes(&self) -> usize {
        self.flight.path_frames() as usize * self.sizer.current()
    }

    pub fn frame_size(&self) -> usize {
        self.sizer.current()
    }

    pub fn send_credit(&mut self, now: Time, update: Update) {
        match update {
            Update::Needless => {}
            Update::Soon => self.arrivals.ack_by(now + ACK_DELAY),
            Update::Reliably => self.send_ping(Ping::Credit),
        }
    }

    /// From now on the session only says goodbye. A peer that is long silent hears it once.
    pub fn close(&mut self, now: Time, watermarks: impl Iterator<Item = ChunkName>) {
        let until = if self.liveness.is_fresh(now) { now + CLOSE_GRACE } else { now };
        self.farewell =
            Some(Farewell { until, watermarks: watermarks.take(MAX_WATERMARKS).collect() });
        self.send_ping(Ping::Probe);
    }

    /// `needs_peer` keeps the session alive while it is quiet, and notices the peer's death.
    #[inline]
    pub fn deadline(&self, needs_peer: bool) -> Time {
        if let Some(farewell) = &self.farewell {
            return farewell.until.min(self.flight.probe().deadline());
        }
        let next = if self.flight.is_empty() {
            self.liveness.next(needs_peer).0
        } else {
            self.flight.deadline()
        };
        next.min(self.arrivals.ack_due()).min(self.paced_until)
    }

    pub fn on_timeout(&mut self, now: Time, needs_peer: bool, outbox: &mut Outbox) -> Upkeep {
        if self.flight.wants_probe(now) {
            self.send_ping(Ping::Probe);
        }
        if self.flight.probe().has_timed_out() {
            return Upkeep::End(Cause::Silent);
        }
        if let Some(farewell) = &self.farewell {
            return if now < farewell.until {
                Upkeep::Nothing
            } else {
                Upkeep::End(Cause::Abandoned)
            };
        }
        self.requeue_lost(now, outbox);
        match self.liveness.next(needs_peer) {
            (at, _) if now < at || !self.flight.is_empty() => {}
            (_, Chore::Ping) => self.send_ping(Ping::Probe),
            (_, Chore::Forget) => return Upkeep::End(Cause::Silent),
            (_, Chore::Tidy) => {
                self.tidy(outbox);
                return Upkeep::Tidy;
            }
        }
        Upkeep::Nothing
    }

    pub fn stats(&self, outbox: &Outbox, waits_for_link: bool) -> FlowStats {
        let limit = if !outbox.has_unsent() {
            Limit::Application
        } else if !self.is_confirmed() || self.flight.is_full() || self.paced_until != Time::NEVER {
            Limit::Window
        } else if waits_for_link {
            Limit::Link
        } else {
            Limit::Credit
        };
        FlowStats {
            addr: self.route.1,
            window_frames: self.flight.window(),
            round_trip: self.flight.round_trip(),
            loss: self.flight.loss_share(),
            frame_size: self.sizer.current(),
            frames_sent: self.sealer.next_number() - FrameNumber::FIRST,
            frames_resent: self.frames_resent,
            queued_bytes: outbox.unacked_bytes(),
            limit,
        }
    }

    fn send_ping(&mut self, ping: Ping) {
        self.ping_due = self.ping_due.max(Some(ping));
    }

    #[inline]
    fn requeue_lost(&mut self, now: Time, outbox: &mut Outbox) {
        let mut longest = 0;
        while let Some(Sent { frame_len, load }) =
            self.flight.pop_lost(now, self.sealer.next_number())
        {
            match load {
                Load::Extent(extent) => {
                    longest = longest.max(frame_len);
                    outbox.on_lost(extent);
                }
                Load::Control(control) => self.controls.push_back(control),
                Load::Ping(Ping::Credit) => self.send_ping(Ping::Credit),
                Load::Ping(Ping::Probe) => {}
            }
        }
        self.sizer.on_lost(longest.into());
    }

    fn tidy(&mut self, outbox: &Outbox) {
        self.liveness.on_tidied();
        self.flight.shrink();
        self.controls.shrink_to_fit();
        if outbox.is_empty() && self.allowance.has_surplus() {
            self.controls.push_back(Control::Release(self.allowance.release_surplus()));
        }
    }
}
