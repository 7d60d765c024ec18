//! The probe timeout (PTO, RFC 9002 section 6.2), and giving up on a peer that does not answer.

use crate::{Nanos, Time};

/// Backing off stops here, so that traffic resumes this soon after an outage.
const MAX_BACKOFF: Nanos = Nanos::from_millis(100);
const LONG_OVERDUE: Nanos = Nanos::from_millis(5);
const BRIEFLY_OVERDUE: Nanos = Nanos::from_millis(2);
const MAX_PROBE_TIMEOUT: Nanos = Nanos::from_millis(500);
const MAX_KEEPALIVE_INTERVAL: Nanos = Nanos::from_secs(1);

/// How often a peer that must stay alive is asked, given how long it may be silent.
pub(crate) fn keepalive_interval(peer_timeout: Nanos) -> Nanos {
    (peer_timeout / 16).min(MAX_KEEPALIVE_INTERVAL)
}

/// A timer that backs off, and adds up for how long it has gone unanswered.
#[derive(Debug)]
pub(crate) struct ProbeTimer {
    peer_timeout: Nanos,
    max_backoff: Nanos,
    started: Time,
    deadline: Time,
    probes: u32,
    silence: Nanos,
    /// How long the peer has lately kept this end waiting because it was not running.
    slowness: Nanos,
}

impl ProbeTimer {
    pub fn new(peer_timeout: Nanos) -> Self {
        let max_backoff = keepalive_interval(peer_timeout).min(MAX_BACKOFF);
        Self {
            peer_timeout,
            max_backoff,
            started: Time::NEVER,
            deadline: Time::NEVER,
            probes: 0,
            silence: Nanos::ZERO,
            slowness: Nanos::ZERO,
        }
    }

    pub fn deadline(&self) -> Time {
        self.deadline
    }

    pub fn slowness(&self) -> Nanos {
        self.slowness
    }

    pub fn silence(&self) -> Nanos {
        self.silence
    }

    /// Whether an answer is overdue.
    pub fn has_fired(&self) -> bool {
        self.probes > 0
    }

    /// Whether an answer is later than a busy peer takes between two links.
    pub fn is_briefly_overdue(&self) -> bool {
        self.silence >= BRIEFLY_OVERDUE
    }

    /// Whether a probe has gone unanswered too.
    pub fn is_unanswered_twice(&self) -> bool {
        self.is_briefly_overdue() && self.probes > 1
    }

    /// Whether an answer is so late that a descheduled peer hardly explains it.
    pub fn is_long_overdue(&self) -> bool {
        self.silence >= LONG_OVERDUE && self.probes > 2
    }

    /// Expects an answer within `probe_timeout`, or longer if earlier probes went unanswered.
    #[inline]
    pub fn start(&mut self, now: Time, probe_timeout: Nanos) {
        // A round trip that was measured across a stop of either end can be absurdly long.
        let probe_timeout = probe_timeout.min(MAX_PROBE_TIMEOUT);
        let mut backed_off = probe_timeout * (1 << self.probes.min(30));
        if self.probes > 0 {
            // A slow peer has one probe outstanding. More would only make it slower.
            backed_off = backed_off.max(self.slowness * 2);
        }
        self.started = self.started.min(now);
        self.deadline = now + backed_off.min(self.max_backoff.max(probe_timeout));
    }

    /// Expects an answer that nothing depends on.
    pub fn start_unhurried(&mut self, now: Time, probe_timeout: Nanos) {
        self.start(now, probe_timeout.max(self.max_backoff));
    }

    /// The peer has taken this long over an answer that the timer has not seen.
    pub fn assume_slowness(&mut self, wait: Nanos) {
        self.slowness = wait.min(MAX_BACKOFF);
    }

    /// An answer has come, which the peer's own slowness may have held up.
    #[inline]
    pub fn learn(&mut self, now: Time, was_peer_slow: bool) {
        self.slowness = self.slowness / 2;
        if was_peer_slow && self.has_fired() {
            let wait = self.silence + (now - self.started);
            self.slowness = self.slowness.max(wait.min(MAX_BACKOFF));
        }
    }

    #[inline]
    pub fn on_answer(&mut self) {
        (self.started, self.deadline) = (Time::NEVER, Time::NEVER);
        (self.probes, self.silence) = (0, Nanos::ZERO);
    }

    /// Whether it is time for a probe. If so, the timer rests until it is started again.
    pub fn fire(&mut self, now: Time) -> bool {
        if now < self.deadline {
            return false;
        }
        // Time in which this end was not running is not held against the peer.
        let longest_fair_wait =
            (self.deadline - self.started) + keepalive_interval(self.peer_timeout);
        self.silence += (now - self.started).min(longest_fair_wait);
        self.probes = self.probes.saturating_add(1);
        (self.started, self.deadline) = (Time::NEVER, Time::NEVER);
        true
    }

    pub fn has_timed_out(&self) -> bool {
        self.silence >= self.peer_timeout
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBE_TIMEOUT: Nanos = Nanos::from_micros(100);

    #[test]
    fn it_backs_off_and_gives_up_soon_after_the_timeout() {
        let (mut timer, mut now, mut probes) = (ProbeTimer::new(Nanos::from_secs(10)), Time(0), 0);
        while !timer.has_timed_out() {
            timer.start(now, PROBE_TIMEOUT);
            now = timer.deadline();
            assert!(timer.fire(now));
            probes += 1;
        }
        assert!((10_000..10_101).contains(&(now.0 / 1_000_000)), "{now:?}");
        assert_eq!(probes, 109);
    }

    #[test]
    fn our_own_absence_is_not_the_peers_silence() {
        let mut timer = ProbeTimer::new(Nanos::from_secs(10));
        timer.start(Time(0), PROBE_TIMEOUT);
        assert!(timer.fire(Time(0) + Nanos::from_secs(60)));
        assert!(!timer.has_timed_out());
    }
}
