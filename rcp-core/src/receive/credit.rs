//! The receiver's side of flow control: a window of credit that is tuned automatically.

use crate::DropReason;
use crate::limits::BASE_CREDIT;
use crate::sequence::CreditMark;

/// What all the sessions of an endpoint may have between them, above their base credit.
const BUDGET: u64 = 64 << 20;
/// What a session gets when it first asks for more than the base.
const BULK_CREDIT: u64 = 4 << 20;
/// Frames come in batches, so even an application that keeps up has this much unread at times.
const UNREAD_WHILE_KEEPING_UP: u64 = BULK_CREDIT / 4;

#[derive(Debug)]
pub(crate) struct CreditBudget {
    free: u64,
}

impl Default for CreditBudget {
    fn default() -> Self {
        Self { free: BUDGET }
    }
}

/// How urgently the sender needs to hear that there is more credit.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum CreditUpdate {
    None,
    Soon,
    /// It has stopped, so the update must not get lost.
    Reliably,
}

#[derive(Debug)]
pub(crate) struct ReceiveCredit {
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
    /// `wanted` doubles again only once the application has read up to here.
    may_double_at: CreditMark,
    is_sender_blocked: bool,
}

impl Default for ReceiveCredit {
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
            is_sender_blocked: false,
        }
    }
}

impl ReceiveCredit {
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
    pub fn on_sender_low(&mut self) {
        let is_path_long =
            self.unread < UNREAD_WHILE_KEEPING_UP && self.consumed >= self.may_double_at;
        if self.wanted == BASE_CREDIT || is_path_long {
            self.wanted = (self.wanted * 2).clamp(BULK_CREDIT, BUDGET);
            self.may_double_at = self.arrived + self.wanted / 2;
        }
    }

    /// The sender has stopped for want of credit.
    pub fn on_sender_blocked(&mut self) {
        self.is_sender_blocked = true;
    }

    /// Chunks of this cost are whole, and wait for the application.
    #[inline]
    pub fn on_delivered(&mut self, cost: u64) {
        self.unread += cost;
    }

    /// The application has read a chunk.
    #[inline]
    pub fn on_consumed(&mut self, cost: u64) -> CreditUpdate {
        (self.consumed, self.unread) = (self.consumed + cost, self.unread - cost);
        let worthwhile = (self.consumed + self.window) - self.limit >= self.window / 4;
        if self.is_sender_blocked && (worthwhile || self.consumed == self.arrived) {
            self.is_sender_blocked = false;
            CreditUpdate::Reliably
        } else if worthwhile {
            CreditUpdate::Soon
        } else {
            CreditUpdate::None
        }
    }

    /// The sender has given credit back; `total` counts all that it ever has.
    pub fn on_release(&mut self, total: u32) -> Result<(), DropReason> {
        let Ok(more @ 1..) = u64::try_from(total.wrapping_sub(self.released) as i32) else {
            return Ok(());
        };
        self.charge(more)?;
        self.consumed = self.consumed + more;
        (self.released, self.wanted, self.is_sender_blocked) = (total, BASE_CREDIT, false);
        Ok(())
    }

    /// The limit to advertise now. A session gets at most a quarter of what is free, or half on a
    /// long path, so that some is left however many never read.
    #[inline(always)]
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

    fn wanting_more(budget: &mut CreditBudget) -> ReceiveCredit {
        let mut credit = ReceiveCredit::default();
        credit.on_sender_low();
        credit.advertise(budget);
        credit
    }

    #[test]
    fn the_budget_bounds_all_sessions_and_each_keeps_its_base() {
        let mut budget = CreditBudget::default();
        let mut credits: Vec<_> = (0..1000).map(|_| wanting_more(&mut budget)).collect();
        assert_eq!(credits[0].window, BULK_CREDIT);
        assert!(credits.iter().map(|credit| credit.window - BASE_CREDIT).sum::<u64>() <= BUDGET);
        assert_eq!(credits[999].charge(BASE_CREDIT), Ok(()));
        assert_eq!(credits[999].charge(1), Err(DropReason::Violation));
    }

    #[test]
    fn a_window_doubles_only_for_a_reader_that_keeps_up() {
        let window_after_bulk = |unread| {
            let mut budget = CreditBudget::default();
            let mut credit = wanting_more(&mut budget);
            credit.charge(unread).unwrap();
            credit.on_delivered(unread);
            for _ in 0..100 {
                credit.charge(1 << 20).unwrap();
                credit.on_delivered(1 << 20);
                credit.on_consumed(1 << 20);
                credit.on_sender_low();
                credit.advertise(&mut budget);
            }
            credit.window
        };
        let windows = [2 << 20, 100_000].map(window_after_bulk);
        assert_eq!(windows, [BULK_CREDIT, BASE_CREDIT + BUDGET / 2]);
    }

    #[test]
    fn a_release_counts_once_and_refills_the_budget() {
        let mut budget = CreditBudget::default();
        let mut credit = wanting_more(&mut budget);
        let surplus = (BULK_CREDIT - BASE_CREDIT) as u32;
        assert_eq!([surplus, surplus, 5].map(|total| credit.on_release(total)), [Ok(()); 3]);
        credit.advertise(&mut budget);
        assert_eq!(budget.free, BUDGET);
    }

    #[test]
    fn a_stopped_sender_is_told_as_soon_as_everything_is_read() {
        let mut credit = ReceiveCredit::default();
        credit.charge(200).unwrap();
        credit.on_delivered(200);
        credit.on_sender_low();
        credit.on_sender_blocked();
        assert_eq!(
            [100, 100].map(|cost| credit.on_consumed(cost)),
            [CreditUpdate::None, CreditUpdate::Reliably]
        );
    }
}
