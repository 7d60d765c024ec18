//! Carries out the rendezvous queue's decisions in the sessions that they concern.

use super::entries::Entries;
use super::scheduler::Scheduler;
use crate::Time;
use crate::receive::{Decision, Progress};
use crate::session::Resources;

/// Clears the waiting requests that there is now room for.
pub(super) fn clear_waiting<T>(
    now: Time,
    entries: &mut Entries<T>,
    scheduler: &mut Scheduler,
    Resources { rendezvous, pool, .. }: &mut Resources,
) {
    rendezvous.review(now, |rendezvous, request| {
        let entry = entries.at_mut(request.peer).expect("requests end with their session");
        let session = entry.session_mut().expect("requests end with their session");
        let decision = rendezvous.decide(request.len, session.reassembly_mut().usage(request));
        if decision == Decision::Clear {
            session.clear_to_send(now, request, pool);
            scheduler.wake(entry);
        }
        decision
    });
}

/// Takes the room back from the senders that do not use it.
pub(super) fn revoke_stalled<T>(
    now: Time,
    entries: &mut Entries<T>,
    scheduler: &mut Scheduler,
    Resources { rendezvous, pool, .. }: &mut Resources,
) {
    rendezvous.check_for_stalls(|place| {
        let Some(entry) = entries.at_mut(place) else { return Progress::Finished };
        let progress = entry.session_mut().map(|it| it.revoke_if_stalled(now, pool));
        if let Some(Progress::Revoked(bytes)) = progress {
            let peer = entry.addr();
            pool.deferrer().call(move || tracing::debug!(?peer, bytes, "a sender has stalled"));
            scheduler.wake(entry);
        }
        progress.unwrap_or(Progress::Finished)
    });
}
