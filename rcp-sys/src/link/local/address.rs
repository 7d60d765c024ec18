//! How the processes of one host name each other.

use std::os::fd::OwnedFd;
use std::{fs, io};

use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, socket};
use rcp_core::{Host, Multicast, Port};

use crate::link::LOCAL;

pub(super) const SOCKET_FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);

/// A space of ports on this host: that of an interface, by its index, or one of the constants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scope(pub u32);

impl Scope {
    /// The ports that `localhost` reaches.
    pub(crate) const LOCALHOST: Self = Self(0);
    /// The ports of the UDP link.
    pub(crate) const UDP: Self = Self(u32::MAX);

    /// The address of this host's processes in the scope.
    pub(crate) fn host(self) -> Host {
        LocalHost::Scope(self).host()
    }

    /// The abstract socket that the owner of `port` listens on. It dies with its process.
    pub(super) fn port_name(self, port: Port) -> nix::Result<UnixAddr> {
        UnixAddr::new_abstract(format!("rcp/{}/{port}", self.0).as_bytes())
    }

    /// The abstract socket of one listener of `set`.
    pub(super) fn member_name(self, set: Multicast, slot: u16) -> nix::Result<UnixAddr> {
        let selector = set.selector.map_or("all".into(), hex::encode);
        UnixAddr::new_abstract(format!("rcp/{}/{selector}/{}/{slot}", self.0, set.port).as_bytes())
    }
}

/// What a [`Host`] of the same-host link stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum LocalHost {
    /// The owners of ports in a scope.
    Scope(Scope),
    /// A socket in scope `home` that has sent to us in `target`, where it does not own its port.
    /// Our answers must appear to come from `target`.
    CrossScope { home: Scope, target: Scope },
    /// The listeners of the sets that have this selector.
    Set(Option<[u8; 4]>),
}

impl LocalHost {
    pub(super) fn host(self) -> Host {
        let (tag, first, second) = match self {
            Self::Scope(scope) => (0, scope.0, 0),
            Self::CrossScope { home, target } => (1, home.0, target.0),
            Self::Set(None) => (2, 0, 0),
            Self::Set(Some(selector)) => (3, u32::from_be_bytes(selector), 0),
        };
        let words = [first, second, tag].map(u32::to_be_bytes);
        Host::new(LOCAL, words.as_flattened())
    }

    #[inline]
    pub(super) fn parse(bytes: &[u8; 16]) -> Option<Self> {
        let (words, _) = bytes.as_chunks();
        let [first, second, tag] = [words[0], words[1], words[2]].map(u32::from_be_bytes);
        match tag {
            0 => Some(Self::Scope(Scope(first))),
            1 => Some(Self::CrossScope { home: Scope(first), target: Scope(second) }),
            2 => Some(Self::Set(None)),
            3 => Some(Self::Set(Some(first.to_be_bytes()))),
            _ => None,
        }
    }
}

/// The ports that are bound on this host, on any link.
pub(crate) fn local_ports() -> io::Result<Vec<Port>> {
    let names = abstract_names(&format!("rcp/{}/", Scope::LOCALHOST.0))?;
    let mut ports: Vec<_> = names.iter().filter_map(|name| name.parse().ok().map(Port)).collect();
    ports.sort_unstable();
    Ok(ports)
}

/// What follows `prefix` in the names of the abstract sockets of this thread's namespace.
pub(crate) fn abstract_names(prefix: &str) -> io::Result<Vec<String>> {
    let (table, prefix) = (fs::read("/proc/thread-self/net/unix")?, format!(" @{prefix}"));
    let table = String::from_utf8_lossy(&table);
    let names = table.lines().filter_map(|line| Some(line.split_once(&prefix)?.1.to_owned()));
    let mut names: Vec<_> = names.collect();
    // Each connection shows under its listener's name too.
    names.sort_unstable();
    names.dedup();
    Ok(names)
}

pub(super) fn unix_socket(kind: SockType) -> nix::Result<OwnedFd> {
    socket(AddressFamily::Unix, kind, SOCKET_FLAGS, None)
}
