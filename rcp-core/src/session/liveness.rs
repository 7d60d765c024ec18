//! What a quiet session does: check on its peer, tidy up, and in the end forget.

use crate::flight::keepalive_interval;
use crate::{Nanos, Time};

/// After this much silence the peer must answer a ping before it is trusted with more data.
const STALE_AFTER: Nanos = Nanos::from_secs(20);
/// Well after the peer has begun to doubt the session, so that no message meets a forgotten one.
const FORGET_AFTER: Nanos = Nanos::from_secs(60);
const TIDY_AFTER: Nanos = Nanos::from_millis(100);

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Chore {
    Ping,
    /// Give back credit and memory.
    Tidy,
    Forget,
}

#[derive(Debug)]
pub(super) struct Liveness {
    keepalive: Nanos,
    forget_after: Nanos,
    last_heard: Option<Time>,
    fresh_until: Time,
    last_asked: Time,
    last_sent: Time,
    tidy_at: Time,
}

impl Liveness {
    pub fn new(now: Time, peer_timeout: Nanos) -> Self {
        Self {
            keepalive: keepalive_interval(peer_timeout),
            forget_after: FORGET_AFTER.max(peer_timeout * 2),
            last_heard: None,
            fresh_until: Time(0),
            last_asked: now,
            last_sent: now,
            tidy_at: Time::NEVER,
        }
    }

    pub fn has_heard(&self) -> bool {
        self.last_heard.is_some()
    }

    /// Whether the peer surely still knows the session, unless it has died.
    #[inline]
    pub fn is_fresh(&self, now: Time) -> bool {
        now < self.fresh_until
    }

    /// A frame has been read, which is at most `age` old.
    pub fn on_heard(&mut self, now: Time, age: Nanos) {
        self.last_heard = Some(now);
        self.fresh_until = self.fresh_until.max(now + STALE_AFTER - age);
    }

    /// Any frame makes the peer trust the session anew, so it must not be forgotten soon after.
    pub fn on_sent(&mut self, now: Time) {
        self.last_sent = now;
    }

    /// A frame that wants an answer has been sent.
    pub fn on_asked(&mut self, now: Time) {
        self.last_asked = now;
    }

    /// Data or credit has moved.
    pub fn on_work(&mut self, now: Time) {
        self.tidy_at = now + TIDY_AFTER;
    }

    /// The next chore of a session that has nothing in flight.
    #[inline]
    pub fn next(&self, needs_peer: bool) -> (Time, Chore) {
        let (at, chore) = match needs_peer {
            true => (self.last_asked + self.keepalive, Chore::Ping),
            false => {
                let quiet_since = self.last_sent.max(self.last_heard.unwrap_or_default());
                (quiet_since + self.forget_after, Chore::Forget)
            }
        };
        if self.tidy_at < at { (self.tidy_at, Chore::Tidy) } else { (at, chore) }
    }

    pub fn on_tidied(&mut self) {
        self.tidy_at = Time::NEVER;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_is_doubted_long_before_it_is_forgotten() {
        let mut liveness = Liveness::new(Time(0), Nanos::from_secs(10));
        assert!(!liveness.is_fresh(Time(0)));
        liveness.on_heard(Time(0), Nanos::ZERO);
        let (forgotten_at, chore) = liveness.next(false);
        assert_eq!(chore, Chore::Forget);
        assert!(liveness.is_fresh(Time(1)) && !liveness.is_fresh(Time(forgotten_at.0 / 2)));
        assert_eq!(liveness.next(true), (Time(625_000_000), Chore::Ping));
    }
}
