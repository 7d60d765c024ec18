//! Probing for one host until the expected reply has come.

use rcp_core::{Addr, Host, echo};

use super::probe::Probe;
use super::reply::{Reply, Sought};
use crate::link::LinkSettings;

/// After the expected reply, so many more rounds look for other hosts with the same name.
const CONFIRMATIONS: u32 = 2;
const MAX_REPLIES_PER_HOST: usize = 64;

/// The probes that are out for one host, and what has come back.
pub(super) struct Search<'a> {
    sought: &'a Sought,
    probes: Vec<Probe>,
    pub(super) replies: Vec<Reply>,
    confirmations: u32,
}

impl<'a> Search<'a> {
    pub(super) fn new(sought: &'a Sought, probes: Vec<Probe>) -> Self {
        Self { sought, probes, replies: Vec::new(), confirmations: 0 }
    }

    pub(super) fn is_open(&self) -> bool {
        self.confirmations < CONFIRMATIONS && !self.probes.is_empty()
    }

    pub(super) fn next_round(&mut self) -> &[Probe] {
        let is_expected = |reply: &Reply| {
            reply.mismatch.is_none()
                && self.sought.is_source_of(reply)
                && self.sought.is_bound_by(reply)
        };
        let was_open = self.is_open();
        self.confirmations += u32::from(self.replies.iter().any(is_expected));
        if was_open { &self.probes } else { &[] }
    }

    pub(super) fn note(&mut self, reply: &echo::Reply, seen_from: Host, settings: &LinkSettings) {
        let mut answered = self
            .probes
            .iter()
            .filter_map(|probe| Some((*probe, probe.source_of(reply, seen_from)?)));
        let Some((answered_probe, host)) = answered.next() else { return };
        let &echo::Reply { name, port, version, max_frame, mismatch, .. } = reply;
        let addr = settings.show(Addr { host, port });
        let is_known =
            self.replies.iter().any(|known| (known.addr, known.mismatch) == (addr, mismatch));
        if !is_known && self.replies.len() < MAX_REPLIES_PER_HOST {
            self.replies.push(Reply {
                addr,
                version,
                max_frame,
                mismatch,
                host,
                name,
                answered_probe,
            });
        }
    }
}
