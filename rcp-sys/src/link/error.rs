//! Why a link cannot be opened, or has ended.

use std::io::{self, ErrorKind};

use rcp_core::wire::MIN_FRAME;

use super::privilege::Situation;
use super::shell::shell_word;
use crate::interface::MAX_INTERFACES;
use crate::wording::{INTERFACE, LINK_PACKET, LINK_UDP};

/// A fault of the interface or of this process's rights. Each message ends with its remedy.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LinkError {
    /// The process may not use raw frames. The message says what keeps the capability from it.
    #[error(
        "the {link} link needs {}{explanation}, or use {LINK_UDP}, which needs no privilege",
        capabilities.to_uppercase()
    )]
    #[non_exhaustive]
    MissingPrivilege {
        /// The link's name.
        link: &'static str,
        /// What it needs, as `setcap` spells it.
        capabilities: &'static str,
        /// The part of the message with the causes and the remedy.
        explanation: String,
    },
    /// No interface has the name, or an address in the subnet, that was asked for.
    #[error(
        "no interface matches {wanted:?}; give {INTERFACE} one of: {}",
        present.join(", ")
    )]
    UnknownInterface {
        /// The name or subnet.
        wanted: String,
        /// The interfaces of this host.
        present: Vec<String>,
    },
    /// Several interfaces would do.
    #[error(
        "several interfaces could be meant; give {INTERFACE} one of: {}",
        candidates.join(", ")
    )]
    AmbiguousInterface {
        /// Those interfaces.
        candidates: Vec<String>,
    },
    /// More interfaces are named than a socket can use.
    #[error("{count} interfaces are named; give {INTERFACE} {MAX_INTERFACES} at most")]
    TooManyInterfaces {
        /// How many.
        count: usize,
    },
    /// No interface seems to lead to other hosts.
    #[error(
        "no Ethernet interface to other hosts is up among: {}; bring one up, name one with \
         {INTERFACE}, or stay on this host with localhost:PORT",
        present.join(", ")
    )]
    NoInterface {
        /// The interfaces of this host.
        present: Vec<String>,
    },
    /// The interface is switched off.
    #[error("interface {name:?} is down; run `sudo ip link set {} up`", shell_word(name))]
    InterfaceDown {
        /// The interface.
        name: String,
    },
    /// The interface does not carry Ethernet frames.
    #[error("interface {name:?} is not Ethernet; choose another, or use {LINK_UDP}")]
    NotEthernet {
        /// The interface.
        name: String,
    },
    /// The interface's frames go to a bond or bridge.
    #[error("interface {name:?} is part of a bond or bridge; give that to {INTERFACE} instead")]
    InterfaceIsMember {
        /// The interface.
        name: String,
    },
    /// The interface shares its parent's MAC address, and is handed frames by their IP address.
    #[error(
        "interface {name:?} is an ipvlan, which receives only IP; use {LINK_UDP}, \
         or a macvlan in its place"
    )]
    InterfaceIsIpvlan {
        /// The interface.
        name: String,
    },
    /// The interface's frames are too short for the protocol.
    #[error(
        "interface {name:?} has an MTU of {mtu}, and RCP needs {MIN_FRAME}; \
         run `sudo ip link set {} mtu 1500`",
        shell_word(name)
    )]
    MtuTooSmall {
        /// The interface.
        name: String,
        /// Its MTU.
        mtu: usize,
    },
    /// The interface no longer exists.
    #[error("interface {name:?} was removed; bind again when it is back")]
    InterfaceRemoved {
        /// The interface.
        name: String,
    },
    /// The UDP port is one of those that the system keeps for root.
    #[error("UDP port {port} needs a privilege; choose a port from 1024 on")]
    PrivilegedPort {
        /// The port.
        port: u16,
    },
    /// Another program has the interface's XDP hook or one of its queues.
    #[error(
        "another program or worker already uses XDP on interface {name:?}; use {LINK_PACKET} beside it"
    )]
    XdpInUse {
        /// The interface.
        name: String,
    },
    /// The kernel or the driver lacks something that the xdp link needs.
    #[error(
        "cannot use XDP on interface {name:?}: {cause}; it needs Linux 5.9, or 6.6 for jumbo \
         frames, with AF_XDP built in; use {LINK_PACKET}"
    )]
    XdpUnsupported {
        /// The interface.
        name: String,
        /// What the system said.
        cause: String,
    },
    /// The process may not lock enough memory for the xdp link's buffers.
    #[error(
        "the xdp link must lock {kibibytes} KiB of memory, more than is left of this user's \
         limit; raise `ulimit -l`, or use {LINK_PACKET}"
    )]
    MemoryLockLimit {
        /// The least that would do.
        kibibytes: usize,
    },
    /// Too many processes of this host listen to one group.
    #[error("{limit} processes on this host are in the group already; share a receiver among them")]
    TooManyLocalMembers {
        /// How many can.
        limit: u16,
    },
}

debug_as_display!(LinkError);

impl LinkError {
    /// To be called on the thread that was refused, since capabilities belong to threads.
    pub(super) fn missing_privilege(link: &'static str, capabilities: &'static str) -> Self {
        let explanation = Situation::of_this_thread().explain(capabilities);
        Self::MissingPrivilege { link, capabilities, explanation }
    }

    /// Whether it rules out raw frames on the interface, and leaves UDP possible.
    pub(super) fn spares_udp(&self) -> bool {
        matches!(
            self,
            Self::MissingPrivilege { .. }
                | Self::NotEthernet { .. }
                | Self::InterfaceIsIpvlan { .. }
        )
    }

    /// The kind of the [`io::Error`] that carries this cause.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::MissingPrivilege { .. } | Self::PrivilegedPort { .. } => {
                ErrorKind::PermissionDenied
            }
            Self::UnknownInterface { .. } | Self::NoInterface { .. } => ErrorKind::NotFound,
            Self::AmbiguousInterface { .. }
            | Self::TooManyInterfaces { .. }
            | Self::NotEthernet { .. }
            | Self::InterfaceIsMember { .. }
            | Self::InterfaceIsIpvlan { .. }
            | Self::MtuTooSmall { .. } => ErrorKind::InvalidInput,
            Self::InterfaceDown { .. } | Self::InterfaceRemoved { .. } => ErrorKind::NetworkDown,
            Self::XdpInUse { .. } => ErrorKind::ResourceBusy,
            Self::XdpUnsupported { .. } => ErrorKind::Unsupported,
            Self::MemoryLockLimit { .. } => ErrorKind::OutOfMemory,
            Self::TooManyLocalMembers { .. } => ErrorKind::AddrInUse,
        }
    }
}

impl From<LinkError> for io::Error {
    fn from(error: LinkError) -> Self {
        Self::new(error.kind(), error)
    }
}
