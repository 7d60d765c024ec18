//! Shorthands for tests of groups.

use rcp_core::Settings;
use rcp_core::group::{GroupName, Receiver, Sender, Slow};

use super::{Cable, Network, Node, Site};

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
    pub fn sender(&mut self, cable: Cable, slow: Slow, settings: &Settings) -> Node<Sender> {
        let node = self.add(cable, |site| site.sender(slow, settings));
        self.listen(node, name().senders);
        node
    }

    /// Adds a host with a group member.
    pub fn member(&mut self, cable: Cable, settings: &Settings) -> Node<Receiver> {
        let node = self.add(cable, |site| site.member(settings));
        self.listen(node, name().members);
        node
    }
}
