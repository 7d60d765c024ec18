//! Loss detection: a frame is lost when a later one has arrived and its own time is up.

use std::collections::VecDeque;

use crate::sequence::FrameNumber;
use crate::wire::Ack;
use crate::{Nanos, Time};

/// The least time by which a frame may trail a later one without counting as lost.
const MIN_REORDERING: Nanos = Nanos::from_micros(10);
/// The most, unless the round trip is longer.
const MAX_REORDERING: Nanos = Nanos::from_millis(10);
/// How many frames that were given up are remembered, in case they turn up.
const REMEMBERED_LOSSES: usize = 256;

#[derive(Debug)]
struct Sent<T> {
    number: FrameNumber,
    at: Time,
    /// How long after that it really left.
    lead: Nanos,
    /// `None` once the frame has been acknowledged.
    cargo: Option<T>,
}

/// What an acknowledgement has newly confirmed.
#[derive(Debug, Default)]
pub(crate) struct Confirmed {
    pub frames: u32,
    /// From sending the acknowledgement's largest frame until now, if that frame is news.
    pub round_trip: Option<Nanos>,
    /// How much of that it waited for the rest of its batch.
    pub lead: Nanos,
}

/// The frames in flight, each with the cargo `T` that its sender needs to act on its fate.
#[derive(Debug)]
pub(crate) struct LossDetector<T> {
    sent: VecDeque<Sent<T>>,
    in_flight: u32,
    largest_acked: Option<FrameNumber>,
    /// The round trip of the newest frame that has arrived: what an older one should have needed.
    reference: Nanos,
    reordering: Nanos,
    given_up: VecDeque<(FrameNumber, Time)>,
}

impl<T> Default for LossDetector<T> {
    fn default() -> Self {
        Self {
            sent: VecDeque::new(),
            in_flight: 0,
            largest_acked: None,
            reference: Nanos::ZERO,
            reordering: MIN_REORDERING,
            given_up: VecDeque::new(),
        }
    }
}

impl<T> LossDetector<T> {
    pub fn in_flight(&self) -> u32 {
        self.in_flight
    }

    /// When the frame was sent that is the `age`th newest.
    pub fn sent_at(&self, age: u32) -> Option<Time> {
        Some(self.sent.get(self.sent.len().checked_sub(age as usize)?)?.at)
    }

    /// How many frames after `largest` were sent within `wait` of it. If it has just been
    /// acknowledged after waiting that long at the receiver, they are waiting there now.
    pub fn count_behind(&self, largest: FrameNumber, now: Time, wait: Nanos) -> u32 {
        let until = now - self.reference + wait;
        let end = self.sent.partition_point(|sent| sent.at <= until);
        end.saturating_sub(self.sent.partition_point(|sent| sent.number <= largest)) as u32
    }

    /// The frames in flight, oldest first.
    #[inline]
    pub fn outstanding(&self) -> impl Iterator<Item = (FrameNumber, &T)> {
        self.sent.iter().filter_map(|sent| Some((sent.number, sent.cargo.as_ref()?)))
    }

    pub fn on_sent(&mut self, now: Time, lead: Nanos, number: FrameNumber, cargo: T) {
        self.sent.push_back(Sent { number, at: now, lead, cargo: Some(cargo) });
        self.in_flight += 1;
    }

    /// Hands the cargo of each newly acknowledged frame to `on_arrived`.
    #[inline]
    pub fn on_ack(
        &mut self,
        now: Time,
        largest: FrameNumber,
        ack: &Ack<'_>,
        mut on_arrived: impl FnMut(T),
    ) -> Confirmed {
        let mut confirmed = Confirmed::default();
        // Behind a gap on a long path lie thousands of frames of which this says nothing.
        let is_out_of_reach = |sent: &Sent<T>| largest - sent.number >= ack.reach();
        let start = match self.sent.front() {
            Some(oldest) if is_out_of_reach(oldest) => self.sent.partition_point(is_out_of_reach),
            _ => 0,
        };
        for sent in self.sent.range_mut(start..).take_while(|sent| sent.number <= largest) {
            let Some(cargo) = sent.cargo.take_if(|_| ack.covers(largest - sent.number)) else {
                continue;
            };
            on_arrived(cargo);
            confirmed.frames += 1;
            confirmed.lead = sent.lead;
            self.reference = now - sent.at;
            confirmed.round_trip = (sent.number == largest).then_some(self.reference);
        }
        self.in_flight -= confirmed.frames;
        self.largest_acked = self.largest_acked.max(Some(largest));
        self.forget_settled();
        confirmed
    }

    /// Reports the frames that were given up and have now turned up, and learns from them
    /// how much this path reorders.
    #[inline]
    pub fn find_needless(
        &mut self,
        now: Time,
        largest: FrameNumber,
        ack: &Ack<'_>,
        mut on_needless: impl FnMut(FrameNumber),
    ) {
        let mut index = self.given_up.len();
        while let Some(&(number, sent_at)) =
            index.checked_sub(1).map(|previous| &self.given_up[previous])
        {
            index -= 1;
            if largest - number >= ack.reach() {
                break;
            }
            if number <= largest && ack.covers(largest - number) {
                let lateness = now - sent_at - self.reference;
                let most = MAX_REORDERING.max(self.reference);
                self.reordering = self.reordering.max(lateness * 3 / 2).min(most);
                self.given_up.remove(index);
                on_needless(number);
            }
        }
    }

    /// When the oldest frame will count as lost, if a later one has arrived.
    #[inline]
    pub fn deadline(&self) -> Time {
        match self.sent.front() {
            Some(oldest) if Some(oldest.number) < self.largest_acked => {
                oldest.at + self.reference + self.reordering.max(self.reference / 8)
            }
            _ => Time::NEVER,
        }
    }

    /// Gives up the oldest frame, if its time is up.
    #[inline]
    pub fn pop_lost(&mut self, now: Time) -> Option<(FrameNumber, T)> {
        if now < self.deadline() {
            return None;
        }
        let Sent { number, at, cargo, .. } = self.sent.pop_front()?;
        self.in_flight -= 1;
        self.forget_settled();
        if self.given_up.len() == REMEMBERED_LOSSES {
            self.given_up.pop_front();
        }
        self.given_up.push_back((number, at));
        // Real losses wear the allowance down again, so one bad moment does not slow all repair.
        self.reordering = (self.reordering - self.reordering / 32).max(MIN_REORDERING);
        Some((number, cargo?))
    }

    /// Gives back the memory of a burst that is over.
    pub fn shrink(&mut self) {
        self.sent.shrink_to_fit();
        self.forget_losses();
    }

    /// The frames that were given up no longer count if they turn up.
    pub fn forget_losses(&mut self) {
        self.given_up = VecDeque::new();
    }

    fn forget_settled(&mut self) {
        while self.sent.front().is_some_and(|sent| sent.cargo.is_none()) {
            self.sent.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use bitvec::slice::BitSlice;

    use super::*;
    use crate::testing::micros;

    const FIRST: FrameNumber = FrameNumber::FIRST;

    fn run_of(run: u16) -> Ack<'static> {
        Ack { largest: 0, run, delay: Nanos::ZERO, limit: 0, bitmap: BitSlice::empty() }
    }

    /// Two frames sent at `at`, of which the second is acknowledged 40 us later.
    fn overtaken(detector: &mut LossDetector<char>, first: FrameNumber, at: u64) {
        detector.on_sent(micros(at), Nanos::ZERO, first, 'a');
        detector.on_sent(micros(at), Nanos::ZERO, first + 1, 'b');
        detector.on_ack(micros(at + 40), first + 1, &run_of(1), |cargo| assert_eq!(cargo, 'b'));
    }

    #[test]
    fn a_gap_becomes_a_loss_only_when_its_time_is_up() {
        let mut detector = LossDetector::default();
        overtaken(&mut detector, FIRST, 0);
        assert_eq!(detector.pop_lost(micros(49)), None);
        assert_eq!(detector.pop_lost(micros(50)), Some((FIRST, 'a')));
        assert_eq!(detector.in_flight(), 0);
    }

    #[test]
    fn silence_alone_loses_nothing() {
        let mut detector = LossDetector::default();
        detector.on_sent(micros(0), Nanos::ZERO, FIRST, 'a');
        assert_eq!(detector.pop_lost(micros(1_000_000)), None);
    }

    #[test]
    fn a_frame_that_turns_up_teaches_patience() {
        let mut detector = LossDetector::default();
        overtaken(&mut detector, FIRST, 0);
        detector.pop_lost(micros(50)).unwrap();
        let mut needless = Vec::new();
        for _repeated_ack in 0..2 {
            detector
                .find_needless(micros(140), FIRST + 1, &run_of(2), |number| needless.push(number));
        }
        assert_eq!(needless, [FIRST]);
        overtaken(&mut detector, FIRST + 2, 1_000);
        assert_eq!(detector.pop_lost(micros(1_140)), None);
    }
}
