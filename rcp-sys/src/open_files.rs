//! Telling a shortage of descriptors from the faults that it looks like.

use std::io;

use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::Error;

/// The most that one step needs at a time: a socket and a ring each way, to a peer on this host.
const WORKING_ROOM: usize = 4;

/// The shortage that an error of the system reports, if it does.
pub(crate) fn shortage_in(error: &io::Error) -> Option<Error> {
    match error.raw_os_error()? {
        libc::EMFILE => Some(Error::TooManyOpenFiles),
        libc::ENFILE => Some(Error::TooManyOpenFilesInSystem),
        _ => None,
    }
}

/// Gives a shortage its remedy, and leaves any other error as it is.
pub(crate) fn explain(error: io::Error) -> io::Error {
    shortage_in(&error).map_or(error, Into::into)
}

/// Whether there is a shortage now. It is for failures that come without the system's error.
#[cold]
pub(crate) fn shortage() -> Option<Error> {
    let spare = (0..WORKING_ROOM).map(|_| EventFd::from_flags(EfdFlags::EFD_CLOEXEC));
    shortage_in(&spare.collect::<Result<Vec<_>, _>>().err()?.into())
}
