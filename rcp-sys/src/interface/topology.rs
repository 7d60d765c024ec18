//! How devices are stacked: VLANs on their parents, and bonds and bridges on their members.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use super::netlink::{Device, Netlink, Parent};

/// Answers for the namespace in which it was opened, whichever thread asks.
#[derive(Debug)]
pub(crate) struct Topology(Netlink);

impl Topology {
    pub(crate) fn open() -> io::Result<Self> {
        Netlink::routing().map(Self)
    }

    /// Whether a VLAN is built on the device, here or in a namespace that this one has an id for.
    /// It gets one when a device is moved there, or is linked to one there.
    pub(crate) fn has_vlan_on(&mut self, index: u32) -> io::Result<bool> {
        let has_vlan = |devices: Vec<Device>, parent| {
            devices.iter().any(|it| it.is_vlan() && it.parent == Some(parent))
        };
        if has_vlan(self.0.devices()?, Parent::Beside(index)) {
            return Ok(true);
        }
        // A namespace may have gone since it was listed, or be closed to this process.
        let mut others = self.0.namespaces()?.into_iter().flat_map(|id| self.0.devices_in(id));
        Ok(others.any(|devices| has_vlan(devices, Parent::Elsewhere(index))))
    }

    /// The NICs of this namespace on which the device's frames arrive, which may be itself.
    pub(crate) fn nics_under(&mut self, index: u32) -> io::Result<Vec<Device>> {
        Ok(nics_under(&self.0.devices()?, index))
    }
}

impl AsFd for Topology {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The kernel allows no loop in a stack.
fn nics_under(all: &[Device], index: u32) -> Vec<Device> {
    let Some(device) = all.iter().find(|it| it.index == index) else { return Vec::new() };
    if !device.is_stacked() {
        return vec![device.clone()];
    }
    let is_under =
        |it: &&Device| it.master == Some(index) || device.parent == Some(Parent::Beside(it.index));
    all.iter().filter(is_under).flat_map(|it| nics_under(all, it.index)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nics_are_found_through_vlans_bonds_and_bridges() {
        let device = |index, kind: &str, master, parent| Device {
            index,
            kind: kind.into(),
            master,
            parent,
            ..Device::default()
        };
        let all = [
            device(1, "", Some(3), None),
            device(2, "", Some(3), None),
            device(3, "bond", None, None),
            device(4, "vlan", Some(5), Some(Parent::Beside(3))),
            device(5, "bridge", None, None),
            device(6, "macvlan", None, Some(Parent::Elsewhere(1))),
            device(7, "veth", None, Some(Parent::Beside(8))),
            device(8, "veth", None, Some(Parent::Beside(7))),
        ];
        let under = |index| nics_under(&all, index).iter().map(|it| it.index).collect::<Vec<_>>();
        assert_eq!([1, 5, 6, 7].map(under), [vec![1], vec![1, 2], vec![], vec![7]]);
    }
}
