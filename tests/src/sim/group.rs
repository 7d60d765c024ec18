//! Shorthands for tests of groups.

use rcp_core::Settings;
use rcp_core::group::{GroupName, Receiver, Sender, Slow};

use super::{Cable, Network, Node, Site, multicast_host};

fn name() -> GroupName {
    GroupName::named("prices")
}

impl Site {
    /// A sender to the one group that there is.
    pub fn sender(self, slow: Slow, settings: &Settings) -> Sender {
        let members = vec![multicast_host(name().members)];
        Sender::new(name(), slow, members, self.port, settings.clone(), &self.links, self.seed)
    }

    /// A member of that group.
    pub fn member(self, settings: &Settings) -> Receiver {
        let (senders, settings) = (vec![multicast_host(name().senders)], settings.clone());
        Receiver::new(name(), "member", senders, self.port, settings, &self.links, self.seed)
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
