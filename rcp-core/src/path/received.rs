//! Which frames have arrived: the replay window, and the source of acknowledgements.

use bitvec::prelude::{BitArr, BitArray, BitSlice};

use crate::limits::REPLAY_WINDOW_FRAMES;
use crate::sequence::FrameNumber;
use crate::wire::{Ack, Writer};
use crate::{DropReason, Nanos, Time};

/// An acknowledgement does not wait once this many frames want one, or a batch if that is more.
const MIN_FRAMES_PER_ACK: u32 = 32;
/// Each frame is reported in this many acknowledgements, so that losing some does no harm.
const REPEATS: usize = 6;
const WINDOW: u64 = REPLAY_WINDOW_FRAMES as u64;

#[derive(Debug)]
pub(crate) struct ReceivedFrames {
    /// A ring over the last `WINDOW` frame numbers.
    seen: BitArr!(for WINDOW as usize, in u64),
    /// One past the largest frame number seen.
    end: FrameNumber,
    largest_at: Time,
    /// Every frame from here to the end has been seen.
    run_start: FrameNumber,
    /// The oldest frame that came since the last acknowledgement, and before each earlier one.
    oldest_unreported: [FrameNumber; REPEATS],
    unacked: u32,
    frames_per_ack: u32,
    ack_due: Time,
}

const NONE: FrameNumber = FrameNumber(u64::MAX);

impl ReceivedFrames {
    /// Expects frames from `first` on.
    pub fn new(first: FrameNumber) -> Self {
        Self {
            seen: BitArray::ZERO,
            end: first,
            largest_at: Time(0),
            run_start: first,
            oldest_unreported: [NONE; REPEATS],
            unacked: 0,
            frames_per_ack: MIN_FRAMES_PER_ACK,
            ack_due: Time::NEVER,
        }
    }

    /// The sender looks for answers only between its batches, so more than one for each is wasted.
    pub fn in_batches_of(self, frames: usize) -> Self {
        Self { frames_per_ack: MIN_FRAMES_PER_ACK.max(frames as u32), ..self }
    }

    /// The frame's full number, unless it has been seen or is too old to tell.
    #[inline]
    pub fn check(&self, wire_number: u32) -> Result<FrameNumber, DropReason> {
        let number = self.end.expand(wire_number);
        let is_new = number >= self.end || (self.end - number <= WINDOW && !self.has(number));
        if is_new { Ok(number) } else { Err(DropReason::Duplicate) }
    }

    /// How many frames the peer has sent, as far as this end can tell.
    pub fn count(&self) -> u64 {
        self.end - FrameNumber::FIRST
    }

    /// Whether no later frame has come.
    pub fn is_newest(&self, number: FrameNumber) -> bool {
        number + 1 >= self.end
    }

    /// When the newest frame arrived.
    pub fn last_arrival(&self) -> Time {
        self.largest_at
    }

    /// Records a checked frame whose contents have been accepted.
    #[inline(always)]
    pub fn record(&mut self, arrived: Time, number: FrameNumber) {
        if number > self.end {
            let skipped = self.end.max(number - WINDOW).0..number.0;
            skipped.for_each(|missing| self.seen.set((missing % WINDOW) as usize, false));
            self.run_start = number;
        }
        if number >= self.end {
            (self.end, self.largest_at) = (number + 1, arrived);
        }
        self.seen.set((number.0 % WINDOW) as usize, true);
        self.oldest_unreported[0] = self.oldest_unreported[0].min(number);
    }

    /// The frame just recorded wants an acknowledgement within `delay`. One that is out of order
    /// gets it at once, since the sender is about to judge a loss.
    #[inline]
    pub fn owe_ack(&mut self, now: Time, number: FrameNumber, delay: Nanos) {
        self.unacked += 1;
        let is_out_of_order = number <= self.run_start;
        let urgent = is_out_of_order || self.unacked >= self.frames_per_ack;
        self.ack_by(if urgent { now } else { now + delay });
    }

    pub fn ack_by(&mut self, deadline: Time) {
        self.ack_due = self.ack_due.min(deadline);
    }

    #[inline]
    pub fn owes_ack(&self) -> bool {
        self.ack_due != Time::NEVER
    }

    pub fn ack_due(&self) -> Time {
        self.ack_due
    }

    /// Writes an acknowledgement. [`Self::on_ack_sent`] follows if the frame is then sent.
    #[inline(always)]
    pub fn write_ack(&self, now: Time, limit: u32, out: &mut Writer<'_>) {
        let run = (self.end - self.run_start).min(u16::MAX.into());
        let oldest = || self.oldest_unreported.into_iter().fold(NONE, Ord::min);
        let bits =
            if run < WINDOW { (self.end - oldest()).min(WINDOW).saturating_sub(run) } else { 0 };
        let largest = self.end - 1;
        let delay = now - self.largest_at;
        let ack = Ack {
            largest: largest.wire(),
            run: run as u16,
            delay,
            limit,
            bitmap: BitSlice::empty(),
        };
        if bits == 0 {
            ack.write(0, out);
        } else {
            self.write_gaps(&ack, bits, out);
        }
    }

    #[inline(never)]
    fn write_gaps(&self, ack: &Ack<'_>, bits: u64, out: &mut Writer<'_>) {
        let (newest, bitmap) = (self.end - 1 - u64::from(ack.run), ack.write(bits as usize, out));
        for bit in (0..bits).filter(|bit| self.has(newest - *bit)) {
            bitmap.set(bit as usize, true);
        }
    }

    #[inline]
    pub fn on_ack_sent(&mut self) {
        if self.oldest_unreported[0] != NONE {
            self.oldest_unreported.copy_within(..REPEATS - 1, 1);
            self.oldest_unreported[0] = NONE;
        }
        (self.unacked, self.ack_due) = (0, Time::NEVER);
    }

    #[inline]
    fn has(&self, number: FrameNumber) -> bool {
        self.seen[(number.0 % WINDOW) as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limits::ACK_DELAY;
    use crate::testing::micros;
    use crate::wire::HEADER_LEN;

    const FIRST: FrameNumber = FrameNumber::FIRST;

    fn with(frames: impl IntoIterator<Item = u64>) -> ReceivedFrames {
        let mut received = ReceivedFrames::new(FIRST);
        frames.into_iter().for_each(|frame| received.record(micros(0), FIRST + frame));
        received
    }

    #[test]
    fn old_and_repeated_frames_are_refused_and_late_and_future_ones_are_not() {
        let received = with([0, 3000, 3002]);
        let is_new = |frame: u64| received.check((FIRST + frame).wire()).is_ok();
        assert_eq!(
            [1, 3000, 2048, 3001, 3003, 90_000].map(is_new),
            [false, false, true, true, true, true]
        );
    }

    #[test]
    fn an_acknowledgement_has_these_bytes() {
        let mut buffer = [0xFF; 64];
        let mut out = Writer::body(&mut buffer);
        with([0, 1, 3, 5, 6]).write_ack(micros(7), 0x0A0B_0C0D, &mut out);
        let end = out.position();
        let mut bytes = &buffer[HEADER_LEN..end];
        assert_eq!(bytes, b"\xff\xff\xff\x06\0\x02\0\x07\x0a\x0b\x0c\x0d\x01\x1a\0\0\0");
        let ack = Ack::parse(&mut bytes).unwrap();
        assert_eq!(
            (0..99).filter(|age| ack.covers(*age)).map(|age| 6 - age).collect::<Vec<_>>(),
            [6, 5, 3, 1, 0]
        );
    }

    #[test]
    fn an_acknowledgement_waits_unless_there_is_a_gap() {
        let mut received = with([0, 1]);
        received.owe_ack(micros(0), FIRST + 1, ACK_DELAY);
        assert_eq!(received.ack_due(), micros(50));
        received.record(micros(9), FIRST + 3);
        received.owe_ack(micros(9), FIRST + 3, ACK_DELAY);
        assert_eq!(received.ack_due(), micros(9));
    }
}
