//! Frames on their way from the protocol to a link.

use std::ops::Range;

use bytes::Bytes;

use crate::wire::{BROADCAST_FLAG, FLAGS_OFFSET, SHARED_PORT_FLAG};
use crate::{Addr, LinkProfile, Nanos, Port};

/// Fewer frames at a time would cost the link much of its speed.
const MIN_CAPACITY: usize = 4;
/// The flags that a link may heed, besides the address, when it chooses a frame's way.
const ADDRESSING_FLAGS: u8 = BROADCAST_FLAG | SHARED_PORT_FLAG;

/// A frame that waits in a [`Batch`].
#[derive(Clone, Copy, Debug)]
pub struct Outgoing<'a> {
    /// The sending endpoint's port.
    pub from: Port,
    /// Where it goes.
    pub to: Addr,
    /// Head, payload and trailer. The last two are empty unless the link gathers.
    pub parts: [&'a [u8]; 3],
}

impl Outgoing<'_> {
    /// The length of the whole frame.
    pub fn size(&self) -> usize {
        self.parts.iter().map(|part| part.len()).sum()
    }
}

#[derive(Debug)]
struct Entry {
    from: Port,
    to: Addr,
    written: Range<usize>,
    spliced: Option<Splice>,
}

/// A frame's payload that stays in the application's memory.
#[derive(Debug)]
struct Splice {
    /// The place in the arena where it belongs.
    at: usize,
    /// Which of the batch's lent buffers it is in, and where.
    lent: usize,
    range: Range<usize>,
}

impl Splice {
    #[inline]
    fn payload<'a>(&self, lent: &'a [Bytes]) -> &'a [u8] {
        &lent[self.lent][self.range.clone()]
    }
}

/// A bounded queue of frames for one link. It allocates only when it is made.
#[derive(Debug)]
pub struct Batch {
    profile: LinkProfile,
    arena: Vec<u8>,
    entries: Vec<Entry>,
    /// Frames in a row from one buffer share a reference to it, since each costs two atomic operations.
    lent: Vec<Bytes>,
    consumed: usize,
    /// How long the link takes over each frame.
    frame_time: Nanos,
    /// How many frames it takes for now.
    capacity: usize,
}

impl Batch {
    /// An empty batch for such a link.
    pub fn new(profile: LinkProfile) -> Self {
        Self {
            arena: vec![0; profile.batch_frames * profile.max_frame],
            entries: Vec::with_capacity(profile.batch_frames),
            lent: Vec::with_capacity(profile.batch_frames),
            consumed: 0,
            frame_time: Nanos::ZERO,
            capacity: profile.batch_frames,
            profile,
        }
    }

    /// The link that the batch is for.
    pub fn profile(&self) -> &LinkProfile {
        &self.profile
    }

    /// How many frames wait.
    pub fn len(&self) -> usize {
        self.entries.len() - self.consumed
    }

    /// Whether no frame waits.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Whether the link must take the waiting frames before another fits.
    pub fn is_full(&self) -> bool {
        self.entries.len() >= self.capacity
    }

    /// How many more frames fit.
    pub(crate) fn room(&self) -> usize {
        self.capacity.saturating_sub(self.entries.len())
    }

    /// The waiting frames, oldest first.
    #[inline]
    pub fn frames(&self) -> impl ExactSizeIterator<Item = Outgoing<'_>> + Clone {
        self.entries[self.consumed..].iter().map(
            #[inline(always)]
            |entry| {
                let Range { start, end } = entry.written;
                let parts = match &entry.spliced {
                    Some(splice @ Splice { at, .. }) => {
                        let payload = splice.payload(&self.lent);
                        [&self.arena[start..*at], payload, &self.arena[*at..end]]
                    }
                    None => [&self.arena[start..end], &[], &[]],
                };
                Outgoing { from: entry.from, to: entry.to, parts }
            },
        )
    }

    /// How many of the oldest frames, up to `limit`, form a run: they take the same way, and all
    /// but the last have the same size. The batch must not be empty.
    pub fn run_length(&self, limit: usize) -> usize {
        let (first, rest) = self.entries[self.consumed..].split_first().expect("a frame waits");
        let way = |it: &Entry| self.arena[it.written.start + FLAGS_OFFSET] & ADDRESSING_FLAGS;
        let mut length = 1;
        for frame in rest.iter().take(limit - 1) {
            if (frame.from, &frame.to, way(frame)) != (first.from, &first.to, way(first))
                || frame.written.len() > first.written.len()
            {
                break;
            }
            length += 1;
            if frame.written.len() < first.written.len() {
                break;
            }
        }
        length
    }

    /// The bytes of a non-empty run of waiting frames, for a link that does not gather.
    pub fn back_to_back(&self, frames: Range<usize>) -> &[u8] {
        let run = &self.entries[self.consumed..][frames];
        &self.arena[run[0].written.start..run[run.len() - 1].written.end]
    }

    /// Forgets the oldest `count` frames, which the link has sent or given up.
    pub fn consume(&mut self, count: usize) {
        self.consumed += count;
        if self.consumed >= self.entries.len() {
            self.entries.clear();
            self.lent.clear();
            self.consumed = 0;
        }
    }

    /// Learns how fast the link is. A slow call counts for little, as it may have been preempted.
    pub fn on_timed(&mut self, frames: usize, took: Nanos) {
        let ceiling = self.frame_time + self.frame_time / 8 + Nanos(100);
        self.frame_time = (took / frames as u64).min(ceiling);
    }

    /// Takes only as many frames as the link has lately sent in this time, or else all that fit.
    pub fn limit_time(&mut self, limit: Option<Nanos>) {
        let frames = limit.and_then(|limit| limit.0.checked_div(self.frame_time.0));
        let frames = frames.map_or(usize::MAX, |frames| frames as usize);
        self.capacity = frames.max(MIN_CAPACITY).min(self.profile.batch_frames);
    }

    /// How long a frame that has `behind` newer ones waits for those before it.
    pub(crate) fn lead_time(&self, behind: usize) -> Nanos {
        self.frame_time * self.len().saturating_sub(1 + behind) as u64
    }

    /// Adds a copy of a finished frame. Returns false if there is no room for it.
    pub fn push(&mut self, from: Port, to: Addr, frame: &[u8]) -> bool {
        let fits = !self.is_full() && frame.len() <= self.profile.max_frame;
        if fits {
            self.space()[..frame.len()].copy_from_slice(frame);
            self.commit(from, to, frame.len());
        }
        fits
    }

    /// Room for the next frame. The batch must not be full.
    #[inline(always)]
    pub(crate) fn space(&mut self) -> &mut [u8] {
        let start = self.used();
        &mut self.arena[start..start + self.profile.max_frame]
    }

    /// Makes a frame of the first `written` bytes of [`Self::space`].
    #[inline(always)]
    pub(crate) fn commit(&mut self, from: Port, to: Addr, written: usize) {
        let start = self.used();
        self.entries.push(Entry { from, to, written: start..start + written, spliced: None });
    }

    /// Adds zeros to the newest frame, which is finished and has nothing spliced in.
    pub(crate) fn pad_newest(&mut self, padding: usize) {
        let newest = &mut self.entries.last_mut().expect("a frame has been committed").written;
        self.arena[newest.end..][..padding].fill(0);
        newest.end += padding;
    }

    /// Has a range of `buffer` follow the first `at` bytes of the newest frame, without a copy.
    #[inline(always)]
    pub(crate) fn splice_into_newest(&mut self, at: usize, buffer: &Bytes, range: Range<usize>) {
        if self.lent.last().is_none_or(|last| last.as_ptr_range() != buffer.as_ptr_range()) {
            self.lent.push(buffer.clone());
        }
        let newest = self.entries.last_mut().expect("a frame has been committed");
        newest.spliced =
            Some(Splice { at: newest.written.start + at, lent: self.lent.len() - 1, range });
    }

    /// What was written of a waiting frame, and its spliced payload.
    #[inline]
    pub(crate) fn frame_mut(&mut self, index: usize) -> (&mut [u8], Option<&[u8]>) {
        let Entry { written, spliced, .. } = &self.entries[self.consumed + index];
        (
            &mut self.arena[written.clone()],
            spliced.as_ref().map(|splice| splice.payload(&self.lent)),
        )
    }

    #[inline(always)]
    fn used(&self) -> usize {
        self.entries.last().map_or(0, |entry| entry.written.end)
    }
}
