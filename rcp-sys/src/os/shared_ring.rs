//! A queue of frames from one process to another, in a sealed memfd.
//!
//! Neither side trusts the other. Each keeps its own position, takes no offset from the shared
//! memory, and makes no reference to it other than to atomic words. The worst that a peer can do
//! is to lose or garble the frames of its own ring.
//!
//! A slot announces itself by a stamp in front of the frame, so a short frame reaches the other
//! core without the reader fetching a shared index.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::{io, ptr};

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};

use super::mapping::{CACHE_LINE, Mapping};

/// How many frames a ring holds.
pub(crate) const SLOTS: u32 = 256;
/// The longest frame.
pub(crate) const MAX_FRAME: usize = 16 << 10;

// The two control words lie 128 bytes apart, because processors fetch cache lines in pairs.
/// How many frames the reader has taken.
const TAKEN: usize = 0;
/// Whether the reader wants to be told of the next frame.
const WAKEUP_WANTED: usize = 128;
const FIRST_SLOT: usize = 256;

/// A slot is a stamp, a length and room for a short frame.
const SLOT_BYTES: usize = 256;
const LENGTH_IN_SLOT: usize = 4;
const FRAME_IN_SLOT: usize = 8;

/// Each slot also has a buffer for a long frame, whose pages cost nothing until they are used.
const FIRST_BUFFER: usize = FIRST_SLOT + SLOTS as usize * SLOT_BYTES;
const RING_BYTES: usize = FIRST_BUFFER + SLOTS as usize * MAX_FRAME;

fn slot_offset(position: u32) -> usize {
    FIRST_SLOT + (position % SLOTS) as usize * SLOT_BYTES
}

fn frame_offset(position: u32, len: usize) -> usize {
    if len <= SLOT_BYTES - FRAME_IN_SLOT {
        slot_offset(position) + FRAME_IN_SLOT
    } else {
        FIRST_BUFFER + (position % SLOTS) as usize * MAX_FRAME
    }
}

/// The sending end of a ring.
#[derive(Debug)]
pub(crate) struct RingWriter {
    memory: Mapping,
    written: u32,
    /// The reader's count when we last looked, which we do only when the ring seems full.
    taken: u32,
}

impl RingWriter {
    /// Makes a ring, and the descriptor from which another process makes its [`RingReader`].
    pub(crate) fn create() -> io::Result<(Self, OwnedFd)> {
        let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
        let file = File::from(memfd_create("rcp-ring", flags)?);
        file.set_len(RING_BYTES as u64)?;
        let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
        fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
        let memory = Mapping::shared(&file, 0, RING_BYTES)?;
        Ok((Self { memory, written: 0, taken: 0 }, file.into()))
    }

    /// Adds the frame made of `parts`. Returns false if it is too long or the ring is full.
    #[inline]
    pub(crate) fn push(&mut self, parts: [&[u8]; 3]) -> bool {
        let len = parts.iter().map(|part| part.len()).sum();
        if len > MAX_FRAME || !self.has_room() {
            return false;
        }
        let mut offset = frame_offset(self.written, len);
        for part in parts.into_iter().filter(|part| !part.is_empty()) {
            let place = self.memory.at(offset, part.len());
            // SAFETY: the place lies in the mapping, into which no slice points.
            unsafe { ptr::copy_nonoverlapping(part.as_ptr(), place, part.len()) };
            offset += part.len();
        }
        let slot = slot_offset(self.written);
        self.written = self.written.wrapping_add(1);
        self.memory.word(slot + LENGTH_IN_SLOT).store(len as u32, Relaxed);
        self.memory.word(slot).store(self.written, Release);
        true
    }

    /// Whether the reader must be woken for what has been pushed. True once for each request.
    #[inline]
    pub(crate) fn take_wakeup_request(&self) -> bool {
        // With the reader's fence: either it sees the frame, or we see its request.
        fence(SeqCst);
        let wanted = self.memory.word(WAKEUP_WANTED);
        wanted.load(Relaxed) != 0 && wanted.swap(0, Relaxed) != 0
    }

    fn has_room(&mut self) -> bool {
        if self.written.wrapping_sub(self.taken) >= SLOTS {
            self.taken = self.memory.word(TAKEN).load(Acquire);
        }
        self.written.wrapping_sub(self.taken) < SLOTS
    }
}

/// The receiving end of a ring.
#[derive(Debug)]
pub(crate) struct RingReader {
    memory: Mapping,
    taken: u32,
}

impl RingReader {
    /// Maps a ring that a peer has sent, unless touching it could ever raise `SIGBUS`: as it
    /// would in a file that can shrink, or in huge pages that can run out.
    pub(crate) fn adopt(ring: OwnedFd) -> io::Result<Self> {
        let file = File::from(ring);
        let seals = SealFlag::from_bits_truncate(fcntl(&file, FcntlArg::F_GET_SEALS)?);
        let is_safe = seals.contains(SealFlag::F_SEAL_SHRINK)
            && fstatfs(&file)?.filesystem_type() == TMPFS_MAGIC
            && file.metadata()?.len() == RING_BYTES as u64;
        if !is_safe {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok(Self { memory: Mapping::shared(&file, 0, RING_BYTES)?, taken: 0 })
    }

    #[inline]
    pub(crate) fn has_frame(&self) -> bool {
        self.memory.word(slot_offset(self.taken)).load(Acquire) == self.taken.wrapping_add(1)
    }

    /// Takes the oldest frame, as a copy that the writer can no longer change.
    #[inline]
    pub(crate) fn pop<'a>(&mut self, copy: &'a mut [u8; MAX_FRAME]) -> Option<&'a [u8]> {
        self.memory.prefetch(slot_offset(self.taken) + CACHE_LINE);
        if !self.has_frame() {
            return None;
        }
        let len = self.memory.word(slot_offset(self.taken) + LENGTH_IN_SLOT).load(Relaxed);
        let len = (len as usize).min(MAX_FRAME);
        let frame = self.memory.at(frame_offset(self.taken, len), len);
        // SAFETY: both ranges are in bounds. A writer that breaks the rules can only change
        // which bytes are copied, and nothing looks at them before the copy is complete.
        unsafe { ptr::copy_nonoverlapping(frame, copy.as_mut_ptr(), len) };
        self.taken = self.taken.wrapping_add(1);
        self.memory.word(TAKEN).store(self.taken, Release);
        Some(&copy[..len])
    }

    /// Asks to be woken for the next frame. One that [`Self::has_frame`] then misses will do so.
    pub(crate) fn request_wakeup(&self) {
        self.memory.word(WAKEUP_WANTED).store(1, Relaxed);
        fence(SeqCst);
    }

    /// Spares the writer the system call, since the ring is being polled.
    pub(crate) fn cancel_wakeup(&self) {
        self.memory.word(WAKEUP_WANTED).store(0, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    fn ring() -> (RingWriter, RingReader, File) {
        let (writer, file) = RingWriter::create().unwrap();
        (writer, RingReader::adopt(file.try_clone().unwrap()).unwrap(), file.into())
    }

    fn random_bytes(random: &mut fastrand::Rng, len: usize) -> Vec<u8> {
        (0..len).map(|_| random.u8(..)).collect()
    }

    #[test]
    fn frames_of_every_size_survive_many_laps_and_the_end_of_the_count() {
        let (mut writer, mut reader, _) = ring();
        let start = u32::MAX - 300;
        (writer.written, writer.taken, reader.taken) = (start, start, start);
        reader.memory.word(TAKEN).store(start, Relaxed);
        let mut random = fastrand::Rng::with_seed(1);
        for len in (0..1000).chain([MAX_FRAME]) {
            let frame = random_bytes(&mut random, len);
            assert!(writer.push([&frame[..len / 3], &frame[len / 3..len / 2], &frame[len / 2..]]));
            assert_eq!(reader.pop(&mut [0; MAX_FRAME]), Some(&frame[..]));
        }
        assert!(!reader.has_frame());
    }

    #[test]
    fn a_full_ring_refuses_frames_until_one_is_taken() {
        let (mut writer, mut reader, _) = ring();
        assert!((0..SLOTS).all(|number| writer.push([&number.to_be_bytes(), &[], &[]])));
        assert!(!writer.push([b"extra", &[], &[]]));
        assert_eq!(reader.pop(&mut [0; MAX_FRAME]), Some(&[0; 4][..]));
        assert!(writer.push([b"extra", &[], &[]]));
    }

    #[test]
    fn the_reader_is_woken_once_for_each_request() {
        let (writer, reader, _) = ring();
        assert!(!writer.take_wakeup_request());
        reader.request_wakeup();
        assert!(writer.take_wakeup_request());
        assert!(!writer.take_wakeup_request());
    }

    #[test]
    fn scribbling_yields_only_frames_within_the_limit() {
        let (mut writer, mut reader, file) = ring();
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..2 * SLOTS {
            file.write_all_at(&random_bytes(&mut random, FIRST_BUFFER), 0).unwrap();
            writer.push([b"frame", &[], &[]]);
            let slot = slot_offset(reader.taken);
            writer.memory.word(slot).store(reader.taken + 1, Relaxed);
            assert!(reader.pop(&mut [0; MAX_FRAME]).is_some());
        }
    }

    #[test]
    fn memory_that_could_vanish_is_refused() {
        let memfd = |len, seals| {
            let file = File::from(memfd_create("test", MFdFlags::MFD_ALLOW_SEALING).unwrap());
            file.set_len(len as u64).unwrap();
            fcntl(&file, FcntlArg::F_ADD_SEALS(seals)).unwrap();
            OwnedFd::from(file)
        };
        assert!(RingReader::adopt(memfd(RING_BYTES, SealFlag::F_SEAL_SHRINK)).is_ok());
        assert!(RingReader::adopt(memfd(RING_BYTES, SealFlag::empty())).is_err());
        assert!(RingReader::adopt(memfd(RING_BYTES - 1, SealFlag::F_SEAL_SHRINK)).is_err());
        assert!(ring().2.set_len(0).is_err());
    }
}
