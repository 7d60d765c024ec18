//! Credit as its spender sees it.

use crate::limits::BASE_CREDIT;
use crate::sequence::CreditMark;

#[derive(Debug)]
pub(crate) struct Allowance {
    spent: CreditMark,
    limit: CreditMark,
    /// The running total given back unspent.
    released: u32,
    /// A chunk has not fitted since the limit last rose.
    starved: bool,
    starvation_announced: bool,
}

impl Default for Allowance {
    fn default() -> Self {
        let spent = CreditMark::FIRST;
        Self {
            spent,
            limit: spent + BASE_CREDIT,
            released: 0,
            starved: false,
            starvation_announced: false,
        }
    }
}

impl Allowance {
    #[inline]
    pub fn spend(&mut self, cost: u64) -> bool {
        let fits = cost <= self.available();
        if fits {
            self.spent = self.spent + cost;
        }
        self.starved |= !fits;
        fits
    }

    /// Returns whether the limit is news.
    #[inline]
    pub fn raise(&mut self, wire_limit: u32) -> bool {
        let limit = self.limit.expand(wire_limit);
        let is_news = limit > self.limit;
        if is_news {
            (self.limit, self.starved, self.starvation_announced) = (limit, false, false);
        }
        is_news
    }

    pub fn is_starved(&self) -> bool {
        self.starved
    }

    pub fn is_hungry(&self) -> bool {
        self.starved || self.available() < BASE_CREDIT / 2
    }

    /// True once for each limit that stops the sender, so that the peer hears of it once.
    pub fn announce_starvation(&mut self) -> bool {
        self.starved && !std::mem::replace(&mut self.starvation_announced, true)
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
        let mut allowance = Allowance::default();
        allowance.raise((CreditMark::FIRST + 100_000).wire());
        allowance.raise((CreditMark::FIRST + 50_000).wire());
        assert!(allowance.spend(100_000));
        assert!(!allowance.spend(1));
        assert_eq!(
            [allowance.announce_starvation(), allowance.announce_starvation()],
            [true, false]
        );
    }

    #[test]
    fn releasing_keeps_the_base_credit() {
        let mut allowance = Allowance::default();
        allowance.raise((CreditMark::FIRST + BASE_CREDIT + 500).wire());
        assert_eq!(allowance.release_surplus(), 500);
        assert!(!allowance.has_surplus() && allowance.spend(BASE_CREDIT));
    }
}
