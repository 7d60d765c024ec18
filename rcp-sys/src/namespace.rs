//! The network namespace, which each thread of a process can have for itself.

use std::fs;
use std::os::unix::fs::MetadataExt;

pub(crate) const OF_THIS_THREAD: &str = "/proc/thread-self/ns/net";

/// Tells network namespaces apart. Without `/proc` they all look the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Namespace(Option<u64>);

impl Namespace {
    /// The one in which the calling thread's new sockets are.
    pub fn current() -> Self {
        Self(fs::metadata(OF_THIS_THREAD).ok().map(|namespace| namespace.ino()))
    }
}

/// Names this thread's namespace among those of all hosts, and is zeros without `/proc`.
pub(crate) fn host_id() -> [u8; 8] {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
    let boot = boot.and_then(|id| u64::from_str_radix(id.replace('-', "").get(..16)?, 16).ok());
    boot.zip(Namespace::current().0).map_or(0, |(boot, namespace)| boot ^ namespace).to_be_bytes()
}
