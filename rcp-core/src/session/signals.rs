//! The records other than data that a session has to send.

use std::collections::VecDeque;

use crate::path::{Contents, Load, Ping};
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
    ping: Option<Ping>,
    datagram: Vec<u8>,
    /// Once it is set, it goes in place of each ping.
    close: Option<Box<Close>>,
}

impl Signals {
    #[inline]
    pub fn is_empty(&self) -> bool {
        !self.has_controls() && !self.has_ping() && !self.has_datagram() && self.close.is_none()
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

    pub fn request_ping(&mut self, ping: Ping) {
        self.ping = self.ping.max(Some(ping));
    }

    #[inline]
    pub fn has_ping(&self) -> bool {
        self.ping.is_some()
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
        self.request_ping(Ping::Probe);
    }

    /// Until when the close is repeated, if there is one.
    #[inline]
    pub fn closing_until(&self) -> Option<Time> {
        self.close.as_ref().map(|close| close.until)
    }

    /// Writes the ping or close if one is due, or else the datagram.
    pub fn write_urgent(&mut self, out: &mut Writer<'_>) -> Contents<'static> {
        if let Some(ping) = self.ping.take() {
            let close = self.close.as_ref().map(|close| Record::Close(&close.watermarks));
            close.unwrap_or(Record::Ping).write(out);
            return Contents::of(Load::Ping(ping));
        }
        Record::Datagram(&self.datagram).write(out);
        self.datagram.clear();
        Contents::NONE
    }

    pub fn shrink(&mut self) {
        self.controls.shrink_to_fit();
    }
}
