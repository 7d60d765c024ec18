//! Telling a path that has failed from a peer that is busy, which is silent on all of them.

use crate::path::Path;
use crate::wire::PathId;
use crate::{LinkProfile, Nanos, Time};

/// If each end has one interface, a short silence is far likelier a busy peer than a broken path.
/// One that has been slow before gets longer.
const SILENCE_ON_ONE_CABLE: Nanos = Nanos::from_millis(100);
/// Once the peer has answered on one path, it has this long for another, or that one's round trip.
const LEAST_GRACE: Nanos = Nanos::from_millis(1);

/// A path on which an answer is overdue, though the peer has answered on another.
#[derive(Clone, Copy, Debug)]
pub(super) struct Suspect {
    path: PathId,
    fails_at: Time,
}

impl Suspect {
    pub const NONE: Self = Self { path: PathId::FIRST, fails_at: Time::NEVER };

    #[inline]
    pub fn deadline(&self) -> Time {
        self.fails_at
    }

    /// The peer has answered on a path, so an answer that is overdue on the `others` must come soon.
    pub fn or_any_of<'a>(self, now: Time, others: impl Iterator<Item = &'a Path>) -> Self {
        let overdue = others.filter(|path| path.probe().is_briefly_overdue());
        let suspects = overdue.map(|path| Self { path: path.id(), fails_at: now + grace(path) });
        suspects.fold(self, |first, other| std::cmp::min_by_key(first, other, Self::deadline))
    }

    /// The path, once its time is up. It has failed if it is still overdue.
    pub fn take_if_due(&mut self, now: Time) -> Option<PathId> {
        (self.fails_at <= now).then(|| std::mem::replace(self, Self::NONE).path)
    }
}

/// Whether a session with one cable at each end should try its other paths.
pub(super) fn is_long_silent(path: &Path) -> bool {
    let probe = path.probe();
    probe.is_long_overdue() && probe.silence() >= SILENCE_ON_ONE_CABLE + probe.slowness() * 4
}

/// Whether a path is to be given up along with one that has `failed`, so that what that was to
/// deliver does not take the same cable again.
pub(super) fn shares_fate(now: Time, path: &Path, failed: &Path, links: &[LinkProfile]) -> bool {
    let interface = |path: &Path| links[path.link().index()].interface;
    let is_silent = path.probe().is_briefly_overdue()
        || now - path.validation().unanswered_since() >= grace(path);
    path.host() == failed.host() || (is_silent && interface(path) == interface(failed))
}

fn grace(path: &Path) -> Nanos {
    path.round_trip().max(LEAST_GRACE)
}
