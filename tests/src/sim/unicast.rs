//! Shorthands for tests of unicast endpoints.

use bytes::Bytes;
use rcp_core::{Addr, Channel, ClusterKey, Failure, MessageEndpoint, Nanos, Outcome, SendMode};
use rcp_core::{Role, Settings, StreamEndpoint, StreamId, Ticket};

use super::{Cable, Network, Node, Site, payload};

/// The default settings, without a key.
pub fn open() -> Settings {
    Settings::new(None)
}

/// The default settings, with the same key every time.
pub fn keyed() -> Settings {
    Settings::new(Some(ClusterKey::new([0x4B; 32])))
}

impl Site {
    /// A message endpoint for this site.
    pub fn messages(self, settings: &Settings) -> MessageEndpoint {
        MessageEndpoint::new(self.config(settings))
    }

    /// A stream endpoint for this site.
    pub fn streams(self, role: Role, settings: &Settings) -> StreamEndpoint {
        StreamEndpoint::new(role, self.config(settings))
    }
}

impl Network {
    /// Adds a host with a message socket.
    pub fn socket(&mut self, cable: Cable, settings: &Settings) -> Node<MessageEndpoint> {
        self.add(cable, |site| site.messages(settings))
    }

    /// Adds `N` hosts with a message socket each, on default cables.
    pub fn sockets<const N: usize>(&mut self, settings: &Settings) -> [Node<MessageEndpoint>; N] {
        [(); N].map(|()| self.socket(Cable::default(), settings))
    }

    /// Starts to open a stream.
    #[track_caller]
    pub fn connect(&mut self, from: Node<StreamEndpoint>, to: Node<StreamEndpoint>) -> StreamId {
        let now = self.now();
        self[from].connect(now, to.addr()).unwrap()
    }

    /// Queues a message of `len` random bytes on the default channel.
    #[track_caller]
    pub fn send(&mut self, from: Node<MessageEndpoint>, to: Addr, len: usize) -> (Bytes, Ticket) {
        let bytes = payload(&mut self.rng, len);
        self[from].send(to, Channel::DEFAULT, &bytes.clone().into(), SendMode::AckNow).unwrap();
        (bytes, self[from].ticket(to, Channel::DEFAULT).unwrap())
    }

    /// Runs until a message's outcome is known.
    #[track_caller]
    pub fn settle(&mut self, from: Node<MessageEndpoint>, ticket: &Ticket) -> Result<(), Failure> {
        self.run_until(Nanos::from_secs(60), |net| net[from].outcome(ticket) != Outcome::Pending);
        self[from].take_failure_of(ticket).map_or(Ok(()), Err)
    }

    /// The next message that waits at a socket, and its sender.
    pub fn receive(&mut self, at: Node<MessageEndpoint>) -> Option<(Bytes, Addr)> {
        self[at].receive(|body, from, _| (body.into(), from)).map(|(message, _)| message)
    }

    /// Sends a message and reads it at the other end, where no other may be waiting.
    /// Returns how long it took to be acknowledged.
    #[track_caller]
    pub fn deliver(
        &mut self,
        from: Node<MessageEndpoint>,
        to: Node<MessageEndpoint>,
        len: usize,
    ) -> Nanos {
        let (started, (bytes, ticket)) = (self.now(), self.send(from, to.addr(), len));
        self.settle(from, &ticket).unwrap();
        assert!(self.receive(to) == Some((bytes, from.addr())), "another message came, or none");
        self.now() - started
    }
}
