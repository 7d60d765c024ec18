//! From a group's name to its addresses.

use crate::query::Topic;
use crate::{Multicast, Port};

/// A group, as the link knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupName {
    topic: Topic,
    /// Where the data goes.
    pub members: Multicast,
    /// Where members ask for senders, so that senders need not hear each other's data.
    pub senders: Multicast,
}

impl GroupName {
    /// The group with this name.
    pub fn named(name: &str) -> Self {
        let topic = Topic::hash("group", name.as_bytes());
        Self { topic, members: set_from(topic, 0), senders: set_from(topic, 8) }
    }

    /// Everyone who listens to broadcasts on `port`, which must not be zero.
    pub fn broadcast(port: Port) -> Self {
        let topic = Topic::hash("broadcast", &port.0.to_be_bytes());
        Self { topic, members: Multicast { selector: None, port }, senders: set_from(topic, 8) }
    }

    pub(super) fn topic(&self) -> Topic {
        self.topic
    }
}

fn set_from(topic: Topic, start: usize) -> Multicast {
    let [a, b, c, d, high, low] = std::array::from_fn(|index| topic.0[start + index]);
    Multicast { selector: Some([a, b, c, d]), port: Port(u16::from_be_bytes([high, low]).max(1)) }
}
