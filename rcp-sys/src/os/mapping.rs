//! Memory that is shared with the kernel or with another process.

use std::ffi::c_void;
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;

use nix::sys::mman::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

pub(super) const CACHE_LINE: usize = 64;
const READ_WRITE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

/// A readable and writable mapping. Every access is checked against its bounds.
#[derive(Debug)]
pub(super) struct Mapping {
    start: NonNull<c_void>,
    len: usize,
}

// SAFETY: a mapping belongs to the process, not to a thread.
unsafe impl Send for Mapping {}

impl Mapping {
    /// Maps `len` bytes of a file or socket, from `offset` on.
    pub(super) fn shared(file: impl AsFd, offset: u64, len: usize) -> io::Result<Self> {
        let size = NonZeroUsize::new(len).ok_or(io::ErrorKind::InvalidInput)?;
        let offset = offset.try_into().map_err(|_| io::ErrorKind::InvalidInput)?;
        // SAFETY: the kernel picks a free address, so no existing memory is affected.
        let start = unsafe { mmap(None, size, READ_WRITE, MapFlags::MAP_SHARED, file, offset)? };
        Ok(Self { start, len })
    }

    /// Makes `len` bytes of zeros. They are shared, so that a fork does not move them away from
    /// under a device.
    pub(super) fn anonymous(len: usize) -> io::Result<Self> {
        let size = NonZeroUsize::new(len).ok_or(io::ErrorKind::InvalidInput)?;
        // SAFETY: the kernel picks a free address, so no existing memory is affected.
        let start = unsafe { mmap_anonymous(None, size, READ_WRITE, MapFlags::MAP_SHARED)? };
        Ok(Self { start, len })
    }

    /// The address of the `len` bytes at `offset`.
    #[inline]
    pub(super) fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset);
        self.start.as_ptr().cast::<u8>().wrapping_add(offset)
    }

    /// Asks for the cache line at `offset`. Done while polling, this fetches a frame from the
    /// writer's core before the word that announces it has changed.
    #[inline]
    pub(super) fn prefetch(&self, offset: usize) {
        let _line = self.start.as_ptr().cast::<i8>().wrapping_add(offset);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: this is only a hint, whatever the address, and every x86-64 processor has SSE.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_line);
        }
    }

    /// The word at `offset`, through which the two sides hand memory to each other.
    #[inline]
    pub(super) fn word(&self, offset: usize) -> &AtomicU32 {
        assert!(offset.is_multiple_of(align_of::<AtomicU32>()));
        // SAFETY: the word is aligned, lies in the mapping, and is valid whatever its bits.
        unsafe { AtomicU32::from_ptr(self.at(offset, size_of::<AtomicU32>()).cast()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and no borrow of it outlives `self`.
        let _ = unsafe { munmap(self.start, self.len) };
    }
}
