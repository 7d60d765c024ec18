//! Which frames the kernel puts into a packet socket's ring.
//!
//! Changing the filter has the kernel compile it, which is slow, so this has a lock of its own.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nix::errno::Errno;
use rcp_core::Multicast;

use super::filter;
use crate::link::Listener;
use crate::link::ethernet::multicast_mac;
use crate::link::ports::Ports;
use crate::os::fork::Generation;
use crate::os::packet::PacketSocket;

#[derive(Debug)]
pub(super) struct Subscriptions {
    socket: Arc<PacketSocket>,
    wanted: Mutex<Wanted>,
    generation: Generation,
}

#[derive(Debug)]
struct Wanted {
    interface: u32,
    ports: Ports,
    sets: Vec<Multicast>,
}

impl Subscriptions {
    /// Filters out all but the frames that everyone hears.
    pub fn new(socket: Arc<PacketSocket>, interface: u32) -> io::Result<Arc<Self>> {
        let wanted = Wanted { interface, ports: Ports::new(), sets: vec![Multicast::ECHOES] };
        let this = Self { socket, wanted: Mutex::new(wanted), generation: Generation::current() };
        this.move_to(interface)?;
        Ok(Arc::new(this))
    }

    /// Has the same frames pass from a new interface. The old one's memberships have gone with it.
    pub fn move_to(&self, interface: u32) -> nix::Result<()> {
        let mut wanted = self.wanted();
        wanted.interface = interface;
        wanted.sets.iter().try_for_each(|set| self.set_member(interface, *set, true))?;
        self.set_filter(&wanted)
    }

    pub fn add(self: &Arc<Self>, listener: Listener) -> io::Result<Subscription> {
        let mut wanted = self.wanted();
        if !wanted.ports.insert(listener) {
            return Err(Errno::EADDRINUSE.into());
        }
        let mut added = self.set_filter(&wanted);
        if let Listener::Set(set) = listener {
            wanted.sets.push(set);
            added = added.and_then(|()| self.set_member(wanted.interface, set, true));
        }
        drop(wanted);
        let subscription = Subscription { of: Arc::clone(self), listener };
        Ok(added.map(|()| subscription)?)
    }

    fn remove(&self, listener: Listener) {
        let mut wanted = self.wanted();
        wanted.ports.remove(listener);
        // If the old filter stays, the link discards what it lets through.
        _ = self.set_filter(&wanted);
        if let Some(place) = wanted.sets.iter().position(|it| Listener::Set(*it) == listener) {
            let set = wanted.sets.swap_remove(place);
            _ = self.set_member(wanted.interface, set, false);
        }
    }

    fn set_filter(&self, wanted: &Wanted) -> nix::Result<()> {
        self.socket.set_filter(&filter::program(wanted.interface, &wanted.ports))
    }

    fn set_member(&self, interface: u32, set: Multicast, is_member: bool) -> nix::Result<()> {
        match set.selector.map(|_| self.socket.set_member(interface, multicast_mac(set), is_member))
        {
            // An interface that has been removed gets its memberships if it returns.
            None | Some(Err(Errno::ENODEV)) => Ok(()),
            Some(result) => result,
        }
    }

    fn wanted(&self) -> MutexGuard<'_, Wanted> {
        self.wanted.lock().unwrap_or_else(PoisonError::into_inner)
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
