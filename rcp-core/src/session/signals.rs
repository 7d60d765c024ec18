//! The records other than data that a session has to send.

use std::collections::VecDeque;
use std::mem;

use crate::wire::{ChunkName, Control, Record, Writer};
use crate::{DropReason, Time};

/// How many channels a close reports on. With the longest acknowledgement, they fit any frame.
const MAX_WATERMARKS: usize = 32;
/// Requests to send are dropped while this many control records wait to leave.
const MAX_CONTROLS: usize = 4096;

#[derive(Debug)]
struct Close {
    /// It is repeated until then.
    until: Time,
    watermarks: Vec<ChunkName>,
}

#[derive(Debug, Default)]
pub(super) struct Signals {
    /// These wait for the window, as data does. The rest do not.
    controls: VecDeque<Control>,
    /// A ping about credit has been lost, and has yet to be given to a path.
    has_lost_credit_ping: bool,
    has_new_addresses: bool,
    wants_size_probe: bool,
    datagram: Vec<u8>,
    /// Once it is set, it goes in place of each ping.
    close: Option<Box<Close>>,
}

impl Signals {
    #[inline]
    pub fn is_empty(&self) -> bool {
        !self.has_controls() && !self.has_urgent() && self.close.is_none()
    }

    pub fn push_control(&mut self, control: Control) {
        self.controls.push_back(control);
    }

    pub fn check_room_for_control(&self) -> Result<(), DropReason> {
        if self.controls.len() < MAX_CONTROLS { Ok(()) } else { Err(DropReason::NoRoom) }
    }

    #[inline]
    pub fn has_controls(&self) -> bool {
        !self.controls.is_empty()
    }

    #[inline]
    pub fn pop_control(&mut self) -> Option<Control> {
        self.controls.pop_front()
    }

    /// Whether there is one that does not wait for the window.
    #[inline]
    pub fn has_urgent(&self) -> bool {
        self.has_lost_credit_ping
            | self.has_new_addresses
            | self.wants_size_probe
            | self.has_datagram()
    }

    pub fn on_credit_ping_lost(&mut self) {
        self.has_lost_credit_ping = true;
    }

    pub fn take_lost_credit_ping(&mut self) -> bool {
        mem::take(&mut self.has_lost_credit_ping)
    }

    pub fn announce_addresses(&mut self) {
        self.has_new_addresses = true;
    }

    pub fn take_new_addresses(&mut self) -> bool {
        mem::take(&mut self.has_new_addresses)
    }

    pub fn request_size_probe(&mut self) {
        self.wants_size_probe = true;
    }

    pub fn take_size_probe(&mut self) -> bool {
        mem::take(&mut self.wants_size_probe)
    }

    /// Replaces any datagram that has not left yet.
    pub fn set_datagram(&mut self, datagram: &[u8]) {
        datagram.clone_into(&mut self.datagram);
    }

    #[inline]
    pub fn has_datagram(&self) -> bool {
        !self.datagram.is_empty()
    }

    pub fn close(&mut self, until: Time, watermarks: impl Iterator<Item = ChunkName>) {
        let watermarks = watermarks.take(MAX_WATERMARKS).collect();
        self.close = Some(Box::new(Close { until, watermarks }));
    }

    /// Until when the close is repeated, if there is one.
    #[inline]
    pub fn closing_until(&self) -> Option<Time> {
        self.close.as_ref().map(|close| close.until)
    }

    pub fn write_ping(&self, out: &mut Writer<'_>) {
        self.close
            .as_ref()
            .map_or(Record::Ping, |close| Record::Close(&close.watermarks))
            .write(out);
    }

    pub fn write_datagram(&mut self, out: &mut Writer<'_>) {
        Record::Datagram(&self.datagram).write(out);
        self.datagram.clear();
    }

    pub fn shrink(&mut self) {
        self.controls.shrink_to_fit();
    }
}
