//! Everything behind a driver's lock, and the round that moves it on.

use std::{io, mem};

use foldhash::HashMap;
use rcp_core::schedule::{Timers, Turns};
use rcp_core::{Batch, DropReason, Drops, Frame, Host, LinkProfile, Multicast, Nanos, Port, Time};
use slab::Slab;

use super::attendance::Attendance;
use super::echoes::Echoes;
use super::names::Names;
use super::spin::Spinner;
use super::status::StatusDesk;
use super::{Slot, SlotId};
use crate::link::{Link, Stamp};
use crate::{LinkCounters, LinkError, clock};

/// The most frames that a round takes from a link before it answers them.
const RECEIVE_BUDGET: usize = 64;
/// Timing the link pays for batches of this many frames.
const TIMED_FRAMES: usize = 8;
const LOOKS_PER_ROUND: usize = 16;
/// An active application does a whole round at least this often.
pub(super) const ROUND_INTERVAL: Nanos = Nanos::from_micros(30);
/// Timers wait for the frames that have already come, which may cancel them, but only this long.
const TIMER_PATIENCE: Nanos = Nanos::from_millis(20);
/// How often the links do their chores when there is nothing else to do, and when there is.
const CHORES_WHEN_IDLE: Nanos = Nanos::from_micros(200);
const CHORES_WHEN_BUSY: Nanos = Nanos::from_millis(1);
/// How soon a link that pushed back is offered its frames again.
const BACK_PRESSURE_PAUSE: Nanos = Nanos::from_micros(50);

/// The ports, apart from the links, so that a link can deliver to them.
#[derive(Default)]
pub(super) struct Switchboard {
    pub slots: Slab<Slot>,
    pub by_port: HashMap<Port, SlotId>,
    pub listeners: HashMap<Port, Vec<SlotId>>,
    /// The slots that may have frames to send, waiters to wake or a new deadline.
    pub touched: Turns<SlotId>,
    pub names: Names,
    pub echoes: Echoes,
    /// Frames that no port can be charged with.
    pub drops: Drops,
    epoch_offset: Nanos,
    /// When the links last had no frame left.
    last_drained: Time,
}

pub(super) struct State {
    pub links: Vec<Box<dyn Link>>,
    pub profiles: Vec<LinkProfile>,
    pub batches: Vec<Batch>,
    pub description: String,
    pub board: Switchboard,
    /// How many slots want each multicast set.
    pub joined: HashMap<Multicast, usize>,
    /// The latest port that `:0` has drawn.
    pub last_drawn: Option<Port>,
    pub timers: Timers<SlotId>,
    /// The slots that hold messages back for company.
    pub holding: Turns<SlotId>,
    pub attendance: Attendance,
    pub status_desk: Option<StatusDesk>,
    /// What has ended a link for good.
    pub fault: Option<io::Error>,
    pub last_round: Time,
    /// Counts the calls that have not looked at the clock.
    pub quick_calls: u32,
    /// A descriptor was readable, so if no frame explains that, a chore does.
    pub chores_wanted: bool,
    retry_at: Time,
    last_chores: Time,
}

impl Switchboard {
    /// How long a frame has waited for this process. No wait is longer than the process was away,
    /// which also bounds the error when the time of day is set.
    #[inline]
    fn wait_since(&self, now: Time, stamp: Stamp) -> Nanos {
        stamp.map_or(Nanos::ZERO, |stamp| {
            now - (Time(0) + (stamp - self.epoch_offset)).max(self.last_drained)
        })
    }

    #[inline]
    fn deliver(&mut self, now: Time, host: Host, bytes: &[u8], stamp: Stamp, may_damage: bool) {
        let frame = match Frame::parse_from_link(bytes, may_damage) {
            Ok(frame) => frame.after_waiting(self.wait_since(now, stamp)),
            Err(reason) => return self.drops.count(reason),
        };
        let port = frame.destination();
        let recipients = match frame.is_shared() {
            _ if frame.is_echo() => return self.on_echo(host, &frame),
            true if port == Multicast::EVERYONE.port => return self.names.on_query(host, &frame),
            true => self.listeners.get(&port).map(Vec::as_slice),
            false => self.by_port.get(&port).map(std::slice::from_ref),
        };
        let Some(recipients) = recipients else { return self.drops.count(DropReason::Misdirected) };
        for &id in recipients {
            let slot = &mut self.slots[id];
            slot.frames += 1;
            if !slot.take_answer(host, &frame) {
                slot.engine.machine().handle_frame(now, host, &frame);
            }
            self.touched.push(id);
        }
    }
}

impl State {
    pub fn new(links: Vec<Box<dyn Link>>, description: String) -> Self {
        let profiles: Vec<_> = links.iter().map(|link| link.profile()).collect();
        Self {
            batches: profiles.iter().cloned().map(Batch::new).collect(),
            links,
            profiles,
            description,
            board: Switchboard::default(),
            joined: HashMap::default(),
            last_drawn: None,
            timers: Timers::default(),
            holding: Turns::default(),
            attendance: Attendance::default(),
            status_desk: None,
            fault: None,
            last_round: Time(0),
            quick_calls: 0,
            chores_wanted: false,
            retry_at: Time::NEVER,
            last_chores: Time(0),
        }
    }

    /// Receives, runs the timers and transmits, each for a short while. Returns whether
    /// anything came or went.
    #[inline]
    pub fn round(&mut self, now: Time) -> bool {
        let received = self.receive(now);
        self.respond(now, received)
    }

    /// A round for a thread that spins until `is_met` at its slot. It looks several times, which is
    /// much cheaper than as many rounds. If what it finds needs no answer, the rest of the round
    /// is left to the next call, which mostly sends the application's own answer.
    #[inline]
    pub fn round_for(
        &mut self,
        spinner: &Spinner,
        now: Time,
        id: SlotId,
        is_met: impl Fn(&Slot) -> bool,
    ) -> bool {
        let looks = if self.has_backlog() || !spinner.is_eager() { 1 } else { LOOKS_PER_ROUND };
        let received = (0..looks).map(|_| self.receive(now)).find(|received| *received > 0);
        let can_wait =
            received.is_some() && self.can_respond_later(now, id) && is_met(&self.board.slots[id]);
        can_wait || self.respond(now, received.unwrap_or(0))
    }

    #[inline]
    fn can_respond_later(&mut self, now: Time, id: SlotId) -> bool {
        let Switchboard { slots, touched, names, echoes, .. } = &mut self.board;
        now - self.last_round < ROUND_INTERVAL
            && self.attendance.has_cover_in_reserve()
            && touched.len() == 1
            && touched.contains(id)
            && !(names.owes_answers() || echoes.owes_replies())
            && slots[id].waiters.is_empty()
            && slots[id].engine.machine().is_quiet(now)
    }

    #[inline]
    pub fn receive(&mut self, now: Time) -> usize {
        let mut received = 0;
        for (link, profile) in self.links.iter_mut().zip(&self.profiles) {
            received += link.receive(RECEIVE_BUDGET, &mut |host, bytes, stamp| {
                self.board.deliver(now, host, bytes, stamp, profile.may_damage)
            });
        }
        if received < RECEIVE_BUDGET {
            self.board.last_drained = now;
        }
        received
    }

    #[inline]
    fn respond(&mut self, now: Time, received: usize) -> bool {
        self.last_round = now;
        let timers_due = if received < RECEIVE_BUDGET { now } else { now - TIMER_PATIENCE };
        while let Some(id) = self.timers.pop_expired(timers_due) {
            self.board.slots[id].engine.machine().handle_timeout(now);
            self.board.touched.push(id);
        }
        let is_busy = self.transmit(now) || received > 0;
        let interval = if is_busy { CHORES_WHEN_BUSY } else { CHORES_WHEN_IDLE };
        if (mem::take(&mut self.chores_wanted) && received == 0)
            || now - self.last_chores >= interval
        {
            self.do_chores(now);
        }
        is_busy
    }

    /// Gives each touched slot a turn at the batches, and sends those. Returns whether any frame went.
    #[inline]
    pub fn transmit(&mut self, now: Time) -> bool {
        self.board.names.send_answers(&self.links, &mut self.batches);
        self.board.echoes.send_replies(&mut self.batches);
        let mut has_sent = false;
        for _ in 0..self.board.touched.len() {
            let Some(id) = self.board.touched.pop() else { break };
            let Some(slot) = self.board.slots.get_mut(id).filter(|slot| slot.is_bound) else {
                continue;
            };
            if slot.engine.machine().poll_transmit(now, &mut self.batches) {
                self.board.touched.push(id);
            }
            has_sent |= self.flush_batches(now);
            self.follow_up(id);
        }
        has_sent | self.flush_batches(now)
    }

    /// When a round is next needed, if no frame comes before.
    #[inline]
    pub fn deadline(&self) -> Time {
        if self.has_backlog() && self.retry_at == Time::NEVER {
            return Time(0);
        }
        self.timers.earliest().min(self.retry_at)
    }

    pub fn has_backlog(&self) -> bool {
        !self.board.touched.is_empty()
    }

    #[inline]
    pub fn release_held(&mut self) {
        self.attendance.on_released();
        while let Some(id) = self.holding.pop() {
            if let Some(slot) = self.board.slots.get_mut(id) {
                slot.engine.machine().release_held();
                self.board.touched.push(id);
            }
        }
    }

    /// Adds or removes somebody who may sleep on the links' descriptors.
    pub fn watch(&mut self, watching: bool) {
        if let Some(watched) = self.attendance.count_watcher(watching) {
            self.links.iter_mut().for_each(|link| link.set_watched(watched));
        }
    }

    fn do_chores(&mut self, now: Time) {
        self.last_chores = now;
        self.board.epoch_offset = clock::epoch_offset();
        for (index, link) in self.links.iter_mut().enumerate() {
            match link.maintain() {
                Ok(false) => {}
                Ok(true) => {
                    self.profiles[index] = link.profile();
                    self.batches[index] = Batch::new(link.profile());
                    for (_, slot) in &mut self.board.slots {
                        slot.engine.machine().handle_links(&self.profiles);
                    }
                }
                Err(error) => {
                    self.fault.get_or_insert(error);
                    self.board.slots.iter_mut().for_each(|(_, slot)| slot.waiters.wake_all());
                }
            }
        }
    }

    #[inline]
    pub fn check_links(&self) -> io::Result<()> {
        self.fault.as_ref().map_or(Ok(()), |fault| Err(copy_of(fault)))
    }

    pub fn link_counters(&mut self) -> LinkCounters {
        self.links.iter_mut().map(|link| link.counters()).fold(
            LinkCounters::default(),
            |sum, link| LinkCounters {
                receive_overflows: sum.receive_overflows + link.receive_overflows,
                send_failures: sum.send_failures + link.send_failures,
            },
        )
    }

    #[inline]
    fn flush_batches(&mut self, now: Time) -> bool {
        self.retry_at = Time::NEVER;
        !self.batches.iter().all(Batch::is_empty) && self.send_batches(now)
    }

    fn send_batches(&mut self, now: Time) -> bool {
        let mut has_sent = false;
        for (link, batch) in
            self.links.iter_mut().zip(&mut self.batches).filter(|(_, batch)| !batch.is_empty())
        {
            let waiting = batch.len();
            let started = (waiting >= TIMED_FRAMES).then(clock::now);
            link.send(batch);
            has_sent |= batch.len() < waiting;
            if let Some(started) = started.filter(|_| batch.is_empty()) {
                batch.on_timed(waiting, clock::now() - started);
            }
            if !batch.is_empty() {
                self.retry_at = now + BACK_PRESSURE_PAUSE;
            }
        }
        has_sent
    }

    /// What follows from a slot's having been touched, once its frames are out.
    #[inline]
    fn follow_up(&mut self, id: SlotId) {
        let slot = &mut self.board.slots[id];
        self.timers.set(id, slot.engine.machine().deadline());
        if slot.engine.machine().is_finished() {
            return self.unbind(id);
        }
        if slot.waiters.is_empty() {
            while slot.engine.poll_news().is_some() {}
            return;
        }
        let mut waiters = mem::take(&mut slot.waiters);
        waiters.wake_satisfied(None, slot);
        while let Some(stream) = slot.engine.poll_news() {
            waiters.wake_satisfied(Some(stream), slot);
        }
        slot.waiters = waiters;
    }
}

#[cold]
fn copy_of(fault: &io::Error) -> io::Error {
    match fault.get_ref().and_then(|cause| cause.downcast_ref::<LinkError>()) {
        Some(cause) => cause.clone().into(),
        None => io::Error::new(fault.kind(), fault.to_string()),
    }
}
