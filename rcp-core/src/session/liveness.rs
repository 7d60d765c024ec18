//! What a quiet session does: send keepalives, give back memory, and in the end time out.

use crate::flight::keepalive_interval;
use crate::path::Load;
use crate::wire::Control;
use crate::{Nanos, Time};

/// After this much silence the peer must answer a ping before it is trusted with more data.
const STALE_AFTER: Nanos = Nanos::from_secs(20);
/// Well after the peer has begun to doubt the session, so that no message meets a forgotten one.
const FORGET_AFTER: Nanos = Nanos::from_secs(60);
const SHRINK_AFTER: Nanos = Nanos::from_millis(100);

/// Whether a quiet session pings its peer, to notice its death, or is forgotten in the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Keepalive {
    On,
    Off,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum IdleAction {
    Ping,
    /// Give back credit and memory.
    Shrink,
    Forget,
}

#[derive(Debug)]
pub(super) struct Liveness {
    keepalive: Nanos,
    forget_after: Nanos,
    last_heard: Option<Time>,
    fresh_until: Time,
    last_ack_eliciting: Time,
    last_sent: Time,
    last_progress: Time,
    shrink_at: Time,
}

impl Liveness {
    pub fn new(now: Time, peer_timeout: Nanos) -> Self {
        Self {
            keepalive: keepalive_interval(peer_timeout),
            forget_after: FORGET_AFTER.max(peer_timeout * 2),
            last_heard: None,
            fresh_until: Time(0),
            last_ack_eliciting: now,
            last_sent: now,
            last_progress: now,
            shrink_at: Time::NEVER,
        }
    }

    pub fn has_heard(&self) -> bool {
        self.last_heard.is_some()
    }

    /// When new data was last sent or offered.
    pub fn last_progress(&self) -> Time {
        self.last_progress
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
    #[inline]
    pub fn on_sent(&mut self, now: Time, load: Option<Load>) {
        self.last_sent = now;
        if let Some(load) = load {
            self.last_ack_eliciting = now;
            if load.extent().is_some() {
                self.on_activity(now);
            }
            if matches!(load, Load::Data(_) | Load::Control(Control::RequestToSend(..))) {
                self.last_progress = now;
            }
        }
    }

    /// Data or credit has moved.
    pub fn on_activity(&mut self, now: Time) {
        self.shrink_at = now + SHRINK_AFTER;
    }

    /// The next action of a session that has nothing in flight.
    #[inline]
    pub fn next(&self, keepalive: Keepalive) -> (Time, IdleAction) {
        let (at, action) = match keepalive {
            Keepalive::On => (self.last_ack_eliciting + self.keepalive, IdleAction::Ping),
            Keepalive::Off => {
                let quiet_since = self.last_sent.max(self.last_heard.unwrap_or_default());
                (quiet_since + self.forget_after, IdleAction::Forget)
            }
        };
        if self.shrink_at < at { (self.shrink_at, IdleAction::Shrink) } else { (at, action) }
    }

    pub fn on_shrunk(&mut self) {
        self.shrink_at = Time::NEVER;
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
        let (forgotten_at, action) = liveness.next(Keepalive::Off);
        assert_eq!(action, IdleAction::Forget);
        assert!(liveness.is_fresh(Time(1)) && !liveness.is_fresh(Time(forgotten_at.0 / 2)));
        assert_eq!(liveness.next(Keepalive::On), (Time(625_000_000), IdleAction::Ping));
    }
}
