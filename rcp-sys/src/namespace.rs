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
