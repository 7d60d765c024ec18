//! The sender's end of the multicast flow: when its next frame may leave, and that frame's bytes.

use std::mem;
use std::num::NonZeroU64;

use super::history::History;
use crate::crypto::{Payload, Sealer, Secret};
use crate::flight::{AckProfile, Flight, Pacer, SentFrame};
use crate::group::limits::MAX_SEGMENT_LEN;
use crate::group::wire::{GroupHead, PARITY_OVERHEAD, Start};
use crate::sequence::{FrameNumber, SegmentNumber};
use crate::wire::{Ack, Flags, FragmentHead, HEADER_LEN, Header, Kind, SessionId, Writer};
use crate::{Addr, Batch, DropReason, Host, MachineConfig, Nanos, Port, Time};

/// What a frame costs a link besides itself: the Ethernet header, check, preamble and gap.
const LINK_OVERHEAD: usize = 38;

/// Who is to answer a poll. The later includes the earlier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Poll {
    ThoseWithGaps,
    Everyone,
}

/// What a group frame carries.
#[derive(Clone, Copy, Debug)]
pub(super) enum Content {
    Data(SegmentNumber),
    /// Nothing more is ready after it.
    LastData(SegmentNumber),
    Parity {
        block: SegmentNumber,
        row: u8,
    },
    Poll(Poll),
}

#[derive(Debug)]
pub(super) struct GroupFrame {
    is_data: bool,
}

impl SentFrame for GroupFrame {
    fn loss_signals_congestion(&self) -> bool {
        self.is_data
    }
}

#[derive(Debug)]
pub(super) struct SendFlow {
    from: Port,
    to: Addr,
    flow_id: SessionId,
    secret: Option<Secret>,
    sealer: Sealer,
    /// The member whose acknowledgements clock the window.
    acker_id: u16,
    last_acked_by: u16,
    report_interval: u16,
    flight: Flight<GroupFrame>,
    peer_timeout: Nanos,
    /// The last frame that asked the acker to answer at once.
    last_ack_request: FrameNumber,
    max_rate: Option<NonZeroU64>,
    rate_cap: Pacer,
    paced_until: Time,
}

impl SendFlow {
    pub fn new(to: Addr, config: &MachineConfig<'_>) -> Self {
        let secret = config.settings.key.as_ref().map(|_| Secret::random());
        let peer_timeout = config.settings.peer_timeout;
        Self {
            from: config.port,
            to,
            flow_id: SessionId(fastrand::Rng::with_seed(!config.seed).u32(1..)),
            sealer: Sealer::new(secret.clone()),
            secret,
            acker_id: 0,
            last_acked_by: 0,
            report_interval: 1,
            flight: new_flight(peer_timeout),
            peer_timeout,
            last_ack_request: FrameNumber(0),
            max_rate: None,
            rate_cap: Pacer::default(),
            paced_until: Time::NEVER,
        }
    }

    pub fn destination(&self) -> Addr {
        self.to
    }

    pub fn set_destination(&mut self, host: Host) {
        self.to.host = host;
    }

    pub fn next_frame(&self) -> FrameNumber {
        self.sealer.next_number()
    }

    pub fn flight(&self) -> &Flight<GroupFrame> {
        &self.flight
    }

    /// Whether the window or its pacing holds the next frame back, and not the link or the rate cap.
    pub fn waits_for_window(&self) -> bool {
        self.flight.is_full() || self.paced_until == self.flight.next_send_time()
    }

    /// How many frames may follow the last that a member has reported, without overfilling its link.
    pub fn unreported_allowance(&self, report_interval: u16) -> u64 {
        let frames = AckProfile::GROUP.queue_frames + self.flight.path_frames();
        u64::from(frames) + u64::from(report_interval)
    }

    pub fn deadline(&self) -> Time {
        self.flight.deadline().min(self.paced_until)
    }

    /// What a member needs to follow the flow from this segment and this message on.
    pub fn start_for(&self, member: u16, segment: SegmentNumber, message: u64) -> Start {
        Start {
            member: member.into(),
            flow_id: self.flow_id.0.into(),
            frame: self.next_frame().0.into(),
            segment: segment.0.into(),
            message: message.into(),
            secret: self.secret.as_ref().map_or([0; 32], |secret| *secret.expose()),
        }
    }

    /// The room for payload in a segment, such that its block's parity fits a frame too.
    pub fn fragment_room(&self, frame_size: usize) -> usize {
        (self.room_in(frame_size) - PARITY_OVERHEAD).min(MAX_SEGMENT_LEN) - FragmentHead::WIRE_LEN
    }

    /// Frames tell the members from now on who acknowledges them, and how often the rest report.
    pub fn set_reporting(&mut self, acker_id: u16, report_interval: u16) {
        (self.acker_id, self.report_interval) = (acker_id, report_interval);
    }

    pub fn set_max_rate(&mut self, bits_per_second: Option<NonZeroU64>) {
        (self.max_rate, self.rate_cap) = (bits_per_second, Pacer::default());
    }

    /// Starts with a new window, since nobody will acknowledge what is in this one.
    pub fn reset_flight(&mut self) {
        self.flight = new_flight(self.peer_timeout);
    }

    pub fn on_ack(
        &mut self,
        now: Time,
        member: u16,
        ack: &Ack<'_>,
        waited: Nanos,
    ) -> Result<(), DropReason> {
        if mem::replace(&mut self.last_acked_by, member) != member {
            self.flight.on_new_receiver();
        }
        self.flight.on_ack(now, ack, waited, self.next_frame(), drop)?;
        self.detect_losses(now);
        Ok(())
    }

    /// Returns whether the acker's answer is overdue. The caller then polls.
    pub fn on_timeout(&mut self, now: Time) -> bool {
        self.detect_losses(now);
        self.paced_until = Time::NEVER;
        self.flight.wants_probe(now)
    }

    /// Nothing is ready to be sent, so the pacing timer is not needed.
    #[inline]
    pub fn on_idle(&mut self) {
        self.paced_until = Time::NEVER;
    }

    /// Whether a frame may leave now. If it is only too early, this sets the pacing timer.
    #[inline]
    pub fn may_send(&mut self, now: Time) -> bool {
        let next_send_time = self.flight.next_send_time().max(self.rate_cap.next());
        self.paced_until = if next_send_time > now { next_send_time } else { Time::NEVER };
        next_send_time <= now
    }

    /// Returns false if the content is gone, or too long for a link whose MTU has been lowered.
    #[inline]
    pub fn send(
        &mut self,
        now: Time,
        content: Content,
        history: &History,
        batch: &mut Batch,
    ) -> bool {
        let room = self.room_in(batch.profile().max_frame);
        let mut out = Writer::body(batch.space());
        out.put(&self.head(content, history.end()));
        let Some(payload) = write_body(content, history, room, &mut out) else { return false };
        let head_end = out.position();

        let is_data = !matches!(content, Content::Poll(_));
        // A poll is answered by the acker only if the window waits for that.
        let is_tracked = is_data || self.flight.probe().has_fired();
        let ack_now = if is_data { self.should_request_ack() } else { is_tracked };
        let (number, flags) =
            (self.next_frame(), Flags::SHARED_PORT | Flags::ACK_NOW.when(ack_now));
        let header = Header::new(Kind::Group, flags, self.from, self.to.port, self.flow_id);
        let len = self.sealer.seal(header, head_end, payload, (self.from, self.to), batch);
        if ack_now {
            self.last_ack_request = number;
        }
        if is_tracked {
            self.flight.on_sent(now, batch.lead_time(0), number, GroupFrame { is_data });
        }
        self.charge_rate(now, len);
        true
    }

    /// Counts a frame of `len` bytes against the rate cap.
    #[inline]
    pub fn charge_rate(&mut self, now: Time, len: usize) {
        if let Some(bits_per_second) = self.max_rate {
            let bits = 8 * (len + LINK_OVERHEAD) as u64;
            self.rate_cap.on_sent(now, Nanos::from_secs(bits) / bits_per_second.get());
        }
    }

    /// What a frame of this size has left for a segment or a row.
    fn room_in(&self, frame_size: usize) -> usize {
        frame_size - HEADER_LEN - size_of::<GroupHead>() - self.sealer.trailer_len()
    }

    #[inline]
    fn head(&self, content: Content, end: SegmentNumber) -> GroupHead {
        let (kind, segment) = match content {
            Content::Data(segment) => (GroupHead::DATA, segment),
            Content::LastData(segment) => (GroupHead::LAST_DATA, segment),
            Content::Parity { block, .. } => (GroupHead::PARITY, block),
            Content::Poll(Poll::ThoseWithGaps) => (GroupHead::POLL, end),
            Content::Poll(Poll::Everyone) => (GroupHead::POLL_ALL, end),
        };
        let (acker, report_interval) = (self.acker_id.into(), self.report_interval.into());
        GroupHead { kind, acker, report_interval, segment: segment.wire().into() }
    }

    /// Whether the next frame should ask the acker to answer at once. Two answers in each window
    /// keep it moving.
    #[inline]
    fn should_request_ack(&self) -> bool {
        self.flight.is_well_used()
            && self.next_frame() - self.last_ack_request >= u64::from(self.flight.window() / 2)
    }

    /// The acker's losses only move the window: repairs go by every member's gaps.
    fn detect_losses(&mut self, now: Time) {
        while self.flight.pop_lost(now, self.sealer.next_number()).is_some() {}
    }
}

fn new_flight(peer_timeout: Nanos) -> Flight<GroupFrame> {
    Flight::new(AckProfile::GROUP, peer_timeout)
}

/// Writes what follows the group head, and returns the part that need not be copied.
#[inline]
fn write_body<'a>(
    content: Content,
    history: &'a History,
    room: usize,
    out: &mut Writer<'_>,
) -> Option<Payload<'a>> {
    match content {
        Content::Data(number) | Content::LastData(number) => {
            let segment = history
                .get(number)
                .filter(|segment| FragmentHead::WIRE_LEN + segment.payload.len() <= room)?;
            segment.head.write(out);
            Some(Payload::Shared(&segment.payload, 0..segment.payload.len()))
        }
        Content::Parity { block, row } => {
            let len = history.parity_len(block).filter(|len| *len < room)?;
            out.put(&row);
            history.write_parity(block, row, out.reserve(len));
            Some(Payload::NONE)
        }
        Content::Poll(_) => Some(Payload::NONE),
    }
}
