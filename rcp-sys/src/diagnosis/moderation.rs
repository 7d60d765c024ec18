//! Interrupt moderation, which delays frames on every link.

use std::io;

use crate::Interface;
use crate::interface::{Device, Topology};
use crate::os::ethtool::Ethtool;

/// How a NIC holds back the interrupt that tells of a received frame, as `ethtool -c` shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Moderation {
    /// The NIC's interface.
    pub nic: String,
    /// The longest delay in microseconds. To some of Intel's drivers, 1 to 4 name adaptive modes.
    pub rx_usecs: u32,
    /// Whether the driver changes the delay with the load.
    pub is_adaptive: bool,
}

/// The setting of each NIC under `interface` whose driver reports one.
pub fn interrupt_moderation(interface: &Interface) -> io::Result<Vec<Moderation>> {
    let mut topology = Topology::open()?;
    let nics = topology.nics_under(interface.index)?;
    let of = |Device { name, .. }| {
        let it = Ethtool::new(&topology, &name).coalescing()?;
        Some(Moderation { nic: name, rx_usecs: it.rx_usecs, is_adaptive: it.adaptive_rx != 0 })
    };
    Ok(nics.into_iter().filter_map(of).collect())
}
