//! How devices are stacked: VLANs on their parents, and bonds and bridges on their members.

use std::io::{self, Cursor};
use std::os::fd::{AsFd, BorrowedFd};

use neli::FromBytesWithInput;
use neli::consts::nl::NlmF;
use neli::consts::rtnl::Rtm;
use neli::types::{Buffer, RtBuffer};

use super::device::{Device, Parent};
use super::netlink::Netlink;

const NETNSA_NSID: u16 = 1;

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
        if has_vlan(Device::all(&mut self.0)?, Parent::Beside(index)) {
            return Ok(true);
        }
        // A namespace may have gone since it was listed, or be closed to this process.
        let mut others =
            self.namespace_ids()?.into_iter().flat_map(|id| Device::all_in(&mut self.0, id));
        Ok(others.any(|devices| has_vlan(devices, Parent::Elsewhere(index))))
    }

    /// The ids by which this namespace knows others.
    fn namespace_ids(&mut self) -> io::Result<Vec<i32>> {
        // An `rtgenmsg` with its padding, which `neli`'s own type lacks.
        const HEADER: &[u8] = &[0; 4];
        self.0.request(Rtm::Getnsid, NlmF::DUMP, Buffer::from(HEADER), |message| {
            let rest = message.as_ref().get(HEADER.len()..)?;
            let attributes = RtBuffer::from_bytes_with_input(&mut Cursor::new(rest), rest.len());
            attributes.ok()?.get_attr_handle().get_attr_payload_as(NETNSA_NSID).ok()
        })
    }

    /// How many members the bond has that is the device or lies under it; zero if there is none.
    pub(crate) fn bond_members(&mut self, index: u32) -> io::Result<usize> {
        let all = Device::all(&mut self.0)?;
        let is_bond =
            |index| all.iter().any(|it| it.index == index && matches!(&*it.kind, "bond" | "team"));
        Ok(nics_under(&all, index).iter().filter(|nic| nic.master.is_some_and(is_bond)).count())
    }

    /// The NICs of this namespace on which the device's frames arrive, which may be itself.
    pub(crate) fn nics_under(&mut self, index: u32) -> io::Result<Vec<Device>> {
        Ok(nics_under(&Device::all(&mut self.0)?, index))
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

    #[cfg(feature = "lab")]
    #[test]
    fn the_devices_of_a_linked_namespace_are_listed() {
        crate::lab::test(|| {
            let lab = crate::lab::Lab::pair().build().unwrap();
            let mut topology = lab[0].run(Topology::open).unwrap();
            let [id] = topology.namespace_ids().unwrap()[..] else { panic!("not one neighbour") };
            let far_end = Device::all_in(&mut topology.0, id).unwrap().pop().unwrap();
            assert_eq!(far_end.mac, lab[1].mac().octets());
            assert!(far_end.is_veth() && matches!(far_end.parent, Some(Parent::Elsewhere(_))));
        });
    }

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
