//! One host: a protocol machine, and what a driver would keep for it.

use std::any::Any;
use std::collections::VecDeque;

use rcp_core::{Addr, Batch, Frame, Host, LinkId, LinkProfile, Machine, MachineConfig, Multicast};
use rcp_core::{DeferQueue, Nanos, Port, Settings, Time};

use super::cable::Downlink;
use super::{Cable, Packet};

const PORT: Port = Port(7000);
/// A host that takes time over its frames answers after this many, as the driver does.
const RECEIVE_BUDGET: usize = 64;
/// The card pushes back once it holds this much.
const TRANSMIT_QUEUE_BYTES: u64 = 48 << 10;
const MAX_IDLE_POLLS: u32 = 100;
const MULTICAST_PREFIX: [u8; 2] = [0x03, 0x52];

/// The address of the node with this index, whether or not there is one.
pub fn addr_of(index: usize) -> Addr {
    let [a, b, c, d] = (index as u32).to_be_bytes();
    Addr { host: Host::new(LinkId(0), &[2, 0, a, b, c, d]), port: PORT }
}

/// Undoes [`addr_of`]. A multicast address has no index.
pub(super) fn index_of(host: Host) -> Option<usize> {
    let [2, 0, a, b, c, d, ..] = host.bytes else { return None };
    Some(u32::from_be_bytes([a, b, c, d]) as usize)
}

/// The address at which a frame reaches all the listeners of a set.
pub fn multicast_host(set: Multicast) -> Host {
    Host::new(LinkId(0), &[&MULTICAST_PREFIX[..], &set.selector.unwrap_or([0xFF; 4])].concat())
}

/// What a machine needs to know when it is made.
#[derive(Clone, Debug)]
pub struct Site {
    /// Its port.
    pub port: Port,
    /// Its one link.
    pub links: [LinkProfile; 1],
    /// For its session ids.
    pub seed: u64,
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
            multicast_hosts: &|set| vec![multicast_host(set)],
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
    pub cable: Cable,
    pub machine: Option<Box<dyn AnyMachine>>,
    pub listens_to: Option<Multicast>,
    pub stopped_until: Time,
    pub uplink_busy_until: Time,
    pub downlink: Downlink,
    pub burst_left: u32,
    pub traffic: Traffic,
    /// The machine's deadline when it last transmitted.
    deadline: Time,
    defer_queue: DeferQueue,
    batch: Batch,
    ring: VecDeque<(Time, Packet)>,
    interrupt_at: Time,
    ring_noticed_at: Time,
    busy_until: Time,
    retry_at: Time,
}

impl Station {
    pub fn new(index: usize, cable: Cable) -> Self {
        let addr = addr_of(index);
        Self {
            addr,
            cable,
            machine: None,
            listens_to: None,
            stopped_until: Time(0),
            uplink_busy_until: Time(0),
            downlink: Downlink::default(),
            burst_left: 0,
            traffic: Traffic::default(),
            batch: Batch::new(profile(addr, &cable)),
            deadline: Time::NEVER,
            defer_queue: DeferQueue::default(),
            ring: VecDeque::new(),
            interrupt_at: Time(0),
            ring_noticed_at: Time::NEVER,
            busy_until: Time(0),
            retry_at: Time::NEVER,
        }
    }

    pub fn site(&self, seed: u64) -> Site {
        Site {
            port: self.addr.port,
            links: [self.batch.profile().clone()],
            seed,
            defer_queue: self.defer_queue.clone(),
        }
    }

    /// Ends the machine, and with it the frames that wait for it or for the card.
    pub fn vacate(&mut self) -> Option<Box<dyn AnyMachine>> {
        self.batch.consume(self.batch.len());
        self.defer_queue = DeferQueue::default();
        self.ring.clear();
        (self.ring_noticed_at, self.stopped_until) = (Time::NEVER, Time(0));
        self.machine.take()
    }

    pub fn set_mtu(&mut self, mtu: usize) {
        self.cable.mtu = mtu;
        self.batch = Batch::new(profile(self.addr, &self.cable));
        if let Some(machine) = &mut self.machine {
            machine.handle_links(&[self.batch.profile().clone()]);
        }
    }

    /// Keeps a frame until the host notices it. Returns false if there is no room.
    pub fn enqueue(&mut self, now: Time, packet: Packet) -> bool {
        self.traffic.frames_received += 1;
        let has_room = self.ring.len() < self.cable.ring_frames;
        if has_room && self.machine.is_some() {
            if self.interrupt_at < now {
                self.interrupt_at = now + self.cable.moderation;
            }
            self.ring.push_back((self.interrupt_at, packet));
            self.ring_noticed_at =
                self.ring_noticed_at.min(self.interrupt_at + self.cable.reaction);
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
        let Some(machine) = &mut self.machine else { return };
        let Cable { frame_time, reaction, has_timestamps, .. } = self.cable;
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

    /// Sends as many frames as the card takes. `send` gets each, and when it reaches the switch.
    pub fn transmit(&mut self, now: Time, mut send: impl FnMut(Packet, Time)) {
        self.retry_at = self.stopped_until;
        let Some(machine) = self.machine.as_mut() else { return };
        if now < self.stopped_until {
            return machine.catch_up();
        }
        let queue = self.cable.time_for(TRANSMIT_QUEUE_BYTES);
        let mut idle_polls = 0;
        loop {
            run_jobs(&mut **machine, now);
            let (is_quiet, waiting) = (machine.is_quiet(now), self.batch.len());
            let has_more = machine.poll_transmit(now, std::slice::from_mut(&mut self.batch));
            assert!(!is_quiet || self.batch.len() == waiting, "a quiet machine has sent a frame");
            machine.catch_up();
            self.deadline = machine.deadline();
            self.defer_queue.run();
            if !self.batch.is_empty() && self.uplink_busy_until - now > queue {
                self.retry_at = self.uplink_busy_until - queue / 2;
                return;
            }
            idle_polls += u32::from(self.batch.is_empty());
            assert!(idle_polls < MAX_IDLE_POLLS, "the machine wants turns, and sends nothing");
            for frame in self.batch.frames() {
                self.traffic.frames_sent += 1;
                self.traffic.bytes_sent += frame.size() as u64;
                let from = Addr { port: frame.from, ..self.addr };
                let packet = Packet { from, to: frame.to, bytes: frame.parts.concat().into() };
                send(packet, self.cable.carry(now, frame.size(), &mut self.uplink_busy_until));
            }
            self.batch.consume(self.batch.len());
            if !has_more {
                self.retry_at = Time::NEVER;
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

fn profile(addr: Addr, cable: &Cable) -> LinkProfile {
    LinkProfile {
        max_frame: cable.mtu,
        usual_frame: cable.mtu.min(1500),
        receive_frames: cable.ring_frames as u32,
        batch_frames: 8,
        gathers: cable.gathers,
        may_damage: true,
        own_hosts: vec![addr.host],
    }
}
