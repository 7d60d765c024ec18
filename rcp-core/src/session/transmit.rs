//! Choosing what goes into a session's next frame.

use std::mem;

use super::{Control, Load, Ping, Sent, Session};
use crate::crypto::Payload;
use crate::send::{Next, Outbox};
use crate::wire::{Flags, HEADER_LEN, Header, Kind, Record, SliceHead, Writer};
use crate::{Batch, Counters, Time};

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
        while !batch.is_full() && self.write_frame(now, trusted, outbox, &mut credit_limit, batch) {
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

    /// Returns whether there may be another frame to write.
    #[inline]
    fn write_frame(
        &mut self,
        now: Time,
        trusted: bool,
        outbox: &mut Outbox,
        credit_limit: &mut impl FnMut() -> u32,
        batch: &mut Batch,
    ) -> bool {
        let number = self.sealer.next_number();
        let opens_at = if trusted && self.has_data(outbox) {
            self.flight.opens_at(number)
        } else {
            Time::NEVER
        };
        let window_open = opens_at <= now;
        self.paced_until = if window_open { Time::NEVER } else { opens_at };
        let must_send = self.owes_frame(now);
        if !window_open && !must_send {
            return false;
        }

        let frame_limit = self.sizer.within(batch.profile().max_frame);
        let mut out = Writer::body(batch.space());
        let is_owed = self.note.is_empty() && self.arrivals.ack_due() != Time::NEVER;
        let with_ack = self.is_confirmed() && (self.ping_due.is_some() || is_owed);
        if with_ack {
            self.arrivals.write_ack(now, credit_limit(), &mut out);
        }
        let mut flags = Flags::HAS_ACK.when(with_ack);
        let mut payload = Payload::NONE;
        let load = if let Some(ping) = self.ping_due.take() {
            flags = flags | Flags::HUNGRY.when(self.allowance.is_starved());
            self.farewell
                .as_ref()
                .map_or(Record::Ping, |farewell| Record::Close(&farewell.watermarks))
                .write(&mut out);
            Some(Load::Ping(ping))
        } else if !self.note.is_empty() {
            Record::Note(&self.note).write(&mut out);
            self.note.clear();
            None
        } else {
            let (room, ack_len) = (self.slice_room(frame_limit), out.position() - HEADER_LEN);
            outbox.fit_packs_to(room);
            let load = window_open.then(|| self.next_load(outbox, room - ack_len)).flatten();
            match load {
                Some(Load::Control(control)) => control.record().write(&mut out),
                Some(Load::Chunk(chunk)) => {
                    let (head, bytes) =
                        outbox.slice(&chunk).expect("the outbox has just chosen this chunk");
                    head.write(&mut out);
                    payload = bytes;
                    let awaited = self.flight.needs_prompt_ack() || outbox.is_awaited();
                    flags = flags
                        | Flags::ACK_NOW.when(awaited)
                        | Flags::HUNGRY.when(self.allowance.is_hungry());
                }
                _ if self.allowance.announce_starvation() => {
                    self.send_ping(Ping::Credit);
                    return true;
                }
                _ if must_send => {}
                _ => return false,
            }
            load
        };

        let head_end = out.position();
        let frame_len = self.finish_frame(now, flags, head_end, payload, load, batch);
        if frame_len == frame_limit && !batch.is_full() {
            self.try_longer_frame(now, batch);
            if let Some(Load::Chunk(_)) = load {
                self.write_run(now, frame_limit, outbox, batch);
            }
        }
        true
    }

    /// Follows a full slice with more of its parcel. These frames differ only in their bytes, so
    /// one decision serves for all.
    #[inline(never)]
    fn write_run(&mut self, now: Time, frame_len: usize, outbox: &mut Outbox, batch: &mut Batch) {
        let first = self.sealer.next_number();
        let frames = self.flight.room_for_run(now, first).min(batch.room() as u64) as u32;
        let room = self.slice_room(frame_len);
        let Some(run) = outbox.next_run(room as u32, frames) else { return };
        let (head, payload) = outbox.slice(&run).expect("the outbox has just chosen this run");
        let (header, chunks) =
            (self.header(Flags::HUNGRY.when(self.allowance.is_hungry())), run.pieces(room as u32));
        self.sealer.seal_run(header, chunks.len(), self.route, batch, |index, out| {
            let start = index * room;
            SliceHead { offset: head.offset + start as u32, ..head }.write(out);
            payload.part(start..start + room)
        });
        let sent = |chunk| Sent { frame_len: frame_len as u16, load: Load::Chunk(chunk) };
        self.flight.on_run_sent(now, batch, first, chunks.map(sent));
    }

    /// How many bytes a slice has in a frame of this length that has no acknowledgement.
    fn slice_room(&self, frame_len: usize) -> usize {
        frame_len - HEADER_LEN - SliceHead::WIRE_LEN - self.sealer.trailer_len()
    }

    fn header(&self, flags: Flags) -> Header {
        Header::new(Kind::Session, flags, self.route.0, self.route.1.port, self.peer_id)
    }

    #[inline]
    fn next_load(&mut self, outbox: &mut Outbox, room: usize) -> Option<Load> {
        if let Some(control) = self.controls.pop_front() {
            return Some(Load::Control(control));
        }
        Some(match outbox.next(room as u32, &mut self.allowance)? {
            Next::Ask(ask) => Load::Control(Control::Ask(ask)),
            Next::New(chunk) => Load::Chunk(chunk),
            Next::Resent(chunk) => {
                self.frames_resent += 1;
                Load::Chunk(chunk)
            }
        })
    }

    #[inline]
    fn try_longer_frame(&mut self, now: Time, batch: &mut Batch) {
        let Some(size) = self.sizer.next_trial(now, batch.profile().max_frame) else { return };
        let head_end = size - self.sealer.trailer_len();
        let mut out = Writer::body(batch.space());
        Record::Ping.write(&mut out);
        out.reserve(head_end - out.position()).fill(0);
        let load = Some(Load::Ping(Ping::Probe));
        self.finish_frame(now, Flags::NONE, head_end, Payload::NONE, load, batch);
    }

    #[inline]
    fn finish_frame(
        &mut self,
        now: Time,
        flags: Flags,
        head_end: usize,
        payload: Payload<'_>,
        load: Option<Load>,
        batch: &mut Batch,
    ) -> usize {
        let number = self.sealer.next_number();
        let frame_len = self.sealer.seal(self.header(flags), head_end, payload, self.route, batch);
        self.liveness.on_sent(now);
        if flags.has(Flags::HAS_ACK) {
            self.arrivals.on_ack_sent();
        }
        if let Some(load) = load {
            self.flight.on_sent(now, batch, number, Sent { frame_len: frame_len as u16, load });
            self.liveness.on_asked(now);
            if let Load::Chunk(_) = load {
                self.liveness.on_work(now);
            }
        }
        frame_len
    }
}

impl Control {
    fn record(self) -> Record<'static> {
        match self {
            Self::Ask(ask) => Record::Ask(ask),
            Self::Admission(admission) => Record::Admission(admission),
            Self::Release(total) => Record::Release(total),
        }
    }
}
