//! The slow-member policy: which member sets the pace, and which are served apart or dropped.

use std::cmp::Ordering;

use super::flow::SendFlow;
use super::history::History;
use super::member::Member;
use super::roster::{Change, Roster};
use crate::sequence::SegmentNumber;
use crate::{PeerId, Time};

/// A dropping sender does not multicast repairs for a member that loses this much more than most.
const EXCESSIVE_LOSS: f64 = 0.25;
/// The acker changes only for a member whose congestion score differs from its own by this much.
const SCORE_MARGIN: f64 = 0.02;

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
    /// The first segment that must wait for credit, if there is anybody to wait for.
    pub(super) fn send_limit(
        self,
        roster: &Roster,
        flow: &SendFlow,
        report_interval: u16,
    ) -> Option<SegmentNumber> {
        let allowance = flow.unreported_allowance(report_interval);
        self.representative(awaited(roster).map(|member| member.send_limit(allowance)), Ord::cmp)
    }

    /// The member whose acknowledgements are to clock the window.
    pub(super) fn choose_acker<'a>(
        self,
        roster: &'a Roster,
        current: Option<PeerId>,
        flow: &SendFlow,
    ) -> Option<&'a Member> {
        let by_multicast = || roster.members().filter(|member| !member.is_unicast());
        let all_cut_off = by_multicast().all(Member::seems_cut_off);
        let candidates = || by_multicast().filter(|member| all_cut_off || !member.seems_cut_off());
        if flow.flight().probe().is_long_overdue() {
            // An acker that has gone silent must not stall the window for the others.
            return candidates().max_by_key(|member| member.frame_end());
        }
        let score = |member: &Member| member.congestion_score(flow.flight().used_window());
        let representative =
            self.representative(candidates(), |a, b| score(b).total_cmp(&score(a)))?;
        candidates()
            .find(|member| Some(member.peer()) == current)
            .filter(|member| (score(member) - score(representative)).abs() < SCORE_MARGIN)
            .or(Some(representative))
    }

    /// Moves members between multicast and their own sessions. `end` is the next new segment.
    pub(super) fn reassign(
        self,
        roster: &mut Roster,
        now: Time,
        end: SegmentNumber,
        acker_loss: f64,
    ) {
        let losses = roster.members().map(|member| member.loss());
        let Some(typical_loss) = self.representative(losses, |a, b| b.total_cmp(a)) else { return };
        roster.update(|member| {
            let is_too_lossy = member.loss() > typical_loss + EXCESSIVE_LOSS;
            if !member.is_unicast() && (is_too_lossy || member.needs_unicast(now)) {
                member.start_unicast(Some(end));
                return Some(Change::ServedByUnicast);
            }
            if member.can_return_to_multicast(acker_loss) {
                member.stop_unicast();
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
        let typical =
            self.representative(awaited(roster).map(|member| member.bytes_read(history)), Ord::cmp);
        let least = typical
            .unwrap_or(history.total_bytes())
            .saturating_sub(max_lag.saturating_add(unreported));
        let laggards = roster.members().filter(|member| member.bytes_read(history) < least);
        laggards.map(|member| member.peer()).collect()
    }

    /// The worst of the values when waiting, and the median when dropping. `order` sorts them from
    /// the worst to the best.
    fn representative<T>(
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

/// The members for whose credit the sender waits.
fn awaited(roster: &Roster) -> impl Iterator<Item = &Member> {
    roster.members().filter(|member| !member.has_stalled_group())
}
