//! The caller's memory, while an operation has it.

use std::ops::Range;
use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;

use bytes::Bytes;

/// Memory that an operation reads.
#[derive(Debug)]
pub struct Source(Span);

/// Memory that an operation writes.
#[derive(Debug)]
pub struct Target(Span, #[expect(dead_code, reason = "it owns the span, if any")] Vec<u64>);

#[derive(Debug)]
struct Span {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the constructors' callers vouch for the memory, whichever thread uses it.
unsafe impl Send for Span {}
// SAFETY: the same.
unsafe impl Sync for Span {}

impl Span {
    fn new(start: *mut u8, len: usize) -> Self {
        Self { start: NonNull::new(start).unwrap_or(NonNull::dangling()), len }
    }
}

impl Source {
    /// # Safety
    ///
    /// The memory must stay readable and unchanged until the operation has completed or failed to
    /// start, or its endpoint has been dropped. `start` may be null if `len` is zero.
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        Self(Span::new(start.cast_mut(), len))
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: see `new`.
        unsafe { slice::from_raw_parts(self.0.start.as_ptr(), self.0.len) }
    }

    /// The same memory for the socket to send from. The operation must outlast the loan.
    pub(crate) fn lend(self) -> (Bytes, Loan) {
        let loan = Arc::new(());
        (Bytes::from_owner(Lent { source: self, _loan: Arc::clone(&loan) }), Loan(loan))
    }
}

struct Lent {
    source: Source,
    _loan: Arc<()>,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        self.source.bytes()
    }
}

#[derive(Debug)]
pub(crate) struct Loan(Arc<()>);

impl Loan {
    pub fn is_returned(&mut self) -> bool {
        Arc::get_mut(&mut self.0).is_some()
    }
}

impl Target {
    /// # Safety
    ///
    /// The memory must stay writable until the operation has completed or failed to start, the
    /// memory has been deregistered, or its endpoint has been dropped. Nothing else may use the bytes
    /// that an operation is using. `start` may be null if `len` is zero.
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self(Span::new(start, len), Vec::new())
    }

    /// One with memory of its own, which is aligned for every element.
    pub(crate) fn zeroed(len: usize) -> Self {
        let mut words = vec![0_u64; len.div_ceil(size_of::<u64>())];
        Self(Span::new(words.as_mut_ptr().cast(), len), words)
    }

    /// One with no room, into which a message is discarded.
    pub fn none() -> Self {
        Self::zeroed(0)
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len
    }

    /// A part, unless that is out of bounds. The rest may be in use meanwhile.
    pub(crate) fn part(&mut self, Range { start, end }: Range<usize>) -> Option<&mut [u8]> {
        let len = end.checked_sub(start).filter(|_| end <= self.0.len)?;
        // SAFETY: see `new`; the range lies within.
        Some(unsafe { slice::from_raw_parts_mut(self.0.start.as_ptr().add(start), len) })
    }

    /// Copies as much as fits.
    pub(crate) fn write(&mut self, offset: usize, bytes: &[u8]) {
        if let Some(room) = self.part(offset..self.len().min(offset.saturating_add(bytes.len()))) {
            room.copy_from_slice(&bytes[..room.len()]);
        }
    }
}
