//! A driver's ports, and the delivery of frames to them.

use std::ops::RangeInclusive;

use foldhash::HashMap;
use rcp_core::names::{NameServer, Resolver};
use rcp_core::schedule::RunQueue;
use rcp_core::{DropReason, Drops, Frame, Host, Multicast, Nanos, Port, Time};
use slab::Slab;

use super::echoes::Echoes;
use super::{Slot, SlotId};
use crate::clock;
use crate::link::{NETWORK, Stamp};

#[derive(Default)]
pub(super) struct Switchboard {
    pub slots: Slab<Slot>,
    pub by_port: HashMap<Port, SlotId>,
    pub listeners: HashMap<Port, Vec<SlotId>>,
    /// The slots that may have frames to send, waiters to wake or a new deadline.
    pub touched: RunQueue<SlotId>,
    pub names: NameServer,
    pub resolver: Resolver,
    pub echoes: Echoes,
    /// Frames that no port can be charged with.
    pub drops: Drops,
    epoch_offset: Nanos,
    /// When the links last had no frame left.
    last_drained: Time,
}

impl Switchboard {
    #[inline]
    pub fn deliver(
        &mut self,
        now: Time,
        host: Host,
        parsed: Result<Frame<'_>, DropReason>,
        stamp: Stamp,
    ) {
        let frame = match parsed {
            Ok(frame) => frame.after_waiting(self.wait_since(now, stamp)),
            Err(reason) => return self.drops.count(reason),
        };
        let port = frame.destination();
        let recipients = match frame.is_shared() {
            _ if frame.is_echo() => return self.on_echo(host, &frame),
            true if port == Multicast::EVERYONE.port => {
                if host.link == NETWORK {
                    self.names.handle_frame(host, &frame);
                }
                return;
            }
            true => self.listeners.get(&port).map(Vec::as_slice),
            false => self.by_port.get(&port).map(std::slice::from_ref),
        };
        let Some(recipients) = recipients else { return self.drops.count(DropReason::Misdirected) };
        for &id in recipients {
            let slot = &mut self.slots[id];
            slot.frames += 1;
            slot.cadence.on_frame(now, frame.size());
            if self.resolver.handle_frame(host, &frame) {
                slot.answers += 1;
            } else {
                slot.engine.machine().handle_frame(now, host, &frame);
            }
            self.touched.push(id);
        }
    }

    /// Whether frames have come for this slot alone, and call for no answer and no wake-up.
    #[inline]
    pub fn is_quiet_but_for(&mut self, id: SlotId, now: Time) -> bool {
        self.touched.len() == 1
            && self.touched.contains(id)
            && !self.owes_answers()
            && self.slots[id].waiters.is_empty()
            && self.slots[id].engine.machine().is_quiet(now)
    }

    /// Whether a query for a name, or an echo, awaits its answer.
    #[inline]
    pub fn owes_answers(&self) -> bool {
        self.names.has_answers() || self.echoes.owes_replies()
    }

    #[inline]
    pub fn on_drained(&mut self, now: Time) {
        self.last_drained = now;
    }

    /// Catches up with the time of day, in which frames are stamped.
    pub fn synchronize(&mut self) {
        self.epoch_offset = clock::epoch_offset();
    }

    /// Bounds on how long a frame has waited for this process. No wait is longer than the process
    /// was away, which also limits the error in a stamp when the time of day is set.
    #[inline]
    fn wait_since(&self, now: Time, stamp: Stamp) -> RangeInclusive<Nanos> {
        let away = now - self.last_drained;
        let known = stamp.map(|stamp| away.min(now - (Time(0) + (stamp - self.epoch_offset))));
        known.unwrap_or(Nanos::ZERO)..=known.unwrap_or(away)
    }
}
