//! Which frames the kernel puts into a packet socket's ring.
//!
//! Changing the filter has the kernel compile it, which is slow, so this has a lock of its own.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nix::errno::Errno;

use super::filter;
use crate::link::Listener;
use crate::link::ethernet::multicast_mac;
use crate::link::ports::Ports;
use crate::os::fork::Generation;
use crate::os::packet::PacketSocket;

#[derive(Debug)]
pub(super) struct Subscriptions {
    socket: Arc<PacketSocket>,
    interface: u32,
    ports: Mutex<Ports>,
    generation: Generation,
}

impl Subscriptions {
    /// Filters out all but the frames that everyone hears.
    pub fn new(socket: Arc<PacketSocket>, interface: u32) -> io::Result<Arc<Self>> {
        let (ports, generation) = (Mutex::new(Ports::new()), Generation::current());
        let this = Self { socket, interface, ports, generation };
        this.set_filter(&this.ports())?;
        Ok(Arc::new(this))
    }

    pub fn add(self: &Arc<Self>, listener: Listener) -> io::Result<Subscription> {
        self.set_member(listener, true)?;
        let mut ports = self.ports();
        if !ports.insert(listener) {
            return Err(Errno::EADDRINUSE.into());
        }
        let filtered = self.set_filter(&ports);
        drop(ports);
        let subscription = Subscription { of: Arc::clone(self), listener };
        Ok(filtered.map(|()| subscription)?)
    }

    fn remove(&self, listener: Listener) {
        let mut ports = self.ports();
        ports.remove(listener);
        // If the old filter stays, the link discards what it lets through.
        _ = self.set_filter(&ports);
        // This fails only if the interface is gone, and the membership with it.
        _ = self.set_member(listener, false);
    }

    fn set_filter(&self, ports: &Ports) -> nix::Result<()> {
        self.socket.set_filter(&filter::program(self.interface, ports))
    }

    fn set_member(&self, listener: Listener, is_member: bool) -> nix::Result<()> {
        match listener {
            Listener::Set(set) if set.selector.is_some() => {
                self.socket.set_member(self.interface, multicast_mac(set), is_member)
            }
            _ => Ok(()),
        }
    }

    fn ports(&self) -> MutexGuard<'_, Ports> {
        self.ports.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A listener's frames pass for as long as this lives.
#[derive(Debug)]
pub(super) struct Subscription {
    of: Arc<Subscriptions>,
    listener: Listener,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        // After a fork the socket is still the parent's.
        if !self.of.generation.is_inherited() {
            self.of.remove(self.listener);
        }
    }
}
