//! Who is in the group, and the changes that the application has yet to see.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::ops::Range;

use super::member::Member;
use crate::defer::Deferrer;
use crate::{Addr, PeerId};

/// Past this many, the oldest events and former members are forgotten, and no more casualties are
/// named.
const MAX_UNSEEN: usize = 4096;

/// What has happened to a member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// It gets every message from now on.
    Joined,
    /// It has closed its receiver.
    Left,
    /// It was too slow, or was evicted, and has been told.
    Dropped,
    /// It has stopped answering, or has restarted.
    Died,
    /// Multicast does not reach it well enough, so it gets a copy of its own.
    ServedByUnicast,
}

/// A change in a group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// The member's name.
    pub name: String,
    /// Its own port.
    pub addr: Addr,
    /// What has happened.
    pub change: Change,
}

#[derive(Debug)]
pub(super) struct Roster {
    deferrer: Deferrer,
    members: BTreeMap<PeerId, Member>,
    last_id: u16,
    events: VecDeque<Event>,
    /// The members that died or were dropped before they had everything, since the last flush.
    casualties: Vec<String>,
    /// The messages that former members had confirmed, unless they died with them.
    taken_away: VecDeque<Range<u64>>,
}

impl Roster {
    pub fn new(deferrer: Deferrer) -> Self {
        let (members, events, casualties, taken_away) = Default::default();
        Self { deferrer, members, last_id: 0, events, casualties, taken_away }
    }

    pub fn len(&self) -> usize {
        self.members.len()
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn get(&self, peer: PeerId) -> Option<&Member> {
        self.members.get(&peer)
    }

    pub fn get_mut(&mut self, peer: PeerId) -> Option<&mut Member> {
        self.members.get_mut(&peer)
    }

    pub fn members(&self) -> impl ExactSizeIterator<Item = &Member> {
        self.members.values()
    }

    pub fn members_mut(&mut self) -> impl Iterator<Item = &mut Member> {
        self.members.values_mut()
    }

    /// An id that no member has, nor has had lately. Zero stands for nobody.
    pub fn new_id(&mut self) -> u16 {
        loop {
            self.last_id = self.last_id.wrapping_add(1).max(1);
            if self.members().all(|member| member.id() != self.last_id) {
                return self.last_id;
            }
        }
    }

    pub fn add(&mut self, member: Member) {
        record(&mut self.events, &self.deferrer, &member, Change::Joined);
        self.members.insert(member.peer(), member);
    }

    pub fn remove(&mut self, peer: PeerId, change: Change) -> Option<Member> {
        let member = self.members.remove(&peer)?;
        record(&mut self.events, &self.deferrer, &member, change);
        if change != Change::Died {
            push_bounded(&mut self.taken_away, member.messages());
        }
        Some(member)
    }

    /// Removes everyone, without recording events.
    pub fn remove_all(&mut self) -> impl Iterator<Item = Member> + use<> {
        for member in self.members.values() {
            push_bounded(&mut self.taken_away, member.messages());
        }
        mem::take(&mut self.members).into_values()
    }

    /// How many present and former members have confirmed the message with this index.
    pub fn confirmations(&self, index: u64) -> usize {
        let confirmed = self.members().map(Member::messages).chain(self.taken_away.iter().cloned());
        confirmed.filter(|messages| messages.contains(&index)).count()
    }

    /// Lets `change` work on each member, and records what it says has happened.
    pub fn update(&mut self, mut change: impl FnMut(&mut Member) -> Option<Change>) {
        for member in self.members.values_mut() {
            if let Some(change) = change(member) {
                record(&mut self.events, &self.deferrer, member, change);
            }
        }
    }

    pub fn has_event(&self) -> bool {
        !self.events.is_empty()
    }

    pub fn pop_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub fn add_casualty(&mut self, member: &Member) {
        if self.casualties.len() < MAX_UNSEEN {
            self.casualties.push(member.name().to_owned());
        }
    }

    pub fn casualties(&self) -> &[String] {
        &self.casualties
    }

    pub fn take_casualties(&mut self) -> Vec<String> {
        mem::take(&mut self.casualties)
    }
}

fn record(events: &mut VecDeque<Event>, deferrer: &Deferrer, member: &Member, change: Change) {
    let event = Event { name: member.name().to_owned(), addr: member.addr(), change };
    let logged = event.clone();
    deferrer.call(move || tracing::debug!(event = ?logged, "group membership"));
    push_bounded(events, event);
}

fn push_bounded<T>(queue: &mut VecDeque<T>, newest: T) {
    if queue.len() == MAX_UNSEEN {
        queue.pop_front();
    }
    queue.push_back(newest);
}
