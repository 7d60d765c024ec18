//! One host: a protocol machine, and what a driver would keep for it.

use std::any::Any;
use std::collections::VecDeque;
use std::rc::Rc;

use rcp_core::{Addr, Batch, Frame, Host, LinkId, LinkProfile, Machine, MachineConfig, Multicast};
use rcp_core::{DeferQueue, Medium, Nanos, Port, Settings, Time};

use super::card::{medium_of, set_on};
use super::{Cable, Card, Packet, Wiring, addr_of};

/// A host that takes time over its frames answers after this many, as the driver does.
const RECEIVE_BUDGET: usize = 64;
/// The card pushes back once it holds this much.
const TRANSMIT_QUEUE_BYTES: u64 = 48 << 10;
const MAX_IDLE_POLLS: u32 = 100;

/// What a machine needs to know when it is made.
#[derive(Clone)]
pub struct Site {
    /// Its port.
    pub port: Port,
    /// Its links.
    pub links: Vec<LinkProfile>,
    /// For its session ids.
    pub seed: u64,
    multicast_hosts: Rc<dyn Fn(Multicast) -> Vec<Host>>,
    defer_queue: DeferQueue,
}

impl Site {
    /// Has the machine use a queue that the network does not run.
    #[must_use]
    pub fn deferring_to(self, queue: &DeferQueue) -> Self {
        Self { defer_queue: queue.clone(), ..self }
    }

    pub(super) fn config(&self, settings: &Settings) -> MachineConfig<'_> {
        MachineConfig {
            port: self.port,
            settings: settings.clone(),
            links: &self.links,
            multicast_hosts: &*self.multicast_hosts,
            defer_queue: &self.defer_queue,
            seed: self.seed,
        }
    }
}

/// When a host lets its machine [catch up](Machine::catch_up) after frames have come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bookkeeping {
    /// Before its application acts, which then sees exact outcomes.
    AtOnce,
    /// After its application has acted and it has transmitted, as a driver does to answer sooner.
    AfterAnswering,
}

/// What a host has sent and received.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// Frames put on the cable.
    pub frames_sent: u64,
    /// Their lengths, added up.
    pub bytes_sent: u64,
    /// Frames that reached the host.
    pub frames_received: u64,
}

pub(super) trait AnyMachine: Machine + Any {}

impl<M: Machine + Any> AnyMachine for M {}

pub(super) struct Station {
    pub addr: Addr,
    pub cards: Vec<Card>,
    media: Vec<Medium>,
    pub machine: Option<Box<dyn AnyMachine>>,
    pub listens_to: Option<Multicast>,
    pub stopped_until: Time,
    pub traffic: Traffic,
    /// The machine's deadline when it last transmitted.
    deadline: Time,
    defer_queue: DeferQueue,
    batches: Vec<Batch>,
    ring: VecDeque<(Time, Packet)>,
    interrupt_at: Time,
    ring_noticed_at: Time,
    busy_until: Time,
    retry_at: Time,
}

impl Station {
    pub fn new(index: usize, Wiring { cables, media }: Wiring) -> Self {
        let cards =
            cables.into_iter().enumerate().map(|(rank, cable)| Card::new(index, rank, cable));
        let mut station = Self {
            addr: addr_of(index),
            cards: cards.collect(),
            media,
            machine: None,
            listens_to: None,
            stopped_until: Time(0),
            traffic: Traffic::default(),
            batches: Vec::new(),
            deadline: Time::NEVER,
            defer_queue: DeferQueue::default(),
            ring: VecDeque::new(),
            interrupt_at: Time(0),
            ring_noticed_at: Time::NEVER,
            busy_until: Time(0),
            retry_at: Time::NEVER,
        };
        station.update_links();
        station
    }

    /// The link on which a card gets a frame for this address, if the host has one.
    pub fn link_for(&self, card: usize, to: Host) -> Option<LinkId> {
        let place = self.media.iter().position(|medium| *medium == medium_of(to))?;
        Some(LinkId((place * self.cards.len() + card) as u32))
    }

    pub fn site(&self, seed: u64) -> Site {
        let media = Vec::from_iter(self.batches.iter().map(|batch| batch.profile().medium));
        let hosts = move |set| {
            LinkId::with(&media).map(|(link, it)| Host { link, ..set_on(*it, set) }).collect()
        };
        Site {
            multicast_hosts: Rc::new(hosts),
            port: self.addr.port,
            links: self.batches.iter().map(|batch| batch.profile().clone()).collect(),
            seed,
            defer_queue: self.defer_queue.clone(),
        }
    }

    /// Ends the machine, and with it the frames that wait for it or for the card.
    pub fn vacate(&mut self) -> Option<Box<dyn AnyMachine>> {
        self.batches.iter_mut().for_each(|batch| batch.consume(batch.len()));
        self.defer_queue = DeferQueue::default();
        self.ring.clear();
        (self.ring_noticed_at, self.stopped_until) = (Time::NEVER, Time(0));
        self.machine.take()
    }

    /// A card's MTU or addresses have changed.
    pub fn update_links(&mut self) {
        let pairs = self
            .media
            .iter()
            .flat_map(|&medium| (0..self.cards.len()).map(move |rank| (medium, rank)));
        let profile =
            |(link, (medium, rank)): (_, (_, usize))| self.cards[rank].profile(link, medium, rank);
        let links = Vec::from_iter(LinkId::with(pairs).map(profile));
        self.batches = links.iter().cloned().map(Batch::new).collect();
        if let Some(machine) = &mut self.machine {
            machine.handle_links(&links);
        }
    }

    fn cable(&self) -> &Cable {
        &self.cards[0].cable
    }

    /// Keeps a frame until the host notices it. Returns false if there is no room.
    pub fn enqueue(&mut self, now: Time, packet: Packet) -> bool {
        self.traffic.frames_received += 1;
        let has_room = self.ring.len() < self.cable().ring_frames;
        if has_room && self.machine.is_some() {
            if self.interrupt_at < now {
                self.interrupt_at = now + self.cable().moderation;
            }
            self.ring.push_back((self.interrupt_at, packet));
            self.ring_noticed_at =
                self.ring_noticed_at.min(self.interrupt_at + self.cable().reaction);
        }
        has_room
    }

    /// When the host next has something to do.
    pub fn wakes_at(&self) -> Time {
        let Some(machine) = self.machine.as_ref().filter(|machine| !machine.is_finished()) else {
            return Time::NEVER;
        };
        let due = machine.deadline().min(self.ring_noticed_at).min(self.retry_at);
        due.max(self.stopped_until).max(self.busy_until)
    }

    /// Gives the machine its frames, and then its timeout if that is due.
    pub fn wake(&mut self, now: Time, bookkeeping: Bookkeeping, mut observe: impl FnMut(&Packet)) {
        let Cable { frame_time, reaction, has_timestamps, .. } = *self.cable();
        let Some(machine) = &mut self.machine else { return };
        let budget = if frame_time == Nanos::ZERO { usize::MAX } else { RECEIVE_BUDGET };
        let count = self.ring.partition_point(|(arrived, _)| *arrived <= now).min(budget);
        self.busy_until = now + frame_time * count as u64;
        self.ring_noticed_at = match self.ring.get(count) {
            Some((arrived, _)) if *arrived <= self.busy_until => self.busy_until,
            Some((arrived, _)) => *arrived + reaction,
            None => Time::NEVER,
        };
        for (arrived, packet) in self.ring.drain(..count) {
            observe(&packet);
            let Ok(frame) = Frame::parse(&packet.bytes) else { continue };
            let port = if frame.is_shared() {
                self.listens_to.map(|set| set.port)
            } else {
                Some(self.addr.port)
            };
            if port == Some(frame.destination()) {
                let waited = now - arrived;
                let at_least = if has_timestamps { waited } else { Nanos::ZERO };
                let frame = frame.after_waiting(at_least..=waited);
                machine.handle_frame(now, packet.from.host, &frame);
                run_jobs(&mut **machine, now);
            }
        }
        if bookkeeping == Bookkeeping::AtOnce {
            machine.catch_up();
            self.deadline = machine.deadline();
        }
        if self.deadline <= now {
            machine.handle_timeout(now);
        }
    }

    /// Sends as many frames as the cards take. `send` gets each with its card, and when it reaches
    /// the switch.
    pub fn transmit(&mut self, now: Time, mut send: impl FnMut(Packet, usize, Time)) {
        self.retry_at = self.stopped_until;
        let Some(machine) = self.machine.as_mut() else { return };
        if now < self.stopped_until {
            return machine.catch_up();
        }
        let waiting = |batches: &[Batch]| batches.iter().map(Batch::len).sum::<usize>();
        let mut idle_polls = 0;
        loop {
            run_jobs(&mut **machine, now);
            let (is_quiet, before) = (machine.is_quiet(now), waiting(&self.batches));
            let has_more = machine.poll_transmit(now, &mut self.batches);
            let offered = waiting(&self.batches);
            assert!(!is_quiet || offered == before, "a quiet machine has sent a frame");
            machine.catch_up();
            self.deadline = machine.deadline();
            self.defer_queue.run();
            self.retry_at = Time::NEVER;
            for batch in self.batches.iter_mut().filter(|batch| !batch.is_empty()) {
                let LinkProfile { interface, medium, .. } = *batch.profile();
                let card = &mut self.cards[interface];
                let queue = card.cable.time_for(TRANSMIT_QUEUE_BYTES);
                if card.uplink_busy_until - now > queue {
                    self.retry_at = self.retry_at.min(card.uplink_busy_until - queue / 2);
                    continue;
                }
                for frame in batch.frames() {
                    self.traffic.frames_sent += 1;
                    self.traffic.bytes_sent += frame.size() as u64;
                    // A lane's UDP port is its number.
                    let from = Host { link_port: frame.to.host.lane, ..card.host(medium) };
                    let to = Host { link: LinkId(0), lane: 0, ..frame.to.host };
                    let (from, to) =
                        (Addr { host: from, port: frame.from }, Addr { host: to, ..frame.to });
                    let at = card.cable.carry(now, frame.size(), &mut card.uplink_busy_until);
                    send(Packet { from, to, bytes: frame.parts.concat().into() }, interface, at);
                }
                batch.consume(batch.len());
            }
            idle_polls += u32::from(offered == 0);
            assert!(idle_polls < MAX_IDLE_POLLS, "the machine wants turns, and sends nothing");
            if !has_more || (offered > 0 && waiting(&self.batches) == offered) {
                return;
            }
        }
    }
}

/// Key agreement takes no time here.
fn run_jobs(machine: &mut dyn AnyMachine, now: Time) {
    while let Some(job) = machine.poll_job() {
        machine.handle_job(now, job.run());
    }
}
