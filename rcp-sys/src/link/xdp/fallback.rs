//! When frames must come through the kernel's stack, though they leave by `AF_XDP`.

use std::{fmt, io};

use crate::interface::Topology;
use crate::link::ethernet::Ethernet;
use crate::link::shell::shell_word;
use crate::wording::LINK_PACKET;

/// Why no frame is steered to the sockets of an interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Fallback {
    /// A bond's own hook runs on its members, whose frames a socket on the bond refuses. And the
    /// generic hook of a stacked device would copy every packet that the NIC has merged for the
    /// host, with nothing left to bypass.
    Stacked { name: String, kind: String },
    /// A VLAN shares its parent's address, so without the tag its frames look like ours.
    StrippedTags { name: String },
    /// The same on a veth, which passes a tag beside the frame whatever it is told.
    VethWithVlan { name: String },
    /// Attaching anew can take seconds, which the other interfaces' sessions cannot wait. Frames
    /// then leave through the kernel too.
    Recreated { name: String },
}

impl Fallback {
    pub(super) fn find(ethernet: &Ethernet, topology: &mut Topology) -> io::Result<Option<Self>> {
        let device = ethernet.device();
        let name = device.name.clone();
        let with_a_vlan = if ethernet.generation() > 0 {
            return Ok(Some(Self::Recreated { name }));
        } else if device.is_stacked() {
            return Ok(Some(Self::Stacked { name, kind: device.kind.clone() }));
        } else if device.is_veth() {
            Self::VethWithVlan { name }
        } else if ethernet.ethtool().strips_vlan_tags() != Some(false) {
            Self::StrippedTags { name }
        } else {
            return Ok(None);
        };
        Ok(topology.has_vlan_on(device.index)?.then_some(with_a_vlan))
    }
}

/// The cause, a semicolon and the remedy, as in an error.
impl fmt::Display for Fallback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Recreated { .. } => "the xdp link goes through the kernel, because ",
            _ => "the xdp link only sends, and receives through the kernel, because ",
        })?;
        match self {
            Self::Stacked { name, kind } => {
                write!(f, "{name:?} ({kind}) gets its frames from another device; name a NIC, or ")
            }
            Self::StrippedTags { name } => write!(
                f,
                "{name:?} has a VLAN and strips its tags; run `sudo ethtool -K {} rxvlan off`, or ",
                shell_word(name)
            ),
            Self::VethWithVlan { name } => write!(f, "{name:?} has a VLAN and hides its tags; "),
            Self::Recreated { name } => {
                write!(f, "{name:?} has been created anew; restart the program, or ")
            }
        }?;
        write!(f, "use {LINK_PACKET}")
    }
}
