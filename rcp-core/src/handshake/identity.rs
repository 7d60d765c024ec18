//! Under which of its addresses the application knows a peer.

use foldhash::HashSet;

use super::Offer;
use crate::session::Session;
use crate::table::{Client, Entry, SessionTable};
use crate::{Addr, Host};

const CAPACITY: usize = 1 << 16;

/// The addresses that the application has looked up, and so expects its peers to have.
#[derive(Debug, Default)]
pub(crate) struct Identities(HashSet<Addr>);

impl Identities {
    /// The address that the peer at `addr` already has here, or else will get.
    pub fn identify<C: Client>(&mut self, addr: Addr, table: &SessionTable<C>) -> Addr {
        let known = table.entries().find_by_alias(&addr).map_or(addr, Entry::addr);
        if self.0.len() >= CAPACITY {
            self.0.clear();
        }
        self.0.insert(known);
        known
    }

    /// The address for the initiator of a session: one that is in use for it, or else the one that
    /// is of the kind by which it has called this end.
    pub fn of_initiator<C: Client>(
        &self,
        offer: &Offer,
        session: &Session,
        table: &SessionTable<C>,
    ) -> Addr {
        let (links, aliases) = (table.links(), session.aliases());
        let source = offer.peer.host.canonical(links);
        // Behind a translator, only the link's port tells hosts apart.
        let source = if aliases.is_empty() { source } else { Host { link_port: 0, ..source } };
        let all = [Addr { host: source, ..offer.peer }].into_iter().chain(aliases.iter().copied());
        let is_like_call = |addr: &Addr| {
            session
                .called()
                .is_some_and(|called| called.is_on(links[addr.host.link.index()].medium))
        };
        let usual = all.clone().find(is_like_call).unwrap_or(Addr { host: source, ..offer.peer });
        // A peer that calls two of this end's addresses has two sessions, and needs a name for each.
        let stays = |old: &Session| {
            // A hello cannot tell of a session whose handshake has overlapped its own.
            let overlaps = table.now() < old.handshakes_overlap_until();
            let is_other_call = offer.is_further
                || (overlaps && old.called().is_some_and(|it| Some(it) != session.called()));
            old.is_confirmed() && old.peer_instance() == session.peer_instance() && is_other_call
        };
        let preference = |addr: &Addr| match table.entries().find(addr) {
            Some(entry) if entry.session().is_some_and(stays) => Preference::Taken,
            Some(_) => Preference::InUse,
            None if self.0.contains(addr) => Preference::Expected,
            None => Preference::Free,
        };
        [usual].into_iter().chain(all).min_by_key(preference).unwrap_or(usual)
    }
}

/// How well an address suits a peer, the best first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Preference {
    InUse,
    Expected,
    Free,
    Taken,
}
