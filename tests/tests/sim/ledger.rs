//! The delivery promise, as a record of messages that can be audited.

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use rcp_core::{Addr, Channel, Outcome, Ticket};

/// The messages of one sender to one receiver on one channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Flow {
    pub from: Addr,
    pub to: Addr,
    pub channel: Channel,
}

struct Entry {
    flow: Flow,
    payload: Bytes,
    /// Gone when the sender dies.
    ticket: Option<Ticket>,
    outcome: Outcome,
    /// How many failures the sender had been told of, about this receiver, when it sent this.
    failures_seen: u32,
    /// The life in which the sender was, and the receiver's of which it had last read a message.
    life: u32,
    life_heard: u32,
    is_delivered: bool,
    /// The receiver has closed since, and may have thrown the message away.
    may_be_discarded: bool,
}

#[derive(Default)]
pub struct Ledger {
    entries: Vec<Entry>,
    by_content: HashMap<(Flow, usize, Vec<u8>), usize>,
    last_delivered: HashMap<Flow, usize>,
    failures_seen: HashMap<(Addr, Addr), u32>,
    deaths: HashMap<Addr, u32>,
    lives_heard: HashMap<(Addr, Addr), u32>,
}

fn fingerprint(flow: Flow, payload: &[u8]) -> (Flow, usize, Vec<u8>) {
    (flow, payload.len(), payload[..payload.len().min(16)].to_vec())
}

impl Ledger {
    /// Messages are told apart by their contents, so a flow must not repeat one.
    pub fn has(&self, flow: Flow, payload: &[u8]) -> bool {
        self.by_content.contains_key(&fingerprint(flow, payload))
    }

    pub fn on_sent(&mut self, flow: Flow, payload: Bytes, ticket: Ticket) {
        self.by_content.insert(fingerprint(flow, &payload), self.entries.len());
        self.entries.push(Entry {
            flow,
            payload,
            ticket: Some(ticket),
            outcome: Outcome::Pending,
            failures_seen: *self.failures_seen.entry((flow.from, flow.to)).or_default(),
            life: *self.deaths.entry(flow.from).or_default(),
            life_heard: *self.lives_heard.entry((flow.from, flow.to)).or_default(),
            is_delivered: false,
            may_be_discarded: false,
        });
    }

    pub fn on_delivered(&mut self, flow: Flow, payload: &[u8]) {
        let id = *self.by_content.get(&fingerprint(flow, payload)).expect("somebody sent it");
        let entry = &mut self.entries[id];
        assert!(entry.payload == payload, "message {id} was altered");
        assert!(!entry.is_delivered, "message {id} came twice");
        entry.is_delivered = true;
        self.lives_heard.insert((flow.to, flow.from), entry.life);
        let previous = self.last_delivered.insert(flow, id);
        assert!(flow.channel == Channel::UNORDERED || previous < Some(id), "{id} is out of order");
    }

    pub fn on_failure_seen(&mut self, from: Addr, to: Addr) {
        *self.failures_seen.entry((from, to)).or_default() += 1;
    }

    /// What `to` has not read by now, it may never read.
    pub fn on_discarding(&mut self, to: Addr) {
        let entries = self.entries.iter_mut().filter(|entry| entry.flow.to == to);
        entries.for_each(|entry| entry.may_be_discarded = true);
    }

    pub fn on_death(&mut self, from: Addr) {
        *self.deaths.entry(from).or_default() += 1;
        self.entries.iter_mut().filter(|entry| entry.flow.from == from).for_each(|entry| {
            entry.ticket = None;
            *self.failures_seen.entry((from, entry.flow.to)).or_default() += 1;
        });
    }

    /// Asks a sender about its messages. An answer other than "pending" must never change.
    pub fn update_outcomes(&mut self, from: Addr, outcome_of: impl Fn(&Ticket) -> Outcome) {
        for (id, entry) in self.entries.iter_mut().enumerate() {
            if let Some(ticket) = entry.ticket.as_ref().filter(|_| entry.flow.from == from) {
                let before = std::mem::replace(&mut entry.outcome, outcome_of(ticket));
                assert!(before == Outcome::Pending || before == entry.outcome, "{id} has changed");
            }
        }
    }

    /// Whether no living sender waits for an outcome.
    pub fn is_settled(&self) -> bool {
        self.entries.iter().all(|entry| entry.ticket.is_none() || entry.outcome != Outcome::Pending)
    }

    /// Checks the outcomes against the deliveries, once every failure has been collected.
    pub fn audit(&self, outcomes: &mut BTreeMap<String, u64>) {
        let mut gaps = HashMap::new();
        for (id, entry) in self.entries.iter().enumerate() {
            let Entry { flow, outcome, is_delivered, failures_seen, life_heard, .. } = *entry;
            *outcomes.entry(format!("{outcome:?}")).or_default() += 1;
            match outcome {
                Outcome::Acknowledged => {
                    assert!(is_delivered || entry.may_be_discarded, "{id} is lost: {flow:?}");
                }
                Outcome::Pending => assert!(entry.ticket.is_none(), "{id} hangs: {flow:?}"),
                Outcome::InDoubt | Outcome::NotDelivered => {
                    assert!(outcome == Outcome::InDoubt || !is_delivered, "{id} came after all");
                    let seen_since = self.failures_seen[&(flow.from, flow.to)] > failures_seen;
                    assert!(seen_since, "the failure of {id} was never reported");
                }
            }
            if flow.channel == Channel::UNORDERED {
                continue;
            }
            // A receiver that is heard to have restarted is another peer, and has no gap.
            if is_delivered {
                let gap = gaps.get(&(flow, failures_seen, life_heard));
                assert_eq!(gap, None, "{id} came after a failure that the sender had not seen");
            } else if outcome != Outcome::Acknowledged && !entry.may_be_discarded {
                gaps.insert((flow, failures_seen, life_heard), id);
            }
        }
    }
}
