//! The sender's side of flow control: credit, as with QUIC's MAX_DATA and DATA_BLOCKED.

use crate::limits::BASE_CREDIT;
use crate::sequence::CreditMark;
use crate::wire::Flags;

#[derive(Debug)]
pub(crate) struct SendCredit {
    spent: CreditMark,
    limit: CreditMark,
    /// The running total given back unspent.
    released: u32,
    /// A chunk has not fitted since the limit last rose.
    is_blocked: bool,
    has_announced: bool,
}

impl Default for SendCredit {
    fn default() -> Self {
        let spent = CreditMark::FIRST;
        Self {
            spent,
            limit: spent + BASE_CREDIT,
            released: 0,
            is_blocked: false,
            has_announced: false,
        }
    }
}

impl SendCredit {
    #[inline]
    pub fn spend(&mut self, cost: u64) -> bool {
        let fits = cost <= self.available();
        if fits {
            self.spent = self.spent + cost;
        }
        self.is_blocked |= !fits;
        fits
    }

    /// Returns whether the limit has risen.
    #[inline]
    pub fn raise(&mut self, wire_limit: u32) -> bool {
        let limit = self.limit.expand(wire_limit);
        let has_risen = limit > self.limit;
        if has_risen {
            (self.limit, self.is_blocked, self.has_announced) = (limit, false, false);
        }
        has_risen
    }

    pub fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    /// The flag for a fragment, which is set if the sender is blocked or soon will be.
    #[inline]
    pub fn flag(&self) -> Flags {
        Flags::BLOCKED.when(self.is_blocked || self.available() < BASE_CREDIT / 2)
    }

    /// True once for each limit that stops the sender, so that the peer hears of it once.
    pub fn announce_blocked(&mut self) -> bool {
        self.is_blocked && !std::mem::replace(&mut self.has_announced, true)
    }

    pub fn has_surplus(&self) -> bool {
        self.available() > BASE_CREDIT
    }

    /// Gives up everything above the base credit, and returns the running total to report.
    pub fn release_surplus(&mut self) -> u32 {
        let surplus = self.available().saturating_sub(BASE_CREDIT);
        self.spent = self.spent + surplus;
        self.released = self.released.wrapping_add(surplus as u32);
        self.released
    }

    fn available(&self) -> u64 {
        self.limit - self.spent
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_limit_takes_nothing_back() {
        let mut credit = SendCredit::default();
        credit.raise((CreditMark::FIRST + 100_000).wire());
        credit.raise((CreditMark::FIRST + 50_000).wire());
        assert!(credit.spend(100_000));
        assert!(!credit.spend(1));
        assert_eq!([credit.announce_blocked(), credit.announce_blocked()], [true, false]);
    }

    #[test]
    fn releasing_keeps_the_base_credit() {
        let mut credit = SendCredit::default();
        credit.raise((CreditMark::FIRST + BASE_CREDIT + 500).wire());
        assert_eq!(credit.release_surplus(), 500);
        assert!(!credit.has_surplus() && credit.spend(BASE_CREDIT));
    }
}
