//! Clients that have gone while the application may still be answering them.
//!
//! A reply names only an address. It is meant for the instance whose message the application has
//! read last from there, so it must neither open a session to the dead nor reach a successor.

use foldhash::HashMap;

use super::peer::Instance;
use crate::{Addr, Cause, Nanos, PeerId, Time};

/// A send after this long is taken to be meant for whoever has the address.
const LIFETIME: Nanos = Nanos::from_secs(60);
const CAPACITY: usize = 1 << 14;

#[derive(Clone, Copy, Debug)]
pub(super) struct Departure {
    pub id: PeerId,
    pub instance: Instance,
    /// Set while a reply is owed, and the application has not been told that it comes too late.
    pub unreported: Option<Cause>,
    pub at: Time,
}

/// In two generations, so that the oldest can be forgotten without a search.
#[derive(Debug, Default)]
pub(super) struct Departures {
    newer: HashMap<Addr, Departure>,
    older: HashMap<Addr, Departure>,
}

impl Departures {
    pub fn insert(&mut self, addr: Addr, departure: Departure) {
        if self.newer.len() >= CAPACITY / 2 {
            self.older = std::mem::take(&mut self.newer);
        }
        self.older.remove(&addr);
        self.newer.insert(addr, departure);
    }

    pub fn get_mut(&mut self, now: Time, addr: Addr) -> Option<&mut Departure> {
        let departure = self.newer.get_mut(&addr).or_else(|| self.older.get_mut(&addr));
        departure.filter(|it| now - it.at < LIFETIME)
    }

    pub fn remove(&mut self, addr: Addr) {
        self.newer.remove(&addr);
        self.older.remove(&addr);
    }

    /// Frees what has lapsed.
    pub fn shrink(&mut self, now: Time) {
        for generation in [&mut self.newer, &mut self.older] {
            generation.retain(|_, it| now - it.at < LIFETIME);
            generation.shrink_to_fit();
        }
    }
}
