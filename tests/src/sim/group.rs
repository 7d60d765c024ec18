//! Shorthands for tests of groups.

use rcp_core::Settings;
use rcp_core::group::{GroupName, Receiver, Sender, Slow};

use super::{Network, Node, Site, Wiring};

fn name() -> GroupName {
    GroupName::named("prices")
}

impl Site {
    /// A sender to the one group that there is.
    pub fn sender(self, slow: Slow, settings: &Settings) -> Sender {
        Sender::new(name(), slow, self.config(settings))
    }

    /// A member of that group.
    pub fn member(self, settings: &Settings) -> Receiver {
        Receiver::new(name(), "member", self.config(settings))
    }
}

impl Network {
    /// Adds a host with a group sender.
    pub fn sender(
        &mut self,
        wiring: impl Into<Wiring>,
        slow: Slow,
        settings: &Settings,
    ) -> Node<Sender> {
        let node = self.add(wiring, |site| site.sender(slow, settings));
        self.listen(node, name().senders);
        node
    }

    /// Adds a host with a group member.
    pub fn member(&mut self, wiring: impl Into<Wiring>, settings: &Settings) -> Node<Receiver> {
        let node = self.add(wiring, |site| site.member(settings));
        self.listen(node, name().members);
        node
    }
}
