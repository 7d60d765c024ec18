//! Loss detection by RACK (RFC 8985): a frame is lost when a later one has been acknowledged, and it
//! is overdue by more than the reordering window. Spurious losses widen that window.

use std::collections::VecDeque;

use crate::sequence::FrameNumber;
use crate::wire::Ack;
use crate::{Nanos, Time};

/// The least time by which a frame may trail a later one without counting as lost.
const MIN_REORDERING: Nanos = Nanos::from_micros(10);
/// The most, unless the round trip is longer.
const MAX_REORDERING: Nanos = Nanos::from_millis(10);
/// How many lost frames are remembered, to notice if their loss was spurious.
const REMEMBERED_LOSSES: usize = 256;

#[derive(Debug)]
struct Sent<T> {
    number: FrameNumber,
    at: Time,
    /// How long it then waited for the earlier frames of its batch to leave.
    lead: Nanos,
    /// `None` once the frame has been acknowledged.
    content: Option<T>,
}

/// What an acknowledgement has newly confirmed.
#[derive(Debug, Default)]
pub(crate) struct NewlyAcked {
    pub frames: u32,
    /// From sending the acknowledgement's largest frame until now, if that frame is newly acknowledged.
    pub round_trip: Option<Nanos>,
    /// How much of that it waited for the rest of its batch.
    pub lead: Nanos,
}

/// The frames in flight, each with the content `T` that its sender needs to act on its completion.
#[derive(Debug)]
pub(crate) struct LossDetector<T> {
    sent: VecDeque<Sent<T>>,
    in_flight: u32,
    largest_acked: Option<FrameNumber>,
    /// The round trip of the newest frame that has arrived: what an older one should have needed.
    latest_rtt: Nanos,
    reordering_window: Nanos,
    declared_lost: VecDeque<(FrameNumber, Time)>,
}

impl<T> Default for LossDetector<T> {
    fn default() -> Self {
        Self {
            sent: VecDeque::new(),
            in_flight: 0,
            largest_acked: None,
            latest_rtt: Nanos::ZERO,
            reordering_window: MIN_REORDERING,
            declared_lost: VecDeque::new(),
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
        let until = now - self.latest_rtt + wait;
        let end = self.sent.partition_point(|sent| sent.at <= until);
        end.saturating_sub(self.sent.partition_point(|sent| sent.number <= largest)) as u32
    }

    /// The frames in flight, oldest first.
    #[inline]
    pub fn outstanding(&self) -> impl Iterator<Item = (FrameNumber, &T)> {
        self.sent.iter().filter_map(|sent| Some((sent.number, sent.content.as_ref()?)))
    }

    pub fn into_outstanding(self) -> impl Iterator<Item = T> {
        self.sent.into_iter().filter_map(|sent| sent.content)
    }

    pub fn on_sent(&mut self, now: Time, lead: Nanos, number: FrameNumber, content: T) {
        self.sent.push_back(Sent { number, at: now, lead, content: Some(content) });
        self.in_flight += 1;
    }

    /// Hands the content of each newly acknowledged frame to `on_acked`.
    #[inline]
    pub fn on_ack(
        &mut self,
        now: Time,
        largest: FrameNumber,
        ack: &Ack<'_>,
        mut on_acked: impl FnMut(T),
    ) -> NewlyAcked {
        let mut acked = NewlyAcked::default();
        // On a long path, thousands of frames can be older than the acknowledgement reaches back.
        let is_out_of_reach = |sent: &Sent<T>| largest - sent.number >= ack.reach();
        let start = match self.sent.front() {
            Some(oldest) if is_out_of_reach(oldest) => self.sent.partition_point(is_out_of_reach),
            _ => 0,
        };
        for sent in self.sent.range_mut(start..).take_while(|sent| sent.number <= largest) {
            let Some(content) = sent.content.take_if(|_| ack.covers(largest - sent.number)) else {
                continue;
            };
            on_acked(content);
            acked.frames += 1;
            acked.lead = sent.lead;
            self.latest_rtt = now - sent.at;
            acked.round_trip = (sent.number == largest).then_some(self.latest_rtt);
        }
        self.in_flight -= acked.frames;
        self.largest_acked = self.largest_acked.max(Some(largest));
        self.pop_acked_front();
        acked
    }

    /// Reports the frames that were declared lost and have arrived after all, and learns from them
    /// how much this path reorders.
    #[inline]
    pub fn detect_spurious_losses(
        &mut self,
        now: Time,
        largest: FrameNumber,
        ack: &Ack<'_>,
        mut on_spurious: impl FnMut(FrameNumber),
    ) {
        let mut index = self.declared_lost.len();
        while let Some(&(number, sent_at)) =
            index.checked_sub(1).map(|previous| &self.declared_lost[previous])
        {
            index -= 1;
            if largest - number >= ack.reach() {
                break;
            }
            if number <= largest && ack.covers(largest - number) {
                let lateness = now - sent_at - self.latest_rtt;
                let most = MAX_REORDERING.max(self.latest_rtt);
                self.reordering_window = self.reordering_window.max(lateness * 3 / 2).min(most);
                self.declared_lost.remove(index);
                on_spurious(number);
            }
        }
    }

    /// When the oldest frame will count as lost, if a later one has arrived.
    #[inline]
    pub fn deadline(&self) -> Time {
        match self.sent.front() {
            Some(oldest) if Some(oldest.number) < self.largest_acked => {
                oldest.at + self.latest_rtt + self.reordering_window.max(self.latest_rtt / 8)
            }
            _ => Time::NEVER,
        }
    }

    /// Declares the oldest frame lost, if its deadline has passed.
    #[inline]
    pub fn pop_lost(&mut self, now: Time) -> Option<(FrameNumber, T)> {
        if now < self.deadline() {
            return None;
        }
        let Sent { number, at, content, .. } = self.sent.pop_front()?;
        self.in_flight -= 1;
        self.pop_acked_front();
        if self.declared_lost.len() == REMEMBERED_LOSSES {
            self.declared_lost.pop_front();
        }
        self.declared_lost.push_back((number, at));
        // Each loss narrows the reordering window, so that one late frame does not delay all repairs.
        self.reordering_window =
            (self.reordering_window - self.reordering_window / 32).max(MIN_REORDERING);
        Some((number, content?))
    }

    /// Gives back the memory of a burst that is over.
    pub fn shrink(&mut self) {
        self.sent.shrink_to_fit();
        self.forget_losses();
    }

    /// The losses so far will not be reported as spurious.
    pub fn forget_losses(&mut self) {
        self.declared_lost = VecDeque::new();
    }

    fn pop_acked_front(&mut self) {
        while self.sent.front().is_some_and(|sent| sent.content.is_none()) {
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
        detector.on_ack(micros(at + 40), first + 1, &run_of(1), |content| assert_eq!(content, 'b'));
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
    fn a_frame_that_turns_up_widens_the_reordering_window() {
        let mut detector = LossDetector::default();
        overtaken(&mut detector, FIRST, 0);
        detector.pop_lost(micros(50)).unwrap();
        let mut spurious = Vec::new();
        for _repeated_ack in 0..2 {
            detector.detect_spurious_losses(micros(140), FIRST + 1, &run_of(2), |number| {
                spurious.push(number)
            });
        }
        assert_eq!(spurious, [FIRST]);
        overtaken(&mut detector, FIRST + 2, 1_000);
        assert_eq!(detector.pop_lost(micros(1_140)), None);
    }
}
