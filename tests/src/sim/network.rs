//! Hosts around one switch, and the clock that moves them.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::marker::PhantomData;
use std::ops::{Index, IndexMut};
use std::rc::Rc;
use std::{env, mem};

use fastrand::Rng;
use rcp_core::schedule::{RunQueue, Timers};
use rcp_core::{Addr, Host, Machine, Medium, Multicast, Nanos, Time};

use super::card::{medium_of, set_on};
use super::station::Station;
use super::{Bookkeeping, Cable, Card, Site, Tally, Traffic, Wiring, addr_of, frames, index_of};

/// A machine whose deadline is still due after this many turns in one instant is spinning.
const MAX_WAKES_AT_ONCE: u32 = 8;

/// Names a host whose machine is an `M`. Indexing the network with it gives the machine.
#[derive(Debug)]
pub struct Node<M>(usize, PhantomData<M>);

impl<M> Clone for Node<M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<M> Copy for Node<M> {}

impl<M> Node<M> {
    /// Hosts are numbered from zero, in the order in which they were added.
    pub fn index(self) -> usize {
        self.0
    }

    /// Where the machine is reached.
    pub fn addr(self) -> Addr {
        addr_of(self.0)
    }
}

/// A frame on the network.
#[derive(Clone, Debug)]
pub struct Packet {
    /// Where it claims to come from.
    pub from: Addr,
    /// Where it goes.
    pub to: Addr,
    /// The RCP frame.
    pub bytes: Rc<[u8]>,
}

#[derive(Clone, Copy)]
enum Stop {
    /// It has left by the card of this rank.
    Switch(usize),
    Host(usize),
}

/// Frames in the order of their arrival, and then of their departure.
#[derive(Default)]
struct Underway {
    packets: BTreeMap<(Time, u64), (Stop, Packet)>,
    departures: u64,
}

impl Underway {
    fn add(&mut self, at: Time, stop: Stop, packet: Packet) {
        self.departures += 1;
        self.packets.insert((at, self.departures), (stop, packet));
    }

    fn earliest(&self) -> Time {
        self.packets.first_key_value().map_or(Time::NEVER, |((at, _), _)| *at)
    }
}

/// The simulated network. It keeps the driver's side of the [`Machine`] contract, and panics
/// if a machine does not keep the other.
pub struct Network {
    /// The source of every random choice.
    pub rng: Rng,
    /// The faults so far.
    pub tally: Tally,
    /// When the hosts catch up with their bookkeeping.
    pub bookkeeping: Bookkeeping,
    started: Time,
    now: Time,
    stations: Vec<Station>,
    underway: Underway,
    wakes: Timers<usize>,
    /// The hosts that may have frames to send.
    touched: RunQueue<usize>,
    /// For each host, the time of its last turn and how many it has had at that time.
    last_wakes: Vec<(Time, u32)>,
    cuts: BTreeSet<(usize, usize)>,
    capture: Option<Vec<Packet>>,
    is_traced: bool,
}

impl Network {
    /// An empty network.
    pub fn new(seed: u64) -> Self {
        Self::starting_at(Time(0) + Nanos::from_secs(1), seed)
    }

    /// An empty network whose clock starts at zero, or so that it soon passes a power of two.
    pub fn random(rng: &mut Rng) -> Self {
        let brink = rng.choice([0, 1 << 32, 1_000 << 32, 1 << 63]).unwrap();
        Self::starting_at(Time(brink) - super::random_span(rng, Nanos::from_secs(1)), rng.u64(..))
    }

    /// An empty network whose clock shows `now`.
    pub fn starting_at(now: Time, seed: u64) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            tally: Tally::default(),
            bookkeeping: Bookkeeping::AtOnce,
            started: now,
            now,
            stations: Vec::new(),
            underway: Underway::default(),
            wakes: Timers::default(),
            touched: RunQueue::default(),
            last_wakes: Vec::new(),
            cuts: BTreeSet::new(),
            capture: None,
            is_traced: env::var_os("RCP_SIM_TRACE").is_some(),
        }
    }

    /// The time.
    pub fn now(&self) -> Time {
        self.now
    }

    /// Adds a host with the machine that `make` builds.
    pub fn add<M: Machine + Any>(
        &mut self,
        wiring: impl Into<Wiring>,
        make: impl FnOnce(Site) -> M,
    ) -> Node<M> {
        let node = Node(self.stations.len(), PhantomData);
        self.stations.push(Station::new(node.0, wiring.into()));
        self.last_wakes.push((Time(0), 0));
        self.restart(node, make);
        node
    }

    /// Puts a new machine in the place of the host's present one, if it has any.
    pub fn restart<M: Machine + Any>(&mut self, node: Node<M>, make: impl FnOnce(Site) -> M) {
        let station = &mut self.stations[node.0];
        station.vacate();
        station.machine = Some(Box::new(make(station.site(self.rng.u64(..)))));
        self.touched.push(node.0);
    }

    /// Takes the machine away without a word to its peers.
    pub fn kill<M: Any>(&mut self, node: Node<M>) -> Box<M> {
        self.touched.push(node.0);
        let machine: Box<dyn Any> = self.stations[node.0].vacate().expect("the node is alive");
        machine.downcast().expect("a node keeps its type")
    }

    /// Whether the host has a machine, and is not stopped.
    pub fn is_running<M>(&self, node: Node<M>) -> bool {
        let station = &self.stations[node.0];
        station.machine.is_some() && station.stopped_until <= self.now
    }

    /// Keeps a host from running for a while, as a stop signal would. Its frames wait.
    pub fn stop<M>(&mut self, node: Node<M>, span: Nanos) {
        self.stations[node.0].stopped_until = self.now + span;
        self.touched.push(node.0);
    }

    /// Has a host take the frames for this port, in place of those for the one that it had.
    pub fn set_port<M>(&mut self, node: Node<M>, port: rcp_core::Port) {
        self.stations[node.index()].addr.port = port;
    }

    /// Makes a host a listener of a multicast set.
    pub fn listen<M>(&mut self, node: Node<M>, set: Multicast) {
        self.stations[node.0].listens_to = Some(set);
    }

    /// A host's cable, to change it. The MTU is changed by [`Network::set_mtu`].
    pub fn cable<M>(&mut self, node: Node<M>) -> &mut Cable {
        &mut self.card(node, 0).cable
    }

    /// One of a host's cards, to change it.
    pub fn card<M>(&mut self, node: Node<M>, rank: usize) -> &mut Card {
        &mut self.stations[node.0].cards[rank]
    }

    /// Gives a card new addresses, and tells its host's machine.
    pub fn change_addresses<M>(&mut self, node: Node<M>, rank: usize) {
        self.card(node, rank).change_addresses();
        self.stations[node.0].update_links();
        self.touched.push(node.0);
    }

    /// Changes a host's MTU, and tells its machine.
    pub fn set_mtu<M>(&mut self, node: Node<M>, mtu: usize) {
        self.cable(node).mtu = mtu;
        self.stations[node.0].update_links();
        self.touched.push(node.0);
    }

    /// Drops every frame from one host to another, until [`Network::heal`].
    pub fn cut<A, B>(&mut self, from: Node<A>, to: Node<B>) {
        self.cuts.insert((from.0, to.0));
    }

    /// Ends all partitions.
    pub fn heal(&mut self) {
        self.cuts.clear();
    }

    /// What a host has sent and received.
    pub fn traffic<M>(&self, node: Node<M>) -> Traffic {
        self.stations[node.0].traffic
    }

    /// Returns the frames that machines have sent since the last call. The first starts to record.
    pub fn capture(&mut self) -> Vec<Packet> {
        mem::take(self.capture.get_or_insert_default())
    }

    /// Makes a frame arrive now, past all queues, partitions and faults.
    pub fn inject(&mut self, packet: Packet) {
        for (index, _, packet) in self.copies(&packet) {
            self.underway.add(self.now, Stop::Host(index), packet);
        }
    }

    /// Has another protocol's frame of `len` bytes reach a host's switch port now.
    /// Returns when it arrives, unless the port drops it. The machine never sees it.
    pub fn cross_traffic<M>(&mut self, to: Node<M>, len: usize) -> Option<Time> {
        let Card { cable, downlinks, .. } = &mut self.stations[to.0].cards[0];
        downlinks[0].carry(self.now, len, cable, &mut self.rng)
    }

    /// Runs until a host has had a turn, and returns its index so that its application can act.
    /// Returns `None` once the clock has reached `until`.
    pub fn step(&mut self, until: Time) -> Option<usize> {
        while let Some(index) = self.touched.pop() {
            self.transmit(index);
        }
        loop {
            let (arrival, wake) = (self.underway.earliest(), self.wakes.earliest());
            self.now = self.now.max(arrival.min(wake).min(until));
            if arrival <= self.now
                && let Some((_, (stop, packet))) = self.underway.packets.pop_first()
            {
                self.arrive(stop, packet);
            } else {
                return self.wakes.pop_expired(self.now).inspect(|index| self.wake(*index));
            }
        }
    }

    /// Lets this much time pass, with no application doing anything.
    pub fn run_for(&mut self, span: Nanos) {
        let until = self.now + span;
        while self.step(until).is_some() {}
    }

    /// Runs until `is_done` says so, asking after every turn, and returns how long that took.
    /// Panics if it takes longer than `timeout`.
    #[track_caller]
    pub fn run_until(
        &mut self,
        timeout: Nanos,
        mut is_done: impl FnMut(&mut Self) -> bool,
    ) -> Nanos {
        let (started, mut has_time) = (self.now, true);
        while !is_done(self) {
            assert!(has_time, "still waiting after {timeout:?}");
            has_time = self.step(started + timeout).is_some();
        }
        self.now - started
    }

    /// Prints a line among the frames, if they are being traced.
    pub fn trace(&self, what: std::fmt::Arguments<'_>) {
        if self.is_traced {
            eprintln!("{:>14.3} us  {what}", (self.now - self.started).0 as f64 / 1e3);
        }
    }

    fn wake(&mut self, index: usize) {
        let (at, count) = &mut self.last_wakes[index];
        *count = if mem::replace(at, self.now) == self.now { *count + 1 } else { 1 };
        assert!(*count <= MAX_WAKES_AT_ONCE, "the timer of node {index} spins");
        let mut seen = Vec::new();
        self.stations[index].wake(self.now, self.bookkeeping, |packet| {
            seen.extend(self.is_traced.then(|| frames::describe(&packet.bytes)));
        });
        seen.iter().for_each(|frame| self.trace(format_args!("{index} gets {frame}")));
        self.touched.push(index);
    }

    fn transmit(&mut self, index: usize) {
        let mut seen = Vec::new();
        self.stations[index].transmit(self.now, |packet, card, at| {
            seen.extend(self.is_traced.then(|| packet.clone()));
            self.capture.iter_mut().for_each(|capture| capture.push(packet.clone()));
            self.underway.add(at, Stop::Switch(card), packet);
        });
        for Packet { to, bytes, .. } in seen {
            let (to, frame) = (index_of(to.host), frames::describe(&bytes));
            self.trace(format_args!("{index} sends to {to:?} {frame}"));
        }
        self.wakes.set(index, self.stations[index].wakes_at());
    }

    fn arrive(&mut self, stop: Stop, packet: Packet) {
        match stop {
            Stop::Switch(card) => {
                self.copies(&packet)
                    .into_iter()
                    .for_each(|(to, rank, copy)| self.forward(card, &copy, (to, rank)));
            }
            Stop::Host(index) => {
                let station = &mut self.stations[index];
                self.tally.overflowed += u64::from(!station.enqueue(self.now, packet));
                self.wakes.set(index, station.wakes_at());
            }
        }
    }

    /// Each host and card that a frame is for, with the frame as it arrives there.
    fn copies(&self, packet: &Packet) -> Vec<(usize, usize, Packet)> {
        let (to, lane) = (Host { link_port: 0, ..packet.to.host }, packet.to.host.link_port);
        let medium = medium_of(to);
        let hears = |station: &Station, card: &Card| {
            let is_for = |set| set_on(medium, set) == to;
            let is_broadcast = is_for(Multicast::EVERYONE) && card.host(medium) != packet.from.host;
            card.host(medium) == to
                || is_broadcast
                || (card.cable.hears_multicast && station.listens_to.is_some_and(is_for))
        };
        let hosts = index_of(to).map_or(0..self.stations.len(), |index| index..index + 1);
        let mut copies = Vec::new();
        for (index, station) in hosts.filter_map(|index| Some((index, self.stations.get(index)?))) {
            for (rank, _) in
                station.cards.iter().enumerate().filter(|(_, card)| hears(station, card))
            {
                let from =
                    |link| Addr { host: Host { link, lane, ..packet.from.host }, ..packet.from };
                let copy = |link| (index, rank, Packet { from: from(link), ..packet.clone() });
                copies.extend(station.link_for(rank, to).map(copy));
            }
        }
        copies
    }

    fn forward(&mut self, from_card: usize, packet: &Packet, (to, to_card): (usize, usize)) {
        let from = index_of(packet.from.host).expect("a station has sent it");
        let Card { cable, rail: from_rail, is_plugged: has_left, .. } =
            self.stations[from].cards[from_card];
        let (len, ingress_mtu) = (packet.bytes.len(), cable.port_mtu);
        let Card { cable, downlinks, burst_left, rail, is_plugged, blocks_ip, .. } =
            &mut self.stations[to].cards[to_card];
        let ports = [packet.from, packet.to].map(|it| u64::from(it.host.link_port));
        let downlink =
            Rng::with_seed(ports[0] << 16 | ports[1]).choice(downlinks).expect("a route");
        let is_blocked = *blocks_ip && medium_of(packet.to.host) == Medium::Ip;
        if self.cuts.contains(&(from, to))
            || !has_left
            || !*is_plugged
            || *rail != from_rail
            || is_blocked
        {
            self.tally.cut_off += 1;
        } else if len > ingress_mtu.min(cable.port_mtu).min(cable.mtu) {
            self.tally.too_long += 1;
        } else if let Some(at) = downlink.carry(self.now, len, cable, &mut self.rng) {
            let arrive = |bytes, lateness| {
                self.underway.add(at + lateness, Stop::Host(to), Packet { bytes, ..*packet });
            };
            let bytes = packet.bytes.clone();
            cable.faults.apply(bytes, burst_left, &mut self.rng, &mut self.tally, arrive);
        } else {
            self.tally.overflowed += 1;
        }
    }
}

impl<M: Any> Index<Node<M>> for Network {
    type Output = M;

    fn index(&self, node: Node<M>) -> &M {
        let machine: &dyn Any = self.stations[node.0].machine.as_deref().expect("it is alive");
        machine.downcast_ref().expect("a node keeps its type")
    }
}

impl<M: Any> IndexMut<Node<M>> for Network {
    /// Whatever the application does to the machine, it is polled for frames at the next step.
    fn index_mut(&mut self, node: Node<M>) -> &mut M {
        self.touched.push(node.0);
        let machine = self.stations[node.0].machine.as_deref_mut().expect("it is alive");
        (machine as &mut dyn Any).downcast_mut().expect("a node keeps its type")
    }
}
