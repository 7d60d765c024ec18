//! Answering to this node's name.

use foldhash::HashMap;
use rcp_core::echo::Responder;
use rcp_core::query::{Question, Target, Topic};
use rcp_core::{Addr, ClusterKey, Frame, Host, LinkProfile, Multicast, Port};

use super::links::Links;
use super::{Site, Slot};
use crate::LinkKind;
use crate::link::NETWORK;
use crate::node_name::spellings;

const MAX_WAITING_ANSWERS: usize = 256;

/// Who a socket says it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Identity {
    /// The name, and its short form.
    topics: [Topic; 2],
    pub(super) key: Option<ClusterKey>,
    /// Whether its address serves for the node's other ports, as one that it has bound does not.
    speaks_for_node: bool,
}

impl Identity {
    pub fn new(name: &str, key: Option<ClusterKey>, site: &Site) -> Self {
        let speaks_for_node = site.confinement.address.is_none();
        Self { topics: spellings(name).map(Topic::node), key, speaks_for_node }
    }

    pub(super) fn has(&self, name: Topic) -> bool {
        self.topics.contains(&name)
    }

    pub(super) fn responder(&self, port: Port) -> Responder {
        Responder { name: self.topics[0], port, key: self.key.clone() }
    }
}

/// The topic of one port of a node. Only on the UDP link can ports differ in their address.
pub(super) fn port_topic(name: &str, port: Port, site: &Site) -> Option<Topic> {
    (site.link == Some(LinkKind::Udp)).then(|| Topic::node(&format!("{name}:{port}")))
}

#[derive(Debug, Default)]
pub(super) struct Names {
    /// Each identity answers once, however many ports have it.
    identities: Vec<(Identity, usize)>,
    /// The [topics of the ports](port_topic), each with its socket's key.
    ports: HashMap<Topic, Option<ClusterKey>>,
    answers: Vec<(Addr, Question, Option<ClusterKey>)>,
}

impl Names {
    pub fn add(&mut self, Slot { identity, port_topics, .. }: &Slot) {
        self.ports.extend(port_topics.iter().map(|&topic| (topic, identity.key.clone())));
        match self.identities.iter_mut().find(|(known, _)| known == identity) {
            Some((_, ports)) => *ports += 1,
            None => self.identities.push((identity.clone(), 1)),
        }
    }

    pub fn remove(&mut self, Slot { identity, port_topics, .. }: &Slot) {
        port_topics.iter().for_each(|topic| _ = self.ports.remove(topic));
        self.identities.retain_mut(|(known, ports)| {
            *ports -= usize::from(known == identity);
            *ports > 0
        });
    }

    pub fn includes(&self, name: Topic) -> bool {
        self.identities.iter().any(|(identity, _)| identity.has(name))
    }

    pub fn on_query(&mut self, host: Host, frame: &Frame<'_>) {
        let Some(question) = Question::asked_by(frame).filter(|_| host.link == NETWORK) else {
            return;
        };
        let nodes = self.identities.iter().map(|(identity, _)| identity);
        let nodes = nodes.filter(|it| it.speaks_for_node && it.has(question.topic));
        let keys = nodes.map(|identity| &identity.key).chain(self.ports.get(&question.topic));
        let (to, room) =
            (Addr { host, port: frame.source() }, MAX_WAITING_ANSWERS - self.answers.len());
        self.answers.extend(keys.take(room).map(|key| (to, question, key.clone())));
    }

    pub fn owes_answers(&self) -> bool {
        !self.answers.is_empty()
    }

    /// An answer that does not fit is dropped, and the question will be put again.
    pub fn send_answers(&mut self, links: &mut Links) {
        while let Some((to, question, key)) = self.answers.pop() {
            // The answer is signed with the address that it comes from, so that it cannot be relayed.
            let (from, (link, batch)) = (Multicast::EVERYONE.port, links.network());
            let Some(source) = link.source_towards(to.host) else { continue };
            let link = LinkProfile { own_hosts: vec![source], ..batch.profile().clone() };
            batch.push(
                from,
                to,
                &question.answer(from, Target::Owned(to.port), &link, key.as_ref()),
            );
        }
    }
}
