//! What runs on each host of a soak: paced messages and streams to all the others.

use std::io::{self, ErrorKind, Read, Write};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use std::{panic, process, thread};

use fastrand::Rng;
use rcp_sys::lab::Pipe;
use rcp_sys::{Channel, Config, Outcome, RcpAddr, RcpListener, RcpSocket, RcpStream};
use serde::{Deserialize, Serialize};

use super::clients;
use super::event::{Event, Id, Incarnation, Service, now};
use crate::payload;

pub const PEER_TIMEOUT: Duration = Duration::from_secs(2);
const MESSAGE_PORT: u16 = 7000;
const STREAM_PORT: u16 = 7001;
const PAUSE_BETWEEN_BURSTS: Duration = Duration::from_millis(100);
const LONGEST_BURST: u32 = 8;
const PAUSE_BETWEEN_STREAMS: Duration = Duration::from_millis(700);
/// How long a receive waits before it reports that nothing is queued.
const DRAIN_INTERVAL: Duration = Duration::from_millis(20);
/// What is sent starts with its [`Id`] and its length.
const LABEL_BYTES: usize = 12;

#[derive(Serialize, Deserialize)]
pub struct WorkerPlan {
    pub incarnation: Incarnation,
    pub hosts: usize,
    /// How many lasting streams it keeps to each other host.
    pub streams_per_peer: usize,
    pub key: String,
    pub seed: u64,
}

pub struct Worker {
    plan: WorkerPlan,
    config: Config,
    parent: Mutex<Pipe>,
    numbers: AtomicU32,
}

/// Works until it is killed.
pub fn work(plan: WorkerPlan, parent: Pipe) {
    let report_panic = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        process::exit(1);
    }));
    let config = Config::new().key(plan.key.parse().unwrap()).peer_timeout(PEER_TIMEOUT);
    let socket = RcpSocket::bind_with(("", MESSAGE_PORT), &config).unwrap();
    let listener = RcpListener::bind_with(("", STREAM_PORT), &config).unwrap();
    socket.set_read_timeout(Some(DRAIN_INTERVAL)).unwrap();
    socket.set_write_timeout(Some(DRAIN_INTERVAL)).unwrap();
    listener.set_accept_timeout(Some(10 * DRAIN_INTERVAL)).unwrap();
    let mut rng = Rng::with_seed(plan.seed);
    let worker = Worker { plan, config, parent: Mutex::new(parent), numbers: AtomicU32::new(0) };
    let stream_rng = rng.fork();
    thread::scope(|scope| {
        scope.spawn(|| worker.receive(Service::Messages, || worker.receive_message(&socket)));
        scope.spawn(|| worker.receive(Service::Streams, || worker.receive_stream(&listener)));
        scope.spawn(|| worker.send_streams(stream_rng));
        clients::start(scope, &worker, rng.fork());
        worker.send_messages(&socket, rng);
    });
}

impl Worker {
    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn incarnation(&self) -> Incarnation {
        self.plan.incarnation
    }

    pub fn streams_per_peer(&self) -> usize {
        self.plan.streams_per_peer
    }

    pub fn other_hosts(&self) -> impl Iterator<Item = usize> {
        (0..self.plan.hosts).filter(|host| *host != self.plan.incarnation.host)
    }

    fn send_messages(&self, socket: &RcpSocket, mut rng: Rng) {
        let mut pending = Vec::new();
        loop {
            let to = self.other_host(&mut rng);
            for _ in 0..rng.u32(1..=LONGEST_BURST) {
                let channel =
                    rng.choice([Channel::DEFAULT, Channel::ordered(1), Channel::UNORDERED]);
                let longest = match rng.u32(..1000) {
                    0..3 => 1 << 20,
                    3..100 => 60_000,
                    _ => 2000,
                };
                let (id, message) = self.prepare(to, Service::Messages, rng.usize(..longest));
                match socket.send(&message, address(to, MESSAGE_PORT), channel.unwrap()) {
                    Ok(ticket) => pending.push((id, ticket)),
                    Err(_) => self.report(Event::NotDelivered(id)),
                }
            }
            thread::sleep(PAUSE_BETWEEN_BURSTS);
            pending.retain(|(id, ticket)| {
                self.report(match socket.outcome(ticket) {
                    Outcome::Pending => return true,
                    Outcome::Acknowledged => Event::Acknowledged { id: *id, at: now() },
                    Outcome::NotDelivered => Event::NotDelivered(*id),
                    Outcome::InDoubt => Event::InDoubt(*id),
                });
                false
            });
        }
    }

    fn send_streams(&self, mut rng: Rng) {
        loop {
            thread::sleep(PAUSE_BETWEEN_STREAMS);
            let to = self.other_host(&mut rng);
            let (id, content) = self.prepare(to, Service::Streams, rng.usize(..200_000));
            let Ok(mut stream) = RcpStream::connect_with(address(to, STREAM_PORT), &self.config)
            else {
                self.report(Event::NotDelivered(id));
                continue;
            };
            self.report(match stream.write_all(&content).and_then(|()| stream.close()) {
                Ok(()) => Event::Acknowledged { id, at: now() },
                Err(_) => Event::InDoubt(id),
            });
        }
    }

    fn receive(&self, service: Service, receive_one: impl Fn() -> io::Result<()>) {
        loop {
            let at = now();
            match receive_one() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.report(Event::Drained { service, at });
                }
                outcome => outcome.expect("no peer can make a receive or an accept fail"),
            }
        }
    }

    fn receive_message(&self, socket: &RcpSocket) -> io::Result<()> {
        socket.recv_with(|message, _, channel| self.check(message, channel.number()))
    }

    fn receive_stream(&self, listener: &RcpListener) -> io::Result<()> {
        let mut content = Vec::new();
        // An error is a dead sender. An end of file must be that of the whole content.
        if listener.accept()?.0.read_to_end(&mut content).is_ok() {
            self.check(&content, None);
        }
        Ok(())
    }

    fn prepare(&self, to: usize, service: Service, len: usize) -> (Id, Vec<u8>) {
        let number = self.numbers.fetch_add(1, Ordering::Relaxed);
        let id = Id { incarnation: self.plan.incarnation.number, number };
        self.report(Event::Sending { id, to, service, bytes: LABEL_BYTES + len, at: now() });
        (id, content(id, len))
    }

    fn check(&self, received: &[u8], channel: Option<u8>) {
        let id = match received.as_chunks().0 {
            [incarnation, number, _, ..] => Some(Id {
                incarnation: u32::from_le_bytes(*incarnation),
                number: u32::from_le_bytes(*number),
            }),
            _ => None,
        };
        self.report(match id.filter(|id| received == content(*id, received.len() - LABEL_BYTES)) {
            Some(id) => Event::Received { id, channel },
            None => Event::Altered { bytes: received.len() },
        });
    }

    pub fn other_host(&self, rng: &mut Rng) -> usize {
        (self.plan.incarnation.host + rng.usize(1..self.plan.hosts)) % self.plan.hosts
    }

    pub fn report(&self, event: Event) {
        self.parent.lock().unwrap().send(&event).unwrap();
    }
}

fn content(id: Id, len: usize) -> Vec<u8> {
    let label = [id.incarnation, id.number, len as u32].map(u32::to_le_bytes);
    [label.as_flattened(), &payload(u64::from(id.incarnation) << 32 | u64::from(id.number), len)]
        .concat()
}

pub fn address(host: usize, port: u16) -> RcpAddr {
    format!("[02:00:00:00:00:{:02x}]:{port}", host + 1).parse().unwrap()
}
