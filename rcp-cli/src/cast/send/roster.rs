//! Who is expected, who has come, and how each is doing.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use rcp_sys::answers_to;

use crate::addresses::host_of;
use crate::cast::doomed::Doomed;
use crate::cast::protocol::Digest;
use crate::host_list::HostList;

/// The least time that ready receivers wait for one that is still looking through its files.
const MIN_PLANNING_WAIT: Duration = Duration::from_secs(2);
const MAX_NAME_CHARS: usize = 255;

/// Who a transfer is for.
#[derive(Clone, Debug)]
pub enum Recipients {
    Named(Vec<String>),
    /// The first so many to come.
    Any(usize),
}

impl Recipients {
    pub fn of(hosts: &HostList) -> Self {
        Self::Named(hosts.names().map(str::to_owned).collect())
    }

    pub fn names(&self) -> &[String] {
        match self {
            Self::Named(names) => names,
            Self::Any(_) => &[],
        }
    }

    pub fn size(&self) -> usize {
        match self {
            Self::Named(names) => names.len(),
            Self::Any(count) => *count,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReceiverState {
    Absent,
    /// It is finding out what it lacks.
    Planning,
    /// A pipe's length is not known.
    Receiving {
        received: u64,
        wanted: Option<u64>,
    },
    Done {
        remarks: Vec<String>,
    },
    Failed(String),
}

/// A receiver, as it introduced itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub name: String,
    /// Its address without the port.
    pub host: String,
    pub ips: Vec<IpAddr>,
    pub destination: Digest,
}

/// One expected receiver.
#[derive(Clone, Debug)]
pub struct Slot {
    pub name: String,
    pub state: ReceiverState,
    /// Why a receiver for this slot was refused. Another on the same node may still connect.
    pub refusal: Option<String>,
    /// In a dry run, what it would delete.
    pub doomed: Doomed,
    /// The address that the name stands for, on links that have such.
    host: Option<String>,
    identity: Option<Identity>,
    generation: u32,
}

/// A slot and its generation. The key becomes invalid when the receiver restarts and reconnects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotKey {
    pub slot: usize,
    generation: u32,
}

#[derive(Debug)]
pub struct Roster {
    slots: Vec<Slot>,
    by_name: bool,
    deadline: Instant,
    gathered_at: Option<Instant>,
    first_ready_at: Option<Instant>,
}

impl Roster {
    /// Absent receivers are waited for until `deadline`.
    pub fn new(recipients: Recipients, deadline: Instant) -> Self {
        let by_name = matches!(recipients, Recipients::Named(_));
        let names = match recipients {
            Recipients::Named(names) => names,
            Recipients::Any(count) => {
                (1..=count).map(|at| format!("receiver {at} of {count}")).collect()
            }
        };
        let slot = |name| Slot {
            name,
            state: ReceiverState::Absent,
            refusal: None,
            doomed: Doomed::default(),
            host: None,
            identity: None,
            generation: 0,
        };
        let slots = names.into_iter().map(slot).collect();
        Self { slots, by_name, deadline, gathered_at: None, first_ready_at: None }
    }

    pub fn slots(&self) -> &[Slot] {
        &self.slots
    }

    /// Gives this slot to the receiver that connects from `host`, whatever its name.
    pub fn set_host(&mut self, slot: usize, host: String) {
        self.slots[slot].host = Some(host);
    }

    /// Gives a receiver its slot, or the reason for refusing it.
    pub fn admit(&mut self, mut identity: Identity) -> Result<SlotKey, String> {
        identity.name = identity.name.chars().take(MAX_NAME_CHARS).collect();
        let at = self.slot_for(&identity)?;
        let slot = &mut self.slots[at];
        match (&slot.identity, &slot.state) {
            (Some(earlier), _) if earlier.host != identity.host => {
                let clash = format!(
                    "{} and {} both claim the name {}; give one of them another --name",
                    earlier.host, identity.host, slot.name
                );
                // Nobody can tell which of the two was meant.
                slot.state = ReceiverState::Failed(clash.clone());
                slot.generation += 1;
                return Err(clash);
            }
            (_, ReceiverState::Done { .. }) => {
                return Err("this node has the data already".to_owned());
            }
            (Some(earlier), ReceiverState::Planning | ReceiverState::Receiving { .. })
                if *earlier != identity =>
            {
                return Err("another receiver on this node is taking the transfer".to_owned());
            }
            _ => {}
        }
        if !self.by_name {
            slot.name.clone_from(&identity.name);
        }
        (slot.state, slot.identity) = (ReceiverState::Planning, Some(identity));
        slot.generation += 1;
        Ok(SlotKey { slot: at, generation: slot.generation })
    }

    /// Records why a receiver is refused, in the slot that it would have had.
    pub fn refuse(&mut self, identity: &Identity, reason: String) {
        if let Ok(at) = self.slot_for(identity) {
            self.slots[at].refusal = Some(reason);
        }
    }

    /// Whether its slot cannot be found by name alone, so that the listed hosts must be resolved.
    pub fn needs_addresses_for(&self, identity: &Identity) -> bool {
        self.by_name
            && !self.slots.iter().any(|slot| slot.name.eq_ignore_ascii_case(&identity.name))
    }

    fn slot_for(&self, identity: &Identity) -> Result<usize, String> {
        let find = |test: &dyn Fn(&Slot) -> bool| self.slots.iter().position(test);
        if self.by_name {
            // Many hosts can be called `a`, so `a.east` goes by its address if that is known.
            let is_ip = |host: &str| host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
            let differs_by_domain = |slot: &Slot| {
                let is_known =
                    slot.host.as_ref().is_some_and(|it| is_ip(it) == is_ip(&identity.host));
                answers_to(&identity.name, &slot.name)
                    || !is_known && answers_to(&slot.name, &identity.name)
            };
            find(&|slot| slot.name.eq_ignore_ascii_case(&identity.name))
                .or_else(|| find(&|slot| slot.host.as_ref() == Some(&identity.host)))
                .or_else(|| {
                    find(&|slot| {
                        identity.ips.iter().any(|ip| slot.host == Some(host_of((*ip, 0).into())))
                    })
                })
                .or_else(|| find(&differs_by_domain))
                .ok_or_else(|| format!("{} is not on its list", identity.name))
        } else {
            find(&|slot| slot.identity.as_ref() == Some(identity))
                .or_else(|| find(&|slot| slot.state == ReceiverState::Absent))
                .ok_or_else(|| "it has all the receivers that it asked for".to_owned())
        }
    }

    pub fn is_valid(&self, slot_key: SlotKey) -> bool {
        let slot = &self.slots[slot_key.slot];
        slot.generation == slot_key.generation && slot.is_busy()
    }

    /// Sets a receiver's state, unless its key is no longer valid.
    pub fn update(&mut self, slot_key: SlotKey, state: ReceiverState) {
        if self.is_valid(slot_key) {
            self.slots[slot_key.slot].state = state;
        }
    }

    pub fn set_doomed(&mut self, slot_key: SlotKey, doomed: Doomed) {
        if self.is_valid(slot_key) {
            self.slots[slot_key.slot].doomed = doomed;
        }
    }

    pub fn wait_until(&mut self, deadline: Instant) {
        self.deadline = deadline;
    }

    pub fn is_overdue(&self, now: Instant) -> bool {
        now >= self.deadline
    }

    /// Records that a receiver will never connect. It has no effect on one that has connected.
    pub fn give_up_on(&mut self, slot: usize, reason: String) {
        if self.slots[slot].state == ReceiverState::Absent {
            self.slots[slot].state = ReceiverState::Failed(reason);
        }
    }

    /// Whether the pass should start. Receivers that are still planning are waited for about as
    /// long again as the quickest took, or without limit while fewer than `needed` are ready.
    pub fn should_start(&mut self, now: Instant, needed: usize) -> bool {
        if self.count(|state| *state == ReceiverState::Absent) > 0 && !self.is_overdue(now) {
            return false;
        }
        let gathered_at = *self.gathered_at.get_or_insert(now);
        if self.count(|state| *state == ReceiverState::Planning) == 0 {
            return true;
        }
        if self.count(|state| matches!(state, ReceiverState::Receiving { .. })) < needed {
            return false;
        }
        let first_ready_at = *self.first_ready_at.get_or_insert(now);
        now >= first_ready_at + MIN_PLANNING_WAIT.max(first_ready_at - gathered_at)
    }

    /// How many have come and have no result yet.
    pub fn busy(&self) -> usize {
        self.slots.iter().filter(|slot| slot.is_busy()).count()
    }

    pub fn count(&self, test: impl Fn(&ReceiverState) -> bool) -> usize {
        self.slots.iter().filter(|slot| test(&slot.state)).count()
    }

    /// The receiver with the most still to come, with what it has and what it wants.
    pub fn slowest(&self) -> Option<(&str, u64, Option<u64>)> {
        let receiving = self.slots.iter().filter_map(|slot| match slot.state {
            ReceiverState::Receiving { received, wanted } => Some((&*slot.name, received, wanted)),
            _ => None,
        });
        receiving.max_by_key(|&(_, received, wanted)| {
            wanted.unwrap_or(u64::MAX).saturating_sub(received)
        })
    }
}

impl Slot {
    pub fn is_busy(&self) -> bool {
        matches!(self.state, ReceiverState::Planning | ReceiverState::Receiving { .. })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const READY: ReceiverState = ReceiverState::Receiving { received: 0, wanted: Some(1) };
    const SECOND: Duration = Duration::from_secs(1);

    fn identity(name: &str, host: &str, destination: u8) -> Identity {
        Identity {
            name: name.into(),
            host: host.into(),
            ips: Vec::new(),
            destination: [destination; 32],
        }
    }

    fn named(names: &[&str], deadline: Instant) -> Roster {
        Roster::new(Recipients::Named(names.iter().map(|&name| name.into()).collect()), deadline)
    }

    #[test]
    fn a_receiver_is_known_by_name_short_name_or_address() {
        let mut roster = named(&["a", "b", "10.0.0.3"], Instant::now());
        roster.set_host(2, "10.0.0.3".into());
        assert_eq!(roster.admit(identity("c", "10.0.0.3", 0)).unwrap().slot, 2);
        assert_eq!(roster.admit(identity("b.cluster", "10.0.0.2", 0)).unwrap().slot, 1);
        assert_eq!(roster.admit(identity("A", "10.0.0.1", 0)).unwrap().slot, 0);
        assert!(
            roster.admit(identity("d", "10.0.0.4", 0)).unwrap_err().contains("not on its list")
        );
    }

    #[test]
    fn a_short_name_takes_the_slot_of_its_full_name_and_another_domain_does_not() {
        let mut roster = named(&["a.east"], Instant::now());
        assert!(roster.admit(identity("a.west", "x", 0)).is_err());
        assert!(roster.admit(identity("a", "x", 0)).is_ok());
    }

    #[test]
    fn namesakes_in_different_domains_are_told_apart_by_their_addresses() {
        let mut roster = named(&["a.east", "a.west"], Instant::now());
        roster.set_host(0, "10.0.0.1".into());
        roster.set_host(1, "10.0.1.1".into());
        assert!(
            roster.admit(identity("a", "10.0.2.1", 0)).unwrap_err().contains("not on its list")
        );
        assert_eq!(roster.admit(identity("a", "10.0.1.1", 0)).unwrap().slot, 1);
        assert_eq!(roster.admit(identity("a", "10.0.0.1", 0)).unwrap().slot, 0);
    }

    #[test]
    fn a_restarted_receiver_gets_its_slot_back_and_the_old_one_is_ignored() {
        let mut roster = Roster::new(Recipients::Any(1), Instant::now());
        let old = roster.admit(identity("a", "x", 0)).unwrap();
        assert!(roster.admit(identity("a", "x", 1)).is_err());
        let new = roster.admit(identity("a", "x", 0)).unwrap();
        roster.update(new, READY);
        roster.update(old, ReceiverState::Failed("timed out".into()));
        assert_eq!(roster.slots()[0].state, READY);
    }

    #[test]
    fn a_name_that_two_hosts_claim_is_never_reported_as_served() {
        let mut roster = named(&["a"], Instant::now());
        let first = roster.admit(identity("a", "x", 0)).unwrap();
        assert!(roster.admit(identity("a", "y", 0)).unwrap_err().contains("x and y both claim"));
        roster.update(first, ReceiverState::Done { remarks: Vec::new() });
        assert!(matches!(roster.slots()[0].state, ReceiverState::Failed(_)));
    }

    #[test]
    fn the_absent_are_awaited_until_the_deadline_and_the_failed_not_at_all() {
        let now = Instant::now();
        let mut roster = named(&["a", "b"], now + 30 * SECOND);
        let slot_key = roster.admit(identity("a", "x", 0)).unwrap();
        roster.update(slot_key, READY);
        assert!(!roster.should_start(now + 29 * SECOND, 1));
        assert!(roster.should_start(now + 30 * SECOND, 1));
        roster.give_up_on(1, "no route".into());
        assert!(roster.should_start(now, 1));
    }

    #[test]
    fn a_slow_planner_is_awaited_for_a_while_or_until_it_is_ready_if_it_is_needed() {
        let now = Instant::now();
        let mut roster = named(&["a", "b"], now + 30 * SECOND);
        let quick = roster.admit(identity("a", "x", 0)).unwrap();
        roster.admit(identity("b", "y", 0)).unwrap();
        assert!(!roster.should_start(now, 1));
        roster.update(quick, READY);
        assert!(!roster.should_start(now + 10 * SECOND, 1));
        assert!(!roster.should_start(now + 19 * SECOND, 1));
        assert!(roster.should_start(now + 20 * SECOND, 1));
        assert!(!roster.should_start(now + 900 * SECOND, 2));
    }
}
