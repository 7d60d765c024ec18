//! Choosing what goes into a session's next frame.

use std::mem;

use super::{Control, Load, Ping, Sent, Session};
use crate::crypto::Payload;
use crate::send::{Next, Outbox};
use crate::wire::{Flags, FragmentHead, HEADER_LEN, Header, Kind, Record, Writer};
use crate::{Batch, Counters, Time};

/// What a frame has besides the bytes that have been written.
struct Contents<'a> {
    flags: Flags,
    payload: Payload<'a>,
    /// Set if the frame's fate is to be followed.
    load: Option<Load>,
}

impl Contents<'_> {
    const NONE: Self = Self { flags: Flags::NONE, payload: Payload::NONE, load: None };

    fn of(load: Load) -> Self {
        Self { load: Some(load), ..Self::NONE }
    }
}

impl Session {
    /// Adds frames until there are no more or the batch is full.
    /// `credit_limit` is asked for each acknowledgement.
    #[inline]
    pub fn transmit(
        &mut self,
        now: Time,
        outbox: &mut Outbox,
        mut credit_limit: impl FnMut() -> u32,
        batch: &mut Batch,
        counters: &mut Counters,
    ) {
        let trusted = self.liveness.is_fresh(now) && !self.is_closing();
        let needs_proof = !trusted && (!self.is_confirmed() || self.has_data(outbox));
        if needs_proof && self.flight.is_empty() {
            self.send_ping(Ping::Probe);
        }
        let frames_resent = self.frames_resent;
        while !batch.is_full() {
            if !self.write_frame(now, trusted, outbox, &mut credit_limit, batch) {
                if !self.allowance.announce_starvation() {
                    break;
                }
                self.send_ping(Ping::Credit);
            }
        }
        if !batch.is_full() && trusted && mem::take(&mut self.wants_longer_frames) {
            self.try_longer_frame(now, batch);
        }
        counters.frames_resent += self.frames_resent - frames_resent;
    }

    /// Whether [`Session::transmit`] would find nothing to do.
    #[inline]
    pub fn is_quiet(&self, now: Time, outbox: &Outbox) -> bool {
        self.is_confirmed()
            && !self.has_data(outbox)
            && !self.owes_frame(now)
            && !self.wants_longer_frames
    }

    /// Whether a frame must leave, whatever the window says.
    #[inline]
    fn owes_frame(&self, now: Time) -> bool {
        self.ping_due.is_some() || !self.note.is_empty() || self.arrivals.ack_due() <= now
    }

    fn has_data(&self, outbox: &Outbox) -> bool {
        outbox.has_unsent() || !self.controls.is_empty()
    }

    /// Returns whether there was a frame to write.
    #[inline]
    fn write_frame(
        &mut self,
        now: Time,
        trusted: bool,
        outbox: &mut Outbox,
        credit_limit: &mut impl FnMut() -> u32,
        batch: &mut Batch,
    ) -> bool {
        let next_send_time = if trusted && self.has_data(outbox) {
            self.flight.next_send_time()
        } else {
            Time::NEVER
        };
        let (is_window_open, is_owed) = (next_send_time <= now, self.owes_frame(now));
        self.paced_until = if is_window_open { Time::NEVER } else { next_send_time };
        if !is_window_open && !is_owed {
            return false;
        }

        let frame_limit = self.sizer.within(batch.profile().max_frame);
        let mut out = Writer::body(batch.space());
        let has_ack = self.should_acknowledge();
        if has_ack {
            self.arrivals.write_ack(now, credit_limit(), &mut out);
        }
        let mut contents = self.write_signal(&mut out);
        if contents.is_none() && is_window_open {
            contents = self.write_load(outbox, frame_limit, &mut out);
        }
        let Some(mut contents) = contents.or(is_owed.then_some(Contents::NONE)) else {
            return false;
        };
        contents.flags = contents.flags | Flags::HAS_ACK.when(has_ack);

        let has_slice = matches!(contents.load, Some(Load::Extent(_)));
        if self.finish_frame(now, out.position(), contents, batch) == frame_limit
            && !batch.is_full()
        {
            self.try_longer_frame(now, batch);
            if has_slice {
                self.write_run(now, frame_limit, outbox, batch);
            }
        }
        true
    }

    /// A ping always carries an acknowledgement, and a note leaves no room for one.
    #[inline]
    fn should_acknowledge(&self) -> bool {
        let is_wanted = self.note.is_empty() && self.arrivals.ack_due() != Time::NEVER;
        self.is_confirmed() && (self.ping_due.is_some() || is_wanted)
    }

    /// Writes a record that does not wait for the window, if one is due.
    #[inline]
    fn write_signal(&mut self, out: &mut Writer<'_>) -> Option<Contents<'static>> {
        if let Some(ping) = self.ping_due.take() {
            let close = self.farewell.as_ref().map(|farewell| Record::Close(&farewell.watermarks));
            close.unwrap_or(Record::Ping).write(out);
            let flags = Flags::HUNGRY.when(self.allowance.is_starved());
            return Some(Contents { flags, ..Contents::of(Load::Ping(ping)) });
        }
        if self.note.is_empty() {
            return None;
        }
        Record::Note(&self.note).write(out);
        self.note.clear();
        Some(Contents::NONE)
    }

    /// Writes the next control record or fragment, if credit and admission allow one.
    #[inline]
    fn write_load<'a>(
        &mut self,
        outbox: &'a mut Outbox,
        frame_limit: usize,
        out: &mut Writer<'_>,
    ) -> Option<Contents<'a>> {
        let (room, ack_len) = (self.fragment_room(frame_limit), out.position() - HEADER_LEN);
        outbox.fit_bundles_to(room);
        let next = match self.controls.pop_front() {
            Some(control) => return Some(control.write(out)),
            None => outbox.next((room - ack_len) as u32, &mut self.allowance)?,
        };
        self.frames_resent += u64::from(matches!(next, Next::Resent(_)));
        let extent = match next {
            Next::Ask(ask) => return Some(Control::Ask(ask).write(out)),
            Next::New(extent) | Next::Resent(extent) => extent,
        };
        let (head, payload) =
            outbox.fragment(&extent).expect("the outbox has just chosen this extent");
        head.write(out);
        let is_awaited = self.flight.needs_immediate_ack() || outbox.is_awaited();
        let flags =
            Flags::ACK_NOW.when(is_awaited) | Flags::HUNGRY.when(self.allowance.is_hungry());
        Some(Contents { flags, payload, load: Some(Load::Extent(extent)) })
    }

    /// Follows a full fragment with more of its chunk. These frames differ only in their bytes, so
    /// one decision serves for all.
    #[inline(never)]
    fn write_run(&mut self, now: Time, frame_len: usize, outbox: &mut Outbox, batch: &mut Batch) {
        let first = self.sealer.next_number();
        let frames = self.flight.burst_allowance(now).min(batch.room() as u64) as u32;
        let room = self.fragment_room(frame_len);
        let Some(run) = outbox.next_run(room as u32, frames) else { return };
        let (head, payload) = outbox.fragment(&run).expect("the outbox has just chosen this run");
        let (header, extents) =
            (self.header(Flags::HUNGRY.when(self.allowance.is_hungry())), run.pieces(room as u32));
        self.sealer.seal_run(header, extents.len(), self.route, batch, |index, out| {
            let start = index * room;
            FragmentHead { offset: head.offset + start as u32, ..head }.write(out);
            payload.part(start..start + room)
        });
        let sent = |extent| Sent { frame_len: frame_len as u16, load: Load::Extent(extent) };
        self.flight.on_run_sent(now, batch, first, extents.map(sent));
    }

    /// How many bytes a fragment has in a frame of this length that has no acknowledgement.
    fn fragment_room(&self, frame_len: usize) -> usize {
        frame_len - HEADER_LEN - FragmentHead::WIRE_LEN - self.sealer.trailer_len()
    }

    fn header(&self, flags: Flags) -> Header {
        Header::new(Kind::Session, flags, self.route.0, self.route.1.port, self.peer_id)
    }

    #[inline]
    fn try_longer_frame(&mut self, now: Time, batch: &mut Batch) {
        let Some(size) = self.sizer.next_trial(now, batch.profile().max_frame) else { return };
        let head_end = size - self.sealer.trailer_len();
        let mut out = Writer::body(batch.space());
        Record::Ping.write(&mut out);
        out.reserve(head_end - out.position()).fill(0);
        self.finish_frame(now, head_end, Contents::of(Load::Ping(Ping::Probe)), batch);
    }

    #[inline]
    fn finish_frame(
        &mut self,
        now: Time,
        head_end: usize,
        contents: Contents<'_>,
        batch: &mut Batch,
    ) -> usize {
        let Contents { flags, payload, load } = contents;
        let number = self.sealer.next_number();
        let frame_len = self.sealer.seal(self.header(flags), head_end, payload, self.route, batch);
        self.liveness.on_sent(now);
        if flags.has(Flags::HAS_ACK) {
            self.arrivals.on_ack_sent();
        }
        if let Some(load) = load {
            self.flight.on_sent(now, batch, number, Sent { frame_len: frame_len as u16, load });
            self.liveness.on_asked(now);
            if let Load::Extent(_) = load {
                self.liveness.on_work(now);
            }
        }
        frame_len
    }
}

impl Control {
    fn write(self, out: &mut Writer<'_>) -> Contents<'static> {
        let record = match self {
            Self::Ask(ask) => Record::Ask(ask),
            Self::Admission(admission) => Record::Admission(admission),
            Self::Release(total) => Record::Release(total),
        };
        record.write(out);
        Contents::of(Load::Control(self))
    }
}
