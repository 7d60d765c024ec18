//! Answering the queries for the names of a driver's sockets.

use foldhash::HashMap;

use crate::echo::Responder;
use crate::query::{Origin, Question, Target, Topic};
use crate::{Addr, Batch, ClusterKey, Frame, Host, Multicast, Port};

const MAX_WAITING_ANSWERS: usize = 256;

/// What a socket's address says about the other ports of its node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addressing {
    /// It is an address of the node. The socket answers for the node, and for its port.
    Node,
    /// The same, but the node has other interfaces, so an asker must ask for the port.
    Multihomed,
    /// The socket is bound to an address of its own, and answers for its port alone.
    Bound,
}

/// A name under a key.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Node {
    /// The name, and its short form.
    topics: [Topic; 2],
    key: Option<ClusterKey>,
    addressing: Addressing,
}

/// Who a socket says it is.
#[derive(Clone, Debug)]
pub struct Identity {
    node: Node,
    port: Port,
    port_topics: [Topic; 2],
}

impl Identity {
    /// The socket at `port` of the node that has this name and this short form of it.
    pub fn new(
        names: [&str; 2],
        port: Port,
        key: Option<ClusterKey>,
        addressing: Addressing,
    ) -> Self {
        let port_topics = names.map(|name| Topic::port(name, port));
        Self { node: Node { topics: names.map(Topic::node), key, addressing }, port, port_topics }
    }

    /// Whether its node has this name.
    pub fn has_name(&self, name: Topic) -> bool {
        self.node.topics.contains(&name)
    }

    /// The socket's key, unless it is open.
    pub fn key(&self) -> Option<&ClusterKey> {
        self.node.key.as_ref()
    }

    /// What it says of itself in reply to an echo.
    pub fn responder(&self) -> Responder {
        Responder { name: self.node.topics[0], port: self.port, key: self.node.key.clone() }
    }
}

/// An answer that is owed.
#[derive(Debug)]
pub struct Answer {
    to: Addr,
    question: Question,
    key: Option<ClusterKey>,
    is_multihomed: bool,
}

impl Answer {
    /// Who has asked.
    pub fn destination(&self) -> Addr {
        self.to
    }

    /// Adds the frame to the batch, signed with the address that it will leave from, so that
    /// nobody can relay it. If it does not fit it is dropped, and the query will come again.
    pub fn transmit(&self, source: Host, host_id: [u8; 8], batch: &mut Batch) {
        let (from, to) = (Multicast::EVERYONE.port, Target::Owned(self.to.port));
        let (interface, multihomed) = (batch.profile().interface as u8, self.is_multihomed.into());
        let maker = (source.bytes, Origin { id: host_id, interface, multihomed });
        batch.push(from, self.to, &self.question.answer(from, to, maker, self.key.as_ref()));
    }
}

/// Answers for the sockets of one driver, which gives it the frames for [`Multicast::EVERYONE`].
#[derive(Debug, Default)]
pub struct NameServer {
    /// Each node answers once, however many sockets it has. This counts them.
    nodes: Vec<(Node, usize)>,
    ports: HashMap<Topic, Option<ClusterKey>>,
    answers: Vec<Answer>,
}

impl NameServer {
    /// Answers for a socket from now on.
    pub fn add(&mut self, Identity { node, port_topics, .. }: &Identity) {
        self.ports.extend(port_topics.iter().map(|&topic| (topic, node.key.clone())));
        match self.nodes.iter_mut().find(|(known, _)| known == node) {
            Some((_, sockets)) => *sockets += 1,
            None => self.nodes.push((node.clone(), 1)),
        }
    }

    /// Undoes one [`NameServer::add`].
    pub fn remove(&mut self, Identity { node, port_topics, .. }: &Identity) {
        port_topics.iter().for_each(|topic| _ = self.ports.remove(topic));
        self.nodes.retain_mut(|(known, sockets)| {
            *sockets -= usize::from(known == node);
            *sockets > 0
        });
    }

    /// Whether the node of any socket has this name.
    pub fn has_name(&self, name: Topic) -> bool {
        self.nodes.iter().any(|(node, _)| node.topics.contains(&name))
    }

    /// A frame has come from `host`. Anything but a query for one of the names is ignored.
    pub fn handle_frame(&mut self, host: Host, frame: &Frame<'_>) {
        let Some(question) = Question::asked_by(frame) else { return };
        let nodes = self.nodes.iter().map(|(node, _)| node);
        let for_nodes = nodes
            .filter(|it| it.addressing != Addressing::Bound && it.topics.contains(&question.topic))
            .map(|node| (&node.key, node.addressing == Addressing::Multihomed));
        let for_port = self.ports.get(&question.topic).map(|key| (key, false));
        let to = Addr { host, port: frame.source() };
        let room = MAX_WAITING_ANSWERS - self.answers.len();
        for (key, is_multihomed) in for_nodes.chain(for_port).take(room) {
            self.answers.push(Answer { to, question, key: key.clone(), is_multihomed });
        }
    }

    /// Whether [`NameServer::poll_answer`] has one.
    #[inline]
    pub fn has_answers(&self) -> bool {
        !self.answers.is_empty()
    }

    /// The next answer to send.
    pub fn poll_answer(&mut self) -> Option<Answer> {
        self.answers.pop()
    }
}
