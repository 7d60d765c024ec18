//! Mixed traffic among many hosts, under kills, stops, restarts, loss and damage.
//!
//! Each host runs a `worker` process, which tells what it sends, receives and has acknowledged.
//! The `ledger` outlives the workers, and judges those events.

mod ledger;
mod report;
mod worker;

use std::os::unix::process::ExitStatusExt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, thread};

use fastrand::Rng;
use nix::sys::signal::Signal;
use rcp_sys::Key;
use rcp_sys::lab::{Direction, Faults, Host, Lab, Process};

use self::ledger::Ledger;
pub use self::report::Report;
use self::worker::{Life, Orders};

const TICK: Duration = Duration::from_millis(250);
const PEER_TIMEOUT: Duration = Duration::from_secs(2);
const DISTURBANCE_INTERVAL: Duration = Duration::from_secs(1);
/// One host in this many is never killed, so that a leak would have time to show.
const SURVIVOR_SHARE: usize = 4;

/// The plan of a soak run.
#[derive(Clone, Copy, Debug)]
pub struct Soak {
    /// How many hosts take part; at least 2.
    pub hosts: usize,
    /// How long the traffic runs.
    pub duration: Duration,
    /// Seeds the traffic, the disturbances and the faults of the links.
    pub seed: u64,
}

/// A host's worker, and when it is to be restarted or resumed.
struct Post {
    host: Host,
    life: Life,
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
    lives: u32,
    ledger: Arc<Mutex<Ledger>>,
    scribes: Vec<thread::JoinHandle<()>>,
    report: Report,
}

impl Soak {
    /// Runs it. The process must have entered the lab's namespaces.
    pub fn run(self) -> io::Result<Report> {
        let lab = Lab::switch(self.hosts).relays(0..self.hosts).build()?;
        let mut run = Run {
            plan: self,
            key: Key::generate(),
            rng: Rng::with_seed(self.seed),
            lives: 0,
            ledger: Arc::default(),
            scribes: Vec::new(),
            report: Report::default(),
        };
        let posts = lab.hosts().iter().enumerate().map(|(index, host)| run.open_post(index, host));
        let mut posts = posts.collect::<io::Result<Vec<_>>>()?;
        run.disturb_until_the_end(&mut posts)?;
        run.conclude(posts)
    }
}

impl Run {
    fn open_post(&mut self, index: usize, host: &Host) -> io::Result<Post> {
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
        self.lives += 1;
        let life = Life { host: index, number: self.lives };
        let orders = Orders {
            life,
            hosts: self.plan.hosts,
            key: self.key.to_text().to_string(),
            seed: self.rng.u64(..),
        };
        let process = host.process(orders, worker::work)?;
        let (mut events, ledger) = (process.another_pipe()?, self.ledger.clone());
        self.scribes.push(thread::spawn(move || {
            while let Ok(event) = events.recv() {
                ledger.lock().unwrap().record(life, event);
            }
        }));
        Ok(Post { host: host.clone(), life, process, disturbed: None })
    }

    fn disturb_until_the_end(&mut self, posts: &mut [Post]) -> io::Result<()> {
        let (start, survivors) = (Instant::now(), posts.len().div_ceil(SURVIVOR_SHARE));
        let mut next_disturbance = start + DISTURBANCE_INTERVAL;
        while start.elapsed() < self.plan.duration {
            thread::sleep(TICK);
            let now = Instant::now();
            for post in posts.iter_mut() {
                self.mend_if(post, |until| until <= now)?;
            }
            let victim = &mut posts[self.rng.usize(survivors..posts.len())];
            if now >= next_disturbance && victim.disturbed.is_none() {
                self.disturb(victim, now)?;
                next_disturbance += DISTURBANCE_INTERVAL;
            }
            let memory = posts[..survivors].iter().map(|post| post.process.resident_bytes());
            self.report.resident_bytes.push(memory.sum::<io::Result<u64>>()? / survivors as u64);
        }
        Ok(())
    }

    /// Kills or stops a worker, for less or for more than the peer timeout.
    fn disturb(&mut self, post: &mut Post, now: Instant) -> io::Result<()> {
        let disturbance = if (self.report.kills + self.report.stops) % 3 == 2 {
            post.process.stop()?;
            self.report.stops += 1;
            Disturbance::Stopped
        } else {
            self.kill(post)?;
            self.report.kills += 1;
            Disturbance::Killed
        };
        post.disturbed = Some((disturbance, now + PEER_TIMEOUT.mul_f64(1.5 * self.rng.f64())));
        Ok(())
    }

    fn kill(&mut self, post: &mut Post) -> io::Result<()> {
        post.process.kill()?;
        let was_alive = post.process.wait()?.signal() == Some(Signal::SIGKILL as i32);
        self.ledger.lock().unwrap().end(post.life, was_alive);
        Ok(())
    }

    fn mend_if(&mut self, post: &mut Post, is_due: impl Fn(Instant) -> bool) -> io::Result<()> {
        match post.disturbed.take_if(|(_, until)| is_due(*until)) {
            Some((Disturbance::Killed, _)) => *post = self.open_post(post.life.host, &post.host)?,
            Some((Disturbance::Stopped, _)) => post.process.resume()?,
            None => {}
        }
        Ok(())
    }

    fn conclude(mut self, mut posts: Vec<Post>) -> io::Result<Report> {
        for post in &mut posts {
            self.mend_if(post, |_| true)?;
        }
        for post in &mut posts {
            self.kill(post)?;
            let counts = post.host.relay().counts(Direction::ToHost);
            self.report.frames += counts.frames;
            self.report.frames_lost += counts.lost;
            self.report.frames_damaged += counts.damaged;
        }
        self.scribes.into_iter().for_each(|scribe| scribe.join().expect("a scribe cannot fail"));
        self.ledger.lock().unwrap().judge(&mut self.report);
        self.report.judge(self.plan.duration);
        Ok(self.report)
    }
}
