//! The look-ups that are under way, and a cache of what earlier ones have found.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::lookup::{Lookup, LookupError, Request};
use crate::query::{Question, Topic};
use crate::{Batch, ClusterKey, Frame, Host, Time};

const MAX_CACHED_NAMES: usize = 1 << 16;

/// Names one look-up of a [`Resolver`]. It is never used for another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LookupId(u64);

/// Looks names up. The driver offers it each frame for an owned port before that port's machine,
/// and polls it after a start, after a frame that it has taken, and at its deadline.
#[derive(Debug, Default)]
pub struct Resolver {
    last_id: LookupId,
    pending: BTreeMap<LookupId, Lookup>,
    results: BTreeMap<LookupId, Result<Host, LookupError>>,
    /// An entry serves only sockets with the key that its answer was checked against.
    cache: HashMap<Topic, (Host, Option<ClusterKey>)>,
}

impl Resolver {
    /// Begins a look-up, which is finished at once if the name is cached.
    /// It is kept until [`Resolver::remove`].
    pub fn start(&mut self, now: Time, request: &Request<'_>) -> LookupId {
        self.last_id.0 += 1;
        let lookup = Lookup::new(now, request);
        match lookup.topics().iter().find_map(|topic| self.cache.get(topic)) {
            Some((host, key)) if key.as_ref() == request.key => {
                self.results.insert(self.last_id, Ok(*host));
            }
            _ => _ = self.pending.insert(self.last_id, lookup),
        }
        self.last_id
    }

    /// Returns whether the frame answers a look-up. If so, it is for nobody else.
    #[inline]
    pub fn handle_frame(&mut self, host: Host, frame: &Frame<'_>) -> bool {
        Question::answered_by(frame).is_some_and(|question| {
            self.pending.values_mut().any(|lookup| lookup.on_answer(host, question, frame))
        })
    }

    /// Adds the queries that are due to the links' batches. Returns whether a look-up has finished.
    pub fn poll_transmit(&mut self, now: Time, batches: &mut [Batch]) -> bool {
        let before = self.pending.len();
        self.pending.retain(|id, lookup| {
            let Some(result) = lookup.poll(now, batches) else { return true };
            if let Ok(host) = result {
                if self.cache.len() >= MAX_CACHED_NAMES {
                    self.cache.clear();
                }
                self.cache.insert(lookup.answered_topic(), (host, lookup.key().cloned()));
            }
            self.results.insert(*id, result);
            false
        });
        self.pending.len() < before
    }

    /// When to call [`Resolver::poll_transmit`].
    #[inline]
    pub fn deadline(&self) -> Time {
        self.pending.values().map(Lookup::deadline).min().unwrap_or(Time::NEVER)
    }

    /// What a look-up has found, once it has finished.
    pub fn result(&self, id: LookupId) -> Option<Result<Host, LookupError>> {
        self.results.get(&id).copied()
    }

    /// Forgets a look-up, and stops it if it is still under way.
    pub fn remove(&mut self, id: LookupId) {
        self.pending.remove(&id);
        self.results.remove(&id);
    }

    /// A host has stopped answering, so its names may have moved.
    pub fn forget_host(&mut self, host: Host) {
        self.cache.retain(|_, (cached, _)| *cached != host);
    }
}
