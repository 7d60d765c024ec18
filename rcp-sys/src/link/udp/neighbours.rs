//! Telling a send buffer that dead hosts have filled from one that a slow link has.
//!
//! A datagram for a neighbour whose MAC is unknown waits for ARP or NDP, and stays charged to its
//! socket until they give up, after about 3 s. One dead host can hold 208 KiB in that way. To
//! wait for such a buffer would stall every live peer, so the link takes a new one instead.

use std::net::IpAddr;

use foldhash::HashSet;
use rcp_core::{Nanos, Time};

use super::tables::Tables;
use crate::clock;

/// A full buffer that takes nothing for this long is not being drained by a fast link.
const STALL: Nanos = Nanos::from_millis(2);
/// So much for unresolved neighbours is worth a new buffer, even if the old one still moves.
const MAX_UNRESOLVED_BYTES: usize = 32 << 10;
/// About what the shortest datagram costs its socket.
const LEAST_CHARGE: usize = 768;
/// A long table is read less often, so that this takes at most a tenth of the time.
const PAUSE_PER_READING_TIME: u64 = 10;
const LONGEST_PAUSE: Nanos = Nanos::from_millis(20);

/// The unresolved neighbours, as of the last time that a send buffer was full.
#[derive(Debug)]
pub(super) struct Neighbours {
    unresolved: HashSet<IpAddr>,
    refresh_at: Time,
}

impl Neighbours {
    pub(super) fn new() -> Self {
        Self { unresolved: HashSet::default(), refresh_at: Time(0) }
    }

    fn refresh(&mut self, now: Time, tables: &mut Tables) {
        if now >= self.refresh_at {
            let unresolved = tables.unresolved_neighbours().unwrap_or_default();
            self.unresolved = unresolved.into_iter().collect();
            let pause = (clock::now() - now) * PAUSE_PER_READING_TIME;
            self.refresh_at = now + pause.clamp(STALL, LONGEST_PAUSE);
        }
    }
}

/// What is known of one send buffer.
#[derive(Debug, Default)]
pub(super) struct SendBuffer {
    full_since: Option<Time>,
    /// What has gone into it for neighbours that were known to be unresolved.
    unresolved_bytes: usize,
}

impl SendBuffer {
    #[inline]
    pub(super) fn on_sent(&mut self, to: IpAddr, bytes: usize, neighbours: &Neighbours) {
        self.full_since = None;
        if neighbours.unresolved.contains(&to) {
            self.unresolved_bytes = self.unresolved_bytes.saturating_add(bytes.max(LEAST_CHARGE));
        }
    }

    /// The buffer is full. Returns whether unresolved neighbours are to blame.
    #[cold]
    pub(super) fn on_full(&mut self, neighbours: &mut Neighbours, tables: &mut Tables) -> bool {
        let now = clock::now();
        neighbours.refresh(now, tables);
        // A stall also shows what was sent before the table was read, or by way of a dead router.
        let has_stalled = now - *self.full_since.get_or_insert(now) >= STALL;
        !neighbours.unresolved.is_empty()
            && (has_stalled || self.unresolved_bytes >= MAX_UNRESOLVED_BYTES)
    }
}
