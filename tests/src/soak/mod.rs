//! Mixed traffic among many hosts, under kills, stops, restarts, loss and damage.
//!
//! Each host runs a `worker` process, which reports what it sends, receives and has acknowledged.
//! The `ledger` outlives the workers, and checks those events.

mod clients;
mod event;
mod ledger;
mod report;
mod starvation;
mod worker;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, thread};

use fastrand::Rng;
use rcp_sys::Key;
use rcp_sys::lab::{Direction, Faults, Host, Lab, Process};

use self::event::Incarnation;
use self::ledger::Ledger;
pub use self::report::Report;
use self::worker::{PEER_TIMEOUT, WorkerPlan};

const TICK: Duration = Duration::from_millis(250);
const DISTURBANCE_INTERVAL: Duration = Duration::from_secs(1);
/// One host in this many is never killed, so that a leak would have time to show.
const SURVIVOR_SHARE: usize = 4;

/// The plan of a soak run.
#[derive(Clone, Copy, Debug)]
pub struct Soak {
    /// How many hosts take part; at least 2.
    pub hosts: usize,
    /// How many lasting streams they keep open between them, and one at least for each pair.
    pub streams: usize,
    /// Unless this is zero, everything shares one core with so many threads that never sleep.
    pub hogs: usize,
    /// How long the traffic runs.
    pub duration: Duration,
    /// Seeds the traffic, the disturbances and the faults of the links.
    pub seed: u64,
}

/// A host's worker, and when it is to be restarted or resumed.
struct Node {
    host: Host,
    incarnation: Incarnation,
    process: Process,
    disturbed: Option<(Disturbance, Instant)>,
}

#[derive(Clone, Copy)]
enum Disturbance {
    Killed,
    Stopped,
}

struct Run {
    plan: Soak,
    key: Key,
    rng: Rng,
    incarnations: u32,
    ledger: Arc<Mutex<Ledger>>,
    recorders: Vec<thread::JoinHandle<()>>,
    report: Report,
}

impl Soak {
    /// Runs it. The process must have entered the lab's namespaces.
    pub fn run(self) -> io::Result<Report> {
        starvation::beside_hogs(self.hogs, || self.run_hosts())
    }

    fn run_hosts(self) -> io::Result<Report> {
        let lab = Lab::switch(self.hosts).relays(0..self.hosts).build()?;
        let mut run = Run {
            plan: self,
            key: Key::generate(),
            rng: Rng::with_seed(self.seed),
            incarnations: 0,
            ledger: Arc::default(),
            recorders: Vec::new(),
            report: Report::default(),
        };
        let nodes = lab.hosts().iter().enumerate().map(|(index, host)| run.start_node(index, host));
        let mut nodes = nodes.collect::<io::Result<Vec<_>>>()?;
        run.disturb_until_the_end(&mut nodes)?;
        run.conclude(nodes)
    }
}

impl Run {
    fn start_node(&mut self, index: usize, host: &Host) -> io::Result<Node> {
        let faults = Faults {
            seed: self.rng.u64(..),
            loss: 0.02,
            burst: 0.001,
            burst_frames: 10,
            duplication: 0.01,
            reordering: 0.01,
            damage: 0.01,
            padding: true,
            ..Faults::default()
        };
        host.relay().set_faults(Direction::ToHost, faults);
        self.incarnations += 1;
        let incarnation = Incarnation { host: index, number: self.incarnations };
        let plan = WorkerPlan {
            incarnation,
            hosts: self.plan.hosts,
            streams_per_peer: self
                .plan
                .streams
                .div_ceil(self.plan.hosts * (self.plan.hosts - 1))
                .max(1),
            key: self.key.to_text().to_string(),
            seed: self.rng.u64(..),
        };
        let process = host.process(plan, worker::work)?;
        let (mut events, ledger) = (process.another_pipe()?, self.ledger.clone());
        self.recorders.push(thread::spawn(move || {
            while let Ok(event) = events.recv() {
                ledger.lock().unwrap().record(incarnation, event);
            }
        }));
        self.ledger.lock().unwrap().end_absence(index);
        Ok(Node { host: host.clone(), incarnation, process, disturbed: None })
    }

    fn disturb_until_the_end(&mut self, nodes: &mut [Node]) -> io::Result<()> {
        let (start, survivors) = (Instant::now(), nodes.len().div_ceil(SURVIVOR_SHARE));
        let mut next_disturbance = start + DISTURBANCE_INTERVAL;
        while start.elapsed() < self.plan.duration {
            thread::sleep(TICK);
            let now = Instant::now();
            for node in nodes.iter_mut() {
                self.recover_if(node, |until| until <= now)?;
            }
            let victim = &mut nodes[self.rng.usize(survivors..nodes.len())];
            if now >= next_disturbance && victim.disturbed.is_none() {
                self.disturb(victim, now)?;
                next_disturbance += DISTURBANCE_INTERVAL;
            }
            let memory = nodes[..survivors].iter().map(|node| node.process.resident_bytes());
            self.report.resident_bytes.push(memory.sum::<io::Result<u64>>()? / survivors as u64);
        }
        Ok(())
    }

    /// Kills or stops a worker, for less or for more than the peer timeout.
    fn disturb(&mut self, node: &mut Node, now: Instant) -> io::Result<()> {
        self.ledger.lock().unwrap().begin_absence(node.incarnation.host);
        let disturbance = if (self.report.kills + self.report.stops) % 3 == 2 {
            node.process.stop()?;
            self.report.stops += 1;
            Disturbance::Stopped
        } else {
            self.kill(node)?;
            self.report.kills += 1;
            Disturbance::Killed
        };
        node.disturbed = Some((disturbance, now + PEER_TIMEOUT.mul_f64(1.5 * self.rng.f64())));
        Ok(())
    }

    fn kill(&mut self, node: &mut Node) -> io::Result<()> {
        self.ledger.lock().unwrap().begin_absence(node.incarnation.host);
        node.process.kill()?;
        let status = node.process.wait()?;
        self.ledger.lock().unwrap().end(node.incarnation, status);
        Ok(())
    }

    fn recover_if(&mut self, node: &mut Node, is_due: impl Fn(Instant) -> bool) -> io::Result<()> {
        match node.disturbed.take_if(|(_, until)| is_due(*until)) {
            Some((Disturbance::Killed, _)) => {
                *node = self.start_node(node.incarnation.host, &node.host)?
            }
            Some((Disturbance::Stopped, _)) => {
                node.process.resume()?;
                self.ledger.lock().unwrap().end_absence(node.incarnation.host);
            }
            None => {}
        }
        Ok(())
    }

    fn conclude(mut self, mut nodes: Vec<Node>) -> io::Result<Report> {
        for node in &mut nodes {
            self.recover_if(node, |_| true)?;
        }
        for node in &mut nodes {
            self.kill(node)?;
            let counts = node.host.relay().counts(Direction::ToHost);
            self.report.frames += counts.frames;
            self.report.frames_lost += counts.lost;
            self.report.frames_damaged += counts.damaged;
        }
        self.recorders
            .into_iter()
            .for_each(|recorder| recorder.join().expect("a recorder cannot fail"));
        self.ledger.lock().unwrap().check(&mut self.report);
        self.report.check(self.plan.duration, self.plan.streams);
        Ok(self.report)
    }
}
