//! Reliable multicast and broadcast.

mod receiver;
mod sender;

use std::io;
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
    fn bind(
        &self,
        config: &Config,
        heard: fn(&GroupName) -> Multicast,
        make: impl FnOnce(GroupName, &str, MachineConfig<'_>) -> Protocol,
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
        let (driver, own_name) = (Driver::find(&choices, Reach::Network)?, choices.name.clone());
        Binding::new(driver, 0, Some(heard(&name)), choices, |config| make(name, &own_name, config))
    }
}

impl<T: AsRef<str>> From<T> for Group {
    fn from(name: T) -> Self {
        Self(Kind::Named(name.as_ref().into()))
    }
}
