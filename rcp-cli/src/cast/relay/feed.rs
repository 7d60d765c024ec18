//! Passing a log on: to one node over a stream, or to a rack by multicast.

use std::io::{self, IoSlice, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use bytes::{Buf, Bytes};
use rcp_sys::{Config, Error, GroupSender, Slow};

use super::log::Log;
use crate::cast::control::ControlStream;
use crate::cast::threads;

/// What a relay writes at a time. Longer bursts are cut up by shapers, and hold up the next hop.
pub const HOP_BYTES: usize = 24_000;

/// A log, and those whom it is passed on to.
pub struct Feeds {
    pub log: Log,
    multicast_bytes: AtomicU64,
}

impl Feeds {
    pub fn new(history: u64) -> Arc<Self> {
        Arc::new(Self { log: Log::new(history), multicast_bytes: 0.into() })
    }

    /// Writes the log from `offset` on, for as long as it has that.
    pub fn to_stream(&self, control: &ControlStream, mut offset: u64) -> io::Result<()> {
        while let Some(bytes) = self.log.read(offset) {
            bytes.chunks(HOP_BYTES).try_for_each(|part| control.stream().write_all(part))?;
            offset += bytes.len() as u64;
        }
        Ok(())
    }

    /// Multicasts what is added to the log, each part behind its offset.
    pub fn to_rack(self: &Arc<Self>, group: String, config: &Config) -> Result<RackFeed> {
        // A member that is dropped goes back to its stream.
        let slow = Slow::Drop(self.log.history() / 4);
        let group = Arc::new(GroupSender::bind_with(group, slow, config)?);
        group.set_linger(Some(Duration::ZERO))?;
        let (this, feed) = (Arc::clone(self), RackFeed(Arc::clone(&group)));
        threads::spawn("rack", move || _ = this.multicast(&group)).map(|()| feed)
    }

    pub fn multicast_bytes(&self) -> u64 {
        self.multicast_bytes.load(Relaxed)
    }

    fn multicast(&self, group: &GroupSender) -> io::Result<()> {
        let mut next = None;
        while !self.log.is_closed() {
            match group.wait_for_count(1, Duration::from_secs(next.is_none().into())) {
                Err(error) if matches!(Error::of(&error), Some(Error::MembersAbsent { .. })) => {
                    next = None
                }
                waited => {
                    waited?;
                    // Its members have all before this from their streams.
                    let marks = self.log.marks();
                    let offset = next.take().unwrap_or(marks.read.max(marks.start));
                    let Some(bytes) = self.log.read(offset) else { continue };
                    group.send(&[IoSlice::new(&offset.to_le_bytes()), IoSlice::new(&bytes)])?;
                    self.multicast_bytes.fetch_add(bytes.len() as u64, Relaxed);
                    next = Some(offset + bytes.len() as u64);
                }
            }
        }
        Ok(())
    }
}

/// The rack is fed until this is dropped.
pub struct RackFeed(Arc<GroupSender>);

impl Drop for RackFeed {
    fn drop(&mut self) {
        _ = self.0.close();
    }
}

/// The offset and the bytes in a rack's message.
pub fn parse_part(mut message: Bytes) -> Option<(u64, Bytes)> {
    let offset = message.try_get_u64_le().ok().filter(|offset| *offset <= i64::MAX as u64)?;
    Some((offset, message))
}
