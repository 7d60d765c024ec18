//! Giving ports to sockets, and taking them back.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use rcp_core::names::{Addressing, Identity};
use rcp_core::{LinkProfile, Multicast, Port, Time};

use super::spin::Spinner;
use super::state::State;
use super::{Driver, Engine, Slot, SlotId};
use crate::config::Choices;
use crate::link::Link;
use crate::node_name::spellings;
use crate::{Error, LinkKind};

/// The ports that `:0` draws from.
const EPHEMERAL_PORTS: Range<u16> = 32768..61000;

impl Driver {
    /// Opens `port`, or any free one for zero, and `set` if given, for the engine that `make` builds.
    pub fn bind(
        self: &Arc<Self>,
        port: u16,
        set: Option<Multicast>,
        choices: &Choices,
        make: impl FnOnce(Port, &[LinkProfile], &dyn Fn(Multicast) -> Vec<rcp_core::Host>) -> Engine,
    ) -> io::Result<SlotId> {
        let mut state = self.state.lock();
        if choices.background {
            self.start_background(&mut state)?;
        }
        let State { links, last_drawn, .. } = &mut *state;
        let port = open_port(links.all_mut(), port, last_drawn)?;
        if let Some(Err(error)) = set.map(|set| state.join(set)) {
            state.links.all_mut().iter_mut().for_each(|link| link.close_port(port));
            return Err(error);
        }
        let engine = make(port, state.links.profiles(), &|set| {
            state.links.all().iter().map(|link| link.multicast_host(set)).collect()
        });
        let addressing = match (self.site.link, self.site.confinement.address) {
            (Some(LinkKind::Udp), Some(_)) => Addressing::Bound,
            (Some(LinkKind::Udp), None) => Addressing::PerPort,
            _ => Addressing::PerNode,
        };
        let key = choices.protocol.key.clone();
        let identity = Identity::new(spellings(&choices.name), port, key, addressing);
        let slot = Slot {
            engine,
            port,
            is_bound: true,
            is_owned: true,
            set,
            identity,
            answers: 0,
            waiters: Default::default(),
            spinner: Spinner::new(choices.wait),
            frames: 0,
            cadence: Default::default(),
        };
        state.board.names.add(&slot.identity);
        let id = state.board.slots.insert(slot);
        state.board.by_port.insert(port, id);
        if let Some(set) = set {
            state.board.listeners.entry(set.port).or_default().push(id);
        }
        state.board.touched.push(id);
        Ok(id)
    }
}

impl State {
    /// Closes the slot's port, whether or not its engine has finished.
    pub fn unbind(&mut self, id: SlotId) {
        let slot = &mut self.board.slots[id];
        if std::mem::take(&mut slot.is_bound) {
            slot.waiters.wake_all();
            self.timers.set(id, Time::NEVER);
            self.board.by_port.remove(&slot.port);
            self.board.names.remove(&slot.identity);
            self.links.all_mut().iter_mut().for_each(|link| link.close_port(slot.port));
            if let Some(set) = slot.set {
                self.leave(set, id);
            }
        }
        if !self.board.slots[id].is_owned {
            self.board.slots.remove(id);
        }
    }

    fn join(&mut self, set: Multicast) -> io::Result<()> {
        if !self.joined.contains_key(&set) {
            on_every_link(self.links.all_mut(), |link| link.join(set), |link| link.leave(set))?;
        }
        *self.joined.entry(set).or_default() += 1;
        Ok(())
    }

    fn leave(&mut self, set: Multicast, id: SlotId) {
        self.board.listeners.retain(|_, listeners| {
            listeners.retain(|listener| *listener != id);
            !listeners.is_empty()
        });
        let members = self.joined.entry(set).or_insert(1);
        *members -= 1;
        if *members == 0 {
            self.joined.remove(&set);
            self.links.all_mut().iter_mut().for_each(|link| link.leave(set));
        }
    }
}

/// Opens `wanted` on all the links, or any free port for zero.
pub(crate) fn open_port(
    links: &mut [Box<dyn Link>],
    wanted: u16,
    last_drawn: &mut Option<Port>,
) -> io::Result<Port> {
    // After the port that we drew last, so that the kernel's filter has few ranges.
    let start = last_drawn.map_or_else(|| fastrand::u16(EPHEMERAL_PORTS), |port| port.0 + 1);
    let ephemeral = (start..EPHEMERAL_PORTS.end).chain(EPHEMERAL_PORTS.start..start);
    let ephemeral = ephemeral.inspect(|&port| *last_drawn = Some(Port(port)));
    let candidates: &mut dyn Iterator<Item = u16> =
        if wanted == 0 { &mut { ephemeral } } else { &mut [wanted].into_iter() };
    for port in candidates.map(Port) {
        // The same-host link comes first, since it is the one that arbitrates.
        match on_every_link(links, |link| link.open_port(port), |link| link.close_port(port)) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            opened => return opened.map(|()| port),
        }
    }
    Err(if wanted == 0 { Error::NoFreePort } else { Error::PortInUse(wanted) }.into())
}

/// Does something on all the links or on none.
fn on_every_link(
    links: &mut [Box<dyn Link>],
    act: impl Fn(&mut dyn Link) -> io::Result<()>,
    undo: impl Fn(&mut dyn Link),
) -> io::Result<()> {
    for done in 0..links.len() {
        act(&mut *links[done])
            .inspect_err(|_| links[..done].iter_mut().for_each(|link| undo(&mut **link)))?;
    }
    Ok(())
}
