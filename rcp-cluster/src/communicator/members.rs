//! The ranks of a communicator, as peers of its endpoint.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::network::{Network, Slot};
use crate::endpoint::{Engine, Name, PeerId};
use crate::{Error, Result};

pub(super) struct Members {
    pub network: Arc<Network>,
    pub rank: usize,
    /// Keeps its messages apart from other communicators'.
    pub context: u64,
    pub hosts: usize,
    peers: Vec<PeerId>,
    ranks: HashMap<PeerId, usize>,
}

impl Members {
    pub fn new(network: Arc<Network>, names: &[Name], context: u64) -> Result<Self> {
        let rank = names.iter().position(|name| *name == network.name());
        let rank =
            rank.ok_or_else(|| Error::Invalid("this process is not among the names".into()))?;
        let peers: Vec<_> =
            names.iter().map(|it| network.endpoint.lock().insert(it)).collect::<Result<_>>()?;
        let ranks: HashMap<_, _> = peers.iter().copied().zip(0..).collect();
        if ranks.len() < peers.len() {
            return Err(Error::Invalid("two ranks have the same name".into()));
        }
        let host = |name: &Name| name.address().rsplit_once(':').map(|(host, _)| host.to_owned());
        let hosts = HashSet::from_iter(names.iter().map(host)).len();
        Ok(Self { network, rank, context, hosts, peers, ranks })
    }

    pub fn size(&self) -> usize {
        self.peers.len()
    }

    #[inline]
    pub fn peer(&self, rank: usize) -> Result<PeerId> {
        let missing = || Error::Invalid(format!("there is no rank {rank} among {}", self.size()));
        self.peers.get(rank).copied().ok_or_else(missing)
    }

    pub fn rank_of(&self, peer: PeerId) -> Option<usize> {
        self.ranks.get(&peer).copied()
    }

    /// Fails if any member is known to have died.
    #[inline]
    pub fn check(&self, engine: &Engine<Slot>) -> Result<()> {
        let mut deaths = engine.deaths().iter().map(|death| self.explain(death.clone()));
        deaths.find(|it| matches!(it, Error::Lost { rank: Some(_), .. })).map_or(Ok(()), Err)
    }

    /// Gives a lost peer its rank.
    pub fn explain(&self, error: Error) -> Error {
        match error {
            Error::Lost { peer, cause, .. } => {
                Error::Lost { peer, rank: self.rank_of(peer), cause }
            }
            error => error,
        }
    }
}
