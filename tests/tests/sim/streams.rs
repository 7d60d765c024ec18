//! Streams, in scenarios that are drawn from a seed: what is read is what was written, and only
//! a finish reads as the end.

use std::io::IoSlice;

use bytes::Bytes;
use fastrand::Rng;
use rcp_core::{Machine, Nanos, Role, SendError, SendMode, Settings, StreamEndpoint, StreamId};
use rcp_tests::sim::{
    Bookkeeping, Cable, Network, Node, Tally, chance, for_seeds, keyed, log_uniform,
};
use rcp_tests::sim::{open, payload};

use crate::upsets::{Weather, outage, pause};

/// One end of a connection, and its application.
struct End {
    node: Node<StreamEndpoint>,
    id: Option<StreamId>,
    /// All that it may ever write.
    source: Bytes,
    /// How much of that it wants written by now, and how much is.
    wanted: usize,
    written: usize,
    wants_to_finish: bool,
    has_finished: bool,
    is_reading: bool,
    read: usize,
    /// Whether reading has ended, and if so whether with a finish.
    ended_cleanly: Option<bool>,
}

impl End {
    fn new(node: Node<StreamEndpoint>, id: Option<StreamId>, rng: &mut Rng) -> Self {
        Self {
            node,
            id,
            source: payload(rng, 8 << 20),
            wanted: 0,
            written: 0,
            wants_to_finish: false,
            has_finished: false,
            is_reading: true,
            read: 0,
            ended_cleanly: None,
        }
    }

    fn write(&mut self, net: &mut Network) {
        let Some(id) = self.id else { return };
        while self.written < self.wanted {
            let mode = net.rng.choice([SendMode::Cork, SendMode::Now]).unwrap();
            let parts = [IoSlice::new(&self.source[self.written..self.wanted])];
            match net[self.node].write(id, &parts, mode) {
                Ok((len, _)) => self.written += len,
                Err(SendError::Full) => break,
                Err(_) => self.wanted = self.written,
            }
        }
        if self.wants_to_finish && self.written == self.wanted && !self.has_finished {
            net[self.node].finish(id);
            self.has_finished = true;
        }
        net[self.node].uncork();
    }

    fn read(&mut self, net: &mut Network, writer: &Self) {
        let Some(id) = self.id.filter(|_| self.is_reading) else { return };
        while self.ended_cleanly.is_none() {
            match net[self.node].peek(id) {
                Ok(None) => return,
                Ok(Some([])) => {
                    assert!(writer.has_finished && self.read == writer.written, "a false end");
                    self.ended_cleanly = Some(true);
                }
                Ok(Some(_)) => {
                    let mut buffer = vec![0; 1 + log_uniform(&mut net.rng, 50_000) as usize];
                    let (len, _) = net[self.node].read(id, &mut buffer[..]);
                    let expected = &writer.source[self.read..writer.written];
                    assert!(len > 0 && expected.starts_with(&buffer[..len]), "wrong bytes");
                    self.read += len;
                }
                Err(cause) => {
                    net.trace(format_args!("{} reads {cause:?}", self.node.index()));
                    self.ended_cleanly = Some(false);
                }
            }
        }
    }
}

/// A listener, and a client that connects to it several times from one port.
struct Scenario {
    net: Network,
    weather: Weather,
    settings: Settings,
    nodes: [Node<StreamEndpoint>; 2],
}

impl Scenario {
    const ROLES: [Role; 2] = [Role::Connector, Role::Listener];

    fn new(rng: &mut Rng, weather: Weather) -> Self {
        let mut net = Network::random(rng);
        net.bookkeeping = rng.choice([Bookkeeping::AtOnce, Bookkeeping::AfterAnswering]).unwrap();
        let settings = if chance(rng, 0.3) { keyed() } else { open() };
        let nodes = Self::ROLES
            .map(|role| net.add(Cable::random(rng), |site| site.streams(role, &settings)));
        Self { net, weather, settings, nodes }
    }

    /// Returns how many of the two directions were read to their finish.
    fn converse(&mut self) -> usize {
        let [client, server] = self.nodes;
        self.net.trace(format_args!("a new connection"));
        let id = self.connect();
        let mut ends = [(client, Some(id)), (server, self.accept_live(id))]
            .map(|(node, id)| End::new(node, id, &mut self.net.rng));
        for _ in 0..self.net.rng.u32(..20) {
            self.act(&mut ends);
            let span = pause(&mut self.net.rng);
            self.run_for(span, &mut ends);
        }
        ends.iter_mut().for_each(|end| (end.wants_to_finish, end.is_reading) = (true, true));
        let is_over = |end: &End| end.id.is_none() || end.ended_cleanly.is_some();
        let deadline = self.net.now() + Nanos::from_secs(60);
        while !ends.iter().all(is_over) {
            assert!(self.net.now() < deadline, "a reader hangs");
            self.run_for(Nanos::from_millis(5), &mut ends);
        }
        for end in &ends {
            end.id.into_iter().for_each(|id| self.net[end.node].release(id));
        }
        let span = pause(&mut self.net.rng);
        self.net.run_for(span);
        ends.iter().filter(|end| end.ended_cleanly == Some(true)).count()
    }

    /// The session that an earlier stream has left may have ended unseen.
    fn connect(&mut self) -> StreamId {
        let [client, server] = self.nodes;
        for _ in 0..3 {
            let id = self.net.connect(client, server);
            self.net.run_until(Nanos::from_secs(60), |net| net[client].is_open(id) != Ok(false));
            if self.net[client].is_open(id).is_ok() {
                return id;
            }
            self.net[client].release(id);
        }
        panic!("no stream opens");
    }

    /// The other end of an open stream, which may still be on its way.
    fn accept_live(&mut self, id: StreamId) -> Option<StreamId> {
        let [client, server] = self.nodes;
        self.net.run_until(Nanos::from_secs(60), |net| {
            net[server].can_accept() || net[client].has_ended(id)
        });
        self.net[server].accept()
    }

    fn act(&mut self, ends: &mut [End; 2]) {
        let (side, is_deadly) = (self.net.rng.usize(..2), self.weather == Weather::Deadly);
        let (end, action) = (&mut ends[side], self.net.rng.u8(..30));
        self.net.trace(format_args!("{side} takes action {action}"));
        match (action, end.id) {
            (0 | 1, _) => {
                let span = outage(&mut self.net, self.weather, end.node, self.nodes[1 - side]);
                self.run_for(span, ends);
                self.net.heal();
            }
            (2..5, _) => end.is_reading = !end.is_reading,
            (5, _) => end.wants_to_finish = true,
            (6, Some(id)) if is_deadly => self.net[end.node].reset(id),
            (7, Some(id)) if is_deadly => {
                self.net[end.node].release(id);
                end.id = None;
            }
            (8, _) if is_deadly => {
                self.net.restart(end.node, |site| site.streams(Self::ROLES[side], &self.settings));
                end.id = None;
            }
            _ if end.wants_to_finish => {}
            _ => end.wanted += log_uniform(&mut self.net.rng, 300_000) as usize,
        }
    }

    fn run_for(&mut self, span: Nanos, [client, server]: &mut [End; 2]) {
        let until = self.net.now() + span;
        let mut turns = vec![0, 1];
        while let Some(side) = turns.pop().or_else(|| self.net.step(until)) {
            let (end, other) =
                if side == 0 { (&mut *client, &*server) } else { (&mut *server, &*client) };
            if self.net.is_running(end.node) {
                end.write(&mut self.net);
                end.read(&mut self.net, other);
            }
        }
    }
}

/// Returns how many connections there were with no, one and two clean directions.
fn explore(seeds: u64, weather: Weather) -> [u32; 3] {
    let (mut tally, mut clean_directions) = (Tally::default(), [0; 3]);
    for_seeds(seeds, |rng| {
        let mut scenario = Scenario::new(rng, weather);
        for _ in 0..rng.u8(1..4) {
            let clean = scenario.converse();
            assert!(clean == 2 || weather == Weather::Deadly, "a stream broke");
            clean_directions[clean] += 1;
        }
        let Scenario { mut net, nodes, .. } = scenario;
        nodes.into_iter().for_each(|node| net[node].close());
        net.run_until(Nanos::from_secs(60), |net| {
            nodes.iter().all(|node| net[*node].is_finished())
        });
        tally += net.tally;
    });
    tally.assert_all_happened();
    clean_directions
}

#[test]
fn streams_survive_link_faults_and_short_outages() {
    explore(500, Weather::Rough);
}

#[test]
fn a_broken_stream_is_an_error_and_never_an_end() {
    assert!(!explore(500, Weather::Deadly).contains(&0));
}

#[test]
fn the_id_of_a_stream_that_has_gone_never_names_the_next() {
    let mut net = Network::new(1);
    let [client, server] =
        Scenario::ROLES.map(|role| net.add(Cable::default(), |site| site.streams(role, &open())));
    let old = net.connect(client, server);
    net[client].release(old);
    let new = net.connect(client, server);
    net.run_for(Nanos::from_millis(1));

    net[client].reset(old);
    net[client].release(old);
    let written = net[client].write(old, &[IoSlice::new(b"stale")], SendMode::Now);
    assert_eq!((written, net[client].has_ended(old)), (Err(SendError::Closed), true));
    net.run_for(Nanos::from_millis(1));
    assert_eq!(net[client].is_open(new), Ok(true));
}
