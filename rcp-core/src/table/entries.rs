//! The entries of a session table, found by id, by address or by the session id on a frame.

use std::cell::Cell;
use std::hash::Hash;

use foldhash::HashMap;
use slab::Slab;

use super::entry::{Entry, PeerId};
use crate::session::Session;
use crate::wire::SessionId;
use crate::{Addr, Port};

#[derive(Debug, Default)]
pub(crate) struct Entries<T> {
    slab: Slab<Box<Entry<T>>>,
    /// The one entry for each address that has not ended.
    by_addr: HashMap<Addr, usize>,
    by_local_id: HashMap<SessionId, usize>,
    /// Of entries that share one of these two keys, the newest is found.
    by_peer_id: HashMap<(Port, SessionId), usize>,
    by_alias: HashMap<Addr, usize>,
    /// The place that was found last. Most frames and messages concern the same peer as the one
    /// before, which is quicker to check than to look up.
    last_found: Cell<usize>,
    generation: u64,
}

impl<T> Entries<T> {
    pub fn len(&self) -> usize {
        self.slab.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry<T>> {
        self.slab.iter().map(|(_, entry)| &**entry)
    }

    /// The entry with this id, unless it has been removed.
    #[inline]
    pub fn get(&self, id: PeerId) -> Option<&Entry<T>> {
        self.at(id.place()).filter(|entry| entry.id() == id)
    }

    #[inline]
    pub fn get_mut(&mut self, id: PeerId) -> Option<&mut Entry<T>> {
        self.at_mut(id.place()).filter(|entry| entry.id() == id)
    }

    /// The entry for this address that has not ended.
    #[inline(always)]
    pub fn find(&self, addr: &Addr) -> Option<&Entry<T>> {
        let last = self.at(self.last_found.get());
        if last.is_some_and(|entry| entry.is_at(addr)) { last } else { self.look_up_addr(*addr) }
    }

    #[inline(always)]
    pub(super) fn find_mut(&mut self, addr: &Addr) -> Option<&mut Entry<T>> {
        if !self.at(self.last_found.get()).is_some_and(|entry| entry.is_at(addr)) {
            self.look_up_addr(*addr)?;
        }
        self.at_mut(self.last_found.get())
    }

    /// The entry whose session or handshake has this id at this end.
    #[inline(always)]
    pub fn find_by_local_id(&self, id: SessionId) -> Option<&Entry<T>> {
        let last = self.at(self.last_found.get());
        last.filter(|entry| entry.session().is_some_and(|session| session.local_id() == id))
            .or_else(|| self.look_up_local_id(id))
    }

    /// The entry whose session has this id at this port of its peer.
    pub fn find_by_peer_id(&self, port: Port, id: SessionId) -> Option<&Entry<T>> {
        self.at(*self.by_peer_id.get(&(port, id))?)
    }

    /// The entry for this address, or else that of a peer which has said that it is there too.
    pub fn find_by_alias(&self, addr: &Addr) -> Option<&Entry<T>> {
        self.find(addr).or_else(|| self.at(*self.by_alias.get(addr)?))
    }

    /// Whichever entry has this place now.
    #[inline]
    pub(super) fn at(&self, place: usize) -> Option<&Entry<T>> {
        self.slab.get(place).map(Box::as_ref)
    }

    #[inline]
    pub(super) fn at_mut(&mut self, place: usize) -> Option<&mut Entry<T>> {
        self.slab.get_mut(place).map(Box::as_mut)
    }

    /// Adds an entry for an address that has none but ended ones.
    pub(super) fn insert(&mut self, make: impl FnOnce(PeerId) -> Entry<T>) -> PeerId {
        self.generation += 1;
        let id = PeerId::new(self.slab.vacant_key(), self.generation);
        self.slab.insert(Box::new(make(id)));
        self.change_state(id, |_| {});
        id
    }

    /// Lets `change` move an entry on in its life cycle, and updates the indexes.
    pub(super) fn change_state(&mut self, id: PeerId, change: impl FnOnce(&mut Entry<T>)) {
        let entry = self.slab.get_mut(id.place());
        let Some(entry) = entry.filter(|entry| entry.id() == id && entry.ending().is_none()) else {
            return;
        };
        entry.local_ids().for_each(|local_id| _ = self.by_local_id.remove(&local_id));
        let (port, place) = (entry.addr().port, id.place());
        if let Some(session) = entry.session() {
            remove_own(&mut self.by_peer_id, &(port, session.peer_id()), place);
            session.aliases().iter().for_each(|alias| remove_own(&mut self.by_alias, alias, place));
        }
        change(entry);
        let port = entry.addr().port;
        self.by_peer_id.extend(entry.session().map(|session| ((port, session.peer_id()), place)));
        let aliases = entry.session().into_iter().flat_map(Session::aliases);
        self.by_alias
            .extend(aliases.filter(|it| **it != entry.addr()).map(|alias| (*alias, place)));
        self.by_local_id.extend(entry.local_ids().map(|local_id| (local_id, id.place())));
        match entry.ending() {
            None => self.by_addr.insert(entry.addr(), id.place()),
            Some(_) => self.by_addr.remove(&entry.addr()),
        };
    }

    /// An authentic frame has come from another port of the peer's host, to which it has moved.
    #[cold]
    pub(super) fn follow(&mut self, id: PeerId, port: Port) {
        let Some(old) = self.get(id).map(Entry::addr) else { return };
        if !self.by_addr.contains_key(&Addr { port, ..old }) {
            self.by_addr.remove(&old);
            self.change_state(id, |entry| entry.follow(port));
        }
    }

    /// Removes an entry that has ended.
    pub(super) fn remove(&mut self, id: PeerId) -> Box<Entry<T>> {
        self.slab.remove(id.place())
    }

    #[inline(never)]
    fn look_up_addr(&self, addr: Addr) -> Option<&Entry<T>> {
        self.last_found.set(*self.by_addr.get(&addr)?);
        self.at(self.last_found.get())
    }

    #[inline(never)]
    fn look_up_local_id(&self, id: SessionId) -> Option<&Entry<T>> {
        self.last_found.set(*self.by_local_id.get(&id)?);
        self.at(self.last_found.get())
    }
}

fn remove_own<K: Eq + Hash>(index: &mut HashMap<K, usize>, key: &K, place: usize) {
    if index.get(key) == Some(&place) {
        index.remove(key);
    }
}
