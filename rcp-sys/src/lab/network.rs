//! One network namespace: that of a host, or that of the switch.

use std::sync::Arc;
use std::{fs, io, panic, thread};

use parking_lot::Mutex;

use super::error::{Doing, Result};
use crate::interface::netlink::Netlink;
use crate::os::lab::HostNamespaces;

#[derive(Debug)]
pub(super) struct Network {
    pub(super) namespaces: Arc<HostNamespaces>,
    pub(super) netlink: Mutex<Netlink>,
}

impl Network {
    /// An empty network. `settings` are paths under `/proc/sys/net` with their values.
    pub(super) fn new(host_name: &str, settings: &[(&str, &str)]) -> Result<Arc<Self>> {
        let network = on_new_thread(|| {
            let namespaces = Arc::new(HostNamespaces::unshare()?);
            nix::unistd::sethostname(host_name)?;
            for (path, value) in settings {
                match fs::write(format!("/proc/sys/net/{path}"), value) {
                    // A kernel that lacks a feature needs no setting for it.
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    written => written?,
                }
            }
            io::Result::Ok(Self { namespaces, netlink: Mutex::new(Netlink::routing()?) })
        });
        network.map(Arc::new).doing(format_args!("make the host {host_name:?}"))
    }

    /// Runs `work` on a thread that has entered this network.
    pub(super) fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_new_thread(|| {
            self.enter();
            work()
        })
    }

    pub(super) fn enter(&self) {
        self.namespaces.enter().expect("a thread with the lab's privileges can enter its hosts");
    }
}

fn on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|why| panic::resume_unwind(why))
}
