//! Everything behind a driver's lock, and the round that moves it on.

use std::mem;

use foldhash::HashMap;
use rcp_core::schedule::Timers;
use rcp_core::{Multicast, Nanos, Port, Time};

use super::attendance::Attendance;
use super::holding::Holding;
use super::links::{Links, RECEIVE_BUDGET};
use super::spin::Spinner;
use super::status::StatusDesk;
use super::switchboard::Switchboard;
use super::tasks::Tasks;
use super::{Slot, SlotId};

/// An active application does a whole round at least this often.
const ROUND_INTERVAL: Nanos = Nanos::from_micros(30);
const LOOKS_PER_ROUND: usize = 16;
/// Timers wait for the frames that have already come, which may cancel them, but only this long.
const TIMER_PATIENCE: Nanos = Nanos::from_millis(20);

pub(super) struct State {
    pub links: Links,
    pub board: Switchboard,
    /// How many slots want each multicast set.
    pub joined: HashMap<Multicast, usize>,
    /// The latest port that `:0` has drawn.
    pub last_drawn: Option<Port>,
    pub timers: Timers<SlotId>,
    pub holding: Holding,
    pub attendance: Attendance,
    pub tasks: Tasks,
    pub status_desk: Option<StatusDesk>,
    /// Counts the calls that have not looked at the clock.
    pub quick_calls: u32,
    last_round: Time,
}

impl State {
    pub fn new(links: Links) -> Self {
        Self {
            links,
            board: Switchboard::default(),
            joined: HashMap::default(),
            last_drawn: None,
            timers: Timers::default(),
            holding: Holding::default(),
            attendance: Attendance::default(),
            tasks: Tasks::default(),
            status_desk: None,
            quick_calls: 0,
            last_round: Time(0),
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
    /// is left to the next call, which mostly sends the application's own answer, or to the alarm.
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
        let can_stop_here = received.is_some()
            && !self.is_round_due(now)
            && self.attendance.has_cover_in_reserve()
            && self.board.is_quiet_but_for(id, now)
            && is_met(&self.board.slots[id]);
        if can_stop_here {
            return true;
        }
        self.respond(now, received.unwrap_or(0))
    }

    /// Every call keeps the background thread away, so every call must listen now and then.
    #[inline]
    pub fn is_round_due(&self, now: Time) -> bool {
        now - self.last_round > ROUND_INTERVAL
    }

    #[inline]
    pub fn receive(&mut self, now: Time) -> usize {
        let received =
            self.links.receive(|host, frame, stamp| self.board.deliver(now, host, frame, stamp));
        if received < RECEIVE_BUDGET {
            self.board.on_drained(now);
        }
        received
    }

    /// Gives each touched slot a turn at the batches, and sends those. Returns whether any frame went.
    #[inline]
    pub fn transmit(&mut self, now: Time) -> bool {
        if self.board.owes_answers() {
            self.answer(now);
        }
        let mut has_sent = false;
        for _ in 0..self.board.touched.len() {
            let Some(id) = self.board.touched.pop() else { break };
            let Some(slot) = self.board.slots.get_mut(id).filter(|slot| slot.is_bound) else {
                continue;
            };
            if slot.engine.machine().poll_transmit(now, self.links.batches()) {
                self.board.touched.push(id);
            }
            has_sent |= self.links.flush(now);
            self.follow_up(id);
        }
        has_sent | self.links.flush(now)
    }

    /// When a round is next needed, if no frame comes before.
    #[inline]
    pub fn deadline(&self) -> Time {
        match self.links.retry_at() {
            Time::NEVER if self.has_backlog() => Time(0),
            retry_at => retry_at.min(self.timers.earliest()),
        }
    }

    pub fn has_backlog(&self) -> bool {
        !self.board.touched.is_empty()
    }

    #[inline]
    pub fn uncork(&mut self) {
        for id in self.holding.release() {
            if let Some(slot) = self.board.slots.get_mut(id) {
                slot.engine.machine().uncork();
                self.board.touched.push(id);
            }
        }
    }

    #[inline]
    fn respond(&mut self, now: Time, received: usize) -> bool {
        self.last_round = now;
        let timers_due = if received < RECEIVE_BUDGET { now } else { now - TIMER_PATIENCE };
        while let Some(id) = self.timers.pop_expired(timers_due) {
            self.board.slots[id].engine.machine().handle_timeout(now);
            self.board.touched.push(id);
        }
        let has_sent = self.transmit(now);
        if self.links.are_chores_due(now, received > 0, has_sent) {
            self.do_chores(now);
        }
        has_sent || received > 0
    }

    /// Answers tell this host's address, which may have changed while the process slept.
    #[cold]
    fn answer(&mut self, now: Time) {
        self.do_chores(now);
        while let Some(answer) = self.board.names.poll_answer() {
            let (link, batch) = self.links.network();
            if let Some(source) = link.source_towards(answer.destination().host) {
                answer.transmit(source, batch);
            }
        }
        self.board.echoes.send_replies(self.links.batches());
    }

    fn do_chores(&mut self, now: Time) {
        self.board.synchronize();
        if self.links.do_chores(now) {
            for (_, slot) in &mut self.board.slots {
                slot.engine.machine().handle_links(self.links.profiles());
            }
        }
        if self.links.have_failed() {
            self.board.slots.iter_mut().for_each(|(_, slot)| slot.waiters.wake_all());
        }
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
            while slot.engine.poll_changed().is_some() {}
            return;
        }
        let mut waiters = mem::take(&mut slot.waiters);
        waiters.wake_satisfied(None, slot);
        while let Some(stream) = slot.engine.poll_changed() {
            waiters.wake_satisfied(Some(stream), slot);
        }
        slot.waiters = waiters;
    }
}
