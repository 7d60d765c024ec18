//! An operation's list of buffers as one piece of memory.

use rcp_cluster::endpoint::{Source, Target};

use crate::abi::iovec;
use crate::info::IOV_LIMIT;
use crate::object::{INVALID, Result, array};

/// Stands in for several buffers, or for one that the caller wants back at once.
pub struct Bounce {
    bytes: Vec<u8>,
    /// The address and length of each buffer that it is to be copied to.
    parts: Vec<(usize, usize)>,
}

impl Bounce {
    /// Copies the first `len` bytes to where they belong.
    pub unsafe fn scatter(&self, len: usize) {
        let mut rest = &self.bytes[..len.min(self.bytes.len())];
        for &(start, room) in self.parts.iter().filter(|(_, room)| *room > 0) {
            let part = rest.split_off(..room.min(rest.len())).unwrap_or_default();
            (start as *mut u8).copy_from(part.as_ptr(), part.len());
        }
    }
}

#[inline]
pub fn check(parts: &[iovec]) -> Result {
    let is_null = |part: &iovec| part.iov_base.is_null() && part.iov_len > 0;
    (parts.len() <= IOV_LIMIT && !parts.iter().any(is_null)).then_some(()).ok_or(INVALID)
}

pub fn total_len(parts: &[iovec]) -> usize {
    parts.iter().map(|part| part.iov_len).sum()
}

pub unsafe fn gather(parts: &[iovec]) -> Vec<u8> {
    Vec::from_iter(parts.iter().map(|part| array(part.iov_base, part.iov_len))).concat()
}

/// The bounce buffer must be kept until the operation has completed.
#[inline]
pub unsafe fn source(parts: &[iovec], must_copy: bool) -> Result<(Source, Option<Box<Bounce>>)> {
    check(parts)?;
    match parts {
        [only] if !must_copy => Ok((Source::new(only.iov_base, only.iov_len), None)),
        _ => {
            let bytes = gather(parts);
            Ok((
                Source::new(bytes.as_ptr(), bytes.len()),
                Some(Box::new(Bounce { bytes, parts: Vec::new() })),
            ))
        }
    }
}

#[inline]
pub unsafe fn target(parts: &[iovec]) -> Result<(Target, Option<Box<Bounce>>)> {
    check(parts)?;
    match parts {
        [only] => Ok((Target::new(only.iov_base, only.iov_len), None)),
        _ => {
            let mut bytes = vec![0; total_len(parts)];
            let parts = parts.iter().map(|part| (part.iov_base as usize, part.iov_len)).collect();
            Ok((
                Target::new(bytes.as_mut_ptr(), bytes.len()),
                Some(Box::new(Bounce { bytes, parts })),
            ))
        }
    }
}
