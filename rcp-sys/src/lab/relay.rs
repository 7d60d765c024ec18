//! A relay in a host's cable: it carries every frame through user space, where anything can happen.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;
use std::{fmt, io, thread};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::unistd::{read, write};

use super::devices::Device;
use super::direction::Direction;
use super::error::{Doing, Result};
use super::faults::{FaultCounts, FaultQueue, Faults};
use crate::os::lab::wiretap;

/// How many frames go one way before the other has its turn.
const FRAMES_PER_TURN: usize = 64;

/// Seeded faults, capture and injection in one host's cable, from
/// [`Host::relay`](super::Host::relay).
///
/// A relay costs time and, under overload, frames. For timings use
/// [`Host::set_loss`](super::Host::set_loss).
pub struct Relay {
    cable: Arc<Cable>,
    /// Closing this ends the relay's thread.
    _stop: io::PipeWriter,
}

struct Cable {
    host_side: OwnedFd,
    switch_side: OwnedFd,
    queues: [Mutex<FaultQueue>; 2],
}

impl Relay {
    pub(super) fn between(host_side: &Device, switch_side: &Device) -> Result<Self> {
        let open = |side: &Device| side.network.run(|| wiretap(&side.name)).doing("open a relay");
        let cable = Arc::new(Cable {
            host_side: open(host_side)?,
            switch_side: open(switch_side)?,
            queues: Direction::BOTH.map(|_| Mutex::new(FaultQueue::new())),
        });
        let (dropped, _stop) = io::pipe().doing("make a pipe")?;
        let relay = Self { cable: cable.clone(), _stop };
        let thread = thread::Builder::new().name("lab-relay".into());
        thread.spawn(move || cable.carry_until(&dropped)).doing("start a relay")?;
        Ok(relay)
    }

    /// Replaces the faults of one direction. The counts go on.
    pub fn set_faults(&self, direction: Direction, faults: Faults) {
        self.cable.queue(direction).set_faults(faults);
    }

    /// Shows `keep` each Ethernet frame before the faults do their work. It may change the
    /// frame, and drops it by returning false.
    pub fn set_filter(
        &self,
        direction: Direction,
        keep: impl FnMut(&mut Vec<u8>) -> bool + Send + 'static,
    ) {
        self.cable.queue(direction).filter = Some(Box::new(keep));
    }

    /// What has happened in one direction so far.
    pub fn counts(&self, direction: Direction) -> FaultCounts {
        self.cable.queue(direction).counts
    }

    /// Starts to keep a copy of every Ethernet frame, as it was sent, in both directions.
    pub fn start_capture(&self) {
        for direction in Direction::BOTH {
            self.cable.queue(direction).capture = Some(Vec::new());
        }
    }

    /// Ends the capture of one direction, and returns its frames, oldest first.
    pub fn take_capture(&self, direction: Direction) -> Vec<Vec<u8>> {
        self.cable.queue(direction).capture.take().unwrap_or_default()
    }

    /// Puts an Ethernet frame on the cable, past the faults.
    pub fn inject(&self, direction: Direction, frame: &[u8]) -> Result<()> {
        write(self.cable.ends(direction).1, frame).map(drop).doing("inject a frame")
    }
}

impl fmt::Debug for Relay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(Direction::BOTH.map(|way| (way, self.counts(way)))).finish()
    }
}

impl Cable {
    fn carry_until(&self, dropped: &io::PipeReader) {
        let mut buffer = vec![0; 1 << 16];
        loop {
            let due = Direction::BOTH.map(|direction| self.carry(direction, &mut buffer));
            let wait = due.into_iter().flatten().min().map(|due| due - Instant::now());
            let mut watched = [dropped.as_fd(), self.host_side.as_fd(), self.switch_side.as_fd()]
                .map(|descriptor| PollFd::new(descriptor, PollFlags::POLLIN));
            let woke = ppoll(&mut watched, wait.map(Into::into), None);
            if woke.is_ok() && watched[0].any() == Some(true) {
                return;
            }
        }
    }

    /// Moves frames one way, and returns when the next that is held back is due.
    fn carry(&self, direction: Direction, buffer: &mut [u8]) -> Option<Instant> {
        let (entrance, exit) = self.ends(direction);
        let mut queue = self.queue(direction);
        for _ in 0..FRAMES_PER_TURN {
            let Ok(length) = read(entrance, buffer) else { break };
            queue.push(buffer[..length].to_vec(), Instant::now());
        }
        while let Some(frame) = queue.pop(Instant::now()) {
            // A link that is down, or too narrow, loses the frame as a real one would.
            let _ = write(exit, &frame);
        }
        queue.next_due()
    }

    /// Where frames of this direction come in, and where they go out.
    fn ends(&self, direction: Direction) -> (&OwnedFd, &OwnedFd) {
        match direction {
            Direction::ToHost => (&self.switch_side, &self.host_side),
            Direction::FromHost => (&self.host_side, &self.switch_side),
        }
    }

    fn queue(&self, direction: Direction) -> MutexGuard<'_, FaultQueue> {
        self.queues[direction as usize].lock().unwrap_or_else(PoisonError::into_inner)
    }
}
