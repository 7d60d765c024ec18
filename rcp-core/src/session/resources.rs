//! What the sessions of one port share.

use super::idle_timer::IdleTimer;
use crate::receive::{CreditBudget, RendezvousQueue};
use crate::{Counters, LinkProfile, Pool, Time};

#[derive(Debug)]
pub(crate) struct Resources {
    /// Listed by [`LinkId`](crate::LinkId).
    pub links: Vec<LinkProfile>,
    pub pool: Pool,
    /// Says when the pool should be trimmed.
    pub idle_timer: IdleTimer,
    pub credit: CreditBudget,
    pub rendezvous: RendezvousQueue,
    /// No hello is broadcast before then.
    pub next_broadcast: Time,
    pub counters: Counters,
}
