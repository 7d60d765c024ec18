//! The objects that libfabric holds, their tables of operations, and the way into Rust and back.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::slice;

use rcp_cluster::{Error, Refusal};

use crate::abi::{FI_ENOKEY, FI_EOTHER, FI_ETRUNC, fid};

/// One of libfabric's error numbers, which is positive.
#[derive(Clone, Copy, Debug)]
pub struct Errno(pub c_int);

pub type Result<T = (), E = Errno> = std::result::Result<T, E>;

pub const INVALID: Errno = Errno(libc::EINVAL);
pub const AGAIN: Errno = Errno(libc::EAGAIN);
pub const UNSUPPORTED: Errno = Errno(libc::ENOSYS);

impl From<&Error> for Errno {
    fn from(error: &Error) -> Self {
        Self(match error {
            Error::Lost { .. } => libc::EHOSTUNREACH,
            Error::Truncated { .. } => FI_ETRUNC,
            Error::Cancelled | Error::Refused(Refusal::Withdrawn) => libc::ECANCELED,
            Error::Refused(Refusal::UnknownKey) => FI_ENOKEY,
            Error::Refused(Refusal::OutOfBounds | Refusal::Forbidden) => libc::EACCES,
            Error::Busy => libc::EAGAIN,
            Error::Refused(_) | Error::Invalid(_) => libc::EINVAL,
            _ => libc::EIO,
        })
    }
}

impl From<Error> for Errno {
    /// Programs show only a number's text, so this prints the cause of what they cannot mend.
    fn from(error: Error) -> Self {
        if matches!(error, Error::Lost { .. } | Error::Io(_)) {
            complain(&error);
        }
        Self::from(&error)
    }
}

pub fn complain(error: &Error) {
    use std::io::Write;
    _ = std::io::stderr().write_all(format!("rcp: {error}\n").as_bytes());
}

/// Runs the body of a call that returns a count. No panic goes further.
#[inline]
pub fn counting(body: impl FnOnce() -> Result<usize>) -> isize {
    match catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Errno(FI_EOTHER))) {
        Ok(count) => count as isize,
        Err(Errno(number)) => -number as isize,
    }
}

/// The same for one that returns nothing. The value also serves where C expects an `int`.
#[inline]
pub fn call(body: impl FnOnce() -> Result) -> isize {
    counting(|| body().map(|()| 0))
}

/// The same for one that cannot fail.
pub fn always(body: impl FnOnce()) -> isize {
    call(|| {
        body();
        Ok(())
    })
}

/// Stands for any operation that the provider lacks. In C's calling convention it may ignore its arguments.
pub extern "C" fn unsupported() -> isize {
    -UNSUPPORTED.0 as isize
}

/// A table of operations. libfabric takes those beyond its size for absent.
#[repr(C)]
pub struct Table<const N: usize> {
    pub size: usize,
    pub functions: [*const (); N],
}

/// The address of a constant table of these functions, in the order of libfabric's struct.
macro_rules! table {
    ($($function:expr),* $(,)?) => {{
        const COUNT: usize = [$(stringify!($function)),*].len();
        const TABLE: &$crate::object::Table<COUNT> = &$crate::object::Table {
            size: size_of::<$crate::object::Table<COUNT>>(),
            functions: [$($function as *const ()),*],
        };
        std::ptr::from_ref(TABLE) as usize
    }};
}
pub(crate) use table;

/// Each of libfabric's objects is a `fid` and then up to seven words, mostly tables.
#[repr(C)]
pub struct Object<T> {
    fid: fid,
    words: [usize; 7],
    inner: T,
}

impl<T> Object<T> {
    /// Hands a new object to the caller. `ops` is the table that all objects have, which frees it.
    pub unsafe fn create(
        out: *mut *mut Self,
        (fclass, context, ops): (usize, usize, usize),
        given: &[usize],
        inner: T,
    ) -> Result {
        let mut words = [0; 7];
        words[..given.len()].copy_from_slice(given);
        let fid = fid { fclass, context, ops: ops as *const () };
        *out.as_mut().ok_or(INVALID)? = Box::into_raw(Box::new(Self { fid, words, inner }));
        Ok(())
    }

    /// The object behind a `fid`, if it is of the class that stands for `T`.
    pub unsafe fn cast<'a>(object: *const fid, class: usize) -> Option<&'a Self> {
        object.as_ref().filter(|it| it.fclass == class).map(|_| &*object.cast())
    }

    /// The table of one that can only be closed.
    pub fn plain_ops() -> usize {
        let table: &Table<4> = const {
            let (close, none) = (Self::close as *const (), unsupported as *const ());
            &Table { size: size_of::<Table<4>>(), functions: [close, none, none, none] }
        };
        std::ptr::from_ref(table) as usize
    }

    pub unsafe extern "C" fn close(object: *mut Self) -> isize {
        always(|| drop(Box::from_raw(object)))
    }
}

impl<T> std::ops::Deref for Object<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

/// A C array, whose pointer may be null if it is empty.
#[inline]
pub unsafe fn array<'a, T>(start: *const T, count: usize) -> &'a [T] {
    if count == 0 { &[] } else { slice::from_raw_parts(start, count) }
}

/// Copies as much as fits, and leaves the whole length in `room`.
pub unsafe fn copy_out(bytes: &[u8], to: *mut u8, room: &mut usize) -> bool {
    let len = bytes.len().min(std::mem::replace(room, bytes.len()));
    if len > 0 {
        to.copy_from(bytes.as_ptr(), len);
    }
    len == bytes.len()
}
