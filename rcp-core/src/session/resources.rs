//! What the sessions of one port share.

use crate::receive::{CreditBudget, RendezvousQueue};
use crate::{Counters, Pool};

#[derive(Debug)]
pub(crate) struct Resources {
    pub pool: Pool,
    pub credit: CreditBudget,
    pub rendezvous: RendezvousQueue,
    pub counters: Counters,
}
