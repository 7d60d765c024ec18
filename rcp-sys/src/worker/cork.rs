//! Corking: short messages that are sent back to back wait a moment, so that they share frames.
//!
//! It is Nagle's idea, but it goes by the application's pace and never waits for the peer.

use rcp_core::schedule::RunQueue;
use rcp_core::{Nanos, Time, Work};

use super::port::PortId;

/// A send that follows another this closely is corked: a frame of its own would cost it as much.
const BACK_TO_BACK: Nanos = Nanos::from_micros(5);
/// A sender that is still active uncorks after this long, before the background thread has to.
const LONGEST_WHILE_ACTIVE: Nanos = Nanos::from_micros(113);

#[derive(Debug, Default)]
pub(super) struct Cork {
    ports: RunQueue<PortId>,
    since: Option<Time>,
    back_to_back_until: Time,
    last_sent: Time,
}

impl Cork {
    /// When the oldest corked message was queued.
    #[inline]
    pub fn since(&self) -> Option<Time> {
        self.since
    }

    #[inline]
    pub fn is_corked(&self) -> bool {
        self.since.is_some()
    }

    pub fn is_overdue(&self, now: Time) -> bool {
        self.since.is_some_and(|since| now - since >= LONGEST_WHILE_ACTIVE)
    }

    #[inline]
    pub fn is_back_to_back(&self, now: Time) -> bool {
        now < self.back_to_back_until
    }

    pub fn last_sent(&self) -> Time {
        self.last_sent
    }

    #[inline]
    pub fn on_sent(&mut self, now: Time) {
        (self.last_sent, self.back_to_back_until) = (now, now + BACK_TO_BACK);
    }

    /// A port has corked a message, with this result.
    pub fn add(&mut self, now: Time, port: PortId, work: Work) {
        self.ports.push(port);
        let has_older = work != Work::TransmitAndCorkAnew || self.ports.len() > 1;
        self.since = Some(self.since.filter(|_| has_older).unwrap_or(now));
    }

    /// Ends the corking, and returns whether anything was corked.
    #[inline]
    pub fn end(&mut self) -> bool {
        self.back_to_back_until = Time(0);
        self.since.take().is_some()
    }

    /// A port that must let its messages go, once the corking has ended.
    pub fn next_port(&mut self) -> Option<PortId> {
        self.ports.pop()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(micros: u64) -> Time {
        Time(0) + Nanos::from_micros(micros)
    }

    #[test]
    fn a_new_bundle_restarts_the_wait_only_if_nothing_older_is_corked() {
        let mut cork = Cork::default();
        for (micros, port) in [(0, 0), (100, 0), (200, 1)] {
            cork.add(at(micros), PortId(port), Work::TransmitAndCorkAnew);
            assert!(!cork.is_overdue(at(micros)));
        }
        assert_eq!(cork.since(), Some(at(100)));
        cork.add(at(220), PortId(0), Work::TransmitAndCorkAnew);
        assert!(cork.is_overdue(at(220)));
        assert!(cork.end() && std::iter::from_fn(|| cork.next_port()).eq([PortId(0), PortId(1)]));
        assert_eq!(cork.since(), None);
    }

    #[test]
    fn a_send_after_uncorking_is_not_back_to_back() {
        let mut cork = Cork::default();
        cork.on_sent(at(10));
        assert!(cork.is_back_to_back(at(11)) && !cork.is_back_to_back(at(20)));
        cork.end();
        assert!(!cork.is_back_to_back(at(11)));
    }
}
