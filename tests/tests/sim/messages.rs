//! The delivery promise for messages, in scenarios that are drawn from a seed.

use std::collections::{BTreeMap, HashSet};
use std::io::IoSlice;

use fastrand::Rng;
use rcp_core::{Channel, Failure, Machine, Message, MessageEndpoint, Nanos, SendMode};
use rcp_core::{Medium, SendError, Settings};
use rcp_tests::sim::frames::{Header, flag, kind};
use rcp_tests::sim::{
    Bookkeeping, Cable, Network, Node, Tally, chance, for_seeds, keyed, log_uniform,
};
use rcp_tests::sim::{Wiring, open, payload, random_span};

use crate::heap_of;
use crate::ledger::{Flow, Ledger};
use crate::upsets::{Weather, outage, pause};

/// Lengths at which a message starts to be treated differently.
const BRINKS: [usize; 6] = [1, 128, 1464, 12 << 10, (32 << 10) - 192, 256 << 10];

#[derive(Clone, Copy, PartialEq, Eq)]
enum App {
    Reading,
    NotReading,
    Closed,
    Dead,
}

struct Scenario {
    net: Network,
    weather: Weather,
    settings: Settings,
    nodes: Vec<Node<MessageEndpoint>>,
    /// How many each node has.
    cards: Vec<usize>,
    /// The node and rank of each card whose addresses have changed.
    renumbered: HashSet<(usize, usize)>,
    apps: Vec<App>,
    ledger: Ledger,
    /// The session, path and number of each keyed frame so far.
    nonces: HashSet<(u32, u8, u32)>,
}

impl Scenario {
    fn new(rng: &mut Rng, weather: Weather, wire: fn(&mut Rng) -> Wiring) -> Self {
        let mut net = Network::random(rng);
        net.bookkeeping = rng.choice([Bookkeeping::AtOnce, Bookkeeping::AfterAnswering]).unwrap();
        let settings = if chance(rng, 0.3) { keyed() } else { open() };
        let wirings: Vec<_> = (0..rng.usize(2..=4)).map(|_| wire(rng)).collect();
        let cards = wirings.iter().map(|wiring| wiring.cables.len()).collect();
        let nodes = Vec::from_iter(
            wirings.into_iter().map(|it| net.add(it, |site| site.messages(&settings))),
        );
        let apps = vec![App::Reading; nodes.len()];
        net.capture();
        let (renumbered, ledger, nonces) = Default::default();
        let mut this =
            Self { net, weather, settings, nodes, cards, renumbered, apps, ledger, nonces };
        this.nodes.clone().into_iter().for_each(|node| this.look_up_peers(node));
        this
    }

    fn look_up_peers(&mut self, node: Node<MessageEndpoint>) {
        for peer in &self.nodes {
            self.net[node].identify(peer.addr());
        }
    }

    /// Pulls or plugs in a cable, puts a firewall up or down, or changes a card's addresses. The
    /// host keeps a card that works. All but one keep a working card's first addresses, because two
    /// that lose every address the other knows cannot find each other.
    fn disturb_card(&mut self, node: Node<MessageEndpoint>) {
        let cards = self.cards[node.index()];
        let (rank, what) = (self.net.rng.usize(..cards), self.net.rng.u8(..4));
        self.net.trace(format_args!("disturbance {what} of card {rank} of {}", node.index()));
        let is_known = |card| node.index() == 1 || !self.renumbered.contains(&(node.index(), card));
        let mut others = (0..cards).filter(|&other| other != rank && is_known(other));
        let has_spare = others.any(|other| self.net.card(node, other).is_plugged);
        match what {
            0 => self.net.card(node, rank).blocks_ip ^= true,
            1 if rank > 0 && self.net.card(node, 0).is_plugged => {
                self.renumbered.insert((node.index(), rank));
                self.net.change_addresses(node, rank)
            }
            _ => {
                let card = self.net.card(node, rank);
                card.is_plugged = !card.is_plugged || !has_spare;
            }
        }
    }

    fn play(&mut self) {
        for _ in 0..self.net.rng.u32(1..40) {
            let [one, other] = [(); 2].map(|()| *self.net.rng.choice(&self.nodes).unwrap());
            match self.net.rng.u8(..24) {
                _ if self.apps[one.index()] == App::Dead => self.restart(one),
                0 => {
                    let span = outage(&mut self.net, self.weather, one, other);
                    self.send_some(other, one);
                    self.run_for(span);
                    self.net.heal();
                }
                1 | 2 => self.toggle_reading(one),
                3 if self.weather == Weather::Deadly => self.kill(one),
                4 if self.weather == Weather::Deadly => self.restart(one),
                5 if self.weather == Weather::Deadly => self.close(one),
                6..12 => [(one, other), (other, one)].into_iter().for_each(|(from, to)| {
                    self.send_some(from, to);
                }),
                _ => self.send_some(one, other),
            }
            if self.cards[one.index()] > 1 && self.net.rng.bool() {
                let span = random_span(&mut self.net.rng, Nanos::from_millis(5));
                self.run_for(span);
                self.disturb_card(one);
            }
            let span = pause(&mut self.net.rng);
            self.run_for(span);
            self.update_outcomes(one);
        }
    }

    fn send_some(&mut self, from: Node<MessageEndpoint>, to: Node<MessageEndpoint>) {
        // A port reaches itself through memory, which has one path.
        let has_several = self.cards.iter().any(|cards| *cards > 1);
        if !self.net.is_running(from) || (has_several && from.index() == to.index()) {
            return;
        }
        for _ in 0..=log_uniform(&mut self.net.rng, 12) {
            self.send(from, to);
        }
        self.net[from].uncork();
    }

    fn send(&mut self, from: Node<MessageEndpoint>, to: Node<MessageEndpoint>) {
        let rng = &mut self.net.rng;
        let channels = [0, 0, 1, 255].map(Channel::ordered);
        let channel = channels.get(rng.usize(..5)).copied().unwrap_or(Channel::UNORDERED);
        let len = match rng.u8(..100) {
            0 => rng.usize(..400_000),
            1..5 => rng.choice(BRINKS).unwrap() + rng.usize(..3) - 1,
            _ => log_uniform(rng, 40_000) as usize,
        };
        let (flow, bytes) = (Flow { from: from.addr(), to: to.addr(), channel }, payload(rng, len));
        if self.ledger.has(flow, &bytes) {
            return;
        }
        let (start, end) = bytes.split_at(rng.usize(..=len));
        let parts = [IoSlice::new(start), IoSlice::new(end)];
        let forms = [Message::Slice(&bytes), Message::Parts(&parts), bytes.clone().into()];
        let message = rng.choice(forms).unwrap();
        let mode = rng.choice([SendMode::Cork, SendMode::Now, SendMode::AckNow]).unwrap();
        let sent = self.net[from].send(flow.to, channel, &message, mode);
        let (sender, receiver) = (from.index(), to.index());
        self.net.trace(format_args!("{sender} to {receiver}, {channel:?}, {len} bytes: {sent:?}"));
        match sent {
            Ok(_) => {
                let ticket = self.net[from].ticket(flow.to, channel).unwrap();
                self.ledger.on_sent(flow, bytes.clone(), ticket);
                if self.apps[receiver] == App::Closed {
                    self.ledger.on_discarding(flow.to);
                }
            }
            Err(SendError::Failed(failure)) => self.on_failure(from, failure),
            Err(SendError::Full) => assert!(!self.net[from].has_room(flow.to, channel)),
            Err(error) => assert!(error == SendError::Closed && self.apps[sender] == App::Closed),
        }
    }

    fn on_failure(&mut self, at: Node<MessageEndpoint>, failure: Failure) {
        assert_eq!(self.weather, Weather::Deadly, "node {}: {failure:?}", at.index());
        self.ledger.on_failure_seen(at.addr(), failure.peer);
    }

    fn toggle_reading(&mut self, node: Node<MessageEndpoint>) {
        let app = &mut self.apps[node.index()];
        *app = match *app {
            App::Reading => App::NotReading,
            App::NotReading => App::Reading,
            other => other,
        };
        if *app == App::Reading {
            self.read(node);
        }
    }

    fn read(&mut self, node: Node<MessageEndpoint>) {
        let to = node.addr();
        while let Some(((), _)) = self.net[node].receive(|body, from, channel| {
            self.ledger.on_delivered(Flow { from, to, channel }, &body);
        }) {}
    }

    fn close(&mut self, node: Node<MessageEndpoint>) {
        self.net.trace(format_args!("{} closes", node.index()));
        self.read(node);
        self.ledger.on_discarding(node.addr());
        self.apps[node.index()] = App::Closed;
        self.net[node].close();
        if chance(&mut self.net.rng, 0.3) {
            self.net[node].abandon();
        }
    }

    /// What the library held counts as delivered, so it is read first.
    fn kill(&mut self, node: Node<MessageEndpoint>) {
        self.net.trace(format_args!("{} dies", node.index()));
        self.read(node);
        self.update_outcomes(node);
        self.ledger.on_death(node.addr());
        self.apps[node.index()] = App::Dead;
        self.net.kill(node);
    }

    fn restart(&mut self, node: Node<MessageEndpoint>) {
        if self.apps[node.index()] != App::Dead {
            self.kill(node);
        }
        self.net.restart(node, |site| site.messages(&self.settings));
        self.look_up_peers(node);
        self.apps[node.index()] = App::Reading;
    }

    fn update_outcomes(&mut self, node: Node<MessageEndpoint>) {
        if self.apps[node.index()] != App::Dead {
            self.ledger.update_outcomes(node.addr(), |ticket| self.net[node].outcome(ticket));
        }
    }

    fn run_for(&mut self, span: Nanos) {
        let until = self.net.now() + span;
        while let Some(index) = self.net.step(until) {
            if self.apps[index] == App::Reading {
                self.read(self.nodes[index]);
            }
        }
        for header in self.net.capture().iter().map(|packet| Header::of(&packet.bytes)) {
            let is_sealed = header.kind >= kind::SESSION && header.flags & flag::KEYED != 0;
            let nonce = (header.session, header.kind, header.number);
            assert!(!is_sealed || self.nonces.insert(nonce), "a nonce is used twice: {header:?}");
        }
    }

    /// Lets everything come to an end, and checks that it has.
    fn finish(mut self, outcomes: &mut BTreeMap<String, u64>) -> Tally {
        let mut living = self.nodes.clone();
        living.retain(|node| self.apps[node.index()] != App::Dead);
        for &node in &living {
            if self.apps[node.index()] == App::NotReading {
                self.toggle_reading(node);
            }
        }
        for _ in 0..30 {
            if !self.ledger.is_settled() {
                self.run_for(Nanos::from_secs(2));
                living.iter().for_each(|node| self.update_outcomes(*node));
            }
        }
        assert!(self.ledger.is_settled(), "a message is still pending after a minute");
        self.run_for(Nanos::from_secs(200));
        for &node in &living {
            self.update_outcomes(node);
            while let Some(failure) = self.net[node].take_failure() {
                self.on_failure(node, failure);
            }
        }
        self.ledger.audit(outcomes);
        for node in living {
            let endpoint = self.net.kill(node);
            assert_eq!(endpoint.flows().count(), 0, "a session is never forgotten");
            if self.apps[node.index()] == App::Closed {
                assert!(endpoint.is_finished(), "a close hangs");
            } else {
                let kept = heap_of(endpoint);
                assert!(kept < 48 << 10, "an idle endpoint keeps {kept} bytes");
            }
        }
        self.net.tally
    }
}

fn one_path(rng: &mut Rng) -> Wiring {
    Cable::random(rng).into()
}

/// Up to three cards of unlike delay and rate, for raw frames and most often UDP too.
fn several_paths(rng: &mut Rng) -> Wiring {
    let cables = (0..rng.usize(1..=3)).map(|_| Cable::random(rng)).collect();
    let media = [Medium::Ethernet].into_iter().chain(chance(rng, 0.8).then_some(Medium::Ip));
    Wiring { cables, media: media.collect() }
}

fn explore(seeds: u64, weather: Weather, wire: fn(&mut Rng) -> Wiring) -> BTreeMap<String, u64> {
    let (mut tally, mut outcomes) = (Tally::default(), BTreeMap::new());
    for_seeds(seeds, |rng| {
        let mut scenario = Scenario::new(rng, weather, wire);
        scenario.play();
        tally += scenario.finish(&mut outcomes);
    });
    tally.assert_all_happened();
    outcomes
}

#[test]
fn link_faults_and_short_outages_go_unnoticed() {
    let outcomes = explore(1000, Weather::Rough, one_path);
    assert!(outcomes.keys().eq(["Acknowledged"]), "{outcomes:?}");
}

#[test]
fn outcomes_are_true_through_deaths_restarts_closes_and_long_outages() {
    let outcomes = explore(1500, Weather::Deadly, one_path);
    assert!(outcomes.contains_key("InDoubt") && outcomes.contains_key("NotDelivered"));
}

#[test]
fn paths_that_fail_flap_and_return_go_unnoticed() {
    let outcomes = explore(1000, Weather::Rough, several_paths);
    assert!(outcomes.keys().eq(["Acknowledged"]), "{outcomes:?}");
}

#[test]
fn outcomes_are_true_when_peers_die_among_such_paths() {
    let outcomes = explore(1000, Weather::Deadly, several_paths);
    assert!(outcomes.contains_key("InDoubt") && outcomes.contains_key("NotDelivered"));
}
