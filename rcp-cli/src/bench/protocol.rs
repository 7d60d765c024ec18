//! What a client and a server say to each other.
//!
//! Runs are arranged in JSON on one channel of an RCP socket, whichever transport they measure.
//! So there is one address to know, and other ports are open only while a run lasts. Nothing
//! goes on this channel while the clock runs.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use rcp_sys::{Channel, RcpAddr, RcpSocket, Ticket};
use serde::{Deserialize, Serialize};

use super::report::Throughput;
use super::transport::Transport;
use super::usage::Usage;
use crate::command::Misuse;

/// Carries the measured messages, bare.
pub(super) const DATA: Channel = Channel::DEFAULT;
/// Carries [`Request`]s and [`Reply`]s.
pub(super) const CONTROL: Channel = Channel::ordered(1);
/// Carries the long messages that round trips are to overtake.
pub(super) const BULK: Channel = Channel::ordered(2);

/// The longest message of any run.
pub(super) const LONGEST_MESSAGE: usize = 1 << 30;

#[derive(Debug, Deserialize, Serialize)]
pub(super) enum Request {
    /// Answered by [`Reply::Ready`], and by [`Reply::Done`] when the data has ended.
    Start(Run),
    /// Answered by [`Reply::Flooded`].
    Flood(FloodRequest),
    /// Answered by [`Reply::Usage`].
    Usage(Usage),
    /// Not answered: RCP's acknowledgement shows that the server lives.
    Probe,
}

#[derive(Debug, Deserialize, Serialize)]
pub(super) enum Reply {
    Ready { endpoint: Endpoint, spins: bool },
    Done(Receipt),
    Flooded(Throughput),
    Usage(u64),
    Failed(String),
    Probe,
}

/// The server's part in one measurement.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Run {
    pub(super) path: Path,
    pub(super) work: Work,
    pub(super) size: usize,
    pub(super) order: Order,
}

/// A flood that a server sends to other servers, each of which must agree to it.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct FloodRequest {
    pub(super) receivers: Vec<String>,
    pub(super) size: usize,
    pub(super) time: Duration,
    pub(super) transport: Transport,
    pub(super) congestion: Option<String>,
}

impl FloodRequest {
    pub(super) const MAX_RECEIVERS: usize = 256;
    /// A flood goes on when the client that asked for it dies.
    const LONGEST: Duration = Duration::from_secs(60);

    pub(super) fn check(&self) -> Result<(), Misuse> {
        if self.time > Self::LONGEST {
            return Err(Misuse(format!("a pattern lasts at most {:?}", Self::LONGEST)));
        }
        if self.receivers.len() > Self::MAX_RECEIVERS || self.size > LONGEST_MESSAGE {
            return Err(Misuse("the pattern has too many hosts, or too long messages".into()));
        }
        Ok(())
    }
}

/// A transport, with what the server needs to open its end.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) enum Path {
    Messages,
    Stream,
    Async,
    Group { name: String },
    Tcp { congestion: Option<String> },
    Udp,
    Raw { client: [u8; 6], tag: u16 },
}

/// What the server does with each message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(super) enum Work {
    /// Sends it back, for the client to check.
    Echo,
    /// Checks it.
    Sink,
}

/// What can be expected of the messages, besides that none is damaged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(super) enum Order {
    /// They come whole and in order.
    Sequence,
    /// They come whole, from several threads.
    Interleaved,
    /// Some pieces of them come.
    Pieces,
}

/// Where the server awaits the data.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(super) enum Endpoint {
    Port(u16),
    Ip(SocketAddr),
    Mac([u8; 6]),
}

/// What the server received in a run.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(super) struct Receipt {
    pub(super) messages: u64,
    pub(super) bytes: u64,
    /// How many cores the server kept busy meanwhile.
    pub(super) cores: f64,
}

/// The message that ends a run of RCP messages. It is told from the others by its length.
pub(super) fn end_marker(size: usize) -> &'static [u8] {
    if size == 0 { &[0] } else { &[] }
}

/// An address of the UDP link, as an IP address.
pub(super) fn ip_of(address: RcpAddr) -> Option<SocketAddr> {
    address.to_string().parse().ok()
}

/// Queues a request or a reply.
pub(super) fn send_control(
    socket: &RcpSocket,
    to: RcpAddr,
    what: &impl Serialize,
) -> io::Result<Ticket> {
    socket.send(serde_json::to_vec(what)?.as_slice(), to, CONTROL)
}

/// Whether a receive failed only because nothing came in time.
pub(super) fn is_timeout(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::WouldBlock
}
