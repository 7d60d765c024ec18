//! Whom a group goes by, and whom it leaves behind.

use std::cmp::Ordering;

use super::history::History;
use super::member::Member;
use super::outlet::Outlet;
use super::roster::{Change, Roster};
use crate::sequence::SegmentNumber;
use crate::{PeerId, Time};

/// A dropping sender does not multicast repairs for a member that loses this much more than most.
const RUINOUS_LOSS: f64 = 0.25;
/// The pacer changes only for a member whose strain differs from its own by this much.
const STRAIN_MARGIN: f64 = 0.02;

/// What a group does about a member that cannot keep up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Slow {
    /// Everyone goes at its pace, for as long as it lives.
    Wait,
    /// The group goes at the pace of its median member. One that has read this many bytes
    /// less than that is dropped, and told. The sender keeps up to as much in memory.
    Drop(u64),
}

impl Slow {
    /// The first segment that must wait for room, if there is anybody to wait for.
    pub(super) fn gate(self, roster: &Roster, outlet: &Outlet) -> Option<SegmentNumber> {
        let allowance = outlet.unreported_allowance();
        self.deciding(awaited(roster).map(|member| member.gate(allowance)), Ord::cmp)
    }

    /// The member whose acknowledgements are to clock the window.
    pub(super) fn choose_pacer<'a>(
        self,
        roster: &'a Roster,
        current: Option<PeerId>,
        outlet: &Outlet,
    ) -> Option<&'a Member> {
        let by_multicast = || roster.members().filter(|member| member.forwarding.is_none());
        let all_seem_deaf = by_multicast().all(Member::seems_deaf);
        let hearing = || by_multicast().filter(|member| all_seem_deaf || !member.seems_deaf());
        if outlet.flight().probe().is_long_overdue() {
            // A pacer that has gone quiet must not stop the clock for the others.
            return hearing().max_by_key(|member| member.horizon);
        }
        let strain = |member: &Member| member.strain(outlet.flight().used_window());
        let deciding = self.deciding(hearing(), |a, b| strain(b).total_cmp(&strain(a)))?;
        hearing()
            .find(|member| Some(member.peer) == current)
            .filter(|member| (strain(member) - strain(deciding)).abs() < STRAIN_MARGIN)
            .or(Some(deciding))
    }

    /// Moves members between multicast and their own sessions. `end` is the next new segment.
    pub(super) fn reassign(
        self,
        roster: &mut Roster,
        now: Time,
        end: SegmentNumber,
        pacer_loss: f64,
    ) {
        let losses = roster.members().map(|member| member.loss);
        let Some(usual_loss) = self.deciding(losses, |a, b| b.total_cmp(a)) else { return };
        roster.update(|member| {
            let is_ruinous = member.loss > usual_loss + RUINOUS_LOSS;
            if member.forwarding.is_none() && (is_ruinous || member.is_beyond_multicast(now)) {
                member.start_forwarding(Some(end));
                return Some(Change::ServedByUnicast);
            }
            if member.hears_multicast_again(pacer_loss) {
                member.stop_forwarding();
            }
            None
        });
    }

    /// The members to drop. Each may have read `unreported` bytes since its last report.
    pub(super) fn laggards(
        self,
        roster: &Roster,
        history: &History,
        unreported: u64,
    ) -> Vec<PeerId> {
        let Self::Drop(max_lag) = self else { return Vec::new() };
        let usual =
            self.deciding(awaited(roster).map(|member| member.bytes_read(history)), Ord::cmp);
        let least = usual
            .unwrap_or(history.total_bytes())
            .saturating_sub(max_lag.saturating_add(unreported));
        let laggards = roster.members().filter(|member| member.bytes_read(history) < least);
        laggards.map(|member| member.peer).collect()
    }

    /// The value that the group goes by, of values that `order` sorts from the worst to the best:
    /// the worst when waiting, and the median when dropping.
    fn deciding<T>(
        self,
        values: impl Iterator<Item = T>,
        order: impl Fn(&T, &T) -> Ordering,
    ) -> Option<T> {
        if self == Self::Wait {
            return values.min_by(order);
        }
        let mut values: Vec<_> = values.collect();
        let middle = values.len() / 2;
        values.get(middle)?;
        values.select_nth_unstable_by(middle, order);
        Some(values.swap_remove(middle))
    }
}

fn awaited(roster: &Roster) -> impl Iterator<Item = &Member> {
    roster.members().filter(|member| !member.is_passed_over)
}
