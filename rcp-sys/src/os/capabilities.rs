//! What decides whether a capability can be had, and whether it counts.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::ptr;

use nix::NixPath;
use nix::errno::Errno;

/// Whether the file system of `path` has the attribute that `setcap` writes.
pub(crate) fn can_store_capabilities(path: &Path) -> bool {
    let name = c"security.capability";
    // SAFETY: both strings end in NUL, and with a size of zero the kernel writes nothing.
    let size = path.with_nix_path(|path| unsafe {
        libc::getxattr(path.as_ptr(), name.as_ptr(), ptr::null_mut(), 0)
    });
    size.and_then(Errno::result) != Err(Errno::EOPNOTSUPP)
}

/// Whether `namespace` belongs to a user namespace over which this process can have no power.
pub(crate) fn is_owned_outside(namespace: &File) -> bool {
    // SAFETY: this request takes no argument.
    let owner = Errno::result(unsafe { libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_USERNS) });
    // SAFETY: the kernel has just made the descriptor, and nothing else knows it.
    owner.map(|owner| drop(unsafe { OwnedFd::from_raw_fd(owner) })) == Err(Errno::EPERM)
}
