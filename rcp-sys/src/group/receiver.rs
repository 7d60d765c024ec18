//! A member of a group.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use rcp_core::group::{GroupName, Interruption, Next, Receiver};
use rcp_core::{Body, Failure, Work};

use crate::driver::{Call, WaitMode};
use crate::link::EPHEMERAL_PORTS;
use crate::socket::{Close, Handle, Receive};
use crate::worker::Protocol;
use crate::{Config, Error, Group, Hint, RcpAddr};

/// Where a group's message comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin {
    /// Its sender.
    pub sender: RcpAddr,
    /// How many messages that sender had sent before it. So a joiner knows where it has begun.
    pub index: u64,
}

/// Receives what is sent to a group, by any number of senders, each in its own order.
///
/// From the moment that a sender admits it, it gets each of that sender's messages exactly once.
/// If it cannot, a receive fails once at that place: with [`Error::Dropped`] or [`Error::Peer`].
/// It can be used on after that. A sender that closes after delivering everything is no error.
///
/// ```no_run
/// let feed = rcp_sys::GroupReceiver::join("prices")?;
/// let (tick, origin) = feed.recv_bytes()?;
/// println!("message {} of {}: {tick:?}", origin.index, origin.sender);
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct GroupReceiver(pub(crate) Arc<Subscriber>);

common_methods!(GroupReceiver);
receiving_methods!(GroupReceiver);

impl GroupReceiver {
    /// Joins a group with the settings of the environment. It does not wait for a sender.
    pub fn join(group: impl Into<Group>) -> io::Result<Self> {
        Self::join_with(group, &Config::new())
    }

    /// Like [`join`](Self::join), with these settings.
    pub fn join_with(group: impl Into<Group>, config: &Config) -> io::Result<Self> {
        let binding = group.into().bind(
            config,
            |name| name.members,
            usual_ports,
            |name, own_name, config| Protocol::Receiver(Receiver::new(name, own_name, config)),
        )?;
        Ok(Self(Arc::new(Subscriber { handle: Handle::new(binding, None) })))
    }

    /// Receives a message. If it does not fit the buffer, that is an error and it stays queued.
    pub fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.recv_from(buffer).map(|(len, _)| len)
    }

    /// Like [`recv`](Self::recv), and says where the message comes from.
    pub fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, Origin)> {
        self.0.take_into(&self.0.handle.read_mode(), buffer)
    }

    /// Receives a message of any length. A long one comes in the buffer that it was assembled in.
    pub fn recv_bytes(&self) -> io::Result<(Bytes, Origin)> {
        self.0.take_bytes(&self.0.handle.read_mode())
    }

    /// Lends the next message to `look`, allocating nothing.
    pub fn recv_with<T>(&self, look: impl FnOnce(&[u8], Origin) -> T) -> io::Result<T> {
        self.0.take_viewed(&self.0.handle.read_mode(), look)
    }

    /// Asks the senders that have dropped this member to take it back, from their next message on.
    pub fn rejoin(&self) -> io::Result<()> {
        let mut call = self.0.handle.call()?;
        call.protocol().receiver_mut().rejoin();
        call.transmit();
        Ok(())
    }

    /// The senders whose messages this member gets.
    pub fn senders(&self) -> Vec<RcpAddr> {
        let settings = self.0.handle.binding.settings();
        let senders = self.0.handle.call().map(|mut call| {
            call.protocol().receiver().senders().map(|addr| settings.show(addr)).collect()
        });
        senders.unwrap_or_default()
    }

    /// Why the last sender that was heard and could not be followed was not, as with another key.
    /// Anyone can fake this, so it is only ever an explanation for silence.
    pub fn mismatch(&self) -> Option<Error> {
        let (peer, hint): (_, Hint) =
            self.0.handle.call().ok()?.protocol().receiver().mismatch()?;
        let addr = self.0.handle.binding.settings().show(peer);
        Some(Error::Peer {
            addr,
            name: format!("the sender {addr}"),
            cause: crate::Cause::Unreachable(Some(hint)),
            in_doubt: false,
        })
    }

    /// Leaves the group, and makes a receive in another thread fail. Dropping does the same.
    pub fn close(&self) -> io::Result<()> {
        self.0.close(&self.0.handle.close_mode())
    }
}

/// The ports that a member tries first. They follow from the group and its own name, so that a
/// member which restarts has its former address, and the senders replace its former self at once.
/// That the port was free is the proof: a second member of the same name gets the next one.
fn usual_ports(group: &GroupName, own_name: &str) -> Vec<u16> {
    const COUNT: usize = 16;
    let mix = |hash: u16, byte| hash.wrapping_mul(257).wrapping_add(u16::from(byte));
    let first = usize::from(own_name.bytes().fold(group.members.port.0, mix));
    EPHEMERAL_PORTS.cycle().skip(first).take(COUNT).collect()
}

pub(crate) struct Subscriber {
    pub handle: Handle,
}

/// Saying goodbye takes a round trip, and is given up by itself if a sender is dead. A member has
/// nothing to deliver, so it can lose nothing.
impl Close for Subscriber {
    #[inline]
    fn handle(&self) -> &Handle {
        &self.handle
    }

    fn begin(&self, call: &mut Call<'_>) {
        call.protocol().receiver_mut().close();
    }

    fn outcome(&self, _: &mut Call<'_>) -> io::Result<()> {
        Ok(())
    }

    fn abort(&self, call: &mut Call<'_>) -> io::Result<()> {
        self.handle.binding.unbind(call);
        Ok(())
    }
}

impl Receive for Subscriber {
    type Envelope = Origin;

    #[inline]
    fn next_len(&self, call: &mut Call<'_>, _: &WaitMode<'_>, _: usize) -> io::Result<usize> {
        let (receiver, binding) = (call.protocol().receiver_mut(), &self.handle.binding);
        let interruption = match receiver.peek().ok_or(Error::Closed)? {
            Next::Message(len) => return Ok(len),
            Next::Interruption(interruption) => interruption,
        };
        receiver.skip_interruption();
        Err(match interruption {
            Interruption::Dropped(sender) => {
                Error::Dropped { sender: binding.settings().show(sender) }.into()
            }
            Interruption::Lost(peer, cause) => {
                binding.report(call, Failure { peer, cause, in_doubt: false })
            }
        })
    }

    #[inline]
    fn pop(&self, call: &mut Call<'_>, take: impl FnOnce(Body<'_>, Origin)) -> Work {
        let (receiver, settings) = (call.protocol().receiver_mut(), self.handle.binding.settings());
        let received = receiver.receive(|body, origin| {
            take(body, Origin { sender: settings.show(origin.sender), index: origin.index })
        });
        received.map_or(Work::None, |((), work)| work)
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        self.close_and_log();
    }
}
