//! A member of a group.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use rcp_core::group::{Interruption, Next, Receiver};
use rcp_core::{Body, Failure, Work};

use crate::driver::{Call, Engine, Patience, Slot, Subject};
use crate::socket::{Handle, Inlet};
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
pub struct GroupReceiver(pub(crate) Arc<Membership>);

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
            |name, own_name, foundation| {
                Engine::Receiver(Receiver::new(name, own_name, foundation))
            },
        )?;
        Ok(Self(Arc::new(Membership { handle: Handle::new(binding, None, has_next) })))
    }

    /// Receives a message. If it does not fit the buffer, that is an error and it stays queued.
    pub fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.recv_from(buffer).map(|(len, _)| len)
    }

    /// Like [`recv`](Self::recv), and says where the message comes from.
    pub fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, Origin)> {
        self.0.take_into(self.0.handle.read_patience(), buffer)
    }

    /// Receives a message of any length. A long one comes in the buffer that it was assembled in.
    pub fn recv_bytes(&self) -> io::Result<(Bytes, Origin)> {
        self.0.take_bytes(self.0.handle.read_patience())
    }

    /// Lends the next message to `look`, allocating nothing.
    pub fn recv_with<T>(&self, look: impl FnOnce(&[u8], Origin) -> T) -> io::Result<T> {
        self.0.take_viewed(self.0.handle.read_patience(), look)
    }

    /// Asks the senders that have dropped this member to take it back, from their next message on.
    pub fn rejoin(&self) -> io::Result<()> {
        let mut call = self.0.handle.call()?;
        call.slot().engine.receiver_mut().rejoin();
        call.drive();
        Ok(())
    }

    /// The senders whose messages this member gets.
    pub fn senders(&self) -> Vec<RcpAddr> {
        let site = self.0.handle.binding.site();
        let senders = self.0.handle.call().map(|mut call| {
            call.slot().engine.receiver().senders().map(|addr| site.show(addr)).collect()
        });
        senders.unwrap_or_default()
    }

    /// Why the last sender that was heard and could not be followed was not, as with another key.
    /// Anyone can fake this, so it is only ever an explanation for silence.
    pub fn mismatch(&self) -> Option<Error> {
        let (peer, hint): (_, Hint) =
            self.0.handle.call().ok()?.slot().engine.receiver().mismatch()?;
        let addr = self.0.handle.binding.site().show(peer);
        Some(Error::Peer {
            addr,
            name: format!("the sender {addr}"),
            cause: crate::Cause::Unreachable(Some(hint)),
            in_doubt: false,
        })
    }

    /// Leaves the group, and makes a receive in another thread fail. Dropping does the same.
    pub fn close(&self) -> io::Result<()> {
        self.0.close(self.0.handle.linger_patience())
    }
}

fn has_next(slot: &Slot, _: Subject) -> bool {
    slot.engine.receiver().peek().is_some() || slot.engine.receiver().is_closed()
}

pub(crate) struct Membership {
    pub handle: Handle,
}

impl Membership {
    pub fn close(&self, patience: Patience<'_>) -> io::Result<()> {
        let mut call = self.handle.call()?;
        call.slot().engine.receiver_mut().close();
        call.drive();
        // Saying goodbye takes a round trip, and is given up by itself if a sender is dead.
        let said_goodbye = call.wait_for(patience, None, Slot::is_closed);
        if let Ok(is_closed) = said_goodbye {
            patience.postpone(is_closed)?;
        }
        call.unbind();
        said_goodbye.map(drop)
    }
}

impl Inlet for Membership {
    type Envelope = Origin;

    fn handle(&self) -> &Handle {
        &self.handle
    }

    #[inline]
    fn next_len(&self, call: &mut Call<'_>) -> io::Result<usize> {
        let (receiver, binding) = (call.slot().engine.receiver_mut(), &self.handle.binding);
        let interruption = match receiver.peek().ok_or(Error::Closed)? {
            Next::Message(len) => return Ok(len),
            Next::Interruption(interruption) => interruption,
        };
        receiver.skip_interruption();
        Err(match interruption {
            Interruption::Dropped(sender) => {
                Error::Dropped { sender: binding.site().show(sender) }.into()
            }
            Interruption::Lost(peer, cause) => {
                binding.report(call, Failure { peer, cause, in_doubt: false })
            }
        })
    }

    #[inline]
    fn pop(&self, call: &mut Call<'_>, take: impl FnOnce(Body<'_>, Origin)) -> Work {
        let (receiver, site) = (call.slot().engine.receiver_mut(), self.handle.binding.site());
        let received = receiver.receive(|body, origin| {
            take(body, Origin { sender: site.show(origin.sender), index: origin.index })
        });
        received.map_or(Work::None, |((), work)| work)
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        // A member has nothing to deliver, so nothing is lost if this fails.
        _ = self.close(self.handle.drop_patience());
    }
}
