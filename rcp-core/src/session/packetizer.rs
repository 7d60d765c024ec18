//! Chooses what each frame on one path carries. The [`Path`] says when a frame may leave.

use super::liveness::Liveness;
use super::signals::Signals;
use crate::path::{Contents, Load, Path, Ping};
use crate::receive::{CreditBudget, ReceiveCredit};
use crate::send::{Next, Outbox, SendCredit};
use crate::wire::{AddressList, Flags, HEADER_LEN, Record, Writer};
use crate::{Batch, LinkProfile, SendMode, Time};

/// A chunk's short last frame would end a run, which costs UDP a system call. So it is padded, by up
/// to this part of the chunk.
const PADDING_DIVISOR: usize = 64;

/// What a path may carry at this moment, besides its own pings and acknowledgements.
#[derive(Clone, Copy, Debug)]
pub(super) struct Duties {
    /// Data and control records.
    pub data: bool,
    /// The session's other records, which only the lead path takes.
    pub signals: bool,
}

/// The parts of a session that a frame is made from.
pub(super) struct Packetizer<'a> {
    pub path: &'a mut Path,
    pub outbox: &'a mut Outbox,
    pub send_credit: &'a mut SendCredit,
    pub receive_credit: &'a mut ReceiveCredit,
    pub budget: &'a mut CreditBudget,
    pub signals: &'a mut Signals,
    pub liveness: &'a mut Liveness,
}

impl Packetizer<'_> {
    /// Sends the one short message that waits, if it fits a frame, and returns whether it has. The
    /// frame is the one that [`Self::transmit`] would send, but it needs no choosing.
    #[inline(always)]
    pub fn send_lone(mut self, now: Time, batch: &mut Batch) -> bool {
        let frame_limit = self.path.frame_limit(batch);
        let room = self.path.fragment_room(frame_limit);
        let mut out = Writer::body(batch.space());
        let ack_flag = if self.path.received().owes_ack() {
            self.write_ack(now, &mut out)
        } else {
            Flags::NONE
        };
        let ack_now = self.path.needs_immediate_ack() || self.outbox.mode() == SendMode::AckNow;
        self.outbox.fit_bundles_to(room, self.path.medium());
        // A full frame is left to `transmit`, which may follow it with a size probe.
        let room = room - (out.position() - HEADER_LEN) - 1;
        let Some((extent, head, bytes)) = self.outbox.take_lone(room, self.send_credit) else {
            return false;
        };
        head.write(&mut out);
        let flags = ack_flag | Flags::ACK_NOW.when(ack_now) | self.send_credit.flag();
        self.path.send_lone(now, out.position(), flags, (extent, bytes), batch);
        self.liveness.on_sent(now, Some(Load::Data(extent)));
        true
    }

    /// Adds frames until there are no more or the batch is full.
    #[inline]
    pub fn transmit(&mut self, now: Time, duties: Duties, batch: &mut Batch) {
        while !batch.is_full() {
            if !self.write_frame(now, duties, batch) {
                if !duties.data || !self.send_credit.announce_blocked() {
                    break;
                }
                self.path.request_ping(Ping::Credit);
            }
        }
    }

    /// Tells the peer where this end is. The batch must have room.
    pub fn send_addresses(&mut self, now: Time, links: &[LinkProfile], batch: &mut Batch) {
        let mut out = Writer::body(batch.space());
        Record::Addresses(&AddressList::of(links)).write(&mut out);
        self.send(now, out.position(), Load::Addresses, batch);
    }

    /// Tries a longer frame, if it is time to. The batch must have room.
    pub fn probe_frame_size(&mut self, now: Time, batch: &mut Batch) {
        if let Some(head_end) = self.path.write_size_probe(now, batch) {
            self.send(now, head_end, Load::Ping(Ping::Probe), batch);
        }
    }

    fn send(&mut self, now: Time, head_end: usize, load: Load, batch: &mut Batch) {
        self.path.send(now, head_end, Contents::of(load), batch);
        self.liveness.on_sent(now, Some(load));
    }

    /// Returns whether there was a frame to write.
    #[inline]
    fn write_frame(&mut self, now: Time, duties: Duties, batch: &mut Batch) -> bool {
        self.path.on_no_data();
        let has_data = duties.data && (self.outbox.has_unsent() || self.signals.has_controls());
        let may_send_data = has_data && self.path.may_send_data(now);
        let has_datagram = duties.signals && self.signals.has_datagram();
        let is_owed = has_datagram || self.path.owes_frame(now);
        if !may_send_data && !is_owed {
            return false;
        }

        let (frame_limit, ping) = (self.path.frame_limit(batch), self.path.take_ping());
        let mut out = Writer::body(batch.space());
        // A ping always carries an acknowledgement, and a datagram leaves no room for one.
        let owes_ack = self.path.received().owes_ack() && !has_datagram;
        let has_ack = (owes_ack || ping.is_some()) && self.liveness.has_heard();
        let ack_flag = if has_ack { self.write_ack(now, &mut out) } else { Flags::NONE };
        let mut contents = if let Some(ping) = ping {
            self.signals.write_ping(&mut out);
            let flags = Flags::BLOCKED.when(self.send_credit.is_blocked());
            Contents { flags, ..Contents::of(Load::Ping(ping)) }
        } else if has_datagram {
            self.signals.write_datagram(&mut out);
            Contents::NONE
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
                    let flags = Flags::ACK_NOW.when(ack_now) | self.send_credit.flag();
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
        } else if let Some(last) = load.and_then(Load::extent)
            && frame_limit - frame_len <= last.offset() / PADDING_DIVISOR
            && self.outbox.has_unsent()
            && self.path.gains_by_long_runs()
        {
            batch.pad_newest(frame_limit - frame_len);
        }
        true
    }

    /// Returns the flag which says that the frame has an acknowledgement.
    #[inline(always)]
    fn write_ack(&mut self, now: Time, out: &mut Writer<'_>) -> Flags {
        let limit = self.receive_credit.advertise(self.budget);
        self.path.received().write_ack(now, limit, out);
        Flags::HAS_ACK
    }

    /// The next control record or data, if flow control allows any. A fragment has `room` bytes
    /// in a full frame, less the `ack_len` that this one has used.
    #[inline]
    fn next_load(&mut self, room: usize, ack_len: usize) -> Option<Load> {
        self.outbox.fit_bundles_to(room, self.path.medium());
        if let Some(control) = self.signals.pop_control() {
            return Some(Load::Control(control));
        }
        Some(match self.outbox.next((room - ack_len) as u32, self.send_credit)? {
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
        self.path.send_run(now, self.send_credit.flag(), run, fragment, batch);
    }
}
