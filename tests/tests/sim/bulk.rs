//! Senders that always have more to send, and receivers that read at once.

use rcp_core::group::{Next, Receiver, Sender, Slow};
use rcp_core::{Channel, Counters, MessageEndpoint, Nanos, SendMode};
use rcp_tests::sim::{Cable, Network, Node, Wiring, open, payload};

/// The part of a cable's time that full frames spend on payload.
pub const PAYLOAD_SHARE: f64 = 1464.0 / 1538.0;

/// One sender's bulk transfer.
pub trait Transfer {
    /// Lets the applications act after the turn of this host.
    fn on_turn(&mut self, net: &mut Network, host: usize);

    /// How many bytes have been read, by the receiver that has read the least.
    fn received(&self) -> usize;

    /// The first sender's totals.
    fn counters(&self, net: &Network) -> Counters;

    /// Changes the cable of every receiver.
    fn rewire(&self, net: &mut Network, cable: Cable);

    /// Keeps every receiver from running for a while.
    fn stop_receivers(&self, net: &mut Network, span: Nanos);

    /// Lets this much time pass.
    fn run_for(&mut self, net: &mut Network, span: Nanos) {
        let until = net.now() + span;
        while let Some(host) = net.step(until) {
            self.on_turn(net, host);
        }
    }
}

/// Any number of senders to one socket.
pub struct Unicast {
    pub receiver: Node<MessageEndpoint>,
    pub senders: Vec<Node<MessageEndpoint>>,
    /// From each sender.
    pub received: Vec<usize>,
    message_len: usize,
}

impl Unicast {
    pub fn new(net: &mut Network, receiver: impl Into<Wiring>, message_len: usize) -> Self {
        let receiver = net.add(receiver, |site| site.messages(&open()));
        Self { receiver, senders: Vec::new(), received: Vec::new(), message_len }
    }

    pub fn add_sender(&mut self, net: &mut Network, wiring: impl Into<Wiring>) {
        let sender = net.add(wiring, |site| site.messages(&open()));
        self.senders.push(sender);
        self.received.push(0);
        self.on_turn(net, sender.index());
    }
}

impl Transfer for Unicast {
    fn on_turn(&mut self, net: &mut Network, host: usize) {
        let to = self.receiver.addr();
        if let Some(&sender) = self.senders.iter().find(|sender| sender.index() == host) {
            while net[sender].has_room(to, Channel::DEFAULT) {
                let message = payload(&mut net.rng, self.message_len).into();
                net[sender].send(to, Channel::DEFAULT, &message, SendMode::Now).unwrap();
            }
        } else {
            while let Some((from, _)) = net[self.receiver].receive(|_, from, _| from) {
                let sender = self.senders.iter().position(|sender| sender.addr() == from);
                self.received[sender.unwrap()] += self.message_len;
            }
        }
    }

    fn received(&self) -> usize {
        self.received.iter().sum()
    }

    fn counters(&self, net: &Network) -> Counters {
        net[self.senders[0]].counters()
    }

    fn rewire(&self, net: &mut Network, cable: Cable) {
        *net.cable(self.receiver) = cable;
    }

    fn stop_receivers(&self, net: &mut Network, span: Nanos) {
        net.stop(self.receiver, span);
    }
}

/// A sender to a group that waits for all its members.
pub struct Multicast {
    sender: Node<Sender>,
    members: Vec<Node<Receiver>>,
    received: Vec<usize>,
    message_len: usize,
}

impl Multicast {
    /// Starts to send once every member has joined.
    pub fn new(net: &mut Network, sender: Cable, members: &[Cable], message_len: usize) -> Self {
        let sender = net.sender(sender, Slow::Wait, &open());
        let members = Vec::from_iter(members.iter().map(|cable| net.member(*cable, &open())));
        net.run_until(Nanos::from_secs(10), |net| net[sender].names().len() == members.len());
        let mut this = Self { sender, received: vec![0; members.len()], members, message_len };
        this.on_turn(net, sender.index());
        this
    }
}

impl Transfer for Multicast {
    fn on_turn(&mut self, net: &mut Network, host: usize) {
        if let Some(member) = self.members.iter().position(|member| member.index() == host) {
            while let Some(Next::Message(len)) = net[self.members[member]].peek() {
                net[self.members[member]].receive(|_, _| ());
                self.received[member] += len;
            }
        } else {
            while net[self.sender].has_room() {
                let message = payload(&mut net.rng, self.message_len).into();
                net[self.sender].send(Channel::DEFAULT, &message, SendMode::Now).unwrap();
            }
        }
    }

    fn received(&self) -> usize {
        *self.received.iter().min().unwrap()
    }

    fn counters(&self, net: &Network) -> Counters {
        net[self.sender].counters()
    }

    fn rewire(&self, net: &mut Network, cable: Cable) {
        self.members.iter().for_each(|member| *net.cable(*member) = cable);
    }

    fn stop_receivers(&self, net: &mut Network, span: Nanos) {
        self.members.iter().for_each(|member| net.stop(*member, span));
    }
}
