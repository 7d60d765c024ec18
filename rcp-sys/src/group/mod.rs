//! Reliable multicast and broadcast.

mod receiver;
mod sender;

use std::io;
use std::io::ErrorKind::AddrInUse;
use std::sync::Arc;

use rcp_core::group::GroupName;
use rcp_core::{MachineConfig, Multicast, Port};

pub use self::receiver::{GroupReceiver, Origin};
pub use self::sender::{GroupEvent, GroupSender, Member};
use crate::driver::Driver;
use crate::link::Reach;
use crate::socket::Binding;
use crate::worker::Protocol;
use crate::{Config, Error};

/// Whom a [`GroupSender`] reaches. Any text converts into the group of that name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group(Kind);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Kind {
    Named(String),
    Broadcast(u16),
}

impl Group {
    /// Every receiver that has joined this port, reached through the link's broadcast address.
    /// These ports are apart from those of sockets, and any number of receivers can share one.
    pub fn broadcast(port: u16) -> Self {
        Self(Kind::Broadcast(port))
    }

    /// Binds a port for one end of the group, which listens to the set that `heard` picks.
    /// It is the first of the `preferred` ports that is free, or else any.
    fn bind(
        &self,
        config: &Config,
        heard: fn(&GroupName) -> Multicast,
        preferred: fn(&GroupName, &str) -> Vec<u16>,
        make: impl Fn(GroupName, &str, MachineConfig<'_>) -> Protocol,
    ) -> io::Result<Arc<Binding>> {
        let bad = |value: &str, expected| Error::BadSetting {
            setting: "a group",
            value: value.into(),
            expected,
        };
        let name = match &self.0 {
            Kind::Named(name) if name.is_empty() => return Err(bad(name, "a name").into()),
            Kind::Broadcast(0) => return Err(bad("port 0", "a port from 1 to 65535").into()),
            Kind::Named(name) => GroupName::named(name),
            Kind::Broadcast(port) => GroupName::broadcast(Port(*port)),
        };
        let choices = config.settle()?;
        let driver = Driver::find(&choices, Reach::Network)?;
        let bind = |port| {
            Binding::new(Arc::clone(&driver), port, Some(heard(&name)), choices.clone(), |config| {
                make(name, &choices.name, config)
            })
        };
        let mut attempts = preferred(&name, &choices.name).into_iter().map(bind);
        let found = attempts.find(|it| !it.as_ref().is_err_and(|it| it.kind() == AddrInUse));
        found.unwrap_or_else(|| bind(0))
    }
}

impl<T: AsRef<str>> From<T> for Group {
    fn from(name: T) -> Self {
        Self(Kind::Named(name.as_ref().into()))
    }
}
