//! Each member gets each message exactly once, or an error, in scenarios drawn from a seed.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use fastrand::Rng;
use rcp_core::group::{Change, Interruption, Next, Origin, Receiver, Sender, Slow};
use rcp_core::{Addr, Channel, Machine, Message, Nanos, SendError, SendMode, Settings};
use rcp_tests::sim::{Cable, Network, Node, Tally, chance, for_seeds, keyed, log_uniform};
use rcp_tests::sim::{open, payload};

use crate::upsets::{Weather, outage, pause};

/// What one sender has sent between its start and its end.
#[derive(Default)]
struct Life {
    messages: Vec<(Bytes, Channel)>,
    /// For each member, how many messages had been sent when it last joined.
    joined_at: BTreeMap<Addr, usize>,
}

struct Source {
    node: Node<Sender>,
    slow: Slow,
    is_alive: bool,
    lives: Vec<Life>,
}

/// What a member has read of one life since its last error.
struct Run {
    life: usize,
    indices: BTreeSet<usize>,
    last_ordered: Option<usize>,
}

struct Member {
    node: Node<Receiver>,
    is_alive: bool,
    is_reading: bool,
    runs: BTreeMap<Addr, Run>,
    seen: BTreeSet<(Addr, usize, usize)>,
}

impl Member {
    fn new(node: Node<Receiver>) -> Self {
        let (runs, seen) = Default::default();
        Self { node, is_alive: true, is_reading: true, runs, seen }
    }

    fn on_message(&mut self, body: &[u8], origin: Origin, source: &Source) {
        let index = origin.index as usize;
        let has_sent_it = |life: &Life| life.messages.get(index).is_some_and(|(it, _)| it == body);
        let life = source.lives.iter().rposition(has_sent_it).expect("it is what was sent");
        assert!(self.seen.insert((origin.sender, life, index)), "message {index} came twice");
        if self.runs.get(&origin.sender).is_some_and(|run| run.life != life) {
            self.end_run_without_error(source);
        }
        let new_run = Run { life, indices: BTreeSet::new(), last_ordered: None };
        let run = self.runs.entry(origin.sender).or_insert(new_run);
        run.indices.insert(index);
        let messages = &source.lives[life].messages;
        let is_ordered = |index: &usize| messages[*index].1 != Channel::UNORDERED;
        if is_ordered(&index)
            && let Some(last) = run.last_ordered.replace(index)
        {
            assert_eq!((last + 1..=index).find(is_ordered), Some(index), "a gap after {last}");
        }
    }

    /// No error has come, so nothing may be missing from the first message to the sender's last.
    fn end_run_without_error(&mut self, source: &Source) {
        let Some(Run { life, indices, .. }) = self.runs.remove(&source.node.addr()) else { return };
        let Life { messages, joined_at } = &source.lives[life];
        let first = joined_at[&self.node.addr()].min(*indices.first().unwrap());
        let missing = (first..messages.len()).find(|index| !indices.contains(index));
        assert_eq!(missing, None, "member {} has a silent gap", self.node.index());
    }
}

struct Scenario<'a> {
    net: Network,
    weather: Weather,
    settings: Settings,
    sources: Vec<Source>,
    members: Vec<Member>,
    /// How often each kind of event and error has been seen, over all seeds.
    happenings: &'a mut BTreeMap<String, u64>,
}

impl<'a> Scenario<'a> {
    fn new(rng: &mut Rng, weather: Weather, happenings: &'a mut BTreeMap<String, u64>) -> Self {
        let mut net = Network::random(rng);
        let settings = if chance(rng, 0.15) { keyed() } else { open() };
        let sources = Vec::from_iter((0..rng.choice([1, 1, 2, 3]).unwrap()).map(|_| {
            let may_drop = weather == Weather::Deadly && rng.bool();
            let slow = if may_drop { Slow::Drop(log_uniform(rng, 1 << 20)) } else { Slow::Wait };
            let node = net.sender(Cable::random(rng), slow, &settings);
            Source { node, slow, is_alive: true, lives: vec![Life::default()] }
        }));
        let mut scenario =
            Self { net, weather, settings, sources, members: Vec::new(), happenings };
        (0..rng.u8(1..4)).for_each(|_| scenario.add_member());
        scenario
    }

    fn add_member(&mut self) {
        let rng = &mut self.net.rng;
        let cable = Cable { hears_multicast: chance(rng, 0.85), ..Cable::random(rng) };
        self.members.push(Member::new(self.net.member(cable, &self.settings)));
    }

    fn act(&mut self) {
        let rng = &mut self.net.rng;
        let (s, m) = (rng.usize(..self.sources.len()), rng.usize(..self.members.len()));
        let (source, member, action) = (&mut self.sources[s], &mut self.members[m], rng.u8(..32));
        let (sender, receiver) = (source.node, member.node);
        self.net.trace(format_args!("action {action} of {s} or {}", receiver.index()));
        let is_deadly = self.weather == Weather::Deadly;
        match action {
            0 if member.is_alive && source.is_alive => {
                let span = match self.net.rng.bool() {
                    true => outage(&mut self.net, self.weather, receiver, sender),
                    false => outage(&mut self.net, self.weather, sender, receiver),
                };
                self.send_some(s);
                self.run_for(span);
                self.net.heal();
            }
            1 => self.add_member(),
            2 => member.is_reading = !member.is_reading,
            3 if member.is_alive => {
                self.net[receiver].close();
                member.is_alive = false;
            }
            4 => self.net.cable(receiver).hears_multicast ^= true,
            5 if source.is_alive => _ = self.net[sender].start_flush(),
            6 if is_deadly && member.is_alive => {
                self.net.kill(receiver);
                member.is_alive = false;
            }
            7 if is_deadly => {
                self.net.restart(receiver, |site| site.member(&self.settings));
                *member = Member::new(receiver);
            }
            8 if is_deadly && source.is_alive => {
                self.net.kill(sender);
                source.is_alive = false;
            }
            9 if is_deadly && source.is_alive => {
                self.net[sender].close();
                source.is_alive = false;
            }
            10..14 if !source.is_alive => {
                self.net.restart(sender, |site| site.sender(source.slow, &self.settings));
                source.is_alive = true;
                source.lives.push(Life::default());
            }
            14 if is_deadly && source.is_alive => self.net[sender].evict(receiver.addr()),
            _ => self.send_some(s),
        }
    }

    fn send_some(&mut self, s: usize) {
        let Source { node, lives, is_alive, .. } = &mut self.sources[s];
        if !*is_alive || !self.net.is_running(*node) {
            return;
        }
        // Messages are told from those of the sender's earlier lives by their contents.
        let shortest = if lives.len() > 1 { 8 } else { 0 };
        let messages = &mut lives.last_mut().unwrap().messages;
        for _ in 0..=log_uniform(&mut self.net.rng, 12) {
            let rng = &mut self.net.rng;
            let longest = if chance(rng, 0.2) { 300_000 } else { 20_000 };
            let len = shortest + log_uniform(rng, longest) as usize;
            let bytes = payload(rng, len);
            let channel = if chance(rng, 0.2) { Channel::UNORDERED } else { Channel::DEFAULT };
            let message = if rng.bool() { Message::Slice(&bytes) } else { bytes.clone().into() };
            let mode = rng.choice([SendMode::Cork, SendMode::Now]).unwrap();
            match self.net[*node].send(channel, &message, mode) {
                Ok((index, _)) => assert_eq!(index, messages.len() as u64),
                Err(SendError::Full) => break,
                Err(error) => panic!("{error:?}"),
            }
            messages.push((bytes, channel));
        }
        self.net[*node].uncork();
    }

    fn run_for(&mut self, span: Nanos) {
        let until = self.net.now() + span;
        (0..self.sources.len() + self.members.len()).for_each(|index| self.take_turn(index));
        while let Some(index) = self.net.step(until) {
            self.take_turn(index);
        }
    }

    fn take_turn(&mut self, index: usize) {
        (0..self.sources.len()).for_each(|s| self.take_events(s));
        if let Some(m) = index.checked_sub(self.sources.len()) {
            self.read(m);
        }
    }

    fn take_events(&mut self, s: usize) {
        let Source { node, lives, is_alive, .. } = &mut self.sources[s];
        while *is_alive && self.net[*node].has_event() {
            let (event, life) = (self.net[*node].poll_event().unwrap(), lives.last_mut().unwrap());
            self.net.trace(format_args!("{s} sees {event:?}"));
            *self.happenings.entry(format!("{:?}", event.change)).or_default() += 1;
            if event.change == Change::Joined {
                life.joined_at.insert(event.addr, life.messages.len());
            }
        }
    }

    fn read(&mut self, m: usize) {
        let member = &mut self.members[m];
        let node = member.node;
        while let Some(next) =
            (member.is_alive && member.is_reading).then(|| self.net[node].peek()).flatten()
        {
            let Next::Interruption(interruption) = next else {
                self.net[node].receive(|body, origin| {
                    let source = self.sources.iter().find(|it| it.node.addr() == origin.sender);
                    member.on_message(&body, origin, source.unwrap());
                });
                continue;
            };
            assert_eq!(self.weather, Weather::Deadly, "{}: {interruption:?}", node.index());
            let (Interruption::Dropped(sender) | Interruption::Lost(sender, _)) = interruption;
            if let Interruption::Lost(_, cause) = interruption {
                assert_ne!(cause, rcp_core::Cause::Violation);
                *self.happenings.entry("Lost".into()).or_default() += 1;
            }
            member.runs.remove(&sender);
            self.net[node].skip_interruption();
            self.net[node].rejoin();
        }
    }

    /// Lets the group come to rest, and checks that everyone who lives has everything.
    fn finish(mut self) -> Tally {
        self.members.iter_mut().for_each(|member| member.is_reading = true);
        self.run_for(Nanos::from_secs(30));
        let living = Vec::from_iter((0..self.sources.len()).filter(|s| self.sources[*s].is_alive));
        for &s in &living {
            self.send_some(s);
            let sender = self.sources[s].node;
            let (mark, deadline) =
                (self.net[sender].start_flush(), self.net.now() + Nanos::from_secs(30));
            while !self.net[sender].is_flushed(mark) {
                assert!(self.net.now() < deadline, "the flush of {s} hangs");
                self.run_for(Nanos::from_millis(1));
            }
            self.take_events(s);
            let present = Vec::from_iter(self.net[sender].members().map(|member| member.addr));
            for member in self.members.iter().filter(|member| member.is_alive) {
                let (addr, lives) = (member.node.addr(), &self.sources[s].lives);
                let may_be_dropped = self.sources[s].slow != Slow::Wait;
                assert!(present.contains(&addr) || may_be_dropped, "{addr:?} has not joined {s}");
                let (life, Life { messages, joined_at }) = (lives.len() - 1, lives.last().unwrap());
                let has = |index| member.seen.contains(&(sender.addr(), life, index));
                assert!(!present.contains(&addr) || (joined_at[&addr]..messages.len()).all(has));
            }
            self.net[sender].close();
        }
        self.run_for(Nanos::from_secs(15));
        assert!(living.iter().all(|s| self.net[self.sources[*s].node].is_finished()));
        for member in self.members.iter_mut().filter(|member| member.is_alive) {
            assert_eq!(self.net[member.node].senders().count(), 0, "an end went unnoticed");
            self.sources.iter().for_each(|source| member.end_run_without_error(source));
        }
        self.net.tally
    }
}

fn explore(seeds: u64, weather: Weather) -> BTreeMap<String, u64> {
    let (mut tally, mut happenings) = (Tally::default(), BTreeMap::new());
    for_seeds(seeds, |rng| {
        let mut scenario = Scenario::new(rng, weather, &mut happenings);
        for _ in 0..rng.u32(1..30) {
            let span = pause(rng).min(Nanos::from_secs(12));
            scenario.run_for(span);
            scenario.act();
        }
        tally += scenario.finish();
    });
    tally.assert_all_happened();
    happenings
}

#[test]
fn members_get_everything_through_link_faults_joins_and_leaves() {
    let happenings = explore(600, Weather::Rough);
    assert!(happenings.contains_key("Left") && happenings.contains_key("ServedByUnicast"));
}

#[test]
fn no_gap_is_silent_through_deaths_restarts_closes_and_drops() {
    let happenings = explore(600, Weather::Deadly);
    assert!(["Died", "Dropped", "Lost"].iter().all(|what| happenings.contains_key(*what)));
}

#[test]
fn a_member_that_has_yet_to_hear_of_its_eviction_does_not_read_past_what_went_to_nobody() {
    let mut net = Network::new(1);
    let sender = net.sender(Cable::default(), Slow::Wait, &open());
    let send = |net: &mut Network| {
        net[sender].send(Channel::DEFAULT, &b"tick".into(), SendMode::Now).unwrap();
        net.run_for(Nanos::from_millis(1));
    };
    let evicted = net.member(Cable::default(), &open());
    net.run_for(Nanos::from_millis(10));
    send(&mut net);

    net.cut(sender, evicted);
    net[sender].evict(evicted.addr());
    send(&mut net);
    let newcomer = net.member(Cable::default(), &open());
    net.run_for(Nanos::from_millis(200));
    net.heal();
    send(&mut net);
    net.run_for(Nanos::from_secs(1));

    let mut read = |member: Node<Receiver>| {
        let next = || net[member].receive(|_, origin| origin.index);
        Vec::from_iter(std::iter::from_fn(next).map(|(index, _)| index))
    };
    assert_eq!((read(evicted), read(newcomer)), (vec![0], vec![2]));
    assert_eq!(net[evicted].peek(), Some(Next::Interruption(Interruption::Dropped(sender.addr()))));
}
