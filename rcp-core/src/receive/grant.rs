//! Credit as its giver sees it.

use crate::DropReason;
use crate::limits::BASE_CREDIT;
use crate::sequence::CreditMark;

/// What all the sessions of an endpoint may have between them, above their base credit.
const BUDGET: u64 = 64 << 20;
/// What a session gets when it first asks for more than the base.
const BULK_CREDIT: u64 = 4 << 20;
/// An application that has less than this to read is keeping up: frames come in batches.
const UNREAD_IN_PASSING: u64 = BULK_CREDIT / 4;

#[derive(Debug)]
pub(crate) struct CreditBudget {
    free: u64,
}

impl Default for CreditBudget {
    fn default() -> Self {
        Self { free: BUDGET }
    }
}

/// How badly the sender needs to hear that there is more credit.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Update {
    Needless,
    Soon,
    /// It has stopped, so the news must not get lost.
    Reliably,
}

#[derive(Debug)]
pub(crate) struct Grant {
    limit: CreditMark,
    arrived: CreditMark,
    consumed: CreditMark,
    /// The cost of the whole chunks that wait for the application.
    unread: u64,
    released: u32,
    /// This session's part of the budget.
    borrowed: u64,
    /// The distance from `consumed` to `limit` when the limit was last worked out.
    window: u64,
    /// The window that the session should have, if the budget allows.
    wanted: u64,
    /// That doubles again only once the application has read up to here.
    may_double_at: CreditMark,
    starved: bool,
}

impl Default for Grant {
    fn default() -> Self {
        let first = CreditMark::FIRST;
        Self {
            limit: first + BASE_CREDIT,
            arrived: first,
            consumed: first,
            unread: 0,
            released: 0,
            borrowed: 0,
            window: BASE_CREDIT,
            wanted: BASE_CREDIT,
            may_double_at: first,
            starved: false,
        }
    }
}

impl Grant {
    /// The first fragment of a chunk has come.
    #[inline]
    pub fn charge(&mut self, cost: u64) -> Result<(), DropReason> {
        if cost > self.limit - self.arrived {
            return Err(DropReason::Violation);
        }
        self.arrived = self.arrived + cost;
        Ok(())
    }

    /// The sender could use more. If the reader keeps up and yet a bulk window is not enough, the
    /// path is long, and the window doubles as TCP's receive buffer would.
    pub fn on_hunger(&mut self) {
        let is_path_long = self.unread < UNREAD_IN_PASSING && self.consumed >= self.may_double_at;
        if self.wanted == BASE_CREDIT || is_path_long {
            self.wanted = (self.wanted * 2).clamp(BULK_CREDIT, BUDGET);
            self.may_double_at = self.arrived + self.wanted / 2;
        }
    }

    /// The sender has stopped for want of credit.
    pub fn on_starvation(&mut self) {
        self.starved = true;
    }

    /// Chunks of this cost are whole, and wait for the application.
    #[inline]
    pub fn on_delivered(&mut self, cost: u64) {
        self.unread += cost;
    }

    /// The application has read a chunk.
    #[inline]
    pub fn on_consumed(&mut self, cost: u64) -> Update {
        (self.consumed, self.unread) = (self.consumed + cost, self.unread - cost);
        let worthwhile = (self.consumed + self.window) - self.limit >= self.window / 4;
        if self.starved && (worthwhile || self.consumed == self.arrived) {
            self.starved = false;
            Update::Reliably
        } else if worthwhile {
            Update::Soon
        } else {
            Update::Needless
        }
    }

    /// The sender has given credit back; `total` counts all that it ever has.
    pub fn on_release(&mut self, total: u32) -> Result<(), DropReason> {
        let Ok(news @ 1..) = u64::try_from(total.wrapping_sub(self.released) as i32) else {
            return Ok(());
        };
        self.charge(news)?;
        self.consumed = self.consumed + news;
        (self.released, self.wanted, self.starved) = (total, BASE_CREDIT, false);
        Ok(())
    }

    /// The limit to advertise now. A session gets at most a quarter of what is free, or half on a
    /// long path, so that some is left however many never read.
    #[inline]
    pub fn advertise(&mut self, budget: &mut CreditBudget) -> u32 {
        self.repay(budget);
        let share = budget.free / if self.wanted > BULK_CREDIT { 2 } else { 4 };
        self.window = self.wanted.min(BASE_CREDIT + share);
        self.limit = self.limit.max(self.consumed + self.window);
        self.borrowed = (self.limit - self.consumed).saturating_sub(BASE_CREDIT);
        budget.free -= self.borrowed;
        self.limit.wire()
    }

    /// Returns this session's part of the budget.
    pub fn repay(&mut self, budget: &mut CreditBudget) {
        budget.free += std::mem::take(&mut self.borrowed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hungry(budget: &mut CreditBudget) -> Grant {
        let mut grant = Grant::default();
        grant.on_hunger();
        grant.advertise(budget);
        grant
    }

    #[test]
    fn the_budget_bounds_all_sessions_and_each_keeps_its_base() {
        let mut budget = CreditBudget::default();
        let mut grants: Vec<_> = (0..1000).map(|_| hungry(&mut budget)).collect();
        assert_eq!(grants[0].window, BULK_CREDIT);
        assert!(grants.iter().map(|grant| grant.window - BASE_CREDIT).sum::<u64>() <= BUDGET);
        assert_eq!(grants[999].charge(BASE_CREDIT), Ok(()));
        assert_eq!(grants[999].charge(1), Err(DropReason::Violation));
    }

    #[test]
    fn a_window_doubles_only_for_a_reader_that_keeps_up() {
        let window_after_bulk = |unread| {
            let mut budget = CreditBudget::default();
            let mut grant = hungry(&mut budget);
            grant.charge(unread).unwrap();
            grant.on_delivered(unread);
            for _ in 0..100 {
                grant.charge(1 << 20).unwrap();
                grant.on_delivered(1 << 20);
                grant.on_consumed(1 << 20);
                grant.on_hunger();
                grant.advertise(&mut budget);
            }
            grant.window
        };
        let windows = [2 << 20, 100_000].map(window_after_bulk);
        assert_eq!(windows, [BULK_CREDIT, BASE_CREDIT + BUDGET / 2]);
    }

    #[test]
    fn a_release_counts_once_and_refills_the_budget() {
        let mut budget = CreditBudget::default();
        let mut grant = hungry(&mut budget);
        let surplus = (BULK_CREDIT - BASE_CREDIT) as u32;
        assert_eq!([surplus, surplus, 5].map(|total| grant.on_release(total)), [Ok(()); 3]);
        grant.advertise(&mut budget);
        assert_eq!(budget.free, BUDGET);
    }

    #[test]
    fn a_stopped_sender_is_told_as_soon_as_everything_is_read() {
        let mut grant = Grant::default();
        grant.charge(200).unwrap();
        grant.on_delivered(200);
        grant.on_hunger();
        grant.on_starvation();
        assert_eq!(
            [100, 100].map(|cost| grant.on_consumed(cost)),
            [Update::Needless, Update::Reliably]
        );
    }
}
