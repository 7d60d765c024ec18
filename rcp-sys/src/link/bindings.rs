//! Opening a port, and joining a multicast set, on all of a worker's links or on none.

use std::io::{self, ErrorKind};
use std::ops::Range;

use foldhash::HashMap;
use rcp_core::{Multicast, Port};

use super::Link;
use crate::Error;

/// The ports that `:0` draws from.
const EPHEMERAL_PORTS: Range<u16> = 32768..61000;

#[derive(Debug, Default)]
pub(crate) struct Bindings {
    /// How many ports want each set.
    joined: HashMap<Multicast, usize>,
    last_drawn: Option<Port>,
}

impl Bindings {
    /// Opens `wanted`, or any free port for zero, and joins `set`.
    pub fn open(
        &mut self,
        links: &mut [Box<dyn Link>],
        wanted: u16,
        set: Option<Multicast>,
    ) -> io::Result<Port> {
        let port = self.open_port(links, wanted)?;
        if let Some(set) = set {
            self.join(links, set).inspect_err(|_| self.close(links, port, None))?;
        }
        Ok(port)
    }

    /// Undoes [`Bindings::open`].
    pub fn close(&mut self, links: &mut [Box<dyn Link>], port: Port, set: Option<Multicast>) {
        links.iter_mut().for_each(|link| link.close_port(port));
        let Some(set) = set else { return };
        let ports = self.joined.entry(set).or_insert(1);
        *ports -= 1;
        if *ports == 0 {
            self.joined.remove(&set);
            links.iter_mut().for_each(|link| link.leave(set));
        }
    }

    fn open_port(&mut self, links: &mut [Box<dyn Link>], wanted: u16) -> io::Result<Port> {
        // After the port that was drawn last, so that the kernel's filter has few ranges.
        let start = self.last_drawn.map_or_else(|| fastrand::u16(EPHEMERAL_PORTS), |it| it.0 + 1);
        let ephemeral = (start..EPHEMERAL_PORTS.end).chain(EPHEMERAL_PORTS.start..start);
        let ephemeral = ephemeral.inspect(|&port| self.last_drawn = Some(Port(port)));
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

    fn join(&mut self, links: &mut [Box<dyn Link>], set: Multicast) -> io::Result<()> {
        if !self.joined.contains_key(&set) {
            on_every_link(links, |link| link.join(set), |link| link.leave(set))?;
        }
        *self.joined.entry(set).or_default() += 1;
        Ok(())
    }
}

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
