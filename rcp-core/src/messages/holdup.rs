//! Keeping a client that takes no replies from holding up a server's other clients.
//!
//! A full queue makes a send wait. But in a loop that receives and replies, nobody receives
//! meanwhile. So while other peers' messages wait, a reply may overfill its queue up to a reserve.
//! Past that, it is refused once the client has stalled, as a broker does with a slow consumer.

use super::peer::Peer;
use crate::table::Entry;
use crate::{Nanos, PeerId, Time};

/// How long the client must have taken nothing, and the application have received nothing.
const STALL: Nanos = Nanos::from_millis(500);

/// What becomes of a reply that finds even the reserve full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    /// It waits, and the hold-up is to be timed from now.
    StartWaiting,
    Wait,
    Refuse,
}

#[derive(Debug)]
pub(super) struct Holdup {
    /// The peer whose message was read last. What goes to it counts as the reply.
    served: Option<PeerId>,
    /// Since when that reply has kept other peers' messages waiting.
    since: Time,
}

impl Default for Holdup {
    fn default() -> Self {
        Self { served: None, since: Time::NEVER }
    }
}

impl Holdup {
    #[inline(always)]
    pub fn on_read(&mut self, from: PeerId) {
        *self = Self { served: Some(from), since: Time::NEVER };
    }

    pub fn is_serving(&self, id: PeerId) -> bool {
        self.served == Some(id)
    }

    pub fn start(&mut self, now: Time) {
        self.since = now;
    }

    /// It needs no timer, since a peer with a backlog is pinged, and each ping has it asked anew.
    pub fn judge(&self, now: Time, entry: &Entry<Peer>) -> Verdict {
        let last_progress = entry.session().map_or(Time(0), |session| session.last_progress());
        if entry.data().refused_at() > last_progress || now - self.since.max(last_progress) >= STALL
        {
            Verdict::Refuse
        } else if self.since == Time::NEVER {
            Verdict::StartWaiting
        } else {
            Verdict::Wait
        }
    }
}
