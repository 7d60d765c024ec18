//! Letting long messages in, and taking the room back from those that do not come.

use super::{Commons, Endpoint, PeerId};
use crate::receive::{Decision, STALL};

impl Endpoint {
    pub(super) fn admit_waiting(&mut self) {
        let Commons { admissions, pool, .. } = &mut self.commons;
        admissions.review(self.now, |admissions, request| {
            let peer = &mut self.peers[request.peer.0];
            let decision = admissions.decide(request.len, peer.standing(request));
            if decision == Decision::Admit
                && let Some(admission) = peer.reassembly.admit(request.channel, request.chunk, pool)
                && let Some(session) = &mut peer.session
            {
                session.send_admission(admission);
                peer.last_progress = self.now;
                self.ready[peer.addr.host.link.index()].push(request.peer);
            }
            decision
        });
    }

    pub(super) fn revoke_stalled(&mut self) {
        let admissions = &mut self.commons.admissions;
        admissions.on_stall_check();
        for (index, peer) in &mut self.peers {
            let has_stalled =
                peer.reassembly.filling_bytes() > 0 && self.now - peer.last_progress >= STALL;
            let Some(session) = peer.session.as_mut().filter(|_| has_stalled) else { continue };
            tracing::debug!(peer = ?peer.addr, "revoking stalled admissions");
            admissions.release(peer.reassembly.revoke(|notice| session.send_admission(notice)));
            admissions.demote(PeerId(index));
            self.ready[peer.addr.host.link.index()].push(PeerId(index));
        }
    }
}
