//! Holding short messages back for company, so that back-to-back sends share frames.

use rcp_core::schedule::RunQueue;
use rcp_core::{Nanos, Time};

use super::SlotId;
use super::attendance::BRIEF_ABSENCE;

/// A send that follows another this closely is held: a frame would cost it as much.
const BACK_TO_BACK: Nanos = Nanos::from_micros(5);
/// An active sender lets go by itself, before the alarm has to.
const LONGEST_ACTIVE_HOLD: Nanos = Nanos(BRIEF_ABSENCE.0 * 2 / 3);

#[derive(Debug, Default)]
pub(super) struct Holding {
    slots: RunQueue<SlotId>,
    since: Option<Time>,
    back_to_back_until: Time,
    last_sent: Time,
}

impl Holding {
    #[inline]
    pub fn is_holding(&self) -> bool {
        self.since.is_some()
    }

    #[inline]
    pub fn is_back_to_back(&self, now: Time) -> bool {
        now < self.back_to_back_until
    }

    pub fn last_sent(&self) -> Time {
        self.last_sent
    }

    /// When what is held must leave, even if the application makes no further call.
    #[inline]
    pub fn deadline(&self) -> Time {
        self.since.map_or(Time::NEVER, |since| since + BRIEF_ABSENCE)
    }

    #[inline]
    pub fn on_sent(&mut self, now: Time) {
        (self.last_sent, self.back_to_back_until) = (now, now + BACK_TO_BACK);
    }

    /// A slot holds a pack; `is_anew` says that it has none from earlier. Returns whether
    /// something has been held for long enough.
    pub fn on_held(&mut self, now: Time, slot: SlotId, is_anew: bool) -> bool {
        self.slots.push(slot);
        let since = self.since.filter(|_| !is_anew || self.slots.len() > 1).unwrap_or(now);
        self.since = Some(since);
        now - since >= LONGEST_ACTIVE_HOLD
    }

    /// Ends the holding, and gives the slots that must let go.
    #[inline]
    pub fn release(&mut self) -> impl Iterator<Item = SlotId> {
        (self.since, self.back_to_back_until) = (None, Time(0));
        std::iter::from_fn(|| self.slots.pop())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(micros: u64) -> Time {
        Time(0) + Nanos::from_micros(micros)
    }

    #[test]
    fn a_new_pack_restarts_the_wait_only_if_nothing_older_is_held() {
        let mut holding = Holding::default();
        assert!(!holding.on_held(at(0), 0, true));
        assert!(!holding.on_held(at(100), 0, true));
        assert!(!holding.on_held(at(200), 1, true));
        assert_eq!(holding.deadline(), at(100) + BRIEF_ABSENCE);
        assert!(holding.on_held(at(220), 0, true));
        assert!(holding.release().eq([0, 1]));
        assert_eq!(holding.deadline(), Time::NEVER);
    }

    #[test]
    fn a_send_after_a_release_is_not_back_to_back() {
        let mut holding = Holding::default();
        holding.on_sent(at(10));
        assert!(holding.is_back_to_back(at(11)) && !holding.is_back_to_back(at(20)));
        holding.release().for_each(drop);
        assert!(!holding.is_back_to_back(at(11)));
    }
}
